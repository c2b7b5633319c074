"""`splitfire check` has a case for every coding, and tunes the Triton matmul."""

import math
from typing import get_args, get_type_hints

import pytest
import torch
from msgspec.structs import replace

from splitfire.check.child import Findings
from splitfire.check.matmul_cases import matmul_work, other_formats
from splitfire.check.models import SMALL_MOE
from splitfire.check.tune_matmuls import MatmulTuner, vary_tile
from splitfire.kernels.batch import Routing
from splitfire.kernels.gpu import tuned
from splitfire.kernels.gpu.matmul_tiles import MatmulKind, default_matmul_tiles
from splitfire.kernels.gpu.shapes import GpuShapes
from splitfire.kernels.gpu.tiles import HOPPER_SHARED_BYTES, default_tiles
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.quantized import Coding
from splitfire.kernels.reference.routing import Router
from splitfire.kernels.specs import AttentionSpec, MatmulSpec, RoutingSpec
from splitfire.kernels.verify import compare

from support.codings import CODINGS
from support.engines import TRITON_HALF, make_kernels

SPEC = MatmulSpec("quantized", 64, 128, 2, CODINGS["int4"])
KIND = MatmulKind(SPEC.coding, 16, SPEC.inputs)


def test_a_gpu_is_checked_in_every_coding_and_at_kimis_shapes():
    kernels = GpuShapes(torch.device("meta"), torch.bfloat16)
    specs = [spec for spec in other_formats(SMALL_MOE, kernels) if spec.operation == "quantized"]
    for field in ("codes", "scales"):
        assert {getattr(spec.coding, field) for spec in specs} == set(get_args(get_type_hints(Coding)[field]))
    for field in ("has_zero_points", "has_factors", "fp8_inputs", "constant_along_inputs"):
        assert {getattr(spec.coding, field) for spec in specs} == {False, True}
    (gate_up,) = (spec for spec in specs if (spec.experts, spec.inputs) == (384, 7168))
    moved, flops = matmul_work(gate_up, 1, kernels)
    assert moved == pytest.approx(8 * 4096 * 7168 * 4.5 / 8, rel=0.001) and flops == 2 * 8 * 4096 * 7168


def test_a_router_is_not_failed_for_deciding_near_ties_otherwise():
    class RoundsOtherwise(Router):
        def route(self, logits, *others):
            return super().route(logits * (1 + 3e-7 * torch.randn_like(logits)), *others)

    torch.manual_seed(0)
    kernels = make_kernels("torch", torch.float32)
    kernels.offer(routing=RoundsOtherwise(kernels.precision))
    compare(RoutingSpec(Routing(8, sigmoid=True), 384, 4, biased=False), kernels, Workload(((0, 4096),)))


@pytest.fixture
def fussy_kernels(monkeypatch):
    """Triton's kernels, on which tiles of 7 stages do not compile and those of 6 give wrong results."""
    kernels = make_kernels("triton", TRITON_HALF)
    from splitfire.kernels.gpu import experts, trials

    def launch(operands, tile, out, parts, launch=experts._launch):
        if tile.stages == 7:
            raise RuntimeError("out of shared memory")
        launch(operands, tile, out, parts)
        if tile.stages == 6:
            out.neg_()

    monkeypatch.setattr(experts, "_launch", launch)
    monkeypatch.setattr(experts, "_TRIAL_OUTPUTS", 64)
    monkeypatch.setattr(trials, "_TOKENS", 9)
    return kernels


def few_with(kernels, **settings):
    defaults = default_matmul_tiles(KIND, kernels.card.shared_bytes)
    return replace(defaults, few=replace(defaults.few, **settings))


def test_the_tuner_keeps_the_fastest_tile_that_is_right(fussy_kernels):
    def seconds(work):
        work()
        return {7: 1, 6: 2, 2: 3, 1: 4}.get(fussy_kernels.quantized.tiles(KIND).few.stages, 5)

    def variants(tile):
        return [replace(tile, stages=stages) for stages in (1, 7, 2, 6) if tile.rows == 16]

    findings = Findings()
    best = MatmulTuner(fussy_kernels, SPEC, seconds, math.inf).tune(variants, findings)
    assert best == few_with(fussy_kernels, stages=2)
    assert [row["tried"] for row in findings.rows] == [4, 0, 0]
    assert len({tile for tile in vary_tile(best.many) if tile.rows == best.many.rows}) == 36


@pytest.mark.parametrize(("stages", "kept"), [(2, True), (6, False), (7, False)])
def test_tuned_tiles_that_fail_at_start_up_give_way_to_the_defaults(fussy_kernels, caplog, stages, kept):
    backend = fussy_kernels.quantized
    backend.tuned[KIND.key] = few_with(fussy_kernels, stages=stages)
    backend.try_tiles(SPEC)
    assert (KIND.key in backend.tuned) == kept
    assert ("tuned tiles" in caplog.text) != kept


def test_the_matmuls_and_attention_share_a_file_of_tiles(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    card = "NVIDIA H100", "3.6.0"
    attention = AttentionSpec(2, 1, 16)
    tiles = {KIND.key: default_matmul_tiles(KIND, HOPPER_SHARED_BYTES)}
    tuned.save_matmul_tiles(*card, tiles)
    path = tuned.save_tiles(*card, attention, torch.bfloat16, default_tiles(attention, torch.bfloat16))
    assert tuned.load_matmul_tiles(*card) == tiles and len(tuned.load_tiles(*card)) == 1
    path.write_text(path.read_text().replace('"columns": 256', '"columns": 192'))
    assert tuned.load_matmul_tiles(*card) == {} and "powers of two" in caplog.text
