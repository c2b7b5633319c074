"""Launches a step on the device (draft, forward, sample) without waiting for it or for the steps before it."""

from collections import Counter
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from splitfire.engine.runner import logprobs
from splitfire.engine.runner.drafting import PENDING_TOKENS, DraftRunner
from splitfire.engine.runner.forward_pass import ForwardPass
from splitfire.engine.runner.graphs import Graphs
from splitfire.engine.runner.host_copies import Download
from splitfire.engine.runner.image_inputs import gather_embeddings
from splitfire.engine.runner.sampler import Masks, Sampler
from splitfire.engine.runner.sampling_pass import PendingDraws, SamplingPass
from splitfire.engine.runner.slots import PackedBatch, Slots
from splitfire.engine.runner.state_buffers import StateBuffers
from splitfire.kernels.batch import Ints
from splitfire.kv.memory import Fence, PageMemory
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import PipelineLinks
from splitfire.protocol.request import Logprob
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import Outcome, Row, Step

_BROKEN = "the model produced logits that are not finite: check its weights, or use a wider --dtype"


@dataclass
class PendingDrafts:
    """The drafts that the head made on the device, on their way to the host."""

    rows: list[Row]
    ids: Download | None  # the token ids of the whole batch

    def reveal(self) -> None:
        """Write the drafts into their rows. This waits for the head, but not for the forward pass."""
        if self.ids:
            (ids,) = self.ids.wait()
            self.ids = None
            for row, end in zip(self.rows, accumulate(row.width for row in self.rows), strict=True):
                row.drafts = ids[end - len(row.drafts) : end]


@dataclass(frozen=True)
class PreparedStep:
    """A step whose batch is made, and is on its way through any earlier stages."""

    rows: list[Row]
    slots: Ints  # of each row
    widths: Ints
    packed: PackedBatch
    pending_drafts: PendingDrafts


@dataclass(frozen=True)
class ForwardedStep(PreparedStep):
    """A step whose forward pass and logits are launched."""

    hidden: Tensor
    aux_hidden_states: list[Tensor]
    draws: PendingDraws | None
    failures: list[Tensor]  # any that is not zero says that some rank ran out of memory


@dataclass(frozen=True)
class LaunchedStep:
    """A step whose results are on their way."""

    rows: list[Row]
    download: Download
    counts: list[int]  # how many downloaded tensors hold the tokens, their logprobs, prompt logprobs and failures
    out_of_memory: bool  # as far as the host knows
    pending_drafts: PendingDrafts
    draft_fence: Fence  # follows the draft head's work on the step, unless that was put off

    def outcomes(self) -> list[Outcome] | None:
        """Wait for each row's outcome. Returns None if the step ran out of memory, and so has none."""
        self.pending_drafts.reveal()
        arrived = iter(self.download.wait())
        sampled, scores, prompt_scores, failures = (list(islice(arrived, count)) for count in self.counts)
        if self.out_of_memory or any(failed for (failed,) in failures):
            return None
        tokens = iter(sampled[0] if sampled else ())
        drawn = iter(logprobs.unpack(scores))
        prompts = iter(logprobs.unpack(prompt_scores))
        outcomes = []
        for row in self.rows:
            outcome = Outcome()
            alternatives = row.request.logprobs
            if row.scores:
                outcome.prompt_logprobs = _trim(list(islice(prompts, len(row.scores))), alternatives or 0)
            if row.samples:
                row_tokens = list(islice(tokens, len(row.drafts) + 1))
                kept = 1
                while kept < len(row_tokens) and row_tokens[kept - 1] == row.drafts[kept - 1]:
                    kept += 1
                outcome.tokens = row_tokens[:kept]
                if alternatives is not None:
                    outcome.logprobs = _trim(list(islice(drawn, len(row_tokens)))[:kept], alternatives)
                if outcome.tokens[-1] < 0:
                    outcome = Outcome(finish="error", error=_BROKEN)
            outcomes.append(outcome)
        return outcomes


