"""Builds the job of a chat request, and writes its reply."""

from dataclasses import replace

from msgspec.json import encode

from splitfire.api import turn, unsupported
from splitfire.api.body import convert
from splitfire.api.chat.request import read_request
from splitfire.api.exchange import SLOT, Json, event
from splitfire.api.job import Alternatives, Choice, Job, Limit, TokenLogprob
from splitfire.api.openai import ChoicesExchange, CommonBody, prompt_logprobs
from splitfire.errors import RequestError
from splitfire.text.calls.parser import Part
from splitfire.text.conversation import CallPiece, Conversation, ToolCall
from splitfire.text.image_parts import IMAGE_TAG


class _Body(CommonBody, kw_only=True):
    max_tokens: Limit | None = None
    max_completion_tokens: Limit | None = None
    logprobs: bool = False
    top_logprobs: Alternatives = 0
    echo: bool = False
    include_reasoning: bool = True


class ChatExchange(ChoicesExchange):
    """A request to /v1/chat/completions and its reply."""

    def __init__(self, body: Json, model_name: str) -> None:
        unsupported.refuse(body, unsupported.CHAT_FIELDS)
        params = convert(body, _Body)
        if params.top_logprobs and not params.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", param="top_logprobs")
        prompt_params, conversation = read_request(body)
        if params.thinking_token_budget is None:
            params.thinking_token_budget = prompt_params.reasoning_budget
        self._shows_reasoning = params.include_reasoning and not prompt_params.excludes_reasoning
        self._echo = _echo(conversation) if params.echo else ""
        self._flat_custom_tools = prompt_params.flat_custom_tools
        # A freeform tool's input has no way to show that it was cut off, so it is sent only once it is whole.
        self._freeform_tools = {tool.name for tool in conversation.tools if tool.freeform}
        functions = frozenset(tool.name for tool in conversation.tools if not tool.freeform)
        self.job = Job(
            prompts=[conversation],
            options=params,
            max_tokens=params.max_completion_tokens or params.max_tokens,
            logprobs=params.top_logprobs if params.logprobs else None,
            prompt_logprobs=params.prompt_logprobs,
            streamed_tools=functions if params.stream else frozenset(),
        )
        self._init_reply(
            params,
            model_name,
            id_prefix="chatcmpl",
            whole_object="chat.completion",
            chunk_object="chat.completion.chunk",
        )
        self._calls_sent = [0] * params.n  # for each choice, since a stream numbers its tool calls
        # For each choice, the part that `stream_text` last added to, and the pattern of the chunk that does so.
        self._open_parts: list[tuple[Part | None, bytes]] = [(None, b"")] * params.n

    def whole(self, choices: list[Choice]) -> Json:
        choices = [replace(choice, text=self._echo + choice.text) for choice in choices]
        return super().whole(choices) | self._prompt_ids() | prompt_logprobs(choices[0])

    def stream_start(self) -> bytes:
        opening = {"delta": {"role": "assistant", "content": self._echo}, "logprobs": None, "finish_reason": None}
        envelope = self._chunk_envelope | self._prompt_ids()
        chunks = [envelope | {"choices": [{"index": index, **opening}]} for index in range(self.job.options.n)]
        return b"".join(map(event, chunks))

    def stream_text(self, index: int, part: Part, text: str) -> bytes:
        open_part, chunk = self._open_parts[index]
        if part != open_part:
            if part == "reasoning" and not self._shows_reasoning:
                return self.stream_delta(Choice(index, reasoning=text))
            chunk = self._chunk_pattern(index, {"delta": self._delta_with_slot(index, part)})
            self._open_parts[index] = part, chunk
        return chunk % encode(text)

    def _delta_with_slot(self, index: int, part: Part) -> Json:
        if part == "arguments":
            return {"tool_calls": [{"index": self._calls_sent[index] - 1, "function": {"arguments": SLOT}}]}
        return {"content" if part == "content" else "reasoning_content": SLOT}

    def _content(self, choice: Choice, streamed: bool) -> Json:
        logprobs = None
        if self.job.logprobs is not None:
            entries = [_logprob(entry) | {"top_logprobs": list(map(_logprob, entry.top))} for entry in choice.logprobs]
            logprobs = {"content": entries}
        message: Json = {"content": choice.text} if choice.text else {}
        if choice.reasoning and self._shows_reasoning:
            message["reasoning_content"] = choice.reasoning
        if streamed:
            if choice.call_pieces:
                message["tool_calls"] = [self._call_delta(choice.index, piece) for piece in choice.call_pieces]
            return {"delta": message, "logprobs": logprobs}
        if choice.tool_calls:
            message["tool_calls"] = list(map(self._call, choice.tool_calls))
        defaults = {"role": "assistant", "content": None if choice.tool_calls else ""}
        return {"message": defaults | message, "logprobs": logprobs}

    def _call(self, call: ToolCall | CallPiece) -> Json:
        if call.name in self._freeform_tools:
            text = turn.freeform_input(call.arguments)
            fields = {"id": call.id, "type": "custom", "custom": {"name": call.name, "input": text}}
            if call.name in self._flat_custom_tools:  # Cursor declares tools so, and reads every call's `function`.
                fields["function"] = {"name": call.name, "arguments": text}
            return fields
        return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}

    def _call_delta(self, choice_index: int, piece: CallPiece) -> Json:
        """A call's first delta has its id and its whole name, and later ones only add arguments."""
        if piece.is_first:
            self._calls_sent[choice_index] += 1
            self._open_parts[choice_index] = None, b""  # The pattern for arguments has the call's number in it.
        fields = self._call(piece) if piece.is_first else {"function": {"arguments": piece.arguments}}
        return {"index": self._calls_sent[choice_index] - 1, **fields}

    def _prompt_ids(self) -> Json:
        return {"prompt_token_ids": self.progress.prompt_ids[0]} if self._return_token_ids else {}


def _echo(conversation: Conversation) -> str:
    """Return what `echo` puts before the answer: the last message, if that is the assistant's."""
    last = conversation.messages[-1]
    return conversation.prefill or (IMAGE_TAG.sub("", last.content) if last.role == "assistant" else "")


def _logprob(entry: TokenLogprob) -> Json:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
