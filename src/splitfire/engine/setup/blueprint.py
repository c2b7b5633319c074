"""Describes a model before it is divided among ranks, and builds any rank's part of it."""

import contextlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import torch

from splitfire.checkpoint.config import ModelConfig
from splitfire.checkpoint.draft import read_draft_config
from splitfire.checkpoint.files import TensorType
from splitfire.engine.setup.memory_plan import MemoryPlan, NoRoomError, plan_memory
from splitfire.engine.setup.tuning import Tuning
from splitfire.errors import SplitfireError
from splitfire.kernels.base import Kernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model
from splitfire.models.decoder import Decoder
from splitfire.parallel.mesh import Mesh, Replicas
from splitfire.parallel.stages import cut_stages
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.towers import build_tower
from splitfire.vision.base import Vision
from splitfire.weights.inventory import Inventory
from splitfire.weights.pieces import DTYPES, Piece

_LEAST_CONTEXT = 8192  # a model that has KV for fewer tokens does not count as fitting
_MTP_KEEPS = 0.9  # an MTP layer is left out if its weights would leave less than this share of the context
_TOWER_KEEPS = 0.5  # and a vision tower if it would leave less than this share


class Fit(NamedTuple):
    """A way to fit a model into memory."""

    blueprint: "Blueprint"  # with the weight format that was chosen
    stages: list[Decoder]
    plan: MemoryPlan


