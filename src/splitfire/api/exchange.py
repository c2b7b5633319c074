"""One HTTP request and its response, as the gateway sees them whichever API they are in."""

from abc import ABC, abstractmethod
from typing import Any

import msgspec

from splitfire.api.job import Choice, Job, Usage
from splitfire.errors import RequestError

Json = dict[str, Any]


class Exchange(ABC):
    """Built from a request's body and the served model's name. The stream methods return server-sent events."""

    job: Job
    model: str | None  # the one asked for
    stream: bool
    prompt_ids: list[list[int]]  # set by the gateway, once it has tokenised

    @abstractmethod
    def __init__(self, body: Json, model_name: str) -> None: ...

    @abstractmethod
    def whole(self, choices: list[Choice], usage: Usage) -> Json: ...

    @abstractmethod
    def stream_delta(self, delta: Choice) -> bytes: ...

    @abstractmethod
    def stream_end(self, usage: Usage) -> bytes: ...

    @abstractmethod
    def stream_error(self, error: RequestError) -> bytes: ...

    def stream_start(self) -> bytes:
        return b""

    def stream_idle(self) -> bytes:
        """Keeps a client from timing out during a long wait for the first token."""
        return b": waiting\n\n"


def event(data: Json) -> bytes:
    return b"data: %b\n\n" % msgspec.json.encode(data)
