"""Codes chunks on several threads, with only a few of them in memory."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cache
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

_THREADS = min(16, os.cpu_count() or 1)


def in_order(work: Callable[[T], R], items: Iterable[T]) -> Iterator[R]:
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(_pool().submit(work, item))
        if len(pending) > 2 * _THREADS:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


@cache
def _pool() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_THREADS, "bundle")
