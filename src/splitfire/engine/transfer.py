"""Moves small arrays to and from the device without ever making the host wait for it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor


def upload(device: torch.device, *arrays: ArrayLike) -> list[Tensor]:
    """Send float32 arrays as they are and all others as int32, in one copy."""
    parts = [_four_bytes_each(array) for array in arrays]
    if device.type == "cpu":
        return [torch.from_numpy(part) for part in parts]
    # Triton compiles a kernel again for a pointer that is not a multiple of 16 bytes.
    starts = np.cumsum([0, *(-(-part.size // 4) * 4 for part in parts)]).tolist()
    staging = torch.empty(starts[-1], dtype=torch.int32, pin_memory=device.type == "cuda")
    words = staging.numpy()
    for part, start in zip(parts, starts, strict=False):
        words[start : start + part.size] = part.reshape(-1).view(np.int32)
    sent = staging.to(device, non_blocking=True)  # torch keeps a pinned buffer until its copy has run
    return [
        sent[start : start + part.size]
        .view(torch.float32 if part.dtype == np.float32 else torch.int32)
        .view(part.shape)
        for part, start in zip(parts, starts, strict=False)
    ]


class Download:
    """Tensors on their way to the host."""

    def __init__(self, device: torch.device, tensors: list[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True) for tensor in tensors]
        self._arrival = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def wait(self) -> list[Any]:
        """Each tensor as a list. This is the one place where the host waits, and not for any later step."""
        if self._arrival:
            self._arrival.synchronize()
        return [copy.tolist() for copy in self._copies]


def _four_bytes_each(array: ArrayLike) -> NDArray[Any]:
    is_float = isinstance(array, np.ndarray) and array.dtype == np.float32
    return np.ascontiguousarray(array, dtype=np.float32 if is_float else np.int32)
