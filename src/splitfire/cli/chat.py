"""Implements `splitfire chat`, a conversation in the terminal with a local model or a running server."""

import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import IO, Annotated, Any

from typer import Argument, Option

from splitfire.cli import flags
from splitfire.cli.chat_images import Part, read_image, read_image_command
from splitfire.errors import RequestError, SplitfireError
from splitfire.sockets import base_url

Messages = list[dict[str, Any]]

_TEXT_ONLY = "this model reads no images: use one that has a vision tower, and serve it without --language-model-only"


def chat(
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A hub name or a folder. Leave it out to use a running server.")
    ] = None,
    url: Annotated[str, Option(help="The server to use when there is no MODEL.")] = "http://127.0.0.1:8000",
    api_key: flags.ApiKey = None,
    system: Annotated[str | None, Option(help="A system prompt.")] = None,
    image: Annotated[
        list[str] | None, Option(metavar="FILE", help="An image to send with the first message. It may be repeated.")
    ] = None,
    temperature: Annotated[float | None, Option(min=0, max=100, help="Default: the model's own.")] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Most tokens in an answer.")] = None,
    context: flags.Context = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    kv_memory: flags.KvMemory = None,
    speculate: flags.Speculate = "auto",
    draft: flags.Draft = None,
    weights: flags.Weights = "auto",
) -> None:
    """Talk to a model in the terminal.

    /image FILE adds an image to your next message, /clear starts again, Ctrl-C stops an answer and Ctrl-D leaves.
    """
    options: dict[str, Any] = {"temperature": temperature, "max_tokens": max_tokens}
    opening = [{"role": "system", "content": system}] if system else []
    images = [read_image(path) for path in image or ()]
    if model is None:
        local_flags = {
            "--context": context,
            "--device": device,
            "--dtype": dtype,
            "--kv-memory": kv_memory,
            "--speculate": speculate,
            "--draft": draft,
            "--weights": weights,
        }
        unused = [flag for flag, value in local_flags.items() if value not in (None, "auto")]
        if unused:
            _tell(f"Ignoring {', '.join(unused)}: without MODEL, the server's own settings apply.")
        url = base_url(url)
        api_key = flags.clean_secret("--api-key", api_key)
        _converse(
            partial(_ask_server, url, api_key, options), partial(_server_reads_images, url, api_key), opening, images
        )
        return
    from splitfire.llm import LLM

    with LLM(
        model,
        context=context,
        device=device,
        dtype=dtype,
        kv_memory=kv_memory,
        speculate=speculate,
        draft=draft,
        weights=weights,
    ) as llm:
        _converse(partial(llm.stream, **options), lambda: llm.reads_images, opening, images)


def _converse(
    ask: Callable[[Messages], Iterator[str]], reads_images: Callable[[], bool], opening: Messages, images: list[Part]
) -> None:
    """Answer each line that the user types.

    `ask` streams an answer, `opening` begins every conversation, and `images` go with the first message.
    """
    if images and not reads_images():
        raise SplitfireError(_TEXT_ONLY)
    history = opening
    for line in _lines():
        if line == "/clear":
            history = opening
            images = []
            continue
        command, _, argument = line.partition(" ")
        if command == "/image":
            added, line = _take_images(argument.strip(), reads_images)
            images = [*images, *added]
            if not line:
                continue
        content = [*images, {"type": "text", "text": line}] if images else line
        messages = [*history, {"role": "user", "content": content}]
        try:
            history = [*messages, {"role": "assistant", "content": _show_answer(ask, messages)}]
        except RequestError as error:
            if error.code == "context_length_exceeded":
                _tell("That does not fit the context: shorten it, or /clear the conversation.")
            elif error.status in (400, 413) and any(isinstance(message["content"], list) for message in messages):
                _tell(f"error: {error}")  # Another image, or /clear, may cure it.
            else:
                raise
            if images:
                _tell("The message's images are dropped with it.")
        images = []


def _take_images(argument: str, reads_images: Callable[[], bool]) -> tuple[list[Part], str]:
    """Carry out /image. Return its images, and any message on the same line. After an error, there are neither."""
    try:
        if not reads_images():
            raise SplitfireError(_TEXT_ONLY)
        images, message = read_image_command(argument)
    except SplitfireError as error:
        _tell(f"error: {error}")
        return [], ""
    if not message:
        _tell("Added to your next message.")
    return images, message


def _show_answer(ask: Callable[[Messages], Iterator[str]], messages: Messages) -> str:
    """Print an answer as it streams, until it ends or the user stops it, and return it."""
    answer = ""
    with contextlib.suppress(KeyboardInterrupt):
        for text in ask(messages):
            answer += text
            print(text, end="", flush=True)
    print(flush=True)
    return answer


def _tell(note: str) -> None:
    print(note, file=sys.stderr)


def _lines() -> Iterator[str]:
    """Yield the user's non-empty lines, until the input ends or the user types /exit or /quit."""
    interactive = sys.stdin.isatty()
    if interactive:
        with contextlib.suppress(ImportError):
            import readline  # noqa: F401  (importing it gives `input` line editing)
    with contextlib.suppress(EOFError):
        while True:
            line = input("> " if interactive else "").strip()
            if line in ("/exit", "/quit"):
                return
            if line:
                yield line.encode(errors="replace").decode()  # bytes that were not UTF-8 become question marks


def _ask_server(url: str, api_key: str | None, options: dict[str, Any], messages: Messages) -> Iterator[str]:
    """Yield the text of a server's streamed answer."""
    body = json.dumps({"messages": messages, "stream": True, **options}).encode()
    with _call_server(url, api_key, "/v1/chat/completions", body) as response:
        for line in response:
            if not line.startswith(b"data: {"):
                continue
            chunk = json.loads(line.removeprefix(b"data: "))
            _raise_any_error(chunk)
            for choice in chunk["choices"]:
                yield choice["delta"].get("content") or ""


def _server_reads_images(url: str, api_key: str | None) -> bool:
    with _call_server(url, api_key, "/status") as response:
        return bool(json.load(response).get("images"))


@contextlib.contextmanager
def _call_server(url: str, api_key: str | None, route: str, body: bytes | None = None) -> Iterator[IO[bytes]]:
    """Give a server's reply. A failure, even while the reply is being read, becomes an error for the user."""
    from http.client import HTTPException
    from urllib.error import HTTPError
    from urllib.request import Request, urlopen

    headers = {"Content-Type": "application/json"}
    if api_key:
        headers["Authorization"] = f"Bearer {api_key}"
    try:
        try:
            with urlopen(Request(url + route, body, headers)) as response:
                yield response
        except HTTPError as refusal:
            _raise_any_error(json.load(refusal), refusal.code)
            raise
    except (OSError, HTTPException, ValueError) as error:
        reason = getattr(error, "reason", error)
        raise SplitfireError(f"no server answers at {url} ({reason}): start one, or give a MODEL") from None


def _raise_any_error(body: dict[str, Any], status: int = 400) -> None:
    error = body.get("error")
    if isinstance(error, dict):
        raise RequestError(str(error.get("message")), code=error.get("code"), status=status)
