"""`--weights lossless`: every BF16 pattern survives the 12-bit code, on every set of kernels."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from splitfire import LLM, SplitfireError
from splitfire.checkpoint.config import read_model_config
from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.tuning import Tuning
from splitfire.kernels.batch import Routes, Routing
from splitfire.kernels.reference.lossless import compress
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import WorkerOptions
from splitfire.weights.formats import Dense
from splitfire.weights.lossless import Lossless
from splitfire.weights.pieces import Piece

from support.checkpoints import write_checkpoint
from support.configs import write_config
from support.engines import make_engine, make_kernels
from support.large import write_large
from support.logits import every_logprob
from support.plans import plan
from support.spread import spread

NATIVE = ["portable", "avx2", "avx512"]
PATTERNS = torch.arange(1 << 16, dtype=torch.int32).to(torch.int16).view(torch.bfloat16)


def load(weight_format, kernels, weights, *, seam=None, always=True):
    """With a `seam`, from two pieces. `always` codes even a matrix that grows by it."""
    parts = {"a": weights} if seam is None else {"a": weights[..., :seam, :], "b": weights[..., seam:, :]}
    matrix = weight_format([Piece(name, tuple(part.shape)) for name, part in parts.items()], kernels)
    if always:
        matrix.dense_bytes = 1 << 60
        kernels.lossless.compress = compress if kernels.name == "triton" else kernels.lossless.compress
    matrix.load(lambda piece: piece.cut_from(parts[piece.name]))
    return matrix


def mixed(mix, outputs, inputs):
    """Every pattern, and then some."""
    torch.manual_seed(0)
    shuffled = PATTERNS[torch.randperm(1 << 16)]
    if mix == "among ordinary weights":
        shuffled = torch.stack([shuffled, torch.randn(1 << 16).bfloat16()], dim=1).flatten()
    order = {"in order": PATTERNS, "by exponent": PATTERNS.view(2, 256, 128).permute(2, 0, 1).flatten()}.get(
        mix, shuffled
    )
    assert outputs * inputs >= len(order)
    return order.repeat(outputs * inputs // len(order) + 1)[: outputs * inputs].view(outputs, inputs)


def assert_survives(kernels, weights):
    matrix = load(Lossless, kernels, weights, seam=len(weights) // 3 or None)
    found = matrix.look_up(torch.arange(len(weights), dtype=torch.int32, device=kernels.device))
    assert torch.equal(found.cpu().view(torch.int32), weights.view(torch.int16).int() << 16)


@pytest.mark.parametrize("name", ["torch", *NATIVE])
@pytest.mark.parametrize("shape", [(1, 131_073), (131_101, 1), (45, 2917), (4099, 33), (512, 256), (18_731, 7)])
@pytest.mark.parametrize("mix", ["in order", "by exponent", "shuffled", "among ordinary weights"])
def test_every_pattern_survives(name, shape, mix, monkeypatch):
    monkeypatch.setattr("splitfire.weights.lossless._BLOCK_WEIGHTS", 30_000)
    assert_survives(make_kernels(name, torch.float32), mixed(mix, *shape))


@pytest.mark.parametrize("mix", ["in order", "shuffled"])
def test_every_pattern_survives_on_triton(mix):
    assert_survives(make_kernels("triton", torch.float32), mixed(mix, 15, 4371))


def awkward(*shape):
    """Ordinary weights with zeros, tiny ones and outliers among them, in runs and at both ends of rows."""
    torch.manual_seed(1)
    weights = torch.randn(shape) * torch.logspace(-3, 1, shape[-2])[:, None]
    weights *= torch.tensor([0, 1e-7, 1e-30, 300, *[1] * 150])[torch.randint(154, shape)]
    weights[..., 1, :] = 0
    weights[..., 2, 3:] *= 1e-9
    weights[..., ::5, [0, -1]] = 1e-39
    return weights.bfloat16()


def routes_for(kernels, rows, experts):
    return kernels.routing.route(torch.randn(rows, experts, device=kernels.device), Routing(2))


@pytest.mark.parametrize("name", NATIVE)
@pytest.mark.parametrize(("rows", "inputs"), spread([*range(1, 14), 100], [72, 101, 3100]))
def test_the_cpu_kernels_give_the_very_bits_of_dense_weights(name, rows, inputs):
    kernels, x, bias = make_kernels(name, torch.bfloat16), torch.randn(rows, inputs), torch.randn(70)
    lossless, dense = (load(one, kernels, awkward(70, inputs), seam=33) for one in (Lossless, Dense))
    assert torch.equal(lossless.multiply(x, bias), dense.multiply(x, bias))
    lossless, dense = (load(one, kernels, awkward(3, 70, inputs), seam=35) for one in (Lossless, Dense))
    routes = routes_for(kernels, rows, 3)
    assert torch.equal(lossless.multiply_routed(x, routes), dense.multiply_routed(x, routes))


@pytest.mark.parametrize("name", ["torch", "triton"])
@pytest.mark.parametrize(("rows", "inputs"), [(1, 1030), (3, 600), (20, 101), (260, 40)])
def test_products_match_on_the_other_kernels(name, rows, inputs):
    kernels, weights = make_kernels(name, torch.float32), awkward(70, inputs)
    kernels.lossless.scratch_bytes = 30 * 4 * inputs
    x, bias = torch.randn(rows, inputs).double(), torch.randn(70).double()
    found = load(Lossless, kernels, weights).multiply(*(one.to(kernels.device, torch.float32) for one in (x, bias)))
    bound = 1e-6 * (x.abs() @ weights.double().abs().T + bias.abs())
    assert ((found.cpu() - (x @ weights.double().T + bias)).abs() <= bound).all()


@pytest.mark.parametrize("name", ["torch", "triton"])
def test_a_ranks_own_experts_match_on_the_other_kernels(name):
    kernels = make_kernels(name, torch.float32)
    x, routes = torch.randn(40, 50, device=kernels.device), routes_for(kernels, 40, 4)
    routes = Routes(routes.weights, routes.order, routes.starts[1:4], partial=True)  # whose other results are zero
    lossless, dense = (load(one, kernels, awkward(2, 70, 50)).multiply_routed(x, routes) for one in (Lossless, Dense))
    assert 0 < (dense[:, 0] == 0).sum() < 80
    torch.testing.assert_close(lossless, dense, rtol=1e-4, atol=1e-5 * dense.abs().max().item())


@pytest.mark.parametrize("name", ["torch", "native"])
@pytest.mark.parametrize("kind", ["pruned", "float32"])
def test_a_matrix_that_would_grow_or_be_rounded_stays_dense(name, kind):
    kernels, weights = make_kernels(name, torch.bfloat16 if kind == "pruned" else torch.float32), torch.randn(64, 96)
    weights = (weights * (weights > 0)).bfloat16() if kind == "pruned" else weights
    matrix, x = load(Lossless, kernels, weights, always=False), torch.randn(3, 96)
    assert matrix.nbytes == weights.nbytes
    assert torch.equal(matrix.multiply(x), load(Dense, kernels, weights).multiply(x))


def test_an_outlier_that_would_drown_its_row_keeps_a_gpus_matrix_dense():
    kernels, weights = make_kernels("triton", torch.float32), torch.randn(64, 96).bfloat16()
    weights[5, 10:] = 0
    assert load(Lossless, kernels, weights, always=False).nbytes < weights.nbytes
    weights[3, 0], x = 1e12, torch.randn(1, 96) * (torch.arange(96) > 0)
    found = load(Lossless, kernels, weights, always=False).multiply(x.to(kernels.device))
    torch.testing.assert_close(found.cpu(), x @ weights.float().T)


def test_real_weights_take_a_quarter_less_and_give_the_same_logprobs(real, record_property):
    found = {}
    for weights in ("dense", "lossless"):
        engine = make_engine(real, make_kernels("native", torch.bfloat16), weights=weights)
        found[weights] = engine.loaded[0], every_logprob(engine, list(range(30, 50)))
    (dense, expected), (lossless, logprobs) = found.values()
    record_property("saved", 1 - lossless.weights / dense.weights)
    assert lossless.weights <= 0.77 * dense.weights and abs(lossless.unplanned) < 0.003 * dense.weights
    assert logprobs[0] == expected[0] and torch.equal(logprobs[1], expected[1])


def test_quantized_experts_pass_through_beside_lossless_attention(tmp_path):
    folder, _ = write_large(tmp_path, "kimi-k2.5-int4")
    dense, lossless = (
        make_engine(folder, make_kernels("native", torch.bfloat16), weights=one) for one in ("dense", "lossless")
    )
    assert lossless.loaded[0].quantized == dense.loaded[0].quantized > 0
    assert lossless.loaded[0].weights < dense.loaded[0].weights
    assert torch.equal(every_logprob(lossless)[1], every_logprob(dense)[1])


def least_free(blueprint, weights, **options):
    low, high = 0, 1 << 30
    while high - low > 1:
        try:
            blueprint.fit(
                Layout(), Tuning(8, 256, 1), WorkerOptions(weights=weights, **options), [middle := (low + high) // 2]
            )
            high = middle
        except SplitfireError:
            low = middle
    return high


def test_auto_compresses_only_a_model_that_would_not_fit(tiny):
    blueprint = Blueprint(read_model_config(tiny), make_kernels("torch", torch.bfloat16))
    dense = least_free(blueprint, "dense", context=512)
    assert least_free(blueprint, "auto") == least_free(blueprint, "lossless") < least_free(blueprint, "dense")
    for free in (dense, dense - 1):
        fitted, _, memory = blueprint.fit(Layout(), Tuning(8, 256, 1), WorkerOptions(), [free])
        assert (fitted.lossless, memory.capacity.context) == (free < dense, 512)


def test_auto_stays_dense_where_scratch_memory_outweighs_the_saving(tiny):
    blueprint = Blueprint(read_model_config(tiny), kernels := make_kernels("torch", torch.bfloat16))
    kernels.scratch_bytes = 1 << 20
    assert least_free(blueprint, "auto") == least_free(blueprint, "dense") < least_free(blueprint, "lossless")


def test_a_dense_layout_that_fits_is_recommended_before_a_lossless_one(tmp_path):
    found = json.loads(plan(write_config(tmp_path, "Llama-3.1-8B-Instruct"), "2x11GiB", "--json"))
    assert found["weights"] == "dense" and {one["weights"] for one in found["layouts"]} == {"dense", "lossless"}


def test_weights_that_turn_out_not_to_shrink_take_their_room_from_kv(folder):
    blueprint = Blueprint(read_model_config(folder), kernels := make_kernels("torch", torch.bfloat16))
    tight = {"weights": "lossless", "kv_tokens": 512, "free": least_free(blueprint, "dense", kv_bytes=512 * 256) - 1}
    make_engine(folder, kernels, **tight)
    tensors = load_file(folder / "model.safetensors")
    save_file({name: one * (one > 0) for name, one in tensors.items()}, folder / "model.safetensors")
    with pytest.raises(SplitfireError, match="--kv-memory is more than"):
        make_engine(folder, kernels, **tight)
    engine = make_engine(folder, kernels, weights="lossless")
    assert engine.loaded[0].weights == blueprint.whole.weight_bytes and engine.loaded[0].unplanned > 50 << 10
    assert torch.equal(every_logprob(engine)[1], every_logprob(make_engine(folder, kernels))[1])


def test_plan_gives_the_saved_memory_to_kv(real):
    dense, lossless = (json.loads(plan(real, "1x4GiB", "--json", "--weights", one)) for one in ("auto", "lossless"))
    saved = dense["weights_bytes"] - lossless["weights_bytes"]
    assert (dense["weights"], lossless["weights"]) == ("dense", "lossless") and saved > 0.23 * dense["weights_bytes"]
    assert math.isclose(lossless["kv_bytes"] - dense["kv_bytes"], saved - (32 << 20), abs_tol=3 << 20)


def test_weights_that_are_not_bf16_are_refused(tiny, tmp_path):
    with pytest.raises(SplitfireError, match="these are float32"):
        make_engine(write_checkpoint(tmp_path), make_kernels("torch", torch.float32), weights="lossless")
    with pytest.raises(SplitfireError, match="these are float16"):
        make_engine(tiny, make_kernels("torch", torch.float16), weights="lossless")
    with pytest.raises(SplitfireError, match="--weights 'small' is unknown"):
        LLM(tiny, weights="small")
