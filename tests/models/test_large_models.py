"""Kimi, DeepSeek, Llama 4 and Qwen3's experts against transformers, and what only those families have."""

import base64
import copy
import functools
import itertools
import json
import math
import random
import shutil
import textwrap

import pytest
import tiktoken
import torch
import transformers
from msgspec.structs import replace
from safetensors.torch import save_file

from splitfire import LLM, SplitfireError
from splitfire.checkpoint.config import read_eos_ids, read_model_config
from splitfire.checkpoint.vocabulary import KIMI_PATTERN
from splitfire.kernels.base import Kernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.protocol.request import Request, Sampling, Sources
from splitfire.text.tokenizer import Tokenizer
from splitfire.training.student import head_layer

from support.checkpoints import edit_json, oracle
from support.configs import write_config
from support.engines import make_engine, make_kernels, run
from support.fleets import prompt_of
from support.heads import guessing
from support.large import LARGE, write_large
from support.logits import assert_matches_transformers, every_logprob, on_ranks
from support.peers import evict_all, on_network
from support.ranks import LAYOUTS
from support.spread import spread

FP8 = {"quant_method": "fp8", "weight_block_size": [32, 32]}
INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"all": {"weights": {"num_bits": 4, "symmetric": False}}},
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    return functools.cache(lambda name: write_large(tmp_path_factory.mktemp("large"), name))


@pytest.mark.parametrize(
    ("name", "kernels"), [*itertools.product(LARGE, ["torch", "native"]), *spread(LARGE, LAYOUTS, rounds=2)]
)
def test_logits_match_transformers(large, name, kernels):
    folder, plain = large(name)
    if kernels in LAYOUTS:
        result = on_ranks(folder, LAYOUTS[kernels], make_kernels("native", torch.float32))
    else:
        result = every_logprob(make_engine(folder, make_kernels(kernels, torch.float32), step_tokens=70))
    assert_matches_transformers(plain, *result, 3e-4)


@pytest.mark.parametrize("name", ["deepseek-fp8", "llama4"])
def test_logits_match_transformers_on_triton(large, name):
    folder, plain = large(name)
    engine = make_engine(folder, make_kernels("triton", torch.float32), step_tokens=70)
    assert_matches_transformers(plain, *every_logprob(engine, prompt_of(44), 2), 3e-4)


@pytest.mark.parametrize("name", ["kimi-k2.5-int4", "llama4"])
def test_their_pages_survive_a_handoff_the_tiers_and_speculation(large, name, tmp_path):
    def engine(**settings):
        return make_engine(large(name)[0], make_kernels("torch", torch.float64), **settings)

    request = Request("a", prompt_of(75) * 2, 30, Sampling(temperature=0))
    expected, tiers = run(engine(), [request])["a"].tokens, {"disk_folder": str(tmp_path), "disk_bytes": 1 << 30}
    drafts = {"depth": 2, "guess": lambda _, position: expected[position - 150 :][:3]}
    with on_network(engine(**drafts), **tiers) as decoder, on_network(engine(step_tokens=33)) as prefiller:
        handed = replace(request, sources=Sources(prefiller=prefiller.peer))
        assert run(decoder, [handed], peers=[prefiller])["a"].tokens == expected
        evict_all(decoder)
        again = run(decoder, [request])["a"]
        assert (again.tokens, again.hits, again.longest_event) == (expected, {"disk": 128}, 4)


