"""Each running request's state on the device, so that a step can be launched before the last one has ended."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.engine.runner.host_copies import Packet, upload
from splitfire.engine.runner.image_inputs import describe_images, rope_offsets
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import DECODE_WIDTH, MAX_SHARED_TOKENS, Batch, BatchImages, BatchShape, Ints, ramps
from splitfire.kernels.states import NO_STATE
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import DEVICE_DRAFT, Fold, PassSize, RowImages, SharedPrefix, Step, has_image_tokens
from splitfire.sizes import cdiv
from splitfire.vision.base import Vision

_BATCH_ARRAYS = 11
_NO_ROWS = np.zeros(0, np.int32)
_LOOKAHEAD = 2  # a draft head writes this far past a token's position, and does so for padding too


@dataclass(frozen=True)
class PackedBatch:
    """A batch whose tensors lie in one packet, so that one copy puts them where a graph reads them."""

    packet: Packet
    shape: BatchShape
    page_table: Tensor
    widths: Ints | None  # None if the batch is padded
    pasts: Ints | None = None  # this field and the next two are as in `Batch`
    replica_sizes: tuple[int, ...] = ()
    images: BatchImages | None = None

    @property
    def has_graph_shape(self) -> bool:
        """Whether the batch is padded to the shape of a graph, as those of any other replicas are."""
        return self.widths is None and not self.replica_sizes

    def unpack(self) -> Batch:
        *arrays, earlier_ids, offsets = self.packet.tensors()[:_BATCH_ARRAYS]
        ids, slots, positions, row_starts, row_slots, shared_groups, shared_pages, folds, replica_tokens = arrays
        return Batch(
            shape=self.shape,
            ids=ids,
            slots=slots,
            positions=positions,
            row_starts=row_starts,
            row_slots=row_slots,
            shared_groups=shared_groups,
            shared_pages=shared_pages,
            page_table=self.page_table,
            widths=self.widths,
            pasts=self.pasts,
            folds=folds if folds.ndim == 2 else None,
            replica_tokens=replica_tokens if len(replica_tokens) and not self.replica_sizes else None,
            replica_sizes=self.replica_sizes,
            earlier_ids=earlier_ids if earlier_ids.ndim == 2 else None,
            rope_offsets=offsets if len(offsets) else None,
            images=self.images,
        )

    def with_embeddings(self, embeddings: Tensor) -> Self:
        assert self.images
        return replace(self, images=replace(self.images, embeddings=embeddings))

    def extras(self) -> list[Tensor]:
        return self.packet.tensors()[_BATCH_ARRAYS:]


class SlotPages:
    """The page table of every slot.

    There is one more slot than the scheduler knows of. It takes the padding of graphs, and has only the spare page.
    """

    def __init__(
        self, capacity: Capacity, kernels: Kernels, earlier_ids: int = 0, vision: Vision | None = None
    ) -> None:
        """`earlier_ids` is how many of the ids before each token the model reads."""
        self._earlier_ids = earlier_ids
        self._vision = vision
        self._has_rope_offsets = bool(vision and vision.rope_axes)
        self.spare = capacity.slots
        self.shapes = GraphShapes(kernels, capacity)
        self._streams = kernels.streams
        self._replicas = capacity.replicas
        self._has_states = bool(capacity.groups and capacity.groups.state_pages)
        shape = capacity.slots + 1, cdiv(capacity.context, capacity.page_size)
        self.page_table = torch.full(shape, capacity.pages, dtype=torch.int32, device=kernels.device)

    @staticmethod
    def bytes_for(capacity: Capacity) -> int:
        return 4 * (capacity.slots + 1) * cdiv(capacity.context, capacity.page_size)

    def add_pages(self, new_pages: list[tuple[int, int, int]]) -> None:
        if new_pages:
            slots, places, pages = upload(self._streams, *np.array(new_pages).T)
            self.page_table[slots, places] = pages

    def arrange(
        self,
        slots: Ints,
        widths: Ints,
        shared: Sequence[SharedPrefix] = (),
        *,
        drafts: Sequence[list[int]] = (),
        folds: Sequence[Fold | None] = (),
        pasts: Sequence[int] = (),
        replicas: Sequence[PassSize] = (),
        images: Sequence[RowImages | None] = (),
        shift: int = 0,
        eager: bool = False,
        extras: Sequence[np.ndarray] = (),
    ) -> PackedBatch:
        """Lay out that many tokens of each slot, padded if a graph can take them.

        The host does not know the slots' lengths, so positions count from `shift` past the end of the KV, and the
        only ids are each row's `drafts`. `extras` have an entry for each token, and follow the batch in the packet.
        `pasts` are upper bounds on the rows' first positions.

        `replicas` has the size of each replica's batch. Without it, the others are taken to have this one's size.
        """
        own = PassSize(int(widths.sum()), int(widths.max(initial=0)), bool(shared), has_image_tokens(images))
        sizes = replicas or [own] * self._replicas
        tokens = [size.tokens for size in sizes]
        largest = PassSize(*map(max, zip(*sizes, strict=True)))
        padded = None if eager or largest.has_images else self.shapes.for_batch(*largest[:-1])
        # A replica without rows runs one token of padding, so that its experts serve the others.
        shape = padded or BatchShape(max(1, own.tokens), max(1, len(widths)), max(1, own.max_width), own.shared)
        arrays = self._arrays(shape, slots, widths, shared, drafts, folds, tokens, images, shift, extras)
        described = None
        if own.has_images:
            assert self._vision
            described = describe_images(self._vision, self._streams, images, slots, widths, pasts)
        return PackedBatch(
            packet=Packet(self._streams, *arrays),
            shape=shape,
            page_table=self.page_table,
            widths=None if padded or not own.tokens else widths,
            pasts=np.array(pasts, np.int32) if pasts and not padded else None,
            replica_sizes=() if padded or self._replicas == 1 else tuple(max(1, count) for count in tokens),
            images=described,
        )

    def padding(self, shape: BatchShape, extras: Sequence[np.ndarray] = ()) -> PackedBatch:
        """Return a batch of that shape with no rows. Running it changes nothing but the spare slot and its page."""
        arrays = self._arrays(shape, _NO_ROWS, _NO_ROWS, (), (), (), [0] * self._replicas, (), 0, extras)
        arrays[0] = np.zeros(shape.tokens, np.int32)  # its ids may be used without having been filled in
        return PackedBatch(Packet(self._streams, *arrays), shape, self.page_table, None)

    def _arrays(
        self,
        shape: BatchShape,
        slots: Ints,
        widths: Ints,
        shared: Sequence[SharedPrefix],
        drafts: Sequence[list[int]],
        folds: Sequence[Fold | None],
        replica_tokens: list[int],
        images: Sequence[RowImages | None],
        shift: int,
        extras: Sequence[np.ndarray],
    ) -> list[ArrayLike]:
        ends = np.cumsum(widths, dtype=np.int32)
        ids = np.full(shape.tokens, DEVICE_DRAFT, np.int32)
        for end, row_drafts in zip(ends.tolist(), drafts, strict=False):
            ids[end - len(row_drafts) : end] = row_drafts
        row_starts = np.full(shape.rows + 1, widths.sum(), np.int32)
        row_starts[: len(widths)] = ends - widths
        groups = np.full(shape.rows, -1, np.int32)
        pages = np.zeros(shape.rows, np.int32)
        for index, group in enumerate(shared):
            rows = np.array(group.rows)
            rows = rows[(widths[rows] <= DECODE_WIDTH) & (ends[rows] <= MAX_SHARED_TOKENS)]
            groups[rows] = index
            pages[rows] = group.pages
        return [
            ids,
            pad(np.repeat(slots, widths), shape.tokens, self.spare),
            pad(ramps(widths) + shift, shape.tokens),
            row_starts,
            pad(slots, shape.rows, self.spare),
            groups,
            pages,
            _fold_array(folds, shape.rows) if self._has_states else _NO_ROWS,
            np.array(replica_tokens, np.int32) if self._replicas > 1 else _NO_ROWS,
            np.zeros((shape.tokens, self._earlier_ids), np.int32) if self._earlier_ids else _NO_ROWS,
            pad(rope_offsets(images, widths), shape.tokens) if self._has_rope_offsets else _NO_ROWS,
            *(pad(extra, shape.tokens) for extra in extras),
        ]


class Slots(SlotPages):
    """The slots of the last pipeline stage, which also hold each request's tokens and its exact length."""

    def __init__(
        self, capacity: Capacity, kernels: Kernels, earlier_ids: int = 0, vision: Vision | None = None
    ) -> None:
        super().__init__(capacity, kernels, earlier_ids, vision)
        shape = capacity.slots + 1, capacity.context + _LOOKAHEAD
        self.tokens = torch.zeros(shape, dtype=torch.int32, device=kernels.device)
        # Each slot's KV length once the steps that have begun have run. Sampling subtracts rejected drafts.
        self.lengths = torch.zeros(capacity.slots + 1, dtype=torch.int32, device=kernels.device)

    @staticmethod
    def bytes_for(capacity: Capacity) -> int:
        return SlotPages.bytes_for(capacity) + 4 * (capacity.slots + 1) * (capacity.context + _LOOKAHEAD + 1)

    def update(self, step: Step) -> None:
        for admission in step.admissions:
            tokens, computed = upload(self._streams, admission.tokens, [admission.computed])
            self.tokens[admission.slot, : len(tokens)] = tokens
            self.lengths[admission.slot : admission.slot + 1] = computed
        self.add_pages(step.new_pages)

    def locate(self, batch: Batch) -> None:
        """Turn the offsets from `arrange` into positions."""
        batch.positions.add_(self.lengths.index_select(0, batch.slots))

    def fill_ids(self, batch: Batch, *, has_drafts: bool) -> None:
        """Give a batch the slots' tokens. Drafts that the host put into the batch go the other way."""
        known = self.tokens[batch.slots, batch.positions]
        if has_drafts:
            known = torch.where(batch.ids == DEVICE_DRAFT, known, batch.ids)
            self.tokens[batch.slots, batch.positions] = known
        batch.ids.copy_(known)
        if batch.earlier_ids is not None:
            distances = torch.arange(1, self._earlier_ids + 1, device=known.device)
            positions = (batch.positions[:, None] - distances).clamp_(min=0)
            batch.earlier_ids.copy_(self.tokens[batch.slots[:, None], positions])

    def fill_next_ids(self, batch: Batch) -> None:
        """Give each position the token after it, which is what a draft head pairs it with."""
        batch.ids.copy_(self.tokens[batch.slots, batch.positions + 1])

    def advance(self, batch: Batch) -> None:
        self.lengths.index_add_(0, batch.row_slots, batch.row_starts.diff())

    def accept(self, slots: Tensor, positions: Tensor, is_last: Tensor, sampled: Tensor) -> None:
        """Write each sampled token at its position, and end each slot's KV before the first that was not drafted.

        A draft is accepted if it equals the token sampled in its place, and every draft before it is accepted.
        """
        stops = is_last | (sampled != self.tokens[slots, positions])
        self.lengths.scatter_reduce_(0, slots.long(), positions.masked_fill(~stops, self.tokens.shape[1]), "amin")
        self.tokens[slots, positions] = sampled.clamp(min=0)  # a row that failed may already be in the next step


def _fold_array(folds: Sequence[Fold | None], rows: int) -> Ints:
    """Return `Batch.folds`. Padding, and a made-up row that has no fold, stay at position 0."""
    array = np.tile(np.array([0, 0, NO_STATE, NO_STATE], np.int32), (rows, 1))
    if given := [[NO_STATE if value is None else value for value in fold] for fold in folds if fold]:
        array[: len(given)] = given
    return array


def pad(rows: np.ndarray, count: int, value: int = 0) -> np.ndarray:
    if len(rows) == count:
        return rows
    return np.concatenate([rows, np.full((count - len(rows), *rows.shape[1:]), value, rows.dtype)])
