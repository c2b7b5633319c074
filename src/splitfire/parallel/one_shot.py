"""Sums small tensors over GPUs in one kernel, through torch's symmetric memory.

Each GPU reads all the others' values over NVLink and adds them in the order of the ranks, so all get the same bits.
That saves most of NCCL's latency, but moves more bytes, so large tensors stay with NCCL.
"""

import importlib
import logging
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed import Store  # type: ignore[attr-defined]

from splitfire.errors import first_line
from splitfire.parallel.mesh import Mesh

log = logging.getLogger(__name__)

_MAX_RANKS = 8
_READ_BYTES = 2 << 20  # the most that one GPU reads from all ranks' tensors together
_ALIGNMENT = 16  # bytes; the kernel needs the same alignment on every rank, so nothing less is ever given to it
_DTYPES = (torch.bfloat16, torch.float32)
_NAMED_GROUPS: list[Any] = []  # torch's registry holds only weak references


class OneShotAllReduce:
    """An all-reduce that hands the tensors that the one-shot kernel should not take to `fallback`."""

    def __init__(self, buffer: Tensor, group_name: str, fallback: Callable[[Tensor], None]) -> None:
        self._buffer = buffer  # bytes of symmetric memory
        self._group_name = group_name
        self._fallback = fallback

    def __call__(self, partial_sum: Tensor) -> None:
        size = partial_sum.nbytes
        if partial_sum.dtype not in _DTYPES or size > len(self._buffer) or size % _ALIGNMENT:
            self._fallback(partial_sum)
            return
        # Every rank has to take the same path, so the choice above must not depend on a tensor's address or strides.
        is_usable = partial_sum.is_contiguous() and not partial_sum.storage_offset() * partial_sum.itemsize % _ALIGNMENT
        values = partial_sum if is_usable else partial_sum.clone(memory_format=torch.contiguous_format)
        shared = self._buffer[:size].view(values.dtype).view(values.shape)
        torch.ops.symm_mem.one_shot_all_reduce_copy_out(shared, values, "sum", self._group_name, values)
        if not is_usable:
            partial_sum.copy_(values)


def one_shot_all_reduce(
    mesh: Mesh, group: Any, store: Store, name: str, device: torch.device, host: str
) -> OneShotAllReduce | None:
    """Return a one-shot all-reduce for the mesh's ranks, or None unless it works on all of them.

    `group` is their NCCL group, and `host` is this rank's address. Every rank has to make this call.
    """

    buffer = torch.empty(0)

    def works_everywhere(attempt: Callable[[], bool]) -> bool:
        try:
            works = attempt()
        except (AttributeError, ImportError, RuntimeError, TypeError) as error:
            log.info("The one-shot all-reduce is not used: %s", first_line(error))
            works = False
        return mesh.all_agree(works, device)

    def allocate() -> bool:
        nonlocal buffer
        symmetric_memory = importlib.import_module("torch.distributed._symmetric_memory")
        if not _has_nvswitch(device):
            return False
        register_group(group, store, name, device)
        buffer = symmetric_memory.empty(_READ_BYTES // mesh.size, dtype=torch.uint8, device=device)
        return True

    def connect() -> bool:
        """Map the other ranks' buffers. torch refuses this, on every rank, if two ranks share a GPU."""
        return importlib.import_module("torch.distributed._symmetric_memory").rendezvous(buffer, name) is not None

    store.set(f"host {mesh.rank}", host)
    hosts = {store.get(f"host {rank}") for rank in range(mesh.size)}
    if mesh.size > _MAX_RANKS or len(hosts) > 1 or not torch.cuda.is_available():
        return None
    if not works_everywhere(allocate) or not works_everywhere(connect):
        return None
    all_reduce = OneShotAllReduce(buffer, name, mesh.all_reduce)
    return all_reduce if works_everywhere(partial(_sums_correctly, all_reduce, mesh, device)) else None


def register_group(group: Any, store: Store, name: str, device: torch.device) -> None:
    """Give a bare NCCL group the name by which symmetric memory finds its rank, its size and its store."""
    c10d: Any = torch._C._distributed_c10d
    named = c10d.ProcessGroup(store, group.rank(), group.size())
    kind = c10d.ProcessGroup.BackendType.NCCL
    named._set_default_backend(kind)
    named._register_backend(device, kind, group)
    named._set_group_name(name)
    c10d._register_process_group(name, named)
    c10d._SymmetricMemory.set_group_info(name, group.rank(), group.size(), store)  # older releases look here
    _NAMED_GROUPS.append(named)


def _has_nvswitch(device: torch.device) -> bool:
    """The kernel's signals need NVLink between every two GPUs. Only a switch that gives that has multicast."""
    c10d: Any = torch._C._distributed_c10d
    return bool(c10d._SymmetricMemory.has_multicast_support(torch._C._autograd.DeviceType.CUDA, device.index))


def _sums_correctly(all_reduce: OneShotAllReduce, mesh: Mesh, device: torch.device) -> bool:
    """Check with small integers, whose sums are exact in each dtype."""
    is_correct = True
    for dtype in _DTYPES:
        values = (torch.arange(4096, device=device) % 17 + mesh.rank).to(dtype)
        expected = mesh.all_gather(values).sum(dim=0)
        all_reduce(values)
        is_correct &= torch.equal(values, expected)
    return is_correct
