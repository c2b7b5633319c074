"""Holds quantized weights, with a class for each format. The codes stay packed, and are decoded inside the matmul."""

from splitfire.weights.quantized.base import Quantized

__all__ = ["Quantized"]
