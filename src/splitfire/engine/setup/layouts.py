"""The layouts that a number of GPUs allow for a model, what each leaves for KV, and which to use."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import torch

from splitfire.checkpoint.config import read_declared_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.machine import CUDA_CONTEXT_BYTES
from splitfire.engine.setup.memory_plan import MemoryPlan
from splitfire.engine.setup.tuning import default_tuning
from splitfire.errors import SplitfireError
from splitfire.kernels.choose import choose_dtype
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import WorkerOptions
from splitfire.weights.inventory import Inventory

# A layout has enough KV with this many tokens, or with this share of the most that any layout holds.
_ENOUGH_TOKENS = 1_000_000
_ENOUGH_SHARE = 0.75


@dataclass(frozen=True)
class LayoutOption:
    layout: Layout
    plan: MemoryPlan | None = None
    layers: tuple[int, ...] = ()  # how many each stage has
    imbalance: float = 0.0  # how much more work the busiest stage has than the least busy one, as a fraction
    lossless: bool = False
    problem: str = ""  # why there is no plan

    @property
    def tokens(self) -> int:
        """How many tokens KV holds. With windows or states, that is in requests of the whole context."""
        if not self.plan:
            return 0
        capacity = self.plan.capacity
        if not capacity.groups:
            return capacity.pages * capacity.page_size
        return capacity.pages * capacity.context // capacity.request_pages(capacity.context)

    @property
    def flags(self) -> str:
        return f"{self.layout} --weights lossless" if self.lossless else str(self.layout)

    def totals(self) -> tuple[int, int, int]:
        """Return the bytes of weights, overhead and KV on all GPUs together."""
        budgets = (self.plan.stages if self.plan else []) * self.layout.width
        overhead = sum(budget.overhead + CUDA_CONTEXT_BYTES for budget in budgets)
        weights = sum(budget.weights for budget in budgets)
        kv = sum(budget.kv for budget in budgets)
        return weights, overhead, kv


def inventory_to_plan(config_path: Path) -> Inventory:
    """Return the inventory of the model that has this config file: from its weights if they are all there."""
    if config_path.name == "config.json":
        with contextlib.suppress(SplitfireError):  # the weights may be missing, incomplete or only git-lfs pointers
            return Inventory.read(config_path.parent)
    return Inventory.of_config(read_declared_config(config_path))


def compare_layouts(inventory: Inventory, options: WorkerOptions, gpus: int, gpu_bytes: int) -> list[LayoutOption]:
    """Plan every layout that uses all of the GPUs. The one with the most ranks in a stage comes first."""
    config = inventory.config
    device = torch.device("cuda")
    blueprint = Blueprint(
        inventory,
        GpuShapes(device, choose_dtype(options.dtype, config, device), fp8_kv=options.fp8_kv),
        options.draft,
        mtp=options.speculate,
    )
    tuning = default_tuning(blueprint.whole, options)
    widths = [width for width in range(gpus, 0, -1) if gpus % width == 0]
    compared = []
    for width in widths:
        has_experts_to_divide = config.num_local_experts > 1 and width > 1
        for ep in [1, width] if has_experts_to_divide else [1]:
            layout = Layout(tp=width, pp=gpus // width, ep=ep)
            free = [gpu_bytes - CUDA_CONTEXT_BYTES] * layout.pp
            try:
                fit = blueprint.fit(layout, tuning, options, free)
            except SplitfireError as error:
                compared.append(LayoutOption(layout, problem=str(error)))
                continue
            costs = [sum(stage.layer_costs()) for stage in fit.stages]
            layers = tuple(len(stage.layers) for stage in fit.stages)
            imbalance = max(costs) / min(costs) - 1
            compared.append(LayoutOption(layout, fit.plan, layers, imbalance, fit.blueprint.lossless))
    return compared


def recommend(compared: list[LayoutOption], width: int) -> LayoutOption | None:
    """Choose the first layout that has enough KV, since more ranks in a stage answer sooner but may duplicate KV.

    Where possible, the layout has dense weights, and no stage has more ranks than a machine has GPUs (`width`).
    """
    fitting = [option for option in compared if option.plan]
    fitting = [option for option in fitting if not option.lossless] or fitting
    fitting = [option for option in fitting if option.layout.width <= width] or fitting
    enough = min(_ENOUGH_TOKENS, _ENOUGH_SHARE * max((option.tokens for option in fitting), default=0))
    return next((option for option in fitting if option.tokens >= enough), None)
