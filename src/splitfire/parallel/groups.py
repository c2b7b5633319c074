"""Passes tensors between ranks with torch.distributed: NCCL between GPUs, and gloo between CPUs.

The process groups are made directly, so there is no default group, and a process can be in several workers.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, distributed
from torch.distributed import HashStore, PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.distributed_c10d import AllgatherOptions, AllreduceOptions  # type: ignore[attr-defined]

from splitfire.parallel import exchange
from splitfire.parallel.mesh import Mesh, Replicas
from splitfire.parallel.one_shot import one_shot_all_reduce
from splitfire.parallel.waiting import delay_errors, finish
from splitfire.protocol.layout import Layout
from splitfire.sockets import is_loopback

# This timeout is never what ends a worker, because the ranks' heartbeats and the gateway notice trouble much sooner.
_TIMEOUT = timedelta(hours=1)


class PipelineLinks:
    """A rank's links in the pipeline. Each rank sends to the same rank of the next stage, and the last to the first.

    Each direction has its own group, because on one stream a send would hold up the receive that its peer waits for.
    """

    def __init__(self, incoming: Any, outgoing: Any, device: torch.device) -> None:
        self._incoming = incoming
        self._outgoing = outgoing
        self._device = device
        self._sending: list[Any] = []

    def send(self, *tensors: Tensor) -> None:
        """Wait for the previous message, and start sending this one. Leave its tensors alone until the next call."""
        finish(lambda: self._sending)
        self._sending = delay_errors(
            lambda: [self._outgoing.send([tensor], 1, tag) for tag, tensor in enumerate(tensors)]
        )

    def receive(self, *kinds: tuple[tuple[int, ...], torch.dtype]) -> list[Tensor]:
        """Receive the previous stage's next message, which has one tensor for each (shape, dtype) in `kinds`."""
        tensors = [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in kinds]
        self.receive_into(*tensors)
        return tensors

    def receive_into(self, *tensors: Tensor) -> None:
        """Overwrite the tensors with the previous stage's next message, once the device has done its earlier work."""
        finish(lambda: [self._incoming.recv([tensor], 0, tag) for tag, tensor in enumerate(tensors)])


class Rendezvous(Store):
    """The key-value store in which ranks exchange their addresses. `ask` calls a `StoreServer` on the leader.

    torch's TCPStore is not used, because it lets anyone in and looks each of its clients up in the DNS.

    NCCL's groups call `set` and `get` at their first use. A thread of torch's also calls `check` every second for as
    long as the first group lives, and `set` after an error, so `ask` must serve several threads at once. The other
    methods complete what torch's C++ declares abstract.
    """

    def __init__(self, ask: Callable[..., Any]) -> None:
        super().__init__()
        self._ask = ask

    def set(self, key: str, value: str | bytes) -> None:
        self._ask("set", key, value)

    def get(self, key: str) -> bytes:
        return bytes(self._ask("get", key))

    def check(self, keys: list[str]) -> bool:
        return bool(self._ask("check", keys))

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        self._ask("wait", keys, (_TIMEOUT if timeout is None else timeout).total_seconds())

    def add(self, key: str, value: int) -> int:
        return int(self._ask("add", key, value))

    def compare_set(self, key: str, expected_value: str | bytes, desired_value: str | bytes) -> bytes:
        return bytes(self._ask("compare_set", key, expected_value, desired_value))

    def delete_key(self, key: str) -> bool:
        return bool(self._ask("delete_key", key))

    def num_keys(self) -> int:
        return int(self._ask("num_keys"))

    def clone(self) -> "Rendezvous":
        return self

    # torch's C++ looks these two up under its own names.
    deleteKey = delete_key
    getNumKeys = num_keys


class StoreServer:
    """The leader's store, with methods that take and return plain data."""

    def __init__(self) -> None:
        self.store = HashStore()
        self.store.set_timeout(_TIMEOUT)
        self.set = self.store.set
        self.get = self.store.get
        self.check = self.store.check
        self.add = self.store.add
        self.compare_set = self.store.compare_set
        self.delete_key = self.store.delete_key
        self.num_keys = self.store.num_keys

    def wait(self, keys: list[str], seconds: float) -> None:
        self.store.wait(keys, timedelta(seconds=seconds))


def prepare_nccl(host: str, rank: int, shares_a_gpu: bool) -> None:
    """Set NCCL's environment variables. Call this before any group is made.

    `host` is this rank's address. The operator's own settings take precedence.
    """
    # Connect at once. Otherwise NCCL would take memory at the first large step, when KV has already taken it.
    os.environ.setdefault("NCCL_RUNTIME_CONNECT", "0")
    # With graph registration, a rank whose capture fails would leave the other ranks waiting.
    os.environ.setdefault("NCCL_GRAPH_REGISTER", "0")
    if is_loopback(host):
        os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    if shares_a_gpu:  # NCCL refuses ranks that share a GPU, unless they seem to be on different machines
        os.environ["NCCL_HOSTID"] = f"splitfire-{rank}"
        os.environ.setdefault("NCCL_IB_DISABLE", "1")


