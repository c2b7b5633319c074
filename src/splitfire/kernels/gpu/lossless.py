"""The backend for lossless weights: it decodes them inside the matmul for few rows, and before cuBLAS for many."""

import contextlib

import torch
from torch import Tensor

from splitfire.kernels.backend import Precision
from splitfire.kernels.batch import LosslessMatrix, Routes
from splitfire.kernels.gpu import launch, lossless_kernels
from splitfire.kernels.gpu.shapes import SCRATCH_BYTES
from splitfire.kernels.gpu.tiles import Card
from splitfire.kernels.reference.lossless import compress
from splitfire.kernels.reference.matmul import LosslessMatmul


class TritonLossless(LosslessMatmul):
    name = "triton"
    reads_on_host = False
    # With more rows than this, the weights are decoded first and cuBLAS multiplies them. Decoding takes about as long
    # as cuBLAS needs for 200 rows.
    fused_rows = 256
    scratch_bytes = SCRATCH_BYTES

    def __init__(self, precision: Precision, card: Card) -> None:
        super().__init__(precision)
        self._card = card
        self._primed: set[tuple[int, int]] = set()

    def compress(self, weights: Tensor, words: Tensor, bases: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        """Code the weights, unless most of some output's non-zero weights are outliers.

        The fused kernels round an outlier's product as coarsely as the base's product. That is harmless only if most
        weights are larger than the base.
        """
        outliers = compress(weights, words, bases)
        zeros = (weights == 0).sum(dim=1)
        nonzero_outliers = outliers[0] - zeros
        nonzero_weights = weights.shape[1] - zeros
        if (2 * nonzero_outliers > nonzero_weights).any():
            return None
        return outliers

    def prime(self, matrix: LosslessMatrix) -> None:
        shape = matrix.outputs, matrix.inputs
        has_experts = len(matrix.words) != matrix.outputs
        if self.precision.device.type == "cpu" or has_experts or shape in self._primed:
            return
        self._primed.add(shape)
        for mode in (launch.compiling, contextlib.nullcontext):
            with mode():
                for rows in (1, 2, self.fused_rows + 1):
                    self.linear(self.allocate((rows, matrix.inputs), self.precision.activation), matrix)

    def linear(
        self, x: Tensor, matrix: LosslessMatrix, routes: Routes | None = None, bias: Tensor | None = None
    ) -> Tensor:
        if routes:
            return lossless_kernels.fused_linear(x, matrix, routes, self._card, bias)
        if len(x) <= self.fused_rows:
            out = lossless_kernels.fused_linear(x, matrix, None, self._card)
        else:
            out = x.new_empty((len(x), matrix.outputs))
            # Decode as many outputs at a time as fit the scratch memory, in multiples of 256 if that many fit.
            fitting = self.scratch_bytes // x.itemsize // matrix.inputs
            count = fitting - fitting % 256 if fitting >= 256 else max(1, fitting)
            for first in range(0, matrix.outputs, count):
                outputs = range(first, min(first + count, matrix.outputs))
                torch.mm(x, lossless_kernels.decompress(matrix, outputs, x.dtype).T, out=out[:, first : outputs.stop])
        return out if bias is None else out.add_(bias)

    def _decode_rows(self, matrix: LosslessMatrix, rows: Tensor) -> Tensor:
        return lossless_kernels.decompress(matrix, rows, self.precision.activation)
