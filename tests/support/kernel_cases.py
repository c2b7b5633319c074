"""The kernels that are tested against the float64 reference, and the tolerance that they are held to."""

import pytest
import torch

from splitfire.kernels.base import Kernels

from support.engines import CPU, TRITON_HALF

BUILDS = ["portable", "avx2", "avx512"]
CPU_CASES = [(build, dtype) for build in BUILDS for dtype in (torch.bfloat16, torch.float16, torch.float32)]
FAST = [("triton", TRITON_HALF), ("triton", torch.float32), *(case for case in CPU_CASES if case[1] != torch.float16)]
each_fast = pytest.mark.parametrize(("name", "dtype"), FAST, ids=str)
each_backend = pytest.mark.parametrize("name", ["triton", *BUILDS])
EXACT = Kernels(CPU, torch.float64)


def randn(kernels, *shape):
    return torch.randn(shape).to(kernels.device, kernels.activation_dtype)


def exact(tensor):
    return None if tensor is None else tensor.to(CPU, torch.float64, copy=True)


def assert_close(actual, expected, dtype):
    tolerance = max(2e-5, 4 * torch.finfo(dtype).eps)
    torch.testing.assert_close(exact(actual), expected, atol=tolerance, rtol=tolerance)
