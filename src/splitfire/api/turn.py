"""Builds a conversation from what any of the chat-like APIs gives, with the checks that they have in common."""

import json
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from splitfire.errors import RequestError
from splitfire.text.conversation import Conversation, Message, Tool, ToolChoice
from splitfire.text.schema import Schema, check_size

MAX_TOOLS = 512
MAX_MESSAGES = 1 << 15
_TOOL_NAME = re.compile(r"[\w.:/@+-]{1,128}")
_BILLING_LINE = re.compile(r"\s*x-anthropic-billing-header:[^\n]*\n*")


def check_counts(messages: int, tools: int, param: str = "messages") -> None:
    """Each API calls it before translating them too."""
    if messages > MAX_MESSAGES:
        raise RequestError(f"There should be at most {MAX_MESSAGES} messages: compact the history.", param=param)
    if tools > MAX_TOOLS:
        raise RequestError(f"There should be at most {MAX_TOOLS} tools.", param="tools")


def function_tool(function: dict[str, Any], *, strict: object = False) -> Tool:
    """`function` has a name, and perhaps a description and parameters."""
    function = {key: value for key, value in function.items() if value is not None}
    name, parameters = function.get("name"), function.get("parameters", {"properties": {}})
    if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
        raise RequestError("A tool's name should be up to 128 letters, digits and any of _-.:/@+", param="tools")
    if not isinstance(function.get("description", ""), str):
        raise RequestError(f"The description of the tool {name} should be text.", param="tools")
    types = parameters.get("type") if isinstance(parameters, dict) else None
    if not isinstance(parameters, dict) or types in ("string", "number", "integer", "boolean", "array"):
        raise RequestError(f"The parameters of the tool {name} should be the schema of an object.", param="tools")
    check_size(function, "tools")
    return Tool(name, parameters or {"properties": {}}, strict is True, function)


def freeform_tool(name: str | None, description: str | None, grammar: Schema | None) -> Tool:
    """A tool that takes raw text, as a function of one string. Open models are trained on nothing else."""
    text: Schema = {"type": "string"}
    if definition := (grammar or {}).get("definition"):
        text["description"] = f"Text in this grammar:\n{definition}"
        if (grammar or {}).get("syntax") == "regex":
            text["pattern"] = f"^(?:{definition})$"
    parameters = {"type": "object", "properties": {"input": text}, "required": ["input"]}
    return function_tool({"name": name, "description": description, "parameters": parameters})


def arguments_text(arguments: str | dict[str, Any] | None) -> str:
    return arguments if arguments and isinstance(arguments, str) else json.dumps(arguments or {}, ensure_ascii=False)


def thinking_options(on: bool | None) -> dict[str, Any]:
    """Templates have two names for the switch."""
    return {} if on is None else {"enable_thinking": on, "thinking": on}


def not_text(kind: str, param: str) -> RequestError:
    return RequestError(f"This model reads only text, but a message has a part of type {kind[:40]}.", param=param)


def conversation(
    messages: list[Message], tools: Sequence[Tool], choice: ToolChoice, options: dict[str, Any], prefill: str = ""
) -> Conversation:
    check_counts(len(messages), len(tools))
    names = [tool.name for tool in tools]
    if len(set(names)) < len(names):
        raise RequestError(f"Two tools are named {max(names, key=names.count)}.", param="tools")
    if unknown := set(choice.names or ()) - set(names):
        raise RequestError(f"tool_choice names {min(unknown)[:128]}, which is not in tools.", param="tool_choice")
    if messages and messages[0].role == "system" and (billing := _BILLING_LINE.match(messages[0].content)):
        # It differs in every request, and would leave nothing after it to be found in the cache.
        rest = messages[0].content[billing.end() :]
        messages = [replace(messages[0], content=rest)] * bool(rest) + messages[1:]
    if not messages:
        raise RequestError("There is no message to answer.", param="messages")
    choice = replace(choice, names=choice.names and tuple(dict.fromkeys(choice.names)))
    built = Conversation(messages, options, tuple(tools), choice, prefill)
    if choice.mode == "required" and not built.callable_tools:
        raise RequestError("tool_choice requires a call, but there is no tool to call.", param="tool_choice")
    return built
