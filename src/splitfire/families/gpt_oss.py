"""gpt-oss: window and full layers in turn, a sink for each head, and experts with biases, published in MXFP4."""

from __future__ import annotations

from splitfire import layers
from splitfire.checkpoint.config import MixedConfig, Positive, layer_types_problem
from splitfire.checkpoint.families import Family, Values
from splitfire.checkpoint.quantization import MXFP4_GROUP

_DEFAULT_ROPE = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 4096, "truncate": False}


class GptOssConfig(MixedConfig, frozen=True):
    swiglu_limit: Positive = 7.0
    swiglu_alpha: Positive = 1.702

    def window_of(self, index: int) -> int:
        """Without `layer_types`, every second layer is full."""
        return 0 if not self.layer_types and index % 2 else super().window_of(index)


def block(build: layers.Builder, name: str, config: GptOssConfig, index: int) -> layers.Block:
    bias = config.attention_bias
    attention = layers.Attention(
        build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias, window=config.window_of(index), sinks=True
    )
    return layers.PreNormBlock(build, name, config, attention, _experts(build, f"{name}.mlp", config))


def _experts(build: layers.Builder, name: str, config: GptOssConfig) -> layers.Experts:
    names = layers.ExpertNames(
        router=f"{name}.router.weight",
        gate=f"{name}.experts.gate_up_proj",
        up=None,
        down=f"{name}.experts.down_proj",
        transposed=True,
        interleaved=True,
        router_bias=f"{name}.router.bias",
        gate_up_bias=f"{name}.experts.gate_up_proj_bias",
        down_bias=f"{name}.experts.down_proj_bias",
    )
    shape = config.num_local_experts, config.hidden_size, config.intermediate_size
    # The model takes a softmax over the chosen logits. That equals a softmax over all, normalised over the chosen.
    routing = layers.Routing(config.num_experts_per_tok)
    activation = layers.Activation("clamped", config.swiglu_limit, config.swiglu_alpha)
    return layers.Experts(build, names, shape, routing, activation=activation)


def _derive(values: Values) -> Values:
    has_rope = "rope_parameters" in values or "rope_scaling" in values
    return {} if has_rope else {"rope_parameters": _DEFAULT_ROPE}


def _problem(config: GptOssConfig, values: Values) -> str | None:
    is_mxfp4 = config.quantization and config.quantization.kind == "mxfp4"
    if is_mxfp4 and (config.hidden_size % MXFP4_GROUP or config.intermediate_size % MXFP4_GROUP):
        return f"with MXFP4 weights, hidden_size and intermediate_size must be multiples of {MXFP4_GROUP}"
    if not config.sliding_window and set(config.layer_types) != {"full_attention"}:
        return "sliding_window must be above 0, unless every layer is full_attention"
    return layer_types_problem(config, "sliding_attention")


FAMILIES = [
    Family(
        "gpt_oss",
        block,
        GptOssConfig,
        defaults={
            "max_position_embeddings": 131072,
            "num_key_value_heads": 8,
            "head_dim": 64,
            "attention_bias": True,
            "sliding_window": 128,
            "rope_theta": 150000.0,
            "rms_norm_eps": 1e-5,
            "num_local_experts": 128,
            "num_experts_per_tok": 4,
        },
        quantizations=("modelopt", "mxfp4"),  # the other tools split the experts' biases into many tensors
        derive=_derive,
        problem=_problem,
    )
]
