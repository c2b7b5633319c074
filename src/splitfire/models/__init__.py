"""The model families: one decoder stack, and a short file for each family's block."""

from dataclasses import replace

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.builder import Builder
from splitfire.models import deepseek, granite, llama, llama4, qwen
from splitfire.models.decoder import Decoder, Family

FAMILIES: dict[str, Family] = {
    "llama": llama.sublayers,
    "llama4_text": llama4.sublayers,
    "qwen2": qwen.qwen2_sublayers,
    "qwen3": qwen.qwen3_sublayers,
    "qwen3_moe": qwen.qwen3_sublayers,
    "deepseek_v3": deepseek.sublayers,
    "granite": llama.sublayers,
    "granitemoe": granite.moe_sublayers,
}


def build_model(build: Builder, config: ModelConfig, layers: range | None = None) -> Decoder:
    return Decoder(replace(build, quantization=config.quantization), config, FAMILIES[config.model_type], layers)
