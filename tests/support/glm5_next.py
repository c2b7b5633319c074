"""Tiny checkpoints of GLM-5.3 Flash, with the names, the config and the mix of formats that the published one has."""

import json
import re
import shutil

import torch
import transformers
from safetensors.torch import load_file, save_file

from support.checkpoints import write_checkpoint
from support.large import fp8

LINEAR, SPARSE = "linear_attention", "deepseek_sparse_attention"
LAYERS = "model.language_model.layers"
SETTINGS = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, "indexed_attention", LINEAR, "indexed_attention"],
    "mlp_layer_types": ["dense", "sparse", "sparse", "sparse"],
    "num_key_value_heads": 4,
    "linear_head_dim": 16,
    "linear_num_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "v_head_dim": 16,
    # With few heads, many pools would score exactly zero, and transformers breaks such ties at will.
    "index_n_heads": 24,
    "index_head_dim": 24,
    "index_topk": 20,
    "index_kpool": 4,
    "moe_intermediate_size": 64,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "hc_mult": 3,
    "hc_sinkhorn_iters": 3,
    "swiglu_limit": 1.5,
    "rms_norm_eps": 1e-2,
    "pad_token_id": None,
}
_VISION = {"depth": 1, "hidden_size": 8, "num_heads": 1, "intermediate_size": 8, "projection_intermediate_size": 8}
_IN_FP8 = r"\.mlp\.|q_a_proj|q_b_proj|kv_a_proj"  # and the output projection of each attention layer


def build_model(settings):
    config = transformers.Glm5NextConfig(text_config=settings, vision_config=_VISION | {"out_hidden_size": 8})
    return transformers.Glm5NextForConditionalGeneration(config)


def write_glm5_next(folder, **changes):
    """Return the published folder, which has FP8 weights, and the same model as transformers saves it.

    Layer 1 must have attention and experts, because the MTP layer takes its shapes.
    """
    plain = write_checkpoint(folder / "plain", build=build_model, **SETTINGS | changes)
    tensors = load_file(plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    torch.manual_seed(3)
    for name, tensor in tensors.items():
        if name.endswith("dt_bias"):  # some channels remember for hundreds of tokens, so that a wrong state shows
            tensors[name] = torch.linspace(-9, 0, len(tensor))
        elif name.endswith(("correction_bias", "_ape", "_base")):
            tensors[name] = torch.randn_like(tensor) * (0.1 if "bias" in name else 1)
    tensors |= _mtp_tensors(tensors, config["text_config"])  # transformers does not read these
    stored = dict(tensors)
    quantized = {name: tensor for name, tensor in tensors.items() if _is_in_fp8(name, tensors)}
    quantization = fp8(quantized, stored)
    save_file(tensors | quantized, plain / "model.safetensors", {"format": "pt"})

    published = shutil.copytree(plain, folder / "model")
    save_file(stored, published / "model.safetensors")
    config |= {"text_config": as_published(config["text_config"]), "quantization_config": quantization}
    (published / "config.json").write_text(json.dumps(config))
    return published, plain


def as_published(text_config):
    """Z.ai has another name for the attention layers, and keeps the delta attention's settings in a section."""
    config = dict(text_config)
    kinds = [kind if kind == LINEAR else SPARSE for kind in config["layer_types"]]
    linear = {
        "num_heads": config.pop("linear_num_heads"),
        "head_dim": config.pop("linear_head_dim"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
        "gate_lower_bound": config.pop("linear_lower_bound"),
        "kda_layers": [index for index, kind in enumerate(kinds) if kind == LINEAR],
        "full_attn_layers": [index for index, kind in enumerate(kinds) if kind == SPARSE],
    }
    switches = "mhc", "mla_use_nope", "index_kpool_compress", "indexer_rope_interleave", "index_share_for_mtp_iteration"
    stated = {"layer_types": kinds, "linear_attn_config": linear, "num_nextn_predict_layers": 1}
    return config | stated | dict.fromkeys(switches, True)


def _is_in_fp8(name, tensors):
    is_attention_output = "o_proj" in name and name.replace("o_proj", "q_a_proj") in tensors
    return name.startswith(LAYERS) and bool(re.search(_IN_FP8, name) or is_attention_output)


def _mtp_tensors(tensors, config):
    like = f"{LAYERS}.1."
    hidden = config["hidden_size"]
    shapes = {name.removeprefix(like): one.shape for name, one in tensors.items() if name.startswith(like)}
    shapes |= {f"{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes["eh_proj.weight"] = hidden, 2 * hidden
    return {
        f"{LAYERS}.{config['num_hidden_layers']}.{name}": 0.2 * torch.randn(shape) + ("norm" in name)
        for name, shape in shapes.items()
        if not name.startswith("hc_")
    }
