"""The model families: one decoder stack, and a short file for each family's block."""

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.builder import Builder
from splitfire.models import granite, llama, qwen
from splitfire.models.decoder import Decoder, Family

FAMILIES: dict[str, Family] = {
    "llama": llama.sublayers,
    "qwen2": qwen.qwen2_sublayers,
    "qwen3": qwen.qwen3_sublayers,
    "granite": llama.sublayers,
    "granitemoe": granite.moe_sublayers,
}


def build_model(build: Builder, config: ModelConfig) -> Decoder:
    return Decoder(build, config, FAMILIES[config.model_type])
