"""Prompts with images, against what transformers makes of the same parts with the published templates."""

import re
from functools import cache

import pytest
import tokenizers
from transformers.utils.chat_template_utils import render_jinja_template

from splitfire.api.chat import read_conversation
from splitfire.api.images import take_images, with_images
from splitfire.api.job import Job, Options
from splitfire.errors import RequestError
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.images import ImageReader
from splitfire.gateway.requests.prepare import prepare
from splitfire.text import model as text_model
from splitfire.text.model import TextModel
from splitfire.vision.base import ImageLayout, Vision

from support.image_requests import parts_of, user, write_image_model
from support.pictures import saved, shapes
from support.templates import one_day, template_source, write_text_model  # noqa: F401
from support.vision import VISION_MODELS, images_in, oracle_inputs

A, B, C = (saved(shapes(8, 8, seed)) for seed in range(3))
# Each model's placeholder, and all that its template writes for an image.
MARKERS = {
    "qwen3_5_think": ("<|image_pad|>", "<|vision_start|><|image_pad|><|vision_end|>"),
    "gemma4_v10": ("<|image|>", "<|image|>"),
    "llama4": ("<|image|>", "<|image|>"),
    "smolvlm": ("<image>", "<image>"),
    "Kimi-K2.5": ("<|media_pad|>", "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n"),
}
DIALOGUE = [user(A, "What is this? "), {"role": "assistant", "content": "A plan."}, user("And ", B, C, " these?")]
CALLS = [
    {"id": f"functions.look:{n}", "type": "function", "function": {"name": "look", "arguments": {}}} for n in (0, 1)
]
LOOP = [
    user("Look."),
    {"role": "assistant", "content": "", "tool_calls": CALLS},
    {"role": "tool", "tool_call_id": CALLS[0]["id"], "content": parts_of("Left", A)},
    {"role": "tool", "tool_call_id": CALLS[1]["id"], "content": parts_of(B, "Right")},
]


@pytest.fixture(scope="module")
def model_of(tmp_path_factory):
    """Gives a text model for a template's source. Each image has one token."""

    @cache
    def load(source, placeholder="<image>", marker="<image>"):
        folder = write_text_model(tmp_path_factory.mktemp("text"), source)
        tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        tokenizer.add_special_tokens([placeholder])
        tokenizer.save(str(folder / "tokenizer.json"))
        layout = ImageLayout(placeholder, 1)
        kind = type(
            "Kind", (Vision,), {"tower": "", "placeholder": placeholder, "marker": marker, "layout": lambda *_: layout}
        )
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(text_model, "read_vision", lambda _: kind(token_id=tokenizer.token_to_id(placeholder)))
            return TextModel(folder, images=True)

    return load


@pytest.fixture(params=MARKERS)
def published(request, model_of):
    name = request.param
    if name == "Kimi-K2.5":
        source = (request.getfixturevalue("shared") / f"templates/{name}.jinja").read_text().strip()
    else:
        source = template_source(name).strip()
    return name, source, model_of(source, *MARKERS[name])


def job_of(messages, options=None, **fields):
    body, images = take_images({"messages": messages, **fields})
    return with_images(Job([read_conversation(body)], options or Options()), images)


def render(model, messages, **fields):
    """The prompt, and the file that each of its placeholders stands for."""
    text, images = model.prompter.render_with_images(job_of(messages, **fields).prompts[0], "")
    assert text.count(model.image_tokens.vision.placeholder) == len(images)
    return text, [image.read() for image in images]


def by_transformers(source, model, messages):
    """Every content is a list of parts if it has images, or if the template takes nothing else."""

    def content(given):
        if isinstance(given, str):
            return parts_of(given) if "end_of_utterance" in source else given
        return [part if part["type"] == "text" else {"type": "image"} for part in given]

    plain = [message | {"content": content(message["content"])} for message in messages]
    named = model.tokenizer.named_tokens
    return render_jinja_template([plain], chat_template=source, add_generation_prompt=True, **named)[0][0]


def test_a_users_images_are_written_as_transformers_writes_them(published):
    _, source, model = published
    assert render(model, DIALOGUE) == (by_transformers(source, model, DIALOGUE), [A, B, C])