@pytest.mark.parametrize(
    ("name", "inner"),
    [("Kimi-K2.5", 18432), ("DeepSeek-V3", 18432), ("Llama-4-Scout-17B-16E-Instruct", 16384), ("Qwen3-30B-A3B", 6144)],
)
def test_full_size_configs_account_for_every_text_tensor(tmp_path, name, inner):
    write_config(tmp_path, name)
    config, values = read_model_config(tmp_path), json.loads((tmp_path / "config.json").read_text())
    model = build_model(Builder(Kernels(torch.device("meta"), torch.bfloat16)), config)
    stored = {piece.name: math.prod(piece.shape) for weight in model.weights for piece in weight.pieces}
    ours = sum(size * (8 if name.endswith("packed") else "_scale" not in name) for name, size in stored.items())

    text = values.get("text_config", values) | {"model_type": config.model_type}
    text.pop("quantization_config", None)
    with torch.device("meta"):
        theirs = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(**text)).state_dict()
    assert ours == sum(tensor.numel() for tensor in theirs.values())
    assert {name for name in theirs if ".experts." not in name} == {
        name.removeprefix(config.tensor_prefix)
        for name in stored
        if ".experts." not in name and "_scale_inv" not in name
    }
    if name == "Kimi-K2.5":  # the published experts take 570.76 GB, and they stay packed
        experts = [weight for weight in model.weights if ".experts." in weight.pieces[0].name]
        assert round(sum(weight.nbytes for weight in experts) / 1e9, 2) == 570.76
        assert model.kv_spec.page_bytes == 32 * 61 * 576 * 2
    head = head_layer(config)
    assert (head.intermediate_size, head.kv_heads <= 8, head.head_size) == (inner, True, 128) and read_eos_ids(tmp_path)


def test_a_latent_draft_head_matches_transformers_own_layer(large, tmp_path):
    """In NVIDIA's layout: Kimi's attention over twice the width, a dense MLP, and no embedding."""
    folder, plain = large("deepseek-without-query-rank")
    target, config = oracle(plain), json.loads((large("deepseek-fp8")[1] / "config.json").read_text())
    config |= {"num_hidden_layers": 1, "architectures": ["Eagle3DeepseekV2ForCausalLM"]}
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(**config), attn_implementation="eager"
    )
    head, layer = model.model, model.model.layers[0]
    attention = layer.self_attn
    attention.q_a_proj, attention.kv_a_proj_with_mqa = (torch.nn.Linear(128, size, bias=False) for size in (32, 56))
    head.fc, layer.hidden_norm = torch.nn.Linear(128, 64, bias=False), copy.deepcopy(head.norm)
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.15)
    tensors = {name.removeprefix("model."): one for name, one in model.state_dict().items() if "embed" not in name}
    save_file(tensors, tmp_path / "model.safetensors")
    config |= {"model_type": "kimi_k2", "eagle_config": {"eagle_aux_hidden_state_layer_ids": [-1, 0]}}
    (tmp_path / "config.json").write_text(json.dumps(config))

    engine = make_engine(folder, make_kernels("native", torch.float32), draft=tmp_path, sources=["eagle3"])
    for tokens, guesses, logits in guessing(engine, Request("a", prompt_of(70), 5, Sampling(temperature=0)))[0]:
        with torch.no_grad():
            seen = target(torch.tensor([tokens[:-1]]), output_hidden_states=True).hidden_states
            states = head.fc(torch.cat(seen[:2], dim=2))
            for depth, own in enumerate(logits):
                embedded, length = (
                    target.model.embed_tokens(torch.tensor([tokens[1:] + guesses[:depth]])),
                    states.shape[1],
                )
                x = torch.cat([layer.input_layernorm(embedded), layer.hidden_norm(states)], dim=2)
                mask = torch.full((1, 1, length, length), -math.inf).triu(1)
                h = states + attention(x, head.rotary_emb(x, torch.arange(length)[None]), mask)[0]
                h = (h + layer.mlp(layer.post_attention_layernorm(h)))[:, -1:]
                torch.testing.assert_close(own, model.lm_head(head.norm(h))[0, 0], atol=2e-3, rtol=0)
                states = torch.cat([states, h], dim=1)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        ({"quantization_config": INT4 | {"transform_config": {"config_groups": {}}}}, "a transform_config"),
        ({"quantization_config": None}, "is F8_E4M3, but config.json implies that it is not quantized"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [16, 32]}}, "scale_inv has shape"),
        ({"quantization_config": {"quant_method": "fp8", "weight_block_size": [32, 2]}}, "groups of 4"),
        ({"n_group": 4}, "n_group must divide"),
        ({"scoring_func": "softmax"}, "scoring_func 'softmax' is not supported"),
    ],
)
def test_a_config_that_cannot_be_served_says_why(large, tmp_path, edit, cause):
    folder = shutil.copytree(large("deepseek-fp8")[0], tmp_path / "model")
    edit_json(folder / "config.json", **edit)
    with pytest.raises(SplitfireError, match=cause):
        make_engine(folder, make_kernels("torch", torch.float32))


