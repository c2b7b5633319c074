"""A tiny DeepSeek V4, as transformers saves it and as DeepSeek publishes it."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import EMBEDDING_ROWS, edit_json, write_checkpoint
from support.deepseek_formats import fp4_weight, fp8_weight, published_section

RATIOS = [0, 4, 64, 4]  # an entry of 64 tokens is longer than a CPU's page, as one of 128 is on a GPU
SIZES = {
    "hidden_size": 64,
    "moe_intermediate_size": 32,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "qk_rope_head_dim": 8,
    "q_lora_rank": 32,
    "o_groups": 2,
    "o_lora_rank": 16,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "num_hash_layers": 1,
    "sliding_window": 24,
    "index_topk": 6,
    "index_n_heads": 24,  # with few heads, many entries would score exactly zero, and transformers breaks ties at will
    "index_head_dim": 16,
    "hc_mult": 3,
    "swiglu_limit": 1.5,
    "rope_theta": 1e4,
    "compress_rope_theta": 5e3,
    "max_position_embeddings": 512,
}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 128, "beta_fast": 32, "beta_slow": 1}
KINDS = {0: "sliding_attention", 4: "compressed_sparse_attention", 64: "heavily_compressed_attention"}
PUBLISHED_NAMES = {"model.": "", "embed_tokens": "embed", "hc_head.hc_": "hc_head_", ".attn.norm.": ".attn.kv_norm."}


def write_deepseek_v4(folder, *, mtp=False):
    """Return the folder in DeepSeek's layout, and the one that transformers has saved."""
    kinds = {"layer_types": [KINDS[ratio] for ratio in RATIOS], "compress_rate_hca": 64, "intermediate_size": 32}
    saved = write_checkpoint(
        folder / "saved", "deepseek_v4", **SIZES, **kinds, rope_parameters=YARN | {"rope_type": "yarn"}
    )
    tensors = load_file(saved / "model.safetensors")
    torch.manual_seed(2)
    for name, tensor in tensors.items():
        if name.endswith("tid2eid"):
            tensors[name] = torch.rand(EMBEDDING_ROWS, 6).argsort()[:, :2].contiguous()
        elif name.endswith(("gate.bias", "attn_sink", "base", "scale", "ape")):
            tensors[name] = torch.randn_like(tensor) * 0.5
    save_file(tensors, saved / "model.safetensors", {"format": "pt"})

    published = shutil.copytree(saved, folder / "published")
    tensors = {_published_name(name): tensor for name, tensor in tensors.items()}
    if mtp:
        tensors |= mtp_tensors(tensors)
    save_file(tensors, published / "model.safetensors")
    config = SIZES | {
        "model_type": "deepseek_v4",
        "vocab_size": EMBEDDING_ROWS,
        "torch_dtype": "float32",
        "eos_token_id": 1,
    }
    config |= {"compress_ratios": [*RATIOS, 0], "rope_scaling": YARN, "num_nextn_predict_layers": 1}
    (published / "config.json").write_text(json.dumps(config))
    return published, saved


def quantize_as_published(published, saved):
    """Give one folder new weights in DeepSeek's formats and dtypes, and the other folder their values."""
    stored = load_file(published / "model.safetensors")
    values = {}
    for name, tensor in list(stored.items()):
        module = name.removesuffix(".weight")
        if ".experts." in name:
            values[name] = fp4_weight(stored, module, tensor.shape)
        elif re.search(r"(attn\.wkv|w[qo]_[ab]|shared_experts\.w\d|[eh]_proj)$", module):
            values[name] = fp8_weight(stored, module, tensor.shape)
        elif name.endswith(".weight"):
            stored[name] = tensor.bfloat16()
            values[name] = stored[name].float()
    save_file(stored, published / "model.safetensors")
    section = published_section()
    edit_json(published / "config.json", expert_dtype=section.pop("expert_dtype"), quantization_config=section)
    plain = load_file(saved / "model.safetensors")
    plain = {name: values.get(_published_name(name), tensor) for name, tensor in plain.items()}
    save_file(plain, saved / "model.safetensors", {"format": "pt"})


def _published_name(name):
    for old, new in PUBLISHED_NAMES.items():
        name = name.replace(old, new)
    return name


def mtp_tensors(tensors):
    """The layer has the first layer's attention and the second layer's experts."""
    shapes = {
        name.replace(f"layers.{int('.ffn.' in name)}.", "mtp.0."): tensor.shape
        for name, tensor in tensors.items()
        if name.startswith(f"layers.{int('.ffn.' in name)}.")
    }
    shapes |= {f"mtp.0.{name}": tensor.shape for name, tensor in tensors.items() if name.startswith("hc_head")}
    shapes |= {f"mtp.0.{norm}.weight": (64,) for norm in ("enorm", "hnorm", "norm")}
    shapes |= {f"mtp.0.{projection}.weight": (64, 64) for projection in ("e_proj", "h_proj")}
    return {name: 0.2 * torch.randn(shape) + ("norm" in name) for name, shape in shapes.items()}