@dataclass(frozen=True)
class Blueprint:
    source: Inventory | ModelConfig  # a config alone is enough to plan memory, but not to load every folder
    kernels: Kernels
    draft: str | None = None  # the folder of a draft head
    lossless: bool = False
    mtp: bool = False  # whether the checkpoint's own MTP layer, if it has one, drafts where there is no `draft`
    images: bool = False  # whether the checkpoint's vision tower, if it has one, is loaded

    @classmethod
    def read(
        cls, start: Start, kernels: Kernels, *, lossless: bool = False, mtp: bool = True, images: bool = True
    ) -> Self:
        options = start.options
        inventory = Inventory.read(Path(start.folder))
        return cls(inventory, kernels, options.draft, lossless, mtp and options.speculate, images and options.images)

    @cached_property
    def vision(self) -> Vision | None:
        """How the model reads images, unless it does not."""
        source = self.source
        return source.vision if self.images and isinstance(source, Inventory) and not self.tower_problem else None

    @cached_property
    def tower_problem(self) -> str:
        """Why the checkpoint's vision tower cannot be loaded, if so. A conversion may have dropped or changed it."""
        source = self.source
        if not self.images or not isinstance(source, Inventory) or not source.vision or not source.dtypes:
            return ""
        build = Builder(self.kernels, quantization=self.config.quantization, dtypes=source.dtypes)
        try:
            tower = build_tower(build, source.vision, self.config.hidden_size)
        except SplitfireError as error:  # it is quantized in a way that is not supported
            return str(error)
        for piece in (piece for weight in tower.weights for piece in weight.pieces):
            if not _is_stored_as(piece, source.dtypes.get(piece.name)):
                return f"the weight {piece.name} is missing, or has another shape or dtype than config.json implies"
        return ""

    @property
    def config(self) -> ModelConfig:
        return self.source.config if isinstance(self.source, Inventory) else self.source

    def build(self, mesh: Mesh, layers: range | None = None, whole: Decoder | None = None) -> Decoder:
        """Build one rank's part of the model. No memory is allocated until its weights are loaded."""
        model = build_model(Builder(self.kernels, mesh, lossless=self.lossless), self.source, layers, whole)
        if self.draft:
            model.add_head(Path(self.draft), read_draft_config(Path(self.draft), self.config))
        elif self.mtp:
            model.add_mtp_head()
        if self.vision:
            model.add_vision(self.vision)
        return model

    @cached_property
    def whole(self) -> Decoder:
        return self.build(Mesh())

    def stages(self, layout: Layout) -> list[Decoder]:
        """Build each pipeline stage's first rank, which holds no less than the stage's other ranks.

        With more than one rank, the results are not connected to each other, and serve only to give their shapes.
        """
        if layout.ranks == 1:
            return [self.whole]
        if layout.ep > 1 and self.config.num_local_experts == 1:
            raise SplitfireError("--ep divides a model's experts, and this one has none: use --tp or --pp")
        if layout.dp > 1 and self.config.num_local_experts == 1:
            raise SplitfireError("--dp is for replicas that share experts, and this model has none: use --workers")
        mesh = Mesh(0, layout.width, layout.expert_groups, replicas=Replicas(0, layout.dp))
        whole = self.build(mesh)
        if layout.pp == 1:
            return [whole]
        cuts = cut_stages(whole.layer_costs(), layout.pp, whole.possible_stage_starts)
        return [self.build(mesh, layers, whole) for layers in cuts]

    def fit(
        self, layout: Layout, tuning: Tuning, options: WorkerOptions, free: Sequence[int], names: Sequence[str] = ()
    ) -> Fit:
        """Plan the memory, leaving out the vision tower if it does not fit or would take most of the context.

        `free` and `names` are as for `plan_memory`.
        """
        if not self.vision:
            return self._fit_head(layout, tuning, options, free, names)
        fit_without_tower = partial(replace(self, images=False)._fit_head, layout, tuning, options, free, names)
        try:
            with_tower = self._fit_head(layout, tuning, options, free, names)
        except NoRoomError:
            return fit_without_tower()
        context = with_tower.plan.capacity.context
        if options.kv_bytes or options.context or context >= _TOWER_KEEPS * self.config.max_context:
            return with_tower
        without_tower = fit_without_tower()
        return with_tower if context >= _TOWER_KEEPS * without_tower.plan.capacity.context else without_tower

    def _fit_head(
        self, layout: Layout, tuning: Tuning, options: WorkerOptions, free: Sequence[int], names: Sequence[str]
    ) -> Fit:
        """Leave out the MTP layer if it takes room that is needed."""
        if self.draft or not self.whole.head:
            return self._fit_weights(layout, tuning, options, free, names)
        without_mtp = replace(self, mtp=False)._fit_weights(layout, tuning, options, free, names)
        with contextlib.suppress(NoRoomError):
            with_mtp = self._fit_weights(layout, tuning, options, free, names)
            if options.kv_bytes or with_mtp.plan.capacity.context >= _MTP_KEEPS * without_mtp.plan.capacity.context:
                return with_mtp
        return without_mtp

    def _fit_weights(
        self, layout: Layout, tuning: Tuning, options: WorkerOptions, free: Sequence[int], names: Sequence[str]
    ) -> Fit:
        """Choose the weight format, and plan the memory for it.

        Lossless weights make prompts a little slower, so `auto` takes them only where dense ones leave too little room.
        """

        def fit(*, lossless: bool) -> Fit:
            blueprint = replace(self, lossless=lossless)
            stages = blueprint.stages(layout)
            return Fit(blueprint, stages, plan_memory(stages, tuning, options, free, names))

        dtype = self.kernels.weight_dtype
        is_bf16 = dtype == torch.bfloat16 or (self.config.dtype == "bfloat16" and dtype != torch.float16)
        if options.weights == "lossless" and not is_bf16:
            other = "float16" if dtype == torch.float16 else self.config.dtype or "of no stated dtype"
            raise SplitfireError(f"--weights lossless is for BF16 weights, and these are {other}: leave it out")
        if options.weights != "auto" or not is_bf16:
            return fit(lossless=options.weights == "lossless")
        try:
            dense = fit(lossless=False)
        except NoRoomError:
            return fit(lossless=True)
        enough = min(options.context or self.config.max_context, _LEAST_CONTEXT)
        with contextlib.suppress(NoRoomError):  # where few weights are BF16, the scratch memory outweighs the saving
            if not options.kv_bytes and dense.plan.capacity.context < enough:
                return max(dense, fit(lossless=True), key=lambda fitted: fitted.plan.capacity.pages)
        return dense


def _is_stored_as(piece: Piece, stored: TensorType | None) -> bool:
    dtype = DTYPES.get(stored.dtype) if stored and stored.shape == piece.stored_shape else None
    return dtype is not None and (piece.dtype is not None or (dtype.is_floating_point and dtype.itemsize > 1))
