"""The tower of Llama 4: a CLIP encoder with rope, whose patches are joined in squares and go through three matrices."""

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.clip import clip_layers
from splitfire.towers.encoder import in_portions, run_layers, tile_activations
from splitfire.towers.parts import LayerNorm, Linear, Merger, Mlp, merge_squares, patches_of
from splitfire.towers.positions import grid_places, rope_angles, rotation
from splitfire.vision.llama4 import SQUARE, LlamaVision
from splitfire.weights.pieces import Piece


class LlamaTower(Tower):
    _vision: LlamaVision
    pixel_dtype = torch.bfloat16  # transformers normalises this model's pixels with that rounding

    def __init__(self, build: Builder, vision: LlamaVision, text_size: int) -> None:
        super().__init__(build, vision)
        name = "vision_model"
        size = vision.hidden_size
        side = vision.patch_size
        wide = vision.projector_output_dim
        patches = (vision.image_size // side) ** 2 + 1  # the class token follows the image's own
        self._filters = Linear(build, f"{name}.patch_embedding.linear", size, 3 * side**2, bias=False)
        self._class_token = build.vector(Piece(f"{name}.class_embedding", (size,)))
        self._places = build.vector(Piece(f"{name}.positional_embedding_vlm", (patches, size)))
        self._first_norm = LayerNorm(build, f"{name}.layernorm_pre", size, vision.norm_eps)
        self._layers = clip_layers(
            build,
            f"{name}.model.layers",
            vision,
            norms=("input_layernorm", "post_attention_layernorm"),
            out="o_proj",
            eps=vision.norm_eps,
            approximate="none",
        )
        last_norm = LayerNorm(build, f"{name}.layernorm_post", size, vision.norm_eps)
        up = Linear(build, f"{name}.vision_adapter.mlp.fc1", wide, size * SQUARE**2, bias=False)
        down = Linear(build, f"{name}.vision_adapter.mlp.fc2", wide, wide, bias=False)
        self._merger = Merger([last_norm], Mlp(up, down, "none"))
        self._projection = Linear(build, "multi_modal_projector.linear_1", text_size, wide, bias=False)
        self.smallest_tile = vision.image_size
        self.peak_activations = tile_activations(patches, side, size, vision.intermediate_size)

    def encode_tile(self, pixels: Tensor) -> Work:
        vision = self._vision
        rows = vision.image_size // vision.patch_size
        x = yield from in_portions(self._filters, patches_of(pixels, vision.patch_size))
        x = self._first_norm(torch.cat([x, self._class_token.tensor[None]]).add_(self._places.tensor))
        # Rows and columns count from 1, and the class token is not turned.
        places = np.pad(grid_places(rows, rows) + 1, ((0, 1), (0, 0)))
        angles = rope_angles(self, places, vision.hidden_size // vision.num_attention_heads, vision.rope_theta)
        yield from run_layers(self._layers, x, rotation(angles, 2))
        merged = yield from in_portions(self._merger, merge_squares(x[:-1], rows, SQUARE))
        return (yield from in_portions(self._projection, functional.gelu(merged)))


build_tower = LlamaTower
