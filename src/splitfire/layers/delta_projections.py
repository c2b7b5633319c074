"""How Qwen's and Kimi's delta nets make the delta rule's inputs, and what their checkpoints call the other weights."""

from typing import NamedTuple

from torch import Tensor

from splitfire.kernels.specs import DeltaSpec
from splitfire.kernels.states import DeltaInputs
from splitfire.layers.builder import Builder
from splitfire.weights.pieces import Piece


class DeltaTensors(NamedTuple):
    """This rank's parts of the weights that every delta net has."""

    convolution: list[Piece]  # those of the queries, the keys and the values
    log_decays: Piece
    step_biases: Piece
    norm: str  # this and the next are modules' names
    out: str


class _HeadPieces(NamedTuple):
    """Cuts this rank's key heads out of a layer's tensors."""

    layer: str
    heads: int
    local: range

    def of_parts(self, tensor: str, head_sizes: list[int], *other_dimensions: int) -> list[Piece]:
        """Return this rank's heads of each of the parts that lie one after another in a tensor."""
        shape = self.heads * sum(head_sizes), *other_dimensions
        pieces = []
        for index, size in enumerate(head_sizes):
            start = self.heads * sum(head_sizes[:index])
            outputs = range(start + self.local.start * size, start + self.local.stop * size)
            pieces.append(Piece(f"{self.layer}.{tensor}", shape, (outputs,)))
        return pieces

    def of(self, tensor: str, head_size: int, *other_dimensions: int) -> Piece:
        return self.of_parts(tensor, [head_size], *other_dimensions)[0]


class QwenProjections:
    """Every input is a projection of the hidden state."""

    def __init__(
        self, build: Builder, name: str, hidden: int, spec: DeltaSpec, heads: int, local: range, by_head: bool
    ) -> None:
        group = spec.group
        cut = _HeadPieces(name, heads, local)
        # What each key head has of the queries, keys, values and gates, and then of the rates and steps.
        self._wide_sizes = [spec.key_size, spec.key_size, group * spec.value_size, group * spec.value_size]
        self._narrow_sizes = [group, group]
        self._by_head = by_head
        self._heads = len(local)
        *channel_sizes, gate_size = self._wide_sizes
        if by_head:
            wide = [cut.of("in_proj_qkvz.weight", sum(self._wide_sizes), hidden)]
            narrow = [cut.of("in_proj_ba.weight", 2 * group, hidden)]
        else:
            wide = cut.of_parts("in_proj_qkv.weight", channel_sizes, hidden)
            wide.append(cut.of("in_proj_z.weight", gate_size, hidden))
            narrow = [cut.of("in_proj_b.weight", group, hidden), cut.of("in_proj_a.weight", group, hidden)]
        # Quantized checkpoints leave the narrow projections plain, and those then need a matmul of their own.
        if build.is_quantized(wide[0]) or build.is_quantized(narrow[0]):
            self._matrices = [build.matrix(*wide), build.matrix(*narrow)]
        else:
            self._matrices = [build.matrix(*wide, *narrow)]
        self.outputs = len(local) * (sum(self._wide_sizes) + 2 * group)  # for each token
        self.tensors = DeltaTensors(
            convolution=cut.of_parts("conv1d.weight", channel_sizes, 1, spec.conv_width),
            log_decays=cut.of("A_log", group),
            step_biases=cut.of("dt_bias", group),
            norm=f"{name}.norm",
            out=f"{name}.out_proj",
        )

    def __call__(self, x: Tensor) -> DeltaInputs:
        heads = self._heads
        products = [matrix.multiply(x) for matrix in self._matrices]
        if len(products) == 1:
            products = list(products[0].tensor_split([heads * sum(self._wide_sizes)], dim=1))
        parts: list[Tensor] = []
        for product, sizes in zip(products, (self._wide_sizes, self._narrow_sizes), strict=True):
            if self._by_head:
                parts += product.unflatten(1, (heads, -1)).split(sizes, dim=2)
            else:
                parts += [part.unflatten(1, (heads, -1)) for part in product.split([heads * size for size in sizes], 1)]
        return DeltaInputs(*parts)


