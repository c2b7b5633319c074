"""The real scheduler against a pretend device that keeps token ids in its pages, and so notices any misuse of one."""

import random
from collections import deque

import pytest

from splitfire.protocol.keys import namespace, page_key, root_key
from splitfire.protocol.request import Request
from splitfire.scheduler.scheduler import Capacity, Scheduler
from splitfire.scheduler.step import Outcome

from support.drafts import Scripted

PAGE = 4


def next_token(tokens):
    return hash(tuple(tokens)) % 5


def continuation(request):
    tokens = list(request.prompt)
    while len(tokens) < len(request.prompt) + request.max_tokens:
        tokens.append(next_token(tokens))
        if tokens[-1] in request.stop_ids:
            break
    return tokens[len(request.prompt) :]


class Machine:
    """A step runs only when it is committed, which is as late as a real device could run it."""

    def __init__(self, pages=64, slots=8, step_tokens=16, depth=1, drafter=None, looks_ahead=False, clock=lambda: 0.0):
        capacity = Capacity(
            pages, PAGE, slots, step_tokens, context=pages * PAGE, drafts=3, step_drafts=7, looks_ahead=looks_ahead
        )
        self.scheduler = Scheduler(capacity, b"space", drafter, clock)
        self.depth, self.in_flight = depth, deque()
        self.memory, self.tables, self.tokens, self.lengths = {}, {}, {}, {}
        self.output, self.events, self.steps = {}, [], []

    def add(self, name, prompt, max_tokens=1, **fields):
        request = Request(name, list(prompt), max_tokens, **fields)
        self.scheduler.add(request)
        self.output[name] = []
        return request

    def turn(self):
        if step := self.scheduler.plan():
            assert sum(row.width for row in step.rows) <= self.scheduler.capacity.step_tokens
            self.in_flight.append(step)
            self.steps.append({row.request.id: row.width for row in step.rows})
        if len(self.in_flight) >= (self.depth if step else 1):
            oldest = self.in_flight.popleft()
            for event in self.scheduler.commit(oldest, self.execute(oldest)):
                self.output[event.id] += event.tokens
                self.events.append(event)
        self.scheduler.check()

    def drain(self):
        for _ in range(20_000):
            if self.scheduler.idle:
                assert self.scheduler.pool.leased == 0
                return
            self.turn()
        raise AssertionError("no progress")

    def cached(self, name):
        return next(event.cached_tokens for event in self.events if event.id == name)

    def execute(self, step):
        for admission in step.admissions:
            self.tokens[admission.slot], self.lengths[admission.slot] = list(admission.tokens), admission.computed
            self.tables[admission.slot] = {}
        for slot, place, page in step.new_pages:
            self.tables[slot][place] = page
        return [self.execute_row(row) for row in step.rows]

    def execute_row(self, row):
        start, table, salt = self.lengths[row.slot], self.tables[row.slot], row.request.salt
        tokens = self.tokens[row.slot][: start + row.count] + row.drafts
        assert start <= row.start and len(tokens) == start + row.width
        for position in range(len(tokens)):
            cell, content = (table[position // PAGE], position % PAGE), (salt, tokens[: position + 1])
            if position >= start:
                self.memory[cell] = content
            assert self.memory[cell] == content
        sampled = [next_token(tokens[: start + row.count])] if row.samples else []
        for draft in row.drafts:
            if draft != sampled[-1]:
                break
            sampled.append(next_token(tokens[: start + row.count] + sampled))
        if sampled:
            self.tokens[row.slot] = tokens[: start + row.count] + sampled
        self.lengths[row.slot] += row.count + max(0, len(sampled) - 1)
        return Outcome(sampled)


@pytest.mark.parametrize("seed", range(150))
def test_random_arrivals_aborts_and_preemptions_conserve_pages(seed):
    rng = random.Random(seed)
    drafter = rng.choice([None, Scripted(lambda *_: rng.choices(range(5), k=rng.randrange(5)))])
    machine = Machine(rng.randint(12, 40), rng.randint(1, 6), rng.randint(1, 24), rng.randint(1, 4), drafter, seed % 2)
    prefixes = [rng.choices(range(5), k=rng.randrange(20)) for _ in range(3)]
    requests, aborted = [], set()
    for _ in range(300):
        roll = rng.random()
        if roll < 0.15:
            prompt = rng.choice(prefixes) + rng.choices(range(5), k=rng.randint(1, 9))
            fields = {"salt": rng.choice("ab"), "stop_ids": frozenset(rng.choice([[], [0]]))}
            requests.append(machine.add(str(len(requests)), prompt, rng.randint(1, 20), **fields))
        elif roll < 0.2 and requests:
            aborted.add(name := rng.choice(requests[-8:]).id)
            machine.scheduler.abort(name)
        elif roll < 0.35 and requests:
            machine.scheduler.preempt(rng.choice(requests).id)
        else:
            machine.turn()
    machine.drain()
    for request in requests:
        output, expected = machine.output[request.id], continuation(request)
        assert output == (expected[: len(output)] if request.id in aborted else expected)


@pytest.mark.parametrize("depth", [1, 2])
def test_requests_that_arrive_together_compute_their_prefix_once(depth):
    machine = Machine(depth=depth)
    for name in range(6):
        machine.add(str(name), [1] * 80 + [name, 2, 3], 3)
    machine.drain()
    assert machine.scheduler.load().prefilled_tokens == 80 + 6 * 3
    assert [machine.cached(str(name)) for name in range(6)] == [0] + [80] * 5


def test_waiting_for_a_prefix_holds_up_no_one_else_and_survives_its_owner():
    machine = Machine(step_tokens=64, depth=2)
    machine.add("owner", [1] * 40)
    follower = machine.add("follower", [1] * 41, 5)
    machine.add("other", [2] * 10)
    machine.turn()
    assert machine.steps == [{"owner": 40, "other": 10}]
    machine.scheduler.abort("owner")
    machine.drain()
    assert machine.output["follower"] == continuation(follower)


def test_decoding_goes_on_during_a_long_prefill():
    machine = Machine()
    machine.add("stream", [1], 20)
    machine.turn()
    machine.add("long", [2] * 100)
    machine.drain()
    assert machine.steps[1:7] == [{"stream": 1, "long": 15}] * 6


def test_a_step_in_flight_keeps_an_aborted_requests_pages_and_caches_nothing():
    machine = Machine(depth=2)
    machine.add("a", [1] * 16, 5)
    machine.turn()
    machine.scheduler.abort("a")
    assert machine.scheduler.pool.leased == 4
    machine.turn()
    assert (machine.scheduler.pool.leased, machine.scheduler.pool.cached) == (0, 0)


def test_generated_tokens_are_cached_for_the_next_turn():
    machine = Machine()
    first = machine.add("first", [1] * 10, 11)
    machine.drain()
    machine.add("second", [*first.prompt, *machine.output["first"], 3])
    machine.drain()
    assert machine.cached("second") == 20


def test_eviction_takes_the_tail_of_the_least_recent_prefix():
    machine = Machine(pages=9)
    for name, prompt in [("old", [1] * 17), ("recent", [2] * 13), ("new", [3] * 13), ("old again", [1] * 17)]:
        machine.add(name, prompt)
        machine.drain()
    assert machine.cached("old again") == 8


def test_scarce_pages_preempt_the_newest_request():
    machine = Machine(pages=8, depth=2)
    requests = [machine.add(name, [token] * 3, 25) for name, token in (("old", 1), ("new", 2))]
    machine.drain()
    assert machine.scheduler.load().preemptions >= 1
    assert [event.id for event in machine.events if event.finish] == ["old", "new"]
    assert [machine.output[request.id] for request in requests] == [continuation(request) for request in requests]


def test_a_request_that_could_never_fit_is_refused_at_once():
    with pytest.raises(ValueError, match="longer than"):
        Machine(pages=2).add("a", [1] * 5, 4)


def test_queue_time_comes_from_the_injected_clock():
    machine = Machine(clock=iter([10.0, 12.5]).__next__)
    machine.add("a", [1])
    machine.drain()
    assert machine.events[0].queued_s == 2.5


def test_keys_differ_with_everything_that_changes_a_page():
    def key(weights="w", draft="", kv_layout="l", salt="", before=(1, 2), tokens=(3, 4)):
        root = root_key(namespace(weights=weights, draft=draft, kv_layout=kv_layout), salt)
        return page_key(page_key(root, before), tokens)

    changes = [
        {"weights": "x"},
        {"draft": "x"},
        {"kv_layout": "x"},
        {"salt": "x"},
        {"before": (2, 1)},
        {"tokens": (3, 5)},
    ]
    assert len({key(), *(key(**change) for change in changes)}) == 7
    assert key().hex()[:16] == "763473a4ccc01096"  # the same in every process and release of this key format
