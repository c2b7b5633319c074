"""Decodes quantized weights in registers, and lays them out so that this takes few instructions.

At an H200's rate of reading, a 4-bit weight has time for three instructions. So codes are decoded in pairs, one in
each half of a word, and no weight moves between threads. The tensor cores want each of four neighbouring threads to
hold two of every eight inputs. `interleave` therefore rearranges each run of four words: input `8 * pair + 2 * word +
half` of the run goes to bit `bits * pair + 16 * half` of that word.
"""

from dataclasses import dataclass, replace

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.quantized import QuantizedMatrix
from splitfire.sizes import cdiv

_RUN_WORDS = 4
_INTERLEAVED_RUNS = 256  # by one program
_TRANSPOSED_BYTES = 16 << 20  # at a time


@dataclass(frozen=True, slots=True)
class InterleavedMatrix(QuantizedMatrix):
    """A matrix whose words are in the order that this file describes."""


@triton.jit
def _halves(bits: tl.tensor, half: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Read each word as two floats of the kind `half`, in a new last axis."""
    if half == tl.bfloat16 and dtype == tl.float32:
        values = tl.join(bits << 16, bits & 0xFFFF0000).to(tl.float32, bitcast=True)
    else:
        values = tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(half, bitcast=True)
    return values


@triton.jit
def _pair(words: tl.tensor, PAIR: tl.constexpr, CODES: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Decode one code from each half of the words. Subnormal floats do the work, and every result is exact."""
    IS_FP16: tl.constexpr = dtype == tl.float16
    if CODES == "e4m3":  # moving a float's fields into a wider float divides it by a power of two
        top = words << 8 * (1 - PAIR)
        values = _halves(top & 0x80008000 | (top >> 1) & 0x3F803F80, tl.float16, dtype)
    else:
        SHIFT: tl.constexpr = 0 if CODES == "int8" else 4 * (PAIR % 2)  # of the code within its byte
        bits = words >> 8 * (PAIR if CODES == "int8" else PAIR // 2)
        bits &= 0x00FF00FF if CODES == "int8" else 0x000F000F << SHIFT
        half: tl.constexpr = tl.float16 if IS_FP16 else tl.bfloat16
        LARGEST: tl.constexpr = 15 if IS_FP16 else 127  # the largest exponent
        if CODES == "e2m1" and IS_FP16:
            bits = (bits << 12 - SHIFT) & 0x80008000 | (bits << 9 - SHIFT) & 0x0E000E00
        elif CODES == "e2m1":  # the product has two copies of the code: one for its sign, and one for the rest
            bits = bits * (0x1040 >> SHIFT) & 0x81C081C0
        # An integer needs no moving: a float with only a low byte is that byte times the least float.
        values = _halves(bits, half, dtype)
        values *= tl.full([], 2.0 ** (LARGEST - (1 if CODES == "e2m1" else SHIFT)), values.dtype)
    return values


@triton.jit
def decode_codes(words: tl.tensor, CODES: tl.constexpr, INTERLEAVED: tl.constexpr, dtype: tl.constexpr) -> tl.tensor:
    """Turn [columns, words] into [columns, inputs] floats, which are the codes' values times `code_unit`."""
    COLUMNS: tl.constexpr = words.shape[0]
    WORDS: tl.constexpr = words.shape[1]
    PAIRS: tl.constexpr = 4 if CODES == "int4" or CODES == "e2m1" else 2
    words = words.to(tl.uint32, bitcast=True)
    if PAIRS == 4:
        even = tl.join(_pair(words, 0, CODES, dtype), _pair(words, 2, CODES, dtype))
        odd = tl.join(_pair(words, 1, CODES, dtype), _pair(words, 3, CODES, dtype))
        values = tl.join(even, odd)
    else:
        values = tl.join(_pair(words, 0, CODES, dtype), _pair(words, 1, CODES, dtype))
    if INTERLEAVED:
        values = tl.permute(tl.reshape(values, [COLUMNS, WORDS // 4, 4, 2, PAIRS]), 0, 1, 4, 2, 3)
    return tl.reshape(values, [COLUMNS, WORDS * 2 * PAIRS])


@triton.constexpr_function
def code_unit(codes: str | None, dtype: tl.dtype) -> float:
    """Return the factor in the results of `decode_codes`. Taking it out of the scales costs less than out of them."""
    if codes in ("int4", "int8"):
        return 2.0**-9 if dtype == tl.float16 else 2.0**-6
    return 2.0**-8 if codes == "e4m3" else 1.0


@triton.jit
def decode_scales(stored: tl.tensor) -> tl.tensor:
    """Return scales as floats. Bytes are E8M0 if they are unsigned, and E4M3 if they are signed."""
    if stored.dtype == tl.uint8:
        scales = (stored.to(tl.uint32) << 23).to(tl.float32, bitcast=True)
    elif stored.dtype == tl.int8:  # Ampere has no FP8 type
        bits = (stored.to(tl.int16) << 7) & -0x4080
        scales = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256.0
    else:
        scales = stored
    return scales


@triton.jit(do_not_specialize=["runs"])
def _interleave(words: tl.tensor, runs: tl.int64, BITS: tl.constexpr, RUNS: tl.constexpr) -> None:
    EACH: tl.constexpr = 32 // BITS  # codes in a word
    run = tl.program_id(0).to(tl.int64) * RUNS + tl.arange(0, RUNS)[:, None]
    places = words + 4 * run + tl.arange(0, 4)[None, :]
    stored = tl.load(places, run < runs, 0).to(tl.uint32, bitcast=True)
    shifts = (BITS * tl.arange(0, EACH)).to(tl.uint32)[None, None, :]
    codes = tl.reshape((stored[:, :, None] >> shifts) & (2**BITS - 1), [RUNS, EACH // 2, 4, 2])
    codes = tl.reshape(tl.permute(codes, 0, 2, 3, 1), [RUNS, 4, EACH])
    rearranged = tl.sum(codes << shifts, axis=2).to(tl.int32, bitcast=True)
    tl.debug_barrier()  # several threads may read a word, and all must do so before it is overwritten
    tl.store(places, rearranged, run < runs)


def interleave(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Rearrange the matrix's words in place. A matrix whose rows are not whole runs stays as it is, and is slower."""
    if matrix.words.shape[-1] % _RUN_WORDS:
        return matrix
    runs = matrix.words.numel() // _RUN_WORDS
    launch(_interleave, cdiv(runs, _INTERLEAVED_RUNS))(matrix.words, runs, matrix.coding.bits, _INTERLEAVED_RUNS)
    return InterleavedMatrix(
        matrix.coding, matrix.outputs, matrix.words, matrix.scales, matrix.zero_points, matrix.factors
    )


def with_outputs_adjacent(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """Transpose the scales and zero points in memory, in place, so that a step of the matmul reads whole lines."""
    zero_points = None if matrix.zero_points is None else _transpose_in_place(matrix.zero_points)
    return replace(matrix, scales=_transpose_in_place(matrix.scales), zero_points=zero_points)


def _transpose_in_place(tensor: Tensor) -> Tensor:
    """Return a tensor with the same shape and values, whose last two dimensions have changed places in memory."""
    *experts, outputs, groups = tensor.shape
    matrices = tensor.view(-1, outputs, groups)
    for some in matrices.split(max(1, _TRANSPOSED_BYTES // matrices[0].nbytes)):
        some.view(-1, groups, outputs).copy_(some.clone().mT)
    return tensor.view(*experts, groups, outputs).mT
