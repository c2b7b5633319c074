"""The dimensions of published models at their full size, for tests that plan or build a model without its weights."""

import json

from support.large import KIMI_IGNORES


def _shape(heads, kv_heads, layers, width):
    return {
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "num_hidden_layers": layers,
        "hidden_size": width,
        "torch_dtype": "bfloat16",
        "tie_word_embeddings": False,
    }


def _llama3_rope(factor, high_freq_factor):
    scaling = {"rope_type": "llama3", "factor": factor, "original_max_position_embeddings": 8192}
    return {
        "rope_theta": 500_000.0,
        "rope_scaling": scaling | {"low_freq_factor": 1.0, "high_freq_factor": high_freq_factor},
    }


def _yarn_rope(theta, factor):
    scaling = {"type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    return {"rope_theta": theta, "rope_scaling": scaling | {"mscale": 1.0, "mscale_all_dim": 1.0}}


_QWEN3 = {
    "head_dim": 128,
    "vocab_size": 151_936,
    "max_position_embeddings": 40_960,
    "rope_theta": 1_000_000.0,
    "eos_token_id": 151_645,
}
_DEEPSEEK_AND_KIMI = {
    "intermediate_size": 18_432,
    "moe_intermediate_size": 2048,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
_KIMI_INT4 = {
    "quant_method": "compressed-tensors",
    "format": "pack-quantized",
    "config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 32}}},
    "ignore": KIMI_IGNORES,
}

FULL_SIZE = {
    "Llama-3.1-8B-Instruct": {
        "model_type": "llama",
        **_shape(heads=32, kv_heads=8, layers=32, width=4096),
        **_llama3_rope(factor=8.0, high_freq_factor=4.0),
        "intermediate_size": 14_336,
        "vocab_size": 128_256,
        "max_position_embeddings": 131_072,
        "rms_norm_eps": 1e-5,
        "eos_token_id": [128_001, 128_008, 128_009],
    },
    "Llama-4-Scout-17B-16E-Instruct": {
        "model_type": "llama4",
        "text_config": {
            "model_type": "llama4_text",
            **_shape(heads=40, kv_heads=8, layers=48, width=5120),
            **_llama3_rope(factor=16.0, high_freq_factor=1.0),
            "head_dim": 128,
            "attention_chunk_size": 8192,
            "intermediate_size": 8192,
            "intermediate_size_mlp": 16_384,
            "num_local_experts": 16,
            "num_experts_per_tok": 1,
            "vocab_size": 202_048,
            "max_position_embeddings": 10_485_760,
            "eos_token_id": [200_001, 200_007, 200_008],
        },
    },
    "Qwen3-8B": {
        "model_type": "qwen3",
        **_shape(heads=32, kv_heads=8, layers=36, width=4096),
        **_QWEN3,
        "intermediate_size": 12_288,
    },
    "Qwen3-30B-A3B": {
        "model_type": "qwen3_moe",
        **_shape(heads=32, kv_heads=4, layers=48, width=2048),
        **_QWEN3,
        "intermediate_size": 6144,
        "moe_intermediate_size": 768,
        "num_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "DeepSeek-V3": {
        "model_type": "deepseek_v3",
        **_shape(heads=128, kv_heads=128, layers=61, width=7168),
        **_yarn_rope(theta=10_000.0, factor=40.0),
        **_DEEPSEEK_AND_KIMI,
        "first_k_dense_replace": 3,
        "num_nextn_predict_layers": 1,
        "n_routed_experts": 256,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "vocab_size": 129_280,
        "max_position_embeddings": 163_840,
        "eos_token_id": 1,
        "quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]},
    },
    "Kimi-K2.5": {
        "model_type": "kimi_k25",
        "text_config": {
            "model_type": "kimi_k2",
            **_shape(heads=64, kv_heads=64, layers=61, width=7168),
            **_yarn_rope(theta=50_000.0, factor=64.0),
            **_DEEPSEEK_AND_KIMI,
            "first_k_dense_replace": 1,
            "n_routed_experts": 384,
            "n_group": 1,
            "topk_group": 1,
            "routed_scaling_factor": 2.827,
            "vocab_size": 163_840,
            "max_position_embeddings": 262_144,
            "rms_norm_eps": 1e-5,
            "eos_token_id": 163_585,
            "quantization_config": _KIMI_INT4,
        },
    },
}

_QWEN3_5 = {
    "head_dim": 256,
    "vocab_size": 248_320,
    "max_position_embeddings": 262_144,
    "eos_token_id": 248_044,
    "mtp_num_hidden_layers": 1,
    "rope_parameters": {"rope_theta": 10_000_000.0, "partial_rotary_factor": 0.25, "rope_type": "default"},
}
FULL_SIZE |= {
    "Qwen3.5-27B": {
        "model_type": "qwen3_5",
        "text_config": {
            **_shape(heads=24, kv_heads=4, layers=64, width=5120),
            **_QWEN3_5,
            "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 16,
            "intermediate_size": 17_408,
            "linear_num_value_heads": 48,
        },
    },
    "Qwen3.5-35B-A3B": {
        "model_type": "qwen3_5_moe",
        "text_config": {
            **_shape(heads=16, kv_heads=2, layers=40, width=2048),
            **_QWEN3_5,
            "layer_types": ["linear_attention", "linear_attention", "linear_attention", "full_attention"] * 10,
        },
    },
    "gemma-4-26B-A4B": {
        "model_type": "gemma4",
        "text_config": {
            **_shape(heads=16, kv_heads=8, layers=30, width=2816),
            "tie_word_embeddings": True,
            "layer_types": [*["sliding_attention"] * 5, "full_attention"] * 5,
            "sliding_window": 1024,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 2,
            "intermediate_size": 2112,
            "enable_moe_block": True,
            "num_experts": 128,
            "top_k_experts": 8,
            "moe_intermediate_size": 704,
            "hidden_size_per_layer_input": 0,
            "final_logit_softcapping": 30.0,
            "vocab_size": 262_144,
            "max_position_embeddings": 262_144,
            "eos_token_id": 1,
        },
    },
}
GLM_FLASH = {  # GLM-5.3 Flash, whose other settings are the family's defaults
    "model_type": "glm5_next",
    **_shape(heads=64, kv_heads=64, layers=45, width=4096),
    "intermediate_size": 12288,
    "index_kpool": 4,
    "num_nextn_predict_layers": 1,
    "vocab_size": 154880,
}
V4_FLASH = {
    "model_type": "deepseek_v4",
    "torch_dtype": "bfloat16",
    "vocab_size": 129280,
    "hidden_size": 4096,
    "num_hidden_layers": 43,
    "num_attention_heads": 64,
    "compress_ratios": [0, 0, *[4, 128] * 20, 4, 0],
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
    "num_nextn_predict_layers": 1,
}
V4_FORMATS = {
    "quantization_config": {"quant_method": "fp8", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]},
    "expert_dtype": "fp4",
}
DEEPSEEK_V32 = FULL_SIZE["DeepSeek-V3"] | {"model_type": "deepseek_v32"}
GLM_5_2 = {
    "model_type": "glm_moe_dsa",
    **_shape(heads=64, kv_heads=64, layers=78, width=6144),
    "intermediate_size": 12288,
    "index_topk_freq": 4,
    "index_skip_topk_offset": 3,
    "num_nextn_predict_layers": 1,
    "vocab_size": 154880,
    "max_position_embeddings": 1 << 20,
    "quantization_config": DEEPSEEK_V32["quantization_config"],
}
KIMI_LINEAR = {  # Kimi-Linear-48B-A3B-Instruct
    "model_type": "kimi_linear",
    **_shape(heads=32, kv_heads=32, layers=27, width=2304),
    "head_dim": 72,
    "linear_attn_config": {
        "full_attn_layers": [4, 8, 12, 16, 20, 24, 27],
        "kda_layers": [number for number in range(1, 27) if number % 4],
        "head_dim": 128,
        "num_heads": 32,
        "short_conv_kernel_size": 4,
    },
    "mla_use_nope": True,
    "q_lora_rank": None,
    "kv_lora_rank": 512,
    "intermediate_size": 9216,
    "moe_intermediate_size": 1024,
    "first_k_dense_replace": 1,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_experts": 256,
    "num_experts_per_token": 8,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "vocab_size": 163_840,
    "model_max_length": 1_048_576,
    "eos_token_id": 163_586,
}


def write_config(folder, name):
    """Write the `config.json` of a model in `FULL_SIZE`, and return its path."""
    path = folder / "config.json"
    path.write_text(json.dumps(FULL_SIZE[name]))
    return path