def write_ranks(folder, size):
    """A vocabulary that tiktoken's own trainer learns from mixed text, in the files that Kimi has."""
    from tiktoken._educational import bpe_train

    text = "They'll wrap THE wrapped text, 你好世界 123456 héllo  wörld\n\n\tdef wrapText(the): return 好的\r\n" * 3
    ranks = bpe_train(text + textwrap.TextWrapper.__doc__, size, r"\s*\S+", visualise=None)
    lines = [f"{base64.b64encode(token).decode()} {rank}\r\n" for token, rank in ranks.items()]
    (folder / "tiktoken.model").write_text("\ufeff" + "".join(lines) + "\r\n")
    named = {size + 1: "[EOS]", size + 2: "<|im_end|>", size + 4: "<|im_middle|>", size + 7: "<think>"}
    listed = {number: {"content": name, "special": name != "<think>"} for number, name in named.items()}
    (folder / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": listed, "eos_token": "[EOS]"}))
    return ranks, {named.get(n, f"<|reserved_token_{n}|>"): n for n in range(size, size + 256)}


def test_kimis_tokenizer_matches_tiktoken(tmp_path):
    ranks, specials = write_ranks(tmp_path, 420)
    theirs = tiktoken.Encoding("kimi", pat_str=KIMI_PATTERN, mergeable_ranks=ranks, special_tokens=specials)
    ours, rng = Tokenizer(tmp_path), random.Random(0)
    parts = [
        *"aAé你好 \n\r\t1.'_🙂\u0301",
        "'LL",
        "the",
        "wrap",
        "Text",
        "   ",
        "<think>",
        "<|im_end|>",
        "<|reserved_token_423|>",
    ]
    for text in (textwrap.__doc__, *("".join(rng.choices(parts, k=30)) for _ in range(300))):
        ids = ours.encode(text, add_bos=True)
        assert ids == theirs.encode(text, allowed_special="all")
        assert b"".join(map(ours.piece, ids)).decode() == text
    assert ours.size == 676 and 427 not in ours.special_ids and 422 in ours.special_ids
    with (tmp_path / "tiktoken.model").open("a") as file:
        file.write("not base64!\n")
    with pytest.raises(SplitfireError, match="line 422"):
        Tokenizer(tmp_path)


def test_a_folder_in_kimis_layout_is_served(large, tmp_path):
    folder = shutil.copytree(
        large("kimi-k2.5-int4")[0], tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*")
    )
    write_ranks(folder, 400)
    (folder / "chat_template.jinja").write_text(
        "{% for m in messages %}<|im_middle|>{{ m.content }}<|im_end|>{% endfor %}"
    )
    schema = {
        "type": "object",
        "properties": {"a": {"enum": ["你好", 1]}},
        "required": ["a"],
        "additionalProperties": False,
    }
    with LLM(folder) as llm:
        answer = llm.generate(
            "你好", response_format={"type": "json_schema", "json_schema": {"schema": schema}}, seed=1
        )
        assert json.loads(answer.text)["a"] in ("你好", 1)
        ended = llm.generate("x", logit_bias={402: 100})
        assert (ended.token_ids, ended.finish_reason) == ([402], "stop")
