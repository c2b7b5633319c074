"""Finds the names under which a checkpoint stores the parts of the decoder stack."""

from collections.abc import Container
from dataclasses import dataclass, replace

from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.families import NESTED_PREFIX

# The `tensor_prefix` of a family that is published with DeepSeek's short names, such as `embed` and `layers.0`.
SHORT_NAMES = "(short names)"
TEXT_MODEL_PREFIX = "model.text_model."  # where Idefics3 keeps its text model


@dataclass(frozen=True)
class DecoderNames:
    """The names of the decoder's modules. A model whose output head is tied has one name for both of its tables."""

    embedding: str
    layers: str  # a dot and a block's index follow this name
    norm: str
    output: str


def published_names(config: ModelConfig) -> DecoderNames:
    """Return the names that the model's publisher uses, for when only the config is at hand."""
    usual = _spellings(config.tensor_prefix)[0]
    return replace(usual, output=usual.embedding) if config.tie_word_embeddings else usual


def stored_names(config: ModelConfig, tensors: Container[str], *, tied: bool) -> DecoderNames:
    """Return the names in a checkpoint that has these tensors.

    As in transformers, `tied` lets either table stand in for the other, but never hides a table that is stored.
    """

    def is_stored(module: str) -> bool:
        return any(f"{module}.{tensor}" in tensors for tensor in ("weight", "weight_packed", "qweight"))

    spellings = _spellings(config.tensor_prefix)
    first_norm = "attn_norm" if config.tensor_prefix == SHORT_NAMES else "input_layernorm"
    names = next((one for one in spellings if is_stored(f"{one.layers}.0.{first_norm}")), spellings[0])
    if tied and not is_stored(names.output):
        return replace(names, output=names.embedding)
    if tied and not is_stored(names.embedding):
        return replace(names, embedding=names.output)
    return names


def _spellings(prefix: str) -> list[DecoderNames]:
    """Return the published names, and then the names that transformers may give them when it saves the model."""

    def under(body: str, layers: str, output: str) -> DecoderNames:
        return DecoderNames(f"{body}.embed_tokens", f"{body}.{layers}", f"{body}.norm", output)

    nested = under(NESTED_PREFIX.rstrip("."), "layers", "lm_head")
    if prefix == SHORT_NAMES:
        return [DecoderNames("embed", "layers", "norm", "head"), under("model", "layers", "head")]
    if prefix == TEXT_MODEL_PREFIX:
        return [under(prefix.rstrip("."), "layers", "lm_head")]
    if prefix == NESTED_PREFIX:
        return [nested, under("model", "layers", "lm_head")]
    return [
        under(f"{prefix}model", "layers", f"{prefix}lm_head"),
        under(f"{prefix}model", "blocks", f"{prefix}lm_head"),
        nested,  # with `save_original_format=False`
    ]
