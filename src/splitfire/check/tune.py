"""Searches for the tiles that are fastest on this GPU, and keeps them for `serve`."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product

import torch
from msgspec.structs import asdict, replace

from splitfire.check import tune_matmuls
from splitfire.check.cases import describe_spec, model_specs
from splitfire.check.child import Check, CheckSkippedError, Findings
from splitfire.check.subject import Sizes, Subject
from splitfire.check.timer import Work
from splitfire.check.tune_matmuls import LEAST_GAIN
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.tiles import AttentionTiles, Tile, default_tiles, next_power_of_2, tuning_key
from splitfire.kernels.gpu.tuned import save_tiles
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import AttentionSpec
from splitfire.kernels.verify import compare, small_workloads

_SEARCH_S = 150.0  # the search's time limit, at which the best tiles so far are kept

Variants = Callable[[Tile], list[Tile]]


def checks(subject: Subject) -> Iterator[Check]:
    yield Check("tuning attention's tiles", partial(_tune_and_save, subject), _SEARCH_S + 60)
    yield from tune_matmuls.checks(subject)


def _tune_and_save(subject: Subject, findings: Findings) -> None:
    kernels = subject.new_kernels()
    if not isinstance(kernels, GpuShapes):
        raise CheckSkippedError("there is nothing to tune on a CPU")
    from splitfire.kernels.gpu.attention import TritonAttention
    from splitfire.kernels.gpu.kernels import TRITON_VERSION

    specs = [spec for spec in model_specs(subject) if isinstance(spec, AttentionSpec)]
    if not specs:
        raise CheckSkippedError("latent attention has no tiles to tune")
    spec = min(specs, key=lambda one: one.is_local)  # local layers have the same tiles, if their heads are alike
    findings.figures["attention"] = describe_spec(spec)
    kernels.use("attention", TritonAttention(kernels.precision, kernels.card))
    tuner = Tuner(kernels, spec, subject.timer.seconds, time.monotonic() + _SEARCH_S)
    for role, workloads in tuning_workloads(subject.sizes).items():
        tuner.tune(role, workloads, [partial(vary_shape, role, spec), vary_schedule, vary_splits], findings)
    card = torch.cuda.get_device_name(subject.device)
    findings.figures["file"] = str(save_tiles(card, TRITON_VERSION, spec, kernels.activation_dtype, tuner.best))


def tuning_workloads(sizes: Sizes) -> dict[str, list[Workload]]:
    """Return the steps that each tile is timed for. Prefill is first, since the others are compiled for its rows."""
    typical = sizes.typical_context
    long = sizes.context // 4

    def decoding(width: int) -> list[Workload]:
        many = ((typical, width),) * sizes.streams
        return [Workload(many[:1]), Workload(many), Workload(((long, width),) * 4), Workload(((long, width), *many))]

    return {
        "prefill": [Workload(((0, sizes.prompt),)), Workload(((long, sizes.prompt // 8),))],
        "decode": decoding(1),
        "verify": decoding(5),
    }


def vary_shape(role: str, spec: AttentionSpec, tile: Tile) -> list[Tile]:
    """Return variants of the tile's rows, warps and stages. Each variant needs its own compiled kernel."""
    least = max(16, next_power_of_2(spec.group))
    row_counts = {"prefill": (64, 128, 256), "decode": (least,), "verify": (32, 64, 128)}[role]
    settings = product(sorted({max(least, rows) for rows in row_counts}), (4, 8), (1, 3, 5, 7))
    return [replace(tile, rows=rows, warps=warps, stages=stages) for rows, warps, stages in settings]


def vary_schedule(tile: Tile) -> list[Tile]:
    return [replace(tile, resident=resident, waves=waves) for resident, waves in product((1, 2, 3, 4), (1, 2, 4))]


def vary_splits(tile: Tile) -> list[Tile]:
    return [replace(tile, min_pages=pages, fused_join=fused) for pages, fused in product((1, 2, 4, 8), (True, False))]


class Tuner:
    """Improves one tile at a time, starting from the defaults. `seconds` returns the time of a piece of work."""

    def __init__(
        self, kernels: GpuShapes, spec: AttentionSpec, seconds: Callable[[Work], float], deadline_s: float
    ) -> None:
        self.best = default_tiles(spec, kernels.activation_dtype, kernels.card.shared_bytes)
        self._kernels = kernels
        self._spec = spec
        self._seconds = seconds
        self._deadline_s = deadline_s

    def tune(self, role: str, workloads: list[Workload], rounds: list[Variants], findings: Findings) -> None:
        """Tune the tile for `role`. Each round tries variants of the best tile so far, and rejects any that fail."""
        default_s = self._time(self.best, workloads)
        best_s = default_s
        tried = 0
        rejected = 0
        for variants in rounds:
            current = getattr(self.best, role)
            candidates = [replace(self.best, **{role: tile}) for tile in variants(current) if tile != current]
            self._compile(candidates, workloads[0])
            times_s = {}
            for tiles in candidates:
                if time.monotonic() < self._deadline_s:
                    tried += 1
                    try:
                        times_s[tiles] = self._time(tiles, workloads)
                    except Exception:  # most often it needs more shared memory than the GPU has
                        rejected += 1
            for tiles in sorted(times_s, key=times_s.__getitem__):
                if times_s[tiles] > best_s * (1 - LEAST_GAIN):
                    break
                if self._agrees(tiles, workloads):
                    self.best = tiles
                    best_s = times_s[tiles]
                    break
                rejected += 1
        self._use(self.best)
        settings = " ".join(f"{name}={value}" for name, value in asdict(getattr(self.best, role)).items())
        findings.rows.append(
            {
                "tile": role,
                "tried": tried,
                "rejected": rejected,
                "default_s": default_s,
                "best_s": best_s,
                "settings": settings,
            }
        )

    def _use(self, tiles: AttentionTiles) -> None:
        self._kernels.card.tuned[tuning_key(self._spec, self._kernels.activation_dtype)] = tiles

    def _probe(self, workload: Workload) -> Work:
        return make_probe(self._spec, self._kernels, workload, self._kernels.device, timed=True)

    def _compile(self, candidates: list[AttentionTiles], workload: Workload) -> None:
        """Compile the candidates in parallel. Ignore failures, which come up again when a candidate is timed."""
        if self._kernels.warms_up and time.monotonic() < self._deadline_s:
            with contextlib.suppress(Exception), self._kernels.compiling():
                for tiles in candidates:
                    self._use(tiles)
                    with contextlib.suppress(Exception):
                        self._probe(workload)()

    def _time(self, tiles: AttentionTiles, workloads: list[Workload]) -> float:
        """Return the geometric mean of the workloads' times, so that a short step counts as much as a long one."""
        self._use(tiles)
        return statistics.geometric_mean([self._seconds(self._probe(workload)) for workload in workloads])

    def _agrees(self, tiles: AttentionTiles, workloads: list[Workload]) -> bool:
        self._use(tiles)
        try:
            for workload in (*workloads, *small_workloads(self._spec)):
                compare(self._spec, self._kernels, workload, self._kernels.device)
        except Exception:  # a kernel that only these workloads need may fail to compile
            return False
        return True
