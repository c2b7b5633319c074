"""The layouts that a number of GPUs allow for a model, what each leaves for KV, and which to use."""

import contextlib
from collections.abc import Iterator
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
from splitfire.models.decoder import Decoder
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import WorkerOptions
from splitfire.weights.inventory import Inventory

# A layout has enough KV with this many tokens for each GPU, or with this share of the most that any layout holds.
_ENOUGH_TOKENS = 500_000
_ENOUGH_SHARE = 0.75


@dataclass(frozen=True)
class LayoutOption:
    layout: Layout
    plan: MemoryPlan | None = None
    layers: tuple[int, ...] = ()  # how many each stage has
    imbalance: float = 0.0  # how much more work the busiest stage has than the least busy one, as a fraction
    lossless: bool = False
    problem: str = ""  # why there is no plan
    host_bytes: int = 0  # of the tables that stay in host memory, for all GPUs together

    @property
    def tokens(self) -> int:
        """How many tokens KV holds. With windows or states, that is in requests of the whole context."""
        if not self.plan:
            return 0
        capacity = self.plan.capacity
        pages = self.layout.dp * capacity.pages
        if not capacity.groups:
            return pages * capacity.page_size
        return pages * capacity.context // capacity.request_pages(capacity.context)

    @property
    def flags(self) -> str:
        return f"{self.layout} --weights lossless" if self.lossless else str(self.layout)

    def totals(self) -> tuple[int, int, int]:
        """Return the bytes of weights, overhead and KV on all GPUs together."""
        budgets = (self.plan.stages if self.plan else []) * self.layout.stage_ranks
        overhead = sum(budget.overhead + CUDA_CONTEXT_BYTES for budget in budgets)
        weights = sum(budget.weights for budget in budgets)
        kv = sum(budget.kv for budget in budgets)
        without_tower = self.layout.stage_ranks - self.layout.dp  # only each replica's leader has the vision tower
        return weights - without_tower * (budgets[-1].tower if budgets else 0), overhead, kv


def inventory_to_plan(config_path: Path) -> Inventory:
    """Return the inventory of the model that has this config file: from its weights if they are all there."""
    if config_path.name == "config.json":
        with contextlib.suppress(SplitfireError):  # the weights may be missing, incomplete or only git-lfs pointers
            return Inventory.read(config_path.parent)
    return Inventory.of_config(read_declared_config(config_path)).with_vision(config_path)


def compare_layouts(inventory: Inventory, options: WorkerOptions, gpus: int, gpu_bytes: int) -> list[LayoutOption]:
    """Plan every layout that uses all of the GPUs. The one with the most ranks in a stage comes first."""
    config = inventory.config
    device = torch.device("cuda")
    blueprint = Blueprint(
        inventory,
        GpuShapes(device, choose_dtype(options.dtype, config, device), fp8_kv=options.fp8_kv),
        options.draft,
        mtp=options.speculate,
        images=options.images,
    )
    compared = []
    for layout in _layouts(blueprint.whole, gpus):
        tuning = default_tuning(blueprint.whole, options, layout.dp)
        try:
            fit = blueprint.fit(layout, tuning, options, [gpu_bytes - CUDA_CONTEXT_BYTES] * layout.pp)
        except SplitfireError as error:
            compared.append(LayoutOption(layout, problem=str(error)))
            continue
        costs = [sum(stage.layer_costs()) for stage in fit.stages]
        layers = tuple(len(stage.layers) for stage in fit.stages)
        imbalance = max(costs) / min(costs) - 1
        host_bytes = layout.dp * blueprint.whole.host_bytes
        compared.append(
            LayoutOption(layout, fit.plan, layers, imbalance, fit.blueprint.lossless, host_bytes=host_bytes)
        )
    return compared


def recommend(compared: list[LayoutOption], width: int) -> LayoutOption | None:
    """Choose the first layout that has enough KV, since more ranks in a stage answer sooner but may duplicate KV.

    Where possible, the layout has dense weights, and no stage has more ranks than a machine has GPUs (`width`).
    """
    fitting = [option for option in compared if option.plan]
    fitting = [option for option in fitting if not option.lossless] or fitting
    fitting = [option for option in fitting if option.layout.stage_ranks <= width] or fitting
    near_most = _ENOUGH_SHARE * max((option.tokens for option in fitting), default=0)
    return next(
        (option for option in fitting if option.tokens >= min(near_most, _ENOUGH_TOKENS * option.layout.ranks)), None
    )


def _layouts(whole: Decoder, gpus: int) -> Iterator[Layout]:
    """Yield the layouts with the fewest stages first, and among those the ones with the fewest replicas."""
    has_experts = whole.config.num_local_experts > 1
    kv_heads = whole.kv_spec.parts[0].heads
    for stage_ranks in reversed(_divisors(gpus)):
        stages = gpus // stage_ranks
        yield Layout(tp=stage_ranks, pp=stages)
        if has_experts and stage_ranks > 1:
            yield Layout(tp=stage_ranks, pp=stages, ep=stage_ranks)
            for replicas in _divisors(stage_ranks)[1:]:
                # Replicas repeat the weights of attention, which pays only where fewer of them would repeat KV.
                if replicas * kv_heads <= stage_ranks:
                    yield Layout(
                        tp=stage_ranks // replicas,
                        pp=stages,
                        ep=stage_ranks if stage_ranks > replicas else 1,
                        dp=replicas,
                    )


def _divisors(number: int) -> list[int]:
    return [divisor for divisor in range(1, number + 1) if number % divisor == 0]
