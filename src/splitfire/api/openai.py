"""What OpenAI's chat and completions APIs have in common: the envelope, usage and errors."""

import time
import uuid
from abc import abstractmethod

from msgspec import Struct

from splitfire.api.exchange import Exchange, Json, cache_miss, event
from splitfire.api.job import Choice, Options, Usage
from splitfire.errors import RequestError

_ERROR_TYPES = {401: "authentication_error", 429: "rate_limit_error"}


class StreamOptions(Struct):
    include_usage: bool | None = None


class CommonBody(Options, kw_only=True):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    return_token_ids: bool = False


def error_body(error: RequestError) -> Json:
    kind = "server_error" if error.status >= 500 else _ERROR_TYPES.get(error.status, "invalid_request_error")
    return {"error": {"message": str(error), "type": kind, "param": error.param, "code": error.code}}


class ChoicesExchange(Exchange):
    def _open(self, body: CommonBody, model_name: str, id_prefix: str, whole_object: str, chunk_object: str) -> None:
        self.model, self.stream = body.model, body.stream
        self._return_token_ids = body.return_token_ids
        self._include_usage = bool(body.stream_options and body.stream_options.include_usage)
        self.id = f"{id_prefix}-{uuid.uuid4().hex}"
        envelope = {"id": self.id, "created": int(time.time()), "model": model_name}
        self._whole = envelope | {"object": whole_object}
        self._chunk: Json = envelope | {"object": chunk_object} | ({"usage": None} if self._include_usage else {})

    @abstractmethod
    def _content(self, choice: Choice, streamed: bool) -> Json: ...

    def whole(self, choices: list[Choice]) -> Json:
        written, usage = [self._choice(choice, False) for choice in choices], self.progress.usage
        return self._whole | {"choices": written, "usage": _usage(usage)} | cache_miss(usage)

    def stream_delta(self, delta: Choice) -> bytes:
        if delta.finish_reason:
            return event(self._chunk | {"choices": [self._choice(delta, True)]} | cache_miss(self.progress.usage))
        if delta.text or delta.reasoning or delta.tool_calls or delta.logprobs or self._return_token_ids:
            return event(self._chunk | {"choices": [self._choice(delta, True)]})
        return b""

    def stream_end(self) -> bytes:
        last = event(self._chunk | {"choices": [], "usage": _usage(self.progress.usage)})
        return last * self._include_usage + b"data: [DONE]\n\n"

    def stream_error(self, error: RequestError) -> bytes:
        return event(error_body(error)) + b"data: [DONE]\n\n"

    def _choice(self, choice: Choice, streamed: bool) -> Json:
        fields = {"index": choice.index, **self._content(choice, streamed), "finish_reason": choice.finish_reason}
        return fields | {"token_ids": choice.token_ids} if self._return_token_ids else fields


def _usage(usage: Usage) -> Json:
    return {
        "prompt_tokens": usage.prompt_tokens,
        "completion_tokens": usage.completion_tokens,
        "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        "completion_tokens_details": {
            "reasoning_tokens": usage.reasoning_tokens,
            "accepted_prediction_tokens": usage.accepted_drafts,
            "rejected_prediction_tokens": usage.rejected_drafts,
        },
    }