class Runner:
    """Runs the model's last pipeline stage, which without a pipeline is the whole model.

    A step goes through `begin`, `forward` and `sample`. Later steps may `begin` before its `forward`, but nothing may
    come between its `forward` and its `sample`.
    """

    def __init__(
        self, model: Decoder, capacity: Capacity, vocab_size: int, pipeline: PipelineLinks | None = None
    ) -> None:
        self.model = model
        self._pipeline = pipeline
        self.streams = model.kernels.streams
        self.is_alone = model.mesh.stage_ranks == 1 and pipeline is None  # whether it is its worker's only rank
        self.slots = Slots(capacity, model.kernels, model.config.earlier_ids, model.vision)
        self.forward_pass = ForwardPass(model, capacity, self.slots)
        self._states = StateBuffers(model, self.slots.shapes)
        self._sampler = Sampler(model.kernels, model.mesh, capacity.slots, self.slots.tokens)
        self._sampling_pass = SamplingPass(model, self.slots, self._sampler, vocab_size)
        self.graphs: list[Graphs[Any]] = [self.forward_pass.graphs, *self._sampling_pass.graphs]
        self.draft_runner = None
        if model.head:
            self.draft_runner = DraftRunner(
                model, capacity, self.forward_pass, self.slots, self._sampler, self._sampling_pass
            )
            self.graphs += self.draft_runner.graphs

    @property
    def memory(self) -> PageMemory:
        return self.forward_pass.memory

    @property
    def eager_steps(self) -> Counter[str]:
        return self.forward_pass.eager_steps

    def begin(self, step: Step, *, eager: bool = False) -> PreparedStep:
        with torch.inference_mode(), self.streams.annotate("begin"):
            prepared = self._begin(step, eager)
            packed = prepared.packed
            embeddings = [gather_embeddings(self.model, step.rows, len(packed.images.tokens))] if packed.images else []
            if self._pipeline:
                batch = packed.unpack()
                self._pipeline.send(*batch.all_ids, batch.positions, *embeddings)
            elif embeddings:
                return replace(prepared, packed=packed.with_embeddings(*embeddings))
            return prepared

    def forward(self, prepared: PreparedStep) -> ForwardedStep:
        with torch.inference_mode(), self.streams.annotate("forward"):
            if not self._pipeline:
                return self._forward(prepared, None, [])
            inputs, _, failed = self._states.receive(self._pipeline, prepared.packed.shape.tokens)
            return self._forward(prepared, inputs, [failed])

    def sample(self, forward: ForwardedStep, masks: Masks | None = None) -> LaunchedStep:
        """Sample after each row's last token and after each of its drafts, and take back the drafts that failed."""
        with torch.inference_mode(), self.streams.annotate("sample"):
            return self._sample(forward, masks)

    def catch_up(self) -> None:
        """Launch the draft head's work that was put off."""
        if self.draft_runner:
            self.draft_runner.catch_up()

    @torch.inference_mode()
    def warm_up_step(self, step: Step, masks: Masks | None) -> None:
        """Run a made-up step eagerly, on this stage alone. Every rank of the stage has to make the same call."""
        self._sample(self._forward(self._begin(step, eager=True), None, []), masks)
        if self.draft_runner:
            self.draft_runner.catch_up()

    def _begin(self, step: Step, eager: bool) -> PreparedStep:
        if self.draft_runner:
            self.draft_runner.before(step)
        self.slots.update(step)
        self.forward_pass.add_blocks(step.new_blocks)
        for admission in step.admissions:
            self._sampler.admit(admission.slot, admission.request)
        slots = np.array([row.slot for row in step.rows], np.int32)
        widths = np.array([row.width for row in step.rows], np.int32)
        drafted_rows = [index for index, row in enumerate(step.rows) if row.is_drafted_on_device]
        if self.draft_runner and (drafted_rows or step.replicas):
            with self.streams.annotate("draft"):
                self.draft_runner.draft(slots[drafted_rows], widths[drafted_rows] - 1, step.replicas, eager=eager)
        has_drafts = any(row.drafts for row in step.rows)
        drafts = [row.drafts for row in step.rows] if has_drafts else []
        folds = [row.fold for row in step.rows]
        replicas = [size.forward for size in step.replicas]
        packed = self.slots.arrange(
            slots,
            widths,
            step.shared,
            drafts=drafts,
            folds=folds,
            pasts=[row.start for row in step.rows],
            replicas=replicas,
            images=[row.images for row in step.rows],
            eager=eager,
        )
        batch = packed.unpack()
        self.slots.locate(batch)
        self.slots.fill_ids(batch, has_drafts=has_drafts)
        self.slots.advance(batch)  # now, since in a pipeline a prompt's next chunk may begin before this one ends
        ids = Download(self.streams, [batch.ids]) if drafted_rows else None
        return PreparedStep(step.rows, slots, widths, packed, PendingDrafts(step.rows, ids))

    def _forward(self, prepared: PreparedStep, inputs: Tensor | None, failures: list[Tensor]) -> ForwardedStep:
        (hidden, *aux_hidden_states), failed = self.forward_pass.run(prepared.packed, inputs)
        draws = self._sampling_pass.launch_logits(prepared.rows, prepared.slots, prepared.widths, hidden)
        failures = failures if failed is None else [*failures, failed]
        return ForwardedStep(
            **vars(prepared), hidden=hidden, aux_hidden_states=aux_hidden_states, draws=draws, failures=failures
        )

    def _sample(self, forward: ForwardedStep, masks: Masks | None) -> LaunchedStep:
        rows = forward.rows
        tokens: list[Tensor] = []
        scores: list[Tensor] = []
        if forward.draws:
            sampled, scores = self._sampling_pass.sample(forward.draws, masks)
            tokens = [sampled]
        prompt_scores = self._sampling_pass.score_prompts(rows, forward.widths, forward.hidden)

        head = self.draft_runner if rows else None
        head_inputs = forward.aux_hidden_states or [forward.hidden]  # an MTP head reads the final states
        puts_off_head = not self._pipeline and forward.widths.sum() == len(rows) < PENDING_TOKENS
        failures = forward.failures
        head_runs_eagerly = head is not None and not puts_off_head and not head.has_graph(forward.packed)
        if head and head_runs_eagerly:
            # Without a graph the head may run out of memory. The step then has to fail too, or pages that lack the
            # head's KV would be cached, so the results wait for the head.
            failures = [*failures, *head.extend_kv(forward.packed, head_inputs)]
        groups = [tokens, scores, prompt_scores, failures]
        download = Download(self.streams, [tensor for group in groups for tensor in group])
        draft_fence = None
        if head and puts_off_head:
            head.extend_kv_later(forward.slots, head_inputs)
        elif head:
            if not head_runs_eagerly:
                head.extend_kv(forward.packed, head_inputs)
            draft_fence = self.memory.fence()
        return LaunchedStep(
            rows=rows,
            download=download,
            counts=[len(group) for group in groups],
            out_of_memory=self._sampling_pass.out_of_memory,
            pending_drafts=forward.pending_drafts,
            draft_fence=draft_fence,
        )


def _trim(scores: list[Logprob], alternatives: int) -> list[Logprob]:
    return [Logprob(score.value, score.top[:alternatives]) for score in scores]
