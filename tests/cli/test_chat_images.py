"""`splitfire chat` takes images by the paths that people type or drag, and says why when it cannot."""

import io
import shlex
import sys

import pytest

from splitfire.cli.main import main

from support.pictures import saved, shapes
from support.scripted import scripted
from support.vision import write_idefics3

PNG = saved(shapes(40, 30))
JPEG = saved(shapes(30, 40), "JPEG")
AWKWARD = "Ann's shot (1) at 9.41\u202fAM.png"  # macOS puts such a narrow space in a screenshot's name


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return write_idefics3(tmp_path_factory.mktemp("seeing"))


@pytest.fixture(scope="module")
def server(seeing):
    with scripted(seeing, images=True) as server:
        server.script = "Seen."
        yield server


@pytest.fixture
def chat(tmp_path, monkeypatch, capsys):
    """Gives a function that runs the command among some files, and returns its output and its complaints."""
    for name, data in {"a.png": PNG, AWKWARD: PNG, "b.jpg": JPEG, "cut.png": PNG[:99], "c.pdf": b"%PDF-1.7"}.items():
        (tmp_path / name).write_bytes(data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))

    def run(arguments, *lines):
        monkeypatch.setattr(sys, "argv", ["splitfire", "chat", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO("\n".join(lines)))
        with pytest.raises(SystemExit) as ending:
            main()
        output, complaints = capsys.readouterr()
        return output, complaints + (ending.value.code or "")

    return run


def sent(server):
    """Take the files in each request that the worker has been sent."""
    files = [[image.data for image in request.images] for request in server.requests]
    server.requests.clear()
    return files


def test_images_stay_in_the_history_until_it_is_cleared(chat, server):
    lines = ["One?", "Two?", "/image b.jpg", "Three?", "/image a.png", "/clear", "Four?"]
    output, _ = chat(["--url", server.url, "--image", "a.png", "--image", "~/b.jpg"], *lines)
    assert output == "Seen.\n" * 4
    assert sent(server) == [[PNG, JPEG], [PNG, JPEG], [PNG, JPEG, JPEG], []]


def test_paths_as_people_type_or_drag_them(chat, server, tmp_path):
    path = tmp_path / AWKWARD
    escaped = "".join("\\" * (letter in " '()") + letter for letter in str(path))
    for typed in (AWKWARD, f"~/{AWKWARD}", f'"{path}"', shlex.quote(str(path)), escaped, path.as_uri()):
        _, complaints = chat(["--url", server.url], f"/image  {typed} b.jpg {typed} What's a.png's colour?")
        assert not complaints and "What's a.png's colour?" in server.prompt and "shot" not in server.prompt
        assert sent(server) == [[PNG, JPEG, PNG]]


@pytest.mark.parametrize(
    ("typed", "cause"),
    [
        ("missing.png", "cannot read the image at missing.png (No such file"),
        (".", "Is a directory"),
        ("~nobody-at-all/" + "a" * 5000, "cannot read the image"),
        ("cut.png", "the image at cut.png is a PNG file that is cut short"),
        ("c.pdf", "the image at c.pdf is a PDF document, which is not supported"),
        ("http://127.0.0.1/a.png", "is a URL: download the image"),
    ],
    ids=lambda text: text[:16],
)
def test_a_bad_image_stops_the_flag_but_not_the_conversation(chat, server, typed, cause):
    output, complaints = chat(["--url", server.url, "--image", typed], "Hello?")
    assert not output and cause in complaints
    output, complaints = chat(["--url", server.url], f"/image {typed}", "Hello?")
    assert output == "Seen.\n" and cause in complaints and sent(server) == [[]]


def test_a_mistake_sends_nothing(chat, server):
    _, complaints = chat(["--url", server.url], "/image", "/image a.png mistyped.JPG What is it?")
    assert "/image needs a file" in complaints and "mistyped.JPG" in complaints and not sent(server)


def test_a_message_that_the_server_refuses_is_dropped_with_its_images(chat, server, tmp_path):
    (tmp_path / "large.png").write_bytes(PNG.ljust(13 << 20))
    output, complaints = chat(["--url", server.url], "/image large.png large.png Both?", "Hello?")
    assert "32 MiB" in complaints and "images are dropped" in complaints
    assert output == "Seen.\n" and sent(server) == [[]]


def test_the_user_of_a_text_only_model_is_told(chat, text_folder):
    with scripted(text_folder("plain")) as server:
        assert "reads no images" in chat(["--url", server.url, "--image", "a.png"], "Hello?")[1]
        assert "reads no images" in chat(["--url", server.url], "/image a.png What is it?")[1]
        assert not server.requests


@pytest.mark.exhaustive
def test_a_local_model_sees_the_image(chat, seeing):
    lines = ["/image a.png What?", "/clear", "/image b.jpg What?", "/clear", "/image a.png What?"]
    flags = [seeing, "--temperature", 0, "--max-tokens", 8]
    output, _ = chat(flags, *lines)
    first, _ = chat([*flags, "--image", "a.png"], "What?")
    assert output.startswith(first) and output.endswith(first) and output != first * 3
