"""Runs an EAGLE-3 head on the device. Its guesses go straight into the slots, so the host need not wait for them."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from splitfire.engine.graphs import Graphs
from splitfire.engine.sampler import Sampler
from splitfire.engine.slots import Slots
from splitfire.kernels.batch import Batch, Ints, LayerCache
from splitfire.kernels.reference import Kernels
from splitfire.layers.rope import rope_table
from splitfire.models.eagle import EagleHead
from splitfire.scheduler.step import Step

OWED_TOKENS = 16


class Drafting:
    def __init__(
        self, head: EagleHead, kernels: Kernels, cache: LayerCache, slots: Slots, sampler: Sampler, vocab_size: int
    ) -> None:
        layer, (rows, context), device = head.config.layer, slots.tokens.shape, kernels.device
        cos_sin = rope_table(layer.rope, layer.rope_size, context, device)
        self._absorb = Graphs(kernels, head.mesh, partial(head.absorb, cache=cache, cos_sin=cos_sin))
        self._forward = Graphs(kernels, head.mesh, partial(head.forward, cache=cache, cos_sin=cos_sin))
        self._head = head
        self._kernels = kernels
        self._slots = slots
        self._sampler = sampler
        self._vocab_size = vocab_size
        # Of each slot's last computed token, from which its next guesses start.
        self._states = torch.zeros((rows, layer.hidden_size), dtype=kernels.activation_dtype, device=device)
        self._owed: list[Tensor] = []  # [taps, rows, hidden] for each step that has yet to be absorbed
        self._owed_slots: list[int] = []

    def absorb(self, batch: Batch, taps: list[Tensor], slots: Tensor, lasts: Tensor) -> None:
        """Call once a step's tokens are sampled. `lasts` is the index in the batch of each row's last token to hold."""
        self._states[slots] = self._run_absorb(batch, taps)[lasts]

    def absorb_later(self, slots: Ints, taps: list[Tensor]) -> None:
        """For a step of one token a row. A few such steps cost hardly more to absorb together than one does."""
        self._owed.append(torch.stack(taps)[:, : len(slots)])
        self._owed_slots = slots.tolist()
        if len(self._owed) * len(slots) >= OWED_TOKENS:
            self.catch_up()

    def before(self, step: Step) -> None:
        """Call before the slots change. What is owed can wait only while the same rows go on, a token at a time."""
        if self._owed:
            rows = [(row.slot, row.width) for row in step.rows]
            if step.admissions or rows != [(slot, 1) for slot in self._owed_slots]:
                self.catch_up()

    @torch.inference_mode()
    def catch_up(self) -> None:
        if not self._owed:
            return
        slots, steps = np.array(self._owed_slots, np.int32), len(self._owed)
        taps, self._owed = torch.stack(self._owed, dim=2).flatten(1, 2), []  # by row, then by step
        batch = self._slots.batch(slots, np.full_like(slots, steps), shift=-steps)
        states = self._run_absorb(batch, list(functional.pad(taps, (0, 0, 0, len(batch.ids) - taps.shape[1]))))
        lasts = slice(steps - 1, steps * len(slots), steps)
        self._states[batch.slots[lasts]] = states[lasts]

    def _run_absorb(self, batch: Batch, taps: list[Tensor]) -> Tensor:
        states = self._absorb.run(self._with_next_ids(batch), *taps)[0]
        self._head.mesh.wait_for_all(self._kernels.device)  # so that the leader's fence covers every rank's pages
        return states

    def _with_next_ids(self, batch: Batch) -> Batch:
        """The head pairs each position with the token after it."""
        ids = self._slots.tokens[batch.slots, batch.positions + 1]
        return replace(batch, ids=ids, shared_tiles=None, shared_pages=None)

    @torch.inference_mode()
    def guess(self, slots: Ints, counts: Ints, *, eager: bool = False) -> None:
        """Write that many guesses after each slot's newest token."""
        order = np.argsort(-counts, kind="stable")  # so that the rows still going are always the first ones
        slots, counts, states = slots[order], counts[order], None
        for depth in range(counts[0]):
            going = slots[counts > depth]
            batch = self._with_next_ids(self._slots.batch(going, np.ones_like(going), shift=depth - 1, eager=eager))
            states = self._states[batch.slots] if states is None else states[: len(batch.ids)]
            states, logits = self._forward.run(batch, states)
            own_slots, positions = batch.slots[: len(going)], batch.positions[: len(going)]
            # With the very noise that the target will use there, a guess matches whenever the two mostly agree.
            tokens = self._sampler.draw(
                self._spread(self._head.output.gather(logits[: len(going)])), going, positions + 1
            )
            self._slots.tokens[own_slots, positions + 2] = tokens.clamp(min=0)

    def _spread(self, logits: Tensor) -> Tensor:
        """From the head's vocabulary to the target's."""
        logits = logits.to(self._kernels.exact_dtype)
        if (ids := self._head.target_ids) is not None:
            shape = len(logits), self._head.config.layer.vocab_size
            logits = logits.new_full(shape, -torch.inf).index_copy_(1, ids, logits)
        return logits[:, : self._vocab_size]