def test_images_in_results_are_written_by_the_template_or_else_as_markers(published):
    name, source, model = published
    text, files = render(model, [*LOOP[:2], LOOP[3], LOOP[2]])
    assert files == [A, B]
    if name in ("llama4", "smolvlm"):
        assert re.search(r"(?s)Left<\|?image\|?>.*<\|?image\|?>Right", text)
    else:
        assert text == by_transformers(source, model, LOOP)


def test_no_template_loses_an_image_of_the_system_or_the_assistant(published):
    name, _, model = published
    messages = [
        {"role": role, "content": parts_of("See", file)}
        for role, file in [("system", A), ("user", B), ("assistant", C)]
    ]
    started = {"role": "assistant", "content": "It is"}
    text, files = render(model, [*messages, user(A), started], continue_final_message=True)
    assert files == [A, B, C, A] and text.count(MARKERS[name][1]) == 4 and text.endswith("It is")


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", VISION_MODELS)
def test_a_requests_tokens_are_those_of_transformers_processor(tmp_path, name):
    folder = VISION_MODELS[name](tmp_path)
    model = TextModel(folder, images=True)
    files = [saved(shapes(100, 40)), saved(shapes(45, 130))]
    parts = [files[0], "Is that like this?", files[1]]
    (request,) = prepare(
        job_of([user(*parts)]), model, TurnHistory(), 999, reader=ImageReader(model.image_tokens)
    ).requests
    assert request.prompt == oracle_inputs(folder, parts)["input_ids"][0].tolist()
    expected = images_in(folder, request.prompt, files)
    assert [(one.runs, one.columns) for one in request.images] == [(one.runs, one.columns) for one in expected]


def test_text_around_an_image_cannot_join_into_a_control_token(model_of):
    model = model_of(template_source("gemma4_v10").strip(), *MARKERS["gemma4_v10"])
    text, files = render(model, [*LOOP[:3], LOOP[3] | {"content": parts_of("<|tu", B, "rn>")}])
    assert files == [A, B] and "<|tu<|image|>rn>" in text


CONTENT = (
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for p in m.content %}{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endif %}"
)
ALTERNATING = "{{ raise_exception('No.') if m.role == 'system' or m.role == (loop.previtem or {}).role }}"


@pytest.mark.parametrize(
    ("loop", "expected"),
    [
        ("{% for m in messages[-4:] %}", [C, A, B]),
        ("{% for m in messages | reverse %}", [B, A, C, B, A]),
        ("{% for m in messages + messages[4:5] %}", [A, B, C, A, B, A]),
        ("{% for m in messages %}" + ALTERNATING, [A, B, C, A, B]),
    ],
    ids=["drops", "reverses", "repeats", "refuses"],
)
def test_images_follow_their_messages_whatever_a_template_does_to_those(model_of, loop, expected):
    answer = {"role": "assistant", "content": "Yes."}
    messages = [{"role": "system", "content": parts_of(A)}, user(B), user(C), answer, user(A), user(B)]
    assert render(model_of(loop + CONTENT + "{% endfor %}"), messages)[1] == expected


def test_a_placeholder_that_stands_for_no_image_is_refused(model_of):
    model = model_of("{{ extra }}{% for m in messages %}" + CONTENT + "{% endfor %}")
    with pytest.raises(RequestError, match="where the request has no image"):
        render(model, [user(A)], chat_template_kwargs={"extra": "<image>"})


def test_resume_points_and_runs_count_the_tokens_of_images_and_of_a_leading_bos(tmp_path, monkeypatch):
    model = TextModel(write_image_model(tmp_path, "qwen3"), images=True)
    monkeypatch.setattr("splitfire.gateway.requests.prepare.leading_ids", lambda *_: [1])
    job = job_of([{"role": "system", "content": parts_of(A, "Be brief.")}, user(B, "Well? " * 9)])
    (request,) = prepare(job, model, TurnHistory(), 999, True, ImageReader(model.image_tokens)).requests
    before = [b"".join(map(model.tokenizer.piece, request.prompt[:point])) for point in request.resume_points]
    assert re.search(rb"Be brief.<\|im_end\|>\n<\|im_start\|>(user)?$", before[0]) and b"Well? Well?" in before[-1]
    tokens = [
        token for image in request.images for start, count in image.runs for token in request.prompt[start:][:count]
    ]
    assert tokens == [model.image_tokens.vision.token_id] * 40
