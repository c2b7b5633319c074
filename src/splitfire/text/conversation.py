"""The one form of a conversation, which every chat-like API is translated into."""

from dataclasses import dataclass, field
from typing import Any, Literal

Role = Literal["system", "user", "assistant", "tool"]


@dataclass(frozen=True)
class ToolCall:
    id: str
    name: str
    arguments: str  # JSON, unless a client is replaying a call that was cut short


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str | None = None
    calls: tuple[ToolCall, ...] = ()
    call_id: str | None = None  # the call that a tool message answers
    name: str | None = None


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    template_options: dict[str, Any] = field(default_factory=dict)
