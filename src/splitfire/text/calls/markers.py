"""Tells a marker token from text that spells it, by writing the token as one character that no text has."""

from collections.abc import Iterable

from splitfire.text.calls.formats import MARKER, Form
from splitfire.text.tokenizer import Tokenizer

_FIRST_SURROGATE = 0xD800  # decoded UTF-8 never has a surrogate


class Markers:
    """Gives each marker token a character of its own. A marker that the tokenizer has no token for stays as text."""

    def __init__(self, spellings: Iterable[str], tokenizer: Tokenizer) -> None:
        tokens = sorted(tokenizer.added_ids.keys() & set(spellings))
        self._characters = {spelling: chr(_FIRST_SURROGATE + n) for n, spelling in enumerate(tokens)}
        self.character_of = {
            tokenizer.added_ids[spelling]: character for spelling, character in self._characters.items()
        }
        self.id_of = {character: token for token, character in self.character_of.items()}

    def mark(self, text: str) -> str:
        """Replace each marker that has a token by its character."""
        return MARKER.sub(lambda found: self._characters.get(found[0], found[0]), text)

    def opener(self, form: Form) -> str | None:
        """Return the marker that a form begins with, as a token's character or as text, or None for a bare form.

        The form must have been through `mark`.
        """
        if form.lead[0] in self.id_of:
            return form.lead[0]
        if form.lead[0] == "<" and form.lead[1] in self.id_of:  # DSML's token follows the bracket of its tag.
            return form.lead[:2]
        found = MARKER.match(form.lead)
        return found[0] if found else None
