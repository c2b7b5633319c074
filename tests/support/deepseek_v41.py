"""A tiny DeepSeek-V4.1 checkpoint in the published names and formats. transformers lacks the family."""

import hashlib
import json
import string
from itertools import product
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from support.checkpoints import BOS, EOS, TEMPLATE, VOCAB
from support.deepseek_formats import fp4_weight, fp8_weight, published_section, uniform

TEXT_CONFIG = {
    "model_type": "deepseek_v41_text",
    "vocab_size": VOCAB,
    "hidden_size": 64,
    "moe_intermediate_size": 64,
    "num_hidden_layers": 7,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "qk_rope_head_dim": 16,
    "q_lora_rank": 32,
    "o_lora_rank": 32,
    "o_groups": 2,
    "hidden_act": "silu",
    "swiglu_limit": 2.0,
    "rms_norm_eps": 1e-20,
    "tie_word_embeddings": False,
    "max_position_embeddings": 1024,
    "rope_theta": 10000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 64,
    },
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "num_experts_per_tok": 2,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "routed_scaling_factor": 1.5,
    "sliding_window": 16,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 0, 0],
    "compress_rope_theta": 160000,
    "kv_source_layer_ids": [1, 3, 4],
    "index_source_layer_ids": [1, 3, 4, 5],
    "index_n_heads": 16,
    "index_head_dim": 32,
    "index_topk": 12,
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 5,
    "candidate_block_size": 8,
    "hc_mult": 4,
    "hc_sinkhorn_iters": 20,
    "hc_eps": 1e-6,
    "engram_layer_ids": [1, 3],
    "engram_num_embeddings": [660, 864],
    "engram_max_ngram_size": 4,
    "engram_vocab_size": 100,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_pad_token_id": 2,
    "engram_compressed_vocab_size": 260,
    "num_nextn_predict_layers": 2,
    "dspark_block_size": 5,
    "dspark_noise_token_id": 399,
    "dspark_target_layer_ids": [2, 5, 6],
    "dspark_markov_rank": 16,
    "dspark_n_routed_experts": 3,
    "dspark_num_experts_per_tok": 2,
}

V41_FLASH = TEXT_CONFIG | {
    "vocab_size": 129280,
    "hidden_size": 5120,
    "moe_intermediate_size": 2304,
    "num_hidden_layers": 40,
    "num_attention_heads": 64,
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "q_lora_rank": 1280,
    "o_lora_rank": 1024,
    "o_groups": 8,
    "max_position_embeddings": 1 << 20,
    "rope_scaling": TEXT_CONFIG["rope_scaling"] | {"original_max_position_embeddings": 65536},
    "n_routed_experts": 384,
    "num_experts_per_tok": 6,
    "sliding_window": 128,
    "compress_ratios": [0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
    "kv_source_layer_ids": [2, 8, 14, 20],
    "index_source_layer_ids": [2, 8, 14, 20, 24, 28, 32, 36],
    "index_n_heads": 32,
    "index_head_dim": 128,
    "index_topk": 512,
    "candidate_source_layer_id": 20,
    "candidate_topk_blocks": 2048,
    "engram_layer_ids": [1, 14],
    "engram_num_embeddings": [384006168, 384016682],
    "engram_vocab_size": 16000000,
    "engram_n_heads": 8,
    "engram_head_dim": 256,
    "engram_compressed_vocab_size": 99092,
    "num_nextn_predict_layers": 3,
    "dspark_noise_token_id": 128799,
    "dspark_target_layer_ids": [37, 38, 39],
    "dspark_markov_rank": 256,
    "dspark_n_routed_experts": 128,
    "dspark_num_experts_per_tok": 3,
}


def published_config(text_config):
    return {
        "architectures": ["DeepseekV41ForCausalLM"],
        "model_type": "deepseek_v41",
        "dtype": "bfloat16",
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "quantization_config": published_section(),
        "text_config": text_config,
    }


def fixed_tokenizer():
    """Return a tokenizer that is not trained, and so never changes. Many of its tokens differ only in spelling."""
    specials = ["<|begin|>", "<|end|>", "<|turn|>"]
    space, newline = "\u0120", "\u010a"
    merges = [(space, letter) for letter in string.ascii_letters]
    merges += [(space, space), (newline, newline), ("\u00c3", "\u00a9"), ("\u00c2", "\u00b2")]  # and two in UTF-8
    merges += product("tThHsS", "aeiouAEIOUhrtsn")
    tokens = [*specials, *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)][:VOCAB]
    kept = [merge for merge in merges if "".join(merge) in tokens]
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, kept))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    return tokenizer


def write_v41(folder):
    """Write the checkpoint, and return a digest of its tensors."""
    torch.manual_seed(0)
    sizes = SimpleNamespace(**TEXT_CONFIG)
    stored = tables(sizes)
    for index in range(sizes.num_hidden_layers):
        layer = plain_layer(sizes, index, sizes.n_routed_experts) | _ngrams(sizes, index)
        stored |= {f"layers.{index}.{name}": tensor for name, tensor in layer.items()}
    return write_folder(folder, published_config(TEXT_CONFIG), stored | draft_layers(sizes))


