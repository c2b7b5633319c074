"""What a pipeline stage before the last needs to know of a step. Ranks import this before torch."""

from typing import Self

from msgspec import Struct

from splitfire.scheduler.step import Fold, NewBlock, PassSize, RowImages, SharedPrefix, Step


class StageStep(Struct, tag=True):
    """The slot and the number of tokens of each row of a step. The tokens themselves come from the last stage."""

    slots: list[int]
    widths: list[int]
    new_pages: list[tuple[int, int, int]]
    shared: list[SharedPrefix]
    eager: bool
    new_blocks: list[NewBlock]
    folds: list[Fold]  # of every row, or of none
    pasts: list[int]  # each row's `start`
    replicas: list[PassSize]
    images: list[RowImages | None]

    @classmethod
    def of(cls, step: Step, eager: bool) -> Self:
        slots = [row.slot for row in step.rows]
        widths = [row.width for row in step.rows]
        folds = [row.fold for row in step.rows if row.fold]
        pasts = [row.start for row in step.rows]
        replicas = [size.forward for size in step.replicas]
        images = [row.images for row in step.rows]
        return cls(slots, widths, step.new_pages, step.shared, eager, step.new_blocks, folds, pasts, replicas, images)
