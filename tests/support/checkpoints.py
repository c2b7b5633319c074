"""Tiny random checkpoints, written by transformers, with a small tokenizer trained here."""

import json
import os
import textwrap
from functools import cache
from pathlib import Path

import pytest
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

from splitfire import SplitfireError
from splitfire.checkpoint.hub import locate

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOOL_MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"
VOCAB = 400
EMBEDDING_ROWS = 410  # the last ten are padding
BOS, EOS, TURN = 0, 1, 2
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|turn|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|turn|>assistant\n{{ opener }}{% endif %}"
)


@cache
def tiny_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB,
        special_tokens=["<|begin|>", "<|end|>", "<|turn|>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([Path(textwrap.__file__).read_text()], trainer)
    tokenizer.post_processor = processors.TemplateProcessing(single="<|begin|> $A", special_tokens=[("<|begin|>", BOS)])
    return tokenizer


def write_checkpoint(folder, family="llama", dtype=torch.float32, seed=0, shard_size="1GB", build=None, **overrides):
    """`build` makes a model from its settings, for a family that transformers has only together with a vision part."""
    settings = {
        "vocab_size": EMBEDDING_ROWS,
        "hidden_size": 72,
        "intermediate_size": 100,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 16,
        "max_position_embeddings": 512,
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "tie_word_embeddings": False,
    }
    torch.manual_seed(seed)
    settings |= overrides
    if build:
        model = build(settings)
    else:
        model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **settings))
    # The defaults leave biases at 0, norms at 1 and attention flat, which would hide most mistakes.
    for name, parameter in model.named_parameters():
        torch.nn.init.normal_(parameter, mean=float("norm" in name), std=0.2)
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    tiny_tokenizer().save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": TEMPLATE}))
    return folder


def edit_json(path, remove=(), **values):
    path.write_text(json.dumps({k: v for k, v in json.loads(path.read_text()).items() if k not in remove} | values))


@cache
def oracle(folder):
    config = transformers.AutoConfig.from_pretrained(folder)
    has_text_class = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    loader = transformers.AutoModelForCausalLM if has_text_class else transformers.AutoModelForImageTextToText
    return with_latent_epsilon(loader.from_pretrained(folder, dtype=torch.float32).eval())


def with_latent_epsilon(model):
    """transformers leaves some families' latent norms at 1e-6. vLLM and llama.cpp give them the config's epsilon."""
    if model.config.model_type in ("deepseek_v32", "glm_moe_dsa", "glm4_moe_lite"):
        for name, module in model.named_modules():
            if name.endswith("_a_layernorm"):
                module.variance_epsilon = model.config.rms_norm_eps
    return model


@torch.no_grad()
def oracle_logits(folder, tokens):
    """[len(tokens), rows]: what float32 transformers predicts after each token."""
    return oracle(folder)(torch.tensor([tokens])).logits[0]


def download(name):
    try:
        return locate(name)
    except SplitfireError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(str(error))
