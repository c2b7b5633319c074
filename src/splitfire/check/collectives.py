"""Runs the collectives that an engine uses on one of two ranks, and checks that rank's results."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch._C._distributed_c10d import Store

from splitfire.check.child import CheckFailedError
from splitfire.check.partner import HOST
from splitfire.check.timer import finish_work
from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.base import Program
from splitfire.kernels.choose import choose_kernels
from splitfire.parallel.groups import connect, prepare_nccl, try_links
from splitfire.parallel.one_shot import OneShotAllReduce
from splitfire.protocol.layout import Layout

NAMES = ("all-reduce", "all-gather", "all-reduce in a graph", "send and receive", "exchange of tokens")

_ROWS = (1, 512)  # NCCL has other algorithms for large messages, and small ones may not use NCCL


class Collectives:
    """One rank's process groups. Both ranks must make the same calls at the same time, from any thread."""

    def __init__(self, rank: int, device: str, config: ModelConfig, store: Store) -> None:
        self._rank = rank
        self._device = torch.device(device)
        self._width = config.hidden_size
        self._store = store  # the groups do not keep it alive
        self._enter_device()
        if self._device.type == "cuda":
            prepare_nccl(HOST, rank, shares_a_gpu=torch.cuda.device_count() == 1)
        self._kernels = choose_kernels(self._device, torch.bfloat16, config, threads=1)
        self._mesh, _ = connect(store, "tp", Layout(tp=2), rank, self._device, HOST)
        _, pipeline = connect(store, "pp", Layout(pp=2), rank, self._device, HOST)
        assert pipeline
        self._replicas = connect(store, "dp", Layout(dp=2), rank, self._device, HOST)[0].replicas
        self._pipeline = pipeline
        try_links(self._mesh, pipeline, rank == 0, self._device)
        finish_work(self._device)

    def run(self, name: str) -> None:
        """Run one of `NAMES`. Results are compared only at the end, so that no rank leaves the other waiting."""
        self._enter_device()
        methods = self._reduce, self._gather, self._reduce_in_graph, self._send_and_receive, self._exchange
        pairs = [methods[NAMES.index(name)](rows) for rows in _ROWS]
        if not all(torch.equal(actual, expected) for actual, expected in pairs):
            raise CheckFailedError(f"rank {self._rank} got a wrong result")

    @property
    def has_one_shot(self) -> bool:
        return isinstance(self._mesh.all_reduce, OneShotAllReduce)

    def _enter_device(self) -> None:
        if self._device.type == "cuda":  # a new thread starts on GPU 0
            torch.cuda.set_device(self._device)

    def _values(self, rank: int, rows: int) -> Tensor:
        """Return a rank's input: small integers, whose sums are exact in BF16."""
        numbers = torch.arange(rows * self._width, device=self._device) % (61 + 6 * rank) + rank
        return numbers.view(rows, -1).to(self._kernels.activation_dtype)

    def _reduce(self, rows: int) -> tuple[Tensor, Tensor]:
        values = self._values(self._rank, rows)
        self._mesh.all_reduce(values)
        return values, self._values(0, rows) + self._values(1, rows)

    def _gather(self, rows: int) -> tuple[Tensor, Tensor]:
        gathered = self._mesh.all_gather(self._values(self._rank, rows))
        return gathered, torch.stack([self._values(0, rows), self._values(1, rows)])

    def _reduce_in_graph(self, rows: int) -> tuple[Tensor, Tensor]:
        buffer = torch.zeros_like(self._values(self._rank, rows))
        program = partial(self._kernels.apply, self._mesh.all_reduce, buffer)
        self._run_from_graph(program, lambda: buffer.copy_(self._values(self._rank, rows)))
        return buffer, self._values(0, rows) + self._values(1, rows)

    def _send_and_receive(self, rows: int) -> tuple[Tensor, Tensor]:
        values = self._values(self._rank, rows)
        expected = self._values(1 - self._rank, rows)  # made first: loading a kernel may wait for a pending receive
        if self._rank == 0:
            self._pipeline.send(values)
        (received,) = self._pipeline.receive((values.shape, values.dtype))
        if self._rank == 1:
            self._pipeline.send(values)
        return received, expected

    def _exchange(self, rows: int) -> tuple[Tensor, Tensor]:
        """Send both replicas' tokens to both ranks and sum them back, from a graph and then with unequal sizes."""
        results = []
        expected = []
        for sizes in ((rows, rows), (rows, 3)):
            own = self._values(self._rank, sizes[self._rank])
            gathered = own.new_zeros((sum(sizes), self._width))

            def exchange(tokens: Tensor, gathered: Tensor, sizes: tuple[int, int] = sizes) -> None:
                self._replicas.all_gather(sizes, tokens, gathered)
                self._replicas.reduce_scatter(sizes, gathered)

            program = partial(self._kernels.apply, exchange, own, gathered)
            if sizes[0] == sizes[1]:
                self._run_from_graph(program, gathered.zero_)
            else:
                program()
            results.append(gathered.split(sizes)[self._rank])
            expected.append(2 * own)
        return torch.cat(results), torch.cat(expected)

    def _run_from_graph(self, program: Program, prepare: Callable[[], object]) -> None:
        """Capture the program, call `prepare` to undo what its warm-up did, and replay it."""
        self._kernels.warm_up_capture(program)
        replay = self._kernels.capture(program)
        prepare()
        replay()
        finish_work(self._device)  # before the graph is freed
        self._kernels.start_new_pool()
