"""The tower of Idefics3 and SmolVLM: a SigLIP encoder, whose patches are joined in squares and projected."""

from torch import Tensor

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.encoder import EncoderLayer, encoder_activations, in_portions, run_layers
from splitfire.towers.parts import LayerNorm, Linear, Mlp, PatchFilters, merge_squares, patches_of
from splitfire.vision.idefics3 import Idefics3Vision
from splitfire.weights.pieces import Piece


class Idefics3Tower(Tower):
    def __init__(self, build: Builder, vision: Idefics3Vision, text_size: int) -> None:
        super().__init__(build, vision)
        name = "model.vision_model"
        size = vision.hidden_size
        side = vision.patch_size
        patches = (vision.image_size // side) ** 2
        self._side = side
        self._square = vision.scale_factor
        self._filters = PatchFilters(build, f"{name}.embeddings.patch_embedding", (size, 3, side, side))
        self._places = build.vector(Piece(f"{name}.embeddings.position_embedding.weight", (patches, size)))
        self._layers = [
            _layer(build, f"{name}.encoder.layers.{index}", vision) for index in range(vision.num_hidden_layers)
        ]
        self._norm = LayerNorm(build, f"{name}.post_layernorm", size, vision.layer_norm_eps)
        joined_size = size * self._square**2
        self._projection = Linear(build, "model.connector.modality_projection.proj", text_size, joined_size, bias=False)
        self.smallest_tile = vision.image_size
        # The pixels are held as bytes, as float32 and as patches.
        self.peak_activations = 12 * vision.image_size**2 + encoder_activations(patches, size, vision.intermediate_size)

    def encode_tile(self, pixels: Tensor) -> Work:
        x = yield from in_portions(self._filters, patches_of(pixels, self._side))
        yield from run_layers(self._layers, x.add_(self._places.tensor))
        return self._projection(merge_squares(self._norm(x), len(pixels) // self._side, self._square).flatten(1))


def _layer(build: Builder, name: str, vision: Idefics3Vision) -> EncoderLayer:
    size = vision.hidden_size
    inner = vision.intermediate_size
    return EncoderLayer(
        heads=vision.num_attention_heads,
        attention_norm=LayerNorm(build, f"{name}.layer_norm1", size, vision.layer_norm_eps),
        projections=[Linear(build, f"{name}.self_attn.{which}_proj", size, size) for which in "qkv"],
        out=Linear(build, f"{name}.self_attn.out_proj", size, size),
        mlp_norm=LayerNorm(build, f"{name}.layer_norm2", size, vision.layer_norm_eps),
        mlp=Mlp(Linear(build, f"{name}.mlp.fc1", inner, size), Linear(build, f"{name}.mlp.fc2", size, inner), "tanh"),
    )


build_tower = Idefics3Tower
