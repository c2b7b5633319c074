"""DeepSeek-V3.2 and GLM-5, which are DeepSeek-V3 with sparse attention.

An indexer chooses the positions that each token attends to. In GLM-5.2, most layers reuse an earlier layer's choice.
"""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Literal

from msgspec import Struct

from splitfire import layers
from splitfire.checkpoint.config import Count, ModelConfig
from splitfire.checkpoint.families import Family, Values
from splitfire.checkpoint.files import typed
from splitfire.families import deepseek, glm4_moe

_MAX_LAYERS = 4096  # a damaged config must not make `derive` build a huge list


class SparseConfig(ModelConfig, frozen=True):
    index_topk: Count = 2048
    index_n_heads: Count = 64
    index_head_dim: Count = 128
    indexer_rope_interleave: bool = False
    indexer_types: tuple[Literal["full", "shared"], ...] = ()  # a shared layer has no indexer of its own


def block(build: layers.Builder, name: str, config: SparseConfig, index: int) -> layers.PreNormBlock:
    indexer = layers.IndexerSpec(
        top_k=config.index_topk,
        heads=config.index_n_heads,
        size=config.index_head_dim,
        rope=config.qk_rope_head_dim,
        adjacent_pairs=config.indexer_rope_interleave,
    )
    has_indexer = index == config.num_hidden_layers or config.indexer_types[index] == "full"  # an MTP layer has one
    attention = layers.SparseMlaAttention(build, f"{name}.self_attn", config, indexer, has_indexer)
    return layers.PreNormBlock(build, name, config, attention, deepseek.mlp(build, f"{name}.mlp", config, index))


class _Schedule(Struct):
    """The settings that say which layers have an indexer, where a config has no `indexer_types`."""

    num_hidden_layers: Count
    index_topk_pattern: str | list[str] | None = None  # such as "FSSF"
    index_topk_freq: int = 1
    index_skip_topk_offset: int = 2


def layer_count(values: Values) -> int:
    return min(typed(values, _Schedule, Path("config.json")).num_hidden_layers, _MAX_LAYERS)


def derive(values: Values) -> Values:
    derived = deepseek.derive_layers(values)
    if "indexer_types" in values:
        return derived
    schedule = typed(values, _Schedule, Path("config.json"))
    kinds = schedule.index_topk_pattern
    if kinds is None:
        indices = range(layer_count(values))
        distances = (max(index - schedule.index_skip_topk_offset + 1, 0) for index in indices)
        kinds = ["S" if distance % max(schedule.index_topk_freq, 1) else "F" for distance in distances]
    return derived | {"indexer_types": [{"F": "full", "S": "shared"}.get(kind, kind) for kind in kinds]}


def _problem(config: SparseConfig, values: Values) -> str | None:
    if len(config.indexer_types) != config.num_hidden_layers or config.indexer_types[0] != "full":
        return "indexer_types should have an entry for each layer, and the first should be 'full'"
    if not config.q_lora_rank:
        return "q_lora_rank must be above 0, because the indexer's queries come from that projection"
    if config.index_head_dim < config.qk_rope_head_dim:
        return "index_head_dim cannot be less than qk_rope_head_dim"
    return deepseek.layers_problem(config, values)


_DEFAULTS = {
    "deepseek_v32": deepseek.DEFAULTS | {"max_position_embeddings": 163840},
    "glm_moe_dsa": glm4_moe.LATENT_DEFAULTS
    | {"q_lora_rank": 2048, "index_n_heads": 32, "indexer_rope_interleave": True},
}
FAMILIES = [
    Family(
        model_type,
        block,
        config=SparseConfig,
        defaults=defaults,
        only_values=deepseek.ONLY_VALUES | {"topk_method": "noaux_tc"},
        derive=derive,
        problem=_problem,
        mtp=partial(deepseek.mtp, block=block),
    )
    for model_type, defaults in _DEFAULTS.items()
]
