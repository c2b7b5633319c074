"""What the GPU kernels decide of a model's memory, which a plan has to know without a GPU or Triton."""

import torch

from splitfire.kernels.reference import Kernels


class GpuShapes(Kernels):
    page_size = 64  # one page is one block of keys in the attention kernel
    free_rows = 128
    least_shared = 16
    scratch_bytes = 32 << 20  # few enough to be still in the L2 cache when cuBLAS reads them
    graph_sizes = (1, 2, 4, *range(8, 64, 8), *range(64, 257, 16))
    # A larger step takes the device longer than the host takes to launch it.
    mixed_sizes = (64, 128, 192, 256, 384, 512)

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__(device, dtype)
        self.activation_dtype = self.kv_dtype = dtype
