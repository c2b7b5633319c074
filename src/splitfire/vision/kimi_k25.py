"""Kimi K2.5, which shrinks an image only if it is too large, and pads it with black to whole tokens."""

import math
from pathlib import Path
from typing import ClassVar

from PIL.Image import Image as Picture

from splitfire.checkpoint.config import Positive
from splitfire.checkpoint.families import Values
from splitfire.checkpoint.files import typed
from splitfire.sizes import cdiv
from splitfire.vision.base import Dimension, ImageLayout, Resampling, Vision
from splitfire.vision.settings import check_rotated_heads, picked, pixel_scaling, require, section, tower_rope

# transformers' names for the tower's settings, and Moonshot's.
_PUBLISHED_NAMES = {
    "hidden_size": "vt_hidden_size",
    "intermediate_size": "vt_intermediate_size",
    "num_hidden_layers": "vt_num_hidden_layers",
    "num_attention_heads": "vt_num_attention_heads",
    "pos_emb_height": "init_pos_emb_height",
    "pos_emb_width": "init_pos_emb_width",
    "projection_layer_norm_eps": "projector_ln_eps",
}
_ONLY_VALUES = {
    "hidden_act": "gelu_pytorch_tanh",
    "activation_func": "gelu_pytorch_tanh",
    "merge_type": "sd2_tpool",
    "mm_projector_type": "patchmerger",
    "pos_emb_type": "divided_fixed",
    "projector_hidden_act": "gelu",
}


class KimiVision(Vision, frozen=True, kw_only=True):
    tower: ClassVar[str] = "kimi_k25"
    placeholder: ClassVar[str] = "<|media_pad|>"
    marker: ClassVar[str] = "<|media_begin|>image<|media_content|><|media_pad|><|media_end|>\n"

    max_patches: Dimension = 16_384  # before padding
    max_side_patches: Dimension = 512
    resample: Resampling = 3
    patch_size: Dimension = 14
    merge_size: Dimension = 2  # a token stands for a square of this many patches a side
    pos_emb_height: Dimension = 64
    pos_emb_width: Dimension = 64
    hidden_size: Dimension = 1152
    intermediate_size: Dimension = 4304
    num_hidden_layers: Dimension = 27
    num_attention_heads: Dimension = 16
    projection_layer_norm_eps: Positive = 1e-5
    rope_theta: Positive = 10_000.0

    @property
    def token_side(self) -> int:
        return self.patch_size * self.merge_size

    @property
    def most_tokens(self) -> int:
        """The limit counts only whole patches, and padding follows, so each side may be somewhat over its share."""
        long_side = min(self.max_side_patches, self.max_patches)
        surplus = self.merge_size + 1
        return math.ceil((long_side + surplus) * (self.max_patches / long_side + surplus) / self.merge_size**2)

    def layout(self, width: int, height: int) -> ImageLayout:
        tokens = math.prod(cdiv(length, self.token_side) for length in self._shrunk(width, height))
        return ImageLayout(self.placeholder * tokens, tokens)

    def tiles(self, picture: Picture) -> list[Picture]:
        picture = picture.resize(self._shrunk(*picture.size), self.resample)
        width, height = (cdiv(length, self.token_side) * self.token_side for length in picture.size)
        return [picture.crop((0, 0, width, height))]

    def _shrunk(self, width: int, height: int) -> tuple[int, int]:
        patches = max(1, width // self.patch_size) * max(1, height // self.patch_size)
        longest = self.max_side_patches * self.patch_size
        scale = min(1, math.sqrt(self.max_patches / patches), longest / max(width, height))
        return max(1, int(width * scale)), max(1, int(height * scale))


def read(config: Values, settings: Values, path: Path) -> Vision:
    tower = config["vision_config"]
    published = section(settings, "media_proc_cfg", path)
    settings = settings | published
    require(tower, _ONLY_VALUES, path)
    require(settings, {"do_resize": True, "fixed_output_tokens": None}, path)
    # Where a config has both spellings, transformers has saved it, and built the model from its own.
    values = {"token_id": 163_605} | picked(config, token_id="media_placeholder_token_id")
    values |= picked(tower, **_PUBLISHED_NAMES) | tower | tower_rope(tower, path) | pixel_scaling(settings)
    values |= picked(config, "projection_layer_norm_eps", token_id="image_token_id")
    values |= picked(section(settings, "size", path), max_side_patches="max_height")
    values |= picked(settings, "max_patches", "merge_size", "resample")
    values |= picked(
        published,
        max_patches="in_patch_limit",
        max_side_patches="patch_limit_on_one_side",
        merge_size="merge_kernel_size",
    )
    vision = typed(values, KimiVision, path)
    require(tower, {"merge_kernel_size": [vision.merge_size] * 2}, path)
    require(settings, {"patch_size": vision.patch_size}, path)
    check_rotated_heads(vision.hidden_size, vision.num_attention_heads, path)
    return vision
