"""The tower of Qwen3.5, which encodes a whole image at once, with a stretched table of positions and rope."""

import math

from torch import Tensor

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.encoder import EncoderLayer, in_portions, run_layers, tile_activations
from splitfire.towers.parts import LayerNorm, Linear, Merger, Mlp, PatchFilters, merge_squares, patches_of
from splitfire.towers.positions import grid_places, rope_angles, rotation, stretched
from splitfire.vision.qwen3_5 import QwenVision
from splitfire.weights.pieces import Piece

_EPS = 1e-6


class QwenTower(Tower):
    _vision: QwenVision

    def __init__(self, build: Builder, vision: QwenVision, text_size: int) -> None:
        super().__init__(build, vision)
        name = "model.visual"
        size = vision.hidden_size
        side = vision.patch_size
        square = vision.spatial_merge_size**2
        filters = (size, 3, vision.temporal_patch_size, side, side)
        self._filters = PatchFilters(build, f"{name}.patch_embed.proj", filters)
        self._places = build.vector(Piece(f"{name}.pos_embed.weight", (vision.num_position_embeddings, size)))
        self._layers = [_layer(build, f"{name}.blocks.{index}", vision) for index in range(vision.depth)]
        norm = LayerNorm(build, f"{name}.merger.norm", size, _EPS)
        up = Linear(build, f"{name}.merger.linear_fc1", square * size, square * size)
        down = Linear(build, f"{name}.merger.linear_fc2", text_size, square * size)
        self._merger = Merger([norm], Mlp(up, down, "none"))
        self.smallest_tile = vision.token_side
        self.peak_activations = tile_activations(square * vision.most_tokens, side, size, vision.intermediate_size)

    def encode_tile(self, pixels: Tensor) -> Work:
        vision = self._vision
        rows, columns = (length // vision.patch_size for length in pixels.shape[:2])
        x = yield from in_portions(self._filters, patches_of(pixels, vision.patch_size))
        table = self._places.tensor.unflatten(0, (math.isqrt(vision.num_position_embeddings), -1))
        x.view(rows, columns, -1).add_(stretched(table, rows, columns, "bilinear", align_corners=True))
        head_size = vision.hidden_size // vision.num_heads
        angles = rope_angles(self, grid_places(rows, columns), head_size, vision.rope_theta)
        yield from run_layers(self._layers, x, rotation(angles.flip(1), head_size))  # the row's angles come first
        return (yield from in_portions(self._merger, merge_squares(x, rows, vision.spatial_merge_size)))


def _layer(build: Builder, name: str, vision: QwenVision) -> EncoderLayer:
    size = vision.hidden_size
    up = Linear(build, f"{name}.mlp.linear_fc1", vision.intermediate_size, size)
    down = Linear(build, f"{name}.mlp.linear_fc2", size, vision.intermediate_size)
    return EncoderLayer(
        heads=vision.num_heads,
        attention_norm=LayerNorm(build, f"{name}.norm1", size, _EPS),
        projections=[Linear(build, f"{name}.attn.qkv", 3 * size, size)],
        out=Linear(build, f"{name}.attn.proj", size, size),
        mlp_norm=LayerNorm(build, f"{name}.norm2", size, _EPS),
        mlp=Mlp(up, down, "tanh"),
    )


build_tower = QwenTower
