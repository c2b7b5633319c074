"""Runs the GPU path's steps without a GPU, on Llama 3.1 8B's shapes, and prints what it saw as JSON.

Tensors live on torch's meta device, where reading a value raises, so a step that finishes never waited for the
device. Each Triton launch is compiled for the given architecture exactly as it would be specialised, but not run.
"""

import contextlib
import itertools
import json
import multiprocessing
import re
import subprocess
import sys
import tempfile
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
import torch._dynamo  # torch would import it in every fork
import triton
from msgspec.structs import replace
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.backends.compiler import GPUTarget

from splitfire.check.models import with_layers
from splitfire.checkpoint.config import ModelConfig, RopeConfig, model_config
from splitfire.checkpoint.draft import DraftConfig
from splitfire.checkpoint.dspark import DsparkConfig
from splitfire.checkpoint.quantization import Quantization
from splitfire.engine.images import ImageEncoder
from splitfire.engine.runner import runner as runner_module
from splitfire.engine.runner.sampler import Masks
from splitfire.engine.runner.warmup import warm_up
from splitfire.engine.setup.memory_plan import plan_memory
from splitfire.engine.setup.tuning import Tuning
from splitfire.gc_freeze import freeze_gc
from splitfire.kernels.gpu.kernels import GpuKernels
from splitfire.layers.builder import Builder
from splitfire.models import build_model, eagle, mla_dspark
from splitfire.parallel.mesh import Mesh, Replicas
from splitfire.protocol.messages import WorkerOptions
from splitfire.protocol.request import Image, Request, Sampling
from splitfire.scheduler.scheduler import Scheduler
from splitfire.scheduler.step import DEVICE_DRAFT, Outcome, PassSize, Step, StepSize
from splitfire.vision.read import read_vision
from splitfire.weights.loader import Stored

from support import kimi_k3
from support.configs import DEEPSEEK_V32, FULL_SIZE, GLM_5_2, GLM_FLASH, KIMI_LINEAR, V4_FLASH, V4_FORMATS
from support.deepseek_v41 import V41_FLASH, published_config
from support.drafts import Scripted
from support.pictures import saved, shapes
from support.published_towers import PUBLISHED_TOWERS

V41_FEWER = {"n_routed_experts": 32, "dspark_n_routed_experts": 16, "dspark_noise_token_id": 5}

compiled, submitted = {}, []


def compile_instead_of_launching(architecture):
    target = GPUTarget("cuda", architecture, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    launch = triton.JITFunction.run

    def run(self, *arguments, warmup, **options):
        kernel = launch(self, *arguments, warmup=True, **options)
        if warmup:
            submitted.append(kernel)
        else:
            compiled[kernel.hash] = kernel

    triton.JITFunction.run = run


class Memory(TorchDispatchMode):
    """Counts the device bytes alive after each operation."""

    def __init__(self):
        super().__init__()
        self.alive, self.total, self.peak = weakref.WeakSet(), 0, 0

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        result = operation(*arguments, **options or {})
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_meta and tensor.untyped_storage() not in self.alive:
                self.alive.add(storage := tensor.untyped_storage())
                self.total += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.total)
        return result

    def _free(self, size):
        self.total -= size


def spilled_bytes(kernel):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])


def constant(kernel, name):
    names = kernel.src.fn.arg_names
    return kernel.src.constants[names.index(name),] if name in names else None


def pretend_outcomes(launched):
    return [Outcome([5] * row.samples, prompt_logprobs=[None] * len(row.scores)) for row in launched.rows]


def beside_other_replicas(step, capacity, turn):
    """Return the step and, if there are other replicas, one in which this one is idle. Their sizes keep changing."""
    if capacity.replicas == 1:
        return [step]
    sizes = (0, 1, 3, 40, 200, 300, 513, 1100, capacity.step_tokens)
    idle = Step()
    for each, tokens in ((step, sizes[turn % len(sizes)]), (idle, sizes[1 + turn % (len(sizes) - 1)])):
        is_decoding = tokens <= capacity.slots
        other = StepSize(PassSize(tokens, min(tokens, 2) if is_decoding else tokens), [1] * (tokens == 3), is_decoding)
        each.replicas = [each.size(), other, *[other if turn % 2 else Step().size()] * (capacity.replicas - 2)]
    return [step, idle]


