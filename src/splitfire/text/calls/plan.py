"""Decides what one turn's answer may consist of. The grammar and the parser both follow the plan, so they agree."""

from dataclasses import dataclass
from typing import Literal

from splitfire.text.build_cache import digest
from splitfire.text.calls.arguments import Arguments, constrain
from splitfire.text.calls.dialect import Dialect
from splitfire.text.calls.formats import ASSISTANT, OPEN_RESPONSE, Form, Syntax
from splitfire.text.calls.spellings import widen
from splitfire.text.conversation import Conversation, Tool
from splitfire.text.grammar_sandbox import GrammarSandbox
from splitfire.text.schema import Schema, json_rules
from splitfire.text.text_format import TextFormat

_ENDING_CHARACTERS = 64  # how much of a prompt's end is searched for a reasoning marker
# Reasoning is "open" if the prompt has opened it, "possible" if the model may open it, and "required" if it has to.
Reasoning = Literal["open", "possible", "required", "off"]


@dataclass(frozen=True)
class AnswerPlan:
    """An answer is reasoning, then content, then calls. Any of them may be absent."""

    dialect: Dialect
    reasoning: Reasoning
    content: Literal["prose", "none"] | Schema | TextFormat  # content that has a format cannot be followed by calls
    content_rules: list[str]  # if the content has a schema, these define the rule `content`
    forms: list[Form]  # in all their spellings; empty if no tool may be called
    names: list[str]  # the tools that may be called
    arguments: dict[tuple[str, Syntax], Arguments]  # by a tool's name and a syntax
    parallel: bool
    is_prefilled: bool  # the answer carries on from text that the client gave
    is_opened: bool  # the prompt has opened the assistant's turn, which matters only in a format with channels
    forbids_calls: bool  # the model has been shown tools or calls, but may not make a call now
    forbidden_names: list[str]  # the declared tools, if none of them may be called
    key: bytes  # the same for two plans only if they have the same cache salt and the same grammar


def plan_answer(
    conversation: Conversation,
    prompt: str,
    output_format: Schema | TextFormat | None,
    dialect: Dialect,
    sandbox: GrammarSandbox,
    salt: str = "",
    format_param: str = "response_format",
    has_budget: bool = False,
) -> AnswerPlan:
    """Return the plan, or raise RequestError if a tool or the output's schema cannot be enforced."""
    tools = conversation.callable_tools
    has_channels = dialect.format.has_channels
    reasoning = _reasoning(conversation.prefill, prompt, dialect, has_budget)
    content: Literal["prose", "none"] | Schema | TextFormat = "prose" if output_format is None else output_format
    if conversation.choice.mode == "required":
        content = "none"
    forms = widen(dialect.forms) if tools else []
    is_ambiguous = isinstance(content, TextFormat) or (isinstance(content, dict) and _could_pass_for_a_call(content))
    if is_ambiguous and not has_channels:
        forms = [form for form in forms if dialect.markers.opener(form)]
    content_rules = []
    if isinstance(output_format, dict):
        stands_alone = content == "none" or has_channels or all(map(dialect.markers.opener, forms))
        # A schema that cannot be enforced is refused even if a required call leaves no room for content.
        rules = json_rules("content", output_format, format_param, sandbox, salt, stands_alone=stands_alone)
        content_rules = [] if content == "none" else rules
    syntaxes = {form.syntax for form in forms}
    tools_key = _tools_key(tools, syntaxes, salt)
    arguments = sandbox.builds.get(tools_key, lambda: constrain(tools, syntaxes, sandbox)) if tools else {}
    has_seen_tools = bool(conversation.tools) or any(message.calls for message in conversation.messages)
    forbids_calls = not tools and has_seen_tools
    forbidden_names = [] if tools else [tool.name for tool in conversation.tools]
    parallel = conversation.choice.parallel
    is_prefilled = bool(conversation.prefill)
    is_opened = not has_channels or is_prefilled or prompt.endswith((ASSISTANT, dialect.tags.opening, OPEN_RESPONSE))
    switches = reasoning, parallel, forbids_calls, is_opened
    return AnswerPlan(
        dialect=dialect,
        reasoning=reasoning,
        content=content,
        content_rules=content_rules,
        forms=forms,
        names=[tool.name for tool in tools],
        arguments=arguments,
        parallel=parallel,
        is_prefilled=is_prefilled,
        is_opened=is_opened,
        forbids_calls=forbids_calls,
        forbidden_names=forbidden_names,
        key=digest([dialect.id, tools_key, content, forms, forbidden_names, switches]),
    )


def _reasoning(prefill: str, prompt: str, dialect: Dialect, has_budget: bool) -> Reasoning:
    tags = dialect.tags
    if prefill:
        return "open" if dialect.begins_with_reasoning(prefill) and tags.end not in prefill else "off"
    if dialect.format.is_xtml and prompt.endswith((tags.opening, OPEN_RESPONSE)):
        return "open" if prompt.endswith(tags.opening) else "off"
    if dialect.format.has_channels:
        # No one token tells the reasoning's channel from the others, so a budget needs it to come first and once.
        return "required" if has_budget else "possible"
    ending = prompt[-_ENDING_CHARACTERS:].rstrip()
    if not dialect.reasons or ending.endswith(tags.end):
        return "off"
    return "open" if ending.endswith(tags.opening) else "possible"


def _tools_key(tools: list[Tool], syntaxes: set[Syntax], salt: str) -> bytes:
    """Return a digest of the salt and of all that `constrain` reads."""
    definitions = [(tool.name, tool.parameters, tool.strict, tool.input_grammar) for tool in tools]
    return digest(["tools", salt, sorted(syntax.name for syntax in syntaxes), *definitions])


def _could_pass_for_a_call(schema: Schema) -> bool:
    """Whether JSON content might begin just as a call without a marker does."""
    closed = schema.get("type") == "object" and schema.get("additionalProperties") is False
    return not closed or "patternProperties" in schema or "parameters" in schema.get("properties", {})
