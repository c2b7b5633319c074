"""The collectives of data parallelism and the one-shot all-reduce, as far as they can be checked without GPUs."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from threading import Barrier
from types import SimpleNamespace

import pytest
import torch
from torch import distributed

from splitfire.parallel import exchange, groups, one_shot
from splitfire.parallel.mesh import Mesh

CPU = torch.device("cpu")


def on_two_ranks(work):
    """Run `work(group, store)` on two threads. gloo stands in for NCCL: both inherit their methods from one class."""
    store = distributed.HashStore()

    def run_rank(rank):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        return work(distributed.ProcessGroupGloo(store, rank, 2, options), store)

    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(run_rank, range(2)))


def test_nccls_exchange_of_equal_segments_fits_torchs_bindings():
    tokens = torch.arange(24.0).view(6, 4)

    def work(group, _):
        gathered = torch.zeros(6, 4)
        exchange.nccl_all_gather(group, (3, 3), tokens.chunk(2)[group.rank()], gathered)
        assert torch.equal(gathered, tokens)
        gathered *= 1 + group.rank()
        exchange.nccl_reduce_scatter(group, (3, 3), gathered)
        return gathered.chunk(2)[group.rank()]

    assert torch.equal(torch.cat(on_two_ranks(work)), 3 * tokens)


def test_nccls_exchange_of_unequal_segments_fits_torchs_bindings():
    """gloo refuses unequal segments only after the bindings have accepted the arguments, so equal ones are compared."""
    tokens = torch.arange(20.0).view(5, 4)

    def work(group, _):
        def trimmed(method):
            def call(outputs, inputs, options):
                calls.append(
                    [
                        [len(tensor) for tensor in each]
                        for each in (outputs, inputs)
                        if isinstance(each[0], torch.Tensor)
                    ]
                )
                lists = [
                    [[segment[:2] for segment in each[0]]] if isinstance(each[0], list) else [each[0][:2]]
                    for each in (outputs, inputs)
                ]
                return method(*lists, options)

            return call

        calls = []
        nccl = SimpleNamespace(
            rank=group.rank, allgather=trimmed(group.allgather), reduce_scatter=trimmed(group.reduce_scatter)
        )
        gathered = torch.zeros(5, 4)
        exchange.nccl_all_gather(nccl, (2, 3), tokens.split((2, 3))[group.rank()], gathered)
        assert torch.equal(gathered[:4], tokens[:4])
        exchange.nccl_reduce_scatter(nccl, (2, 3), gathered)
        assert calls == [[[2 + group.rank()]]] * 2
        return gathered.split((2, 3))[group.rank()][:2]

    assert torch.equal(torch.cat(on_two_ranks(work)), 2 * tokens[:4])


class PretendNvSwitch:
    """Symmetric memory for ranks that are threads. Its kernel takes what torch's own schema and checks allow."""

    def __init__(self, monkeypatch, fault=None):
        import torch.distributed._symmetric_memory as symmetric_memory

        schema = torch.ops.symm_mem.one_shot_all_reduce_copy_out.default._schema
        assert [argument.name for argument in schema.arguments] == [
            "symm_buffer",
            "local_input",
            "reduce_op",
            "group_name",
            "out",
        ]
        self.sizes = []
        self._fault = fault
        self._barrier = Barrier(2, timeout=60)
        self._buffers = {}
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(one_shot, "_has_nvswitch", lambda _: True)
        monkeypatch.setattr(symmetric_memory, "empty", torch.empty)
        monkeypatch.setattr(symmetric_memory, "rendezvous", self._rendezvous)
        monkeypatch.setattr(torch.ops.symm_mem, "one_shot_all_reduce_copy_out", self._reduce)

    def _rendezvous(self, buffer, name):
        group = torch._C._distributed_c10d._resolve_process_group(name)
        assert (group.group_name, group.size()) == (name, 2)
        if self._fault == "refuses" and group.rank():
            raise RuntimeError("overlapping devices")
        return group

    def _reduce(self, shared, local, operation, name, out):
        assert operation == "sum" and shared.shape == out.shape and local.dtype in (torch.bfloat16, torch.float32)
        assert all(
            tensor.is_contiguous() and not (tensor.data_ptr() | tensor.nbytes) % 16 for tensor in (shared, local, out)
        )
        self.sizes.append(local.numel())
        self._buffers[torch._C._distributed_c10d._resolve_process_group(name).rank()] = shared.copy_(local)
        self._barrier.wait()
        out.copy_(self._buffers[0] + self._buffers[self._fault != "miscounts"])
        self._barrier.wait()


def connect(group, store, name, host="127.0.0.1"):
    mesh = Mesh(group.rank(), 2, 1, lambda x: groups._gloo_reduce(group, x), lambda x: groups._gloo_gather(group, x))
    # Threads share torch's registry of names, which ranks in their own processes do not.
    return one_shot.one_shot_all_reduce(mesh, group, store, f"{name} {group.rank()}", CPU, host)


def test_small_sums_take_the_one_shot_kernel_and_others_fall_back(monkeypatch):
    switch = PretendNvSwitch(monkeypatch)

    def work(group, store):
        all_reduce = connect(group, store, "sums")
        values = torch.arange(1 << 19) % 50
        for tensor in (
            values[:64].bfloat16().view(2, 32),
            values[:97].float()[group.rank() :][:96].copy_(values[:96]),  # misaligned on one rank only
            values[:128].float().view(4, 32)[:, :8],
            values[:1].float(),
            values[:48].half(),
            values.float(),
        ):
            expected = 2 * tensor
            all_reduce(tensor)
            assert torch.equal(tensor, expected)

    on_two_ranks(work)
    assert set(switch.sizes) == {4096, 64, 96, 32}


@pytest.mark.parametrize("fault", ["refuses", "miscounts", "is on two machines", "is missing"])
def test_no_rank_uses_a_one_shot_all_reduce_that_fails_on_any(monkeypatch, fault):
    PretendNvSwitch(monkeypatch, fault)
    if fault == "is missing":
        monkeypatch.setitem(sys.modules, "torch.distributed._symmetric_memory", None)
    hosts = ["127.0.0.1", "127.0.0.2" if fault == "is on two machines" else "127.0.0.1"]
    assert on_two_ranks(lambda group, store: connect(group, store, fault, hosts[group.rank()])) == [None, None]
