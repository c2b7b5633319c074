"""The tower of Gemma 4, whose layers are like its text model's, and whose patches are averaged in squares."""

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.layers.builder import Builder
from splitfire.towers.base import Tower, Work
from splitfire.towers.encoder import EncoderLayer, in_portions, run_layers, tile_activations
from splitfire.towers.parts import Linear, RmsNorm, merge_squares
from splitfire.towers.positions import grid_places, rope_angles, rotation
from splitfire.vision.gemma4 import GemmaVision
from splitfire.weights.pieces import Piece

_NAME = "model.vision_tower"


class GemmaTower(Tower):
    _vision: GemmaVision

    def __init__(self, build: Builder, vision: GemmaVision, text_size: int) -> None:
        super().__init__(build, vision)
        size = vision.hidden_size
        side = vision.patch_size
        self._filters = Linear(build, f"{_NAME}.patch_embedder.input_proj", size, 3 * side**2, bias=False)
        # There is a table for columns and one for rows. Both are far longer than any image can be.
        tables = f"{_NAME}.patch_embedder.position_embedding_table"
        used = range(vision.most_tokens * vision.pooling_kernel_size)
        self._places = build.vector(Piece(tables, (2, vision.position_embedding_size, size), (range(2), used)))
        self._layers = [
            _Layer(build, f"{_NAME}.encoder.layers.{index}", vision) for index in range(vision.num_hidden_layers)
        ]
        self._pooler = _Pooler(build, vision, text_size)
        self.smallest_tile = vision.token_side
        patches = vision.most_tokens * vision.pooling_kernel_size**2
        self.peak_activations = tile_activations(patches, side, size, vision.intermediate_size)

    def encode_tile(self, pixels: Tensor) -> Work:
        vision = self._vision
        side = vision.patch_size
        rows, columns = (length // side for length in pixels.shape[:2])
        # Unlike a convolution, this tower keeps each pixel's three colours together.
        x = yield from in_portions(self._filters, merge_squares(pixels.flatten(0, 1), len(pixels), side).flatten(1))
        column_places, row_places = self._places.tensor
        x.view(rows, columns, -1).add_(column_places[:columns] + row_places[:rows, None])
        head_size = vision.hidden_size // vision.num_attention_heads
        angles = rope_angles(self, grid_places(rows, columns), head_size, vision.rope_theta)
        yield from run_layers(self._layers, x, rotation(angles, head_size // 2))
        return (yield from in_portions(self._pooler, merge_squares(x, rows, vision.pooling_kernel_size)))


class _GatedMlp:
    def __init__(self, build: Builder, name: str, size: int, inner: int) -> None:
        self.size = 3 * size * inner
        self._gate = _linear(build, f"{name}.gate_proj", inner, size)
        self._up = _linear(build, f"{name}.up_proj", inner, size)
        self._down = _linear(build, f"{name}.down_proj", size, inner)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(functional.gelu(self._gate(x), approximate="tanh").mul_(self._up(x)))


class _Layer(EncoderLayer):
    """Also normalises each head's query, key and value, and the results of attention and of the MLP."""

    def __init__(self, build: Builder, name: str, vision: GemmaVision) -> None:
        size = vision.hidden_size
        heads = vision.num_attention_heads
        eps = vision.rms_norm_eps
        super().__init__(
            heads=heads,
            attention_norm=RmsNorm(build, f"{name}.input_layernorm", size, eps),
            projections=[_linear(build, f"{name}.self_attn.{which}_proj", size, size) for which in "qkv"],
            out=_linear(build, f"{name}.self_attn.o_proj", size, size),
            mlp_norm=RmsNorm(build, f"{name}.pre_feedforward_layernorm", size, eps),
            mlp=_GatedMlp(build, f"{name}.mlp", size, vision.intermediate_size),
            scale=1.0,
        )
        self._eps = eps
        self._query_norm = RmsNorm(build, f"{name}.self_attn.q_norm", size // heads, eps)
        self._key_norm = RmsNorm(build, f"{name}.self_attn.k_norm", size // heads, eps)
        self._after_attention = RmsNorm(build, f"{name}.post_attention_layernorm", size, eps)
        self._after_mlp = RmsNorm(build, f"{name}.post_feedforward_layernorm", size, eps)

    def project(self, x: Tensor) -> Tensor:
        q, k, v = super().project(x)
        return torch.stack(
            [self._query_norm(q), self._key_norm(k), functional.rms_norm(v, v.shape[-1:], eps=self._eps)]
        )

    def finish(self, x: Tensor, mixed: Tensor) -> None:
        x += self._after_attention(self.out(mixed))
        x += self._after_mlp(self.mlp(self.mlp_norm(x)))


class _Pooler:
    """Makes one embedding of each square of patches. Until they are normalised, its values can overflow float16."""

    def __init__(self, build: Builder, vision: GemmaVision, text_size: int) -> None:
        size = vision.hidden_size
        self.size = size * text_size
        self._eps = vision.rms_norm_eps
        self._exact_dtype = build.kernels.exact_dtype
        self._standard = None
        if vision.standardize:
            pieces = [Piece(f"{_NAME}.std_{which}", (size,)) for which in ("bias", "scale")]
            self._standard = build.vector(*pieces, exact=True)
        self._projection = Linear(build, "model.embed_vision.embedding_projection", text_size, size, bias=False)

    def __call__(self, squares: Tensor) -> Tensor:
        size = squares.shape[2]
        pooled = squares.mean(dim=1, dtype=self._exact_dtype).mul_(size**0.5)
        if self._standard:
            bias, scale = self._standard.tensor.chunk(2)
            pooled.sub_(bias).mul_(scale)
        return self._projection(functional.rms_norm(pooled, (size,), eps=self._eps).to(squares.dtype))


def _linear(build: Builder, name: str, outputs: int, inputs: int) -> Linear:
    return Linear(build, f"{name}.linear", outputs, inputs, bias=False)


build_tower = GemmaTower
