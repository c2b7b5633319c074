"""DeepSeek-V4.1, which is V4 with entries that runs of layers share, an indexer of two levels, and n-gram memory.

Its draft layers (DSpark) guess a block of tokens in one pass. Its vision part is not implemented.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Annotated

from msgspec import Meta, structs

from splitfire import layers
from splitfire.checkpoint.config import Count, Size
from splitfire.checkpoint.families import Family, Values
from splitfire.checkpoint.names import SHORT_NAMES, DecoderNames
from splitfire.checkpoint.ngrams import bucket_counts
from splitfire.families import deepseek_v4

_SCALE_GROUP = 32  # the values of a table's row that share a scale


class V41Config(deepseek_v4.V4Config, frozen=True):
    kv_source_layer_ids: tuple[Size, ...] = ()  # the layers that make entries
    index_source_layer_ids: tuple[Size, ...] = ()  # the layers that have an indexer
    candidate_source_layer_id: Annotated[int, Meta(ge=-1)] = -1  # its indexer chooses the blocks that later ones score
    candidate_topk_blocks: Count = 2048
    candidate_block_size: Count = 8
    engram_layer_ids: Annotated[tuple[Size, ...], Meta(max_length=16)] = ()  # the layers that n-gram memory precedes
    engram_num_embeddings: tuple[Count, ...] = ()
    engram_max_ngram_size: Annotated[int, Meta(ge=2, le=8)] = 4
    engram_vocab_size: Annotated[int, Meta(gt=0, le=2**28)] = 16_000_000  # the fewest rows of a head
    engram_n_heads: Annotated[int, Meta(gt=0, le=32)] = 8  # for each length of n-grams
    engram_head_dim: Count = 256
    engram_pad_token_id: Size = 2
    engram_compressed_vocab_size: Count = 99092
    num_nextn_predict_layers: Annotated[int, Meta(ge=0, le=16)] = 0  # this and the rest are for the draft layers
    dspark_n_routed_experts: Count = 128
    dspark_num_experts_per_tok: Count = 3

    @property
    def earlier_ids(self) -> int:
        return self.engram_max_ngram_size - 1 if self.engram_layer_ids else 0

    @property
    def ngram_rows(self) -> list[list[int]]:
        """The rows that each head has in each layer's table."""
        return bucket_counts(self.engram_vocab_size, len(self.engram_layer_ids), self.earlier_ids * self.engram_n_heads)


def block(build: layers.Builder, name: str, config: V41Config, index: int) -> layers.HyperBlock | layers.NgramBlock:
    attention = _attention(build, f"{name}.attn", config, index)
    plain = deepseek_v4.around(build, name, config, attention, is_hashed=False)
    if index not in config.engram_layer_ids:
        return plain
    shape = layers.NgramShape(
        longest=config.engram_max_ngram_size,
        row_counts=config.ngram_rows[config.engram_layer_ids.index(index)],
        head_size=config.engram_head_dim,
        compressed_vocab_size=config.engram_compressed_vocab_size,
        pad_id=config.engram_pad_token_id,
        streams=config.hc_mult,
    )
    return layers.NgramBlock(layers.NgramMemory(build, f"{name}.engram", config, index, shape), plain)


def streams(build: layers.Builder, names: DecoderNames, config: V41Config, is_last: bool) -> layers.LaggedStreams:
    return layers.LaggedStreams(build.kernels, deepseek_v4.hyper_spec(config))


def mtp(build: layers.Builder, blocks: str, config: V41Config) -> layers.DsparkLayers | None:
    if not config.num_nextn_predict_layers:
        return None
    with_own_experts = structs.replace(
        config, num_local_experts=config.dspark_n_routed_experts, num_experts_per_tok=config.dspark_num_experts_per_tok
    )
    return deepseek_v4.dspark_layers(
        build,
        with_own_experts,
        config.num_nextn_predict_layers,
        target_layers=config.dspark_target_layer_ids,
        streams=layers.LaggedStreams(build.kernels, deepseek_v4.hyper_spec(config)),
        markov_names=("embed", "head"),
        norms_queries=False,
    )


