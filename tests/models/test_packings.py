"""One matrix in each quantized format, as the format's own library packs it and reads it back."""

import functools
import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open

from splitfire import SplitfireError
from splitfire.checkpoint.quantizers import read_quantization
from splitfire.kernels.batch import Routing
from splitfire.layers.builder import Builder
from splitfire.weights import loader
from splitfire.weights.pieces import Piece, unpaired
from splitfire.weights.quantized.made_up import made_up_part

from support import quantizers
from support.engines import make_kernels
from support.packings import declare
from support.quantizers import compressed, in_activation_order, transformers_fp8
from support.spread import exhaustive_only

SAMPLES = safe_open(Path(__file__).parents[1] / "data/packings/samples.safetensors", "pt")
PACKERS = {
    "fp8 by tensor": quantizers.FP8_TENSOR,
    "fp8 by channel": quantizers.FP8_CHANNEL,
    "fp8 by block": quantizers.FP8_BLOCK,
    "int4 with zero points": quantizers.INT4_ZERO_POINTS,
    "int4 in activation order": in_activation_order(quantizers.INT4_ZERO_POINTS),
    "int8": compressed("pack-quantized", num_bits=8, strategy="group", group_size=48),
    "int8 by channel with zero points": compressed("pack-quantized", num_bits=8, strategy="channel", symmetric=False),
    "int8 that is not packed": compressed("int-quantized", num_bits=8, strategy="channel"),
    "nvfp4": quantizers.NVFP4,
    "mxfp4": quantizers.MXFP4,
    "transformers' fp8 by tensor": transformers_fp8(weight_block_size=None),
    "transformers' fp8 with bf16 scales": transformers_fp8(torch.bfloat16, weight_block_size=(8, 32)),
    "transformers' fp8 with e8m0 scales": transformers_fp8(weight_block_size=(8, 32), scale_fmt="ue8m0"),
    "fbgemm's fp8": quantizers.FP8_CHANNEL._replace(section={"quant_method": "fbgemm_fp8"}),
}
NAMES = [*sorted(SAMPLES.metadata()), *PACKERS]
# Each has the outputs of the joined pieces, the inputs, and the pieces' `paired`. Most cut both groups and words.
SLICES = [
    ([range(24)], range(96), 0),
    ([range(13, 22), range(3, 9)], range(96), 0),
    ([range(24)], range(48, 96), 0),
    ([range(6, 18)], range(24, 48), 6),
]


@functools.cache
def sample(name):
    """Return the config's section, the weight's name, the stored tensors and their values."""
    if name in PACKERS:
        torch.manual_seed(0)
        stored = {"proj.weight": torch.randn(24, 96) * torch.rand(24, 1)}
        values = {}
        PACKERS[name].quantize("proj.weight", values, stored)
        return PACKERS[name].section, "proj.weight", stored, values["proj.weight"]
    about = json.loads(SAMPLES.metadata()[name])
    keys = [key for key in list(SAMPLES.keys()) if key.startswith(f"{name}/")]
    stored = {key.removeprefix(f"{name}/"): SAMPLES.get_tensor(key) for key in keys}
    values = stored.pop("values")
    return about["quantization_config"], about["weight"], stored, values


def weights_of(matrix, kernels, shape):
    """Read a matrix back by multiplying with it."""
    *experts, _, inputs = shape
    x = torch.eye(inputs, device=kernels.device)
    if not experts:
        return matrix.multiply(x).T.cpu()
    logits = torch.arange(0.0, -experts[0], -1, device=kernels.device).repeat(inputs, 1)
    results = matrix.multiply_routed(x, kernels.routing.route(logits, Routing(experts[0])))
    return results.unflatten(0, (inputs, -1)).permute(1, 2, 0).cpu()


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["torch", "native", "prefetched", exhaustive_only("triton")])
def test_every_slice_has_the_values_that_the_library_reads(name, backend, tmp_path, monkeypatch):
    section, weight, stored, values = sample(name)
    monkeypatch.setattr(loader, "uses_prefetcher", lambda device: backend == "prefetched")
    kernels = make_kernels("torch" if backend == "prefetched" else backend, torch.float32)
    build, load = declare(section, stored, tmp_path, kernels)
    experts = tuple(map(range, values.shape[:-2]))
    declared = []
    for runs, inputs, paired in SLICES:
        pieces = [Piece(weight, tuple(values.shape), (*experts, run, inputs), bool(experts), paired) for run in runs]
        expected = torch.cat([values[..., run, :][..., inputs] for run in runs], dim=-2)
        expected = unpaired(expected, len(experts), paired) if paired else expected
        declared.append((build.matrix(*pieces), None if experts else build.plain(pieces[0]), expected))
    load()
    for matrix, plain, expected in declared:
        assert matrix.specs[0].coding
        torch.testing.assert_close(weights_of(matrix, kernels, expected.shape), expected, atol=1e-6, rtol=1e-6)
        if plain:
            torch.testing.assert_close(plain.tensor.cpu(), expected[: len(plain.tensor)], atol=1e-6, rtol=1e-6)


