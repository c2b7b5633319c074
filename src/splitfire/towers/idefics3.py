"""The tower of Idefics3 and SmolVLM: a SigLIP encoder, whose patches are joined in squares and projected."""

from torch import Tensor

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.clip import clip_layers
from splitfire.towers.encoder import encoder_activations, in_portions, run_layers
from splitfire.towers.parts import LayerNorm, Linear, PatchFilters, merge_squares, patches_of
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
        self._layers = clip_layers(
            build,
            f"{name}.encoder.layers",
            vision,
            norms=("layer_norm1", "layer_norm2"),
            out="out_proj",
            eps=vision.layer_norm_eps,
            approximate="tanh",
        )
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


build_tower = Idefics3Tower
