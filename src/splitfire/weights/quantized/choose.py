"""Decides in which quantized format, if any, a checkpoint stores a weight."""

from typing import NamedTuple

from msgspec.structs import replace

from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.quantization import PER_CHANNEL, PER_TENSOR, Quantization
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.base import Quantized
from splitfire.weights.quantized.fp4 import Mxfp4, Mxfp4Beside, Mxfp4Blocks, Nvfp4, Nvfp4Packed
from splitfire.weights.quantized.fp8 import Fp8, Fp8Block, Fp8Channel, Fp8Tensor
from splitfire.weights.quantized.integers import Awq, Gptq, PackedIntegers, PlainInt8

_FP8_CLASSES: dict[tuple[int, int], type[Quantized]] = {PER_TENSOR: Fp8Tensor, PER_CHANNEL: Fp8Channel}
# The classes that may hold each method's kinds of weights, other than FP8.
_CLASSES: dict[tuple[str, str], list[type[Quantized]]] = {
    ("awq", "int4"): [Awq],
    ("gptq", "int4"): [Gptq],
    ("gptq", "int8"): [Gptq],
    ("compressed-tensors", "int4"): [PackedIntegers],
    ("compressed-tensors", "int8"): [PackedIntegers, PlainInt8],
    ("compressed-tensors", "mxfp4"): [Mxfp4],
    ("compressed-tensors", "nvfp4"): [Nvfp4Packed],
    ("fp8", "mxfp4"): [Mxfp4Beside],
    ("modelopt", "nvfp4"): [Nvfp4],
    ("mxfp4", "mxfp4"): [Mxfp4Blocks],
}


class QuantizedFormat(NamedTuple):
    """A class of quantized matrices with its settings. Weights whose formats are equal can be joined as one matrix."""

    matrix_class: type[Quantized]
    scheme: Quantization  # without its lists of modules

    def declare(self, pieces: list[Piece], kernels: Kernels, stored: TensorTypes | None) -> Quantized:
        return self.matrix_class(pieces, kernels, self.scheme, stored)


def format_of(weight: str, quantization: Quantization | None, stored: TensorTypes | None) -> QuantizedFormat | None:
    """Return the format of the weight with this name, or None if it is not quantized.

    The stored tensors decide, since a config's lists of modules are often incomplete, and each tool reads them in its
    own way. `stored` is None if there is only a config.
    """
    if not quantization:
        if stored and weight not in stored and Gptq.is_stored(weight, stored):
            raise SplitfireError(f"the weight {weight} is in AWQ or GPTQ, but config.json does not declare that")
        return None
    module = weight.removesuffix(".weight")
    if stored is None:
        declared = quantization.declared_for(module)
        return _formats(declared)[0] if declared else None
    fitting = []
    for scheme in quantization.schemes:
        for candidate in _formats(scheme):
            if candidate.matrix_class.is_stored(weight, stored):
                if scheme.is_aimed_at(module):
                    return candidate
                fitting.append(candidate)
    if len(set(fitting)) > 1:
        raise SplitfireError(f"the weight {weight} is quantized, but quantization_config does not say by which group")
    if fitting:
        return fitting[0]
    # FP8 codes that were saved in a wider dtype still need their scales. Calling them quantized has them refused.
    if Fp8.scale_name(weight, stored) in stored and (declared := quantization.declared_for(module)):
        return _formats(declared)[0]
    return None


def _formats(scheme: Quantization) -> list[QuantizedFormat]:
    classes = _CLASSES.get((scheme.method, scheme.kind)) or [_FP8_CLASSES.get(scheme.block, Fp8Block)]
    settings = replace(scheme, skipped=(), targets=(), overrides=())
    return [QuantizedFormat(matrix_class, settings) for matrix_class in classes]
