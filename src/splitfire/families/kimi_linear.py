"""Kimi Linear: three layers of Kimi delta attention for each layer of latent attention, which has no rope."""

from __future__ import annotations

import math
from typing import Annotated, Any

from msgspec import Meta, structs

from splitfire import layers
from splitfire.checkpoint.config import Count, MixedConfig, RopeConfig, layer_types_problem
from splitfire.checkpoint.families import Family, Values
from splitfire.families import deepseek

_NO_ROPE = RopeConfig("linear", factor=math.inf)  # every angle is zero
# Moonshot's names for the config's fields. The second group is within `linear_attn_config`.
_SPELLINGS = {
    "model_max_length": "max_position_embeddings",
    "moe_renormalize": "norm_topk_prob",
    "num_expert_group": "n_group",
    "num_experts_per_token": "num_experts_per_tok",
    "num_shared_experts": "n_shared_experts",
}
_LINEAR_SPELLINGS = {
    "head_dim": "linear_head_dim",
    "num_heads": "linear_num_heads",
    "short_conv_kernel_size": "linear_conv_kernel_dim",
    "gate_lower_bound": "linear_lower_bound",
    "use_full_rank_gate": "linear_full_rank_gate",
}
_LAYER_LISTS = {"kda_layers": "linear_attention", "full_attn_layers": "full_attention"}


class KimiLinearConfig(MixedConfig, frozen=True):
    linear_head_dim: Count = 128
    linear_num_heads: Count = 32
    linear_conv_kernel_dim: Count = 4
    linear_lower_bound: Annotated[float, Meta(ge=-1e30, lt=0)] | None = None  # of a token's decays
    linear_full_rank_gate: bool = False


def block(build: layers.Builder, name: str, config: KimiLinearConfig, index: int) -> layers.PreNormBlock:
    mixer: layers.MlaAttention | layers.DeltaNet
    if config.layer_types[index] == "full_attention":
        mixer = layers.MlaAttention(build, f"{name}.self_attn", without_rope(config))
    else:
        mixer = delta_attention(build, f"{name}.self_attn", config)
    return layers.PreNormBlock(build, name, config, mixer, _mlp(build, name, config, index))


def without_rope(config: KimiLinearConfig) -> KimiLinearConfig:
    return structs.replace(config, rope=_NO_ROPE)


def delta_attention(build: layers.Builder, name: str, config: KimiLinearConfig) -> layers.DeltaNet:
    return layers.DeltaNet(
        build,
        name,
        config.hidden_size,
        heads=(config.linear_num_heads, config.linear_num_heads),
        sizes=(config.linear_head_dim, config.linear_head_dim),
        conv_width=config.linear_conv_kernel_dim,
        eps=config.rms_norm_eps,
        kimi=True,
        decay_bound=config.linear_lower_bound or 0.0,
        full_rank_gate=config.linear_full_rank_gate,
    )


def _mlp(build: layers.Builder, layer: str, config: KimiLinearConfig, index: int) -> layers.GatedMlp | layers.Experts:
    """Moonshot calls a dense layer `mlp`, and a mixture `block_sparse_moe`. transformers saves both under one name."""
    hidden = config.hidden_size
    name = f"{layer}.block_sparse_moe"
    if index < config.first_k_dense_replace:
        gate = layers.Piece(f"{name}.gate_proj.weight", (config.intermediate_size, hidden))
        name = name if build.has(gate, assumed=False) else f"{layer}.mlp"
        return layers.GatedMlp(build, name, hidden, config.intermediate_size)
    if build.is_stored(f"{layer}.mlp.gate.weight"):
        name = f"{layer}.mlp"
    shared = shared_experts(build, name, config, layers.Activation())
    shape = config.num_local_experts, hidden, config.moe_intermediate_size
    return layers.Experts(build, expert_names(build, name), shape, routing(config), shared=shared)


