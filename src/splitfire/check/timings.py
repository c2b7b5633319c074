"""Times each kernel against its floor: the time to move its bytes or to do its arithmetic, whichever is longer."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from splitfire.check.cases import Case, compile_first, list_cases
from splitfire.check.child import Check, Findings
from splitfire.check.matmul_cases import matmul_work
from splitfire.check.subject import Subject
from splitfire.check.timer import Rates
from splitfire.kernels import specs
from splitfire.kernels.base import Kernels
from splitfire.kernels.kv_format import head_planes, token_bytes
from splitfire.kernels.probe_delta import row_folds
from splitfire.kernels.probe_inputs import Workload
from splitfire.kernels.probes import make_probe

_RATES = "the device's rates"


def checks(subject: Subject) -> Iterator[Check]:
    cases = list_cases(subject)
    yield from compile_first(subject, cases)
    yield Check(_RATES, partial(_report_rates, subject))
    for case in cases:
        yield Check(f"time of {case.name}", partial(_time_case, subject, case), needs=_RATES)


def least_work(spec: specs.Spec, workload: Workload, kernels: Kernels) -> tuple[float, float]:
    """Return the bytes that any kernel has to move for the operation, and the FLOPs of its matmuls."""
    tokens = workload.tokens
    activation = kernels.activation_dtype.itemsize
    exact = kernels.exact_dtype.itemsize
    match spec:
        case specs.MatmulSpec():
            return matmul_work(spec, tokens, kernels)
        case specs.RoutingSpec():
            return tokens * (spec.experts * exact + (spec.routing.top_k + 1) * spec.hidden_size * activation), 0
        case specs.NormSpec():  # it reads the residual and an update, and writes their sum and its norm
            return 4 * tokens * spec.size * activation, 0
        case specs.MixSumsSpec():  # it reads the sums and an update, and writes the last sum and the mix
            return (spec.sums + 3) * tokens * spec.size * activation, 0
        case specs.ActivationSpec():
            return 3 * tokens * spec.size * activation, 0
        case specs.RopeSpec():
            read_and_rotated = 2 * (spec.heads + spec.kv_heads) * spec.head_size * activation
            return tokens * (read_and_rotated + 2 * spec.kv_heads * _head_bytes(kernels, spec.head_size)), 0
        case specs.AttentionSpec():
            keys, pairs = _keys_and_pairs(workload, kernels.page_size, spec)
            moved = 2 * keys * spec.kv_heads * _head_bytes(kernels, spec.head_size)
            moved += 2 * tokens * spec.heads * spec.head_size * activation
            return moved, 4 * pairs * spec.heads * spec.head_size
        case specs.HyperSpec():  # three launches read the streams, and one of them writes the streams
            return tokens * spec.size * (4 * spec.streams + 2) * activation, 0
        case specs.SparseMlaSpec() | specs.CompressedSpec():
            return _sparse_work(spec, workload, kernels)
        case specs.MlaSpec():
            return _mla_work(spec, workload, kernels)
        case specs.DeltaSpec():
            return _delta_work(spec, workload, kernels)
        case specs.NgramSpec():  # it widens each head's row of bytes, and then adds to one stream
            return tokens * (spec.heads * spec.head_size * (1 + activation) + 4 * spec.hidden_size * activation), 0
        case specs.SampleSpec():
            return tokens * spec.vocab_size * exact, 0
        case specs.MaskSpec():  # the probe forbids half of the tokens
            return tokens * spec.vocab_size * (exact / 2 + 1 / 8), 0


def _rates(subject: Subject) -> Rates:
    return subject.timer.rates(subject.kernels.activation_dtype, subject.threads)


def _report_rates(subject: Subject, findings: Findings) -> None:
    rates = _rates(subject)
    findings.figures["read_bytes_per_s"] = rates.bytes_per_s
    findings.figures["matmul_flop_per_s"] = rates.flop_per_s
    findings.figures["empty_launch_s"] = rates.least_s


def _time_case(subject: Subject, case: Case, findings: Findings) -> None:
    kernels = case.kernels
    case.select()
    rates = _rates(subject)
    for description, workload in case.workloads.items():
        time_s = subject.timer.seconds(make_probe(case.spec, kernels, workload, subject.device, timed=True))
        moved, flops = least_work(case.spec, workload, kernels)
        floors_s = {"memory": moved / rates.bytes_per_s, "matmul": flops / rates.flop_per_s}
        bound = max(floors_s, key=floors_s.__getitem__)
        findings.rows.append(
            {
                "workload": description,
                "time_s": time_s,
                "floor_s": floors_s[bound],
                "times_floor": time_s / floors_s[bound],
                "bound_by": bound,
            }
        )


def _head_bytes(kernels: Kernels, head_size: int, latent: int = 0) -> int:
    return token_bytes(head_planes(head_size, latent, kernels.kv_dtype, kernels.fp8_kv))


def _mla_work(spec: specs.MlaSpec, workload: Workload, kernels: Kernels) -> tuple[float, float]:
    """The projection from latents is applied either to each new token, or to each key. The cheaper way counts."""
    keys, pairs = _keys_and_pairs(workload, kernels.page_size)
    projection = spec.latent * (spec.nope + spec.value)
    head_sizes = spec.nope + spec.rope + spec.value
    moved = keys * _head_bytes(kernels, spec.latent + spec.rope, spec.latent)
    moved += spec.heads * (projection + workload.tokens * head_sizes) * kernels.activation_dtype.itemsize
    absorbed = workload.tokens * projection + pairs * (2 * spec.latent + spec.rope)
    expanded = keys * projection + pairs * head_sizes
    return moved, 2 * spec.heads * min(absorbed, expanded)


def _sparse_work(
    spec: specs.SparseMlaSpec | specs.CompressedSpec, workload: Workload, kernels: Kernels
) -> tuple[float, float]:
    """An indexer reads every key of a row, and attention reads at least the keys that one token sees."""
    indexer = spec.indexer
    if isinstance(spec, specs.CompressedSpec):
        planes = head_planes(spec.size, 0, kernels.kv_dtype, kernels.fp8_kv)
        window, ratio, products = spec.window, spec.ratio, 2 * spec.size
    else:
        planes = head_planes(spec.latent + spec.rope, spec.latent, kernels.kv_dtype, kernels.fp8_kv)
        window, ratio, products = 0, spec.indexer.ratio, 2 * spec.latent + spec.rope
    moved = 0.0
    flops = 0.0
    for past, width in workload.rows:
        lengths = np.arange(past + 1, past + width + 1)
        entries = lengths // ratio if ratio else 0 * lengths
        if indexer:
            scored = np.where(entries > indexer.top_k, entries, 0)
            moved += scored[-1] * token_bytes(head_planes(indexer.size, 0, kernels.kv_dtype, kernels.fp8_kv))
            flops += 2 * scored.sum() * indexer.heads * indexer.size
            entries = np.minimum(entries, indexer.top_k)
        seen = entries + np.minimum(lengths, window)
        if isinstance(spec, specs.SparseMlaSpec):  # an entry is a pool of tokens
            seen = entries * ratio + lengths % ratio
        moved += seen[-1] * token_bytes(planes)
        flops += 2 * seen.sum() * spec.heads * products
    return float(moved), float(flops)


def _delta_work(spec: specs.DeltaSpec, workload: Workload, kernels: Kernels) -> tuple[float, float]:
    """A token multiplies the state by its key and by its query, and adds one outer product to it."""
    state = sum(plane.units * plane.unit_bytes for plane in spec.state_planes(kernels.precision))
    inputs, *changes = (plane.units * plane.unit_bytes for plane in spec.recent_planes(kernels.precision, 1))
    gates_and_outputs = 2 * spec.value_heads * spec.value_size * kernels.activation_dtype.itemsize
    moved = workload.tokens * (inputs + gates_and_outputs)
    for (past, width), fold in zip(workload.rows, row_folds(workload, kernels.page_size), strict=True):
        moved += state * ((fold.base > 0) + (fold.target > fold.base))
        moved += (past - fold.base) * sum(changes)
        moved += (past + width - max(past, fold.target)) * (inputs + sum(changes))
    return moved, 6 * workload.tokens * spec.value_heads * spec.key_size * spec.value_size


def _keys_and_pairs(workload: Workload, page_size: int, spec: specs.AttentionSpec | None = None) -> tuple[int, int]:
    """Return how many distinct keys the rows see, and how many pairs there are of a token and a key that it sees."""
    first_visible = spec.first_visible if spec else lambda position: 0
    keys = 0
    pairs = 0
    for past, width in workload.rows:
        positions = range(past, past + width)
        keys += past + width - first_visible(past)
        pairs += sum(position + 1 - first_visible(position) for position in positions)
    repeated = 0 if spec and spec.is_local else (len(workload.rows) - 1) * workload.shared_pages * page_size
    return keys - repeated, pairs
