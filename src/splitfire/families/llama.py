"""Llama 2 and 3, and the many models saved in their layout.

The decoder in `models/decoder.py` has the embedding, the final norm and the output head, and calls each block in turn.
A family supplies the rest. To add one, write a file like this one in this folder:

1. A function like `block` builds one block from the classes in `splitfire.layers`, which handle sharding, quantization
   and caching themselves. It is given the builder that collects the weights, the block's name in the checkpoint (such
   as "model.layers.3"), the config and the block's index. `gemma4.py` has a block with a forward pass of its own.
2. `FAMILIES` lists a `Family` for each `model_type`, with the defaults of its config and what it refuses.

A gateway imports these files without torch, so they use `layers.Attention` and the like only inside functions.
"""

from __future__ import annotations

from splitfire import layers
from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import Family
from splitfire.checkpoint.names import TEXT_MODEL_PREFIX


def block(build: layers.Builder, name: str, config: ModelConfig, index: int) -> layers.Block:
    bias = config.attention_bias
    attention = layers.Attention(build, f"{name}.self_attn", config, qkv_bias=bias, out_bias=bias)
    mlp = layers.GatedMlp(build, f"{name}.mlp", config.hidden_size, config.intermediate_size, config.mlp_bias)
    return layers.PreNormBlock(build, name, config, attention, mlp)


FAMILIES = [
    Family(
        "llama",
        block,
        wrappers={"idefics3": TEXT_MODEL_PREFIX},
        defaults={"max_position_embeddings": 2048},
        only_values={"text_config.model_type": "llama"},
    )
]
