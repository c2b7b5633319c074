"""The templates that are built in write the prompts that were recorded from DeepSeek's encoders and from llama.cpp."""

import json

import pytest

from splitfire.api.chat import read_conversation
from splitfire.text.built_in import TEMPLATES
from splitfire.text.template import ChatTemplate
from splitfire.text.tokenizer import Tokenizer

from support.record_prompts import CASES, HISTORY, SAMPLES, TOOLS
from support.templates import write_text_model
from support.turns import loaded


@pytest.mark.parametrize("model_type", TEMPLATES)
def test_prompts_match_the_recorded_ones(text_folder, model_type):
    prompter = loaded(text_folder(model_type))[0].prompter
    recorded = json.loads(SAMPLES.read_text())[model_type]
    for (start, end, has_tools, effort), expected in zip(CASES[model_type], recorded, strict=True):
        body = {"messages": HISTORY[start:end], "tools": TOOLS if has_tools else [], "reasoning_effort": effort}
        assert prompter.render(read_conversation(body)) == expected


def test_a_built_in_template_serves_only_if_the_folder_has_none(tmp_path):
    def source(model_type):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return ChatTemplate(tmp_path, tokenizer).source

    tokenizer = Tokenizer(write_text_model(tmp_path, ""))
    assert {model_type: source(model_type) for model_type in TEMPLATES} == TEMPLATES
    assert source("llama") == source(["kimi_k3"]) == ""
    (tmp_path / "chat_template.jinja").write_text("{{ messages }}")
    assert source("deepseek_v32") == "{{ messages }}"
