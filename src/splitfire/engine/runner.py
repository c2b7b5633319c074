"""Launches a step on the device, forward and then sample, without waiting for it or for the steps before it."""

from dataclasses import dataclass
from functools import partial
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from splitfire.engine import logprobs
from splitfire.engine.graphs import Graphs
from splitfire.engine.sampler import BLOCK_ROWS, Draws, Masks, Sampler
from splitfire.engine.slots import Slots
from splitfire.engine.transfer import Download, upload
from splitfire.kernels.batch import Batch, Ints, cut_tiles, ramps
from splitfire.layers.rope import rope_table
from splitfire.models.decoder import Decoder
from splitfire.protocol.request import Logprob
from splitfire.scheduler.scheduler import Capacity
from splitfire.scheduler.step import Outcome, Row, Step

_BROKEN = "the model produced logits that are not finite: check its weights, or use a wider --dtype"


@dataclass(frozen=True)
class Forward:
    """A step whose forward pass is launched."""

    rows: list[Row]
    slots: Ints  # of each row
    widths: Ints
    batch: Batch
    hidden: Tensor


@dataclass(frozen=True)
class Launched:
    """A step whose results are on their way."""

    rows: list[Row]
    download: Download  # the tokens, then three tensors of logprobs for each entry below
    has_logprobs: bool
    scores_prompts: bool

    def outcomes(self) -> list[Outcome]:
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
    def __init__(self, model: Decoder, capacity: Capacity, vocab_size: int) -> None:
        kernels, config = model.kernels, model.config
        self._model = model
        self._device = kernels.device
        self._vocab_size = vocab_size
        self._tile_tokens = [rows // model.group or 1 for rows in kernels.tile_rows]
        self.caches = model.kv_spec.allocate(capacity.pages + 1, kernels)  # the last is the spare slot's
        self.cos_sin = rope_table(config.rope, config.head_size, capacity.context, self._device)
        self.slots = Slots(capacity, self._device)
        self._sampler = Sampler(kernels, capacity.slots, self.slots.tokens)
        self._eager = partial(model.forward, caches=self.caches, cos_sin=self.cos_sin)
        self._graphs = Graphs(kernels, self._eager)

    @torch.inference_mode()
    def forward(self, step: Step, *, eager: bool = False) -> Forward:
        self.slots.update(step)
        for admission in step.admissions:
            self._sampler.admit(admission.slot, admission.request)
        slots = np.array([row.slot for row in step.rows], np.int32)
        widths = np.array([row.width for row in step.rows], np.int32)
        self._place_drafts(step.rows)

        token_slots, offsets = np.repeat(slots, widths), ramps(widths)
        short, long = cut_tiles(widths, *self._tile_tokens)
        size = None if eager or len(long) else self._graphs.size_for(len(offsets))
        if size and size > len(short):
            # Padding tokens write to the spare slot's page, and belong to no tile: their results are never read.
            token_slots = np.concatenate([token_slots, np.full(size - len(offsets), self.slots.spare)])
            offsets = np.concatenate([offsets, np.zeros(size - len(offsets), np.int32)])
            short = np.concatenate([short, np.zeros((size - len(short), 2), np.int32)])
        on_slots, on_offsets, *tiles = upload(self._device, token_slots, offsets, short, long)
        positions = self.slots.lengths[on_slots] + on_offsets
        ids = self.slots.tokens[on_slots, positions]
        batch = Batch(ids, on_slots, positions, tiles[0], tiles[1], self.slots.page_table)
        return Forward(step.rows, slots, widths, batch, self._graphs.run(batch) if size else self._eager(batch))

    @torch.inference_mode()
    def sample(self, forward: Forward, masks: Masks | None = None) -> Launched:
        """Sample after each row's last token and after each of its drafts, then advance the rows' exact lengths."""
        rows, batch, ends = forward.rows, forward.batch, np.cumsum(forward.widths)
        counts = np.array([len(row.drafts) + 1 if row.samples else 0 for row in rows], np.int32)
        draw_slots = np.repeat(forward.slots, counts)
        picks, on_draw_slots, on_slots, advances = upload(
            self._device, np.repeat(ends - counts, counts) + ramps(counts), draw_slots, forward.slots, forward.widths
        )
        tokens, scores = picks, []
        if len(picks):
            logits = self._model.logits(forward.hidden[picks])
            wanted = np.flatnonzero(np.repeat([row.request.logprobs is not None for row in rows], counts))
            on_wanted = upload(self._device, wanted)[0] if len(wanted) else None
            unadjusted = None if on_wanted is None else logits[on_wanted]
            longest = max(row.start + row.width for row in rows)
            draws = Draws(draw_slots, batch.positions[picks], longest)
            tokens = self._sampler.sample(logits[:, : self._vocab_size], draws, masks)
            valid = tokens.clamp(min=0)  # a failed row may already be in the next step
            self.slots.tokens[on_draw_slots, draws.positions + 1] = valid
            if unadjusted is not None:
                del logits
                scores = logprobs.score(unadjusted, valid[on_wanted], _most_alternatives(rows), self._vocab_size)
            if counts.max() > 1:
                advances = advances - self._count_rejected(rows, counts, tokens)
        self.slots.lengths.index_add_(0, on_slots, advances)
        prompt_scores = self._score_prompts(forward, (ends - forward.widths).tolist())
        download = Download(self._device, [tokens, *scores, *prompt_scores])
        return Launched(rows, download, bool(scores), bool(prompt_scores))

    def _place_drafts(self, rows: list[Row]) -> None:
        drafts = [(row.slot, row.count + n, token) for row in rows if row.drafts for n, token in enumerate(row.drafts)]
        if drafts:
            slots, offsets, tokens = upload(self._device, *np.array(drafts).T)
            self.slots.tokens[slots, self.slots.lengths[slots] + offsets] = tokens

    def _count_rejected(self, rows: list[Row], counts: Ints, tokens: Tensor) -> Tensor:
        """A draft holds if it is the token that was sampled in its place, and so is every draft before it."""
        most = int(counts.max()) - 1
        drafts = [row.drafts + [-2] * (most - len(row.drafts)) for row in rows]  # no token is -2
        draws = np.minimum((np.cumsum(counts) - counts)[:, None] + np.arange(most), len(tokens) - 1)
        on_drafts, on_draws, offered = upload(self._device, drafts, draws, np.maximum(counts - 1, 0))
        return offered - (tokens[on_draws] == on_drafts).cumprod(dim=1).sum(dim=1).int()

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
