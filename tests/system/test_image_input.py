"""Images through a real gateway and worker, against transformers on the same files."""

import io

import openai
import pytest
from PIL import Image

from splitfire import LLM
from splitfire.errors import RequestError

from support.image_requests import IMAGE_NOTE, user
from support.pictures import saved, shapes
from support.servers import serve
from support.vision import oracle_inputs, oracle_logits_with_images, write_idefics3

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
        for answer in llm.chat(forms, max_tokens=6, temperature=0, ignore_eos=True):
            assert_is_greedy(model, answer.token_ids)
        with pytest.raises(RequestError, match=r"messages\[0\].content\[1\] cannot be read"):
            llm.chat(given_as("image", lambda _: tmp_path / "missing.png"))
    with LLM(model, dtype="float32", kv_memory="8MB", language_model_only=True) as llm:
        as_text = [{"role": "user", "content": f"Is this{IMAGE_NOTE}like that?{IMAGE_NOTE}"}]
        shown, written = llm.chat([forms[0], as_text], max_tokens=6, temperature=0)
        assert shown.token_ids == written.token_ids
