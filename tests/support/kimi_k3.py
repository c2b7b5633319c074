"""A tiny Kimi K3 checkpoint in the published names and formats, and the full size. transformers lacks the family."""

from types import SimpleNamespace

import torch

from support.checkpoints import BOS, EOS, VOCAB
from support.deepseek_formats import fp4_weight, uniform
from support.deepseek_v41 import near_one, plain, write_folder

_PLAIN = ["self_attn", "shared_experts", r"mlp\.(gate|up|gate_up|down)_proj", "lm_head", "vision_tower", "mm_projector"]
_MXFP4 = {"num_bits": 4, "type": "float", "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}


def _linear_attention(layers, full, **settings):
    recurrent = [number for number in range(1, layers + 1) if number not in full]
    section = {"kda_layers": recurrent, "full_attn_layers": full, "short_conv_kernel_size": 4, "gate_lower_bound": -5.0}
    return {"num_hidden_layers": layers, "linear_attn_config": section | {"use_full_rank_gate": True} | settings}


FULL_SIZE = {
    "model_type": "kimi_linear",
    "vocab_size": 163840,
    "hidden_size": 7168,
    "intermediate_size": 33792,
    **_linear_attention(93, [*range(4, 93, 4), 93], head_dim=128, num_heads=96),
    "num_attention_heads": 96,
    "num_key_value_heads": 96,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "mla_use_nope": True,
    "mla_use_output_gate": True,
    "attn_res_block_size": 12,
    "hidden_act": "situ",
    "activation_situ_beta": 4.0,
    "activation_situ_linear_beta": 25.0,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 3072,
    "routed_expert_hidden_size": 3584,
    "latent_moe_use_norm": True,
    "num_experts": 896,
    "num_experts_per_token": 16,
    "num_shared_experts": 2,
    "num_expert_group": 1,
    "topk_group": 1,
    "topk_method": "noaux_tc",
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "routed_scaling_factor": 1.0,
    "max_position_embeddings": 1048576,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "quantization_config": {
        "quant_method": "compressed-tensors",
        "format": "mxfp4-pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": _MXFP4}},
        "ignore": [f"re:.*{modules}.*" for modules in _PLAIN],
    },
}
TINY = FULL_SIZE | {
    "vocab_size": VOCAB,
    "hidden_size": 96,
    "intermediate_size": 80,
    **_linear_attention(5, [2, 5], head_dim=16, num_heads=4),
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "q_lora_rank": 32,
    "kv_lora_rank": 48,
    "qk_nope_head_dim": 24,
    "qk_rope_head_dim": 8,
    "v_head_dim": 16,
    "attn_res_block_size": 3,
    "activation_situ_beta": 1.5,  # both caps are low enough to show
    "activation_situ_linear_beta": 2.5,
    "moe_intermediate_size": 64,
    "routed_expert_hidden_size": 32,
    "num_experts": 5,
    "num_experts_per_token": 2,
    "max_position_embeddings": 512,
}


def published_config(text_config):
    return {
        "architectures": ["KimiK3ForConditionalGeneration"],
        "model_type": "kimi_k3",
        "dtype": "bfloat16",
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "text_config": text_config,
    }


def write_k3(folder, **changes):
    """Write the checkpoint, and return a digest of its tensors."""
    torch.manual_seed(0)
    sizes = SimpleNamespace(**TINY | changes)
    model = {
        "embed_tokens.weight": uniform(VOCAB, sizes.hidden_size).bfloat16(),
        "norm.weight": near_one(sizes.hidden_size),
        **_scorer(sizes, "output_attn_res"),
    }
    for index in range(sizes.num_hidden_layers):
        model |= {f"layers.{index}.{name}": tensor for name, tensor in _layer(sizes, index).items()}
    stored = {f"language_model.model.{name}": tensor for name, tensor in model.items()}
    stored["language_model.lm_head.weight"] = 2 * plain(VOCAB, sizes.hidden_size)
    stored["vision_tower.patch_embed.proj.weight"] = plain(4, 4)
    return write_folder(folder, published_config(TINY | changes), stored)


