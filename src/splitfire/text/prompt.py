"""Writes a conversation as a prompt: through the model's template, and in a fallback form where that falls short."""

import json
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

from splitfire.errors import RequestError
from splitfire.text.calls import typescript
from splitfire.text.calls.dialect import Dialect
from splitfire.text.calls.formats import END_THINK, THINK
from splitfire.text.controls import Controls
from splitfire.text.conversation import Conversation, Message, Tool, mend_surrogates
from splitfire.text.template import ChatTemplate, Plain

_DECLARATION = """You can call these tools:

{tools}

To call one, write this, with the tool's name and a value for each argument that it needs:

{example}"""
_RESULT = "<tool_response>\n{}\n</tool_response>"


class Prompter:
    def __init__(self, template: ChatTemplate, dialect: Dialect, controls: Controls) -> None:
        self._template = template
        self._dialect = dialect
        self._controls = controls

    def render(self, conversation: Conversation) -> str:
        """The prompt, with the client's control-token text still shielded."""
        options, dialect, shield = conversation.template_options, self._dialect, self._controls.shield
        if taken := self._template.reserved & options.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}.", param="chat_template_kwargs")
        messages = list(self._history(conversation.messages))
        if not dialect.shows_every_system and any(message["role"] == "system" for message in messages[1:]):
            messages = _alternating(messages, keep_system=True)
        tools = [{"type": "function", "function": shield(tool.function)} for tool in self.shown_tools(conversation)]
        if tools and not dialect.declares_tools:
            messages, tools = self._declare(tools, messages), []
        if tools and dialect.format.typescript:
            tools = json.loads(json.dumps(tools, sort_keys=True))
            options = options | {"tools_ts_str": typescript.declare([tool["function"] for tool in tools])}
        text = self._render_somehow(messages, tools, options)
        if conversation.prefill:
            text += END_THINK * text.rstrip().endswith(THINK) + shield(conversation.prefill, but_markers=True)
        return text if text.isascii() else mend_surrogates(text)

    def shown_tools(self, conversation: Conversation) -> tuple[Tool, ...]:
        return conversation.tools if conversation.choice.mode != "none" or self._dialect.can_forbid_calls else ()

    def _render_somehow(self, messages: list[Plain], tools: list[Plain], options: Plain) -> str:
        """Some templates want roles to alternate, one system message or none, or every tool described."""
        try:
            return self._template.render(messages, tools or None, options)
        except RequestError as error:
            refusal = error
        blank = {"description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [tool | {"function": blank | tool["function"]} for tool in tools]
        for keep_system in (True, False):
            try:
                return self._template.render(_alternating(messages, keep_system), tools or None, options)
            except RequestError:
                continue
        raise RequestError(self._controls.unshield(str(refusal)), param=refusal.param)

    def _history(self, messages: list[Message]) -> Iterator[Plain]:
        dialect, shield = self._dialect, self._controls.shield
        count, unanswered = 0, _Unanswered((), ())  # calls so far, and the last turn's
        for role, run in groupby(messages, lambda message: message.role):
            if role == "tool" and not dialect.shows_results:
                yield {"role": "user", "content": "\n".join(_RESULT.format(shield(one.content)) for one in run)}
                continue
            for message in run:
                # A template takes all before `</think>` for reasoning, even if an answer only quotes it.
                quotes = END_THINK in message.content and not message.content.lstrip().startswith(THINK)
                content = shield(message.content, but_markers=role == "system" or (role == "assistant" and not quotes))
                plain: Plain = {"role": role, "content": content}
                if message.calls:
                    shape = dialect.format.call_id or "{id}"
                    calls = [
                        (shield(shape.format(id=call.id, name=call.name, index=index)), shield(call.name), arguments)
                        for index, call in enumerate(message.calls, count)
                        for arguments in [self._arguments(call.arguments)]
                    ]
                    if dialect.replay:
                        plain = dialect.replay.message(content, calls)
                    else:
                        plain["content"] += dialect.format.forms[0].write([call[1:] for call in calls], count)
                    count += len(calls)
                    unanswered = _Unanswered([call.id for call in message.calls], [call[0] for call in calls])
                if role == "tool":
                    plain["tool_call_id"] = unanswered.claim(message.call_id) or shield(message.call_id or "")
                if message.reasoning is not None:  # templates differ in which they read
                    plain |= dict.fromkeys(("reasoning_content", "reasoning"), shield(message.reasoning))
                yield plain | {"name": shield(message.name)} if message.name else plain

    def _arguments(self, text: str) -> Plain:
        """A call that was cut short stays in the client's history for good, so it must not be an error."""
        try:
            value = self._controls.shield(json.loads(text))
        except (ValueError, RecursionError):
            return {}
        return value if isinstance(value, dict) else {}

    def _declare(self, tools: list[Plain], messages: list[Plain]) -> list[Plain]:
        declaration = _DECLARATION.format(
            tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools),
            example=self._dialect.format.forms[0].write([("tool_name", {"argument": "value"})]),
        )
        if messages[0]["role"] != "system":
            return [{"role": "system", "content": declaration}, *messages]
        return [messages[0] | {"content": f"{messages[0]['content']}\n\n{declaration}"}, *messages[1:]]


class _Unanswered:
    """One turn's calls, by their ids as the client has them and as they are shown."""

    def __init__(self, ids: Sequence[str], shown: Sequence[str]) -> None:
        self._shown = shown
        self._left = OrderedDict(enumerate(ids))
        self._places: defaultdict[str, deque[int]] = defaultdict(deque)
        for place, call_id in enumerate(ids):
            self._places[call_id].append(place)

    def claim(self, call_id: str | None) -> str | None:
        """The shown id of the call that a result answers: the one that it names, or without a name, the next."""
        if not (places := self._places.get(call_id or next(iter(self._left.values()), ""))):
            return None
        del self._left[place := places.popleft()]
        return self._shown[place]


def _alternating(messages: list[Plain], keep_system: bool) -> list[Plain]:
    """System messages become the user's, except perhaps the opening ones, and neighbours with one role join."""
    leading = next((n for n, message in enumerate(messages) if message["role"] != "system"), len(messages))
    recast: list[Any] = [
        message | {"role": "user"} if message["role"] == "system" and not (keep_system and n < leading) else message
        for n, message in enumerate(messages)
    ]
    joined: list[Plain] = []
    for role, group in groupby(recast, itemgetter("role")):
        run = list(group)
        if role == "tool" or any("tool_calls" in message for message in run):
            joined += run
        else:
            joined.append(run[-1] | {"content": "\n\n".join(message["content"] for message in run)})
    return joined
