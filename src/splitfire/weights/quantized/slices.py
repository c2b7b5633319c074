"""Finds the parts of a checkpoint's codes and scales that belong to a rank's slice of a matrix."""

import math

import torch

from splitfire.errors import SplitfireError
from splitfire.sizes import cdiv
from splitfire.weights.pieces import Piece

WIDEST_BLOCK = 128  # the most inputs that share a scale in the kernels


def in_blocks(
    piece: Piece, name: str, block: tuple[int, int], dtype: torch.dtype | None = None, *, transposed: bool | None = None
) -> Piece:
    """Return the matching part of the tensor `name`, which has one value for each block of the piece's tensor.

    That tensor is transposed if the piece's is, unless `transposed` says otherwise.
    """
    sizes = (1, *block) if len(piece.shape) == 3 else block  # no block spans two experts
    shape = tuple(cdiv(length, size) for length, size in zip(piece.shape, sizes, strict=True))
    part = tuple(_covering(span, size) for span, size in zip(piece.ranges, sizes, strict=True))
    return Piece(name, shape, part, transposed=piece.transposed if transposed is None else transposed, dtype=dtype)


def for_each_output(piece: Piece, name: str, shape: tuple[int, ...] | None) -> Piece:
    """Return the matching part of a tensor that has one value for each output.

    `shape` is the stored one, if that is known, because the tools differ in which dimensions of 1 they add.
    """
    *experts, outputs, _ = piece.shape
    expected = (*experts, outputs, 1)
    if shape is None or _without_ones(shape) != _without_ones(expected):
        shape = expected  # the loader reports any other shape
    spans = iter(span for span, size in zip(piece.ranges[:-1], expected, strict=False) if size > 1)
    return Piece(name, shape, tuple(next(spans) if size > 1 else range(1) for size in shape))


def for_whole_matrix(piece: Piece, name: str, shape: tuple[int, ...] | None) -> Piece:
    """Return the one value that a tensor has for all of a piece's weights. `shape` is the stored one, if it is known.

    Fused experts may share a value, or have one each, or have one for each expert's gate and one for its up projection.
    """
    if shape is None or math.prod(shape) == 1:
        return Piece(name, shape or ())
    if len(piece.shape) == 3 and shape[0] == piece.shape[0]:
        count = math.prod(shape[1:])
        halves = _covering(piece.ranges[1], cdiv(piece.shape[1], 2))
        if count == 1 or (count == 2 and len(halves) == 1 and not piece.paired):
            return Piece(name, shape, (piece.ranges[0], *(halves if size == 2 else range(1) for size in shape[1:])))
    raise SplitfireError(f"the weight {name} has shape {shape}, but config.json implies one value for each matrix")


def fitting_block(pieces: list[Piece], stored_block: tuple[int, int]) -> tuple[int, int]:
    """Return the outputs and inputs of a block that never straddles two pieces or two of the checkpoint's blocks.

    In `stored_block`, 0 stands for a whole dimension. Ranks with equal shares get the same block, so that the first
    rank's memory plan holds for all.
    """
    stored_outputs, stored_inputs = stored_block
    # Only the last block may be partial, so every piece but the last must end on a block's edge.
    output_edges = [piece.local_shape[-2] for piece in pieces[:-1]]
    if stored_outputs:
        output_edges += [edge for piece in pieces for edge in _edges(piece, -2)]
    input_edges = _edges(pieces[0], -1) if stored_inputs else []
    return math.gcd(stored_outputs or WIDEST_BLOCK, *output_edges), math.gcd(WIDEST_BLOCK, stored_inputs, *input_edges)


def _edges(piece: Piece, dimension: int) -> list[int]:
    """Return the start and the length of a piece along a dimension, unless the piece has all of that dimension."""
    span = piece.ranges[dimension]
    return [] if len(span) == piece.shape[dimension] else [span.start, len(span)]


def _covering(span: range, size: int) -> range:
    """Return the blocks of this size that a range touches."""
    return range(span.start // size, cdiv(span.stop, size))


def _without_ones(shape: tuple[int, ...]) -> list[int]:
    return [size for size in shape if size != 1]
