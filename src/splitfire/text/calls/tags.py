"""Writes Lark expressions for the tags around arguments, in the syntaxes whose markers are tokens."""

from splitfire.text.calls.formats import MARKER
from splitfire.text.grammars.rules import Rules
from splitfire.text.grammars.spelling import literal


def tagged(text: str, rules: Rules) -> str:
    """Return an expression for exactly this text, with each of its markers as a token."""
    parts = MARKER.split(text)  # texts and markers in alternation
    return " ".join(rules.marker(part) if place % 2 else literal(part) for place, part in enumerate(parts) if part)


def between_tags(before: str, body: str, after: str, rules: Rules, *, needs_walk: bool = False) -> str:
    """Return an expression for the text `before`, the terminal `body`, and the text `after`.

    The text on each side, as far as the nearest token, joins the terminal. The lexer takes the longest match and never
    goes back, so a string that stood alone would swallow the `</` with which its closing tag begins.
    """
    lead = MARKER.split(before)[-1]
    trail = MARKER.split(after)[0]
    middle = rules.terminal(f"{literal(lead)} ({body}) {literal(trail)}", needs_walk=needs_walk)
    return f"{tagged(before.removesuffix(lead), rules)} {middle} {tagged(after.removeprefix(trail), rules)}"