def _attention(build: layers.Builder, name: str, config: V41Config, index: int) -> layers.SharedAttention:
    ratio = config.compress_ratios[index]
    indexer = deepseek_v4.indexer_spec(config, ratio)
    if 0 <= config.candidate_source_layer_id <= index:
        indexer = replace(
            indexer, candidate_blocks=config.candidate_topk_blocks, block_size=config.candidate_block_size
        )
    spec = replace(deepseek_v4.attention_spec(config, ratio), norms_queries=False, shares_entries=True)
    attention = layers.SharedAttention(
        build,
        name,
        config,
        replace(spec, indexer=indexer) if ratio else spec,
        deepseek_v4.rope_of(config, ratio),
        config.output_shape,
        makes_entries=index in config.kv_source_layer_ids,
        has_indexer=index in config.index_source_layer_ids,
    )
    needs_candidates = 0 <= config.candidate_source_layer_id < index
    attention.can_begin_stage = index == 0 or (index in config.kv_source_layer_ids and not needs_candidates)
    return attention


def _problem(config: V41Config, values: Values) -> str | None:
    return (
        deepseek_v4.problem(config, values)
        or _sharing_problem(config)
        or _candidate_problem(config)
        or _ngram_problem(config)
        or _draft_problem(config)
    )


def _sharing_problem(config: V41Config) -> str | None:
    ratios = config.compress_ratios[: config.num_hidden_layers]
    if max(ratios) > 2:
        return "compress_ratios above 2 are not supported for this family"
    if not set(config.kv_source_layer_ids) <= set(config.index_source_layer_ids):
        return "every layer in kv_source_layer_ids must also be in index_source_layer_ids"
    if any(index >= len(ratios) or not ratios[index] for index in config.index_source_layer_ids):
        return "index_source_layer_ids must name layers whose compress_ratios are above 0"
    source_ratio = 0
    for index, ratio in enumerate(ratios):
        if index in config.kv_source_layer_ids:
            source_ratio = ratio
        if ratio and ratio != source_ratio:
            return f"layer {index} has no layer of its own ratio in kv_source_layer_ids to share entries with"
    return None


def _candidate_problem(config: V41Config) -> str | None:
    source = config.candidate_source_layer_id
    if source < 0:
        return None
    later_ratios = set(config.compress_ratios[source : config.num_hidden_layers]) - {0}
    if source not in config.kv_source_layer_ids or len(later_ratios) > 1:
        return "candidate_source_layer_id must be in kv_source_layer_ids, and the layers after it must have its ratio"
    if config.candidate_block_size not in (2, 4, 8, 16):
        return "candidate_block_size must be 2, 4, 8 or 16, so that blocks fit pages"
    if (config.candidate_topk_blocks - 1) * config.candidate_block_size < config.index_topk:
        return "candidate_topk_blocks is too low: all but one of the blocks must hold index_topk entries"
    return None


def _ngram_problem(config: V41Config) -> str | None:
    indices = config.engram_layer_ids
    if list(indices) != sorted(set(indices)) or any(index >= config.num_hidden_layers for index in indices):
        return "engram_layer_ids should name layers, in order"
    if indices and (config.engram_head_dim % _SCALE_GROUP or config.engram_pad_token_id >= config.vocab_size):
        return f"engram_head_dim must be a multiple of {_SCALE_GROUP}, and engram_pad_token_id must be a token"
    rows = list(map(sum, config.ngram_rows))
    if indices and rows != list(config.engram_num_embeddings):
        return f"engram_num_embeddings should be {rows}, which the other engram settings imply"
    return None


def _draft_problem(config: V41Config) -> str | None:
    if not config.num_nextn_predict_layers:
        return None
    targets = set(config.dspark_target_layer_ids)
    if not targets or targets & set(config.engram_layer_ids):
        return "dspark_target_layer_ids should name layers, and none that is in engram_layer_ids"
    if config.dspark_num_experts_per_tok > config.dspark_n_routed_experts:
        return "dspark_num_experts_per_tok cannot be more than dspark_n_routed_experts"
    return None


FAMILIES = [
    Family(
        "deepseek_v41_text",
        block,
        config=V41Config,
        wrappers={"deepseek_v41": SHORT_NAMES},
        defaults=deepseek_v4.DEFAULTS | {"num_hash_layers": 0},
        only_values=deepseek_v4.ONLY_VALUES | {"num_hash_layers": 0, "gate_temp": 1.0},
        quantizations=("fp8",),
        derive=deepseek_v4.derive,
        problem=_problem,
        mtp=mtp,
        streams=streams,
    )
]
