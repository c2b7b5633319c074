"""/v1/chat/completions."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from splitfire.api import turn
from splitfire.api.body import convert
from splitfire.api.exchange import Json, event
from splitfire.api.job import Alternatives, Choice, Job, Limit, TokenLogprob
from splitfire.api.openai import ChoicesExchange, CommonBody
from splitfire.errors import RequestError
from splitfire.text.conversation import Conversation, Message, ToolCall, ToolChoice


class _Part(Struct):
    type: str
    text: str | None = None
    refusal: str | None = None
    thinking: str | None = None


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


class _Tool(Struct):
    function: Json
    type: Literal["function"] | None = None


class _Named(Struct, tag="function"):
    function: _Function


class _Subset(Struct):
    tools: list[_Named]
    mode: Literal["auto", "required"] = "auto"


class _Allowed(Struct, tag="allowed_tools"):
    allowed_tools: _Subset


class ConversationBody(Struct):
    messages: Annotated[list[_Message], Meta(min_length=1)]
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    tools: list[_Tool] = []
    tool_choice: Literal["auto", "required", "none"] | _Named | _Allowed = "auto"
    parallel_tool_calls: bool = True


class _Body(CommonBody, kw_only=True):
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0


def read_conversation(body: Json) -> Conversation:
    asked = convert(body, ConversationBody)
    turn.check_counts(len(asked.messages), len(asked.tools))
    if body.get("functions"):
        raise RequestError("functions is not supported: use tools.", param="functions")
    messages = [_message(message, f"messages[{n}]") for n, message in enumerate(asked.messages)]
    tools = [turn.function_tool(tool.function, strict=tool.function.get("strict")) for tool in asked.tools]
    thinking = turn.thinking_options(asked.reasoning_effort != "none" if asked.reasoning_effort else None)
    own = asked.chat_template_kwargs
    return turn.conversation(messages, tools, _choice(asked), own if own.keys() & thinking else thinking | own)


def _choice(asked: ConversationBody) -> ToolChoice:
    choice, parallel = asked.tool_choice, asked.parallel_tool_calls
    if isinstance(choice, _Named):
        return ToolChoice("required", (choice.function.name,), parallel=False)
    if isinstance(choice, _Allowed):
        subset = choice.allowed_tools
        return ToolChoice(subset.mode, tuple(tool.function.name for tool in subset.tools), parallel)
    return ToolChoice(choice, parallel=parallel)


def _message(message: _Message, origin: str) -> Message:
    calls = message.tool_calls or () if message.role == "assistant" else ()
    content, reasoning = message.content or "", message.reasoning_content
    reasoning = message.reasoning if reasoning is None else reasoning
    if isinstance(content, list):
        reasoning = "".join(part.thinking or "" for part in content) or reasoning
        content = "".join(_text(part) for part in content if part.type != "thinking")
    return Message(
        "system" if message.role == "developer" else message.role,
        content,
        reasoning,
        tuple(ToolCall(one.id or "", one.function.name, turn.arguments_text(one.function.arguments)) for one in calls),
        message.tool_call_id,
        message.name,
        origin,
    )


def _text(part: _Part) -> str:
    if part.type not in ("text", "refusal"):
        raise turn.not_text(part.type, "messages")
    if (text := part.text if part.type == "text" else part.refusal) is None:
        raise RequestError(f"A message's {part.type} part has no {part.type}.", param="messages")
    return text


class ChatExchange(ChoicesExchange):
    def __init__(self, body: Json, model_name: str) -> None:
        asked = convert(body, _Body)
        if asked.top_logprobs and not asked.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        logprobs = asked.top_logprobs if asked.logprobs else None
        self.job = Job([read_conversation(body)], asked, asked.max_completion_tokens or asked.max_tokens, logprobs)
        self._open(asked, model_name, "chatcmpl", "chat.completion", "chat.completion.chunk")
        self._calls_sent = [0] * asked.n

    def whole(self, choices: list[Choice]) -> Json:
        return super().whole(choices) | self._prompt_ids()

    def stream_start(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        chunk = self._chunk | self._prompt_ids()
        return b"".join(event(chunk | {"choices": [{"index": n, **opening}]}) for n in range(self.job.options.n))

    def _content(self, choice: Choice, streamed: bool) -> Json:
        logprobs = None
        if self.job.logprobs is not None:
            entries = [_logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top))} for entry in choice.logprobs]
            logprobs = {"content": entries}
        message: Json = {"content": choice.text} if choice.text else {}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            first = self._calls_sent[choice.index]
            self._calls_sent[choice.index] += len(choice.tool_calls)
            calls = enumerate(map(_call, choice.tool_calls), first)
            message["tool_calls"] = [{"index": n, **call} if streamed else call for n, call in calls]
        if streamed:
            return {"delta": message, "logprobs": logprobs}
        empty = {"role": "assistant", "content": None if choice.tool_calls else ""}
        return {"message": empty | message, "logprobs": logprobs}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.progress.prompt_ids[0]} if self._return_token_ids else {}


def _call(call: ToolCall) -> Json:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _logprob(entry: TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
