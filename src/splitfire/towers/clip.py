"""The encoder layers of CLIP and SigLIP, which differ in a few names and in their GELU."""

from splitfire.layers.builder import Builder
from splitfire.towers.encoder import EncoderLayer
from splitfire.towers.parts import LayerNorm, Linear, Mlp
from splitfire.vision.idefics3 import Idefics3Vision
from splitfire.vision.llama4 import LlamaVision


def clip_layers(
    build: Builder,
    prefix: str,
    vision: Idefics3Vision | LlamaVision,
    *,
    norms: tuple[str, str],
    out: str,
    eps: float,
    approximate: str,
) -> list[EncoderLayer]:
    """`norms` names the norms before attention and before the MLP, and `out` names attention's last matrix."""
    size = vision.hidden_size
    inner = vision.intermediate_size

    def layer(name: str) -> EncoderLayer:
        up = Linear(build, f"{name}.mlp.fc1", inner, size)
        down = Linear(build, f"{name}.mlp.fc2", size, inner)
        return EncoderLayer(
            heads=vision.num_attention_heads,
            attention_norm=LayerNorm(build, f"{name}.{norms[0]}", size, eps),
            projections=[Linear(build, f"{name}.self_attn.{which}_proj", size, size) for which in "qkv"],
            out=Linear(build, f"{name}.self_attn.{out}", size, size),
            mlp_norm=LayerNorm(build, f"{name}.{norms[1]}", size, eps),
            mlp=Mlp(up, down, approximate),
        )

    return [layer(f"{prefix}.{index}") for index in range(vision.num_hidden_layers)]
