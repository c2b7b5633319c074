"""The one form of a conversation, which every chat-like API is translated into."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from splitfire.text.image_parts import ImagePart

Role = Literal["system", "user", "assistant", "tool"]
EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # of reasoning, from least to most

# This writes JSON as a model reads it. `json.dumps` with an option would build an encoder for each call.
to_json = json.JSONEncoder(ensure_ascii=False).encode


# Nothing changes a ToolCall or a Message. They are not frozen only because that makes them far slower to create.
@dataclass(slots=True, unsafe_hash=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless a client is replaying a call that was cut short


@dataclass(frozen=True)
class CallPiece:
    """The next part of a call, for a stream. A short call is a single piece."""

    id: str
    name: str
    arguments: str  # the text that follows the earlier pieces' text
    is_first: bool
    ending: Literal["whole", "cut"] | None  # set on the last piece; the text of a "cut" piece spoils the arguments


@dataclass(slots=True, unsafe_hash=True)
class Message:
    role: Role
    content: str = ""  # has a tag for each of its images
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None
    origin: str = field(default="", compare=False)  # the message's place in the request, such as "input[3]"


@dataclass(frozen=True)
class InputGrammar:
    """The grammar that a freeform tool's text has to fit."""

    syntax: Literal["regex", "lark"]
    definition: str


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: dict[str, Any]
    strict: bool
    function: dict[str, Any]  # what the template is shown
    freeform: bool = False  # the client's tool takes raw text, which the model writes as the one argument `input`
    input_grammar: InputGrammar | None = None


@dataclass(frozen=True)
class ToolChoice:
    mode: Literal["auto", "required", "none"] = "auto"
    names: tuple[str, ...] | None = None  # the tools that may be called; None is all of them
    parallel: bool = True


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    template_options: dict[str, Any] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    choice: ToolChoice = ToolChoice()
    prefill: str = ""  # the start of the answer, which the model carries on
    add_generation_prompt: bool = True  # whether the prompt opens the assistant's turn; a prefill always opens it
    images: tuple[ImagePart, ...] = ()  # in the order of the request

    @property
    def callable_tools(self) -> list[Tool]:
        names = () if self.choice.mode == "none" else self.choice.names
        return [tool for tool in self.tools if names is None or tool.name in names]


def mend_surrogates(text: str) -> str:
    """Replace unpaired surrogates, which JavaScript clients leave when they cut a string in the middle of an emoji."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
