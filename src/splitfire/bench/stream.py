"""Reads a streamed completion, noting when its tokens came."""

import msgspec

from splitfire.bench.stats import Reply
from splitfire.errors import RequestError


class _Choice(msgspec.Struct):
    text: str | None = None
    finish_reason: str | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: object = None


_decode = msgspec.json.Decoder(_Event).decode


def complaint(body: bytes) -> str:
    """What an error's body says, on one line. Servers nest it in different ways."""
    try:
        said = msgspec.json.decode(body)
    except ValueError:
        said = body.decode(errors="replace")
    for key in ("error", "detail", "message"):
        said = said.get(key, said) if isinstance(said, dict) else said
    return " ".join(str(said).split())[:300]


class Stream:
    """Events that arrive together are one chunk: a burst must not pass for tokens with no gap between them."""

    def __init__(self, prompt_tokens: int, asked_tokens: int) -> None:
        self._prompt_tokens, self._asked_tokens = prompt_tokens, asked_tokens
        self._rest = b""
        self._texts_s: list[float] = []
        self._finish: tuple[str, float] | None = None
        self._usage: _Usage | None = None

    def feed(self, data: bytes, since_sent_s: float) -> None:
        *lines, self._rest = (self._rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) not in (b"", b"[DONE]"):
                self._read(payload, since_sent_s)

    def reply(self) -> Reply:
        if not self._finish:
            raise RequestError("the stream ended before its answer did")
        (reason, finish_s), times_s = self._finish, self._texts_s
        guess = self._asked_tokens if reason == "length" else len(times_s)
        usage = self._usage or _Usage(self._prompt_tokens, guess)
        # A closing event without text may only say why the answer ended, or may carry tokens that spell nothing.
        if len(times_s) < max(usage.completion_tokens, 1):
            times_s = [*times_s, finish_s]
        cached = usage.prompt_tokens_details.cached_tokens if usage.prompt_tokens_details else None
        return Reply(sorted(set(times_s)), usage.prompt_tokens, cached, usage.completion_tokens, self._asked_tokens)

    def _read(self, payload: bytes, since_sent_s: float) -> None:
        try:
            event = _decode(payload)
        except ValueError as error:
            raise RequestError(f"the stream holds something that is not a completion: {error}") from None
        if event.error:
            raise RequestError(f"the stream ended with an error: {complaint(payload)}")
        self._usage = event.usage or self._usage
        for choice in event.choices or ():
            if choice.text:
                self._texts_s.append(since_sent_s)
            if choice.finish_reason in ("abort", "error"):
                raise RequestError(f"the server ended the answer with {choice.finish_reason!r}")
            if choice.finish_reason:
                self._finish = choice.finish_reason, since_sent_s
