"""Lists the cases to check and time. A case is one backend, one operation's shapes, and the workloads to run."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

from splitfire.check.child import Check, CheckSkippedError, Findings
from splitfire.check.matmul_cases import describe_matmul, limit_experts, other_formats
from splitfire.check.subject import Sizes, Subject
from splitfire.kernels import specs
from splitfire.kernels.backend import Backend, UnavailableError
from splitfire.kernels.base import Kernels
from splitfire.kernels.probe_delta import DeltaWorkload, Fold
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probes import make_probe
from splitfire.kernels.specs import MatmulSpec, Spec
from splitfire.kernels.verify import small_workloads
from splitfire.layers.builder import Builder
from splitfire.models import build_model

_TWO_LEVELS = specs.IndexerSpec(512, 32, 128, 64, rope_start=64, ratio=2, candidate_blocks=2048, block_size=8)
# No built-in model has these operations. Their shapes are GLM-5's, DeepSeek's and Kimi K3's on one of eight ranks.
_OTHER_OPERATIONS: list[Spec] = [
    specs.SparseMlaSpec(8, 512, 64, 192, 256, indexer=specs.IndexerSpec(2048, 32, 128, 64)),
    specs.SparseMlaSpec(8, 512, 0, 256, 256, indexer=specs.IndexerSpec(512, 32, 128, 0, ratio=4)),
    specs.CompressedSpec(8, 512, 64, 128, 4, True, specs.IndexerSpec(512, 64, 128, 64, rope_start=64, ratio=4)),
    specs.CompressedSpec(8, 512, 64, 128, 2, False, _TWO_LEVELS, norms_queries=False, shares_entries=True),
    specs.NgramSpec(longest=4, heads=3, head_size=256, hidden_size=5120),
    specs.HyperSpec(streams=4, size=4096, norm_eps=1e-6, eps=1e-6, iterations=20),
    specs.MixSumsSpec(sums=9, size=7168),
]


@dataclass(frozen=True)
class Case:
    kernels: Kernels
    spec: Spec
    backend: Backend
    workloads: dict[str, Workload]  # by the description that the report shows

    @property
    def name(self) -> str:
        kv = ", FP8 KV" if self.kernels.fp8_kv else ""
        return f"{self.spec.operation} ({describe_spec(self.spec)}{kv}) on {self.backend.name}"

    def select(self) -> None:
        """Make the kernels use this case's backend."""
        self.kernels.use(self.spec.operation, self.backend)
        try:
            self.backend.activate([self.spec])
        except UnavailableError as error:
            raise CheckSkippedError(str(error)) from None


def list_cases(subject: Subject) -> list[Case]:
    """Return a case for each backend of each of the models' operations.

    The reference gets a case only if an operation has no other backend, because a worker would then run it. The fast
    backends that write or read KV get a second case, with FP8 KV.
    """
    cases = []
    for spec in model_specs(subject):
        kernels = subject.kernels
        workloads = list_workloads(spec, subject.sizes, kernels.page_size)
        candidates = [backend for backend in kernels.candidates[spec.operation] if backend.runs(spec)]
        cases += [Case(kernels, spec, backend, workloads) for backend in candidates[:-1] or candidates]
        if isinstance(spec, specs.RopeSpec | specs.AttentionSpec | specs.MlaSpec | specs.CompressedSpec):
            kernels = subject.fp8_kernels
            cases += [Case(kernels, spec, backend, workloads) for backend in kernels.candidates[spec.operation][:-1]]
    return sorted(cases, key=lambda case: case.spec.operation)


def compile_first(subject: Subject, cases: list[Case]) -> Iterator[Check]:
    """Yield a check that compiles the kernels of all cases in parallel, because each takes seconds.

    That check ignores failures, since each one comes up again when its case runs.
    """
    kernels = subject.kernels

    def compile_all(findings: Findings) -> None:
        with contextlib.suppress(Exception), kernels.compiling():
            for case in cases:
                case.kernels.use(case.spec.operation, case.backend)
                for workload in (*small_workloads(case.spec), *case.workloads.values()):
                    with contextlib.suppress(Exception):
                        make_probe(case.spec, case.kernels, workload, subject.device)()

    if kernels.warms_up:
        yield Check("compiling the kernels", compile_all, limit_s=120)


def model_specs(subject: Subject) -> list[Spec]:
    """Return the main model's operations with plain and lossless weights, and those that only other models have."""
    kernels = subject.kernels
    main, *others = subject.configs
    found = list(build_model(Builder(kernels), main).specs)
    for spec in build_model(Builder(kernels, lossless=True), main).specs:
        # Skip the output head: compressing it in one piece would take many times its size in memory.
        if isinstance(spec, MatmulSpec) and spec.outputs != main.vocab_size:
            found.append(spec)
    found += [specs.SampleSpec(main.vocab_size), specs.MaskSpec(main.vocab_size)]
    for config in others:
        covered = {spec.operation for spec in found}
        found += [spec for spec in build_model(Builder(kernels), config).specs if spec.operation not in covered]
        if config.num_local_experts > 1:
            found += other_formats(config, kernels)
    if others:  # the user has given no model
        found += [_as_kimi_has_it(spec) for spec in found if isinstance(spec, specs.DeltaSpec)]
        found += _OTHER_OPERATIONS
    return list(dict.fromkeys(limit_experts(spec, kernels) for spec in found))


