"""The memory plan, which computes from shapes alone what a model needs, and how many KV pages fit beside it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from splitfire.engine.runner.block_tables import BlockTables
from splitfire.engine.runner.drafting import DraftRunner
from splitfire.engine.runner.forward_pass import ForwardPass
from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.engine.runner.sampler import BLOCK_ROWS
from splitfire.engine.runner.sampling_pass import SamplingPass
from splitfire.engine.runner.slots import SlotPages, Slots
from splitfire.engine.runner.state_buffers import StateBuffers
from splitfire.engine.setup.tuning import Tuning
from splitfire.errors import SplitfireError
from splitfire.kernels.batch import BatchShape
from splitfire.kv.spec import cache_groups
from splitfire.models.decoder import Decoder
from splitfire.protocol.messages import WorkerOptions
from splitfire.scheduler.capacity import Capacity
from splitfire.sizes import format_size

# A GPU keeps this much free: for copies of KV, the page tables of a pinned host cache and the allocator's fragments.
GPU_MARGIN = 384 << 20
_GPU_RUNTIME = 640 << 20  # an estimate for cuBLAS, loaded kernels and graphs, until a warm-up has measured them
NCCL_RESERVE = 1 << 29  # for NCCL's kernels and buffers
_HOST_KV_BYTES = 4 << 30  # the default KV memory of a CPU worker
_LONG_CONTEXT = 1 << 18


class NoRoomError(SplitfireError):
    """The model and its KV do not fit into memory. Compressing the weights might help."""


@dataclass(frozen=True)
class Budget:
    """The bytes that one rank needs, by purpose."""

    weights: int
    kv: int
    tables: int  # rope, each slot's tokens and pages, and the buffers of graphs and of a pipeline
    step: int  # the most that one step holds at once
    reserve: int  # for the GPU's libraries, and a margin
    tower: int = 0  # the part of `weights` that only the stage's first rank has

    @property
    def overhead(self) -> int:
        return self.tables + self.step + self.reserve


@dataclass(frozen=True)
class MemoryPlan:
    capacity: Capacity
    stages: list[Budget]  # for each pipeline stage, the budget of each of its ranks


def plan_memory(
    stages: Sequence[Decoder],
    tuning: Tuning,
    options: WorkerOptions,
    free: Sequence[int],
    names: Sequence[str] = (),
    measured: Sequence[int] = (),
) -> MemoryPlan:
    """Decide how many KV pages each of a worker's replicas has and how long its context is, or raise NoRoomError.

    For each pipeline stage, `free` is the memory of the rank that has least, and `names` says which rank that is.
    `measured` is the memory that each stage really has left for KV, where a warm-up has shown it. Every rank holds
    its part of every page, so the stage with least room decides.
    """
    last = stages[-1]
    config = last.config
    page_size = last.kv_spec.page_size
    if options.context and options.context > config.max_context:
        raise SplitfireError(f"--context is {options.context:,} but the model's is {config.max_context:,}: lower it")
    page_bytes = last.mesh.stage_ranks * sum(stage.kv_spec.page_bytes for stage in stages)
    asked = None if options.kv_bytes is None else options.kv_bytes // page_bytes

    # Tables for a context of millions of tokens would take gigabytes from KV that could never hold such a context.
    most_pages = asked
    if most_pages is None:
        left = [stage_free - stage.weight_bytes for stage, stage_free in zip(stages, free, strict=True)]
        most_pages = max(1, _pages_within(stages, left))
    context = options.context or min(config.max_context, _default_context(stages, most_pages * page_size))
    capacity = _capacity_without_pages(stages, tuning, context)

    if not names:
        names = ["a rank" if len(stages) * last.mesh.stage_ranks > 1 else "the model"] * len(stages)
    room = min(
        _room(stage, capacity, stage_free, name) for stage, stage_free, name in zip(stages, free, names, strict=True)
    )
    if measured:
        room = max(0, _pages_within(stages, measured))
    if measured and not room:
        raise NoRoomError("the GPU has no memory left for KV: make room, use more GPUs, or serve a smaller model")
    if asked is not None and asked > room:
        room_size = format_size(room * page_bytes)
        raise NoRoomError(f"--kv-memory is more than the {room_size} left beside the model: lower it")

    pages = asked
    if pages is None:
        context_pages = capacity.request_pages(context)
        pages = room
        if last.kernels.device.type != "cuda":  # a GPU is ours to fill, but a host has other work
            pages = min(max(_HOST_KV_BYTES // page_bytes, context_pages), room // 2)
        pages = min(pages, 4 * tuning.slots * context_pages)  # or a tiny model would get millions
    if not pages:
        raise NoRoomError(f"KV memory holds no page of {format_size(page_bytes)}: raise --kv-memory")
    capacity = replace(capacity, pages=pages)
    kv_tokens = capacity.longest_request
    if kv_tokens < page_size:
        least = format_size(capacity.request_pages(page_size) * page_bytes)
        raise NoRoomError(f"KV memory is less than the {least} that one request needs: raise --kv-memory")
    if options.context and kv_tokens < context:
        raise NoRoomError(
            f"KV memory holds {kv_tokens:,} tokens but --context is {context:,}: lower it or raise --kv-memory"
        )
    capacity = replace(capacity, context=min(context, kv_tokens))
    return MemoryPlan(capacity, [_budget(stage, capacity) for stage in stages])


def step_bytes(model: Decoder, capacity: Capacity) -> int:
    """Return the most memory that the largest step allocates at once on a rank."""
    config = model.config
    kernels = model.kernels
    tokens = capacity.step_tokens
    activation_bytes = kernels.activation_dtype.itemsize
    largest = BatchShape(tokens, capacity.slots, tokens, bool(capacity.min_shared_pages))
    attention = sum(kernels.backend(spec.operation).workspace_bytes(spec, largest) for spec in model.attention_specs)
    # torch's grouped matmuls, for experts in BF16 or with a scale for each channel, sort their rows in scratch memory.
    sorts_rows = any(spec.experts and (not spec.coding or spec.coding.constant_along_inputs) for spec in model.matrices)
    scratch = kernels.scratch_bytes if model.lossless or sorts_rows else 0
    drafted = model.draft_block_size * min(capacity.slots, tokens)  # the tokens of a pass that drafts blocks
    forward: int = max(tokens, drafted) * model.peak_activations * activation_bytes + attention + scratch
    states = max(model.output_count, 1 + len(model.aux_layers)) * tokens * config.hidden_size * activation_bytes
    held = 32 * tokens * capacity.stages + _image_bytes(model, tokens)  # throughout the step
    if not model.is_last:
        return held + max(forward, 3 * states)
    # Sampling holds the copy of the logits that logprobs come from, and the temporaries of one block of penalties.
    draws = min(capacity.slots + capacity.step_drafts, tokens)
    logits = (draws + 6 * BLOCK_ROWS) * config.vocab_size * kernels.exact_dtype.itemsize
    histories = BLOCK_ROWS * capacity.context * 16
    return held + max(forward, logits + histories + states + scratch)


def _image_bytes(model: Decoder, tokens: int) -> int:
    """Return the memory of a step's embeddings of images, and of the image that is in the tower meanwhile."""
    if not model.vision:
        return 0
    # A pipeline's last stage holds each step's embeddings until it has sent the next step's.
    copies = model.is_first + 2 * (model.is_last and not model.is_first)
    rows = copies * tokens + (2 * model.vision.most_tokens if model.tower else 0)
    values = rows * model.config.hidden_size + (model.tower.peak_activations if model.tower else 0)
    return values * model.kernels.activation_dtype.itemsize


