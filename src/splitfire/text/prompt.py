"""Writes a conversation as a prompt, with the model's template and with a fallback for what the template lacks."""

import json
from collections import defaultdict, deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import groupby
from operator import attrgetter
from os.path import commonprefix

from splitfire.errors import RequestError
from splitfire.fair_pool import stop_if_cancelled
from splitfire.text.build_cache import BuildCache
from splitfire.text.calls import typescript
from splitfire.text.calls.call_ids import short_id
from splitfire.text.calls.channels import as_written
from splitfire.text.calls.declarations import with_declaration
from splitfire.text.calls.dialect import Dialect
from splitfire.text.calls.formats import FINAL
from splitfire.text.calls.splices import AS_WRITTEN, TEXT_BEFORE, splice
from splitfire.text.controls import Controls
from splitfire.text.conversation import Conversation, Message, ToolCall, mend_surrogates
from splitfire.text.image_parts import IMAGE_TAG, ImagePart
from splitfire.text.image_template import ImageTemplate
from splitfire.text.results import as_user_text, client_id, in_call_order, strictly_paired
from splitfire.text.simpler import simpler_forms, with_one_system, with_system_in_last_user
from splitfire.text.template import ChatTemplate, Plain
from splitfire.vision.base import Vision

# Small models are sensitive to this wording. Told "Do not call a tool", Granite tries to call one all the same.
_NO_CALLS = "You cannot use any function now. Answer in words, or explain why you cannot."
_PREFILL_PLACE = "PLACE_OF_THE_PREFILL"
_CALLS_BYTES = 64 << 20
_NOT_JSON: Plain = {}  # stands for past arguments that are not a JSON object

_Template = ChatTemplate | ImageTemplate


