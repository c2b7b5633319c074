"""Renders a conversation with the model's own chat template, in a sandbox, as transformers would."""

import json
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from splitfire.checkpoint.files import read_json, read_text
from splitfire.errors import RequestError, SplitfireError, first_line
from splitfire.text.conversation import Conversation, Message
from splitfire.text.tokenizer import Tokenizer


class ChatTemplate:
    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
        )
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._fixed = {"add_generation_prompt": True, "tools": None, "documents": None, **tokenizer.named_tokens}
        self._reserved = {"messages", "chat_template", *self._fixed, *environment.globals}
        source = _find_source(folder, tokenizer)
        try:
            self._template = environment.from_string(source) if source else None
        except jinja2.TemplateSyntaxError as error:
            raise SplitfireError(f"the chat template in {folder} is broken on line {error.lineno}: {error}") from None

    def render(self, conversation: Conversation) -> str:
        if self._template is None:
            raise RequestError("This model has no chat template: send a prompt to /v1/completions.", param="messages")
        options = conversation.template_options
        if taken := self._reserved & options.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(taken)}.", param="chat_template_kwargs")
        try:
            return self._template.render(options | self._fixed, messages=[_plain(m) for m in conversation.messages])
        except Exception as error:  # a template is a program, and a conversation can make it fail in any way
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", param="messages"
            ) from None


def _plain(message: Message) -> dict[str, Any]:
    plain: dict[str, Any] = {"role": message.role, "content": message.content}
    if message.reasoning is not None:  # templates differ in which they read
        plain |= {"reasoning_content": message.reasoning, "reasoning": message.reasoning}
    if message.calls:
        plain["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": _parsed(call.arguments)}}
            for call in message.calls
        ]
    return plain | {key: value for key, value in (("tool_call_id", message.call_id), ("name", message.name)) if value}


def _parsed(arguments: str) -> dict[str, Any]:
    """A call that was cut short stays in the client's history for good, so it must not be an error."""
    try:
        value = json.loads(arguments)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _find_source(folder: Path, tokenizer: Tokenizer) -> str | None:
    if (path := folder / "chat_template.jinja").exists():
        return read_text(path)
    source = tokenizer.config.get("chat_template")
    source = source or read_json(folder / "chat_template.json", optional=True).get("chat_template")
    if isinstance(source, list):
        named = {entry.get("name"): entry.get("template") for entry in source if isinstance(entry, dict)}
        source = named.get("default")
    return source if isinstance(source, str) else None


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own would sort keys and escape HTML."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """`{% generation %}` marks what to train on. Here it only passes its contents through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
