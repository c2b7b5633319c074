"""Runs a pipeline stage before the last. It knows nothing of requests but their pages."""

from typing import Any

import numpy as np
import torch

from splitfire.engine.runner.forward_pass import ForwardPass
from splitfire.engine.runner.graphs import Graphs
from splitfire.engine.runner.sampler import Masks
from splitfire.engine.runner.slots import PackedBatch, SlotPages
from splitfire.engine.runner.stage_step import StageStep
from splitfire.engine.runner.state_buffers import StateBuffers
from splitfire.kv.memory import Fence, PageMemory, wait_for
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import PipelineLinks
from splitfire.scheduler.capacity import Capacity
from splitfire.scheduler.step import Step


class StageRunner:
    """The first stage receives its tokens and positions from the last stage's device, which alone has them in time."""

    def __init__(self, model: Decoder, capacity: Capacity, pipeline: PipelineLinks) -> None:
        self._slots = SlotPages(capacity, model.kernels, model.config.earlier_ids, model.vision)
        self.forward_pass = ForwardPass(model, capacity, self._slots)
        self.graphs: list[Graphs[Any]] = [self.forward_pass.graphs]
        self._states = StateBuffers(model, self._slots.shapes)
        self._model = model
        self._pipeline = pipeline
        self._last: Fence = None

    @property
    def memory(self) -> PageMemory:
        return self.forward_pass.memory

    @torch.inference_mode()
    def run(self, step: StageStep) -> None:
        self._slots.add_pages(step.new_pages)
        self.forward_pass.add_blocks(step.new_blocks)
        packed = self._arrange(step)
        batch = packed.unpack()
        inputs = None
        if self._model.is_first:
            kinds = [(tuple(tensor.shape), torch.int32) for tensor in (*batch.all_ids, batch.positions)]
            if packed.images:
                shape = len(packed.images.tokens), self._model.config.hidden_size
                kinds.append((shape, self._model.kernels.activation_dtype))
            received = self._pipeline.receive(*kinds)
            if packed.images:
                packed = packed.with_embeddings(received.pop())
            positions = received.pop()
            for ids, received_ids in zip(batch.all_ids, received, strict=True):
                ids.copy_(received_ids)
            failures = torch.zeros(1, dtype=torch.float32, device=positions.device)
        else:
            inputs, positions, failures = self._states.receive(self._pipeline, packed.shape.tokens)
        batch.positions.copy_(positions)
        with self._model.kernels.streams.annotate("forward"):
            outputs, failed = self.forward_pass.run(packed, inputs)
        self._pipeline.send(self._states.to_send(outputs), positions, failures if failed is None else failures + failed)
        wait_for(self._last)  # a host that ran further ahead would hold more messages than the memory plan has
        self._last = self.memory.fence()

    @torch.inference_mode()
    def warm_up_step(self, step: Step, masks: Masks | None) -> None:
        """Run a made-up step eagerly, on this stage alone. Every rank of the stage has to make the same call."""
        packed = self._arrange(StageStep.of(step, eager=True))
        packed.unpack().ids.zero_()
        self._states.to_send(self.forward_pass.run(packed, None).outputs)

    def _arrange(self, step: StageStep) -> PackedBatch:
        slots = np.array(step.slots, np.int32)
        widths = np.array(step.widths, np.int32)
        return self._slots.arrange(
            slots,
            widths,
            step.shared,
            folds=step.folds,
            pasts=step.pasts,
            replicas=step.replicas,
            images=step.images,
            eager=step.eager,
        )
