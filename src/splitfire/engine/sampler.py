"""Turns logits into tokens on the device: bias, penalties, grammar masks and top-k, then the kernel's draw."""

import hashlib
import math
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from splitfire.engine.transfer import upload
from splitfire.kernels.batch import Ints
from splitfire.kernels.reference import Kernels
from splitfire.protocol.request import Request

BLOCK_ROWS = 32  # the rarer options take this many rows at a time, which bounds their memory
_GREEDY_BELOW = 1e-5


@dataclass(frozen=True)
class Masks:
    """The tokens that grammars allow, one bit each, for some rows of the logits."""

    rows: list[int]
    bits: Ints  # [rows, words]


@dataclass(frozen=True)
class Draws:
    """Whose each row of the logits is, and the position of the last token that it has seen."""

    slots: Ints
    positions: Tensor
    longest: int  # an upper bound on any position plus one


class Sampler:
    """Settings stay on the host, by slot; each step sends those of its rows."""

    def __init__(self, kernels: Kernels, slots: int, history: Tensor) -> None:
        self._kernels = kernels
        self._device = kernels.device
        self._history = history  # [slots, context]: every request's tokens
        self._controls = np.zeros((slots, 3), np.float32)
        self._seeds = np.zeros((slots, 2), np.int32)
        self._top_k = np.zeros(slots, np.int64)
        self._penalties = np.zeros((slots, 3), np.float32)
        self._prompt_lengths = np.zeros(slots, np.int32)
        self._penalised = np.zeros(slots, np.bool_)
        self._biases: dict[int, tuple[Ints, NDArray[np.float32]]] = {}

    def admit(self, slot: int, request: Request) -> None:
        s = request.sampling
        greedy = min(s.temperature, s.top_p) < _GREEDY_BELOW or s.top_k == 1
        self._controls[slot] = 0 if greedy else s.temperature, s.top_p, s.min_p
        self._top_k[slot] = 0 if greedy else s.top_k
        # Hashed, so that neighbouring seeds have unrelated noise.
        self._seeds[slot] = np.frombuffer(hashlib.blake2b(str(s.seed).encode(), digest_size=8).digest(), "<i4")
        penalties = max(s.repetition_penalty, 1e-6), s.frequency_penalty, s.presence_penalty
        self._penalties[slot], self._penalised[slot] = penalties, penalties != (1, 0, 0)
        self._prompt_lengths[slot] = len(request.prompt)
        self._biases.pop(slot, None)
        if s.logit_bias:
            ids, values = zip(*s.logit_bias, strict=True)
            self._biases[slot] = np.array(ids, np.int32), np.array(values, np.float32)

    def sample(self, logits: Tensor, draws: Draws, masks: Masks | None) -> Tensor:
        """Overwrites `logits`."""
        if self._biases:
            self._add_biases(logits, draws.slots)
        for rows in _blocks(self._penalised[draws.slots]):
            self._penalise(logits, rows, draws)
        if masks:
            for first in range(0, len(masks.rows), BLOCK_ROWS):
                self._mask(logits, masks.rows[first : first + BLOCK_ROWS], masks.bits[first : first + BLOCK_ROWS])
        top_k = self._top_k[draws.slots]
        for rows in _blocks((top_k > 0) & (top_k < logits.shape[1])):
            self._keep_top_k(logits, rows, top_k[rows])
        return self.draw(logits, draws.slots, draws.positions)

    def draw(self, logits: Tensor, slots: Ints, positions: Tensor) -> Tensor:
        """With temperature, top_p, min_p and each position's noise, but no other adjustment."""
        controls, seeds = upload(self._device, self._controls[slots], self._seeds[slots])
        return self._kernels.sample(logits, controls, seeds, positions)

    def _add_biases(self, logits: Tensor, slots: Ints) -> None:
        biased = [(row, *self._biases[slot]) for row, slot in enumerate(slots.tolist()) if slot in self._biases]
        if biased:
            columns = zip(*((np.full(len(ids), row), ids, values) for row, ids, values in biased), strict=True)
            rows, ids, values = upload(self._device, *map(np.concatenate, columns))
            logits[rows, ids] += values

    def _penalise(self, logits: Tensor, chosen: NDArray[np.intp], draws: Draws) -> None:
        """Counts come from the tokens themselves, so pre-emption and rejected drafts leave nothing to undo."""
        own = draws.slots[chosen]
        rows, slots, prompt_lengths, penalties = upload(
            self._device, chosen, own, self._prompt_lengths[own], self._penalties[own]
        )
        repetition, frequency, presence = penalties[:, :, None].unbind(1)
        some, tokens = logits[rows], self._history[slots, : draws.longest].long()
        places = torch.arange(draws.longest, device=self._device)
        past = places <= draws.positions[rows, None]
        counts = torch.zeros_like(some).scatter_add_(1, tokens, past.to(some.dtype))
        some = torch.where(counts > 0, torch.where(some > 0, some / repetition, some * repetition), some)
        counts.zero_().scatter_add_(1, tokens, (past & (places >= prompt_lengths[:, None])).to(some.dtype))
        logits[rows] = some - frequency * counts - presence * (counts > 0)

    def _mask(self, logits: Tensor, chosen: list[int], words: Ints) -> None:
        rows, bits = upload(self._device, chosen, words)
        allowed = (bits[:, :, None] >> torch.arange(32, dtype=torch.int32, device=self._device)).flatten(1) & 1
        logits[rows] = logits[rows].masked_fill_(allowed[:, : logits.shape[1]] == 0, -math.inf)

    def _keep_top_k(self, logits: Tensor, chosen: NDArray[np.intp], top_k: NDArray[np.int64]) -> None:
        rows, ranks = upload(self._device, chosen, top_k - 1)
        some = logits[rows]
        least = some.topk(int(top_k.max()), dim=1).values.gather(1, ranks.long()[:, None])
        logits[rows] = some.masked_fill_(some < least, -math.inf)


def _blocks(chosen: NDArray[np.bool_]) -> list[NDArray[np.intp]]:
    rows = np.flatnonzero(chosen)
    return [rows[first : first + BLOCK_ROWS] for first in range(0, len(rows), BLOCK_ROWS)]
