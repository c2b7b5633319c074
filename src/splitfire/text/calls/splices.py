"""Writes into a rendered prompt the parts of past calls that a template drops, moves or spells its own way.

Without them, the next prompt would differ from what the model wrote, and would miss the cache from there on.
"""

from splitfire.text.calls.formats import ASSISTANT, END_CALL, END_MESSAGE, MARKER, PREAMBLE, Format
from splitfire.text.template import Plain

# A message with calls may have these keys, which no template reads.
TEXT_BEFORE = "text_before_calls"
AS_WRITTEN = "call_as_written"  # a call in Harmony, from its header to the end of its arguments


def splice(rendered: str, messages: list[Plain], call_format: Format) -> str:
    """Return the prompt with the messages' `TEXT_BEFORE` and `AS_WRITTEN` in their places.

    Calls are found by their opening markers, which only the template can have written.
    """
    if not any(message.get(TEXT_BEFORE) or AS_WRITTEN in message for message in messages):
        return rendered
    form = call_format.forms[0]
    opener = ASSISTANT + form.lead if call_format.is_harmony else MARKER.findall(form.lead)[0]
    owners: list[Plain] = []  # for each opener, the message if the opener is its first
    for message in messages:
        if calls := message.get("tool_calls"):
            owners += [message] if form.open else [message, *[{}] * (len(calls) - 1)]
    start, *rests = rendered.split(opener)
    if len(rests) != len(owners):  # an edited template may write the opener elsewhere too
        return rendered
    parts = [start]
    for owner, rest in zip(owners, rests, strict=True):
        text = owner.get(TEXT_BEFORE, "")
        parts.append(ASSISTANT + PREAMBLE + text + END_MESSAGE if text and call_format.is_harmony else text)
        if AS_WRITTEN in owner:
            parts += ASSISTANT, owner[AS_WRITTEN], END_CALL, rest.partition(END_CALL)[2]
        else:
            parts += opener, rest
    return "".join(parts)
