"""A prompt does not end with an end token, and an answer ends where the model's template ends a turn."""

import pytest
import transformers

from splitfire.api.job import Job, Options
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.prepare import prepare
from splitfire.text.conversation import Conversation, Message
from splitfire.text.model import TextModel

from support.checkpoints import EOS
from support.templates import template_source, write_text_model

SPLIT_TURN = (  # it closes the reasoning with the token that also follows the answer
    "{% for m in messages %}{% if m.reasoning_content %}{{ m.reasoning_content }}<|part|>{% endif %}"
    "{{ m.content }}<|part|>\n<|done|>{% endfor %}"
)
PLAIN_TURNS = "{% for m in messages %}{{ m.role }}: <|quote|>{{ m.content }}\n{% endfor %}"


@pytest.mark.parametrize("add_bos", [False, True])
@pytest.mark.parametrize("text", ["Hello there", "<|begin|>Hi", "<|end|><|end|>"])
def test_a_tokenizer_saved_with_add_eos_token_does_not_end_the_prompt(tmp_path, add_bos, text):
    tokenizer = transformers.AutoTokenizer.from_pretrained(write_text_model(tmp_path, "{{ messages }}"))
    tokenizer.add_bos_token = add_bos
    expected = tokenizer.encode(text, add_special_tokens=not text.startswith("<|begin|>"))
    tokenizer.add_eos_token = True
    tokenizer.save_pretrained(tmp_path)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path).encode("a")[-1] == EOS

    prepared = prepare(Job([text], Options(), echo=True), TextModel(tmp_path), TurnHistory(), 99)
    assert prepared.prompt_ids == [expected]
    assert prepared.echoes[0].offsets[-1] == len(text) - len(tokenizer.decode(expected[-1]))


def added_stops(folder, source):
    """The tokens that end a chat's answer, other than the one that the folder's configs name."""
    model = TextModel(write_text_model(folder, source))
    (request,) = prepare(Job([Conversation([Message("user", "hi")])], Options()), model, TurnHistory(), 2000).requests
    assert EOS in request.stop_ids
    return sorted(model.tokenizer.piece(token).decode() for token in request.stop_ids - {EOS})


@pytest.mark.parametrize(
    ("name", "stops"),
    [
        ("qwen2_5", ["<|im_end|>"]),
        ("qwen3", ["<|im_end|>"]),
        ("llama3_1", ["<|eot_id|>"]),
        ("llama4", ["<|eot|>"]),
        ("deepseekv3", ["<\uff5cend▁of▁sentence\uff5c>"]),
        ("glm4moe", ["<|observation|>", "<|user|>"]),  # a turn has no end of its own, and the model opens the next
        ("deepseek_v32", ["<\uff5cend▁of▁sentence\uff5c>"]),
        ("kimi_k3", ["<|end_of_msg|>"]),
        ("plain", []),
    ],
)
def test_a_published_templates_turn_ends_without_a_config_naming_the_token(tmp_path, name, stops):
    assert added_stops(tmp_path, template_source(name)) == stops


@pytest.mark.parametrize(("source", "stops"), [(SPLIT_TURN, ["<|done|>"]), (PLAIN_TURNS, [])])
def test_a_token_that_stands_within_a_turn_does_not_end_it(tmp_path, source, stops):
    assert added_stops(tmp_path, source) == stops


@pytest.mark.parametrize("name", ["Kimi-K2.5", "Kimi-K2-Instruct-first-release"])
def test_kimis_turns_end_with_im_end(shared, tmp_path, name):
    assert added_stops(tmp_path, (shared / f"templates/{name}.jinja").read_text()) == ["<|im_end|>"]
