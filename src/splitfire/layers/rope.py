"""The table of rotary angles, with each way of stretching it to a longer context."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from splitfire.checkpoint.config import RopeConfig
from splitfire.kernels.batch import Batch


class Rope:
    """A table of angles. Its length is the worker's context, which is known only after the layers are built."""

    def __init__(self, config: RopeConfig, head_size: int) -> None:
        self.table = torch.empty(0)
        self.position_bytes = 4 * config.rotated(head_size)
        self._config = config
        self._head_size = head_size

    def cover(self, positions: int, device: torch.device) -> Tensor:
        """Lengthen the table if need be, and return it. Whoever captures graphs that read it has to keep it alive."""
        if len(self.table) < positions:
            self.table = rope_table(self._config, self._head_size, positions, device)
        return self.table

    def for_batch(self, batch: Batch) -> tuple[Tensor, Batch]:
        """Return the table, and the batch whose offsets lead to its rows.

        Each frequency of an image's token has a position of its own, so a batch with images gets a row for each token.
        """
        if not batch.images or batch.images.rope_offsets is None:
            return self.table, batch
        positions = batch.positions
        table = self.table.gather(0, (positions[:, None] + batch.images.rope_offsets).repeat(1, 2).long())
        rows = torch.arange(len(positions), dtype=torch.int32, device=positions.device)
        return table, replace(batch, rope_offsets=rows - positions)


def rope_table(config: RopeConfig, head_size: int, positions: int, device: torch.device) -> Tensor:
    """Return a table with a row for each position: a cosine for each pair that is rotated, and then the sines.

    All of the arithmetic is in float32, because the models were trained with its rounding.
    """
    rotated = config.rotated(head_size)
    # Proportional rope keeps the first frequencies of a whole head. Other kinds spread theirs over the rotated part.
    span = head_size if config.rope_type == "proportional" else rotated
    frequencies = 1.0 / config.rope_theta ** (torch.arange(0, rotated, 2, dtype=torch.float32) / span)
    kept = _share_unstretched(config, frequencies, span)
    frequencies = frequencies * kept + frequencies / config.factor * (1 - kept)
    angles = torch.arange(positions, dtype=torch.float32, device=device)[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(_amplitude(config))


def _share_unstretched(config: RopeConfig, frequencies: Tensor, head_size: int) -> Tensor:
    """Return a number for each frequency: from 1 if it stays as trained, to 0 if it is divided by the whole factor."""
    trained = config.original_max_position_embeddings
    if config.rope_type == "llama3":
        turns = trained * frequencies / (2 * math.pi)
        band = max(config.high_freq_factor - config.low_freq_factor, 1e-9)
        return ((turns - config.low_freq_factor) / band).clamp(0, 1)
    if config.rope_type == "yarn":

        def index_with(turns: float) -> float:
            """Return the index of the frequency that makes that many turns over the trained context."""
            return head_size * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(config.rope_theta))

        low = index_with(config.beta_fast)
        high = index_with(config.beta_slow)
        if config.truncate:
            low = math.floor(low)
            high = math.ceil(high)
        low = max(low, 0)
        high = min(high, head_size - 1)
        return 1 - ((torch.arange(len(frequencies)) - low) / max(high - low, 1e-3)).clamp(0, 1)
    return torch.full_like(frequencies, 1.0 if config.rope_type == "default" else 0.0)


def _amplitude(config: RopeConfig) -> float:
    """Return the factor by which YaRN scales the cosines and sines, or 1 for other kinds of rope."""
    if config.rope_type != "yarn":
        return 1.0
    if config.attention_factor is not None:
        return config.attention_factor
    growth = 0.1 * math.log(max(config.factor, 1))
    if config.mscale and config.mscale_all_dim:
        return (1 + growth * config.mscale) / (1 + growth * config.mscale_all_dim)
    return 1 + growth