def expert_names(build: layers.Builder, name: str) -> layers.ExpertNames:
    return layers.ExpertNames.find(build, name, bias=f"{name}.gate.e_score_correction_bias", numbered=True)


def shared_experts(
    build: layers.Builder, name: str, config: KimiLinearConfig, activation: layers.Activation
) -> layers.GatedMlp | None:
    inner = config.n_shared_experts * config.moe_intermediate_size
    if not inner:
        return None
    return layers.GatedMlp(build, f"{name}.shared_experts", config.hidden_size, inner, activation=activation)


def routing(config: KimiLinearConfig) -> layers.Routing:
    return layers.Routing(
        config.num_experts_per_tok,
        sigmoid=True,
        scale=config.routed_scaling_factor,
        normalise=config.norm_topk_prob,
        groups=config.n_group,
        top_groups=config.topk_group,
    )


def derive(values: Values) -> Values:
    derived = {field: values[key] for key, field in _SPELLINGS.items() if key in values}
    linear = values.get("linear_attn_config")
    if isinstance(linear, dict):
        derived |= {field: linear[key] for key, field in _LINEAR_SPELLINGS.items() if linear.get(key) is not None}
        derived["layer_types"] = values.get("layer_types") or _layer_types(linear)
    return derived | deepseek.derive_layers(values)


def _layer_types(linear: dict[str, Any]) -> list[str]:
    """Read the two lists of layers, which count from 1. Return nothing unless they name each layer once."""
    numbered = []
    for key, layer_type in _LAYER_LISTS.items():
        numbers = linear.get(key)
        if not isinstance(numbers, list) or not all(isinstance(number, int) for number in numbers):
            return []
        numbered += [(number, layer_type) for number in numbers]
    numbered.sort()
    is_whole = all(number == place for place, (number, _) in enumerate(numbered, 1))
    return [layer_type for _, layer_type in numbered] if is_whole else []


def problem(config: KimiLinearConfig, values: Values) -> str | None:
    linear = values.get("linear_attn_config", {})
    if not isinstance(linear, dict):
        return "linear_attn_config should be an object"
    if unknown := sorted(linear.keys() - _LINEAR_SPELLINGS.keys() - _LAYER_LISTS.keys()):
        return f"linear_attn_config.{unknown[0]} is not supported"
    if len(config.layer_types) != config.num_hidden_layers:
        return "layer_types, or else kda_layers and full_attn_layers in linear_attn_config, should name each layer once"
    return shapes_problem(config, values)


def shapes_problem(config: KimiLinearConfig, values: Values) -> str | None:
    if "full_attention" not in config.layer_types:
        return "a model without any full_attention layer is not supported"
    if config.first_k_dense_replace > config.num_hidden_layers:
        return "first_k_dense_replace cannot be more than num_hidden_layers"
    if config.linear_conv_kernel_dim < 2:
        return "short_conv_kernel_size must be 2 or more"
    return layer_types_problem(config, "linear_attention") or deepseek.layers_problem(config, values)


ONLY_VALUES = {
    "attention_bias": False,
    "dsa_config": None,  # Kimi K3.1's indexer
    "mla_use_nope": True,
    "moe_layer_freq": 1,
    "moe_router_activation_func": "sigmoid",
    "topk_method": "noaux_tc",
    "use_grouped_topk": True,
}
FAMILIES = [
    Family(
        "kimi_linear",
        block,
        KimiLinearConfig,
        defaults={
            "max_position_embeddings": 1_048_576,
            "rms_norm_eps": 1e-5,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 1,
            "moe_intermediate_size": 1024,
            "num_local_experts": 256,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "routed_scaling_factor": 2.446,
        },
        # Kimi K3's text model has the same `model_type`, and uses these three.
        only_values=ONLY_VALUES
        | {"attn_res_block_size": None, "mla_use_output_gate": False, "routed_expert_hidden_size": None},
        derive=derive,
        problem=problem,
    )
]
