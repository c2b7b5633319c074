"""Launches the collectives of a pass over the layers, and keeps track of how far the pass has come."""

from collections.abc import Sequence
from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Batch
from splitfire.parallel.mesh import Mesh

Kind = Literal["all-reduce", "dispatch", "dispatch ids", "combine"]


class Collective(NamedTuple):
    kind: Kind
    width: int  # the number of values for each token


class Collectives:
    """A rank that abandons a pass still has to take part in the pass's remaining collectives, so they are logged.

    Under data parallelism, `dispatch` brings every replica's tokens to this rank's experts, and `combine` takes the
    experts' results back. Their sizes do not depend on the routing, so a graph can capture both.
    """

    def __init__(self, kernels: Kernels, mesh: Mesh) -> None:
        self.log: list[Collective] | None = None  # if set, each collective that is launched is added to it
        self._kernels = kernels
        self._mesh = mesh

    def buffer_bytes(self, tokens: int, hidden_size: int) -> int:
        """Return the memory that `allocate` takes."""
        return self._buffer_rows(tokens) * (
            hidden_size * self._kernels.activation_dtype.itemsize + torch.int32.itemsize
        )

    def allocate(self, tokens: int, hidden_size: int) -> None:
        """Make room for that many tokens of each replica, so that a rank without free memory can still receive."""
        shape = self._buffer_rows(tokens), hidden_size
        self._gathered = torch.zeros(shape, dtype=self._kernels.activation_dtype, device=self._kernels.device)
        self._gathered_ids = self._gathered.new_zeros(shape[0], dtype=torch.int32)

    def all_reduce(self, partial_sum: Tensor) -> Tensor:
        """Add up the partial sums of the replica's ranks and return the total. `partial_sum` may be overwritten."""
        if self._mesh.size > 1:
            self._kernels.apply(self._mesh.all_reduce, partial_sum)
            self._note("all-reduce", partial_sum)
        return partial_sum

    def dispatch(self, x: Tensor, batch: Batch) -> Tensor:
        """Return the tokens of all replicas, end to end. The result is good until the next call."""
        if self._mesh.replicas.size == 1:
            return x
        return self._gather("dispatch", x, self._buffer(x.shape[1]), batch)

    def dispatch_ids(self, batch: Batch) -> Tensor:
        """Return the ids of the tokens that `dispatch` returns."""
        if self._mesh.replicas.size == 1:
            return batch.ids
        return self._gather("dispatch ids", batch.ids, self._gathered_ids, batch)

    def combine(self, results: Tensor, batch: Batch) -> Tensor:
        """Take this rank's results for the dispatched tokens, and return all replicas' sum for its own tokens."""
        replicas = self._mesh.replicas
        if replicas.size == 1:
            return results
        sizes = self._segment_sizes(batch)
        self._kernels.apply(partial(replicas.reduce_scatter, sizes), results)
        self._note("combine", results)
        return results.narrow(0, sum(sizes[: replicas.rank]), sizes[replicas.rank])

    def take_part_in(self, collectives: Sequence[Collective], batch: Batch) -> None:
        """Join the collectives without contributing to them."""
        kernels = self._kernels
        tokens = batch.shape.tokens
        widest = max(collective.width for collective in collectives)
        room = torch.zeros(tokens * widest, dtype=kernels.activation_dtype, device=kernels.device)
        for kind, width in collectives:
            zeros = room[: tokens * width].view(tokens, width)
            if kind == "all-reduce":
                self.all_reduce(zeros)
            elif kind == "dispatch":
                self.dispatch(zeros, batch)
            elif kind == "dispatch ids":
                self.dispatch_ids(batch)
            else:
                gathered = self._buffer(width)[: sum(self._segment_sizes(batch))]
                self.combine(gathered.zero_(), batch)

    def _gather(self, kind: Kind, local: Tensor, buffer: Tensor, batch: Batch) -> Tensor:
        sizes = self._segment_sizes(batch)
        gathered = buffer[: sum(sizes)]
        self._kernels.apply(partial(self._mesh.replicas.all_gather, sizes), local, gathered)
        self._note(kind, local)
        return gathered

    def _buffer(self, width: int) -> Tensor:
        """View the receiving buffer as adjacent rows, which may be narrower than hidden states."""
        rows = len(self._gathered)
        return self._gathered.view(-1)[: rows * width].view(rows, width)

    def _buffer_rows(self, tokens: int) -> int:
        replicas = self._mesh.replicas.size
        return replicas * tokens if replicas > 1 else 0

    def _segment_sizes(self, batch: Batch) -> Sequence[int]:
        return batch.replica_sizes or [batch.shape.tokens] * self._mesh.replicas.size

    def _note(self, kind: Kind, values: Tensor) -> None:
        if self.log is not None:
            self.log.append(Collective(kind, values.shape[1:].numel()))
