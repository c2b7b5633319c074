"""One rank's pass over its layers, with the KV pages that they use: from a graph if there is one, or else eagerly."""

from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.engine.runner.block_tables import BlockTables
from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.engine.runner.graphs import Graphs
from splitfire.engine.runner.host_copies import Packet
from splitfire.engine.runner.oom import OomGuard
from splitfire.engine.runner.slots import PackedBatch, SlotPages
from splitfire.kernels.base import Program
from splitfire.kernels.batch import DECODE_WIDTH, Batch, BatchShape
from splitfire.kv.memory import PageMemory
from splitfire.layers.block import Cache
from splitfire.models.decoder import Decoder
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import NewBlock


class PassResult(NamedTuple):
    outputs: list[Tensor]  # what `Decoder.forward` returns; good until the next pass
    failed: Tensor | None  # [1]: how many of the stage's ranks ran out of memory; None where none could have


class ForwardPass:
    """All graphs read and write the same buffers, so a graph keeps no activations of its own."""

    def __init__(self, model: Decoder, capacity: Capacity, slots: SlotPages) -> None:
        kernels = model.kernels
        config = model.config
        self._model = model
        self._slots = slots
        self._capacity = capacity
        self._rope_tables = [rope.cover(capacity.context, kernels.device) for rope in model.ropes.values()]
        shape = _buffer_count(model), slots.shapes.max_tokens, config.hidden_size
        buffers = torch.zeros(shape, dtype=kernels.activation_dtype, device=kernels.device)
        self._outputs, self._inputs = buffers.tensor_split([model.output_count])
        model.collectives.allocate(_most_tokens(model, slots.shapes), config.hidden_size)
        self._guard = OomGuard(model)
        self.graphs = Graphs("the forward pass", model, slots.shapes.batches, self._make_program, _traits)
        self.eager_steps: Counter[str] = Counter()  # by cause
        self.allocate_pages(capacity.pages)

    @staticmethod
    def bytes_for(model: Decoder, shapes: GraphShapes) -> int:
        elements = _buffer_count(model) * shapes.max_tokens * model.config.hidden_size
        exchanged = model.collectives.buffer_bytes(_most_tokens(model, shapes), model.config.hidden_size)
        return elements * model.kernels.activation_dtype.itemsize + exchanged

    def allocate_pages(self, pages: int) -> None:
        """Replace the KV memory. Graphs hold its address, so any have to be dropped first."""
        self.memory = PageMemory(self._model.kv_spec, pages + 1, self._model.kernels)  # the last is the spare slot's
        self._slots.page_table.fill_(pages)
        self._caches: Sequence[Cache] = self.memory.layers
        if groups := self._capacity.groups:
            self._block_tables = BlockTables(self._capacity, groups, self._model.kernels, spare_page=pages)
            self._caches = self._block_tables.layer_caches(self._model.kv_spec, self.memory)

    def add_blocks(self, blocks: list[NewBlock]) -> None:
        if blocks:
            self._block_tables.add(blocks)

    def run(self, packed: PackedBatch, inputs: Tensor | None) -> PassResult:
        """`inputs` are what the stage before passed on. Without any, as in a warm-up, a later stage uses zeros."""
        tokens = packed.shape.tokens
        if packed.has_graph_shape and self.graphs.has(packed.shape):
            if inputs is not None:
                self._inputs[:, :tokens] = inputs
            self.graphs.replay(packed.shape, packed.packet)
            return PassResult(list(self._outputs[:, :tokens]), None)
        self.eager_steps["uncaptured" if packed.has_graph_shape else "size"] += 1
        if inputs is None:
            inputs = self._inputs.new_zeros((len(self._inputs), tokens, self._inputs.shape[2]))
        batch = packed.unpack()
        outputs = self._guard.attempt(lambda: self._forward(batch, *inputs), batch)
        failed = torch.full((1,), float(outputs is None), dtype=torch.float32, device=inputs.device)
        self._model.mesh.sum_over_stage(failed)  # every replica's results depend on this rank's experts
        if outputs is None:
            zeros = inputs.new_zeros((1, inputs.shape[2])).expand(tokens, -1)
            outputs = [zeros] * self._model.output_count
        return PassResult(outputs, failed)

    def _forward(self, batch: Batch, *inputs: Tensor) -> list[Tensor]:
        return self._model.forward(batch, *inputs, caches=self._caches)

    def _make_program(self, shape: BatchShape) -> tuple[Program, Packet]:
        packed = self._slots.padding(shape)
        batch = packed.unpack()

        def program() -> None:
            outputs = self._forward(batch, *self._inputs[:, : shape.tokens])
            for buffer, output in zip(self._outputs[:, : shape.tokens], outputs, strict=True):
                self._model.kernels.copy(buffer, output)

        return program, packed.packet


def _most_tokens(model: Decoder, shapes: GraphShapes) -> int:
    """Return the most tokens in any pass. With small steps, that is a pass in which each row drafts a block."""
    return max(shapes.max_step_tokens, model.draft_block_size * shapes.max_draws)


def _buffer_count(model: Decoder) -> int:
    return model.output_count + (0 if model.is_first else model.inputs(1)[0][0])


def _traits(shape: BatchShape) -> list[Hashable]:
    """Matmuls load kernels for each number of tokens, and attention for each kind of row."""
    return [shape.tokens, (shape.max_width > 1, shape.max_width > DECODE_WIDTH, shape.shared)]
