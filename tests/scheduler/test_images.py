"""The scheduler has only the images past a hit encoded, within the budget, and keeps different images' KV apart."""

import random
from dataclasses import replace

import pytest
from msgspec.structs import replace as with_fields

from splitfire.protocol.keys import extend_keys, image_marks, page_key
from splitfire.protocol.request import Image, Request, Tenant
from splitfire.scheduler.scheduler import Scheduler

from support.block_machine import BOTH, RECURRENT, SLIDING, BlockMachine
from support.drafts import Scripted
from support.machine import PAGE, Machine, continuation
from support.spread import exhaustive_only

PLACEHOLDER = 9


def embeddings_of(image):
    return [(image.digest, index) for index in range(image.tokens)]


def request_of(name, parts, max_tokens=1, **fields):
    """A part is a list of tokens, or an image's name and the lengths of its runs."""
    prompt, images = [], []
    for part in parts:
        if isinstance(part, list):
            prompt += part
            continue
        runs = []
        for length in part[1:]:
            runs.append((len(prompt), length))
            prompt += [PLACEHOLDER] * length + [0]
        images.append(Image(part[0].encode(), b"", runs))
    return Request(name, prompt, max_tokens, images=images, **fields)


def as_seen(request, tokens):
    """The tokens, with each placeholder replaced by its embedding."""
    seen = list(tokens)
    for image in request.images:
        positions = [position for start, length in image.runs for position in range(start, start + length)]
        for position, embedding in zip(positions, embeddings_of(image), strict=True):
            seen[position] = embedding
    return seen


def machine_with_images(groups=None, *, whole=False, image_tokens=0, cost=10, **settings):
    """Its pages hold the images' embeddings, and its encoder takes `cost` tokens for an image."""
    machine = BlockMachine(groups, **settings) if groups else Machine(**settings)
    old = machine.scheduler
    capacity = replace(old.capacity, reads_images=True, whole_images=whole, image_tokens=image_tokens)
    scheduler = Scheduler(capacity, b"space", old.drafter)
    machine.scheduler, machine.encoded, machine.encoding_tokens = scheduler, [], []
    plan, execute = scheduler.plan, machine.execute

    def plan_and_encode(passing):
        step = plan(passing)
        machine.encoding_tokens.append(sum(tokens for _, tokens in scheduler.encoding_work))
        for encodings, tokens in scheduler.encoding_work:
            for encoding in (one for one in encodings if one.embeddings is None):
                spent = min(tokens, cost - (encoding.pixels or 0))
                encoding.pixels, tokens = (encoding.pixels or 0) + spent, tokens - spent
                if encoding.pixels == cost:
                    encoding.embeddings = embeddings_of(encoding.image)
                    machine.encoded.append(encoding.image.digest.decode())
        return machine.take_blocks(step) if groups else step

    def execute_with_embeddings(step):
        for admission in step.admissions:
            admission.tokens = as_seen(admission.request, admission.tokens)
        for row in (row for row in step.rows if row.images):
            seen = as_seen(row.request, row.request.prompt)
            expected = [one for one in enumerate(seen) if isinstance(one[1], tuple)]
            given = zip(row.images.spans, row.embeddings, strict=True)
            given = [one for span, values in given for one in enumerate(values, span.position)]
            assert given == [one for one in expected if row.start <= one[0] < row.start + row.count]
            assert not whole or all(not one.start < row.start + row.count < one.end for one in row.request.images)
        return execute(step)

    scheduler.plan, machine.execute = plan_and_encode, execute_with_embeddings
    return machine


def submit(machine, request):
    machine.scheduler.add(request)
    machine.output[request.id] = []
    return request


def answer_to(request):
    return continuation(with_fields(request, prompt=as_seen(request, request.prompt)))


@pytest.mark.parametrize("seed", [*range(24), *map(exhaustive_only, range(24, 600))])
def test_random_requests_with_images_get_their_own_answers(seed):
    rng = random.Random(seed)
    groups, whole = [(None, False), (SLIDING, True), (RECURRENT, False), (BOTH, False)][seed % 4]
    machine = machine_with_images(
        groups,
        whole=whole,
        cost=rng.randint(1, 40),
        pages=(groups.request_pages(70) + 3 * groups.window_pages if groups else 18) + rng.choice([0, 5, 60]),
        slots=rng.randint(1, 5),
        step_tokens=rng.randint(11 if whole else 1, 30),
        depth=rng.randint(1, 3),
        drafter=rng.choice([None, Scripted(lambda *_: rng.choices(range(5), k=rng.randrange(5)))]),
        looks_ahead=rng.random() < 0.5,
        stages=rng.choice([1, 1, 2, 3]),
    )
    shapes = [(11,), (3,)] if whole else [(11,), (3,), (2, 4, 2)]
    requests, aborted = [], set()
    for _ in range(250):
        roll = rng.random()
        if roll < 0.1:
            parts = [[1] * rng.choice([1, 6])]
            for shape in rng.choices(shapes, k=rng.randrange(5)):
                parts.append((f"{rng.choice('ab')}{shape}", *shape))
            parts.append(rng.choices(range(5), k=rng.randint(1, 4)))
            request = request_of(str(len(requests)), parts, rng.randint(1, 12), tenant=Tenant(rng.choice("xy")))
            requests.append(submit(machine, request))
        elif roll < 0.12 and requests:
            aborted.add(name := rng.choice(requests[-8:]).id)
            machine.scheduler.abort(name)
        elif roll < 0.2 and requests:
            machine.scheduler.preempt(rng.choice(requests).id)
        else:
            machine.turn()
    machine.drain()
    for request in requests:
        output, expected = machine.output[request.id], answer_to(request)
        assert output == (expected[: len(output)] if request.id in aborted else expected)


