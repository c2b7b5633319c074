"""Reads the config of Kimi K3's DSpark head, which is published apart from the model."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from splitfire.checkpoint.config import Count, ModelConfig, Size

MODEL_TYPE = "k3_dspark"
_ONLY_VALUES = {
    "dspark_bonus_anchor": False,
    "full_attention_causal": False,
    "is_causal": False,
    "logit_scale": 1,
    "markov_head_type": "vanilla",
    "mla_use_nope": False,
    "mla_use_output_gate": False,
    "mla_use_qk_norm": False,
    "sample_from_anchor": True,
    "use_sliding_window": False,
}
_NESTED_ONLY_VALUES = {"causal": False, "sample_from_anchor": True, "use_swa": False}  # in `dflash_config`


class DsparkConfig(Struct, frozen=True):
    layer: ModelConfig  # of the head's decoder layers
    target_layer_ids: Annotated[tuple[Size, ...], Meta(min_length=1)]  # the target's layers whose outputs it reads
    target_hidden_size: Count
    draft_vocab_size: Count
    mask_token_id: Size
    markov_rank: Count
    block_size: Annotated[int, Meta(gt=0, le=16)] = 7  # the published config leaves it out

    @property
    def aux_layers(self) -> tuple[int, ...]:
        """The target's layers whose inputs the head reads."""
        return tuple(index + 1 for index in self.target_layer_ids)


def unsupported_setting(given: dict[str, Any]) -> str | None:
    """Name the first setting that is not implemented, in a config that has no nulls."""
    nested = given.get("dflash_config", {})
    if not isinstance(nested, dict):
        return f"dflash_config {nested!r}"
    for prefix, section, only_values in (("", given, _ONLY_VALUES), ("dflash_config.", nested, _NESTED_ONLY_VALUES)):
        for key, only_value in only_values.items():
            if section.get(key, only_value) != only_value:
                return f"{prefix}{key} {section[key]!r}"
    return None


def misfit(config: DsparkConfig) -> str | None:
    """Say how the head's own sizes keep it from using the target's embedding and output head."""
    if config.layer.hidden_size != config.target_hidden_size:
        return "its hidden_size differs from its target_hidden_size"
    if config.draft_vocab_size != config.layer.vocab_size:
        return "its draft_vocab_size differs from its vocab_size"
    if config.mask_token_id >= config.layer.vocab_size:
        return "its mask_token_id is beyond the vocabulary"
    return None