def _default_context(stages: Sequence[Decoder], kv_tokens: int) -> int:
    """Freed windows let KV hold millions of tokens. Only `--context` makes the tables grow along with that."""
    groups = cache_groups([stage.kv_spec for stage in stages])
    unfreed_tokens = kv_tokens // (1 + groups.window_pages) if groups else kv_tokens
    return min(kv_tokens, max(_LONG_CONTEXT, unfreed_tokens))


def _capacity_without_pages(stages: Sequence[Decoder], tuning: Tuning, context: int) -> Capacity:
    last = stages[-1]
    queued_steps = len(stages)
    if len(stages) > 1 and tuning.depth == 1:
        queued_steps += 1  # steps do not overlap with the host's work, so one more keeps the stages busy meanwhile
    # An image whose tokens attend both ways has to fit into one step, however many streams and drafts that has.
    whole_image_tokens = last.vision.most_tokens if last.vision and last.vision.attends_both_ways else 0
    left_by_streams = max(0, tuning.step_tokens - tuning.slots - tuning.step_drafts)
    image_tokens = max(0, whole_image_tokens - left_by_streams)
    return Capacity(
        pages=0,
        page_size=last.kv_spec.page_size,
        slots=tuning.slots,
        step_tokens=tuning.step_tokens + image_tokens,
        context=context,
        drafts=tuning.drafts,
        step_drafts=tuning.step_drafts,
        looks_ahead=bool(last.head),
        stages=queued_steps,
        replicas=last.mesh.replicas.size,
        paced=tuning.paced,
        min_shared_pages=last.min_shared_pages,
        groups=cache_groups([stage.kv_spec for stage in stages]),
        reads_images=bool(last.vision),
        whole_images=bool(whole_image_tokens),
        image_tokens=image_tokens,
    )


