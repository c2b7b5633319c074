"""Builds engines in this process, on each set of kernels."""

import contextlib
import time
from dataclasses import dataclass, field
from unittest import mock

import pytest
import torch
from msgspec.structs import replace

from splitfire.engine.setup.blueprint import Blueprint
from splitfire.engine.setup.tuning import Tuning
from splitfire.kernels.base import Kernels
from splitfire.kernels.cpu.kernels import CpuKernels
from splitfire.kernels.cpu.library import usable_builds
from splitfire.kv.spec import cache_groups
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Start, WorkerInfo, WorkerOptions
from splitfire.protocol.ranks import DeviceReady
from splitfire.sizes import cdiv
from splitfire.speculate.cost import StepCost
from splitfire.speculate.eagle import EagleSource
from splitfire.speculate.forced import ForcedSource
from splitfire.speculate.speculator import Speculator
from splitfire.speculate.suffix import SuffixSource
from splitfire.weights.inventory import Inventory
from splitfire.worker.assemble import assemble, init_devices
from splitfire.worker.timings import StartupTimings

from support.checkpoints import EOS, VOCAB
from support.drafts import FREE, Scripted
from support.interpreter import hasten_interpreter
from support.ranks import rank_group_of

CPU = torch.device("cpu")
HAS_GPU = torch.cuda.is_available()
TRITON_DEVICE = torch.device("cuda") if HAS_GPU else CPU
TRITON_HALF = torch.bfloat16 if HAS_GPU else torch.float16  # the interpreter's BF16 matmul is wrong
needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="needs an NVIDIA GPU")


def make_kernels(name, dtype, fp8_kv=False):
    """`name` is torch, triton, native (the best build) or one build's name."""
    if name == "torch":
        return Kernels(CPU, dtype, fp8_kv=fp8_kv)
    if name == "triton":
        pytest.importorskip("triton")
        from splitfire.kernels.gpu.kernels import GpuKernels

        if not HAS_GPU:
            hasten_interpreter()
        return GpuKernels(TRITON_DEVICE, dtype, fp8_kv=fp8_kv)
    builds = [build for build in usable_builds() if name in ("native", build)]
    if not builds:
        pytest.skip(f"the {name} CPU kernels are not built, or this processor cannot run them")
    return CpuKernels(dtype, builds[-1], threads=2, fp8_kv=fp8_kv)


def make_engine(
    folder,
    kernels,
    *,
    depth=1,
    step_tokens=256,
    kv_tokens=2048,
    slots=8,
    guess=None,
    sources=(),
    draft=None,
    layout=None,
    rank_group=None,
    vocab_size=VOCAB,
    weights="dense",
    free=1 << 40,
    paced=False,
    verifies=False,
):
    """`guess` scripts the drafts. `sources` names real drafters, whose drafts are treated as costing no time."""
    dtype, layout = str(kernels.weight_dtype).removeprefix("torch."), layout or Layout()
    options = WorkerOptions(dtype=dtype, draft=draft and str(draft), weights=weights, fp8_kv=kernels.fp8_kv)
    blueprint = Blueprint(Inventory.read(folder), kernels, options.draft, mtp="mtp" in sources, images=True)
    specs = [stage.kv_spec for stage in blueprint.stages(layout)]
    groups = cache_groups(specs)  # a block takes as many pages on every stage as on the fullest
    pages = groups.request_pages(kv_tokens) if groups else cdiv(kv_tokens, specs[0].page_size)
    kv_bytes = layout.stage_ranks * pages * sum(spec.page_bytes for spec in specs)
    start = Start(str(folder), vocab_size, [EOS], replace(options, kv_bytes=kv_bytes), WorkerInfo(secret="secret"))
    if layout.ranks > 1:
        init_devices(rank_group := rank_group or rank_group_of(layout.ranks, device=kernels.device.type), start)
        assert {placed.kernels.split(",")[0] for placed in rank_group.replies(DeviceReady)} == {
            kernels.name.split(",")[0]
        }
    tuning, ranks = (
        Tuning(slots, step_tokens, depth, 4 if guess or sources else 0, paced),
        [DeviceReady("", "", free, alone=bool(kernels.memory) and kernels.device.type != "cuda")] * layout.ranks,
    )
    # Tests are there to find a fast backend's faults, so it must not give way to the reference.
    trusting = mock.patch("splitfire.engine.setup.loading.choose_backends", lambda *_: {})
    with contextlib.nullcontext() if verifies or layout.ranks > 1 else trusting:
        engine, loaded = assemble(
            start, blueprint, layout, tuning, ranks, rank_group, lambda: ("the leader's", ""), StartupTimings()
        )
    if layout.ranks > 1 and kernels.name != "torch":
        assert loaded[0].backends["rms_norm"] != "torch"
    engine.loaded = loaded
    engine.scheduler.namespace = b"test"
    engine.kv_transfers, matchers = None, engine.grammars.matchers
    host = [source for source in (ForcedSource(matchers), SuffixSource()) if source.name in sources]
    block_size = engine.runner.draft_runner.block_size if engine.runner.draft_runner else 0
    head = next((EagleSource(name, block_size) for name in ("eagle3", "mtp") if name in sources), None)
    speculator = Speculator(host, head, matchers, StepCost(FREE))
    speculator.timed = lambda *times: None
    engine.scheduler.drafter = Scripted(guess, speculator) if guess else speculator
    engine.runner.memory.pages.fill_(255)  # NaN, as a GPU's fresh memory may be
    return engine


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    prompt_logprobs: list = field(default_factory=list)
    cached_tokens: int = 0
    hits: dict = field(default_factory=dict)
    longest_event: int = 0
    finish: str = None
    error: str = None

    def take(self, event):
        assert self.finish is None
        self.tokens += event.tokens
        self.logprobs += event.logprobs
        self.prompt_logprobs += event.prompt_logprobs
        self.cached_tokens = event.cached_tokens or self.cached_tokens
        self.hits |= dict(event.hits)
        self.longest_event = max(self.longest_event, len(event.tokens))
        self.finish, self.error = event.finish, event.error


def run(engine, requests, after_turn=None, peers=()):
    """Each request's answer, by id. The engine and its peers take turns."""
    answers, engines = {request.id: Answer() for request in requests}, [engine, *peers]
    for request in requests:
        engine.add(request)
    turn, deadline_s = 0, time.monotonic() + 500
    while not all(one.scheduler.idle and not (one.kv_transfers and one.kv_transfers.saves) for one in engines):
        for one in engines:
            for event in take_turn(one):
                answers[event.id].take(event)
        if all(one.blocked for one in engines):
            time.sleep(0.0005)
        elif after_turn:
            after_turn(turn, answers)
        turn += not all(one.blocked for one in engines)
        assert turn < 10_000 and time.monotonic() < deadline_s, "the engine makes no progress"
    for one in engines:
        one.scheduler.check()
        assert one.scheduler.pool.leased == 0
    return answers


def take_turn(engine):
    if not (kv_transfers := engine.kv_transfers):
        return engine.turn()
    kv_transfers.receive()
    events = engine.turn()
    kv_transfers.dispatch()
    return events
