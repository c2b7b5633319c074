"""Writes a Messages reply, and this API's errors."""

import uuid

from msgspec import Raw

from splitfire.api.exchange import Exchange, Json, cache_miss, named_event
from splitfire.api.job import Choice, Usage
from splitfire.api.messages.request import read_request
from splitfire.errors import RequestError
from splitfire.text.conversation import ToolCall

_SIGNATURE = "unsigned"  # nothing checks it, but clients drop thinking that has none
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def error_body(error: RequestError) -> Json:
    kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": str(error)}}


class MessagesExchange(Exchange):
    def __init__(self, body: Json, model_name: str) -> None:
        asked, self.job = read_request(body)
        self.model, self.stream = asked.model, asked.stream
        self.id = f"msg_{uuid.uuid4().hex}"
        self._envelope = {"id": self.id, "type": "message", "role": "assistant", "model": model_name}
        self._started = False
        self._index = -1
        self._kind: str | None = None  # of the open block

    def whole(self, choices: list[Choice]) -> Json:
        choice, content = choices[0], []
        if choice.reasoning:
            content.append({"type": "thinking", "thinking": choice.reasoning, "signature": _SIGNATURE})
        if choice.text:
            content.append({"type": "text", "text": choice.text})
        return self._message(content + [_tool_use(call, Raw(call.arguments)) for call in choice.tool_calls], choice)

    def stream_idle(self) -> bytes:
        return named_event("ping") if self._started else super().stream_idle()

    def stream_delta(self, delta: Choice) -> bytes:
        events = b""
        if not self._started:  # not sooner: it reports cached tokens, which come with the first token
            self._started, events = True, named_event("message_start", message=self._message([], Choice(0)))
        for kind, text in (("thinking", delta.reasoning), ("text", delta.text)):
            if text:
                if kind != self._kind:
                    events += self._open({"type": kind, kind: ""} | ({"signature": ""} if kind == "thinking" else {}))
                events += self._delta({"type": f"{kind}_delta", kind: text})
        for call in delta.tool_calls:
            events += self._open(_tool_use(call, {}))
            events += self._delta({"type": "input_json_delta", "partial_json": call.arguments}) + self._close()
        if delta.finish_reason:
            events += self._close()
            events += named_event("message_delta", delta=_ending(delta), usage=_usage(self.progress.usage))
        return events

    def stream_end(self) -> bytes:
        return named_event("message_stop")

    def stream_error(self, error: RequestError) -> bytes:
        return named_event("error", error=error_body(error)["error"])

    def _message(self, content: list[Json], choice: Choice) -> Json:
        usage = self.progress.usage
        return self._envelope | {"content": content, **_ending(choice), "usage": _usage(usage)} | cache_miss(usage)

    def _open(self, block: Json) -> bytes:
        events = self._close()
        self._index, self._kind = self._index + 1, block["type"]
        return events + named_event("content_block_start", index=self._index, content_block=block)

    def _delta(self, delta: Json) -> bytes:
        return named_event("content_block_delta", index=self._index, delta=delta)

    def _close(self) -> bytes:
        kind, self._kind = self._kind, None
        events = self._delta({"type": "signature_delta", "signature": _SIGNATURE}) if kind == "thinking" else b""
        return events + named_event("content_block_stop", index=self._index) if kind else b""


def _tool_use(call: ToolCall, arguments: Raw | Json) -> Json:
    return {"type": "tool_use", "id": call.id, "name": call.name, "input": arguments}


def _ending(choice: Choice) -> Json:
    reason = "stop_sequence" if choice.stop_string else _STOP_REASONS.get(choice.finish_reason or "")
    return {"stop_reason": reason, "stop_sequence": choice.stop_string}


def _usage(usage: Usage) -> Json:
    """Here `input_tokens` leaves out the cached ones."""
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
