"""Model folders, without weights, around published chat templates and a tokenizer that has their markers."""

import ast
import importlib.metadata
import json
import re
import sys
from datetime import datetime

import pytest
import tokenizers

from splitfire.text.built_in import TEMPLATES as BUILT_IN

from support.checkpoints import TEMPLATE, TOOL_MODEL, download, tiny_tokenizer

# Written here from the format's description, since no package carries Kimi K2.5's own.
KIMI = """
{%- if tools %}<|im_system|>tool_declare<|im_middle|>
{{- tools_ts_str if tools_ts_str else tools | tojson(separators=(',', ':')) }}<|end|>{% endif %}
{%- set seen = namespace(last=-1) %}
{%- for m in messages %}{% if m.role == 'assistant' and not m.tool_calls %}{% set seen.last = loop.index0 %}{% endif %}
{%- endfor %}
{%- for m in messages %}
{{- {'user': '<|im_user|>', 'assistant': '<|im_assistant|>'}.get(m.role, '<|im_system|>') ~ (m.name or m.role) }}
{{- '<|im_middle|>' }}
{%- if m.role == 'assistant' %}<think>{{ m.reasoning_content if loop.index0 > seen.last }}</think>{% endif %}
{%- if m.role == 'tool' %}{{ '## Return of ' ~ m.tool_call_id ~ '\\n' }}{% endif %}
{{- m.content }}
{%- if m.tool_calls %}<|tool_calls_section_begin|>{% for call in m.tool_calls -%}
<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ call.function.arguments | tojson }}<|tool_call_end|>
{%- endfor %}<|tool_calls_section_end|>{% endif %}<|end|>
{%- endfor %}
{%- if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|><think>{{ '</think>' if thinking is false }}
{%- endif %}"""
# Mistral's earlier formats, written here from their descriptions. As the published templates do, these demand ids of
# nine characters, let only the model follow a result, and drop the text of a message that has calls. The list form also
# shows the system prompt only in a last message that is the user's.
_MISTRAL = """
{{- bos_token }}
{%- set system = messages[0].content if messages[0].role == 'system' else '' %}
{%- set asked = messages | selectattr('role', 'eq', 'user') | list %}
{%- for m in messages[1 if system else 0:] %}
{%- set ids = m.tool_calls | map(attribute='id') | list if m.tool_calls else [m.tool_call_id or 'x' * 9] %}
{%- if ids | map('length') | reject('eq', 9) | list %}{{ raise_exception('An id needs 9 characters.') }}{% endif %}
{%- if m.role == 'system' or m.role == 'user' and loop.previtem and loop.previtem.role != 'assistant' %}
{{- raise_exception('Roles must alternate.') }}
{%- elif m.role == 'user' %}
{%- if tools and m is sameas asked[-1] %}[AVAILABLE_TOOLS]{{ tools | tojson }}[/AVAILABLE_TOOLS]{% endif %}
{{- '[INST]' ~ (system ~ '\\n\\n' if system and loop.WHERE else '') ~ m.content }}[/INST]
{%- elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.tool_call_id }}[TOOL_CONTENT]{{ m.content }}[/TOOL_RESULTS]
{%- elif m.tool_calls %}WRITTEN{{ eos_token }}
{%- else %}{{ m.content ~ eos_token }}{% endif %}
{%- endfor %}"""
_MISTRAL_LIST = (
    "[TOOL_CALLS][{% for c in m.tool_calls %}{{ dict(c.function, id=c.id) | tojson }}"
    "{{ ']' if loop.last else ', ' }}{% endfor %}"
)
_MISTRAL_IDS = (
    "{% for c in m.tool_calls %}[TOOL_CALLS]{{ c.function.name }}[CALL_ID]{{ c.id }}"
    "[ARGS]{{ c.function.arguments | tojson }}{% endfor %}"
)
_WRITTEN_HERE = {
    **BUILT_IN,
    "kimi": KIMI,
    "plain": TEMPLATE,
    "mistral_list": _MISTRAL.replace("WHERE", "last").replace("WRITTEN", _MISTRAL_LIST),
    "mistral_ids": _MISTRAL.replace("WHERE", "first").replace("WRITTEN", _MISTRAL_IDS),
}
_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</?(?:think|tool_call|tool_response|arg_key|arg_value)>|｜DSML｜")
_GEMMA_TOKEN = re.compile(r'<\|\w+>|<\w+\|>|<\|"\|>')
_MISTRAL_TOKEN = re.compile(r"\[/?[A-Z_]+\]")


class _OneDay(datetime):
    @classmethod
    def now(cls, tz=None):
        return cls(2026, 1, 2)


@pytest.fixture(autouse=True)
def one_day(monkeypatch):
    """Stop the templates' clock in a module that imports this, so that midnight cannot change a prompt."""
    for module in ("splitfire.text.template", "transformers.utils.chat_template_utils"):
        if module in sys.modules:
            monkeypatch.setattr(sys.modules[module], "datetime", _OneDay)


def _installed(package, path):
    try:
        return importlib.metadata.distribution(package).locate_file(path).read_text()
    except importlib.metadata.PackageNotFoundError:
        pytest.skip(f"the published template comes from {package}, which is not installed")


def template_source(name):
    if name == "llama4":
        source = _installed("transformers", "transformers/models/llama4/processing_llama4.py")
        return ast.literal_eval(re.search(r"^chat_template = (.*)", source, re.MULTILINE)[1])
    if name == "granite":
        return json.loads((download(TOOL_MODEL) / "tokenizer_config.json").read_text())["chat_template"]
    return _WRITTEN_HERE.get(name) or _installed("trl", f"trl/chat_templates/{name}.jinja")


def write_text_model(folder, source, base=None):
    """As in the real models, markers with bars are special tokens, and the others are merely added."""
    is_harmony = "<|call|>" in source
    eos_token = "<|return|>" if is_harmony else "<|end|>"  # In Harmony, `<|end|>` does not end an answer.
    tokenizer = tokenizers.Tokenizer.from_str((base or tiny_tokenizer()).to_str().replace("<|end|>", eos_token))
    special = _GEMMA_TOKEN.findall(source) + ["<|constrain|>"] * is_harmony
    if "[TOOL_CALLS]" in source:
        special += _MISTRAL_TOKEN.findall(source + "[CALL_ID]")
    tokenizer.add_special_tokens(sorted(set(special)))
    for spelling in sorted(set(_TOKEN.findall(source + "<|python_tag|>"))):
        tokenizer.add_tokens([tokenizers.AddedToken(spelling, special="|" in spelling, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|begin|>", "eos_token": eos_token, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": source}))
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), 2)
    config = {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), "head_dim": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
