"""Sorts the inputs of a matrix that was quantized in activation order, so that each group's inputs lie together."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from splitfire.errors import SplitfireError
from splitfire.sizes import cdiv
from splitfire.weights.pieces import Piece
from splitfire.weights.quantized.slices import WIDEST_BLOCK

_SLICED_BLOCK = 16  # of the sizes that the kernels take, this needs the least memory for padding and scales together


class InputOrder(NamedTuple):
    inputs: Tensor  # int32: the input that each of the kernels' columns takes; padding has the number of inputs
    groups: Tensor  # the group of each block of columns


class InputSorter:
    """Lays out a rank's inputs in blocks, each of which belongs to one group.

    A rank that has only some of the inputs has an arbitrary number of each group's. Each group is therefore padded to
    whole blocks. The `columns` allow for the most padding there can be, because memory is planned from shapes alone.
    """

    def __init__(self, piece: Piece, group_size: int) -> None:
        self._inputs = piece.local_shape[-1]
        self._groups = cdiv(piece.shape[-1], group_size)
        self.block = math.gcd(group_size, WIDEST_BLOCK)
        self.columns = cdiv(piece.shape[-1], self.block) * self.block
        if self._inputs < piece.shape[-1]:
            self.block = math.gcd(group_size, _SLICED_BLOCK)
            most_columns = self._inputs + self._groups * (self.block - 1)
            self.columns = min(self.columns, cdiv(most_columns, WIDEST_BLOCK) * WIDEST_BLOCK)

    def sort(self, groups: Tensor, name: str) -> InputOrder:
        """Return the order for the group of each of the rank's inputs, which was read from the tensor `name`."""
        sorted_groups, inputs = groups.long().sort(stable=True)
        if sorted_groups[0] < 0 or sorted_groups[-1] >= self._groups:
            raise SplitfireError(f"the weight {name} names groups outside the {self._groups} that config.json implies")
        counts = torch.bincount(sorted_groups, minlength=self._groups)
        padding = -counts % self.block
        padding_before = padding.cumsum(0) - padding
        columns = torch.arange(self._inputs, device=groups.device) + padding_before[sorted_groups]
        if columns[-1] >= self.columns:
            raise SplitfireError(f"the weight {name} has groups of other sizes than config.json implies")
        order = InputOrder(
            groups.new_full((self.columns,), self._inputs), sorted_groups.new_zeros(self.columns // self.block)
        )
        order.inputs[columns] = inputs.int()
        order.groups[columns // self.block] = sorted_groups
        return order
