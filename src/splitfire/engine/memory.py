"""The memory plan: from shapes alone, what the model needs, and so how many pages and how long a context fit."""

from dataclasses import dataclass

from splitfire.engine.sampler import BLOCK_ROWS
from splitfire.engine.slots import Slots
from splitfire.errors import SplitfireError
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import WorkerOptions
from splitfire.scheduler.scheduler import Capacity
from splitfire.sizes import format_size

_GPU_RESERVE = 1 << 30  # for cuBLAS, graphs, loaded kernels and the allocator's fragments
_HOST_KV_BYTES = 4 << 30


@dataclass(frozen=True)
class Tuning:
    slots: int
    step_tokens: int
    depth: int
    drafts: int = 0  # for one request in a step

    @property
    def step_drafts(self) -> int:
        """Each needs a row of logits, and a fuller step seldom gains from more."""
        return max(self.slots, 4 * self.drafts) if self.drafts else 0


@dataclass(frozen=True)
class MemoryPlan:
    """Sizes are in bytes."""

    capacity: Capacity
    weights: int
    kv: int
    tables: int  # rope, and each slot's tokens and pages
    step: int  # the most that one step holds at once


def plan_memory(model: Decoder, tuning: Tuning, options: WorkerOptions, free: int) -> MemoryPlan:
    config, spec, on_gpu = model.config, model.kv_spec, model.kernels.device.type == "cuda"
    if options.context and options.context > config.max_context:
        raise SplitfireError(f"--context is {options.context:,} but the model's is {config.max_context:,}: lower it")
    weights = sum(weight.nbytes for weight in [*model.weights, *(model.head.weights if model.head else ())])
    # Tables for a context of millions of tokens would take gigabytes from KV that could never hold it.
    most_pages = max(1, (options.kv_bytes or free - weights) // spec.page_bytes)
    context = options.context or min(config.max_context, most_pages * spec.page_size)
    step = _step_bytes(model, tuning, context)
    room = free - weights - step - _table_bytes(model, tuning, context) - on_gpu * _gpu_reserve(model)
    if room < 2 * spec.page_bytes:
        raise SplitfireError(
            f"the model needs {format_size(free - room)} before any KV, but {format_size(free)} of "
            f"{'GPU ' * on_gpu}memory is free: make room, or serve a smaller model"
        )
    room -= spec.page_bytes  # the spare page
    if options.kv_bytes is not None and options.kv_bytes > room:
        raise SplitfireError(f"--kv-memory is more than the {format_size(room)} left beside the model: lower it")

    if options.kv_bytes is not None:
        pages = options.kv_bytes // spec.page_bytes
    else:  # a GPU is ours to fill, but a host has other work
        context_pages = -(-context // spec.page_size)
        host_share = max(_HOST_KV_BYTES, spec.bytes_for(context))
        pages = (room if on_gpu else min(host_share, room // 2)) // spec.page_bytes
        pages = min(pages, 4 * tuning.slots * context_pages)  # or a tiny model would get millions
    tokens = pages * spec.page_size
    if not tokens:
        raise SplitfireError(f"KV memory holds no page of {format_size(spec.page_bytes)}: raise --kv-memory")
    if options.context and tokens < context:
        raise SplitfireError(
            f"KV memory holds {tokens:,} tokens but --context is {context:,}: lower it or raise --kv-memory"
        )
    context = min(context, tokens)
    drafting = tuning.drafts, tuning.step_drafts, bool(model.head)
    capacity = Capacity(pages, spec.page_size, tuning.slots, tuning.step_tokens, context, *drafting)
    return MemoryPlan(capacity, weights, (pages + 1) * spec.page_bytes, _table_bytes(model, tuning, context), step)


def _gpu_reserve(model: Decoder) -> int:
    """Each graph of a draft head keeps its inputs and its logits."""
    head, kernels = model.head, model.kernels
    kept = head.config.draft_vocab_size + (2 * len(model.taps) + 3) * model.config.hidden_size if head else 0
    return _GPU_RESERVE + sum(kernels.graph_sizes) * kept * kernels.activation_dtype.itemsize


def _table_bytes(model: Decoder, tuning: Tuning, context: int) -> int:
    size = 4 * context * model.config.rope_size + Slots.bytes_for(tuning.slots, context, model.kv_spec.page_size)
    if head := model.head:
        states = (tuning.slots + 1) * head.config.layer.hidden_size * model.kernels.activation_dtype.itemsize
        size += 4 * context * head.config.layer.rope_size + states
    return size


def _step_bytes(model: Decoder, tuning: Tuning, context: int) -> int:
    config, activation, exact = (
        model.config,
        model.kernels.activation_dtype.itemsize,
        model.kernels.exact_dtype.itemsize,
    )
    forward = tuning.step_tokens * model.widest * activation
    draws = min(tuning.slots + tuning.step_drafts, tuning.step_tokens)
    # Logits and the copy that logprobs come from, beside the temporaries of one block of penalties.
    sample = (2 * draws + 6 * BLOCK_ROWS) * config.vocab_size * exact + BLOCK_ROWS * context * 16
    indices = 32 * tuning.step_tokens
    return indices + max(forward, sample + (1 + len(model.taps)) * tuning.step_tokens * config.hidden_size * activation)
