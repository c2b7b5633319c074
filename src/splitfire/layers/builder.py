"""What a layer is given to build itself with: kernels, the mesh and weight formats."""

from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from splitfire.checkpoint.config import RopeConfig
from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.quantization import Quantization
from splitfire.kernels.base import Kernels
from splitfire.kernels.specs import MatmulSpec, Spec
from splitfire.layers.collectives import Collectives
from splitfire.layers.rope import Rope
from splitfire.parallel.mesh import Mesh
from splitfire.weights.formats import (
    Convert,
    DecodedDense,
    DecodedMatrix,
    Dense,
    ExpertTable,
    Matrix,
    Ones,
    Scalar,
    SideBySide,
    Vector,
    Weight,
    WeightFormat,
)
from splitfire.weights.lossless import Lossless
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.choose import QuantizedFormat, format_of

W = TypeVar("W", bound=Weight)
M = TypeVar("M", bound=Matrix)
S = TypeVar("S", bound=Spec)


@dataclass
class Builder:
    """Collects the weights that layers declare. Nothing is allocated until they are loaded."""

    kernels: Kernels
    mesh: Mesh = field(default_factory=Mesh)
    quantization: Quantization | None = None
    lossless: bool = False  # whether matrices that are not quantized are held in the 12-bit code
    dtypes: TensorTypes | None = None  # each stored tensor's dtype and shape, unless there is only a config
    folder: Path | None = None  # the checkpoint's, unless there is only a config
    weights: list[Weight] = field(default_factory=list)
    specs: list[Spec] = field(default_factory=list)  # every operation that the layers use, at each of its shapes
    matrices: dict[MatmulSpec, Matrix] = field(default_factory=dict)  # a layer's matrix for each distinct shape
    ropes: dict[tuple[RopeConfig, int], Rope] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.collectives = Collectives(self.kernels, self.mesh)

    def for_head(self, **changes: Any) -> "Builder":
        """Return a builder for a draft head, which has its own weights and shares all else with the model."""
        build = replace(self, weights=[], **changes)
        build.collectives = self.collectives
        return build

    def scratch(self) -> "Builder":
        """Return a builder for layers that are only looked at, and never loaded."""
        return Builder(self.kernels, self.mesh, self.quantization, self.lossless, self.dtypes)

    def needs(self, spec: S) -> S:
        """Record that the model uses an operation at this shape, so that a backend is chosen and checked for it."""
        if spec not in self.specs:
            self.specs.append(spec)
        return spec

    def is_stored(self, name: str) -> bool:
        """Return whether the checkpoint is known to have a tensor of this name."""
        return self.dtypes is not None and name in self.dtypes

    def has(self, piece: Piece, *, assumed: bool) -> bool:
        """Tell whether the checkpoint has the piece's tensor in any format. With only a config, that is `assumed`."""
        return assumed if self.dtypes is None else piece.name in self.dtypes or self.is_quantized(piece)

    def is_quantized(self, piece: Piece) -> bool:
        return self._quantized_format(piece) is not None

    def input_granule(self, piece: Piece) -> int:
        """Return the number of inputs that must stay together when ranks divide the piece's inputs."""
        quantized = self._quantized_format(piece)
        return quantized.matrix_class.input_granule if quantized else 1

    def rope(self, config: RopeConfig, head_size: int) -> Rope:
        """Return the table of angles that all layers with this rope share."""
        return self.ropes.setdefault((config, head_size), Rope(config, head_size))

    def matrix(self, *pieces: Piece, biased_experts: bool = False) -> Matrix:
        """Declare a matrix whose outputs are those of the pieces, one after another.

        With `biased_experts`, its backend is also checked with a bias for each expert.
        """
        parts = [self._one_matrix(list(run), biased_experts) for _, run in groupby(pieces, self._quantized_format)]
        return parts[0] if len(parts) == 1 else SideBySide(parts, self.kernels)

    def table(self, piece: Piece) -> Dense | Lossless:
        """Declare an embedding or an output head."""
        if self.lossless and not self._is_stored_quantized(piece):
            return self._keep_matrix(Lossless([piece], self.kernels))
        return self.dense(piece)

    def router(self, piece: Piece) -> Dense:
        """Declare the matrix that scores the experts, which is never held quantized or compressed."""
        return self.dense(piece)

    def plain(self, piece: Piece) -> DecodedMatrix:
        """Declare a matrix that the layer reads as an ordinary tensor, whatever its format in the checkpoint."""
        return self.keep(DecodedMatrix(piece, self._format(piece), self.kernels))

    def vector(self, *pieces: Piece, exact: bool = False, convert: Convert | None = None) -> Vector:
        return self.keep(Vector(list(pieces), self.kernels, exact, convert))

    def expert_table(self, name: str, shape: tuple[int, int], experts: int) -> ExpertTable:
        return self.keep(ExpertTable(name, shape, experts, self.kernels))

    def scalar(self, name: str) -> Scalar:
        return self.keep(Scalar(name))

    def ones(self, size: int) -> Ones:
        return self.keep(Ones(size, self.kernels))

    def keep(self, weight: W) -> W:
        """Declare a weight of any kind."""
        self.weights.append(weight)
        return weight

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Add up the partial sums of all ranks and return the total. `partial_sum` may be overwritten."""
        return self.collectives.all_reduce(partial_sum)

    def _one_matrix(self, pieces: list[Piece], biased_experts: bool) -> Matrix:
        """Declare a matrix whose pieces are all in one format."""
        checkpoint_format = self._format(pieces[0])
        weight_format = Lossless if self.lossless and checkpoint_format is Dense else checkpoint_format
        matrix: Matrix = weight_format(pieces, self.kernels)
        matrix.specs = [replace(spec, biased=biased_experts) for spec in matrix.specs]
        self.matrices.setdefault(matrix.specs[0], matrix)
        return self._keep_matrix(matrix)

    def dense(self, piece: Piece) -> Dense:
        """Declare a matrix that is held as plain numbers, even if the checkpoint has quantized it."""
        if self._is_stored_quantized(piece):
            return self._keep_matrix(DecodedDense(piece, self._format(piece), self.kernels))
        return self._keep_matrix(Dense([piece], self.kernels))

    def _is_stored_quantized(self, piece: Piece) -> bool:
        return self.dtypes is not None and self.is_quantized(piece)

    def _keep_matrix(self, matrix: M) -> M:
        for spec in matrix.specs:
            self.needs(spec)
        return self.keep(matrix)

    def _format(self, piece: Piece) -> WeightFormat:
        """Return the format in which the checkpoint stores the piece."""
        quantized = self._quantized_format(piece)
        return partial(quantized.declare, stored=self.dtypes) if quantized else Dense

    def _quantized_format(self, piece: Piece) -> QuantizedFormat | None:
        return format_of(piece.name.format(0), self.quantization, self.dtypes)
