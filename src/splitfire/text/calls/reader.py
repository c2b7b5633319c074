"""Reads and trims text that arrives in pieces, whatever its format."""

from collections.abc import Callable, Generator
from typing import TypeVar

from splitfire.text.calls.spellings import length_at_start

T = TypeVar("T")
Reading = Generator[None, None, T]  # a part of a parser, which yields whenever it needs more text


class Trimmed:
    """Strips from a stream of text the blanks that a template puts around it.

    Blanks at the end are held back until it is known what follows them.
    """

    def __init__(self, leading: int, trailing: int | None) -> None:
        self._leading = leading  # how many blanks may still be removed from the start
        self._trailing = trailing  # how many to remove from the end; None if no other part can follow the text
        self._held = ""
        self._begun = False

    def push(self, text: str) -> str:
        if self._leading:
            cut = min(self._leading, len(text) - len(text.lstrip()))
            text = text[cut:]
            self._leading = 0 if text else self._leading - cut
        if self._trailing is None:
            return text
        stripped = text.rstrip()
        if not stripped:
            self._held += text
            return ""
        ready = self._held + stripped
        self._held = text.removeprefix(stripped)
        self._begun = True
        return ready

    def close(self, *, followed: bool) -> str:
        """Return the held blanks. If another part of the answer follows, leave out the template's padding."""
        held = self._held
        self._held = ""
        if not followed:
            return held
        if not self._begun:  # the text is only blanks
            return ""
        return held[: max(0, len(held) - (self._trailing or 0))]


class Reader:
    """Holds the text that a parser has not read yet, and waits for more where that text does not decide a question."""

    def __init__(self) -> None:
        self._unread = ""

    def _until(self, ending: str, on_text: Callable[[str], None] = lambda text: None) -> Reading[str]:
        """Consume text up to and including `ending`. Return the text before it, whose parts also go to `on_text`."""
        parts = []
        while (place := self._unread.find(ending)) < 0:
            parts.append(self._take(max(0, len(self._unread) - len(ending))))
            on_text(parts[-1])
            yield
        parts.append(self._take(place + len(ending))[:place])
        on_text(parts[-1])
        return "".join(parts)

    def _length(self, text: str) -> Reading[int]:
        """Return the length with which `text`, which may have gaps, comes next, or -1. Wait until that is certain."""
        while (length := length_at_start(text, self._unread)) is None:
            yield
        return length

    def _peek(self, text: str) -> Reading[bool]:
        return (yield from self._length(text)) >= 0

    def _peek_any(self, texts: list[str]) -> Reading[bool]:
        for text in texts:
            if (yield from self._peek(text)):
                return True
        return False

    def _accept(self, text: str) -> Reading[bool]:
        """Consume `text` if it comes next, and return whether it did."""
        length = yield from self._length(text)
        self._take(max(length, 0))
        return length >= 0

    def _take(self, count: int) -> str:
        taken = self._unread[:count]
        self._unread = self._unread[count:]
        return taken
