"""Chooses a worker. A pure function of the fleet, so that a simulator can call it too."""

from collections.abc import Sequence
from typing import Protocol, TypeVar

from splitfire.errors import RequestError

MAX_OPEN_REQUESTS = 4096  # on each worker, running and queued


class Candidate(Protocol):
    reserved_tokens: int

    @property
    def healthy(self) -> bool: ...

    @property
    def open_requests(self) -> int: ...


W = TypeVar("W", bound=Candidate)


def route(request_count: int, fleet: Sequence[W]) -> W:
    """The least loaded healthy worker with room for that many more requests."""
    if not (healthy := [worker for worker in fleet if worker.healthy]):
        raise RequestError("No worker is healthy.", code="unavailable", status=503)
    if not (roomy := [worker for worker in healthy if worker.open_requests + request_count <= MAX_OPEN_REQUESTS]):
        raise RequestError("The queue is full: try again shortly.", code="overloaded", status=429)
    return min(roomy, key=lambda worker: worker.reserved_tokens)
