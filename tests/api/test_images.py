"""Images in each API's own spelling, through the real gateway to a scripted worker."""

import copy
import hashlib
import io
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import openai
import pytest
from PIL import Image

from splitfire.api import images as image_parts
from splitfire.api import pictures
from splitfire.api.images import take_images
from splitfire.gateway.requests import images
from splitfire.protocol.request import Event
from splitfire.vision.files import decode

from support.image_requests import base64_of, chat_image, parts_of, url_of, user, write_image_model
from support.pictures import saved, shapes
from support.scripted import scripted

CHAT = "/v1/chat/completions"
SQUARE, OTHER, WIDE = saved(shapes(20, 20)), saved(shapes(20, 20, seed=1)), saved(shapes(40, 20), "JPEG")
TOKENS = {SQUARE: 20, OTHER: 20, WIDE: 12}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_image_model(tmp_path_factory.mktemp("model"), "qwen3")
    with scripted(folder, context=2048, images=True, media_hosts=["127.0.0.1"]) as running:
        running.script = "Ok."
        yield running


def seen(server):
    """The last prompt with `@` for each image, and each image's origin and file. The runs have to be right."""
    request = server.requests[-1]
    token_id = server.text_model.image_tokens.vision.token_id
    places = [place for image in request.images for start, count in image.runs for place in range(start, start + count)]
    assert places == [place for place, token in enumerate(request.prompt) if token == token_id]
    assert all(image.tokens == TOKENS[image.data] for image in request.images)
    prompt = re.sub(r"(?s)<fake_token_around_image><row.*?<global-img>(<image>)+<\w+>", "@", server.prompt)
    return prompt, [(image.origin, image.data) for image in request.images]


def refusal(server, messages, **fields):
    status, reply = server.call(CHAT, {"messages": messages, **fields})
    assert status == 400, reply
    return reply["error"]


def test_chat_takes_images_in_every_role_and_follows_results_that_are_put_in_order(server):
    calls = [{"id": name, "type": "function", "function": {"name": "look", "arguments": "{}"}} for name in "ab"]
    messages = [
        {"role": "system", "content": parts_of("Logo:", WIDE)},
        user("Is", SQUARE, "new?"),
        {"role": "assistant", "content": parts_of("Mine:", OTHER), "tool_calls": calls},
        {"role": "tool", "tool_call_id": "b", "content": parts_of("B", SQUARE)},
        {"role": "tool", "tool_call_id": "a", "content": parts_of("A", WIDE)},
    ]
    reply = server.client.chat.completions.create(model="MODEL", messages=messages)
    prompt, found = seen(server)
    assert re.search(r"(?s)Logo:@.*Is@new\?.*Mine:@.*A@.*B@", prompt)
    order = [(0, WIDE), (1, SQUARE), (2, OTHER), (4, WIDE), (3, SQUARE)]
    assert found == [(f"messages[{index}].content[1]", file) for index, file in order]
    assert reply.usage.prompt_tokens == len(server.requests[-1].prompt)
    assert server.call("/tokenize", {"messages": messages})[1]["tokens"] == server.requests[-1].prompt

    fingerprint = server.gateway.fleet.workers["worker"].ready.vision.encode()
    assert server.requests[-1].images[0].digest == hashlib.sha256(fingerprint + hashlib.sha256(WIDE).digest()).digest()


def test_responses_takes_images_in_messages_outputs_and_screenshots(server):
    def content(*parts):
        return parts_of(
            *parts,
            text_type="input_text",
            image=lambda file: {"type": "input_image", "image_url": url_of(file), "detail": "auto"},
        )

    screenshot = {"type": "computer_screenshot", "image_url": url_of(WIDE)}
    items = [
        {"role": "user", "content": content("One", "Two", SQUARE, "Three")},
        {"type": "function_call", "call_id": "a", "name": "look", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "a", "output": content(WIDE)},
        {"type": "custom_tool_call", "call_id": "b", "name": "view", "input": "x"},
        {"type": "custom_tool_call_output", "call_id": "b", "output": content("Saved.", OTHER)},
        {"type": "computer_call", "call_id": "c", "action": {"type": "screenshot"}},
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
    ]
    with server.client.responses.stream(model="MODEL", input=items) as stream:
        reply = stream.get_final_response()
    prompt, found = seen(server)
    assert "One\nTwo@Three" in prompt and "<tool_response>\nSaved.@\n" in prompt
    origins = ["input[0].content[2]", "input[2].output[0]", "input[4].output[1]", "input[6].output"]
    assert found == list(zip(origins, [SQUARE, WIDE, OTHER, WIDE], strict=True))
    assert reply.usage.input_tokens == len(server.requests[-1].prompt)


