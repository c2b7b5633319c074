"""The memory in which a pipeline stage receives hidden states and passes them on."""

import torch
from torch import Tensor

from splitfire.engine.runner.graph_shapes import GraphShapes
from splitfire.models.decoder import Decoder
from splitfire.parallel.groups import PipelineLinks

_SPLIT_BYTES = 256 << 10  # a smaller message takes less time than the all-gather that would join its parts


class StateBuffers:
    """These are allocated at start-up, because a stage that had no memory for a message could not even report that.

    One buffer receives. Two send in turn, since a stage fills the next message while the last is still on its way.
    """

    def __init__(self, model: Decoder, shapes: GraphShapes) -> None:
        self._model = model
        self._received_count, self._sent_count = _state_counts(model)
        state_size = _state_size(model, shapes)
        dtype = model.kernels.activation_dtype
        device = model.kernels.device
        self._received = torch.empty(self._received_count * state_size, dtype=dtype, device=device)
        self._sent = [torch.empty(self._sent_count * state_size, dtype=dtype, device=device) for _ in range(2)]

    @staticmethod
    def bytes_for(model: Decoder, shapes: GraphShapes) -> int:
        received_count, sent_count = _state_counts(model)
        elements = (received_count + 2 * sent_count) * _state_size(model, shapes)
        return elements * model.kernels.activation_dtype.itemsize

    def receive(self, pipeline: PipelineLinks, tokens: int) -> tuple[Tensor, Tensor, Tensor]:
        """Receive the previous stage's states, the positions, and how many ranks so far ran out of memory.

        The states are good until the next call.
        """
        states = self._view(self._received, self._received_count, tokens)
        positions = torch.empty(tokens, dtype=torch.int32, device=states.device)
        failures = torch.empty(1, dtype=torch.float32, device=states.device)
        parts = self._parts(states)
        pipeline.receive_into(states if parts is None else parts[self._model.mesh.rank], positions, failures)
        if parts is not None:
            self._model.mesh.all_gather_rows(parts)
        return states, positions, failures

    def to_send(self, outputs: list[Tensor]) -> Tensor:
        """Turn the outputs of this stage's forward pass into this rank's part of the next stage's inputs."""
        self._sent.reverse()
        states = self._view(self._sent[0], self._sent_count, len(outputs[0]))
        torch.stack(outputs, out=states)
        parts = self._parts(states)
        return states if parts is None else parts[self._model.mesh.rank]

    def _parts(self, states: Tensor) -> Tensor | None:
        """Cut a large message into a row for each rank of the stage, or return None if each sends all of it.

        The ranks have the same states, and the links between stages are often slower than those within a stage.
        """
        ranks = self._model.mesh.size
        if ranks == 1 or states.nbytes < _SPLIT_BYTES or states.numel() % ranks:
            return None
        return states.view(ranks, -1)

    def _view(self, buffer: Tensor, count: int, tokens: int) -> Tensor:
        hidden_size = self._model.config.hidden_size
        return buffer[: count * tokens * hidden_size].view(count, tokens, hidden_size)


def _state_counts(model: Decoder) -> tuple[int, int]:
    """Return how many [tokens, hidden] states the stage receives, and how many it sends."""
    (received, _, _), _ = model.inputs(1)
    return 0 if model.is_first else received, 0 if model.is_last else model.output_count


def _state_size(model: Decoder, shapes: GraphShapes) -> int:
    """Return the elements in one state of the largest step."""
    return shapes.max_step_tokens * model.config.hidden_size
