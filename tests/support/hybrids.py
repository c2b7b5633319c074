"""Tiny checkpoints of the families with window or recurrent layers, in the layouts that they are published in."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import write_checkpoint
from support.large import fp8, int4

LINEAR, SLIDING, FULL = "linear_attention", "sliding_attention", "full_attention"
QWEN = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "head_dim": 32,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
QWEN_EXPERTS = QWEN | {
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 64,
    "num_experts": 5,
    "num_experts_per_tok": 2,
}
GEMMA = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [SLIDING, SLIDING, SLIDING, FULL],
    "sliding_window": 40,
    "global_head_dim": 32,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
    "pad_token_id": None,
}
GEMMA_EXPERTS = GEMMA | {
    "attention_k_eq_v": True,
    "num_global_key_value_heads": 1,
    "enable_moe_block": True,
    "num_experts": 5,
    "top_k_experts": 2,
    "moe_intermediate_size": 32,
}
KIMI = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "num_key_value_heads": 4,
    "linear_head_dim": 16,
    "linear_num_heads": 4,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "moe_intermediate_size": 32,
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "pad_token_id": None,
}


def qwen_fp8(tensors, stored):
    """Qwen leaves the narrow projections of its delta nets in BF16."""
    narrow = {
        name: tensors.pop(name) for name in list(tensors) if name.endswith(("_a.weight", "_b.weight", "_ba.weight"))
    }
    config = fp8(tensors, stored)
    tensors |= narrow
    return config


# Each has its text model's type and settings, the type that wraps it with a vision part, and its quantization.
HYBRIDS = {
    "qwen3.5": ("qwen3_5_text", QWEN, "qwen3_5", None),
    "qwen3.5-fp8": ("qwen3_5_text", QWEN | {"linear_value_head_dim": 16}, "qwen3_5", qwen_fp8),
    "qwen3.5-moe": ("qwen3_5_moe_text", QWEN_EXPERTS, "qwen3_5_moe", None),
    "qwen3-next": (
        "qwen3_next",
        QWEN_EXPERTS | {"layer_types": [LINEAR, FULL, LINEAR, LINEAR], "mlp_only_layers": [0], "norm_topk_prob": False},
        None,
        None,
    ),
    "kimi-linear": ("kimi_linear", KIMI, None, None),
    "kimi-linear-fp8": ("kimi_linear", KIMI | {"linear_head_dim": 32, "q_lora_rank": 32}, None, fp8),
    "gemma4": ("gemma4_text", GEMMA, "gemma4", None),
    "gemma4-int4": ("gemma4_text", GEMMA, "gemma4", int4(32, "", ["lm_head"])),
    "gemma4-moe": ("gemma4_text", GEMMA_EXPERTS, "gemma4", None),
    "mistral": ("mistral", {"sliding_window": None}, "mistral3", None),
    "mistral-window": ("mistral", {"sliding_window": 40}, None, None),
    "ministral": ("ministral", {"sliding_window": 33, "layer_types": [FULL, SLIDING]}, None, None),
}


def write_hybrid(folder, name, *, mtp=False, quantize=None, **more):
    """Return the published folder, and a plain one that transformers reads as the same model."""
    family, settings, wrapper, usual_quantize = HYBRIDS[name]
    quantize = quantize or usual_quantize
    plain = write_checkpoint(folder / "plain", family, **settings | more)
    tensors = load_file(plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    torch.manual_seed(3)
    for key, tensor in tensors.items():
        if key.endswith(("layer_scalar", "router.scale", "per_expert_scale")):
            tensors[key] = torch.rand_like(tensor) + 0.5
        elif key.endswith("A_log"):  # some heads remember for hundreds of tokens, so that a wrong state shows
            tensors[key] = torch.linspace(-6, 0, tensor.numel(), dtype=tensor.dtype).view_as(tensor)
        elif key.endswith("correction_bias"):
            tensors[key] = torch.randn_like(tensor) * 0.1
        elif family.startswith("qwen") and "norm" in key and "linear_attn" not in key:
            tensors[key] = tensor - 1
    stored = dict(tensors)
    if quantize:
        config["quantization_config"] = quantize(tensors, stored)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    if mtp:
        stored |= qwen_mtp_tensors(tensors)
    if family == "kimi_linear":
        stored = {re.sub(r"(layers\.0)\.block_sparse_moe", r"\1.mlp", key): tensor for key, tensor in stored.items()}
        config = as_moonshot_writes(config)
    if wrapper:
        stored = {nested(key, wrapper): tensor for key, tensor in stored.items()} | {"model.visual.x": torch.ones(1)}
        config = {"model_type": wrapper, "text_config": as_published(config)}
    shutil.copytree(plain, folder / "model")
    save_file(stored, folder / "model/model.safetensors")
    (folder / "model/config.json").write_text(json.dumps(config))
    return folder / "model", plain


def nested(name, wrapper):
    if wrapper == "mistral3":
        return f"language_model.{name}"
    return name if "language_model" in name else name.replace("model.", "model.language_model.", 1)


def as_published(config):
    """transformers saves the shapes of Gemma's full layers in another way than Google publishes them."""
    for shape in (config.pop("per_layer_config", None) or {}).values():
        config |= {"global_head_dim": shape["head_dim"], "num_global_key_value_heads": shape.get("num_key_value_heads")}
    return config


def as_moonshot_writes(config):
    """Moonshot lists each kind of layer by number, and keeps the delta attention's settings in a section."""
    numbered = list(enumerate(config.pop("layer_types"), 1))
    config["first_k_dense_replace"] = config.pop("mlp_layer_types").count("dense")
    config["linear_attn_config"] = {
        "kda_layers": [number for number, kind in numbered if kind == LINEAR],
        "full_attn_layers": [number for number, kind in numbered if kind == FULL],
        "head_dim": config.pop("linear_head_dim"),
        "num_heads": config.pop("linear_num_heads"),
        "short_conv_kernel_size": config.pop("linear_conv_kernel_dim"),
    }
    return config


def qwen_mtp_tensors(tensors):
    """A layer with the shapes of the model's attention layer, and other values."""
    hidden = QWEN["hidden_size"]
    shapes = {
        f"mtp.layers.0.{key.split('.layers.1.')[1]}": one.shape for key, one in tensors.items() if ".layers.1." in key
    }
    shapes |= {f"mtp.{norm}.weight": (hidden,) for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")}
    shapes["mtp.fc.weight"] = hidden, 2 * hidden
    return {key: 0.2 * torch.randn(shape) for key, shape in shapes.items()}
