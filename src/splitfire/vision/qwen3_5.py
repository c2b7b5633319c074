"""Qwen3.5, which keeps an image near its own size, and gives its tokens rows and columns in the text model's rope."""

import math
from pathlib import Path
from typing import Annotated, ClassVar

from msgspec import Meta
from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Positive, model_config
from splitfire.checkpoint.families import Values
from splitfire.checkpoint.files import typed
from splitfire.errors import SplitfireError
from splitfire.vision.base import Dimension, ImageLayout, Resampling, Vision
from splitfire.vision.settings import check_rotated_heads, picked, pixel_scaling, require, section, tower_rope

Area = Annotated[int, Meta(gt=0, le=1 << 28)]  # in pixels
Frequencies = Annotated[int, Meta(ge=0)]

_MOST_RATIO = 200  # of an image's longer side to its shorter one
_ONLY_VALUES = {"hidden_act": "gelu_pytorch_tanh", "in_channels": 3, "deepstack_visual_indexes": [], "do_resize": True}


class QwenVision(Vision, frozen=True, kw_only=True):
    tower: ClassVar[str] = "qwen3_5"
    placeholder: ClassVar[str] = "<|image_pad|>"
    marker: ClassVar[str] = "<|vision_start|><|image_pad|><|vision_end|>"

    text_frequencies: Dimension  # of the text model's rope
    mrope_section: tuple[Frequencies, Frequencies, Frequencies] = (11, 11, 10)  # for time, rows and columns
    min_pixels: Area = 256 * 256
    max_pixels: Area = 4096 * 4096
    resample: Resampling = 3
    patch_size: Dimension = 16
    temporal_patch_size: Annotated[int, Meta(gt=0, le=16)] = 2
    spatial_merge_size: Dimension = 2  # a token stands for a square of this many patches a side
    num_position_embeddings: Dimension = 48 * 48
    hidden_size: Dimension = 1152
    intermediate_size: Dimension = 4304
    depth: Dimension = 27
    num_heads: Dimension = 16
    rope_theta: Positive = 10_000.0

    @property
    def token_side(self) -> int:
        return self.patch_size * self.spatial_merge_size

    @property
    def most_tokens(self) -> int:
        most = self.max_pixels / self.token_side**2
        fewest = self.min_pixels / self.token_side**2
        one_row = math.sqrt(most * _MOST_RATIO)  # a thin image keeps a whole row, however far it is shrunk
        enlarged = (math.sqrt(fewest * _MOST_RATIO) + 1) * (math.sqrt(fewest / _MOST_RATIO) + 1)
        return math.ceil(max(most, one_row, enlarged))

    @property
    def rope_axes(self) -> tuple[int, ...]:
        """The three axes take turns, until the rows and the columns have had their shares."""
        indices = range(self.text_frequencies)
        return tuple(index % 3 if index // 3 < self.mrope_section[index % 3] else 0 for index in indices)

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(width, height)
        return ImageLayout(self.placeholder * (columns * rows), columns * rows, columns)

    def tiles(self, picture: Picture) -> list[Picture]:
        columns, rows = self._grid(*picture.size)
        return [picture.resize((columns * self.token_side, rows * self.token_side), self.resample)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of tokens."""
        if max(width, height) > _MOST_RATIO * min(width, height):
            raise ValueError(
                f"is {width} x {height} pixels, but no side may be over {_MOST_RATIO} times the other: crop it"
            )
        side = self.token_side
        columns = round(width / side)
        rows = round(height / side)
        if columns * rows * side**2 > self.max_pixels:
            excess = math.sqrt(width * height / self.max_pixels)
            return max(1, math.floor(width / excess / side)), max(1, math.floor(height / excess / side))
        if columns * rows * side**2 < self.min_pixels:
            growth = math.sqrt(self.min_pixels / (width * height))
            return math.ceil(width * growth / side), math.ceil(height * growth / side)
        return columns, rows


def read(config: Values, settings: Values, path: Path) -> Vision:
    tower = config["vision_config"]
    text = section(config, "text_config", path)
    text_rope = section(text, "rope_parameters", path) | section(text, "rope_scaling", path)
    text_model = model_config(config, path)
    require(tower | settings, _ONLY_VALUES, path)
    require(tower, {"out_hidden_size": text_model.hidden_size}, path)
    require(text_rope, {"mrope_interleaved": True}, path)
    values = tower | tower_rope(tower, path) | pixel_scaling(settings) | picked(text_rope, "mrope_section")
    values |= picked(section(settings, "size", path), min_pixels="shortest_edge", max_pixels="longest_edge")
    values |= picked(settings, "min_pixels", "max_pixels", "resample")
    values |= {"token_id": config.get("image_token_id", 248_056), "text_frequencies": text_model.rope_size // 2}
    vision = typed(values, QwenVision, path)
    patching = {"patch_size": vision.patch_size, "temporal_patch_size": vision.temporal_patch_size}
    require(settings, patching | {"merge_size": vision.spatial_merge_size}, path)
    check_rotated_heads(vision.hidden_size, vision.num_heads, path)
    if math.isqrt(vision.num_position_embeddings) ** 2 != vision.num_position_embeddings:
        raise SplitfireError(f"{path}: the vision tower's num_position_embeddings is not a square")
    return vision
