"""Weights that are integers of 4 or 8 bits: those of compressed-tensors, AWQ and GPTQ."""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from splitfire.checkpoint.files import TensorTypes
from splitfire.checkpoint.quantization import Quantization
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.kernels.batch import Routes
from splitfire.kernels.quantized import Coding, as_dtype
from splitfire.weights.pieces import Piece, Read, by_expert
from splitfire.weights.quantized.act_order import InputOrder, InputSorter
from splitfire.weights.quantized.base import Plane, Quantized, stored_dtype
from splitfire.weights.quantized.packing import WORD_BITS, pack, unpack
from splitfire.weights.quantized.slices import in_blocks

_ONES = {4: 0x11111111, 8: 0x01010101}  # a word in which every code is 1


class PackedIntegers(Quantized):
    """The packed integers of compressed-tensors, with a scale and perhaps a zero point for each group of inputs.

    With activation order, the matrix holds its columns sorted by group, and sorts its inputs to match at each step.
    """

    def __init__(
        self, pieces: list[Piece], kernels: Kernels, quantization: Quantization, stored: TensorTypes | None = None
    ) -> None:
        self._bits = 4 if quantization.kind == "int4" else 8
        self._per_word = WORD_BITS // self._bits
        self._sorter = InputSorter(pieces[0], quantization.block[1]) if quantization.act_order else None
        self._orders: dict[Piece, InputOrder] = {}  # only while loading
        super().__init__(pieces, kernels, quantization, stored)
        if self._sorter:
            self.nbytes += (self.specs[0].experts or 1) * self._sorter.columns * torch.int32.itemsize

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(f"{weight}_packed", stored) == "I32"

    @property
    def pieces(self) -> list[Piece]:
        return [*map(self._groups_of, self._pieces_with_groups()), *super().pieces]

    def load(self, read: Read) -> None:
        if self._sorter:
            self._load_orders(self._sorter, read)
        else:
            self._check_unordered(read)
        super().load(read)
        self._orders = {}

    def multiply(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if self._sorter:
            x = self._kernels.quantized.gather_inputs(x, self._sorted_inputs)
        return super().multiply(x, bias)

    def multiply_routed(self, x: Tensor, routes: Routes, bias: Tensor | None = None) -> Tensor:
        if self._sorter:
            x = self._kernels.quantized.gather_inputs(x, self._sorted_inputs, routes)
        return super().multiply_routed(x, routes, bias)

    def values(self) -> Tensor:
        columns = super().values()
        if not self._sorter:
            return columns
        inputs = self._joined[0].local_shape[-1]
        return columns[:, self._sorted_inputs[0].argsort()[:inputs]]  # the padding sorts last

    def _coding(self, block: tuple[int, int]) -> Coding:
        if self._sorter:
            block = 1, self._sorter.block
        has_zero_points = self._quantization.has_zero_points
        return Coding("int4" if self._bits == 4 else "int8", block, "model", has_zero_points=has_zero_points)

    def _held_inputs(self, inputs: int) -> int:
        return self._sorter.columns if self._sorter else inputs

    def _planes(self) -> dict[str, Plane]:
        planes = super()._planes()
        if self._quantization.has_zero_points:
            planes["zero_points"] = Plane(self._zero_points_of, self._zero_points)
        return planes

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, f"{piece.name}_packed", (1, self._per_word), torch.int32)

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_group(piece, f"{piece.name}_scale")

    def _zero_points_of(self, piece: Piece) -> Piece:
        return self._for_each_group(piece, f"{piece.name}_zero_point", packed=True)

    def _groups_name(self, piece: Piece) -> str:
        return f"{piece.name}_g_idx"

    def _groups_of(self, piece: Piece) -> Piece:
        """Return the part of the checkpoint that gives the group of each of a piece's inputs."""
        *experts, _, inputs = piece.shape
        *local_experts, _, local_inputs = piece.ranges
        return Piece(self._groups_name(piece), (*experts, inputs), (*local_experts, local_inputs), dtype=torch.int32)

    def _for_each_group(
        self, piece: Piece, name: str, *, packed: bool = False, transposed: bool | None = None
    ) -> Piece:
        """Return a piece's part of a tensor with a value for each group. If `packed`, a word has several outputs'."""
        if self._sorter:  # the piece's inputs may be in any of the groups
            piece = replace(piece, part=piece.ranges[:-1])
        block = self._per_word if packed else 1, self._quantization.block[1] or piece.shape[-1]
        return in_blocks(piece, name, block, torch.int32 if packed else None, transposed=transposed)

    def _words(self, piece: Piece, codes: Tensor) -> Tensor:
        if not self._sorter:
            return codes
        padded = functional.pad(unpack(codes, self._bits), (0, 1))
        return pack(padded.index_select(1, self._orders[piece].inputs.to(codes.device)), self._bits)

    def _scales(self, piece: Piece, scales: Tensor) -> Tensor:
        if self._sorter:
            return scales.index_select(1, self._orders[piece].groups.to(scales.device))
        return super()._scales(piece, scales)

    def _zero_points(self, piece: Piece, words: Tensor) -> Tensor:
        return self._scales(piece, self._unpack_outputs(piece, words))

    def _unpack_outputs(self, piece: Piece, words: Tensor) -> Tensor:
        """Return a row of bytes for each of a piece's outputs, from rows of words that each hold several outputs."""
        outputs = piece.ranges[-2]
        first = outputs.start % self._per_word
        return self._unpack(words.T).T[first : first + len(outputs)]

    def _unpack(self, words: Tensor) -> Tensor:
        return unpack(words, self._bits)

    def _pieces_with_groups(self) -> list[Piece]:
        """Return the pieces whose groups are read: all with activation order, and otherwise one, as a check."""
        if self._sorter:
            return by_expert(self._joined)
        if self._groups_name(self._joined[0]).format(0) in self._stored and self._quantization.block[1]:
            return self._joined[0].matrices()[:1]
        return []

    def _check_unordered(self, read: Read) -> None:
        for piece in self._pieces_with_groups():
            inputs = piece.ranges[-1]
            groups = read(self._groups_of(piece)).flatten().cpu()
            is_unset = groups.max() < 0  # compressed-tensors fills the tensor with -1 before it is used
            if (
                not is_unset
                and (groups != torch.arange(inputs.start, inputs.stop) // self._quantization.block[1]).any()
            ):
                raise SplitfireError(
                    f"the weight {self._groups_name(piece)} does not have the groups that config.json implies: "
                    "check its group_size, and its desc_act or actorder"
                )

    def _load_orders(self, sorter: InputSorter, read: Read) -> None:
        """Find the order of each expert's inputs. Pieces that are joined share their inputs, and so their order."""
        matrices = by_expert(self._joined)
        sorted_inputs = []
        for start in range(0, len(matrices), len(self._joined)):
            first, *others = matrices[start : start + len(self._joined)]
            groups = read(self._groups_of(first)).flatten().to("cpu", copy=True)
            for piece in others:
                if not torch.equal(read(self._groups_of(piece)).flatten().cpu(), groups):
                    raise SplitfireError(
                        f"{first.name} and {piece.name} have the same inputs but different activation orders, "
                        "which is not supported: use a checkpoint without desc_act or actorder"
                    )
            order = sorter.sort(groups, self._groups_name(first))
            self._orders |= dict.fromkeys([first, *others], order)
            sorted_inputs.append(order.inputs)
        self._sorted_inputs = torch.stack(sorted_inputs).to(self._kernels.device)


class PlainInt8(Quantized):
    """The signed bytes that compressed-tensors stores for a model with INT8 activations."""

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return stored_dtype(weight, stored) == "I8"

    def _coding(self, block: tuple[int, int]) -> Coding:
        if self._quantization.has_zero_points or self._quantization.act_order:
            name = self._joined[0].name.format(0)
            raise SplitfireError(f"{name} has zero points or activation order, which only packed integers may have")
        return Coding("int8", block, "model")

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, piece.name, (1, 1), torch.int8)

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_block(piece, f"{piece.name}_scale")

    def _words(self, piece: Piece, codes: Tensor) -> Tensor:
        return as_dtype(codes.view(torch.uint8) ^ 128, torch.int32)  # this adds 128, which is the zero point


