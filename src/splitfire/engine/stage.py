"""Runs a pipeline stage before the last. It knows nothing of requests but their pages."""

from dataclasses import replace
from functools import partial

import numpy as np
import torch

from splitfire.engine.graphs import Graphs
from splitfire.engine.orders import Pass
from splitfire.engine.slots import SlotPages
from splitfire.kv.memory import Fence, PageMemory, wait_for
from splitfire.layers.rope import rope_table
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import Ring
from splitfire.scheduler.scheduler import Capacity


class Stage:
    """Tokens and positions come round the ring from the last stage's device, which alone has them in time."""

    def __init__(self, model: Decoder, capacity: Capacity, ring: Ring) -> None:
        kernels, config = model.kernels, model.config
        self.memory = PageMemory(model.kv_spec, capacity.pages + 1, kernels)
        cos_sin = rope_table(config.rope, config.rope_size, capacity.context, kernels.device)
        self._graphs = Graphs(kernels, model.mesh, partial(model.forward, caches=self.memory.layers, cos_sin=cos_sin))
        self._slots = SlotPages(capacity, kernels, model.tile_tokens)
        self._model = model
        self._ring = ring
        self._last: Fence = None

    @torch.inference_mode()
    def run(self, step: Pass) -> None:
        self._slots.add_pages(step.new_pages)
        batch = self._slots.arrange(
            np.array(step.slots, np.int32), np.array(step.widths, np.int32), step.shared, eager=step.eager
        )
        ints = (len(batch.slots),), torch.int32
        if self._model.is_first:
            ids, positions = self._ring.receive(ints, ints)
            out = self._graphs.run(replace(batch, ids=ids, positions=positions))
        else:
            inputs, positions = self._ring.receive(self._model.inputs(len(batch.slots)), ints)
            out = self._graphs.run(replace(batch, positions=positions), *inputs)
        self._ring.send(self._model.pass_on(*out), positions)
        wait_for(self._last)  # a host that ran further ahead would hold more messages than the memory plan has
        self._last = self.memory.fence()
