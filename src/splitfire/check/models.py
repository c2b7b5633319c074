"""The models that are checked: built-in shapes, cut-down versions of any model, and random weights for them."""

import torch
from msgspec.structs import replace
from torch import Tensor

from splitfire.checkpoint.config import MixedConfig, ModelConfig, RopeConfig
from splitfire.families.deepseek_v4 import V4Config
from splitfire.families.deepseek_v32 import SparseConfig
from splitfire.families.deepseek_v41 import V41Config
from splitfire.families.glm5_next import Glm5NextConfig
from splitfire.families.kimi_linear import KimiLinearConfig
from splitfire.families.qwen3_5 import QwenHybridConfig
from splitfire.models.decoder import Decoder
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.made_up import made_up_part

LLAMA_8B = ModelConfig(
    model_type="llama",
    vocab_size=128256,
    hidden_size=4096,
    intermediate_size=14336,
    num_hidden_layers=32,
    num_attention_heads=32,
    max_position_embeddings=131072,
    rope=RopeConfig("llama3", 500000.0, 8.0, 8192, 1.0, 4.0),
    num_key_value_heads=8,
    rms_norm_eps=1e-5,
)
# It has the operations that Llama lacks: experts, and latent attention with DeepSeek-V3's head sizes.
SMALL_MOE = ModelConfig(
    model_type="deepseek_v3",
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=4096,
    num_hidden_layers=2,
    num_attention_heads=16,
    max_position_embeddings=131072,
    rope=RopeConfig(),
    num_local_experts=16,
    num_experts_per_tok=4,
    moe_intermediate_size=1024,
    n_shared_experts=1,
    n_group=4,
    topk_group=2,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
)
# It has a gated delta net, and attention with the heads of Qwen3.5's 27B model.
SMALL_HYBRID = QwenHybridConfig(
    model_type="qwen3_5_text",
    vocab_size=32000,
    hidden_size=2048,
    intermediate_size=4096,
    num_hidden_layers=2,
    num_attention_heads=24,
    max_position_embeddings=131072,
    rope=RopeConfig(partial_rotary_factor=0.25),
    num_key_value_heads=4,
    head_dim=256,
    layer_types=("linear_attention", "full_attention"),
    linear_num_value_heads=48,
)

FEW_EXPERTS = 16
_NGRAM_ROWS = 10_000  # for each head; a published table would take 100 GB of made-up numbers


def with_layers(config: ModelConfig, count: int) -> ModelConfig:
    """Return the config with at most `count` layers, which are of as many different kinds as they can be."""
    if isinstance(config, V41Config):
        config = replace(config, engram_vocab_size=min(config.engram_vocab_size, _NGRAM_ROWS))
    if count >= config.num_hidden_layers:
        return config
    if isinstance(config, V4Config):
        targets = tuple(min(index, count - 1) for index in config.dspark_target_layer_ids)
        config = replace(config, dspark_target_layer_ids=targets)
    if isinstance(config, V41Config):  # its kinds of layers lie far apart, so the first few are made to have them all
        config = replace(
            config,
            compress_ratios=(2, *[1] * count),
            kv_source_layer_ids=(0, 1),
            index_source_layer_ids=(0, 1, 2),
            candidate_source_layer_id=min(config.candidate_source_layer_id, 1),
        )
    elif isinstance(config, V4Config):  # its first layers compress nothing, and route by token id
        last_ratios = config.compress_ratios[: config.num_hidden_layers][-count:]
        config = replace(config, compress_ratios=last_ratios, num_hash_layers=min(config.num_hash_layers, count - 1))
    if isinstance(config, SparseConfig):  # the first layer has no earlier choice to reuse
        config = replace(config, indexer_types=("full", *config.indexer_types[-count:][1:]))
    if isinstance(config, Glm5NextConfig):
        config = replace(config, indexer_types=("full",) * count)
    if isinstance(config, QwenHybridConfig):
        config = replace(config, full_attention_interval=min(config.full_attention_interval, count))
    if isinstance(config, MixedConfig):
        config = replace(config, layer_types=_fewer_layer_types(config.layer_types, count))
    return replace(config, num_hidden_layers=count, first_k_dense_replace=min(config.first_k_dense_replace, count - 1))


def _fewer_layer_types(types: tuple[str, ...], count: int) -> tuple[str, ...]:
    """Return the last layers' types if they include both of the model's, and otherwise types that do."""
    if set(types[-count:]) == set(types):
        return types[-count:]
    other = next(kind for kind in types if kind != "full_attention")
    return *[other] * (count - 1), "full_attention"


def with_few_experts(config: ModelConfig) -> ModelConfig:
    if config.num_local_experts <= FEW_EXPERTS:
        return config
    groups = 4 if config.n_group > 1 else 1
    return replace(
        config,
        num_local_experts=FEW_EXPERTS,
        num_experts_per_tok=min(config.num_experts_per_tok, 4),
        n_group=groups,
        topk_group=min(groups, 2),
    )


def narrowed(config: ModelConfig) -> ModelConfig:
    """Return a config that a CPU checks in seconds, with the same head size and, as a rule, group of query heads."""
    kv_heads = min(config.kv_heads, 2)
    if isinstance(config, QwenHybridConfig):
        group = config.linear_num_value_heads // config.linear_num_key_heads
        config = replace(config, linear_num_key_heads=2, linear_num_value_heads=2 * group)
    if isinstance(config, KimiLinearConfig):
        config = replace(config, linear_num_heads=2)
    if isinstance(config, V4Config):  # all of its heads share one KV head, so it keeps one for each group
        config = replace(config, num_attention_heads=config.o_groups, o_lora_rank=min(config.o_lora_rank, 128))
    return replace(
        with_few_experts(with_layers(config, 2)),
        vocab_size=min(config.vocab_size, 2048),
        hidden_size=min(config.hidden_size, 256),
        intermediate_size=min(config.intermediate_size, 512),
        intermediate_size_mlp=min(config.intermediate_size_mlp, 512),
        moe_intermediate_size=min(config.moe_intermediate_size, 128),
        q_lora_rank=min(config.q_lora_rank, 128),
        num_attention_heads=kv_heads * (config.num_attention_heads // config.kv_heads),
        num_key_value_heads=kv_heads,
        head_dim=config.head_size,
        max_position_embeddings=min(config.max_position_embeddings, 2048),
    )


def load_random_weights(model: Decoder) -> None:
    """Load random weights. Each matrix preserves its inputs' variance, so the logits' deviation is about 1."""
    device = model.kernels.device
    generator = torch.Generator(device).manual_seed(0)
    quantization = model.config.quantization
    typical = model.config.hidden_size**-0.5

    def read(piece: Piece) -> Tensor:
        shape = piece.local_shape
        if piece.dtype == torch.int64:  # a table of experts
            return torch.randint(model.config.num_local_experts, shape, generator=generator, device=device)
        if quantization and (part := made_up_part(piece, quantization, typical, generator)) is not None:
            return part
        if piece.name.endswith("norm.weight"):
            return torch.ones(shape, device=device)
        values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
        return values.mul_(shape[-1] ** -0.5)

    for weight in model.weights:
        weight.load(read)
