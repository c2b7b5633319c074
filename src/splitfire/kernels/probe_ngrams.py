"""The probe of n-gram memory. Its table lies in host memory, as a model's does."""

from dataclasses import replace

import torch
from torch import Tensor

from splitfire.kernels.base import Kernels
from splitfire.kernels.probe_inputs import Probe, ProbeInputs
from splitfire.kernels.reference.ngrams import SCALE_GROUP, NgramHash, NgramRows
from splitfire.kernels.specs import NgramSpec

_VOCABULARY = 50
_HEAD_ROWS = 211
_MULTIPLIER = 2**56 // 3  # so large that a hash needs all of its 64 bits
_SCALE_ONE = 127


def ngram_probe(spec: NgramSpec, kernels: Kernels, inputs: ProbeInputs) -> Probe:
    def below(limit: int, *shape: int) -> Tensor:
        return (inputs.words(*shape) & 0xFFFF) % limit

    def on_host(values: Tensor) -> Tensor:
        return kernels.streams.shared_bytes(values.shape).copy_(values.view(torch.uint8))

    tokens = inputs.workload.tokens
    batch = replace(inputs.batch()[0], ids=below(_VOCABULARY, tokens))
    batch = replace(batch, earlier_ids=below(_VOCABULARY, tokens, spec.longest - 1))
    heads = [(2 + head % (spec.longest - 1), _HEAD_ROWS, head * _HEAD_ROWS) for head in range(spec.heads)]
    multipliers = [_MULTIPLIER // (distance + 1) for distance in range(spec.longest)]
    constants = (torch.tensor(values, device=kernels.device) for values in (multipliers, heads))
    hashing = NgramHash(below(_VOCABULARY, _VOCABULARY), next(constants), next(constants), pad_id=2)
    rows = spec.heads * _HEAD_ROWS
    codes = below(127, rows, spec.head_size) + 128 * below(2, rows, spec.head_size)  # all but the two that are NaN
    scales = _SCALE_ONE - below(4, rows, spec.head_size // SCALE_GROUP)
    table = NgramRows(on_host(codes.byte()), on_host(scales.byte()))
    streams = inputs.rows(2, spec.hidden_size)
    key = inputs.rows(spec.hidden_size)
    value = inputs.rows(spec.hidden_size)
    weights = inputs.uniform(spec.hidden_size)

    def run() -> list[Tensor]:
        kernels.ngrams.add_gated(streams[:, 1], key, value, weights, 1e-20)
        return [kernels.ngrams.look_up(spec, batch, hashing, table), streams]

    return run
