"""Llama 4: most layers attend within a chunk, the others have no rope, and each token goes to one expert."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal

from splitfire import layers
from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import Family, Values


def block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.Block:
    attention = _attention(build, f"{name}.self_attn", config, index)
    return layers.PreNormBlock(build, name, config, attention, _mlp(build, f"{name}.feed_forward", config, index))


def _attention(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.Attention:
    if config.no_rope_layers:
        has_rope = bool(config.no_rope_layers[index])  # despite its name, the list has a 1 for each layer with rope
    else:
        has_rope = (index + 1) % config.no_rope_layer_interval != 0
    if has_rope:
        # Rope preserves a head's length, so normalising before rope gives the same result as normalising after it.
        norm: Literal["unweighted"] | None = "unweighted" if config.use_qk_norm else None
        return layers.Attention(build, name, config, head_norm=norm, pairs=True, chunk=config.attention_chunk_size)
    growth = config.attn_scale if config.attn_temperature_tuning else 0.0
    return layers.Attention(build, name, config, nope_scaling=layers.NopeScaling(growth, period=config.floor_scale))


def _mlp(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.GatedMlp | layers.Experts:
    hidden = config.hidden_size
    inner = config.intermediate_size
    if config.moe_layers is None:
        has_experts = (index + 1) % config.interleave_moe_layer_step == 0
    else:
        has_experts = index in config.moe_layers
    if not has_experts:
        return layers.GatedMlp(build, name, hidden, config.intermediate_size_mlp)
    # Most quantization tools give each expert its own tensors. Fused tensors have their inputs first in this family.
    names = layers.ExpertNames.find(build, name, router="router")
    names = replace(names, transposed=names.up is None)
    return layers.Experts(
        build,
        names,
        (config.num_local_experts, hidden, inner),
        layers.Routing(top_k=1, sigmoid=True, normalise=False),
        shared=layers.GatedMlp(build, f"{name}.shared_expert", hidden, inner),
        weighs_inputs=True,
    )


def _derive(values: Values) -> Values:
    return {"attn_temperature_tuning": bool(values["attn_temperature_tuning"])}  # early configs say 4 instead of true


def _problem(config: ModelConfig, values: Values) -> str | None:
    if 0 < len(config.no_rope_layers) < config.num_hidden_layers:
        return "no_rope_layers should have an entry for each layer"
    return None


FAMILIES = [
    Family(
        "llama4_text",
        block,
        wrappers={"llama4": "language_model."},
        defaults={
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
        only_values={"attention_bias": False, "num_experts_per_tok": 1},
        derive=_derive,
        problem=_problem,
        had_whole_pages=True,
    )
]
