"""A mixture of gated feed-forward experts, of which a router chooses a few for each token."""

from torch import Tensor

from splitfire.checkpoint.config import ModelConfig
from splitfire.layers.builder import Builder
from splitfire.weights.formats import Piece


class Experts:
    """Each rank holds a slice of every expert."""

    def __init__(self, build: Builder, config: ModelConfig, *, router: str, gate_up: str, down: str) -> None:
        """The tensors are stacked by expert, and in `gate_up` each one's gate comes before its up projection."""
        count, hidden, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        every, own = range(count), build.mesh.share(inner, "feed-forward units")
        halves = own, range(inner + own.start, inner + own.stop)
        self._router = build.matrix(Piece(router, (count, hidden)))
        self._gate_up = build.matrix(*(Piece(gate_up, (count, 2 * inner, hidden), (every, half)) for half in halves))
        self._down = build.matrix(Piece(down, (count, hidden, inner), (every, range(hidden), own)))
        self._kernels = build.kernels
        self._all_reduce = build.mesh.all_reduce
        self._top_k = config.num_experts_per_tok
        self.widest = self._top_k * (len(own) + max(2 * len(own), hidden) + 8)  # activations alive at once, per token

    def __call__(self, x: Tensor) -> Tensor:
        kernels = self._kernels
        routes = kernels.route(self._router.multiply(x), self._top_k)
        results = self._down.multiply_routed(kernels.silu_mul(self._gate_up.multiply_routed(x, routes)), routes)
        return self._all_reduce(kernels.combine(results, routes))
