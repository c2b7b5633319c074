"""Runs a draft head on the device. Its drafts go straight into the slots, so the host need not wait for them."""

from dataclasses import replace
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitfire.engine.runner.forward_pass import ForwardPass
from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.engine.runner.graphs import Graphs
from splitfire.engine.runner.host_copies import Packet
from splitfire.engine.runner.oom import OomGuard
from splitfire.engine.runner.sampler import Sampler
from splitfire.engine.runner.sampling_pass import SamplingPass
from splitfire.engine.runner.slots import PackedBatch, Slots
from splitfire.kernels.base import Program
from splitfire.kernels.batch import Batch, BatchShape, Ints, LayerCache
from splitfire.layers.block import Cache
from splitfire.models.decoder import Decoder
from splitfire.models.dspark import DsparkHead
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import PassSize, Step, StepSize

PENDING_TOKENS = 16  # the head's KV may lag behind the target's by fewer than this many tokens


class DraftRunner:
    """The head has two jobs. After a step it extends its KV over the accepted tokens, and before a step it drafts."""

    def __init__(
        self,
        model: Decoder,
        capacity: Capacity,
        target: ForwardPass,
        slots: Slots,
        sampler: Sampler,
        sampling: SamplingPass,
    ) -> None:
        assert model.head
        kernels = model.kernels
        width = model.head.width
        self.name = model.head.name
        self.block_size = model.draft_block_size
        self._head = model.head
        self._has_experts = model.head_has_experts
        self._kernels = kernels
        self._cache_count = model.head_cache_count
        self._target = target
        self._slots = slots
        self._sampler = sampler
        self._logits = sampling.logits
        self._vocab_size = sampling.vocab_size
        zeros = partial(torch.zeros, dtype=kernels.activation_dtype, device=kernels.device)
        self._states = zeros((capacity.slots + 1, width))  # from which each slot's next draft is made
        self._row_states = zeros((slots.shapes.max_draws, width))
        self._aux_hidden_states = zeros((_input_count(model), slots.shapes.max_tokens, model.config.hidden_size))
        self._pending: list[Tensor] = []  # [aux layers, rows, hidden] for each step that the head's KV has yet to cover
        self._pending_slots: list[int] = []
        self._guard = OomGuard(model)
        extend_shapes = list(dict.fromkeys(map(_without_attention, slots.shapes.batches)))
        draft_shapes = [shape for shape in slots.shapes.batches if shape.max_width == 1 and not shape.shared]
        self._extend_graphs = Graphs("the draft head's KV", model, extend_shapes, self._make_extend_program)
        self._draft_graphs = Graphs("drafting", model, draft_shapes, self._make_draft_program)
        self.graphs = [self._extend_graphs, self._draft_graphs]
        self._first_graphs = self._draft_graphs  # for a row's first draft
        if self.block_size:
            make_program = partial(self._make_draft_program, is_first=True)
            self._first_graphs = Graphs("drafting a block", model, draft_shapes, make_program)
            self.graphs.append(self._first_graphs)

    @staticmethod
    def bytes_for(model: Decoder, capacity: Capacity, shapes: GraphShapes) -> int:
        assert model.head
        width = model.head.width
        states = (capacity.slots + 1 + shapes.max_draws) * width
        aux_states = _input_count(model) * shapes.max_tokens * model.config.hidden_size
        return (states + aux_states) * model.kernels.activation_dtype.itemsize

    def has_graph(self, packed: PackedBatch) -> bool:
        """Tell whether `extend_kv` would replay a graph for this batch, and so cannot run out of memory."""
        return packed.has_graph_shape and self._extend_graphs.has(_without_attention(packed.shape))

    def extend_kv(self, packed: PackedBatch, aux_hidden_states: list[Tensor]) -> list[Tensor]:
        """Write the head's KV for a step whose tokens are sampled. This overwrites the batch's ids.

        Without a graph, the result holds a [1] tensor that says how many of the stage's ranks ran out of memory.
        """
        shape = _without_attention(packed.shape)
        device = self._kernels.device
        if self.has_graph(packed):
            for buffer, state in zip(self._aux_hidden_states[:, : shape.tokens], aux_hidden_states, strict=True):
                buffer.copy_(state)
            self._extend_graphs.replay(shape, packed.packet)
            self._head.mesh.wait_for_all(device)  # so that the leader's fence covers every rank's pages
            return []

        batch = packed.unpack()

        def extend() -> bool:
            self._extend(batch, *aux_hidden_states)
            return True

        succeeded = self._guard.attempt(extend, batch)
        failed = torch.full((1,), float(not succeeded), dtype=torch.float32, device=device)
        self._head.mesh.all_reduce(failed)
        return [failed]

    def extend_kv_later(self, slots: Ints, aux_hidden_states: list[Tensor]) -> None:
        """Put off `extend_kv` for a step of one token a row. Several such steps together cost hardly more than one."""
        self._pending.append(torch.stack(aux_hidden_states)[:, : len(slots)])
        self._pending_slots = slots.tolist()
        if len(self._pending) * len(slots) >= PENDING_TOKENS:
            self.catch_up()

    def before(self, step: Step) -> None:
        """Catch up before a step changes the slots, unless it only adds one token to each of the same rows."""
        if self._pending:
            rows = [(row.slot, row.width) for row in step.rows]
            if step.admissions or rows != [(slot, 1) for slot in self._pending_slots]:
                self.catch_up()

    @torch.inference_mode()
    def catch_up(self) -> None:
        """Extend the head's KV over the steps for which that was put off."""
        if not self._pending:
            return
        pending = self._pending
        self._pending = []
        slots = np.array(self._pending_slots, np.int32)
        states = torch.stack(pending, dim=2).flatten(1, 2)  # by row, then by step
        packed = self._slots.arrange(slots, np.full_like(slots, len(pending)), shift=-len(pending))
        self._slots.locate(packed.unpack())
        padding = packed.shape.tokens - states.shape[1]
        self.extend_kv(packed, list(functional.pad(states, (0, 0, 0, padding))))

    def draft(self, slots: Ints, counts: Ints, replicas: list[StepSize], *, eager: bool = False) -> None:
        """Write that many drafts after each slot's newest token. Each position takes one copy and one replay.

        If the head has experts, they serve all `replicas`, so each replica takes part in every other's passes.
        """
        all_rows = [size.draft_rows for size in replicas if self._has_experts]
        passes = list(zip_longest(*all_rows, fillvalue=0)) or [()] * counts.max(initial=0)
        for depth, rows in enumerate(passes):
            going = slots[counts > depth]
            settings = self._sampler.settings(going)
            sizes = [PassSize(count, 1) for count in rows]
            packed = self._slots.arrange(
                going, np.ones_like(going), replicas=sizes, shift=depth - 1, eager=eager, extras=settings
            )
            graphs = self._draft_graphs if depth else self._first_graphs
            if packed.has_graph_shape and graphs.has(packed.shape):
                graphs.replay(packed.shape, packed.packet)
            else:
                self._draft_once(packed.unpack(), *packed.extras(), is_first=not depth)

    def _extend(self, batch: Batch, *aux_hidden_states: Tensor) -> None:
        batch = replace(batch, rope_offsets=None, images=None)  # the head takes an image's placeholders for text
        if isinstance(self._head, DsparkHead):
            self._head.extend_kv(batch, *aux_hidden_states, caches=self._head_caches())
            return
        self._kernels.apply(partial(self._slots.fill_next_ids, batch))
        (states,) = self._head.extend_kv(batch, *aux_hidden_states, cache=self._head_cache())
        self._kernels.apply(partial(self._keep_last_states, batch), states)

    def _head_caches(self) -> list[LayerCache]:
        return self._target.memory.layers[-self._cache_count :]

    def _head_cache(self) -> Cache:
        """Return the head's caches as a layer takes them: in a list only if there are several."""
        caches = self._head_caches()
        return caches if len(caches) > 1 else caches[0]

    def _keep_last_states(self, batch: Batch, states: Tensor) -> None:
        """Keep the state of each row's last accepted token.

        In a pipeline, a prompt's next chunk may have begun. The state is then a wrong one, until that chunk's turn.
        """
        firsts = batch.row_starts[:-1].clamp(max=len(states) - 1)
        held = self._slots.lengths[batch.row_slots] - batch.positions[firsts]
        self._states[batch.row_slots] = states[(firsts + held - 1).clamp(0, len(states) - 1)]

    def _draft_once(self, batch: Batch, controls: Tensor, seeds: Tensor, *, is_first: bool) -> None:
        states = self._row_states[: batch.shape.tokens]
        self._kernels.apply(partial(self._gather, batch), states)
        if is_first and isinstance(self._head, DsparkHead):
            states = self._head.first_states(batch, self._head_caches())
        results = self._head.forward(batch, states, cache=self._head_cache())
        self._kernels.apply(partial(self._draw, batch, controls, seeds), *results)

    def _gather(self, batch: Batch, states: Tensor) -> None:
        self._slots.locate(batch)
        self._slots.fill_next_ids(batch)
        torch.index_select(self._states, 0, batch.slots, out=states)

    def _draw(self, batch: Batch, controls: Tensor, seeds: Tensor, states: Tensor, local_logits: Tensor) -> None:
        self._states[batch.slots] = states
        logits = self._spread(self._head.output.gather(local_logits))
        # The draft is drawn with the noise that the target will use there, so it matches whenever the two mostly agree.
        tokens = self._sampler.draw(logits, controls, seeds, batch.positions + 1)
        self._slots.tokens[batch.slots, batch.positions + 2] = tokens.clamp(min=0)

    def _spread(self, logits: Tensor) -> Tensor:
        """Move logits from the head's vocabulary to the target's."""
        spread = self._logits[: len(logits)]
        if self._head.target_ids is None:
            spread[:, : self._vocab_size] = logits[:, : self._vocab_size]
        else:
            spread.fill_(-torch.inf).index_copy_(1, self._head.target_ids, logits.to(spread.dtype))
        return spread[:, : self._vocab_size]

    def _make_extend_program(self, shape: BatchShape) -> tuple[Program, Packet]:
        packed = self._slots.padding(shape)
        return partial(self._extend, packed.unpack(), *self._aux_hidden_states[:, : shape.tokens]), packed.packet

    def _make_draft_program(self, shape: BatchShape, *, is_first: bool = False) -> tuple[Program, Packet]:
        packed = self._slots.padding(shape, self._sampler.settings(np.zeros(0, np.int32)))
        return partial(self._draft_once, packed.unpack(), *packed.extras(), is_first=is_first), packed.packet


def _input_count(model: Decoder) -> int:
    """Return how many of the model's states the head reads for each token. Most MTP heads read only the final one."""
    return max(1, model.output_count - 1)


def _without_attention(shape: BatchShape) -> BatchShape:
    """Extending the head's KV runs no attention, so all batches of one size share a graph."""
    return BatchShape(shape.tokens, shape.rows, shape.tokens)