@pytest.mark.parametrize("name", [name for name in NAMES if "llama 4" not in name])
def test_the_config_alone_gives_the_same_size_and_coding(name, tmp_path):
    section, weight, stored, values = sample(name)
    build, _ = declare(section, stored, tmp_path, make_kernels("torch", torch.bfloat16))
    piece = Piece(weight, tuple(values.shape))
    from_tensors = build.matrix(piece)
    from_config = Builder(build.kernels, quantization=build.quantization).matrix(piece)
    assert (from_config.nbytes, from_config.specs) == (from_tensors.nbytes, from_tensors.specs)
    coding = from_config.specs[0].coding
    assert coding.fp8_inputs == ("fp8" in name and name not in ("fp8 by tensor", "fp8 by block"))
    assert coding.constant_along_inputs == (values.shape[1] < coding.block[1] and "order" not in name)


@pytest.mark.parametrize("name", NAMES)
def test_made_up_weights_have_the_deviation_that_was_asked_for(name):
    quantization = read_quantization(sample(name)[0], Path())
    build = Builder(make_kernels("torch", torch.float32), quantization=quantization)
    matrix = build.matrix(Piece("proj.weight", (32, 96)))
    matrix.load(lambda piece: made_up_part(piece, quantization, 0.1, torch.Generator().manual_seed(0)))
    assert 0.07 < matrix.values().std() < 0.14


def test_equal_shares_of_a_matrix_take_equal_memory():
    quantization = read_quantization({"quant_method": "fp8", "weight_block_size": [128, 128]}, Path())
    build = Builder(make_kernels("torch", torch.bfloat16), quantization=quantization)
    shares = [range(start, start + 192) for start in range(0, 768, 192)]
    assert len({build.matrix(Piece("proj.weight", (768, 768), (share, share))).nbytes for share in shares}) == 1


@pytest.mark.parametrize(
    ("shape", "outputs"), [((), 1), ((3,), 1), ((3, 2, 1), 2), ((3, 16), 16), ((3, 1, 16), 16), ((3, 16, 1), 16)]
)
def test_fused_experts_may_have_their_scales_in_any_tools_shape(shape, outputs, tmp_path):
    codes = torch.randn(3, 8, 16).to(torch.float8_e4m3fn)
    scales = torch.rand(shape)
    section = {"quant_method": "fbgemm_fp8" if outputs == 16 else "fp8"}
    kernels = make_kernels("torch", torch.float32)
    build, load = declare(section, {"gate_up_proj": codes, "gate_up_proj_scale": scales}, tmp_path, kernels)
    runs = range(4, 8), range(12, 16)
    matrix = build.matrix(*(Piece("gate_up_proj", (3, 16, 8), (range(1, 3), run), transposed=True) for run in runs))
    load()
    values = codes.float().mT * scales.view(-1, outputs, 1).repeat_interleave(16 // outputs, 1)
    torch.testing.assert_close(weights_of(matrix, kernels, (2, 8, 8)), values[1:, [*runs[0], *runs[1]]])


def other_order(stored):
    copy = {name.replace("proj", "other"): tensor.clone() for name, tensor in stored.items()}
    return copy | {"other.g_idx": stored["proj.g_idx"].flip(0)}


@pytest.mark.parametrize(
    ("name", "settings", "change", "cause"),
    [
        ("gptq in activation order", {"desc_act": False}, dict, "does not have the groups that config.json implies"),
        ("gptq in activation order", {}, lambda stored: {"proj.g_idx": stored["proj.g_idx"] + 1}, "groups outside"),
        ("gptq in activation order", {}, lambda stored: {"proj.g_idx": torch.arange(96).int() // 33}, "other sizes"),
        ("gptq in activation order", {}, other_order, "different activation orders"),
        ("gptq", {"bits": 8}, dict, r"proj\.qweight has shape"),
        ("awq", {"quant_method": "gptq"}, dict, r"proj\.qweight has shape"),
        ("awq", {"quant_method": "modelopt"}, dict, "is in AWQ or GPTQ, but config.json does not declare that"),
        ("fp8 by channel", {"quant_method": "fp8"}, dict, "implies one value for each matrix"),
        ("fp8 by tensor", {"quant_method": "fbgemm_fp8"}, dict, r"weight_scale has shape \(1,\)"),
        ("modelopt nvfp4", {"quant_algo": "FP8"}, dict, "has a second scale, as in NVFP4"),
        ("modelopt fp8", {"quant_algo": "NVFP4"}, dict, r"proj\.weight has shape"),
    ],
)
def test_tensors_that_contradict_the_config_are_refused(name, settings, change, cause, tmp_path):
    section, _, stored, values = sample(name)
    stored = stored | change(stored)
    build, load = declare(section | settings, stored, tmp_path, make_kernels("torch", torch.float32))
    modules = sorted({key.partition(".")[0] for key in stored})
    with pytest.raises(SplitfireError, match=cause):
        build.matrix(*(Piece(f"{module}.weight", tuple(values.shape)) for module in modules))
        load()
