"""Which workers a request with images may reach, the keys that it is routed by, and what its cache miss says."""

import random
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest

from splitfire.gateway.http.limits import HttpLimits
from splitfire.gateway.requests import failover, images
from splitfire.gateway.routing.affinity import KeyChain
from splitfire.protocol.keys import extend_keys, image_marks, root_key
from splitfire.protocol.messages import WorkerLoad
from splitfire.protocol.request import Image, Peer
from splitfire.text.model import TextModel

from support.image_requests import IMAGE_NOTE, user, write_image_model
from support.pictures import saved, shapes
from support.scripted import scripted
from support.servers import wait_for

FIRST, SECOND, WIDE = saved(shapes(20, 20)), saved(shapes(20, 20, seed=1)), saved(shapes(40, 20))
LONG = "The text is wrapped to the width of the line. " * 20


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_image_model(tmp_path_factory.mktemp("model"), "plain")


@pytest.fixture
def server(model):
    with scripted(model, images=True) as running:
        running.script = "Fine."
        yield running


def ask(server, *messages):
    return server.call("/v1/chat/completions", {"messages": messages})


def workers_of_open_request(server):
    wait_for(lambda: server.gateway.fleet.requests)
    return {name for name, link in server.gateway.fleet.workers.items() if link.listeners}


def test_the_gateways_keys_are_the_workers():
    tokens = random.Random(0).choices(range(9), k=300)
    chains = set()
    for starts, digest in [((), b""), ((0, 2), b"a"), ((0, 2), b"b"), ((127, 128), b"a"), ((140, 297), b"a")]:
        pictures = [Image(digest, b"", [(start, 1)]) for start in starts]
        expected = []
        extend_keys(expected, root_key(b"space", "salt"), tokens, 4, image_marks(pictures, 4))
        for known in (0, 9, 130):
            earlier = KeyChain().extended(tokens[:known], "salt", b"space", 4, pictures)
            assert earlier.extended(tokens, "salt", b"space", 4, pictures).keys == expected
        chains.add(expected[-1])
    assert len(chains) == 5


def test_images_reach_only_workers_that_prepare_them_as_the_gateway_does(server, monkeypatch):
    monkeypatch.setattr(failover, "WORKER_WAIT_S", 0.1)
    for name, role, vision in [("old", "both", ""), ("old prefill", "prefill", ""), ("odd", "prefill", "other")]:
        server.run(server.join(name, role, vision=vision, peer=Peer(name, "127.0.0.1", 1, "")))
    server.tamper = lambda events: []
    with ThreadPoolExecutor() as threads:
        answer = threads.submit(ask, server, user(FIRST, LONG))
        wait_for(lambda: server.requests)
        assert workers_of_open_request(server) == {"worker"} and not server.requests[0].sources.prefiller
        server.run(server.join("spare"))
        server.run(server.kill("worker"))
        wait_for(lambda: len(server.requests) == 2)
        assert workers_of_open_request(server) == {"spare"}
        assert server.requests[1].images == server.requests[0].images
        server.run(server.kill("spare"))
        status, reply = answer.result()
    assert status == 503 and "no worker that reads images is left" in reply["error"]["message"]

    server.tamper = lambda events: events
    status, reply = ask(server, user(FIRST))
    assert status == 503 and "same release" in reply["error"]["message"]
    server.run(server.kill("odd"))
    wait_for(lambda: "odd" not in server.gateway.fleet.workers)
    assert "--language-model-only" in ask(server, user(FIRST))[1]["error"]["message"]
    assert ask(server, user("Only text"))[0] == 200


def test_a_keys_open_requests_hold_a_limited_share_of_the_bytes_for_images(model):
    def ask_as(key, *parts, n=1):
        body = {"messages": [user(*parts)], "n": n}
        return server.call("/v1/chat/completions", body, {"x-api-key": f"secret-{key}"})[0]

    keys = {name: f"secret-{name}" for name in "ab"}
    limits = HttpLimits(image_bytes=11 * len(FIRST))
    with scripted(model, images=True, keys=keys, limits=limits) as server, ThreadPoolExecutor() as threads:
        server.script = "Fine."
        server.tamper = lambda events: []
        held = threads.submit(ask_as, "a", FIRST, FIRST, n=4)
        wait_for(lambda: len(server.requests) == 4)
        server.tamper = lambda events: events
        assert [ask_as("a", FIRST), ask_as("a", "Only text")] == [429, 200]
        assert [ask_as("b", FIRST), ask_as("b", FIRST, n=3)] == [200, 503]
        server.run(server.join("spare"))
        server.run(server.kill("worker"))
        assert [held.result(), ask_as("a", FIRST, n=8)] == [200, 200]


def test_the_server_says_whether_it_reads_images_and_looks_at_none_if_not(server, monkeypatch):
    def described():
        (card,) = server.call("/v1/models")[1]["data"]
        return server.call("/status")[1]["images"], card["architecture"]["input_modalities"]

    assert described() == (True, ["text", "image"])
    server.load = WorkerLoad(encoded_images=3)
    wait_for(lambda: server.metric("worker_encoded_images_total{") == server.worker()["encoded_images"] == 3)

    server.gateway.fleet.has_had_vision = False  # as if the worker had joined without a tower
    monkeypatch.setattr(images, "inspect", None)
    assert described() == (False, ["text"])
    assert ask(server, user("A", b"not an image", "B"))[0] == 200
    assert f"A{IMAGE_NOTE}B" in server.prompt and not server.requests[-1].images


@pytest.mark.parametrize(
    ("edited", "cause", "at"),
    [
        (["See", FIRST, "and", SECOND, LONG], None, None),
        (["See", FIRST, "and", FIRST, LONG], "image_changed", "messages[0].content[3]"),
        (["See", WIDE, "and", FIRST, LONG], "image_changed", "messages[0].content[1]"),
        (["See", FIRST, "and", "[removed]", LONG], "message_changed", "messages[0]"),
        ([LONG, SECOND, "and", SECOND, LONG], "message_changed", "messages[0]"),
    ],
    ids=["unchanged", "same size", "another size", "removed", "text first"],
)
def test_a_miss_names_the_image_that_changed(server, edited, cause, at):
    server.script = "It shows some rectangles and some ellipses, in many colours."
    answer = ask(server, user("See", FIRST, "and", SECOND, LONG))[1]["choices"][0]["message"]
    miss = ask(server, user(*edited), answer, user(*[FIRST] * 20))[1].get("cache_miss", {})
    assert (miss.get("cause"), miss.get("at")) == (cause, at)


@pytest.mark.parametrize(
    ("name", "old", "new", "words"),
    [
        ("preprocessor_config.json", None, None, "Copy that file there"),
        ("preprocessor_config.json", "64", "6400", "longest_edge above"),
        ("tokenizer.json", '"<image>"', '"<picture>"', "do not agree"),
    ],
)
def test_a_model_whose_images_cannot_be_prepared_serves_text(tmp_path, caplog, name, old, new, words):
    path = write_image_model(tmp_path, "plain") / name
    path.write_text(path.read_text().replace(old, new)) if old else path.unlink()
    assert TextModel(tmp_path, images=True).image_tokens is None
    assert len(caplog.messages) == 1 and words in caplog.messages[0]


def test_a_bundle_without_settings_for_images_is_not_told_to_take_a_file_that_it_would_refuse(tmp_path, caplog):
    (write_image_model(tmp_path, "plain") / "preprocessor_config.json").unlink()
    with mock.patch("splitfire.text.model.is_bundle", return_value=True):
        TextModel(tmp_path, images=True)
    assert "Decompress the bundle" in caplog.text