def _layer(sizes, index):
    is_full = index + 1 in sizes.linear_attn_config["full_attn_layers"]
    attention = _latent_attention(sizes) if is_full else _delta_attention(sizes)
    stored = {f"self_attn.{name}": tensor for name, tensor in attention.items()}
    stored |= _scorer(sizes, "self_attention_res") | _scorer(sizes, "mlp_res")
    stored |= {f"{norm}_layernorm.weight": near_one(sizes.hidden_size) for norm in ("input", "post_attention")}
    if index < sizes.first_k_dense_replace:
        return stored | _mlp("mlp", sizes.hidden_size, sizes.intermediate_size)
    return stored | {f"block_sparse_moe.{name}": tensor for name, tensor in _experts(sizes).items()}


def _scorer(sizes, name):
    return {f"{name}_norm.weight": near_one(sizes.hidden_size), f"{name}_proj.weight": plain(1, sizes.hidden_size)}


def _matrices(**shapes):
    return {f"{name}.weight": plain(*shape) for name, shape in shapes.items()}


def _mlp(name, hidden, inner):
    matrices = _matrices(gate_proj=(inner, hidden), up_proj=(inner, hidden), down_proj=(hidden, inner))
    return {f"{name}.{which}": tensor for which, tensor in matrices.items()}


def _latent_attention(sizes):
    hidden, heads, latent = sizes.hidden_size, sizes.num_attention_heads, sizes.kv_lora_rank
    stored = _matrices(
        q_a_proj=(sizes.q_lora_rank, hidden),
        q_b_proj=(heads * (sizes.qk_nope_head_dim + sizes.qk_rope_head_dim), sizes.q_lora_rank),
        kv_a_proj_with_mqa=(latent + sizes.qk_rope_head_dim, hidden),
        kv_b_proj=(heads * (sizes.qk_nope_head_dim + sizes.v_head_dim), latent),
        g_proj=(heads * sizes.v_head_dim, hidden),
        o_proj=(hidden, heads * sizes.v_head_dim),
    )
    # These two are so small that the epsilon of their norms shows.
    stored["q_a_proj.weight"] /= 128
    stored["kv_a_proj_with_mqa.weight"][:latent] /= 128
    stored["q_a_layernorm.weight"] = 2 * near_one(sizes.q_lora_rank)
    stored["kv_a_layernorm.weight"] = 2 * near_one(latent)
    return stored


def _delta_attention(sizes):
    hidden = sizes.hidden_size
    heads, size = sizes.linear_attn_config["num_heads"], sizes.linear_attn_config["head_dim"]
    stored = _matrices(
        **{f"{part}_proj": (heads * size, hidden) for part in "qkvg"},
        f_a_proj=(size, hidden),
        f_b_proj=(heads * size, size),
        b_proj=(heads, hidden),
        o_proj=(hidden, heads * size),
    )
    stored |= {f"{part}_conv1d.weight": uniform(heads * size, 1, 4) for part in "qkv"}
    stored["A_log"] = uniform(size) / 4  # llama.cpp's converter expects padding beyond the heads
    stored["dt_bias"] = 2 * uniform(heads * size) - 5  # some channels remember for hundreds of tokens
    stored["o_norm.weight"] = near_one(size).float()
    return stored


def _experts(sizes):
    hidden, latent, inner = sizes.hidden_size, sizes.routed_expert_hidden_size, sizes.moe_intermediate_size
    stored = _matrices(
        gate=(sizes.num_experts, hidden),
        routed_expert_down_proj=(latent, hidden),
        routed_expert_up_proj=(hidden, latent),
    )
    stored["gate.e_score_correction_bias"] = uniform(sizes.num_experts) / 8
    stored["routed_expert_norm.weight"] = near_one(latent)
    for expert in range(sizes.num_experts):
        for name, shape in {"w1": (inner, latent), "w3": (inner, latent), "w2": (latent, inner)}.items():
            made = {}
            fp4_weight(made, name, shape)
            stored[f"experts.{expert}.{name}.weight_packed"] = made[f"{name}.weight"].view(torch.uint8)
            stored[f"experts.{expert}.{name}.weight_scale"] = made[f"{name}.scale"].view(torch.uint8)
    return stored | _mlp("shared_experts", hidden, sizes.num_shared_experts * inner)
