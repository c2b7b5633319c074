"""Renders a conversation that has images, and tells which image each placeholder in the prompt stands for."""

import re
import secrets
from itertools import chain

from splitfire.errors import RequestError
from splitfire.text.calls.dialect import Dialect
from splitfire.text.controls import Controls
from splitfire.text.image_parts import IMAGE_TAG
from splitfire.text.template import ChatTemplate, Plain
from splitfire.vision.base import Vision

_WRITTEN = "Q" + secrets.token_hex(12)  # follows the tag of an image whose placeholder the template has written
_RENDERED_TAG = re.compile(f"{IMAGE_TAG.pattern}({_WRITTEN})?")
_IMAGE = {"type": "image"}
_DIALOGUE = [{"role": role, "content": ""} for role in ("user", "assistant", "user")]


class ImageTemplate:
    """Gives the model's template a list of parts for each message with images, if it shows images in that role.

    Any other message keeps its tags in its text, and `untag` writes the model's marker for those.
    """

    def __init__(self, template: ChatTemplate, dialect: Dialect, controls: Controls, vision: Vision) -> None:
        self._template = template
        self._controls = controls
        self._placeholder = vision.placeholder
        self._marker = vision.marker
        samples = {
            "system": [{"role": "system", "content": ""}, *_DIALOGUE],
            "user": _DIALOGUE,
            "assistant": _DIALOGUE,
            "tool": dialect.one_call(""),
        }
        self._roles = {role for role, sample in samples.items() if self._shows_images(role, sample)}

    def render(
        self, messages: list[Plain], tools: list[Plain] | None, options: Plain, *, add_generation_prompt: bool = True
    ) -> str:
        """Render as the model's template does, except that each image is still a tag."""
        tags: list[str] = []
        with_parts = [self._with_parts(message, tags) for message in messages]
        if tags:
            text = self._template.render(with_parts, tools, options, add_generation_prompt=add_generation_prompt)
            start, *rests = text.split(self._placeholder)
            # If the template has dropped or repeated an image, only tags in the text can tell which.
            if len(rests) == len(tags):
                return "".join([start, *(tag + _WRITTEN + rest for tag, rest in zip(tags, rests, strict=True))])
        return self._template.render(messages, tools, options, add_generation_prompt=add_generation_prompt)

    def untag(self, rendered: str) -> tuple[str, list[str]]:
        """Return the prompt with one placeholder for each image, and the tags of those images in the same order."""
        if self._placeholder in rendered:
            message = f"The chat template wrote {self._placeholder} where the request has no image."
            raise RequestError(message, param="messages")
        tags = []

        def placeholder(found: re.Match[str]) -> str:
            tags.append(found[1])
            return self._placeholder if found[2] else self._marker

        return _RENDERED_TAG.sub(placeholder, rendered), tags

    def _with_parts(self, message: Plain, tags: list[str]) -> Plain:
        """Return the message with a list of parts if it can have one, and then add its images' tags to `tags`."""
        if message["role"] not in self._roles or "tool_calls" in message:
            return message
        pieces = IMAGE_TAG.split(message["content"])
        # A template may join the texts on either side of an image, which must not spell a control token together.
        if len(pieces) == 1 or len(self._controls.cut("".join(pieces[::2]))) > 1:
            return message
        tags += pieces[1::2]
        parts = [_IMAGE if place % 2 else _text(piece) for place, piece in enumerate(pieces) if piece]
        return message | {"content": parts}

    def _shows_images(self, role: str, sample: list[Plain]) -> bool:
        """Whether the template shows both the text and the image of each of that role's messages, and all in order."""
        messages = []
        words = []
        for number, message in enumerate(sample):
            word = f"WORD{number}"
            if "tool_calls" not in message:
                words.append([word, self._placeholder] if message["role"] == role else [word])
                message = message | {"content": [_text(word), _IMAGE] if message["role"] == role else word}
            messages.append(message)
        try:
            text = self._template.render(messages, None, {})
        except RequestError:
            return False
        return re.findall(rf"WORD\d|{re.escape(self._placeholder)}", text) == list(chain.from_iterable(words))


def _text(text: str) -> Plain:
    return {"type": "text", "text": text}