def write_folder(folder, config, stored):
    """Write a checkpoint that has the fixed tokenizer, and return a digest of its tensors."""
    save_file(stored, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))
    fixed_tokenizer().save(str(folder / "tokenizer.json"))
    named = {"bos_token": "<|begin|>", "eos_token": "<|end|>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(named | {"chat_template": TEMPLATE}))
    return hashlib.sha256(b"".join(stored[name].view(torch.uint8).numpy().tobytes() for name in stored)).hexdigest()


def tables(sizes):
    return {
        "embed.weight": uniform(VOCAB, sizes.hidden_size).bfloat16(),
        "head.weight": plain(VOCAB, sizes.hidden_size),
        "norm.weight": near_one(sizes.hidden_size),
    }


def plain_layer(sizes, index, experts):
    """Return a layer without n-gram memory. With an index of None, it has no compressor or indexer either."""
    return _attention(sizes, index) | _experts(sizes, experts) | _streams(sizes)


def plain(outputs, inputs):
    return (uniform(outputs, inputs) * inputs**-0.5).bfloat16()


def near_one(*shape):
    return (1 + uniform(*shape) / 4).bfloat16()


def _attention(sizes, index):
    hidden, head = sizes.hidden_size, sizes.head_dim
    all_heads = sizes.num_attention_heads * head
    ranks = sizes.o_groups * sizes.o_lora_rank
    stored = {
        "attn.attn_sink": uniform(sizes.num_attention_heads),
        "attn.q_norm.weight": near_one(sizes.q_lora_rank),
        "attn.kv_norm.weight": near_one(head),
    }
    fp8_weight(stored, "attn.wq_a", (sizes.q_lora_rank, hidden))
    fp8_weight(stored, "attn.wq_b", (all_heads, sizes.q_lora_rank))
    fp8_weight(stored, "attn.wkv", (head, hidden))
    fp8_weight(stored, "attn.wo_a", (ranks, all_heads // sizes.o_groups))
    fp8_weight(stored, "attn.wo_b", (hidden, ranks))
    if index in sizes.kv_source_layer_ids:
        stored["attn.compressor.wkv.weight"] = plain(head, hidden)
        stored["attn.compressor.norm.weight"] = near_one(head)
        if sizes.compress_ratios[index] > 1:
            stored["attn.compressor.wgate.weight"] = plain(head, hidden)
        stored["attn.indexer.wk.weight"] = plain(sizes.index_head_dim, head)
        stored["attn.indexer.k_norm.weight"] = near_one(sizes.index_head_dim)
    if index in sizes.index_source_layer_ids:
        fp8_weight(stored, "attn.indexer.wq_b", (sizes.index_n_heads * sizes.index_head_dim, sizes.q_lora_rank))
        stored["attn.indexer.weights_proj.weight"] = plain(sizes.index_n_heads, hidden)
    return stored


def _experts(sizes, count):
    hidden, inner = sizes.hidden_size, sizes.moe_intermediate_size
    stored = {"ffn.gate.weight": plain(count, hidden), "ffn.gate.bias": uniform(count) / 8}
    stored["ffn.gate.bias_vl"] = uniform(count)  # for the tokens of images
    for name, shape in {"w1": (inner, hidden), "w3": (inner, hidden), "w2": (hidden, inner)}.items():
        fp8_weight(stored, f"ffn.shared_experts.{name}", shape)
        for expert in range(count):
            fp4_weight(stored, f"ffn.experts.{expert}.{name}", shape)
    return stored


def _streams(sizes):
    mixes = (2 + sizes.hc_mult) * sizes.hc_mult
    stored = {}
    for part in ("attn", "ffn"):
        stored[f"{part}_norm.weight"] = near_one(sizes.hidden_size)
        stored[f"hc_{part}_fn"] = plain(mixes, sizes.hc_mult * sizes.hidden_size).float()
        stored[f"hc_{part}_base"] = uniform(mixes)
        stored[f"hc_{part}_scale"] = near_one(3).float()
    return stored


def draft_layers(sizes):
    hidden, rank = sizes.hidden_size, sizes.dspark_markov_rank
    last = f"mtp.{sizes.num_nextn_predict_layers - 1}"
    stored = {
        "mtp.0.main_norm.weight": near_one(hidden),
        f"{last}.norm.weight": near_one(hidden),
        f"{last}.markov_head.embed.weight": uniform(VOCAB, rank).bfloat16(),
        f"{last}.markov_head.head.weight": plain(VOCAB, rank),
        f"{last}.confidence_head.proj.weight": plain(1, hidden + rank),
    }
    fp8_weight(stored, "mtp.0.main_proj", (hidden, len(sizes.dspark_target_layer_ids) * hidden))
    for index in range(sizes.num_nextn_predict_layers):
        layer = plain_layer(sizes, None, sizes.dspark_n_routed_experts)
        stored |= {f"mtp.{index}.{name}": tensor for name, tensor in layer.items()}
    return stored


def _ngrams(sizes, index):
    if index not in sizes.engram_layer_ids:
        return {}
    stored = {f"engram.{name}_weight": near_one(sizes.hc_mult, sizes.hidden_size) for name in "qk"}
    rows = sizes.engram_num_embeddings[sizes.engram_layer_ids.index(index)]
    fp8_weight(stored, "engram.embed", (rows, sizes.engram_head_dim), block_outputs=1)
    stored["engram.embed.scale"].view(torch.uint8).add_(3)  # which gives the rows a deviation of about 1
    inputs = (sizes.engram_max_ngram_size - 1) * sizes.engram_n_heads * sizes.engram_head_dim
    fp8_weight(stored, "engram.wkv", ((sizes.hc_mult + 1) * sizes.hidden_size, inputs))
    return stored