def _pages_within(stages: Sequence[Decoder], kv_bytes: Sequence[int]) -> int:
    """Return how many pages fit, given the bytes that each stage's ranks have for them."""
    return min(size // stage.kv_spec.page_bytes for stage, size in zip(stages, kv_bytes, strict=True))


def _room(model: Decoder, capacity: Capacity, free: int, name: str) -> int:
    """Return how many pages fit on a rank beside everything else, or raise NoRoomError if none does."""
    budget = _budget(model, capacity)
    needed = budget.weights + budget.overhead + budget.kv
    if free - needed < model.kv_spec.page_bytes:
        on_gpu = model.kernels.device.type == "cuda"
        memory = "GPU memory" if on_gpu else "memory"
        cures = "make room, use more GPUs" if on_gpu else "make room"
        raise NoRoomError(
            f"{name} needs {format_size(needed)} before any KV, but {format_size(free)} of {memory} is free: "
            f"{cures}, or serve a smaller model"
        )
    return (free - needed) // model.kv_spec.page_bytes


def _budget(model: Decoder, capacity: Capacity) -> Budget:
    reserve = 0
    if model.kernels.device.type == "cuda":
        reserve = GPU_MARGIN + _GPU_RUNTIME
        if model.mesh.stage_ranks * capacity.stages > 1:
            reserve += NCCL_RESERVE
    return Budget(
        weights=model.weight_bytes,
        kv=(capacity.pages + 1) * model.kv_spec.page_bytes,  # one more page takes the writes of padding
        tables=_table_bytes(model, capacity),
        step=step_bytes(model, capacity),
        reserve=reserve,
        tower=sum(weight.nbytes for weight in model.tower.weights) if model.tower else 0,
    )


def _table_bytes(model: Decoder, capacity: Capacity) -> int:
    shapes = GraphShapes(model.kernels, capacity)
    size = capacity.context * sum(rope.position_bytes for rope in model.ropes.values())
    size += ForwardPass.bytes_for(model, shapes) + BlockTables.bytes_for(capacity)
    size += StateBuffers.bytes_for(model, shapes)
    if not model.is_last:
        return size + SlotPages.bytes_for(capacity)
    size += Slots.bytes_for(capacity) + SamplingPass.bytes_for(model, shapes)
    return size + (DraftRunner.bytes_for(model, capacity, shapes) if model.head else 0)
