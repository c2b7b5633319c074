"""The engine encodes each image once, survives bad ones, and plans the vision tower's memory."""

import contextlib
import shutil
import time
from concurrent.futures import Future
from unittest import mock

import pytest
import torch
from msgspec.structs import replace
from safetensors.torch import load_file, save_file

from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.tuning import Tuning
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import WorkerOptions
from splitfire.protocol.request import Image, Request, Sampling, Sources, Tenant
from splitfire.vision.read import read_vision
from splitfire.weights.inventory import Inventory

from support.engines import make_engine, make_kernels, run, take_turn
from support.peers import on_network
from support.pictures import saved, shapes
from support.vision import write_gemma, write_idefics3

KERNELS = make_kernels("torch", torch.float64)
PICTURE = shapes(90, 90)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("vision"))


@pytest.fixture(scope="module")
def showing(folder):
    """Makes a request whose image lies across the end of its prompt's second page."""
    tokens = read_vision(folder / "config.json").layout(*PICTURE.size).tokens

    def request(name, data=None, **fields):
        image = Image(name[:1].encode(), data or saved(PICTURE), [(70 - tokens, tokens)], origin="messages[3]")
        return Request(name, [5] * 75, 4, Sampling(1), logprobs=0, images=[image], **fields)

    return request


def test_an_image_that_a_hit_ends_within_is_not_encoded_again_unless_the_salt_differs(folder, showing):
    engine = make_engine(folder, KERNELS)
    first = run(engine, [showing("a1")])["a1"]
    second = run(engine, [showing("a2")])["a2"]
    assert (second.cached_tokens, second.tokens, engine.images.encoded) == (64, first.tokens, 1)
    other = run(engine, [showing("a3", salt="another key")])["a3"]
    assert (other.cached_tokens, other.tokens, engine.images.encoded) == (0, first.tokens, 2)


def test_requests_that_bring_the_same_image_at_once_have_it_encoded_once(folder, showing):
    engine = make_engine(folder, KERNELS)
    requests = [replace(showing(f"a{index}"), prompt=[index] * 75) for index in range(3)]
    assert {answer.finish for answer in run(engine, requests).values()} == {"length"}
    assert engine.images.encoded == 1


@pytest.mark.parametrize("data", [saved(PICTURE, "JPEG")[:900], b"not an image", saved(shapes(90, 20))], ids=len)
def test_a_bad_image_is_refused_by_name_and_disturbs_no_other_request(folder, showing, data):
    engine = make_engine(folder, KERNELS)
    answers = run(engine, [showing("bad", data), showing("good")])
    assert answers["bad"].finish == "refused" and answers["bad"].error.startswith("the image at messages[3] ")
    assert answers["good"].tokens == run(make_engine(folder, KERNELS), [showing("good")])["good"].tokens


def test_a_prefill_worker_leaves_a_bad_image_for_the_answering_worker_to_refuse(folder, showing):
    with contextlib.ExitStack() as network, mock.patch("splitfire.kv.peers.client._REROUTE_S", 0):
        prefiller, engine = (network.enter_context(on_network(make_engine(folder, KERNELS))) for _ in range(2))
        engine.add(showing("bad", b"not an image", sources=Sources(prefiller=prefiller.peer)))
        events = []
        while not events:
            assert not prefiller.kv_transfers.exports.without_failures(take_turn(prefiller))
            events = take_turn(engine)
            time.sleep(0.001)
        assert [event.finish for event in events] == ["refused"]
        run(engine, [], peers=[prefiller])


def test_an_image_whose_request_has_ended_is_not_finished(folder, showing):
    engine = make_engine(folder, KERNELS, step_tokens=16)
    engine.add(showing("gone"))
    while not engine.images._under_way:
        engine.turn()
    engine.abort("gone")
    assert run(engine, [showing("next")])["next"].finish == "length"
    assert engine.images.encoded == 1


def test_requests_take_turns_in_the_tower(folder, showing):
    def work(tiles):
        yield from [1 << 40] * 6  # so that each request's share of a step pays for one portion
        return torch.zeros(image.tokens, 64, dtype=torch.float64)

    engine = make_engine(folder, KERNELS, step_tokens=32)
    engine.runner.model.tower.encode = work
    engine.images._threads.submit = decoded_at_once
    (image,) = showing("any").images
    images = [replace(image, digest=bytes([n]), runs=[(n * (image.tokens + 1), image.tokens)]) for n in range(12)]
    engine.add(Request("many", [5] * 12 * (image.tokens + 1), 1, images=images, tenant=Tenant("one key")))
    engine.turn()
    engine.turn()
    engine.add(Request("one", [5] * (image.tokens + 1), 1, images=images[:1], salt="b", tenant=Tenant("another")))
    finished = []
    while ("b", images[0].digest) not in engine.images._kept:
        finished += engine.turn()
    assert engine.images.encoded == 2 and not finished


