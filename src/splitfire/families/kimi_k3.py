"""Kimi K3: Kimi Linear's layers, with attention residuals, gates on latent attention, and experts on narrow latents."""

from __future__ import annotations

from typing import Annotated, Any

from msgspec import Meta

from splitfire import layers
from splitfire.checkpoint.config import Count
from splitfire.checkpoint.families import Family, Values
from splitfire.checkpoint.names import DecoderNames
from splitfire.families import kimi_linear

_Cap = Annotated[float, Meta(gt=0, le=100)]  # the fast kernels' tanh would lose small values under a much higher cap
# The published list of modules that are not quantized leaves these out, but they are stored in BF16.
_LATENT_PROJECTIONS = r"re:.*routed_expert_(down|up)_proj"


class KimiK3Config(kimi_linear.KimiLinearConfig, frozen=True, kw_only=True):
    attn_res_block_size: Count  # how many layers add to each sum of the residuals
    routed_expert_hidden_size: Count
    activation_situ_beta: _Cap
    activation_situ_linear_beta: _Cap
    latent_moe_use_norm: bool = False
    mla_use_output_gate: bool = False


def block(build: layers.Builder, name: str, config: KimiK3Config, index: int) -> layers.SumBlock:
    attention = f"{name}.self_attn"
    mixer: layers.MlaAttention | layers.DeltaNet
    if config.layer_types[index] == "full_attention":
        unrotated = kimi_linear.without_rope(config)
        mixer = layers.MlaAttention(
            build, attention, unrotated, gated=config.mla_use_output_gate, eps=config.rms_norm_eps
        )
    else:
        mixer = kimi_linear.delta_attention(build, attention, config)
    mlp = _mlp(build, name, config, index)
    return layers.SumBlock(build, name, config, mixer, mlp, begins_sum=index % config.attn_res_block_size == 0)


def streams(build: layers.Builder, names: DecoderNames, config: KimiK3Config, is_last: bool) -> layers.SumStreams:
    run_length = config.attn_res_block_size
    spec = layers.MixSumsSpec(layers.SumStreams.count_at(config.num_hidden_layers, run_length), config.hidden_size)
    model = names.layers.rpartition(".")[0]
    ending = layers.SumScorer(build, f"{model}.output_attn_res", config.hidden_size) if is_last else None
    return layers.SumStreams(build.kernels, build.needs(spec), run_length, ending)


def _mlp(build: layers.Builder, layer: str, config: KimiK3Config, index: int) -> layers.GatedMlp | layers.Experts:
    hidden = config.hidden_size
    latent = config.routed_expert_hidden_size
    activation = layers.Activation("situ", config.activation_situ_beta, config.activation_situ_linear_beta)
    if index < config.first_k_dense_replace:
        return layers.GatedMlp(build, f"{layer}.mlp", hidden, config.intermediate_size, activation=activation)
    name = f"{layer}.block_sparse_moe"
    norm = None
    if config.latent_moe_use_norm:
        norm = layers.RmsNorm(build, f"{name}.routed_expert_norm", latent, config.rms_norm_eps)
    return layers.LatentExperts(
        build,
        kimi_linear.expert_names(build, name),
        (config.num_local_experts, latent, config.moe_intermediate_size),
        kimi_linear.routing(config),
        hidden=hidden,
        projections=(f"{name}.routed_expert_down_proj", f"{name}.routed_expert_up_proj"),
        norm=norm,
        shared=kimi_linear.shared_experts(build, name, config, activation),
        activation=activation,
    )


def _derive(values: Values) -> Values:
    derived = kimi_linear.derive(values)
    section: Any = values.get("quantization_config")
    if isinstance(section, dict) and isinstance(section.get("ignore"), list):
        derived["quantization_config"] = section | {"ignore": [*section["ignore"], _LATENT_PROJECTIONS]}
    return derived


def _problem(config: KimiK3Config, values: Values) -> str | None:
    if config.routed_expert_hidden_size > config.hidden_size:
        return "routed_expert_hidden_size cannot be more than hidden_size"
    return kimi_linear.problem(config, values)


FAMILIES = [
    Family(
        "kimi_k3",
        block,
        KimiK3Config,
        wrappers={"kimi_k3": "language_model."},
        only_values=kimi_linear.ONLY_VALUES | {"hidden_act": "situ", "text_config.model_type": "kimi_linear"},
        derive=_derive,
        problem=_problem,
        streams=streams,
    )
]
