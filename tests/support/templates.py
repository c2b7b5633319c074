"""Model folders, without weights, around published chat templates and a tokenizer that has their markers."""

import ast
import importlib.metadata
import json
import re

import pytest
import tokenizers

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
_TOKEN = re.compile(r"<[|｜][\w▁]+[|｜]>|</?(?:think|tool_call|tool_response)>")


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
    return {"kimi": KIMI, "plain": TEMPLATE}.get(name) or _installed("trl", f"trl/chat_templates/{name}.jinja")


def write_text_model(folder, source, base=None):
    """As in the real models, markers with bars are special tokens, and the others are merely added."""
    tokenizer = tokenizers.Tokenizer.from_str((base or tiny_tokenizer()).to_str())
    for spelling in sorted(set(_TOKEN.findall(source + "<|python_tag|>"))):
        tokenizer.add_tokens([tokenizers.AddedToken(spelling, special="|" in spelling, normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": source}))
    sizes = dict.fromkeys(("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads"), 2)
    config = {"model_type": "llama", "vocab_size": tokenizer.get_vocab_size(), "head_dim": 2, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
