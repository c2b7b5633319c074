"""Loads one rank's weights onto its device."""

import contextlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from splitfire.checkpoint.files import weight_files
from splitfire.engine.setup.machine import free_bytes
from splitfire.errors import SplitfireError
from splitfire.kernels.specs import MaskSpec, SampleSpec
from splitfire.kernels.verify import choose_backends
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import Start
from splitfire.protocol.ranks import Loaded
from splitfire.sizes import format_size
from splitfire.weights.loader import load_weights
from splitfire.weights.lossless import Lossless
from splitfire.weights.quantized import Quantized


def load_model(model: Decoder, start: Start, *, quiet: bool) -> Loaded:
    """Choose the backends, which decide how weights lie in memory, and then load the weights."""
    _require_host_memory(model)
    planned = model.weight_bytes
    if model.is_last:
        model.specs += [SampleSpec(start.vocab_size), MaskSpec(start.vocab_size)]
    backends = choose_backends(model.kernels, model.specs, partial(model.mesh.all_agree, device=model.kernels.device))
    if model.head:  # the head loads first, because it is small and so shows quickly that it does not suit the model
        model.head.load(Path(start.folder), quiet=quiet)
    weights = [*model.weights, *(model.tower.weights if model.tower else ())]
    load_weights(weights, weight_files(Path(start.folder)), model.kernels.streams, quiet=quiet)
    lost_bytes = 0
    if model.kernels.device.type == "cuda":
        # Free the temporary buffers of loading. A segment that also holds weights cannot be freed, so count its unused
        # bytes as lost.
        torch.cuda.empty_cache()
        lost_bytes = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    lossless = [weight for weight in model.all_weights if isinstance(weight, Lossless)]
    return Loaded(
        weights=model.weight_bytes,
        compressed=(sum(weight.nbytes for weight in lossless), sum(weight.dense_bytes for weight in lossless)),
        quantized=sum(weight.nbytes for weight in model.all_weights if isinstance(weight, Quantized)),
        unplanned=model.weight_bytes - planned + lost_bytes,
        backends=backends,
    )


def _require_host_memory(model: Decoder) -> None:
    """Refuse tables that the host cannot hold. The system would kill the process instead of failing an allocation."""
    if model.host_bytes and model.host_bytes > (free := free_bytes(torch.device("cpu"))):
        raise SplitfireError(
            f"a rank needs {format_size(model.host_bytes)} of host memory for the n-gram tables, "
            f"but {format_size(free)} is free: make room, or use a machine with more memory"
        )


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turn running out of GPU memory at start-up into an error that says what to do."""
    try:
        yield
    except torch.OutOfMemoryError:
        raise SplitfireError("the GPU ran out of memory while loading: lower --kv-memory") from None
