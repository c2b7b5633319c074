"""Tiny checkpoints of the large families, with the tensor names and the packing that the published ones have."""

import json
import re
import shutil

import torch
from safetensors.torch import load_file, save_file

from support.checkpoints import write_checkpoint

YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 4.0, "original_max_position_embeddings": 128}
DEEPSEEK = {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_key_value_heads": 4,
    "head_dim": 8,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 64,
    "n_routed_experts": 6,
    "num_experts_per_tok": 3,
    "n_group": 3,
    "topk_group": 2,
    "rms_norm_eps": 1e-2,
    "rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0},
}
KIMI = DEEPSEEK | {"n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.827}
KIMI_IGNORES = ["lm_head", "re:.*self_attn.*", "re:.*shared_experts.*", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"]
# With few heads, many positions would score exactly zero, and transformers breaks such ties at will.
SPARSE = DEEPSEEK | {"index_topk": 20, "index_n_heads": 24, "index_head_dim": 24}
GLM5 = SPARSE | {
    "num_hidden_layers": 4,
    "indexer_types": ["full", "shared", "full", "shared"],
    "n_group": 1,
    "topk_group": 1,
    "rope_parameters": {"rope_type": "default", "rope_theta": 8e6},
}
GLM4 = {
    "moe_intermediate_size": 24,
    "n_routed_experts": 6,
    "num_experts_per_tok": 2,
    "attention_bias": True,
    "use_qk_norm": True,
    "routed_scaling_factor": 2.5,
}
LLAMA4 = {
    "intermediate_size": 40,
    "intermediate_size_mlp": 60,
    "num_local_experts": 3,
    "moe_layers": [1],
    "no_rope_layers": [1, 0],
    "attention_chunk_size": 40,
    "floor_scale": 16,
    "attn_scale": 0.5,
    "pad_token_id": None,
}
QWEN = {
    "moe_intermediate_size": 32,
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
}


def published(folder, family, overrides, *, quantize=None, wrapper=None):
    """Writes the checkpoint, and returns the folder of a plain one that transformers reads as the same model."""
    plain = write_checkpoint(folder / "plain", family, torch.float32, **overrides)
    tensors, config = load_file(plain / "model.safetensors"), json.loads((plain / "config.json").read_text())
    torch.manual_seed(2)
    for name, tensor in tensors.items():
        tensors[name] = torch.randn_like(tensor) * 0.1 if name.endswith("correction_bias") else tensor
    stored = dict(tensors)
    if quantize:
        config["quantization_config"] = quantize(tensors, stored)
    save_file(tensors, plain / "model.safetensors", {"format": "pt"})
    if wrapper:
        stored = {f"language_model.{name}": tensor for name, tensor in stored.items()} | {
            "vision_tower.x": torch.ones(1)
        }
        config = {"model_type": wrapper, "text_config": config | {"model_type": wrapper.replace("k25", "k2")}}
    shutil.copytree(plain, folder / "model")
    save_file(stored, folder / "model/model.safetensors")
    (folder / "model/config.json").write_text(json.dumps(config))
    return folder / "model", plain


def projections(tensors, only=""):
    return [name for name in tensors if only in name and re.search(r"((?<!weights)_proj.*|wq_b|wk)\.weight$", name)]


def int4(group=32, only=".experts.", ignore=KIMI_IGNORES):
    """Quantized and packed by compressed-tensors. `tensors` become the values that it unpacks again."""

    def quantize(tensors, stored):
        from compressed_tensors.compressors import PackedQuantizationCompressor as Compressor
        from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme

        shape = {"strategy": "group", "group_size": group} if group else {"strategy": "channel"}
        scheme = QuantizationScheme(targets=["Linear"], weights=QuantizationArgs(num_bits=4, symmetric=True, **shape))
        for name in projections(tensors, only):
            weight = stored.pop(name)
            scale = weight.unflatten(1, (-1, group or weight.shape[1])).abs().amax(dim=2) / 7.5
            packed = Compressor.compress({"weight": weight, "weight_scale": scale}, scheme)
            stored |= {name.removesuffix("weight") + key: value for key, value in packed.items()}
            tensors[name] = Compressor.decompress(packed, scheme)["weight"].contiguous()
        groups = {"group_0": scheme.model_dump(mode="json")}
        return {
            "quant_method": "compressed-tensors",
            "format": "pack-quantized",
            "config_groups": groups,
            "ignore": ignore,
        }

    return quantize


def fp8(tensors, stored, block=(32, 32)):
    """As DeepSeek describes it. Most of these matrices end in a partial block."""
    for name in projections(tensors):
        weight = tensors[name]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], block, ceil_mode=True)[0] / 448
        each = torch.kron(scales, torch.ones(block))[: len(weight), : weight.shape[1]]
        stored[name], stored[f"{name}_scale_inv"] = (weight / each).to(torch.float8_e4m3fn), scales
        tensors[name] = stored[name].float() * each
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


LARGE = {
    "deepseek-fp8": ("deepseek_v3", DEEPSEEK, {"quantize": fp8}),
    "kimi-k2.5-int4": ("deepseek_v3", KIMI, {"quantize": int4(), "wrapper": "kimi_k25"}),
    "deepseek-without-query-rank": ("deepseek_v3", DEEPSEEK | {"q_lora_rank": None, "norm_topk_prob": False}, {}),
    "deepseek-v3.2": ("deepseek_v32", SPARSE, {}),
    "glm-5.2-fp8": ("glm_moe_dsa", GLM5, {"quantize": fp8}),
    "glm-4.6": ("glm4_moe", GLM4, {}),
    "glm-4.7-flash": ("glm4_moe_lite", DEEPSEEK | {"rope_parameters": GLM5["rope_parameters"]}, {}),
    "llama4": ("llama4_text", LLAMA4, {"wrapper": "llama4"}),
    "qwen3-moe": ("qwen3_moe", QWEN | {"mlp_only_layers": [0]}, {}),
    "qwen3-moe-int4-throughout": (
        "qwen3_moe",
        QWEN | {"norm_topk_prob": True, "attention_bias": True},
        {"quantize": int4(0, "", ["lm_head"])},
    ),
}


def write_large(folder, name):
    family, overrides, options = LARGE[name]
    return published(folder, family, overrides, **options)


def write_deepseek_with_mtp(folder, name="deepseek-without-query-rank", like_layer=1):
    """Its MTP layer follows the model's layers, with the shapes of one of them."""
    published, plain = write_large(folder, name)
    tensors = load_file(plain / "model.safetensors")
    config = json.loads((plain / "config.json").read_text())
    like = f"model.layers.{like_layer}."
    layer = f"model.layers.{config['num_hidden_layers']}."
    hidden = config["hidden_size"]
    torch.manual_seed(4)
    shapes = {key.replace(like, layer): one.shape for key, one in tensors.items() if key.startswith(like)}
    shapes |= {f"{layer}{norm}.weight": (hidden,) for norm in ("enorm", "hnorm", "shared_head.norm")}
    shapes[f"{layer}eh_proj.weight"] = hidden, 2 * hidden
    tensors |= {key: 0.2 * torch.randn(shape) + ("norm" in key) for key, shape in shapes.items()}
    save_file(tensors, published / "model.safetensors", {"format": "pt"})
    return published, plain
