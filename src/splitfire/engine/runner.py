"""Launches a step on the device, (draft, forward, sample) without waiting for it or for the steps before it."""

from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, islice

import numpy as np
import torch
from torch import Tensor

from splitfire.engine import logprobs
from splitfire.engine.drafting import OWED_TOKENS, Drafting
from splitfire.engine.graphs import Graphs
from splitfire.engine.sampler import BLOCK_ROWS, Draws, Masks, Sampler
from splitfire.engine.slots import Slots
from splitfire.engine.transfer import Download, upload
from splitfire.kernels.batch import Batch, Ints, ramps
from splitfire.kv.memory import Fence, PageMemory
from splitfire.layers.rope import rope_table
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import Ring
from splitfire.protocol.request import Logprob
from splitfire.scheduler.scheduler import Capacity
from splitfire.scheduler.step import UNGUESSED, Outcome, Row, Step

_BROKEN = "the model produced logits that are not finite: check its weights, or use a wider --dtype"


@dataclass
class Guesses:
    """The drafts that the head made on the device, on their way to the host."""

    rows: list[Row]
    ids: Download | None  # of the whole batch

    def reveal(self) -> None:
        """Fill them in to the rows. This waits for the head, but not for the forward pass."""
        if self.ids:
            (ids,), self.ids = self.ids.wait(), None
            for row, end in zip(self.rows, accumulate(row.width for row in self.rows), strict=True):
                row.drafts = ids[end - len(row.drafts) : end]


@dataclass(frozen=True)
class Begun:
    """A step whose batch is made, and is on its way through any earlier stages."""

    rows: list[Row]
    slots: Ints  # of each row
    widths: Ints
    batch: Batch
    guesses: Guesses


@dataclass(frozen=True)
class Forward(Begun):
    """A step whose forward pass is launched."""

    hidden: Tensor
    taps: list[Tensor]


@dataclass(frozen=True)
class Launched:
    """A step whose results are on their way."""

    rows: list[Row]
    download: Download  # the tokens, then three tensors of logprobs for each entry below
    has_logprobs: bool
    scores_prompts: bool
    guesses: Guesses
    absorbed: Fence  # follows the draft head's work on the step, unless that was put off

    def outcomes(self) -> list[Outcome]:
        self.guesses.reveal()
        tokens, *scores = self.download.wait()
        drawn = iter(logprobs.unpack(scores[:3]) if self.has_logprobs else ())
        prompts = iter(logprobs.unpack(scores[-3:]) if self.scores_prompts else ())
        outcomes, first = [], 0
        for row in self.rows:
            outcome, alternatives = Outcome(), row.request.logprobs
            if row.scores:
                outcome.prompt_logprobs = _trim(list(islice(prompts, len(row.scores))), alternatives or 0)
            if row.samples:
                own, kept = tokens[first : first + len(row.drafts) + 1], 1
                first += len(own)
                while kept < len(own) and own[kept - 1] == row.drafts[kept - 1]:
                    kept += 1
                outcome.tokens = own[:kept]
                if alternatives is not None:
                    outcome.logprobs = _trim(list(islice(drawn, len(own)))[:kept], alternatives)
                if outcome.tokens[-1] < 0:
                    outcome = Outcome(finish="error", error=_BROKEN)
            outcomes.append(outcome)
        return outcomes