def test_messages_takes_images_in_turns_results_and_documents(server):
    def content(*parts):
        source = {"type": "base64", "media_type": "image/png"}
        return parts_of(*parts, image=lambda file: {"type": "image", "source": source | {"data": base64_of(file)}})

    document = {"type": "document", "title": "Plan", "source": {"type": "content", "content": content("Fig.", WIDE)}}
    messages = [
        {"role": "user", "content": [*content(SQUARE), document]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "look", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": content(OTHER)}]},
    ]
    with server.anthropic.messages.stream(model="MODEL", max_tokens=9, messages=messages) as stream:
        usage = stream.get_final_message().usage
    prompt, found = seen(server)
    assert "@Title: Plan\nFig.@" in prompt and "<tool_response>\n@\n" in prompt
    origins = [
        "messages[0].content[0]",
        "messages[0].content[1].source.content[1]",
        "messages[2].content[0].content[0]",
    ]
    assert found == list(zip(origins, [SQUARE, WIDE, OTHER], strict=True))
    counted = server.anthropic.messages.count_tokens(model="MODEL", messages=messages).input_tokens
    assert counted == usage.input_tokens + usage.cache_read_input_tokens == len(server.requests[-1].prompt)


@pytest.mark.parametrize(
    "part",
    [
        {"type": "image_url", "image_url": url_of(SQUARE)},
        {"type": "image", "url": url_of(SQUARE)},
        {"type": "image", "data": base64_of(SQUARE), "mimeType": "image/png"},
        {"type": "image", "source": {"type": "url", "url": url_of(SQUARE)}},
        {"type": "file", "file": {"filename": "a.png", "file_data": url_of(SQUARE)}},
        {"type": "input_file", "file_data": url_of(SQUARE)},
    ],
    ids=["flat", "transformers", "MCP", "source", "file", "input_file"],
)
def test_other_spellings(server, part):
    assert server.call(CHAT, {"messages": [{"role": "user", "content": [part]}]})[0] == 200
    assert seen(server)[1] == [("messages[0].content[0]", SQUARE)]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"image_url": {"url": "file:///picture.png"}}, "cannot be a file's name"),
        ({"path": "picture.png"}, "cannot be a file's name"),
        ({"image_url": {"url": "http://pictures.invalid/a.png"}}, "--allowed-media-domains"),
        ({"image_url": {"url": url_of(SQUARE[:60])}}, "PNG"),
        ({"source": {"type": "file", "file_id": "file_1"}}, "nothing is stored"),
        ({"image_url": {"url": 5}}, "neither a URL nor data"),
        ({"type": "image_embeds", "image_embeds": "AAAA"}, "embeddings"),
    ],
)
def test_a_bad_image_is_named(server, fields, words):
    error = refusal(server, [user(SQUARE), {"role": "user", "content": [{"type": "image"} | fields]}])
    assert error["param"] == "messages[1].content[0]"
    assert error["message"].startswith("The image at messages[1].content[0] ") and words in error["message"]


def test_limits_name_the_first_image_past_them(server, monkeypatch):
    monkeypatch.setattr(image_parts, "MAX_IMAGES", 3)
    monkeypatch.setattr(images, "MAX_TOTAL_BYTES", 2 * len(WIDE) + len(SQUARE))
    monkeypatch.setattr(images, "MAX_SENT_BYTES", 4 * len(WIDE))
    assert server.call(CHAT, {"messages": [user(WIDE, WIDE, SQUARE)]})[0] == 200
    assert "content[3] is one too many" in refusal(server, [user(*[SQUARE] * 5)])["message"]
    assert "content[2] takes the request's images past" in refusal(server, [user(WIDE, WIDE, WIDE)])["message"]
    assert "content[1] takes the size of the images, times n" in refusal(server, [user(WIDE, WIDE)], n=3)["message"]


def test_images_count_toward_the_context(server):
    messages = [user(*[SQUARE] * 70)]
    count = server.call("/tokenize", {"messages": messages})[1]["count"]
    error = refusal(server, messages)
    assert error["code"] == "context_length_exceeded" and f"has {count} tokens" in error["message"]


def test_what_cannot_be_done_with_images_is_refused(server):
    started = {"role": "assistant", "content": parts_of("It is", SQUARE)}
    assert "prefilled" in refusal(server, [user("?"), started], continue_final_message=True)["message"]
    assert refusal(server, [user(SQUARE)], mm_processor_kwargs={"max_pixels": 9})["param"] == "mm_processor_kwargs"
    reply = server.call(CHAT, {"messages": [user("?"), started], "echo": True})[1]
    assert reply["choices"][0]["message"]["content"] == "It isOk."


