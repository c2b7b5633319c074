"""Tells a marker token from text that spells it, by writing the token as one character that no text has."""

from collections.abc import Iterable

from splitfire.text.calls.formats import MARKER, Form
from splitfire.text.tokenizer import Tokenizer

_FIRST = 0xD800  # decoded UTF-8 never has a surrogate


class Markers:
    """Those that the tokenizer has no token for stay as text."""

    def __init__(self, spellings: Iterable[str], tokenizer: Tokenizer) -> None:
        tokens = sorted(tokenizer.added_ids.keys() & set(spellings))
        self._characters = {spelling: chr(_FIRST + n) for n, spelling in enumerate(tokens)}
        self.character_of = {tokenizer.added_ids[spelling]: one for spelling, one in self._characters.items()}
        self.id_of = {character: token for token, character in self.character_of.items()}

    def mark(self, text: str) -> str:
        return MARKER.sub(lambda found: self._characters.get(found[0], found[0]), text)

    def opener(self, form: Form) -> str | None:
        """The marker that a marked form begins with, as a token or as text. None for a bare form."""
        if form.lead[0] in self.id_of:
            return form.lead[0]
        return found[0] if (found := MARKER.match(form.lead)) else None
