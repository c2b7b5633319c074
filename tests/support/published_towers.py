"""The configs of the published models that read images, with their preprocessors' settings."""

from support.configs import FULL_SIZE

_HALVES = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
_SIGLIP = {"hidden_size": 1152, "intermediate_size": 4304, "patch_size": 16}
_QWEN_TOWER = _SIGLIP | {"depth": 27, "num_heads": 16, "num_position_embeddings": 2304, "deepstack_visual_indexes": []}
_QWEN_PREPROCESSOR = _HALVES | {
    "size": {"shortest_edge": 65_536, "longest_edge": 16_777_216},
    "patch_size": 16,
    "temporal_patch_size": 2,
    "merge_size": 2,
}
_GEMMA_TOWER = _SIGLIP | {
    "num_hidden_layers": 27,
    "num_attention_heads": 16,
    "num_key_value_heads": 16,
    "head_dim": 72,
    "rope_parameters": {"rope_type": "default", "rope_theta": 100.0},
    "standardize": True,
}
_KIMI_TOWER = {
    "vt_hidden_size": 1152,
    "vt_intermediate_size": 4304,
    "vt_num_hidden_layers": 27,
    "vt_num_attention_heads": 16,
    "init_pos_emb_height": 64,
    "init_pos_emb_width": 64,
    "merge_kernel_size": [2, 2],
    "patch_size": 14,
}
_KIMI_PREPROCESSOR = _HALVES | {
    "in_patch_limit": 16_384,
    "patch_limit_on_one_side": 512,
    "patch_size": 14,
    "merge_kernel_size": 2,
    "fixed_output_tokens": None,
}
_LLAMA_TOWER = {
    "hidden_size": 1408,
    "intermediate_size": 5632,
    "num_hidden_layers": 34,
    "num_attention_heads": 16,
    "image_size": 336,
    "patch_size": 14,
    "rope_theta": 10_000,
    "vision_output_dim": 4096,
}


def _published(name, tower, preprocessor):
    return FULL_SIZE[name] | {"vision_config": tower}, preprocessor


# For each `model_type`, its config.json and its preprocessor_config.json.
PUBLISHED_TOWERS = {
    "qwen3_5": _published("Qwen3.5-27B", _QWEN_TOWER | {"out_hidden_size": 5120}, _QWEN_PREPROCESSOR),
    "qwen3_5_moe": _published("Qwen3.5-35B-A3B", _QWEN_TOWER | {"out_hidden_size": 2048}, _QWEN_PREPROCESSOR),
    "gemma4": _published(
        "gemma-4-26B-A4B", _GEMMA_TOWER, {"max_soft_tokens": 280, "do_normalize": False, "resample": 3}
    ),
    "kimi_k25": _published("Kimi-K2.5", _KIMI_TOWER, {"media_proc_cfg": _KIMI_PREPROCESSOR}),
    "llama4": _published(
        "Llama-4-Scout-17B-16E-Instruct",
        _LLAMA_TOWER,
        _HALVES | {"max_patches": 16, "resize_to_max_canvas": False, "size": {"height": 336, "width": 336}},
    ),
}
