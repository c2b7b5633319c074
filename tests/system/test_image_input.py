"""Images through a real gateway and worker, against transformers on the same files."""

import io
import shutil

import openai
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from splitfire import LLM
from splitfire.bundle.convert import compress
from splitfire.errors import RequestError

from support.fleets import Joined
from support.folders import quietly
from support.image_requests import IMAGE_NOTE, user
from support.pictures import saved, shapes
from support.servers import serve
from support.spread import exhaustive_only
from support.vision import VISION_MODELS, oracle_inputs, oracle_logits_with_images, write_idefics3

FILES = [saved(shapes(100, 40)), saved(shapes(50, 90, seed=1), "JPEG")]
PARTS = ["Is this", FILES[0], "like that?", FILES[1]]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("idefics3"))


def assert_is_greedy(model, tokens):
    logits = oracle_logits_with_images(model, oracle_inputs(model, PARTS), tokens[:-1])
    assert tokens == logits[-len(tokens) :].argmax(dim=1).tolist()


def test_a_server_answers_about_images_as_transformers_does_and_encodes_each_once(model):
    with serve(model, "--dtype", "float32", "--kv-memory", "8MB") as server:

        def ask(*messages, **fields):
            options = {"max_tokens": 6, "temperature": 0, "extra_body": {"return_token_ids": True, "ignore_eos": True}}
            return server.client.chat.completions.create(model=server.model, messages=messages, **options | fields)

        first = ask(user(*PARTS))
        assert first.prompt_token_ids == oracle_inputs(model, PARTS)["input_ids"][0].tolist()
        assert_is_greedy(model, first.choices[0].token_ids)

        second = ask(user(*PARTS), {"role": "assistant", "content": "No."}, user(saved(shapes(60, 60, seed=2))))
        page_size = server.worker()["page_size"]
        assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 2 * page_size
        server.wait_until_idle()
        assert server.metric("worker_encoded_images_total{") == 3

        whole = saved(shapes(100, 40), "WEBP", lossless=True)
        damaged = whole[:40] + bytes(len(whole) - 40)  # Only its pixels are wrong, so only the worker can tell.
        with pytest.raises(openai.BadRequestError, match=r"failed: the image at messages\[0\].content\[1\] "):
            ask(user("What is this?", damaged), stream=True)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3_5", ""),
        exhaustive_only("gemma4", "--tp 2"),
        exhaustive_only("kimi_k25", "--prefill 1 --decode 1"),
        exhaustive_only("llama4", "--gateway-processes 2"),
    ],
)
def test_a_loop_that_adds_a_screenshot_each_turn_encodes_each_once_and_stays_cached(tmp_path, name, flags):
    options = {"max_tokens": 8, "temperature": 0, "extra_body": {"allowed_token_ids": list(range(70, 90))}}
    messages, usages = [], []
    with serve(VISION_MODELS[name](tmp_path), "--kv-memory", "32MB", *flags.split()) as server:
        for turn in range(10):
            messages.append(
                user(f"Step {turn}. " + "The text is wrapped again. " * 8, saved(shapes(100, 40, turn)), "Now?")
            )
            reply = server.client.chat.completions.create(model=server.model, messages=messages, **options)
            messages.append({"role": "assistant", "content": reply.choices[0].message.content})
            usages.append(reply.usage)
        server.wait_until_idle()
        assert server.metric("worker_encoded_images_total{") == 10
    cached = sum(usage.prompt_tokens_details.cached_tokens for usage in usages)
    assert cached >= 0.95 * sum(usage.total_tokens for usage in usages[:-1])


@pytest.mark.exhaustive
def test_a_bundle_reads_images_in_a_fleet_where_one_worker_has_no_tower(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    weights = {name: tensor.to(torch.bfloat16) for name, tensor in load_file(model / "model.safetensors").items()}
    save_file(weights, folder / "model.safetensors", {"format": "pt"})
    compress(folder, bundle := tmp_path / "bundle", quietly)
    flags = ["--dtype", "float32", "--kv-memory", "8MB"]
    body = {"messages": [user(*PARTS)], "max_tokens": 6, "temperature": 0, "return_token_ids": True, "ignore_eos": True}
    with serve(bundle, "--allowed-media-domains", "127.0.0.1", verb="gateway") as gateway:
        address = f"127.0.0.1:{gateway.port}"
        with Joined(bundle, address, "--language-model-only", *flags) as blind:
            blind.wait_until_healthy(gateway)
            assert not gateway.call("/status")[1]["images"]
            with Joined(bundle, address, *flags) as sighted:
                sighted.wait_until_healthy(gateway)
                for salt in "abc":
                    reply = gateway.call("/v1/chat/completions", body | {"cache_salt": salt})[1]
                    assert_is_greedy(folder, reply["choices"][0]["token_ids"])
                assert not blind.status(gateway)["prefilled_tokens"]


@pytest.mark.exhaustive
def test_python_callers_give_pictures_bytes_and_paths(model, tmp_path):
    def given_as(field, convert):
        return [user(*PARTS, image=lambda file: {"type": field, field: convert(file)})]

    def as_path(file):
        (path := tmp_path / str(len(file))).write_bytes(file)
        return path

    forms = [
        given_as("image_pil", lambda file: Image.open(io.BytesIO(file))),
        given_as("image", bytes),
        given_as("image_url", as_path),
    ]
    with LLM(model, dtype="float32", kv_memory="8MB") as llm:
        assert llm.reads_images
        for answer in llm.chat(forms, max_tokens=6, temperature=0, ignore_eos=True):
            assert_is_greedy(model, answer.token_ids)
        with pytest.raises(RequestError, match=r"messages\[0\].content\[1\] cannot be read"):
            llm.chat(given_as("image", lambda _: tmp_path / "missing.png"))
    with LLM(model, dtype="float32", kv_memory="8MB", language_model_only=True) as llm:
        as_text = [{"role": "user", "content": f"Is this{IMAGE_NOTE}like that?{IMAGE_NOTE}"}]
        shown, written = llm.chat([forms[0], as_text], max_tokens=6, temperature=0)
        assert shown.token_ids == written.token_ids