class Gptq(PackedIntegers):
    """GPTQ, which packs integers as compressed-tensors does, but stores every tensor with its inputs first."""

    @staticmethod
    def is_stored(weight: str, stored: TensorTypes) -> bool:
        return _in_module(weight, "qweight") in stored

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, _in_module(piece.name, "qweight"), (1, self._per_word), torch.int32, transposed=True)

    def _scales_of(self, piece: Piece) -> Piece:
        return self._for_each_group(piece, _in_module(piece.name, "scales"), transposed=True)

    def _zero_points_of(self, piece: Piece) -> Piece:
        return self._for_each_group(piece, _in_module(piece.name, "qzeros"), packed=True, transposed=True)

    def _groups_name(self, piece: Piece) -> str:
        return _in_module(piece.name, "g_idx")

    def _zero_points(self, piece: Piece, words: Tensor) -> Tensor:
        if self._quantization.zero_points_less_one:
            # GPTQModel subtracts from whole words, so that a zero point of 0 borrows from its neighbour.
            words = words + _ONES[self._bits]
        return super()._zero_points(piece, words)


class Awq(Gptq):
    """AWQ's GEMM layout. It has GPTQ's tensors, but a word holds eight outputs: the even ones, and then the odd."""

    def _codes_of(self, piece: Piece) -> Piece:
        return in_blocks(piece, _in_module(piece.name, "qweight"), (self._per_word, 1), torch.int32, transposed=True)

    def _words(self, piece: Piece, codes: Tensor) -> Tensor:
        return pack(self._unpack_outputs(piece, codes), self._bits)

    def _unpack(self, words: Tensor) -> Tensor:
        halves: Tensor = super()._unpack(words).unflatten(1, (-1, 2, 4))
        return halves.mT.flatten(1)


def _in_module(weight: str, tensor: str) -> str:
    """Return the name of another tensor of the module that has this weight."""
    return f"{weight.removesuffix('.weight')}.{tensor}"