def test_text_that_spells_a_placeholder_stays_text(server):
    body = {"messages": [user("<image>", SQUARE, "<image>")], "add_special_tokens": True}
    assert server.call(CHAT, body)[0] == 200
    assert "<image>@<image>" in seen(server)[0]


def test_an_old_image_is_only_hashed_but_not_under_another_salt(server, monkeypatch):
    inspected = []
    inspect = images.inspect
    monkeypatch.setattr(images, "inspect", lambda data: inspected.append(data) or inspect(data))
    for salt, files in [("one", [SQUARE]), ("one", [SQUARE, WIDE]), ("two", [SQUARE])]:
        assert server.call(CHAT, {"messages": [user(*files)], "cache_salt": salt})[0] == 200
    assert inspected == [SQUARE, WIDE, SQUARE]


def test_a_workers_refusal_is_a_400_even_for_a_stream(server, monkeypatch):
    reason = "the image at messages[0].content[0] cannot be decoded"
    monkeypatch.setattr(server, "tamper", lambda events: [Event(events[0].id, finish="refused", error=reason)])
    with pytest.raises(openai.BadRequestError, match="cannot be decoded"):
        server.client.chat.completions.create(model="MODEL", messages=[user(SQUARE)], stream=True)
    with pytest.raises(anthropic.BadRequestError, match="cannot be decoded"):
        server.anthropic.messages.create(model="MODEL", max_tokens=9, messages=[user(SQUARE)], stream=True)


def test_urls_are_fetched_for_generating_and_for_counting(server, monkeypatch):
    files = {"/square": SQUARE, "/wide": WIDE}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path in files else 404)
            self.send_header("Cache-Control", "no-store")
            self.end_headers()
            self.wfile.write(files.get(self.path, b""))

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as host:
        threading.Thread(target=host.serve_forever, args=(0.02,), daemon=True).start()

        def asking_for(*paths):
            urls = [{"url": f"http://127.0.0.1:{host.server_port}{path}"} for path in paths]
            parts = [chat_image(OTHER), *({"type": "image_url", "image_url": url} for url in urls)]
            return [{"role": "user", "content": parts}]

        try:
            body = {"messages": asking_for("/wide", "/square")}
            assert server.call(CHAT, body)[0] == 200
            assert [file for _, file in seen(server)[1]] == [OTHER, WIDE, SQUARE]
            assert server.call("/tokenize", body)[1]["tokens"] == server.requests[-1].prompt
            files["/wide"] = SQUARE
            assert server.call(CHAT, body)[0] == 200
            assert [file for _, file in seen(server)[1]] == [OTHER, SQUARE, SQUARE]
            assert refusal(server, asking_for("/square", "/gone"))["param"] == "messages[0].content[2]"
            monkeypatch.setattr(images, "MAX_TOTAL_BYTES", len(SQUARE))
            assert "in all" in refusal(server, asking_for("/square", "/wide"))["message"]
            monkeypatch.setattr(images, "FETCHING_S", 0)
            assert "was not fetched within" in refusal(server, asking_for("/wide"))["message"]
        finally:
            host.shutdown()


@pytest.mark.parametrize("mode", ["RGB", "P", "CMYK", "HSV", "I;16", "F"])
def test_a_pillow_image_becomes_a_file_and_its_messages_are_left_alone(mode):
    picture = shapes(20, 10).convert("L" if mode in ("I;16", "F") else "RGB").convert(mode)
    body = {"messages": ({"role": "user", "content": ({"type": "image_pil", "image_pil": picture},)},)}
    before = copy.deepcopy(body)
    (image,) = take_images(body)[1]
    assert body == before
    expected = decode(saved(picture)) if mode == "I;16" else picture.convert("RGB")
    assert decode(image.read()).tobytes() == expected.tobytes()
    assert take_images(before)[1][0].key == image.key
    picture.putpixel((0, 0), tuple([1] * len(mode)) if len(picture.getbands()) > 1 else 1)
    assert take_images(body)[1][0].key != image.key


def test_a_pillow_image_that_is_too_large_as_a_png_becomes_a_jpeg(monkeypatch):
    monkeypatch.setattr(pictures, "MAX_BYTES", 100)
    _, read = pictures.source_of(shapes(20, 20))
    assert Image.open(io.BytesIO(read())).format == "JPEG"


def test_a_pillow_image_is_turned_upright():
    exif = Image.Exif()
    exif[0x0112] = 6
    file = saved(shapes(20, 10), "JPEG", exif=exif)
    (image,) = take_images(
        {"messages": [user(file, image=lambda _: {"type": "image", "image": Image.open(io.BytesIO(file))})]}
    )[1]
    assert decode(image.read()).tobytes() == decode(file).tobytes()
