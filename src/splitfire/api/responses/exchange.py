"""Writes a Responses reply. A whole one is the last event of the stream that it would have been."""

import itertools
import json
import time
import uuid

from splitfire.api.exchange import Exchange, Json, cache_miss, named_event
from splitfire.api.job import Choice, Usage
from splitfire.api.responses.request import PLAIN_REASONING, read_request
from splitfire.errors import RequestError
from splitfire.text.conversation import ToolCall

_ECHOED: Json = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "reasoning": None,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}
_EMPTY_ITEMS: dict[str, tuple[str, Json]] = {
    "reasoning_text": ("rs", {"type": "reasoning", "summary": [], "content": []}),
    "output_text": ("msg", {"type": "message", "role": "assistant", "content": []}),
}


class ResponsesExchange(Exchange):
    def __init__(self, body: Json, model_name: str) -> None:
        asked, self.job, self._declared = read_request(body)
        self.model, self.stream = asked.model, asked.stream
        self.id = _new_id("resp")
        self._output: list[Json] = []  # the items that are done
        self._response: Json = {
            "id": self.id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "status": "in_progress",
            "output": self._output,
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
            **{key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()},
        }
        self._numbers = itertools.count()
        self._item: Json = {}  # the one being written
        self._kind: str | None = None  # of its text, while that is open
        self._pieces: list[str] = []

    def whole(self, choices: list[Choice]) -> Json:
        self.stream_delta(choices[0])
        return self._response

    def stream_start(self) -> bytes:
        return self._event("created", response=self._response) + self.stream_idle()

    def stream_idle(self) -> bytes:
        """Codex does not count a comment as a sign of life."""
        return self._event("in_progress", response=self._response)

    def stream_delta(self, delta: Choice) -> bytes:
        events = self._write("reasoning_text", delta.reasoning) + self._write("output_text", delta.text)
        events += b"".join(map(self._write_call, delta.tool_calls))
        if delta.finish_reason:
            cut, usage = delta.finish_reason == "length", self.progress.usage
            status = "incomplete" if cut else "completed"
            events += self._close_text(status)
            details = {"reason": "max_output_tokens"} if cut else None
            self._response |= {"status": status, "incomplete_details": details, "usage": _usage(usage)}
            self._response |= cache_miss(usage)
        return events

    def stream_end(self) -> bytes:
        return self._event(self._response["status"], response=self._response)

    def stream_error(self, error: RequestError) -> bytes:
        failure = {"code": "server_error" if error.status >= 500 else "invalid_prompt", "message": str(error)}
        self._response |= {"status": "failed", "error": failure}
        return self.stream_end()

    def _write(self, kind: str, text: str) -> bytes:
        if not text:
            return b""
        events = b""
        if kind != self._kind:
            events = self._open(*_EMPTY_ITEMS[kind])
            self._kind, self._pieces = kind, []
            events += self._part_event("content_part.added", part=self._part(""))
        self._pieces.append(text)
        return events + self._part_event(f"{kind}.delta", delta=text, logprobs=[])

    def _close_text(self, status: str) -> bytes:
        if not self._kind:
            return b""
        part = self._part("".join(self._pieces))
        events = self._part_event(f"{self._kind}.done", text=part["text"], logprobs=[])
        # Some clients send reasoning back only in this field, and without it the next turn would miss the cache.
        sealed = {"encrypted_content": PLAIN_REASONING + part["text"]} if self._kind == "reasoning_text" else {}
        self._kind = None
        return events + self._part_event("content_part.done", part=part) + self._close(status, content=[part], **sealed)

    def _write_call(self, call: ToolCall) -> bytes:
        declared = self._declared[call.name]
        prefix, kind, field, value = "fc", "function_call", "arguments", call.arguments
        if declared.freeform:
            prefix, kind, field, value = "ctc", "custom_tool_call", "input", json.loads(call.arguments)["input"]
        item = {"type": kind, "call_id": call.id, "name": declared.name, field: ""}
        events = self._open(prefix, item | ({"namespace": declared.namespace} if declared.namespace else {}))
        events += self._item_event(f"{kind}_{field}.delta", delta=value)
        events += self._item_event(f"{kind}_{field}.done", name=declared.name, **{field: value})
        return events + self._close("completed", **{field: value})

    def _open(self, prefix: str, item: Json) -> bytes:
        events = self._close_text("completed")
        self._item = {"id": _new_id(prefix), "status": "in_progress", **item}
        return events + self._event("output_item.added", output_index=len(self._output), item=self._item)

    def _close(self, status: str, **fields: object) -> bytes:
        self._output.append(self._item | fields | {"status": status})
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _part(self, text: str) -> Json:
        return {"type": self._kind, "text": text} | ({"annotations": []} if self._kind == "output_text" else {})

    def _part_event(self, kind: str, **fields: object) -> bytes:
        return self._item_event(kind, content_index=0, **fields)

    def _item_event(self, kind: str, **fields: object) -> bytes:
        return self._event(kind, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, kind: str, **fields: object) -> bytes:
        return named_event(f"response.{kind}", sequence_number=next(self._numbers), **fields)


def _new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex}"


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens,
        "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
        "output_tokens": usage.completion_tokens,
        "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
    }
