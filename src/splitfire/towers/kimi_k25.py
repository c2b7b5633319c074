"""The tower of Kimi K2.5, MoonViT, which encodes a whole image at once, with a stretched table and rope."""

from dataclasses import dataclass

from torch import Tensor

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.encoder import EncoderLayer, in_portions, run_layers, tile_activations
from splitfire.towers.parts import LayerNorm, Linear, Merger, Mlp, PatchFilters, merge_squares, patches_of
from splitfire.towers.positions import grid_places, rope_angles, rotation, stretched
from splitfire.vision.kimi_k25 import KimiVision
from splitfire.weights.pieces import Piece

_EPS = 1e-5


@dataclass(frozen=True)
class _Spelling:
    """How a checkpoint names the tower's modules, and orders the outputs of its queries and keys."""

    prefix: str
    table: str
    layers: str
    last_norm: str
    merger: tuple[str, str]
    # These are within a layer.
    norms: tuple[str, str]
    projections: tuple[str, ...]
    out: str
    mlp: tuple[str, str]
    pairs_neighbours: bool  # otherwise rope pairs a head's first half with its second


_PUBLISHED = _Spelling(
    prefix="",
    table="weight",
    layers="encoder.blocks",
    last_norm="encoder.final_layernorm",
    merger=("proj.0", "proj.2"),
    norms=("norm0", "norm1"),
    projections=("wqkv",),
    out="wo",
    mlp=("fc0", "fc1"),
    pairs_neighbours=True,
)
# What transformers saves with `save_original_format=False`.
_CONVERTED = _Spelling(
    prefix="model.",
    table="position_embeddings",
    layers="layers",
    last_norm="final_layernorm",
    merger=("in_proj", "out_proj"),
    norms=("norm1", "norm2"),
    projections=("attn.q_proj", "attn.k_proj", "attn.v_proj"),
    out="attn.proj",
    mlp=("fc1", "fc2"),
    pairs_neighbours=False,
)
# transformers does not give these two modules their published names back, even when it saves in the original format.
_FILTERS = [f"{tower}.patch_embed.proj" for tower in ("vision_tower", "model.vision_tower", "vision_tower.encoder")]
_MERGER_NORM = ["mm_projector.pre_norm", "model.mm_projector.pre_norm"]


class KimiTower(Tower):
    _vision: KimiVision

    def __init__(self, build: Builder, vision: KimiVision, text_size: int) -> None:
        super().__init__(build, vision)
        names = _CONVERTED if build.is_stored("model.vision_tower.final_layernorm.weight") else _PUBLISHED
        tower = f"{names.prefix}vision_tower"
        projector = f"{names.prefix}mm_projector"
        size = vision.hidden_size
        side = vision.patch_size
        square = vision.merge_size**2
        self._pairs_neighbours = names.pairs_neighbours
        self._filters = PatchFilters(build, _first_stored(build, _FILTERS), (size, 3, side, side))
        table_shape = (vision.pos_emb_height, vision.pos_emb_width, size)
        self._places = build.vector(Piece(f"{tower}.patch_embed.pos_emb.{names.table}", table_shape))
        self._layers = [
            _layer(build, f"{tower}.{names.layers}.{index}", names, vision) for index in range(vision.num_hidden_layers)
        ]
        last_norm = LayerNorm(build, f"{tower}.{names.last_norm}", size, _EPS)
        norm = LayerNorm(build, _first_stored(build, _MERGER_NORM), size, vision.projection_layer_norm_eps)
        up = Linear(build, f"{projector}.{names.merger[0]}", square * size, square * size)
        down = Linear(build, f"{projector}.{names.merger[1]}", text_size, square * size)
        self._merger = Merger([last_norm, norm], Mlp(up, down, "none"))
        self.smallest_tile = vision.token_side
        self.peak_activations = tile_activations(square * vision.most_tokens, side, size, vision.intermediate_size)

    def encode_tile(self, pixels: Tensor) -> Work:
        vision = self._vision
        rows, columns = (length // vision.patch_size for length in pixels.shape[:2])
        x = yield from in_portions(self._filters, patches_of(pixels, vision.patch_size))
        x.view(rows, columns, -1).add_(stretched(self._places.tensor, rows, columns, "bicubic", align_corners=False))
        head_size = vision.hidden_size // vision.num_attention_heads
        # Each frequency turns one pair with the column, and the next pair with the row.
        angles = rope_angles(self, grid_places(rows, columns), head_size, vision.rope_theta).transpose(1, 2)
        yield from run_layers(self._layers, x, rotation(angles, 2 if self._pairs_neighbours else head_size))
        return (yield from in_portions(self._merger, merge_squares(x, rows, vision.merge_size)))


def _first_stored(build: Builder, modules: list[str]) -> str:
    return next((module for module in modules if build.is_stored(f"{module}.weight")), modules[0])


def _layer(build: Builder, name: str, names: _Spelling, vision: KimiVision) -> EncoderLayer:
    size = vision.hidden_size
    outputs = 3 * size // len(names.projections)
    up = Linear(build, f"{name}.mlp.{names.mlp[0]}", vision.intermediate_size, size)
    down = Linear(build, f"{name}.mlp.{names.mlp[1]}", size, vision.intermediate_size)
    return EncoderLayer(
        heads=vision.num_attention_heads,
        attention_norm=LayerNorm(build, f"{name}.{names.norms[0]}", size, _EPS),
        projections=[Linear(build, f"{name}.{projection}", outputs, size) for projection in names.projections],
        out=Linear(build, f"{name}.{names.out}", size, size),
        mlp_norm=LayerNorm(build, f"{name}.{names.norms[1]}", size, _EPS),
        mlp=Mlp(up, down, "tanh"),
    )


build_tower = KimiTower