def test_only_the_images_past_the_hit_are_encoded():
    machine = machine_with_images()
    history = [[1] * 5, ("first", 10), [2] * 8, ("second", 6), [3] * 9]
    for name, parts in [("one", history), ("two", [*history, ("third", 7)]), ("edited", [*history[:3], ("other", 6)])]:
        request = submit(machine, request_of(name, parts, 3))
        machine.drain()
        assert machine.output[name] == answer_to(request)
    assert machine.encoded == ["first", "second", "third", "other"]
    assert (machine.cached("two"), machine.cached("edited")) == (40, 24)


def test_a_stream_gets_a_token_in_every_step_while_an_image_is_encoded():
    machine = machine_with_images(cost=200, step_tokens=16)
    machine.add("stream", [1, 2], 40)
    machine.turn()
    submit(machine, request_of("image", [[1], ("big", 8)]))
    machine.drain()
    assert all("stream" in step for step in machine.steps)
    used = [sum(step.values()) + tokens for step, tokens in zip(machine.steps, machine.encoding_tokens, strict=True)]
    assert max(used) == 16 and sum(machine.encoding_tokens) >= 200


def test_a_short_prompt_does_not_wait_for_an_image():
    machine = machine_with_images(cost=2000, step_tokens=16)
    submit(machine, request_of("image", [[1], ("big", 8)]))
    machine.turn()
    machine.add("short", [1, 2, 3])
    machine.turn()
    assert machine.output["short"] and not machine.encoded


def test_prompts_of_one_length_with_images_are_admitted_in_turn():
    machine = machine_with_images(cost=200, step_tokens=16, slots=8, pages=64)
    for name in "abcdef":
        submit(machine, request_of(name, [[1], (name, 8)]))
    for _ in range(4):
        machine.turn()
    assert machine.scheduler.load().running == 1


def test_streams_that_fill_their_steps_leave_room_for_a_whole_image():
    machine = machine_with_images(SLIDING, whole=True, image_tokens=11, step_tokens=4 + 11, slots=4, pages=400)
    for name in "abc":
        machine.add(name, [1], 60)
    submit(machine, request_of("image", [[1], ("big", 11), [1] * 9]))
    for _ in range(40):
        machine.turn()
    assert machine.output["image"] and all(len(machine.output[name]) < 60 for name in "abc")
    assert sorted(sum(step.values()) for step in machine.steps)[-2:] == [4, 3 + 11]


def test_rope_goes_on_from_the_longer_side_of_an_image():
    machine = machine_with_images(cost=1, step_tokens=64)
    images = [Image(b"wide", b"", [(2, 6)], columns=3), Image(b"tall", b"", [(10, 8)], columns=2)]
    submit(machine, Request("a", [1] * 20, 2, images=images))
    rows = []
    machine.execute_row = lambda row, run=machine.execute_row: rows.append(row) or run(row)
    machine.drain()
    assert [(span.rope_start, span.rope_offset) for row in rows for span in row.images.spans] == [(2, -3), (7, -7)]
    assert rows[-1].images == (-7, [])


def test_an_image_changes_the_keys_from_its_first_page_on_and_no_others():
    def keys(*images):
        found = []
        extend_keys(found, b"root", [1] * 4 * PAGE, PAGE, image_marks(images, PAGE))
        return found

    plain = keys()
    assert plain[1] == page_key(page_key(b"root", [1] * PAGE), [1] * PAGE)
    variants = [keys(Image(digest, b"", [(start, 2)])) for digest, start in [(b"a", 5), (b"b", 5), (b"a", 6)]]
    assert {chain[0] for chain in variants} == {plain[0]}
    assert len({key for chain in [plain, *variants] for key in chain[1:]}) == 12


@pytest.mark.parametrize(
    ("runs", "cause"),
    [
        ([[(2, 8)]], "cannot end with an image"),
        ([[(1, 4)], [(3, 2)]], "overlap"),
        ([[(5, 2)], [(1, 2)]], "overlap"),
        ([[(0, 7)]], "an image in one step"),
    ],
)
def test_images_that_could_never_be_computed_are_refused(runs, cause):
    scheduler = machine_with_images(SLIDING, whole=True, step_tokens=6).scheduler
    with pytest.raises(ValueError, match=cause):
        scheduler.add(Request("a", [1] * 10, 1, images=[Image(b"", b"", one) for one in runs]))
    assert scheduler.idle


def test_a_worker_without_a_tower_refuses_images():
    with pytest.raises(ValueError, match="does not read images"):
        Machine().scheduler.add(request_of("a", [("picture", 3)]))