def connect(
    store: Store, name: str, layout: Layout, rank: int, device: torch.device, host: str
) -> tuple[Mesh, PipelineLinks | None]:
    """Make this rank's process groups, and return its mesh and, with several stages, its pipeline links.

    Every rank calls this with the same `name`, and keeps `store` for as long as it uses the result.
    """

    def make_group(group_name: str, group_rank: int, size: int) -> Any:
        group_store = PrefixStore(f"{name}/{group_name}", store)
        if device.type == "cuda":
            nccl: Any = distributed.ProcessGroupNCCL
            return nccl(group_store, group_rank, size, timeout=_TIMEOUT)
        gloo: Any = distributed.ProcessGroupGloo
        options = gloo._Options()
        options._devices = [_shared_device(gloo, host)]
        options._threads = 1
        options._timeout = _TIMEOUT
        return delay_errors(lambda: gloo(group_store, group_rank, size, options))

    stage = layout.stage_of(rank)
    replica = layout.replica_of(rank)
    lane = rank % layout.width  # the rank's index among those that slice its layers
    on_gpu = device.type == "cuda"
    reduce = _nccl_reduce if on_gpu else _gloo_reduce
    gather_segments = exchange.nccl_all_gather if on_gpu else exchange.gloo_all_gather
    mesh = Mesh(lane, layout.width, layout.expert_groups)
    pipeline = None
    if layout.width > 1:
        group_name = f"stage {stage} of replica {replica}"
        group = make_group(group_name, lane, layout.width)
        gather = _nccl_gather if on_gpu else _gloo_gather
        mesh = replace(
            mesh,
            all_reduce=partial(reduce, group),
            all_gather=partial(gather, group),
            all_gather_rows=partial(_gather_rows, partial(gather_segments, group), lane),
        )
        if on_gpu:
            own_name = f"{name}/{group_name}/one shot"
            one_shot = one_shot_all_reduce(mesh, group, PrefixStore(own_name, store), own_name, device, host)
            mesh = replace(mesh, all_reduce=one_shot or mesh.all_reduce)
    if layout.dp > 1:
        group = make_group(f"lane {lane} of stage {stage}", replica, layout.dp)
        replicas = Replicas(
            rank=replica,
            size=layout.dp,
            all_reduce=partial(reduce, group),
            all_gather=partial(gather_segments, group),
            reduce_scatter=partial(exchange.nccl_reduce_scatter if on_gpu else exchange.gloo_reduce_scatter, group),
        )
        mesh = replace(mesh, replicas=replicas)
    if layout.pp > 1:
        # A link is a group of two, in which the sender is rank 0 and the receiver is rank 1. All stages make their
        # links in the same order, because gloo waits here for the other end.
        previous_stage = (stage - 1) % layout.pp
        links = sorted([(stage, 0), (previous_stage, 1)])
        groups = {end: make_group(f"lane {lane} of replica {replica} from {sender}", end, 2) for sender, end in links}
        pipeline = PipelineLinks(incoming=groups[1], outgoing=groups[0], device=device)
    return mesh, pipeline


@cache
def _shared_device(gloo: Any, host: str) -> Any:
    """Return the device that all of this process's gloo groups share. Each device's thread wakes every 10 ms."""
    return gloo.create_device(hostname=host)


def try_links(mesh: Mesh, pipeline: PipelineLinks | None, is_last: bool, device: torch.device) -> None:
    """Use every group once. NCCL connects and takes its memory at a group's first use, which should precede loading."""
    probe = torch.zeros(1, device=device)
    mesh.sum_over_stage(probe)
    mesh.all_gather(probe)
    if pipeline and is_last:
        pipeline.send(probe)
    if pipeline:
        pipeline.receive((probe.shape, probe.dtype))
    if pipeline and not is_last:
        pipeline.send(probe)


def _gather_rows(all_gather: Callable[[Sequence[int], Tensor, Tensor], None], rank: int, rows: Tensor) -> None:
    all_gather([1] * len(rows), rows[rank : rank + 1], rows)


def _nccl_reduce(group: Any, partial_sum: Tensor) -> None:
    options: Any = AllreduceOptions()
    options.asyncOp = False  # on the caller's stream
    finish(lambda: [group.allreduce([partial_sum], options)])


def _nccl_gather(group: Any, local: Tensor) -> Tensor:
    """Return every rank's tensor, stacked.

    This uses a private call, because the public `allgather` fills a list of outputs by copying from its own buffer.
    """
    options: Any = AllgatherOptions()
    options.asyncOp = False  # on the caller's stream
    gathered = local.new_empty((group.size(), *local.shape))
    finish(lambda: [group._allgather_base(gathered.view(-1), local.contiguous().view(-1), options)])
    return gathered


def _gloo_reduce(group: Any, partial_sum: Tensor) -> None:
    """Sum the tensor over the ranks, in place. Every rank adds in the same order, so all ranks get the same bits."""
    partial_sum.copy_(_gloo_gather(group, partial_sum).sum(dim=0))


def _gloo_gather(group: Any, local: Tensor) -> Tensor:
    """Return every rank's tensor, stacked."""
    gathered: Tensor = local.new_empty((group.size(), *local.shape))
    exchange.gloo_all_gather(group, [1] * len(gathered), local[None], gathered)
    return gathered
