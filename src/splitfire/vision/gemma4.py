"""Gemma 4, which enlarges or shrinks every image until it nearly fills a fixed number of tokens."""

import math
from pathlib import Path
from typing import ClassVar

from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Positive
from splitfire.checkpoint.families import Values
from splitfire.checkpoint.files import typed
from splitfire.errors import SplitfireError
from splitfire.vision.base import Dimension, ImageLayout, Resampling, Vision
from splitfire.vision.settings import check_rotated_heads, picked, require, section, tower_rope

_ONLY_VALUES = {
    "hidden_activation": "gelu_pytorch_tanh",
    "use_clipped_linears": False,
    "do_resize": True,
    # The tower itself then maps 0 to 1 onto -1 to 1, as `Vision`'s default mean and deviation do.
    "do_rescale": True,
    "do_normalize": False,
}


class GemmaVision(Vision, frozen=True, kw_only=True):
    tower: ClassVar[str] = "gemma4"
    placeholder: ClassVar[str] = "<|image|>"
    marker: ClassVar[str] = "<|image|>"

    is_bidirectional: bool
    max_soft_tokens: Dimension = 280
    resample: Resampling = 3
    patch_size: Dimension = 16
    pooling_kernel_size: Dimension = 3  # a token stands for a square of this many patches a side
    position_embedding_size: Dimension = 10_240
    hidden_size: Dimension = 768
    intermediate_size: Dimension = 3072
    num_hidden_layers: Dimension = 16
    num_attention_heads: Dimension = 12
    rms_norm_eps: Positive = 1e-6
    rope_theta: Positive = 100.0
    standardize: bool = False

    @property
    def token_side(self) -> int:
        return self.patch_size * self.pooling_kernel_size

    @property
    def most_tokens(self) -> int:
        return self.max_soft_tokens

    @property
    def attends_both_ways(self) -> bool:
        return self.is_bidirectional

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = math.prod(self._grid(width, height))
        return ImageLayout(f"<|image>{self.placeholder * tokens}<image|>", tokens)

    def tiles(self, picture: Picture) -> list[Picture]:
        columns, rows = self._grid(*picture.size)
        return [picture.resize((columns * self.token_side, rows * self.token_side), self.resample)]

    def _grid(self, width: int, height: int) -> tuple[int, int]:
        """Return the columns and rows of tokens."""
        side = self.token_side
        scale = math.sqrt(self.max_soft_tokens * side**2 / (width * height))
        columns = math.floor(scale * width / side)
        rows = math.floor(scale * height / side)
        if not rows:
            return self.max_soft_tokens, 1
        return (columns, rows) if columns else (1, self.max_soft_tokens)


def read(config: Values, settings: Values, path: Path) -> Vision:
    tower = config["vision_config"]
    require(tower | settings, _ONLY_VALUES, path)
    attention = section(config, "text_config", path).get("use_bidirectional_attention")
    values = tower | tower_rope(tower, path) | picked(config, max_soft_tokens="vision_soft_tokens_per_image")
    values |= picked(settings, "max_soft_tokens", "resample", "rescale_factor")
    values |= {"token_id": config.get("image_token_id", 258_880), "is_bidirectional": attention == "vision"}
    vision = typed(values, GemmaVision, path)
    heads = vision.num_attention_heads
    check_rotated_heads(vision.hidden_size, heads, path)
    require(tower, {"num_key_value_heads": heads, "head_dim": vision.hidden_size // heads}, path)
    require(settings, {"patch_size": vision.patch_size, "pooling_kernel_size": vision.pooling_kernel_size}, path)
    if vision.max_soft_tokens * vision.pooling_kernel_size > vision.position_embedding_size:
        raise SplitfireError(f"{path}: the vision tower's position_embedding_size is too small for max_soft_tokens")
    return vision
