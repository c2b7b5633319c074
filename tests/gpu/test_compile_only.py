"""While start-up only compiles kernels, their results are unwritten memory, which torch must not use as indices.

On a CPU that raises an error. On a GPU it is a device-side assertion, after which the process can use CUDA no more.
"""

import contextlib

import pytest
import torch

from splitfire.engine.runner import warmup
from splitfire.kernels import verify
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import MaskSpec, SampleSpec

from support.checkpoints import VOCAB
from support.deepseek_v4 import write_deepseek_v4
from support.deepseek_v41 import write_v41
from support.engines import make_engine, make_kernels
from support.glm5_next import write_glm5_next
from support.gpt_oss import write_gpt_oss
from support.hybrids import write_hybrid
from support.kimi_k3 import write_k3
from support.large import QWEN, published, write_deepseek_with_mtp, write_large
from support.quantizers import gptq
from support.spread import exhaustive_only

WRITERS = {
    "activation order": lambda folder: published(folder, "qwen3_moe", QWEN, quantize=gptq(desc_act=True))[0],
    "deepseek": lambda folder: write_deepseek_with_mtp(folder)[0],
    "deepseek-v3.2": lambda folder: write_large(folder, "deepseek-v3.2")[0],
    "deepseek-v4": lambda folder: write_deepseek_v4(folder, mtp=True)[0],
    "deepseek-v4.1": lambda folder: write_v41(folder) and folder,
    "gemma4-moe": lambda folder: write_hybrid(folder, "gemma4-moe")[0],
    "glm-5.3-flash": lambda folder: write_glm5_next(folder)[0],
    "gpt-oss": lambda folder: write_gpt_oss(folder)["mxfp4"],
    "kimi-k3": lambda folder: write_k3(folder) and folder,
    "kimi-linear": lambda folder: write_hybrid(folder, "kimi-linear")[0],
    "llama4": lambda folder: write_large(folder, "llama4")[0],
    "qwen3.5-moe": lambda folder: write_hybrid(folder, "qwen3.5-moe", mtp=True)[0],
}


@pytest.fixture(scope="module", params=["activation order", *map(exhaustive_only, list(WRITERS)[1:])])
def engine(request, tmp_path_factory):
    """An engine on the Triton kernels, none of which has run."""
    folder = WRITERS[request.param](tmp_path_factory.mktemp("model"))
    kernels = make_kernels("triton", torch.float32)
    with kernels.compiling():
        return make_engine(folder, kernels, sources=["mtp"], step_tokens=32, slots=2)


@contextlib.contextmanager
def compiling_on_poison(kernels):
    """In deterministic mode, torch fills new tensors with NaN, or with the largest integer."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        with torch.inference_mode(), kernels.compiling():
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def test_the_probes_index_by_nothing_that_is_unwritten(engine):
    model = engine.runner.forward_pass._model
    with compiling_on_poison(model.kernels):
        for spec in dict.fromkeys(map(verify._shrink, [*model.specs, SampleSpec(VOCAB), MaskSpec(VOCAB)])):
            make_probe(spec, model.kernels, verify.small_workloads(spec)[0])()


@pytest.mark.parametrize("fallbacks", [(), ("experts", "quantized")])
def test_the_warm_up_indexes_by_nothing_that_is_unwritten(engine, fallbacks, monkeypatch):
    model = engine.runner.forward_pass._model
    for operation in fallbacks:
        monkeypatch.setattr(model.kernels, operation, model.kernels.candidates[operation][-1])
    with compiling_on_poison(model.kernels):
        for step, masks in warmup._steps(engine.scheduler.capacity, model):
            engine.runner.warm_up_step(step, masks)
