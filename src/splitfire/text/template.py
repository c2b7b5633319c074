"""Renders a model's chat template in a Jinja sandbox, as transformers would."""

import json
import re
from concurrent.futures import CancelledError
from contextlib import suppress
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2
import msgspec
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from splitfire.checkpoint.files import read_json, read_text
from splitfire.errors import RequestError, SplitfireError, first_line
from splitfire.fair_pool import stop_if_cancelled
from splitfire.text.built_in import built_in_template
from splitfire.text.conversation import to_json
from splitfire.text.tokenizer import Tokenizer

Plain = dict[str, Any]

_SAMPLE = "SAMPLE_TEXT"
_DICT_ATTRIBUTES = frozenset(dir(dict))
_LOOP_FACTS = frozenset(("first", "last", "index", "index0", "length"))  # numbers and truth values
_OPEN_TYPES = (LoopContext, Namespace, str)  # The sandbox allows every public attribute of these.
# Gemma 4's template looks ahead from each message, and runs on to the last message even after it has set one of these
# flags. A `break` there changes no prompt, and keeps the time from growing with the square of the messages.
_END_OF_SEARCH = re.compile(r"\{%- set (?:ns_tool_scan\.stopped|next_nt\.found|prev_nt\.found) = true -%\}")


class ChatTemplate:
    """A model's chat template. A folder may have a second template, `tool_use`, for conversations with tools."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag])
        environment.filters["tojson"] = _to_json
        environment.globals |= {"raise_exception": _raise, "strftime_now": lambda form: datetime.now().strftime(form)}
        self._fixed = {"documents": None, **tokenizer.named_tokens}
        tool_names = "tools", "tools_ts_str", "custom_tools", "builtin_tools", "available_tools"
        # A request's template options may not set these names.
        self.reserved = {"messages", "chat_template", "add_generation_prompt", *tool_names}
        self.reserved |= {*self._fixed, *environment.globals}
        sources = _find_sources(folder, tokenizer)
        self.source = "".join(sources.values())
        try:
            self._templates = {
                name: environment.from_string(_END_OF_SEARCH.sub(r"\g<0>{%- break -%}", source))
                for name, source in sources.items()
            }
        except jinja2.TemplateSyntaxError as error:
            raise SplitfireError(f"the chat template in {folder} is broken on line {error.lineno}: {error}") from None
        self._needs_parts = False
        if "image" in self.source:  # Some vision models' templates drop a content that is a string.
            self._needs_parts = not self._shows(_SAMPLE) and self._shows(_as_parts(_SAMPLE))

    def render(
        self, messages: list[Plain], tools: list[Plain] | None, options: Plain, *, add_generation_prompt: bool = True
    ) -> str:
        has_tools = tools or any("tool_calls" in message or message["role"] == "tool" for message in messages)
        name = "tool_use" if has_tools else "default"
        template = self._templates.get(name, self._templates.get("default"))
        if template is None:
            raise RequestError("This model has no chat template: send a prompt to /v1/completions.", param="messages")
        if self._needs_parts:
            messages = [message | {"content": _as_parts(message["content"])} for message in messages]
        try:
            return template.render(
                options | self._fixed, messages=messages, tools=tools, add_generation_prompt=add_generation_prompt
            )
        except CancelledError:
            raise
        except Exception as error:  # a template is a program, and a conversation can make it fail in any way
            raise RequestError(
                f"The chat template refused the messages: {first_line(error)}", param="messages"
            ) from None

    def _shows(self, content: str | list[Plain]) -> bool:
        try:
            return _SAMPLE in self.render([{"role": "user", "content": content}], None, {})
        except RequestError:
            return False


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class _Environment(ImmutableSandboxedEnvironment):
    """Jinja's sandbox, with shorter ways to its usual answers. A render stops at a look-up if its client has left."""

    def getattr(self, obj: Any, attribute: str) -> Any:
        stop_if_cancelled()
        if type(obj) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if type(obj) is LoopContext and attribute in _LOOP_FACTS:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def getitem(self, obj: Any, argument: Any) -> Any:
        stop_if_cancelled()
        if type(obj) is dict and type(argument) is str and argument in obj:
            return obj[argument]
        return super().getitem(obj, argument)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) in _OPEN_TYPES:
            return not attr.startswith("_")
        return super().is_safe_attribute(obj, attr, value)


def _find_sources(folder: Path, tokenizer: Tokenizer) -> dict[str, str]:
    """Return each template's source by name: from its file, or else from the tokenizer's or the template's JSON.

    A model that is published without a template may have one that is built in.
    """
    paths = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    named: Plain = {name: _read_template(folder / path) for name, path in paths.items() if (folder / path).exists()}
    if "default" not in named:
        source = tokenizer.config.get("chat_template")
        source = source or read_json(folder / "chat_template.json", optional=True).get("chat_template")
        entries = source if isinstance(source, list) else [{"name": "default", "template": source}]
        named |= {str(entry.get("name")): entry.get("template") for entry in entries if isinstance(entry, dict)}
    sources = {name: named[name] for name in paths if named.get(name) and isinstance(named[name], str)}
    if not sources and (source := built_in_template(folder)):
        return {"default": source}
    return sources


def _read_template(path: Path) -> str:
    """Read a template, ignoring the blanks outside its first and last tags.

    Blank lines that an editor left there would be written into every prompt.
    """
    # Leading blanks become a comment, so that the lines keep their numbers in errors.
    text = re.sub(r"^(\s+)(?=\{[%{#])", r"{#\1#}", read_text(path))
    return text.rstrip() if text.rstrip().endswith(("%}", "}}", "#}")) else text


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Replace Jinja's `tojson` filter, which would sort keys and escape HTML."""
    if ensure_ascii is False and not options:
        return to_json(value)
    indent = options.get("indent")
    if ensure_ascii is False and len(options) == 1 and type(indent) is int and indent > 0:
        # With an indent, `json.dumps` is several times slower. msgspec changes only the blanks.
        with suppress(ValueError):  # msgspec refuses NaN and half a surrogate pair.
            return msgspec.json.format(to_json(value), indent=indent)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


class _GenerationTag(Extension):
    """Accepts `{% generation %}`, which marks what to train on, and passes its contents through."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)
