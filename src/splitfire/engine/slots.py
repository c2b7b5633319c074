"""Each running request's state on the device, so that a step can be launched before the last one has ended."""

import numpy as np
import torch

from splitfire.engine.transfer import upload
from splitfire.scheduler.scheduler import Capacity
from splitfire.scheduler.step import Step


class Slots:
    """One more slot than the scheduler knows of takes a graph's padding. It stays empty and has its own page."""

    def __init__(self, capacity: Capacity, device: torch.device) -> None:
        self.spare = capacity.slots
        rows, columns = capacity.slots + 1, -(-capacity.context // capacity.page_size)
        self.tokens = torch.zeros((rows, capacity.context), dtype=torch.int32, device=device)
        self.lengths = torch.zeros(rows, dtype=torch.int32, device=device)  # of the KV, exactly
        self.page_table = torch.full((rows, columns), capacity.pages, dtype=torch.int32, device=device)

    @staticmethod
    def bytes_for(slots: int, context: int, page_size: int) -> int:
        return 4 * (slots + 1) * (context + 1 + -(-context // page_size))

    def update(self, step: Step) -> None:
        device = self.tokens.device
        for admission in step.admissions:
            tokens, computed = upload(device, admission.tokens, [admission.computed])
            self.tokens[admission.slot, : len(tokens)] = tokens
            self.lengths[admission.slot : admission.slot + 1] = computed
        if step.new_pages:
            slots, places, pages = upload(device, *np.array(step.new_pages).T)
            self.page_table[slots, places] = pages
