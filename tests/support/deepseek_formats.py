"""Makes random weights in the formats of DeepSeek V4 and V4.1. Their values are those that transformers decodes."""

import math

import torch
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from splitfire.sizes import cdiv

BLOCK = 32


def published_section():
    return {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [BLOCK, BLOCK],
        "scale_fmt": "ue8m0",
        "expert_dtype": "fp4",
    }


def uniform(*shape):
    """Return values with a deviation of about 1. Unlike normal ones, a seed gives the same bits on every processor."""
    return (torch.rand(shape) - 0.5) * 3.5


def fp8_weight(stored, module, shape, block_outputs=BLOCK):
    """Add a module's codes and scales to `stored`, and return their values, which about preserve variance."""
    codes = (uniform(*shape) * 16).to(torch.float8_e4m3fn)
    return _store(stored, module, codes, (cdiv(shape[0], block_outputs), cdiv(shape[1], BLOCK)), 16 * shape[1] ** 0.5)


def fp4_weight(stored, module, shape):
    outputs, inputs = shape
    codes = torch.randint(-128, 128, (outputs, inputs // 2), dtype=torch.int8)
    return _store(stored, module, codes, (outputs, inputs // BLOCK), 3 * inputs**0.5)


def _store(stored, module, codes, scales_shape, gain):
    exponents = torch.randint(-1, 2, scales_shape) + 127 - round(math.log2(gain))
    scales = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)
    stored[f"{module}.weight"] = codes
    stored[f"{module}.scale"] = scales
    return Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
