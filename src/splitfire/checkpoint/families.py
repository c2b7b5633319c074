"""The families that `splitfire.models` implements, and each one's config in the terms that they share."""

from typing import Any

_DEEPSEEK = {
    "max_position_embeddings": 4096,
    "q_lora_rank": 1536,
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "first_k_dense_replace": 3,
    "moe_intermediate_size": 2048,
    "num_local_experts": 256,
    "num_experts_per_tok": 8,
    "n_shared_experts": 1,
    "n_group": 8,
    "topk_group": 4,
    "routed_scaling_factor": 2.5,
}
# What a config means by leaving a value out.
DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "llama4_text": {
        "max_position_embeddings": 131072,
        "head_dim": 128,
        "rope_theta": 500000,
        "rms_norm_eps": 1e-5,
        "intermediate_size_mlp": 16384,
        "num_local_experts": 16,
        "use_qk_norm": True,
        "attention_chunk_size": 8192,
        "attn_temperature_tuning": True,
    },
    "qwen2": {"max_position_embeddings": 32768},
    "qwen3": {"max_position_embeddings": 32768, "head_dim": 128},
    "qwen3_moe": {
        "max_position_embeddings": 32768,
        "moe_intermediate_size": 768,
        "num_local_experts": 128,
        "num_experts_per_tok": 8,
        "norm_topk_prob": False,
    },
    "deepseek_v3": _DEEPSEEK,
    "granite": {"max_position_embeddings": 2048, "attention_multiplier": 1.0},
    "granitemoe": {
        "max_position_embeddings": 2048,
        "attention_multiplier": 1.0,
        "num_local_experts": 8,
        "num_experts_per_tok": 2,
    },
}
_WITH_VISION = {"kimi_k25": "deepseek_v3", "llama4": "llama4_text"}
_ALIASES = _WITH_VISION | {"kimi_k2": "deepseek_v3"}
SUPPORTED = sorted([*DEFAULTS, *_ALIASES])
_SYNONYMS = {"num_experts": "num_local_experts", "n_routed_experts": "num_local_experts"}
_NULL_MEANS_NONE = ("q_lora_rank", "attention_chunk_size")


def text_values(values: dict[str, Any]) -> dict[str, Any]:
    """The text model's config, of a family in `SUPPORTED`, with no nulls and with its defaults filled in."""
    kind, text = values["model_type"], values.get("text_config")
    if kind in _WITH_VISION and isinstance(text, dict):
        own = {key: values.get(key) for key in ("dtype", "torch_dtype", "quantization_config")}
        values = text | {key: value for key, value in own.items() if value} | {"tensor_prefix": "language_model."}
    family = _ALIASES.get(kind, kind)
    given = {_SYNONYMS.get(key, key): value for key, value in values.items() if value is not None}
    defaults = {key: one for key, one in DEFAULTS[family].items() if not (key in _NULL_MEANS_NONE and key in values)}
    if family == "llama4_text" and "attn_temperature_tuning" in given:  # early configs say 4
        given["attn_temperature_tuning"] = bool(given["attn_temperature_tuning"])
    return defaults | given | {"model_type": family}


def unsupported_feature(raw: dict[str, Any]) -> str | None:
    if raw.get("hidden_act", "silu") not in ("silu", "swish"):
        return f"hidden_act {raw['hidden_act']!r}"
    if raw.get("use_sliding_window") and raw.get("sliding_window"):
        return "sliding-window attention (use_sliding_window)"
    only: dict[str, dict[str, Any]] = {
        "deepseek_v3": {
            "attention_bias": False,
            "rope_interleave": True,
            "scoring_func": "sigmoid",
            "moe_layer_freq": 1,
        },
        "llama4_text": {"attention_bias": False, "num_experts_per_tok": 1},
    }
    wanted = only.get(raw["model_type"], {})
    return next((f"{key} {raw[key]!r}" for key, value in wanted.items() if raw.get(key, value) != value), None)
