"""/v1/chat/completions."""

import json
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from splitfire.api.body import convert
from splitfire.api.exchange import Json, event
from splitfire.api.job import Alternatives, Choice, Job, Limit, TokenLogprob, Usage
from splitfire.api.openai import ChoicesExchange, CommonBody
from splitfire.errors import RequestError
from splitfire.text.conversation import Conversation, Message, ToolCall


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None


class _Function(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class _Call(Struct):
    function: _Function
    id: str | None = None


class _Message(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[_Part] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None
    name: str | None = None


class _ConversationBody(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = {}
    tools: list[Any] = []
    tool_choice: Any = None


class _Body(CommonBody, kw_only=True):
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def read_conversation(body: Json) -> Conversation:
    asked = convert(body, _ConversationBody)
    if asked.tools and asked.tool_choice != "none":
        raise RequestError("Tool calling is not supported: leave out tools.", param="tools")
    return Conversation([_message(message) for message in asked.messages], asked.chat_template_kwargs)


def _message(message: _Message) -> Message:
    return Message(
        "system" if message.role == "developer" else message.role,
        "".join(map(_text, message.content)) if isinstance(message.content, list) else message.content or "",
        message.reasoning if message.reasoning_content is None else message.reasoning_content,
        tuple(_call(call) for call in message.tool_calls or ()),
        message.tool_call_id,
        message.name,
    )


def _text(part: _Part) -> str:
    if part.type not in ("text", "refusal"):
        raise RequestError(f"This model reads only text, but a message has a {part.type[:40]} part.", param="messages")
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise RequestError(f"A message's {part.type} part has no {part.type}.", param="messages")
    return text


def _call(call: _Call) -> ToolCall:
    arguments = call.function.arguments or "{}"
    return ToolCall(
        call.id or "", call.function.name, arguments if isinstance(arguments, str) else json.dumps(arguments)
    )


class ChatExchange(ChoicesExchange):
    def __init__(self, body: Json, model_name: str) -> None:
        asked = convert(body, _Body)
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        logprobs = asked.top_logprobs if asked.logprobs else None
        self.job = Job([read_conversation(body)], asked, asked.max_completion_tokens or asked.max_tokens, logprobs)
        self._open(asked, model_name, "chatcmpl", "chat.completion", "chat.completion.chunk")

    def whole(self, choices: list[Choice], usage: Usage) -> Json:
        return super().whole(choices, usage) | self._prompt_ids()

    def stream_start(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunk = self._chunk | self._prompt_ids()
        return b"".join(event(chunk | {"choices": [{"index": n, **opening}]}) for n in range(self.job.options.n))

    def _content(self, choice: Choice, streamed: bool) -> Json:
        logprobs = None
        if self.job.logprobs is not None:
            entries = [_logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top))} for entry in choice.logprobs]
            logprobs = {"content": entries}
        if streamed:
            return {"delta": {"content": choice.text} if choice.text else {}, "logprobs": logprobs}
        return {"message": {"role": "assistant", "content": choice.text}, "logprobs": logprobs}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.prompt_ids[0]} if self._return_token_ids else {}


def _logprob(entry: TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
