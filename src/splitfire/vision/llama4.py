"""Llama 4, which lays an image on the best-fitting canvas of square tiles, and adds a small copy of the whole."""

import math
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta
from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Positive
from splitfire.checkpoint.families import Values
from splitfire.checkpoint.files import typed
from splitfire.errors import SplitfireError
from splitfire.vision.base import Dimension, ImageLayout, Resampling, Vision, square_tiles
from splitfire.vision.settings import check_rotated_heads, picked, pixel_scaling, require, tower_rope

SQUARE = 2  # a token stands for a square of this many patches a side
_ONLY_VALUES = {
    "hidden_act": "gelu",
    "num_channels": 3,
    "pixel_shuffle_ratio": 1 / SQUARE,
    "multi_modal_projector_bias": False,
    "vision_feature_layer": -1,
    "vision_feature_select_strategy": "default",
    "do_resize": True,
}


class LlamaVision(Vision, frozen=True, kw_only=True):
    tower: ClassVar[str] = "llama4"
    placeholder: ClassVar[str] = "<|image|>"
    marker: ClassVar[str] = "<|image|>"

    max_patches: Annotated[int, Meta(gt=0, le=256)] = 16  # the preprocessor's name for a canvas's most tiles
    resize_to_max_canvas: bool = False
    resample: Resampling = 2
    image_size: Dimension = 448  # of a tile
    patch_size: Dimension = 14
    hidden_size: Dimension = 768
    intermediate_size: Dimension = 5632
    num_hidden_layers: Dimension = 34
    num_attention_heads: Dimension = 16
    projector_output_dim: Dimension = 4096
    norm_eps: Positive = 1e-5
    rope_theta: Positive = 10_000.0

    @property
    def tile_tokens(self) -> int:
        return (self.image_size // self.patch_size // SQUARE) ** 2

    @property
    def most_tokens(self) -> int:
        return (self.max_patches + 1) * self.tile_tokens

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._canvas(width, height)
        tile = "<|patch|>" * self.tile_tokens
        whole = f"{self.placeholder}{tile}<|image_end|>"
        if columns * rows == 1:
            return ImageLayout(f"<|image_start|>{whole}", self.tile_tokens)
        row = "<|tile_x_separator|>".join([tile] * columns) + "<|tile_y_separator|>"
        return ImageLayout(f"<|image_start|>{row * rows}{whole}", (columns * rows + 1) * self.tile_tokens)

    def tiles(self, picture: Picture) -> list[Picture]:
        side = self.image_size
        columns, rows = self._canvas(*picture.size)
        fitted = picture.resize(self._fitted(*picture.size, columns * side, rows * side), self.resample)
        parts = square_tiles(fitted, side, columns, rows)
        return parts if len(parts) == 1 else [*parts, picture.resize((side, side), self.resample)]

    def _canvas(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of the smallest canvas that holds the image, or else that shrinks it least."""
        side = self.image_size
        scales = {
            (columns, rows): min(columns * side / width, rows * side / height)
            for columns in range(1, self.max_patches + 1)
            for rows in range(1, self.max_patches // columns + 1)
        }
        best = max(scales.values())
        if not self.resize_to_max_canvas:
            best = min((scale for scale in scales.values() if scale >= 1), default=best)
        return min((canvas for canvas, scale in scales.items() if scale == best), key=math.prod)

    def _fitted(self, width: int, height: int, room_width: int, room_height: int) -> tuple[int, int]:
        """Return the image's size on a canvas with that much room, in its own proportions."""
        if not self.resize_to_max_canvas:  # then an image is enlarged only until it fills one tile
            room_width = min(room_width, max(width, self.image_size))
            room_height = min(room_height, max(height, self.image_size))
        across = room_width / width
        down = room_height / height
        if across < down:
            return room_width, max(1, math.floor(height * across))
        return max(1, math.floor(width * down)), room_height


def read(config: Values, settings: Values, path: Path) -> Vision:
    tower = config["vision_config"]
    require(tower, _ONLY_VALUES, path)
    require(settings, _ONLY_VALUES, path)
    values = tower | tower_rope(tower, path) | pixel_scaling(settings)
    values |= picked(settings, "max_patches", "resize_to_max_canvas", "resample")
    values |= {"token_id": config.get("image_token_index", 200_092)}
    vision = typed(values, LlamaVision, path)
    side = vision.image_size
    require(settings, {"size": {"height": side, "width": side}, "patch_size": vision.patch_size}, path)
    require(tower, dict.fromkeys(["projector_input_dim", "vision_output_dim"], vision.projector_output_dim), path)
    check_rotated_heads(vision.hidden_size, vision.num_attention_heads, path)
    if side % (vision.patch_size * SQUARE):
        raise SplitfireError(f"{path}: the vision tower's image_size does not divide into squares of patches")
    return vision
