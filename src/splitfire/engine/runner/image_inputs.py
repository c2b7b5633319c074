"""Describes a step's images to the layers, and brings their embeddings from the leader to the other ranks."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from splitfire.engine.runner.host_copies import upload
from splitfire.kernels.batch import BatchImages, ImageBlock, Ints
from splitfire.kernels.streams import Streams
from splitfire.models.decoder import Decoder
from splitfire.scheduler.step import Row, RowImages
from splitfire.vision.base import Vision


def rope_offsets(rows: Sequence[RowImages | None], widths: Ints) -> Ints:
    """Return `Batch.rope_offsets`. They are right for the rows that have no image tokens."""
    if not any(rows):
        return np.zeros(widths.sum(), np.int32)
    return np.repeat(np.array([row.rope_offset if row else 0 for row in rows], np.int32), widths)


def describe_images(
    vision: Vision, streams: Streams, rows: Sequence[RowImages | None], slots: Ints, widths: Ints, starts: Sequence[int]
) -> BatchImages:
    """`starts` has each row's first position, which is exact in a prompt."""
    offsets = np.repeat(rope_offsets(rows, widths)[:, None], 3, axis=1)  # in time, rows and columns
    blocks = []
    for row, slot, start, end, width in zip(rows, slots, starts, np.cumsum(widths), widths, strict=True):
        for span in row.spans if row else ():
            first = int(end - width + span.position - start)
            blocks.append(ImageBlock(slice(first, first + span.tokens), int(slot), span.position))
            if span.columns:
                ramp = np.arange(span.tokens)
                places = np.stack([0 * ramp, *divmod(span.skipped + ramp, span.columns)], axis=1)
                offsets[first : first + span.tokens] = span.rope_start + places - (span.position + ramp)[:, None]
                offsets[first + span.tokens : end] = span.rope_offset
    indices = np.concatenate([np.arange(block.tokens.start, block.tokens.stop) for block in blocks])
    tokens, by_frequency = upload(streams, indices, offsets[:, list(vision.rope_axes)])
    return BatchImages(tokens, by_frequency if vision.rope_axes else None, blocks if vision.attends_both_ways else [])


def gather_embeddings(model: Decoder, rows: list[Row], count: int) -> Tensor:
    """Return the embeddings of the rows' image tokens on each rank of the last stage. They come from the leader."""
    kernels = model.kernels
    joined = torch.zeros((count, model.config.hidden_size), dtype=kernels.activation_dtype, device=kernels.device)
    first = 0
    for part in (part for row in rows for part in row.embeddings):
        joined[first : first + len(part)].copy_(part, non_blocking=True)
        first += len(part)
    model.mesh.all_reduce(joined)
    return joined