class _Widening:
    """The matrix after a bottleneck, whose inputs are a few columns of an earlier result."""

    def __init__(self, build: Builder, piece: Piece) -> None:
        self._matrix = build.matrix(piece)
        self._kernels = build.kernels
        self._copies_inputs = build.is_quantized(piece)  # not every library of quantized matmuls reads spaced rows

    def __call__(self, x: Tensor) -> Tensor:
        return self._matrix.multiply(self._kernels.join([x]) if self._copies_inputs else x)


class KimiProjections:
    """The steps, and usually the gates, pass through a bottleneck that is as wide as one head."""

    def __init__(
        self, build: Builder, name: str, hidden: int, spec: DeltaSpec, heads: int, local: range, full_rank_gate: bool
    ) -> None:
        size = spec.key_size
        cut = _HeadPieces(name, heads, local)
        # With `save_original_format=False`, transformers joins the convolutions and nests the decays' weights.
        is_resaved = build.is_stored(f"{name}.conv1d.weight")
        nest = "forget_gate." if is_resaved else ""
        pieces = [cut.of(f"{part}_proj.weight", size, hidden) for part in "qkv"]
        if full_rank_gate:
            pieces.append(cut.of("g_proj.weight", size, hidden))
        else:
            pieces.append(Piece(f"{name}.g_a_proj.weight", (size, hidden)))
        pieces.append(Piece(f"{name}.{nest}f_a_proj.weight", (size, hidden)))
        # Every rank computes all heads' rates. Its own few would leave the rows of the result unaligned.
        pieces.append(Piece(f"{name}.b_proj.weight", (heads, hidden)))
        self._matrix = build.matrix(*pieces)
        self._widths = [piece.local_shape[0] for piece in pieces]
        self._gates = None if full_rank_gate else _Widening(build, cut.of("g_b_proj.weight", size, size))
        self._steps = _Widening(build, cut.of(f"{nest}f_b_proj.weight", size, size))
        self._local = local
        # Projections in several formats are multiplied apart, and for a moment there is a joined copy too.
        copies = 2 if len(self._matrix.specs) > 1 else 1
        self.outputs = copies * sum(self._widths) + len(local) * size * (1 if full_rank_gate else 2)  # for each token
        if is_resaved:
            convolution = cut.of_parts("conv1d.weight", [size] * 3, 1, spec.conv_width)
        else:
            convolution = [cut.of(f"{part}_conv1d.weight", size, 1, spec.conv_width) for part in "qkv"]
        self.tensors = DeltaTensors(
            convolution=convolution,
            log_decays=_kimi_log_decays(build, f"{name}.{nest}A_log", heads, local),
            step_biases=cut.of(f"{nest}dt_bias", size),
            norm=f"{name}.o_norm",
            out=f"{name}.o_proj",
        )

    def __call__(self, x: Tensor) -> DeltaInputs:
        queries, keys, values, gates, steps, rates = self._matrix.multiply(x).split(self._widths, dim=1)
        if self._gates:
            gates = self._gates(gates)
        rates = rates[:, self._local.start : self._local.stop]
        parts = queries, keys, values, gates, rates, self._steps(steps)
        return DeltaInputs(*(part.unflatten(1, (len(self._local), -1)) for part in parts))


def _kimi_log_decays(build: Builder, name: str, heads: int, local: range) -> Piece:
    """Kimi Linear stores them as [1, 1, heads, 1]. Other models have a vector, which may be padded at its end."""
    stored = build.dtypes[name].shape if build.dtypes and name in build.dtypes else ()
    if len(stored) == 1 and stored[0] >= heads:
        return Piece(name, stored, (local,))
    return Piece(name, (1, 1, heads, 1), (range(1), range(1), local))
