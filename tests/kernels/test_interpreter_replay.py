"""The tests' quicker interpreter tells apart the operations that Triton does, and still makes Triton's checks."""

import pytest
import torch

from support.engines import HAS_GPU
from support.interpreter import hasten_interpreter

triton = pytest.importorskip("triton")
tl = triton.language
pytestmark = pytest.mark.skipif(HAS_GPU, reason="a GPU needs no interpreter")


@triton.jit
def _look_alikes(x_pointer, y_pointer, out, SIZE: tl.constexpr):
    lanes = tl.arange(0, SIZE)
    x = tl.load(x_pointer + lanes)
    y = tl.load(y_pointer + lanes)
    tl.store(out + lanes, x * x)
    tl.store(out + SIZE + lanes, x * y)
    tl.store(out + 2 * SIZE + lanes, x * 2)
    tl.store(out + 3 * SIZE + lanes, x * 2.5)
    tl.store(out + 4 * SIZE + lanes, 2 - x)
    tl.store(out + 5 * SIZE + lanes, x - 2)
    tl.store(out + 6 * SIZE + lanes, tl.load(x_pointer + lanes, mask=y > 0, other=7))


def test_operations_that_differ_only_in_their_types_constants_or_data_give_their_own_results():
    hasten_interpreter()
    torch.manual_seed(0)
    for dtype in (torch.int32, torch.float32) * 2:  # The second time, every operation is replayed.
        x, y = (torch.randn(2, 8) * 9).to(dtype)
        out = torch.empty(7, 8)
        _look_alikes[(1,)](x, y, out, 8)
        expected = [x * x, x * y, x * 2, x * 2.5, 2 - x, x - 2, x.where(y > 0, 7)]
        assert out.tolist() == [row.float().tolist() for row in expected]


def test_an_operation_that_triton_refuses_is_refused_every_time():
    hasten_interpreter()
    x = torch.zeros(7, 6)
    for _ in range(2):
        with pytest.raises(triton.runtime.errors.InterpreterError, match="power of 2"):
            _look_alikes[(1,)](x, x, x, 6)
