"""Idefics3 and SmolVLM, which cut an image into square tiles, and add a small copy of the whole."""

from pathlib import Path
from typing import ClassVar

from msgspec import Struct
from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Positive
from splitfire.checkpoint.families import Values
from splitfire.checkpoint.files import typed
from splitfire.errors import SplitfireError
from splitfire.sizes import cdiv
from splitfire.vision.base import Dimension, ImageLayout, Resampling, Vision, square_tiles
from splitfire.vision.settings import picked, pixel_scaling, require

_LONGEST_EDGE = 4096  # the most that the preprocessor's own setting may be
_FENCE = "<fake_token_around_image>"


class Edge(Struct, frozen=True):
    longest_edge: Dimension


class Idefics3Vision(Vision, frozen=True, kw_only=True):
    tower: ClassVar[str] = "idefics3"
    placeholder: ClassVar[str] = "<image>"
    marker: ClassVar[str] = "<image>"

    size: Edge = Edge(4 * 364)  # every image is first stretched or shrunk to this
    do_image_splitting: bool = True
    resample: Resampling = 1
    scale_factor: Dimension = 2  # a token stands for a square of this many patches a side
    image_size: Dimension = 224  # of a tile
    patch_size: Dimension = 32
    hidden_size: Dimension = 1152
    intermediate_size: Dimension = 3072
    num_hidden_layers: Dimension = 12
    num_attention_heads: Dimension = 16
    layer_norm_eps: Positive = 1e-6

    @property
    def tile_tokens(self) -> int:
        return (self.image_size // self.patch_size // self.scale_factor) ** 2

    @property
    def most_tokens(self) -> int:
        return self.layout(1, 1).tokens

    def layout(self, width: int, height: int) -> ImageLayout:
        columns, rows = self._grid(*self._stretched(width, height))
        tile = self.placeholder * self.tile_tokens
        whole = f"{_FENCE}<global-img>{tile}{_FENCE}"
        if rows * columns == 1:
            return ImageLayout(whole, self.tile_tokens)
        lines = [
            "".join(f"{_FENCE}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            for row in range(rows)
        ]
        return ImageLayout("\n".join([*lines, "", whole]), (rows * columns + 1) * self.tile_tokens)

    def tiles(self, picture: Picture) -> list[Picture]:
        side = self.image_size
        picture = picture.resize(self._stretched(*picture.size), self.resample)
        columns, rows = self._grid(*picture.size)
        picture = picture.resize((columns * side, rows * side), self.resample)
        if rows * columns == 1:
            return [picture]
        return [*square_tiles(picture, side, columns, rows), picture.resize((side, side), self.resample)]

    def _stretched(self, width: int, height: int) -> tuple[int, int]:
        longest = self.size.longest_edge
        width, height = _with_longest(width, height, longest)
        return (longest, max(1, height + height % 2)) if width >= height else (max(1, width + width % 2), longest)

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of tiles for an image that has been stretched."""
        if not self.do_image_splitting:
            return 1, 1
        side = self.image_size
        width, height = _with_longest(width, height, cdiv(max(width, height), side) * side)
        return max(1, cdiv(width, side)), max(1, cdiv(height, side))


def _with_longest(width: int, height: int, longest: int) -> tuple[int, int]:
    ratio = width / height
    return (longest, int(longest / ratio)) if width >= height else (int(longest * ratio), longest)


def read(config: Values, settings: Values, path: Path) -> Vision:
    tower = config["vision_config"]
    require(tower | settings, {"hidden_act": "gelu_pytorch_tanh", "num_channels": 3, "do_resize": True}, path)
    values = tower | pixel_scaling(settings)
    values |= picked(settings, "size", "do_image_splitting", "resample")
    values |= {"token_id": config.get("image_token_id", 128257), "scale_factor": config.get("scale_factor", 2)}
    vision = typed(values, Idefics3Vision, path)
    require(settings, {"max_image_size": {"longest_edge": vision.image_size}}, path)
    if vision.image_size % (vision.patch_size * vision.scale_factor) or vision.hidden_size % vision.num_attention_heads:
        raise SplitfireError(f"{path}: the vision tower's sizes do not divide into its patches and heads")
    if vision.size.longest_edge > _LONGEST_EDGE:
        raise SplitfireError(f"{path}: a longest_edge above {_LONGEST_EDGE} is not supported for images")
    return vision
