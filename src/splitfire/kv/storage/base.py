"""Defines what a rank does with the entries of a persistent tier. The leader's tier decides which entries those are."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from splitfire.kv.staging import HostBuffer
from splitfire.kv.storage.entries import Entries


class UnfinishedReadError(Exception):
    """A read failed, but may still write to its buffer."""


class ReadResult(NamedTuple):
    present: int  # how many entries were read before the first missing one
    intact: int  # how many of those come before the first damaged one
    is_unfinished: bool = False  # the buffer must not be used again


class Storage(ABC):
    """One process's access to the bytes of a tier's entries."""

    def read(self, keys: Sequence[bytes], entries: Entries) -> ReadResult:
        """Read the keys' entries into the first rows of `entries`, and check them."""
        try:
            present = self._get(keys, entries)
        except UnfinishedReadError:
            return ReadResult(0, 0, is_unfinished=True)
        intact = sum(takewhile(bool, (entries.is_intact(index, keys[index]) for index in range(present))))
        return ReadResult(present, intact)

    def write(self, keys: Sequence[bytes], following: Sequence[int], entries: Entries) -> None:
        """Store the pages in the first rows of `entries`. `following` has the token after each."""
        for index, (key, token) in enumerate(zip(keys, following, strict=True)):
            entries.seal(index, key, token)
        self._put(keys, entries)

    def forget(self, buffer: HostBuffer) -> None:  # noqa: B027
        """Let go of a buffer that will not be used again. No call may be using it."""

    @abstractmethod
    def _get(self, keys: Sequence[bytes], entries: Entries) -> int:
        """Read the keys' entries in order up to the first missing key, and return how many. Some may be damaged."""

    @abstractmethod
    def _put(self, keys: Sequence[bytes], entries: Entries) -> None: ...
