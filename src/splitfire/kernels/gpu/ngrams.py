"""N-gram memory in Triton. The look-up reads pinned host memory in place, so a graph can capture it."""

import triton
import triton.language as tl
from torch import Tensor

from splitfire.kernels.batch import Batch
from splitfire.kernels.gpu.fp8_kv import widen
from splitfire.kernels.gpu.launch import launch
from splitfire.kernels.reference.ngrams import LEAST_MATCH, SCALE_GROUP, NgramHash, NgramRows, Ngrams
from splitfire.kernels.specs import NgramSpec

_GATED_COLUMNS = 1024


@triton.jit(do_not_specialize=["pad_id"])
def _look_up_ngrams(
    ids: tl.tensor,
    earlier_ids: tl.tensor,
    positions: tl.tensor,
    compressed_ids: tl.tensor,  # this and the next three are an `NgramHash`
    multipliers: tl.tensor,
    heads: tl.tensor,
    pad_id: int,
    codes: tl.tensor,
    scales: tl.tensor,
    out: tl.tensor,
    LONGEST: tl.constexpr,
    SIZE: tl.constexpr,
    GROUP: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    head = tl.program_id(1)
    position = tl.load(positions + token)
    length = tl.load(heads + 3 * head)
    hashed = tl.load(compressed_ids + tl.load(ids + token)).to(tl.int64) * tl.load(multipliers)
    for distance in tl.static_range(1, LONGEST):
        earlier = tl.where(distance > position, pad_id, tl.load(earlier_ids + token * (LONGEST - 1) + distance - 1))
        term = tl.load(compressed_ids + earlier).to(tl.int64) * tl.load(multipliers + distance)
        hashed = tl.where(distance < length, hashed ^ term, hashed)
    row = tl.load(heads + 3 * head + 2) + hashed % tl.load(heads + 3 * head + 1)

    columns = tl.arange(0, triton.next_power_of_2(SIZE))
    present = columns < SIZE
    values = widen(tl.load(codes + row * SIZE + columns, present, 0), tl.float32)
    exponents = tl.load(scales + row * (SIZE // GROUP) + columns // GROUP, present, 0)
    values *= (exponents.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    tl.store(out + (token * tl.num_programs(1) + head) * SIZE + columns, values.to(out.dtype.element_ty), present)


@triton.jit
def _add_gated(
    stream: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    weights: tl.tensor,
    stream_stride: int,
    key_stride: int,
    value_stride: int,
    eps: float,
    LEAST: tl.constexpr,
    SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    stream += token * stream_stride
    products = tl.zeros([BLOCK], tl.float32)
    stream_squares = tl.zeros([BLOCK], tl.float32)
    key_squares = tl.zeros([BLOCK], tl.float32)
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(stream + columns, columns < SIZE, 0.0).to(tl.float32)
        k = tl.load(key + token * key_stride + columns, columns < SIZE, 0.0).to(tl.float32)
        products += x * k * tl.load(weights + columns, columns < SIZE, 0.0)
        stream_squares += x * x
        key_squares += k * k
    match = tl.sum(products) * tl.rsqrt(tl.sum(stream_squares) / SIZE + eps) * SIZE**-0.5
    match *= tl.rsqrt(tl.sum(key_squares) / SIZE + eps)
    root = tl.sqrt(tl.maximum(tl.abs(match), LEAST))
    gate = tl.sigmoid(tl.where(match < 0, -root, root))
    for start in range(0, SIZE, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(stream + columns, columns < SIZE, 0.0).to(tl.float32)
        x += gate * tl.load(value + token * value_stride + columns, columns < SIZE, 0.0).to(tl.float32)
        tl.store(stream + columns, x.to(stream.dtype.element_ty), columns < SIZE)


class TritonNgrams(Ngrams):
    name = "triton"

    def look_up(self, spec: NgramSpec, batch: Batch, hashing: NgramHash, table: NgramRows) -> Tensor:
        tokens = len(batch.ids)
        out = batch.ids.new_empty((tokens, spec.heads * spec.head_size), dtype=self.precision.activation)
        launch(_look_up_ngrams, tokens, spec.heads)(
            batch.ids, batch.earlier_ids, batch.positions, *hashing, *table, out,
            spec.longest, spec.head_size, SCALE_GROUP, num_warps=1,
        )  # fmt: skip
        return out

    def add_gated(self, stream: Tensor, key: Tensor, value: Tensor, weights: Tensor, eps: float) -> None:
        tokens, size = stream.shape
        strides = stream.stride(0), key.stride(0), value.stride(0)
        launch(_add_gated, tokens)(stream, key, value, weights, *strides, eps, LEAST_MATCH, size, _GATED_COLUMNS)
