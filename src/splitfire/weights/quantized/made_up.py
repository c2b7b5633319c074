"""Makes up the tensors of a quantized checkpoint, so that a machine can be checked without the model's weights."""

import math

import torch
from torch import Tensor

from splitfire.checkpoint.quantization import Quantization
from splitfire.weights.pieces import Piece

# The standard deviation of each kind's made-up codes. All but FP8's are spread evenly over their values.
_CODE_DEVIATIONS = {"int4": 4.6, "int8": 74.0, "fp8": 1.0, "mxfp4": 2.9, "nvfp4": 2.9}
_MIDDLE_ZERO_POINTS = {"int4": 0x77777777, "int8": 0x7F7F7F7F}
_E8M0_ONE = 127  # the byte that stands for a scale of 1


def made_up_part(
    piece: Piece, quantization: Quantization, deviation: float, generator: torch.Generator
) -> Tensor | None:
    """Return codes or scales with which the weights have this deviation, or None if the piece is of plain weights."""
    module, _, tensor = piece.name.rpartition(".")
    scheme = quantization.declared_for(module) or quantization
    scale = deviation / _CODE_DEVIATIONS[scheme.kind]
    shape = piece.local_shape
    device = generator.device

    def filled(value: float) -> Tensor:
        return torch.full(shape, value, device=device).to(piece.dtype or torch.float32)

    if tensor.endswith("g_idx"):
        inputs = piece.ranges[-1]
        return (torch.arange(inputs.start, inputs.stop, device=device) // scheme.block[1]).int().expand(shape)
    if tensor.endswith(("qzeros", "zero_point")):
        return torch.full(shape, _MIDDLE_ZERO_POINTS[scheme.kind], dtype=torch.int32, device=device)
    if tensor.endswith("global_scale"):
        return filled(1 / scale)
    if tensor == "scale" or tensor.endswith(("weight_scale", "proj_scale", "scales", "scale_inv", "scale_2")):
        if piece.dtype == torch.uint8:
            return filled(_E8M0_ONE + round(math.log2(scale)))
        return filled(1.0 if piece.dtype else scale)  # NVFP4 has its size in the matrix's factor
    if not piece.dtype:
        return None
    if piece.dtype.is_floating_point:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16).to(piece.dtype)
    codes = torch.randint(256, (*shape, piece.dtype.itemsize), generator=generator, device=device, dtype=torch.uint8)
    return codes.view(piece.dtype)[..., 0]