class Runner:
    """It has the model's last stage. Later steps may begin before a step's `forward`, which `sample` must follow."""

    def __init__(self, model: Decoder, capacity: Capacity, vocab_size: int, ring: Ring | None = None) -> None:
        kernels, config = model.kernels, model.config
        self._model = model
        self._ring = ring
        self._device = kernels.device
        self._vocab_size = vocab_size
        self.memory = PageMemory(model.kv_spec, capacity.pages + 1, kernels)  # the last is the spare slot's
        self.caches = self.memory.layers
        self.cos_sin = rope_table(config.rope, config.rope_size, capacity.context, self._device)
        self.slots = Slots(capacity, kernels, model.tile_tokens)
        self._sampler = Sampler(kernels, capacity.slots, self.slots.tokens)
        self._graphs = Graphs(kernels, model.mesh, partial(model.forward, caches=self.caches, cos_sin=self.cos_sin))
        self.drafting = None
        if model.head:
            self.drafting = Drafting(model.head, kernels, self.caches[-1], self.slots, self._sampler, vocab_size)

    def compiling(self) -> AbstractContextManager[None]:
        """Steps within it compile their kernels, and give meaningless tokens."""
        return self._model.kernels.compiling()

    @torch.inference_mode()
    def begin(self, step: Step, *, eager: bool = False) -> Begun:
        if self.drafting:
            self.drafting.before(step)
        self.slots.update(step)
        for admission in step.admissions:
            self._sampler.admit(admission.slot, admission.request)
        slots = np.array([row.slot for row in step.rows], np.int32)
        widths = np.array([row.width for row in step.rows], np.int32)
        guessing = self._place_drafts(step.rows)
        if self.drafting and guessing:
            self.drafting.guess(slots[guessing], widths[guessing] - 1, eager=eager)
        batch = self.slots.batch(slots, widths, step.shared, eager=eager)
        ids = Download(self._device, [batch.ids]) if guessing else None
        if self._ring:  # a prompt's next chunk may begin before this one is sampled
            self._ring.send(batch.ids, batch.positions)
            self.slots.lengths.index_add_(0, *upload(self._device, slots, widths))
        return Begun(step.rows, slots, widths, batch, Guesses(step.rows, ids))

    @torch.inference_mode()
    def forward(self, begun: Begun) -> Forward:
        batch, tokens = begun.batch, len(begun.batch.ids)
        inputs = self._ring.receive(self._model.inputs(tokens), ((tokens,), torch.int32))[0] if self._ring else ()
        hidden, *taps = self._graphs.run(batch, *inputs)
        return Forward(begun.rows, begun.slots, begun.widths, batch, begun.guesses, hidden, taps)

    @torch.inference_mode()
    def sample(self, forward: Forward, masks: Masks | None = None) -> Launched:
        """Sample after each row's last token and after each of its drafts, then advance the rows' exact lengths."""
        rows, ends = forward.rows, np.cumsum(forward.widths)
        counts = np.array([len(row.drafts) + 1 if row.samples else 0 for row in rows], np.int32)
        draw_slots, starts = np.repeat(forward.slots, counts), ends - forward.widths
        picks, on_draw_slots, on_slots, on_starts, on_widths = upload(
            self._device,
            np.repeat(ends - counts, counts) + ramps(counts),
            draw_slots,
            forward.slots,
            starts,
            forward.widths,
        )
        tokens, scores, advances = picks, [], on_widths
        if len(picks):
            draws = Draws(draw_slots, forward.batch.positions[picks], max(row.start + row.width for row in rows))
            tokens, *scores = self._draw(forward.hidden[picks], rows, counts, draws, masks)
            # A failed row may already be in the next step.
            self.slots.tokens[on_draw_slots, draws.positions + 1] = tokens.clamp(min=0)
            if counts.max() > 1:
                advances = advances - self._count_rejected(forward, counts, tokens)
        self.slots.lengths.index_add_(0, on_slots, advances - on_widths if self._ring else advances)
        prompt_scores = self._score_prompts(forward, starts.tolist())
        download = Download(self._device, [tokens, *scores, *prompt_scores])
        absorbed = None
        if self.drafting and not self._ring and ends[-1] == len(rows) < OWED_TOKENS:
            self.drafting.absorb_later(forward.slots, forward.taps)
        elif self.drafting:
            self.drafting.absorb(forward.batch, forward.taps, on_slots, on_starts + advances - 1)
            absorbed = self.memory.fence()
        return Launched(rows, download, bool(scores), bool(prompt_scores), forward.guesses, absorbed)

    def catch_up(self) -> None:
        """Launch the draft head's work that was put off."""
        if self.drafting:
            self.drafting.catch_up()

    def _draw(self, hidden: Tensor, rows: list[Row], counts: Ints, draws: Draws, masks: Masks | None) -> list[Tensor]:
        """The tokens, then the logprobs of those whose requests want them."""
        logits = self._model.logits(hidden)
        wanted = np.flatnonzero(np.repeat([row.request.logprobs is not None for row in rows], counts))
        on_wanted = upload(self._device, wanted)[0] if len(wanted) else None
        unadjusted = None if on_wanted is None else logits[on_wanted]
        tokens = self._sampler.sample(logits[:, : self._vocab_size], draws, masks)
        del logits
        if unadjusted is None:
            return [tokens]
        chosen = tokens[on_wanted].clamp(min=0)
        return [tokens, *logprobs.score(unadjusted, chosen, _most_alternatives(rows), self._vocab_size)]

    def _place_drafts(self, rows: list[Row]) -> list[int]:
        """Send the drafts that the host made, and return which rows have theirs still to be guessed."""
        drafted = [(n, row) for n, row in enumerate(rows) if row.drafts]
        drafts = [(row.slot, row.count + n, one) for _, row in drafted for n, one in enumerate(row.drafts) if one >= 0]
        if drafts:
            slots, offsets, tokens = upload(self._device, *np.array(drafts).T)
            self.slots.tokens[slots, self.slots.lengths[slots] + offsets] = tokens
        return [n for n, row in drafted if row.drafts[0] == UNGUESSED]

    def _count_rejected(self, forward: Forward, counts: Ints, tokens: Tensor) -> Tensor:
        """A draft holds if it is the token that was sampled in its place, and so is every draft before it."""
        offered, places = np.maximum(counts - 1, 0), np.arange(int(counts.max()) - 1)
        real = places < offered[:, None]
        draws = ((np.cumsum(counts) - counts)[:, None] + places) * real
        drafts = ((np.cumsum(forward.widths) - offered)[:, None] + places) * real
        on_real, on_draws, on_drafts, on_offered = upload(self._device, real, draws, drafts, offered)
        held = (tokens[on_draws] == forward.batch.ids[on_drafts]) * on_real
        return on_offered - held.cumprod(dim=1).sum(dim=1).int()

    def _score_prompts(self, forward: Forward, starts: list[int]) -> list[Tensor]:
        blocks = []
        for row, start in zip(forward.rows, starts, strict=True):
            for first in row.scores[::BLOCK_ROWS]:
                last = min(first + BLOCK_ROWS, row.scores.stop)
                logits = self._model.logits(forward.hidden[start + first - row.start : start + last - row.start])
                following = self.slots.tokens[row.slot, first + 1 : last + 1]
                blocks.append(logprobs.score(logits, following, _most_alternatives(forward.rows), self._vocab_size))
        return logprobs.join(blocks)


def _most_alternatives(rows: list[Row]) -> int:
    return max(row.request.logprobs or 0 for row in rows)


def _trim(scores: list[Logprob], alternatives: int) -> list[Logprob]:
    return [Logprob(score.value, score.top[:alternatives]) for score in scores]