class Prompter:
    """Adapts a conversation to what the model's template can show, and renders it."""

    def __init__(
        self, template: ChatTemplate, dialect: Dialect, controls: Controls, vision: Vision | None = None
    ) -> None:
        self._template = template
        self._dialect = dialect
        self._controls = controls
        self._past_calls = BuildCache(_CALLS_BYTES)
        self._image_template = vision and ImageTemplate(template, dialect, controls, vision)

    def render(self, conversation: Conversation, salt: str = "") -> str:
        """Return the prompt, with the client's control-token text still shielded. `salt` is the cache salt."""
        return self.render_with_images(conversation, salt)[0]

    def render_with_images(self, conversation: Conversation, salt: str) -> tuple[str, list[ImagePart]]:
        """Like `render`, but also return the image that each of the prompt's placeholders stands for."""
        if not conversation.images:
            return self._write(self._template, conversation, salt), []
        assert self._image_template, "images are taken only for a model that reads them"
        if IMAGE_TAG.search(conversation.prefill):
            raise RequestError("An answer that is prefilled cannot have an image.", param="messages")
        text, tags = self._image_template.untag(self._write(self._image_template, conversation, salt))
        # The copies of one image have the same tag, and differ only in their origins.
        copies: defaultdict[str, deque[ImagePart]] = defaultdict(deque)
        for image in conversation.images:
            copies[image.tag].append(image)
        return text, [copies[tag].popleft() if len(copies[tag]) > 1 else copies[tag][0] for tag in tags]

    def _write(self, template: _Template, conversation: Conversation, salt: str) -> str:
        dialect = self._dialect
        options = dialect.with_effort(conversation.template_options)
        shield = self._controls.shield
        if taken := self._template.reserved & options.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}.", param="chat_template_kwargs")

        messages = list(self._history(self._paired(conversation), salt))
        if not dialect.shows_every_system and any(message["role"] == "system" for message in messages[1:]):
            messages = with_one_system(messages)
        if self.adds_note(conversation):
            messages = _with_note(messages, _NO_CALLS)

        tools: list[Plain] = []
        for tool in conversation.tools:
            stop_if_cancelled()
            tools.append({"type": "function", "function": shield(tool.function)})
        if tools and not dialect.declares_tools:
            messages = with_declaration(messages, [tool["function"] for tool in tools], dialect.format)
            tools = []
        if tools and dialect.format.typescript:
            tools = [json.loads(json.dumps(tool, sort_keys=True)) for tool in tools]
            options = options | {"tools_ts_str": typescript.declare([tool["function"] for tool in tools])}

        if conversation.prefill:
            text = self._before_prefill(template, messages, tools, options, conversation.prefill)
            text += shield(conversation.prefill, but_markers=True)
        else:
            text = self._render(template, messages, tools, options, opens_answer=conversation.add_generation_prompt)
        return text if text.isascii() else mend_surrogates(text)

    def adds_note(self, conversation: Conversation) -> bool:
        """Whether the prompt ends by telling the model not to call its tools, because a grammar alone cannot stop it.

        The tools stay declared, since a prompt without them would differ from the cached prompt at its very start.
        """
        forbids_tools = conversation.choice.mode == "none" and bool(conversation.tools)
        opens_answer = conversation.add_generation_prompt or bool(conversation.prefill)
        return forbids_tools and opens_answer and not self._dialect.can_forbid_calls

    def _paired(self, conversation: Conversation) -> list[Message]:
        """Return the messages with each result where the template will show it as the answer to its call."""
        call_format = self._dialect.format
        if not call_format.is_strict:
            return in_call_order(conversation.messages, call_format.call_id)
        opens_answer = conversation.add_generation_prompt or bool(conversation.prefill)
        return strictly_paired(conversation.messages, one_by_one=call_format.is_harmony, opens_answer=opens_answer)

    def _before_prefill(
        self, template: _Template, messages: list[Plain], tools: list[Plain], options: Plain, prefill: str
    ) -> str:
        """Return the prompt up to a prefill, which is what the template writes before the text of a last answer.

        The usual opener serves instead if the template would drop that answer, or would rewrite the history for it.
        """
        opened = self._render(template, messages, tools, options, opens_answer=True)
        if self._dialect.format.is_harmony:
            return opened + FINAL
        tags = self._dialect.tags
        opens_reasoning = opened.rstrip().endswith(tags.opening)
        if self._dialect.begins_with_reasoning(prefill):  # the prefill brings its own reasoning
            return opened.rstrip().removesuffix(tags.opening) if opens_reasoning else opened

        answer = {"role": "assistant", "content": _PREFILL_PLACE}
        with suppress(RequestError):
            # This may end with an end token.
            unopened = self._render(template, messages, tools, options, opens_answer=False)
            history = commonprefix([opened, unopened])  # noqa: RUF071
            answered = self._render(template, [*messages, answer], tools, options, opens_answer=False)
            before, found, _ = answered.rpartition(_PREFILL_PLACE)
            if found and before.startswith(history):
                return before
        return opened + tags.end if opens_reasoning else opened

    def _render(
        self, template: _Template, messages: list[Plain], tools: list[Plain], options: Plain, *, opens_answer: bool
    ) -> str:
        """Render the messages, and if the template refuses them, try simpler forms.

        Some templates want roles to alternate, at most one system message or none, or a description of every tool.
        """
        try:
            return self._render_once(template, messages, tools, options, opens_answer)
        except RequestError as error:
            refusal = error
        for simpler_messages, simpler_tools in simpler_forms(messages, tools):
            with suppress(RequestError):
                return self._render_once(template, simpler_messages, simpler_tools, options, opens_answer)
        raise RequestError(IMAGE_TAG.sub("", self._controls.unshield(str(refusal))), param=refusal.param)

    def _render_once(
        self, template: _Template, messages: list[Plain], tools: list[Plain], options: Plain, opens_answer: bool
    ) -> str:
        call_format = self._dialect.format
        if self._dialect.drops_system and messages and messages[-1]["role"] != "user":
            messages = with_system_in_last_user(messages)
        rendered = template.render(messages, tools or None, options, add_generation_prompt=opens_answer)
        if opens_answer:
            rendered += call_format.answer_opening
        return splice(rendered, messages, call_format) if call_format.is_strict else rendered

    def _history(self, messages: list[Message], salt: str) -> Iterator[Plain]:
        """Yield the messages as the dicts that a template takes, with the client's text shielded."""
        shield = self._controls.shield
        call_count = 0
        for role, run in groupby(messages, attrgetter("role")):
            if role == "tool" and not self._dialect.shows_results:
                yield {"role": "user", "content": as_user_text(shield(message.content) for message in run)}
                continue
            for message in run:
                stop_if_cancelled()
                plain: Plain = {"role": role, "content": self._content(message)}
                if message.calls:
                    plain = self._with_calls(plain, message.calls, call_count, salt)
                    call_count += len(message.calls)
                if role == "tool":
                    plain["tool_call_id"] = self._shown_id(message.call_id or "")
                if message.reasoning is not None:
                    plain |= dict.fromkeys(self._dialect.tags.keys, shield(message.reasoning))
                if message.name:
                    plain["name"] = shield(message.name)
                yield plain

    def _content(self, message: Message) -> str:
        """Return a message's text, shielded. It starts with the reasoning if the template has no key for that."""
        dialect = self._dialect
        tags = dialect.tags
        shield = self._controls.shield
        # A template takes all text before `</think>` for reasoning, even if an answer only quotes the marker.
        quotes_marker = tags.end in message.content and not message.content.lstrip().startswith(tags.start)
        keeps_markers = message.role == "system" or (message.role == "assistant" and not quotes_marker)
        content: str = message.content
        if content:
            content = shield(content, but_markers=keeps_markers and not dialect.format.is_strict)
        if message.reasoning and dialect.drops_reasoning:
            return f"{tags.opening}{shield(message.reasoning)}{tags.end}{content}"
        return content

    def _shown_id(self, call_id: str) -> str:
        return short_id(client_id(call_id)) if self._dialect.format.has_short_ids else self._controls.shield(call_id)

    def _with_calls(self, plain: Plain, calls: Sequence[ToolCall], first_index: int, salt: str) -> Plain:
        """Add calls to a message. They are parsed and written once, since every later turn repeats them."""
        key = (salt, first_index, *[(call.id, call.name, call.arguments) for call in calls])
        shown = self._past_calls.get(key, lambda: self._show_calls(calls, first_index))
        text = plain["content"]
        if self._dialect.misplaces_text:
            return plain | shown | {TEXT_BEFORE: text}
        if text:
            return plain | shown | {"content": text + (shown["content"] or "")}
        return plain | shown

    def _show_calls(self, calls: Sequence[ToolCall], first_index: int) -> Plain:
        """Return a message of only calls: with `tool_calls` if the template shows those properly, or else as text."""
        dialect = self._dialect
        shield = self._controls.shield
        shown = [(self._shown_id(call.id), shield(call.name), self._arguments(call.arguments)) for call in calls]
        if dialect.past_call_style:
            message = dialect.past_call_style.message("", shown)
            _, name, arguments = shown[0]
            may_respell = dialect.format.is_harmony and arguments is not _NOT_JSON
            if may_respell and (written := as_written(client_id(calls[0].id), calls[0].arguments, dialect.format)):
                form, text = written
                message[AS_WRITTEN] = form.head(name) + shield(text)
            return message
        without_ids = [(name, arguments) for _, name, arguments in shown]
        return {"content": dialect.format.forms[0].write(without_ids, first_index)}

    def _arguments(self, text: str) -> Plain:
        """Parse and shield a past call's arguments, or return {} if they are not a JSON object.

        A call that was cut short stays in the client's history for good, so it must not be an error.
        """
        try:
            value = self._controls.shield(json.loads(text))
        except (ValueError, RecursionError):
            return _NOT_JSON
        return value if isinstance(value, dict) else _NOT_JSON


def _with_note(messages: list[Plain], note: str) -> list[Plain]:
    """End the conversation with a note to the model.

    The note joins the last message where it can, because some templates rewrite the history when a user speaks again.
    """
    last = messages[-1]
    if last["role"] in ("user", "tool"):
        return [*messages[:-1], last | {"content": f"{last['content']}\n\n{note}"}]
    return [*messages, {"role": "user", "content": note}]
