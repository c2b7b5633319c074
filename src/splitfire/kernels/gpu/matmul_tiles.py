"""How a matmul by experts, or by quantized or lossless weights, is cut up on a GPU."""

from dataclasses import dataclass
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from splitfire.kernels.gpu.tiles import HOPPER_SHARED_BYTES
from splitfire.kernels.quantized import Coding
from splitfire.sizes import cdiv

_SHORT_INPUTS = 512  # a program with so few inputs takes more outputs, or it would spend its time in starting
_MOST_SPLITS = 16
_LEAST_STEPS = 2  # of one split
_RESIDENT_ROWS = 64  # a processor needs programs with this many rows together, to keep enough loads in flight
_Side = Annotated[int, Meta(ge=16, le=512)]


class MatmulTile(Struct, frozen=True):
    """The settings of one matmul launch. Any settings give the same result, apart from rounding."""

    rows: _Side  # tokens, or one expert's choices, that a program multiplies
    columns: _Side  # its outputs
    depth: _Side  # how many inputs it reads in one step
    warps: Literal[4, 8]
    stages: Annotated[int, Meta(ge=1, le=8)]

    def __post_init__(self) -> None:
        if any(side.bit_count() != 1 for side in (self.rows, self.columns, self.depth)):
            raise ValueError("a tile's sides must be powers of two")

    @property
    def can_split(self) -> bool:
        """Whether the inputs may be split. A large tile has no registers to spare for storing float32 results."""
        return self.rows <= _RESIDENT_ROWS


class MatmulTiles(Struct, frozen=True):
    """A tile for each number of rows. There are only three, because each is a kernel to compile at start-up."""

    few: MatmulTile  # reading the weights takes all of the time
    some: MatmulTile
    many: MatmulTile  # the tensor cores take all of the time

    def for_rows(self, rows: float, *, routed: bool) -> MatmulTile:
        """Return the tile for a matrix's rows. With routes, that is an average, and busy experts get far more."""
        if rows <= self.few.rows * (0.5 if routed else 1):
            return self.few
        return self.some if rows <= self.some.rows * (0.75 if routed else 1) else self.many


@dataclass(frozen=True)
class MatmulKind:
    """What a matrix's tiles depend on."""

    coding: Coding | None
    input_bits: int  # of the activations as the tensor cores get them
    inputs: int

    @property
    def weight_bits(self) -> int:
        return self.coding.bits if self.coding else self.input_bits

    @property
    def has_short_inputs(self) -> bool:
        return self.inputs <= _SHORT_INPUTS

    @property
    def key(self) -> str:
        """The name under which tuned tiles are kept."""
        weights = f"{self.coding.codes} in groups of {self.coding.block[1]}" if self.coding else "plain"
        return f"{weights}, {'few' if self.has_short_inputs else 'many'} {self.input_bits}-bit inputs"


@cache
def default_matmul_tiles(kind: MatmulKind, shared_bytes: int) -> MatmulTiles:
    if kind.input_bits == 32:  # float32 does not use the tensor cores, and large tiles take minutes to compile
        small = MatmulTile(32, 64, 64, warps=4, stages=2)
        return MatmulTiles(small, small, small)
    is_hopper = shared_bytes >= HOPPER_SHARED_BYTES
    line = 1024 // kind.weight_bits  # the weights in a cache line, which a step should read whole
    few = MatmulTile(16, 128 if is_hopper and kind.weight_bits == 4 else 64, line, warps=4, stages=4)
    if kind.has_short_inputs:
        few = MatmulTile(16, 128, min(line, 128), warps=4, stages=3)
    some = MatmulTile(64, 128, 128 if kind.weight_bits == 4 else 64, warps=4, stages=3)
    # Wide tiles read the least from the L2 cache. FP8 needs a second set of sums, which leaves no room for one.
    columns = 256 if is_hopper and kind.input_bits == 16 else 128
    many = MatmulTile(128, columns, 1024 // kind.input_bits, warps=8, stages=4 if is_hopper else 3)
    return MatmulTiles(few, some, many)


@cache
def lossless_tiles(input_bytes: int, shared_bytes: int) -> MatmulTiles:
    if input_bytes > 2:
        small = MatmulTile(32, 64, 128, warps=4, stages=1)
        return MatmulTiles(small, small, small)
    return MatmulTiles(
        few=MatmulTile(16, 64, 256, warps=4, stages=3),
        some=MatmulTile(64, 128, 128, warps=8, stages=3),
        many=MatmulTile(128, 128, 128, warps=8, stages=4 if shared_bytes >= HOPPER_SHARED_BYTES else 2),
    )


def count_splits(tile: MatmulTile, programs: int, steps: int, processors: int) -> int:
    """Return into how many runs to split the inputs, so that a matmul with few programs still fills the GPU."""
    if programs >= processors or not tile.can_split:
        return 1
    resident = _RESIDENT_ROWS // tile.rows
    splits = max(1, min(resident * processors // programs, steps // _LEAST_STEPS, _MOST_SPLITS))
    return cdiv(steps, cdiv(steps, splits))  # so that no split is empty
