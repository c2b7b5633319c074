"""Turns the parts of a message into text. The chat-like APIs share this, because clients mix their kinds of parts."""

import secrets

from msgspec import Struct

from splitfire.api.exchange import Json
from splitfire.errors import RequestError

# The type of a part whose text is an image's tag. No client can guess it.
TAKEN_IMAGE = secrets.token_hex(16)
_TEXT_TYPES = ("text", "input_text", "output_text", "summary_text", "reasoning_text", TAKEN_IMAGE)
_REASONING_TYPES = ("thinking", "reasoning", "reasoning_content")
# For each type of part that a text-only model cannot read, what the model is told that the part was.
_MEDIA = {
    **dict.fromkeys(("image", "image_url", "image_pil", "image_file", "image_embeds", "input_image"), "An image"),
    **dict.fromkeys(("computer_screenshot", "browser_state"), "A view of the screen"),
    **dict.fromkeys(("audio", "audio_url", "audio_embeds", "input_audio", "output_audio"), "An audio clip"),
    **dict.fromkeys(("video", "video_url", "input_video", "input_video_reference"), "A video"),
    **dict.fromkeys(("file", "input_file", "document", "container_upload"), "A file"),
    "encrypted_content": "Encrypted content",
}
_CIPHERTEXT_START = "gAAAA"  # OpenAI's encrypted content is a Fernet token.


class Source(Struct):
    """Where a document's content is."""

    type: str | None = None
    data: str | None = None
    content: "str | list[Part] | None" = None


class Part(Struct):
    """What OpenAI calls a content part, and Anthropic a content block."""

    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: "str | list[Part] | None" = None
    reasoning: str | None = None
    encrypted_content: str | None = None
    content: "str | list[Part] | Json | None" = None
    # The fields of a document or a search result.
    source: str | Source | None = None
    title: str | None = None
    context: str | None = None
    # The fields of a call, a result, or a mention of a tool.
    id: str | None = None
    name: str | None = None
    input: str | Json | None = None
    tool_use_id: str | None = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    tool: Json | None = None
    tool_changes: "list[Part] | None" = None


Content = str | list[Part] | Json | None


def text(content: Content, separator: str, param: str) -> str:
    """Join the text of some content. Raises RequestError, which names `param`, for a part of an unknown type.

    No separator stands beside an image, because the model's template decides what surrounds one.
    """
    if isinstance(content, dict):
        raise RequestError("A part's content should be text or a list of parts.", param=param)
    if not isinstance(content, list):
        return content or ""
    texts = []
    gap = ""
    for part in content:
        part_text = _part_text(part, param)
        if part_text is None:
            raise RequestError(f"Message parts of type {part.type:.40} are not supported.", param=param)
        is_image = part.type == TAKEN_IMAGE
        if gap and not is_image:
            texts.append(gap)
        texts.append(part_text)
        gap = "" if is_image else separator
    return "".join(texts)


def answer_text(content: str | list[Part] | None, param: str) -> str:
    """Join the text of a past answer.

    Another provider may have written the answer, with parts of its own. Parts of unknown types are therefore skipped.
    """
    if not isinstance(content, list):
        return content or ""
    return "".join(_part_text(part, param) or "" for part in content if part.type != "reasoning_text")


def reasoning_text(content: str | list[Part] | None, param: str) -> str:
    """Join the reasoning among the parts of a past answer."""
    if not isinstance(content, list):
        return ""
    thoughts = [part for part in content if part.type in (*_REASONING_TYPES, "reasoning_text")]
    return "".join(text(part.thinking or part.reasoning or part.text, "", param) for part in thoughts)


def result_text(result: Part, param: str) -> str:
    """Return the text of a tool_result part."""
    failed = bool(result.is_error) or result.status == "failed"
    return marked_if_failed(text(result.content, "\n", param), failed)


def marked_if_failed(result: str, failed: bool) -> str:
    """Templates have no field for a tool's failure, so the result's text has to say it."""
    return f"Error: {result}" if failed else result


def left_out(part: Part) -> str:
    """Return the note that a text-only model reads in place of an image, a sound or a file.

    The note is the same in every turn, so the conversation stays in the cache.
    """
    return f"[{_MEDIA[part.type]} was left out here, because you can read only text.]"


def _part_text(part: Part, param: str) -> str | None:
    """Return what the model reads for a part, or None if the part's type is unknown."""
    if part.type in _TEXT_TYPES or part.type == "refusal":
        written = part.refusal if part.type == "refusal" and part.refusal is not None else part.text
        return written or ""
    if part.type == "tool_reference":
        return part.tool_name or ""
    if part.type == "compaction":
        return text(part.content, "\n", param)
    if part.type == "search_result":
        return _with_heading(part, text(part.content, "\n", param))
    source = part.source
    if part.type == "document" and isinstance(source, Source) and source.type in ("text", "content"):
        return _with_heading(part, text(source.data or source.content, "\n", param))
    # Codex labels a message between agents as encrypted even when this server's model wrote it, in plain text.
    if part.type == "encrypted_content" and not (part.encrypted_content or "").startswith(_CIPHERTEXT_START):
        return part.encrypted_content or ""
    if part.type in _MEDIA:
        return _with_heading(part, left_out(part))
    return None


def _with_heading(part: Part, body: str) -> str:
    """Put a line before a document or a search result for each thing that the part says about it."""
    source = part.source if part.type == "search_result" else None
    facts = {"Title": part.title, "Source": source, "Context": part.context}
    heading = [f"{label}: {value}" for label, value in facts.items() if value and isinstance(value, str)]
    return "\n".join([*heading, body])