def decoded_at_once(decode, *arguments):
    future = Future()
    future.set_result(decode(*arguments))
    return future


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, RuntimeError("can't allocate memory")], ids=["GPU", "host"])
def test_a_failure_in_the_tower_fails_only_that_request(folder, showing, error):
    engine = make_engine(folder, KERNELS)
    with mock.patch.object(engine.runner.model.tower, "encode_tile", side_effect=error):
        answers = run(engine, [showing("image"), Request("text", [5, 6], 3)])
    assert (answers["image"].finish, answers["text"].finish) == ("error", "length")
    assert run(engine, [showing("image")])["image"].finish == "length"


def test_the_tower_is_on_the_leader_alone_and_is_left_out_if_only_the_text_model_fits(folder):
    def fit(free, *, images, layout=Layout()):  # noqa: B008
        blueprint = Blueprint(Inventory.read(folder), KERNELS, images=images)
        return blueprint.fit(layout, Tuning(4, 64, 1), WorkerOptions(kv_bytes=1 << 20), [free] * layout.pp)

    stored = load_file(folder / "model.safetensors")
    tower_bytes = 8 * sum(tensor.numel() for name, tensor in stored.items() if "vision" in name or "connector" in name)
    assert [budget.tower for budget in fit(1 << 30, images=True, layout=Layout(pp=2)).plan.stages] == [0, tower_bytes]
    (with_tower,), (without,) = (fit(1 << 30, images=images).plan.stages for images in (True, False))
    assert with_tower.weights - without.weights == tower_bytes and with_tower.step > without.step
    tight = fit(without.weights + without.overhead + without.kv, images=True)
    assert not tight.blueprint.images and not tight.plan.capacity.reads_images


def test_the_tower_is_left_out_if_it_would_take_most_of_the_context(folder):
    def fit(free):
        return blueprint.fit(Layout(), Tuning(4, 64, 1), WorkerOptions(), [free])

    blueprint = Blueprint(Inventory.read(folder), KERNELS, images=True)
    roomy = fit(1 << 30)
    (budget,) = roomy.plan.stages
    context_bytes = budget.kv * 2048 // (roomy.plan.capacity.pages * roomy.plan.capacity.page_size)
    # A host gives KV only half of what is left.
    ample, scarce = (fit(budget.weights + budget.overhead + int(2 * share * context_bytes)) for share in (0.8, 0.1))
    assert ample.blueprint.images and 1024 < ample.plan.capacity.context < 2048
    assert not scarce.blueprint.images and scarce.plan.capacity.context >= 512


def test_a_step_has_room_for_a_whole_image_beside_a_token_for_each_slot(tmp_path):
    blueprint = Blueprint(Inventory.read(write_gemma(tmp_path)), KERNELS, images=True)
    for asked, image_tokens in [(2, 20), (16, 8), (24, 0)]:  # an image has at most 20 tokens
        capacity = blueprint.fit(Layout(), Tuning(4, asked, 1), WorkerOptions(), [1 << 30]).plan.capacity
        assert (capacity.budget_tokens, capacity.step_tokens) == (asked, asked + image_tokens)


@pytest.mark.parametrize("lost", ["a tensor", "a tensor's shape", "the preprocessor"])
def test_a_folder_that_has_lost_part_of_its_vision_still_serves_text(folder, tmp_path, lost):
    copy = shutil.copytree(folder, tmp_path / "copy")
    if lost == "the preprocessor":
        (copy / "processor_config.json").unlink()
    else:
        tensors = load_file(copy / "model.safetensors")
        projection = tensors.pop(name := "model.connector.modality_projection.proj.weight")
        save_file(tensors if lost == "a tensor" else tensors | {name: projection[1:]}, copy / "model.safetensors")
        assert name in Blueprint(Inventory.read(copy), KERNELS, images=True).tower_problem
    engine = make_engine(copy, KERNELS)
    request = Request("a", [5, 6, 7], 5)
    assert not engine.images
    assert run(engine, [request])["a"].tokens == run(make_engine(folder, KERNELS), [request])["a"].tokens
