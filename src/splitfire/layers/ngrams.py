"""N-gram memory (Engram), which adds to the residual streams what a table holds for the last few tokens."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.kernels.batch import Batch
from splitfire.kernels.specs import NgramSpec
from splitfire.layers.block import Cache
from splitfire.layers.builder import Builder
from splitfire.layers.hyper import HyperBlock, HyperResidual
from splitfire.weights.ngrams import CompressedIds, HashConstants, HostTable, multipliers
from splitfire.weights.pieces import Piece


@dataclass(frozen=True)
class NgramShape:
    longest: int  # n-grams have from 2 to this many tokens, and each length has the same number of heads
    row_counts: Sequence[int]  # each head's rows in the table, starting with those of the shortest n-grams
    head_size: int
    compressed_vocab_size: int
    pad_id: int
    streams: int


class NgramMemory:
    """Each rank holds the rows of some heads, and the part of the projection that takes them in."""

    def __init__(self, build: Builder, name: str, config: ModelConfig, index: int, shape: NgramShape) -> None:
        kernels = build.kernels
        hidden = config.hidden_size
        counts = shape.row_counts
        heads = build.mesh.share_unevenly(len(counts), "n-gram heads")
        rows = range(sum(counts[: heads.start]), sum(counts[: heads.stop]))
        lengths = [2 + head * (shape.longest - 1) // len(counts) for head in heads]
        factors = multipliers(index, shape.longest, shape.compressed_vocab_size)
        ids = build.keep(CompressedIds(build.folder, config.vocab_size, shape.compressed_vocab_size, kernels))
        self._constants = build.keep(
            HashConstants(ids, factors, lengths, counts[heads.start : heads.stop], shape.pad_id)
        )
        self._table = build.keep(
            HostTable(f"{name}.embed", (sum(counts), shape.head_size), rows, kernels, build.dtypes)
        )

        # The projection gives a key for each stream, and then the value. Each is a matrix of its own, because every
        # all-reduce of a pass has to have the hidden size.
        inputs = range(heads.start * shape.head_size, heads.stop * shape.head_size)
        whole = (shape.streams + 1) * hidden, len(counts) * shape.head_size
        outputs = [range(start, start + hidden) for start in range(0, whole[0], hidden)]
        *self._keys, self._value = (
            build.matrix(Piece(f"{name}.wkv.weight", whole, (part, inputs))) for part in outputs
        )
        halves = (Piece(f"{name}.{half}_weight", (shape.streams, hidden)) for half in "qk")
        self._weights = build.vector(*halves, exact=True, convert=_with_product_first)

        self._spec = build.needs(NgramSpec(shape.longest, len(heads), shape.head_size, hidden))
        self._kernels = kernels
        self._all_reduce = build.all_reduce
        self._eps = config.rms_norm_eps
        self.peak_activations = 2 * len(inputs) + 3 * hidden  # per token; a matmul may copy its inputs

    def __call__(self, streams: Sequence[Tensor], batch: Batch) -> None:
        """Add to each [tokens, hidden] stream, in place."""
        ngrams = self._kernels.ngrams
        found = ngrams.look_up(self._spec, batch, self._constants.hashing, self._table.rows)
        value = self._all_reduce(self._value.multiply(found))
        for stream, key, weights in zip(streams, self._keys, self._weights.tensor, strict=False):
            ngrams.add_gated(stream, self._all_reduce(key.multiply(found)), value, weights, self._eps)


def _with_product_first(halves: Tensor) -> Tensor:
    """Replace the weights of the streams' norms with their products with those of the keys' norms, which follow."""
    of_streams, of_keys = halves.chunk(2)
    of_streams.mul_(of_keys)
    return halves


class NgramBlock:
    """A block that n-gram memory precedes. It has to be in the first pipeline stage, which alone has the ids."""

    def __init__(self, memory: NgramMemory, block: HyperBlock) -> None:
        self.mixer = block.mixer
        self.mlps = block.mlps
        self.memory = memory
        self._block = block

    def __call__(self, stream: HyperResidual, batch: Batch, cache: Cache) -> None:
        self.memory(stream.streams.unbind(1), batch)
        self._block(stream, batch, cache)