def list_workloads(spec: Spec, sizes: Sizes, page_size: int) -> dict[str, Workload]:
    if isinstance(spec, specs.AttentionSpec | specs.SparseMlaSpec | specs.CompressedSpec):
        return attention_workloads(sizes, page_size)
    if isinstance(spec, specs.MlaSpec):  # the further workload has its keys expanded in several blocks
        chunk = sizes.prompt // 4
        past = sizes.context // 4
        return attention_workloads(sizes, page_size) | {f"a chunk of {chunk} at {past}": Workload(((past, chunk),))}
    if isinstance(spec, specs.DeltaSpec):
        return _delta_workloads(sizes, page_size)
    if isinstance(spec, specs.SampleSpec | specs.MaskSpec):
        counts = [1, sizes.streams]
    else:
        counts = [1, sizes.streams, min(sizes.prompt, 1024)]
    if isinstance(spec, MatmulSpec) and spec.experts:  # only so many tokens give each expert the rows of a prompt
        counts.append(sizes.prompt)
    past = sizes.context - counts[-1] if isinstance(spec, specs.RopeSpec) else 0
    return {_count(count, "token"): Workload(((past, count),)) for count in counts}


def attention_workloads(sizes: Sizes, page_size: int) -> dict[str, Workload]:
    longest = sizes.context
    typical = sizes.typical_context
    streams = sizes.streams
    short_rows = tuple((typical + row, 1) for row in range(streams))
    chunk = 32  # the reference holds scores for all of a chunk's heads and keys at once
    return {
        f"1 row at {typical}": Workload(short_rows[:1]),
        f"{streams} rows at {typical}": Workload(short_rows),
        f"1 row at {longest}": Workload(((longest - 1, 1),)),
        f"1 row at {longest} among {streams} at {typical}": Workload(((longest - 1, 1), *short_rows), padding=3),
        f"{streams} rows sharing {typical}": Workload(short_rows, shared_pages=typical // page_size),
        f"{streams} rows with 4 drafts at {typical}": Workload(tuple((past, 5) for past, _ in short_rows)),
        f"1 row with 4 drafts at {longest}": Workload(((longest - 5, 5),)),
        f"a prompt of {sizes.prompt}": Workload(((0, sizes.prompt),)),
        f"a chunk of {chunk} at {longest}": Workload(((longest - chunk, chunk),)),
    }


def describe_spec(spec: Spec) -> str:
    """Return a description that differs between any two specs of one operation that a model can have."""
    match spec:
        case MatmulSpec():
            parts = describe_matmul(spec)
        case specs.RoutingSpec():
            parts = [f"{spec.routing.top_k} of {spec.experts} experts"]
        case specs.NormSpec() | specs.ActivationSpec():
            parts = [str(spec.size)]
        case specs.MixSumsSpec():
            parts = [f"{spec.sums} sums of {spec.size}"]
        case specs.RopeSpec() | specs.AttentionSpec():
            parts = [f"{spec.heads} and {spec.kv_heads} heads of {spec.head_size}"]
            parts += [name for name in ("normed", "nope_scaling", "chunk", "window") if getattr(spec, name, None)]
        case specs.MlaSpec():
            parts = [f"{spec.heads} heads of {spec.latent} + {spec.rope}"]
        case specs.CompressedSpec():
            parts = [f"{spec.heads} heads of {spec.size}", f"ratio {spec.ratio}"]
            if spec.shares_entries and spec.indexer:
                parts.append(f"top {spec.indexer.top_k}" + ", two levels" * bool(spec.indexer.candidate_blocks))
        case specs.HyperSpec():
            parts = [f"{spec.streams} streams of {spec.size}"]
        case specs.DeltaSpec():
            parts = [f"{spec.key_heads} key heads of {spec.key_size}", f"{spec.value_heads} of {spec.value_size}"]
            parts += [name for name in ("channel_decays", "decay_bound") if getattr(spec, name)]
        case specs.NgramSpec():
            parts = [f"{spec.heads} heads of {spec.head_size}"]
        case specs.SampleSpec() | specs.MaskSpec():
            parts = [str(spec.vocab_size)]
    return ", ".join(parts)


def _as_kimi_has_it(spec: specs.DeltaSpec) -> specs.DeltaSpec:
    return replace(spec, value_heads=spec.key_heads, channel_decays=True, sigmoid_gate=True)


def _delta_workloads(sizes: Sizes, page_size: int) -> dict[str, Workload]:
    """The work depends on how far a row is past its state, and not on its context."""
    streams = sizes.streams
    halfway = page_size + page_size // 2
    spread = [page_size + row * page_size // streams for row in range(streams)]
    folds = (Fold(page_size, 2 * page_size),) * streams
    return {
        "1 row": Workload(((halfway, 1),)),
        "1 row with 4 drafts": Workload(((halfway, 5),)),
        f"{streams} rows": Workload(tuple((past, 1) for past in spread), padding=3),
        f"{streams} rows with 4 drafts": Workload(tuple((past, 5) for past in spread)),
        f"{streams} rows that move their states": DeltaWorkload(((2 * page_size + 1, 1),) * streams, folds=folds),
        f"a prompt of {sizes.prompt}": Workload(((0, sizes.prompt),)),
    }


def _count(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}s"
