"""Searches for the tiles of the Triton matmul that are fastest on this GPU, and keeps them for `serve`."""

import contextlib
import math
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from typing import TYPE_CHECKING

import torch
from msgspec.structs import asdict, replace

from splitfire.check.cases import describe_spec, model_specs
from splitfire.check.child import Check, CheckSkippedError, Findings
from splitfire.check.subject import Subject
from splitfire.check.timer import Work
from splitfire.kernels.base import Kernels
from splitfire.kernels.gpu.matmul_tiles import MatmulTile, MatmulTiles
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.tuned import save_matmul_tiles
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probe_matmuls import experts_per_token
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import MatmulSpec

if TYPE_CHECKING:
    from splitfire.kernels.gpu.experts import TritonMatmul

LEAST_GAIN = 0.02  # a smaller gain is likely to be noise
_SEARCH_S = 60.0  # the search's time limit, at which the best tiles so far are kept
# The rows that each tile is timed for: those of a dense matrix, and an expert's on average.
_DENSE_ROWS: dict[str, tuple[int, ...]] = {"few": (1, 16), "some": (48,), "many": (2048,)}
_EXPERT_ROWS = {"few": (0, 2), "some": (24,), "many": (128,)}


def checks(subject: Subject) -> Iterator[Check]:
    yield Check("tuning the matmuls' tiles", partial(_tune_and_save, subject), _SEARCH_S + 60)


def _tune_and_save(subject: Subject, findings: Findings) -> None:
    kernels = subject.new_kernels()
    if not isinstance(kernels, GpuShapes):
        raise CheckSkippedError("there is nothing to tune on a CPU")
    from splitfire.kernels.gpu.kernels import TRITON_VERSION

    specs = [spec for spec in model_specs(subject) if isinstance(spec, MatmulSpec)]
    specs = [spec for spec in specs if spec.operation in ("experts", "quantized")]
    if not specs:
        raise CheckSkippedError("the model has neither experts nor quantized weights")
    deadline_s = time.monotonic() + _SEARCH_S
    best: dict[str, MatmulTiles] = {}
    # Matrices of one kind share their tiles, and the largest matters most.
    for spec in sorted(specs, key=lambda one: one.outputs * one.inputs * max(1, one.experts), reverse=True):
        tuner = MatmulTuner(kernels, spec, subject.timer.seconds, deadline_s)
        if tuner.key not in best and time.monotonic() < deadline_s:
            best[tuner.key] = tuner.tune(vary_tile, findings)
    findings.figures["file"] = str(save_matmul_tiles(torch.cuda.get_device_name(subject.device), TRITON_VERSION, best))


def vary_tile(tile: MatmulTile) -> list[MatmulTile]:
    """Return variants with the same rows. Each needs its own compiled kernel."""
    settings = product((64, 128, 256), (tile.depth // 2, tile.depth, min(512, 2 * tile.depth)), (4, 8), (3, 4, 6))
    return [
        replace(tile, columns=columns, depth=depth, warps=warps, stages=stages)
        for columns, depth, warps, stages in dict.fromkeys(settings)
        if 16 <= columns // warps <= 32  # four warps multiply 64 outputs at a time, and have registers for twice that
    ]


class MatmulTuner:
    """Improves the tiles for one kind of matrix, starting from the defaults. `seconds` times a piece of work."""

    def __init__(self, kernels: Kernels, spec: MatmulSpec, seconds: Callable[[Work], float], deadline_s: float) -> None:
        self._backend: TritonMatmul = kernels.backend(spec.operation)
        self._kind = self._backend.kind(spec.coding, spec.inputs)
        self.key = self._kind.key
        self._kernels = kernels
        self._spec = spec
        self._seconds = seconds
        self._deadline_s = deadline_s

    def tune(self, variants: Callable[[MatmulTile], list[MatmulTile]], findings: Findings) -> MatmulTiles:
        self._backend.tuned.pop(self.key, None)
        best = self._backend.tiles(self._kind)
        for role, default in asdict(best).items():
            probes = self._probes(role)
            candidates = [replace(best, **{role: tile}) for tile in variants(default) if tile != default]
            self._compile(candidates, probes[0])
            default_s = self._time(best, probes)
            times_s = {tiles: self._time(tiles, probes) for tiles in candidates if time.monotonic() < self._deadline_s}
            faster = [tiles for tiles, time_s in times_s.items() if time_s <= default_s * (1 - LEAST_GAIN)]
            best = next(filter(self._agrees, sorted(faster, key=times_s.__getitem__)), best)
            findings.rows.append(
                {
                    "matrix": describe_spec(self._spec),
                    "rows": role,
                    "tried": len(times_s),
                    "default_s": default_s,
                    "best_s": times_s.get(best, default_s),
                    "settings": " ".join(f"{name}={value}" for name, value in asdict(getattr(best, role)).items()),
                }
            )
        self._backend.tuned[self.key] = best
        return best

    def _probes(self, role: str) -> list[Work]:
        experts = self._spec.experts
        counts = _DENSE_ROWS[role]
        if experts:
            counts = tuple(max(1, rows * experts // experts_per_token(experts)) for rows in _EXPERT_ROWS[role])
        workloads = [Workload(((0, tokens),)) for tokens in counts]
        return [make_probe(self._spec, self._kernels, one, self._kernels.device, timed=True) for one in workloads]

    def _compile(self, candidates: list[MatmulTiles], probe: Work) -> None:
        """Compile the candidates in parallel. Ignore failures, which come up again when a candidate is timed."""
        if self._kernels.warms_up and time.monotonic() < self._deadline_s:
            with contextlib.suppress(Exception), self._kernels.compiling():
                for tiles in candidates:
                    self._backend.tuned[self.key] = tiles
                    with contextlib.suppress(Exception):
                        probe()

    def _time(self, tiles: MatmulTiles, probes: list[Work]) -> float:
        self._backend.tuned[self.key] = tiles
        try:
            return statistics.geometric_mean([self._seconds(probe) for probe in probes])
        except Exception:  # most often the tile needs more shared memory than the GPU has
            return math.inf

    def _agrees(self, tiles: MatmulTiles) -> bool:
        self._backend.tuned[self.key] = tiles
        try:
            self._backend.require_tiles(self._spec)
        except Exception:
            return False
        return True