def run_traffic(runner, capacity, vocab):
    everything = Sampling(1, 0.7, 0.9, 40, 0.01, 0.5, 0.5, 1.1, ((3, 1.0),))
    waves = [[Request("long", [1] * 20_000, 3)], [Request("scored", [2] * 100, 1, logprobs=5, score_prompt=True)]]
    waves += [[Request(str(n), [n] * (1 + n % 40), 4) for n in range(count)] for count in (1, 2, 17, 64)]
    waves += [[Request(str(n), [n] * 33, 4, everything, logprobs=20) for n in range(256)]]
    waves += [[Request(str(n), [9] * 2000 + [n] * (1 + 200 * n), 6) for n in range(5)]]  # with a prefix in common
    steps = []
    turns = itertools.count()
    guesses = Scripted(lambda sequence, _: [DEVICE_DRAFT] * (1 + sequence.slot % 3))
    for drafter in (None, Scripted(lambda *_: [6, 7]), guesses)[: 2 + bool(runner.draft_runner)]:
        scheduler = Scheduler(capacity, b"", drafter)
        for wave in waves:
            for request in wave:
                scheduler.add(request)
            while planned := scheduler.plan():
                for step in beside_other_replicas(planned, capacity, next(turns)):
                    masks = Masks([0], np.zeros((1, -(-vocab // 32)), np.int32)) if len(steps) % 2 else None
                    scheduler.commit(step, runner.sample(runner.forward(runner.begin(step)), masks).outcomes())
                    steps.append(step.most_tokens)
    return steps


def run_longest_prompt(runner, capacity):
    """Fill the context, and return the sizes of the steps that ran. Most chunks are only planned, to save time."""
    scheduler = Scheduler(capacity, b"")
    scheduler.add(Request("longest", [1] * (capacity.context - 4), 3))
    chunks = capacity.context // capacity.step_tokens
    turns = itertools.count()
    steps = []
    while step := scheduler.plan():
        turn = next(turns)
        prepared = runner.begin(step)
        if turn % 64 == 0 or turn >= chunks - 1:
            runner.sample(runner.forward(prepared))
            steps.append(step.most_tokens)
        scheduler.commit(step, [Outcome([5] * row.samples) for row in step.rows])
    assert next(turns) > chunks
    return steps


def add_published_vision(model, kind):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "config.json")
        config = PUBLISHED_TOWERS[kind][0]
        tower = config["vision_config"] | {"depth": 1, "num_hidden_layers": 1}
        if "out_hidden_size" in tower:
            tower["out_hidden_size"] = model.config.hidden_size
        path.write_text(json.dumps(config | {"vision_config": tower}))
        model.add_vision(read_vision(path, assumes_defaults=True))
    model.kernels.streams.download = lambda tensor: torch.empty(tensor.shape, dtype=tensor.dtype)


def run_images(runner, capacity):
    """Answer prompts with images of two sizes beside a stream, and return how many steps had an image's tokens."""
    scheduler, encoder = Scheduler(capacity, b""), ImageEncoder(runner.model)
    scheduler.add(Request("stream", [1] * 10, 30))
    for size in [(1280, 720), (200, 300)]:
        layout = runner.model.vision.layout(*size)
        image = Image(bytes(size[0]), saved(shapes(*size)), [(20, layout.tokens)], layout.columns)
        scheduler.add(Request(str(size), [2] * (40 + layout.tokens), 4, images=[image]))
    count = 0
    while not scheduler.idle:
        step = scheduler.plan()
        encoder.advance(scheduler.encoding_work)
        if step:
            count += step.size().forward.has_images
            scheduler.commit(step, runner.sample(runner.forward(runner.begin(step))).outcomes())
    assert encoder.encoded == 2
    return count


def pretend_compress(weights, words, bases):
    return [torch.empty(len(words), dtype=dtype, device="meta") for dtype in (torch.int64, torch.int32, weights.dtype)]


def add_head(model):
    stored = {"midlayer.hidden_norm.weight": None, "d2t": Stored((32000,), "I64", torch.zeros(32000))}
    eagle.draft_files, eagle.open_tensors = lambda folder: [], lambda files: contextlib.nullcontext(stored)
    model.add_head(None, DraftConfig(replace(model.config, num_hidden_layers=1), (0, 1, 2), 32000, 4096))
    model.head.target_ids = model.head.target_ids.to("meta")


def add_dspark_head(model):
    mla_dspark.draft_files = lambda folder: []
    sizes = {"num_hidden_layers": 2, "num_attention_heads": 64, "num_key_value_heads": 64, "intermediate_size": 14336}
    layer = replace(model.config, quantization=None, **sizes)
    model.add_head(None, DsparkConfig(layer, (0, 2, 3), layer.hidden_size, layer.vocab_size, 5, markov_rank=256))


def main(architecture, family, dtype, heads, kv_heads, head_size, option=""):
    compile_instead_of_launching(int(architecture))
    runner_module.Download = lambda streams, tensors: None
    runner_module.LaunchedStep.outcomes = pretend_outcomes
    heads, kv_heads, head_size, vocab = int(heads), int(kv_heads), int(head_size), 128256
    config = ModelConfig(family, vocab, 4096, 14336, 2, heads, 32768, RopeConfig(), kv_heads, head_size)
    if family == "granitemoe":
        config = replace(config, intermediate_size=1024, num_local_experts=32, num_experts_per_tok=8)
    if family == "llama4_text":
        llama4 = {"attention_chunk_size": 8192, "use_qk_norm": True, "no_rope_layers": (1, 0)}
        config = replace(config, intermediate_size=8192, num_local_experts=16, attn_temperature_tuning=True, **llama4)
    if family.startswith("deepseek"):  # Kimi's attention
        ranks = {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
        experts = {
            "num_local_experts": 32,
            "num_experts_per_tok": 8,
            "n_shared_experts": 1,
            "n_group": 8,
            "topk_group": 4,
        }
        coding = (
            Quantization("fp8", (128, 128))
            if "fp8" in family
            else Quantization("int4", (1, 32), ("self_attn", "shared_experts"))
        )
        config = replace(
            config,
            model_type="deepseek_v3",
            v_head_dim=128,
            moe_intermediate_size=2048,
            quantization=coding,
            **ranks,
            **experts,
        )
    published = FULL_SIZE | {
        "Kimi-Linear": KIMI_LINEAR,
        "GLM-5.3-Flash": GLM_FLASH,
        "DeepSeek-V4.1": published_config(V41_FLASH | V41_FEWER),
        "DeepSeek-V4": V4_FLASH | V4_FORMATS | {"n_routed_experts": 32},
        "DeepSeek-V4-DSpark": V4_FLASH | V4_FORMATS | {"n_routed_experts": 32, "dspark_target_layer_ids": [40, 41, 42]},
        "DeepSeek-V3.2": DEEPSEEK_V32 | {"n_routed_experts": 32},
        "GLM-5.2": GLM_5_2 | {"n_routed_experts": 32},
    }
    published["Kimi-K3"] = kimi_k3.published_config(kimi_k3.FULL_SIZE | {"num_experts": 112})  # one rank's of eight
    if family in published:
        config = with_layers(model_config(published[family], Path(family)), 4 if "Qwen" in family else 6)
        config = replace(config, vocab_size=vocab, max_position_embeddings=1 << 20 if option == "long" else 32768)
    kernels = GpuKernels(torch.device("meta"), getattr(torch, dtype), fp8_kv=option == "fp8-kv")
    kernels.card.shared_bytes = {80: 163 << 10, 89: 99 << 10, 90: 227 << 10}[int(architecture)]
    mesh, pipeline, layers = Mesh(), None, None
    if option == "ranks":  # the first of two groups of experts, in the last of two stages
        mesh, layers = Mesh(0, 2, 2, all_gather=lambda own: torch.stack([own, own])), range(1, 2)
        pipeline = SimpleNamespace(send=lambda *_: None, receive_into=lambda *_: None)
        config = replace(config, num_local_experts=34, n_group=2, topk_group=1)
    if option == "replicas":  # the first of eight, with Kimi's number of experts and an MTP layer that has some too
        mesh = Mesh(0, 1, 8, replicas=Replicas(0, 8))
        config = replace(config, num_local_experts=384, n_group=1, topk_group=1, mtp_layers=1)
    Mesh.all_agree = lambda *_: True
    kernels.lossless.compress = pretend_compress
    model = build_model(Builder(kernels, mesh, lossless=option == "lossless"), config, layers)
    if family == "llama":
        add_head(model)
    if family == "Kimi-K3":
        add_dspark_head(model)
    model.add_mtp_head()
    if option in PUBLISHED_TOWERS:
        add_published_vision(model, option)
    with Memory() as memory:
        for weight in model.all_weights:
            weight.load(lambda piece: torch.empty(piece.local_shape, dtype=piece.dtype, device="meta"))
        weights = memory.total
        compiled.clear()  # a worker has compiled the kernels that lay out weights when it chose its backends
        tuning = Tuning(256, 2048 if option == "replicas" else 4096, 2, drafts=2)
        options = WorkerOptions(kv_bytes=mesh.replicas.size << 31)
        if option == "long":
            options = WorkerOptions(kv_bytes=16 << 30, context=config.max_context)
        plan = plan_memory([model], tuning, options, [80 << 30])
        (budget,) = plan.stages
        runner = runner_module.Runner(model, plan.capacity, vocab, pipeline)
        resident = memory.peak = memory.total
        warm_up(runner, plan.capacity, model)
        when_ready = len(compiled)
        kernels.capture = None  # so that a capture after the warm-up fails
        steps = [] if model.vision else run_traffic(runner, plan.capacity, vocab)
        if option == "long":
            steps += run_longest_prompt(runner, plan.capacity)
        image_steps = run_images(runner, plan.capacity) if model.vision else 0
    report = {
        "steps": len(steps),
        "large_steps": sum(tokens > max(kernels.mixed_sizes) for tokens in steps),
        "image_steps": image_steps,
        "eager_steps": runner.eager_steps,
        "graphs": {graphs.name: graphs.captured for graphs in runner.graphs},
        "compiled_late": len(compiled) - when_ready,
        "compiled_in_turn": len(compiled.keys() - {one.result().hash for one in submitted if hasattr(one, "result")}),
        "kernels": [
            {
                "name": kernel.name,
                "rows": constant(kernel, "ROWS"),
                "cubin_bytes": len(kernel.asm["cubin"]),
                "shared_bytes": kernel.metadata.shared,
                "spilled_bytes": spilled_bytes(kernel),
                "instructions": [name for name in ("wgmma", "mma.sync", "cp.async") if name in kernel.asm["ptx"]],
            }
            for kernel in compiled.values()
        ],
        "planned": {
            "weights": budget.weights,
            "resident": budget.weights + budget.kv + budget.tables,
            "step": budget.step,
            "host": model.host_bytes,
        },
        "measured": {"weights": weights, "resident": resident, "step": memory.peak - resident},
    }
    print(json.dumps(report), flush=True)


def run_each_line():
    """Run the case on each line of standard input in a fork, which has the imports but no other case's patches.

    A case that fails gives an empty line, and its traceback goes to standard error.
    """
    for line in sys.stdin:
        case = multiprocessing.get_context("fork").Process(target=main, args=line.split())
        case.start()
        case.join()
        if case.exitcode:
            print(flush=True)


if __name__ == "__main__":
    torch.set_num_threads(1)
    freeze_gc()
    if sys.argv[1:]:
        main(*sys.argv[1:])
    else:
        run_each_line()
