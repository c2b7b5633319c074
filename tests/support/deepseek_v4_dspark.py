"""A tiny DeepSeek V4 as its later releases are published, with DSpark's layers in place of the MTP layer."""

from types import SimpleNamespace

import torch

from support import deepseek_v41 as v41
from support.checkpoints import BOS, EOS, VOCAB
from support.configs import V4_FORMATS
from support.deepseek_formats import fp8_weight, uniform

_NOT_IN_V4 = ("engram", "candidate", "kv_source", "index_source", "dspark_n_routed", "dspark_num_experts")
CONFIG = {key: value for key, value in v41.TEXT_CONFIG.items() if not key.startswith(_NOT_IN_V4)} | {
    "architectures": ["DeepseekV4ForCausalLM"],
    "model_type": "deepseek_v4",
    "bos_token_id": BOS,
    "eos_token_id": EOS,
    "torch_dtype": "bfloat16",
    "rms_norm_eps": 1e-6,
    "num_hidden_layers": 3,
    "num_hash_layers": 1,
    "index_head_dim": 128,  # llama.cpp needs a multiple of 64 that differs from head_dim
    "compress_ratios": [0, 4, 128, 0, 0, 0],
    "num_nextn_predict_layers": 1,  # as published, although there are three
    "dspark_target_layer_ids": [1, 2],
    **V4_FORMATS,
}


def write_v4_with_dspark(folder):
    """Write the checkpoint, and return a digest of its tensors."""
    torch.manual_seed(0)
    as_v41 = {"kv_source_layer_ids": (), "index_source_layer_ids": (), "num_nextn_predict_layers": 3}
    sizes = SimpleNamespace(**CONFIG | as_v41, dspark_n_routed_experts=CONFIG["n_routed_experts"])
    stored = v41.tables(sizes) | _ending(sizes, "") | v41.draft_layers(sizes) | _ending(sizes, "mtp.2.")
    for old, new in (("embed", "markov_w1"), ("head", "markov_w2")):
        stored[f"mtp.2.markov_head.{new}.weight"] = stored.pop(f"mtp.2.markov_head.{old}.weight")
    for index in range(sizes.num_hidden_layers):
        stored |= {f"layers.{index}.{name}": tensor for name, tensor in _layer(sizes, index).items()}
    for name, tensor in list(stored.items()):
        if name.endswith("bias_vl"):
            del stored[name]
        elif name.endswith(".scale") and ".experts." not in name:  # V4's blocks are four times as wide and as high
            stored[name] = tensor.view(torch.uint8)[::4, ::4].contiguous().view(tensor.dtype)
    return v41.write_folder(folder, CONFIG, stored)


def _layer(sizes, index):
    stored = v41.plain_layer(sizes, None, sizes.n_routed_experts)
    if index < sizes.num_hash_layers:
        del stored["ffn.gate.bias"]
        first = torch.randint(sizes.n_routed_experts, (VOCAB, 1))
        stored["ffn.gate.tid2eid"] = (first + torch.arange(sizes.num_experts_per_tok)) % sizes.n_routed_experts
    ratio = sizes.compress_ratios[index]
    if ratio:
        stored |= _compressor(sizes, "attn.compressor", ratio, sizes.head_dim)
    if ratio == 4:
        stored |= _compressor(sizes, "attn.indexer.compressor", ratio, sizes.index_head_dim)
        fp8_weight(stored, "attn.indexer.wq_b", (sizes.index_n_heads * sizes.index_head_dim, sizes.q_lora_rank))
        stored["attn.indexer.weights_proj.weight"] = v41.plain(sizes.index_n_heads, sizes.hidden_size)
    return stored


def _compressor(sizes, name, ratio, size):
    width = 2 * size if ratio == 4 else size
    stored = {f"{name}.{which}.weight": v41.plain(width, sizes.hidden_size) for which in ("wkv", "wgate")}
    return stored | {f"{name}.ape": uniform(ratio, width), f"{name}.norm.weight": v41.near_one(size)}


def _ending(sizes, prefix):
    return {
        f"{prefix}hc_head_fn": v41.plain(sizes.hc_mult, sizes.hc_mult * sizes.hidden_size).float(),
        f"{prefix}hc_head_base": uniform(sizes.hc_mult),
        f"{prefix}hc_head_scale": v41.near_one(1).float(),
    }
