"""A mixture of gated feed-forward experts, of which a router chooses a few for each token."""

import math
from dataclasses import dataclass, replace

from torch import Tensor

from splitfire.kernels.batch import SILU, Activation, Batch, FixedExperts, Routes, Routing
from splitfire.kernels.specs import ActivationSpec, RoutingSpec
from splitfire.layers.builder import Builder
from splitfire.layers.linear import RowParallelLinear
from splitfire.layers.mlp import NUMBERED_NAMES, USUAL_NAMES, GatedMlp
from splitfire.layers.norm import RmsNorm
from splitfire.weights.formats import Vector
from splitfire.weights.pieces import Piece, unpaired


@dataclass(frozen=True)
class ExpertNames:
    """The names of a mixture's tensors in the checkpoint."""

    router: str
    gate: str
    up: str | None  # None if the `gate` tensor holds each expert's gate projection and then its up projection
    down: str
    transposed: bool = False  # whether the experts are stored as [experts, inputs, outputs]
    interleaved: bool = False  # whether the `gate` tensor's outputs alternate between the gate and the up projection
    bias: str | None = None  # added to the scores when choosing experts, but not when weighing them
    scales: str | None = None  # a factor for each expert's result
    router_bias: str | None = None  # added to the router's logits
    gate_up_bias: str | None = None  # [experts, 2 * inner size]; it needs `interleaved`
    down_bias: str | None = None  # [experts, hidden size]
    table: str | None = None  # [vocabulary, top_k]: each token id's experts, which the router then only weighs

    @classmethod
    def find(
        cls,
        build: Builder,
        name: str,
        bias: str | None = None,
        router: str = "gate",
        scales: str | None = None,
        *,
        numbered: bool = False,
    ) -> "ExpertNames":
        """Return the names in a checkpoint that is published with separate tensors for each expert.

        `{}` stands for the expert's number. Such a checkpoint may also have been saved in the fused layout.
        """
        router = f"{name}.{router}.weight"
        fused = replace(cls.fused(name, router, bias), scales=scales)
        if build.is_stored(fused.gate):
            return fused
        gate, up, down = (
            f"{name}.experts.{{}}.{which}.weight" for which in (NUMBERED_NAMES if numbered else USUAL_NAMES)
        )
        return cls(router, gate, up, down, bias=bias, scales=scales)

    @classmethod
    def fused(cls, name: str, router: str, bias: str | None = None) -> "ExpertNames":
        """Return the names in transformers' own layout, which it saves with `save_original_format=False`."""
        return cls(router, f"{name}.experts.gate_up_proj", None, f"{name}.experts.down_proj", bias=bias)


class Experts:
    """A router and its experts, and optionally a `shared` expert that processes every token.

    Each rank holds a slice of every expert or, with expert parallelism, a slice of each expert in its group. Under
    data parallelism, a rank's experts serve the tokens of every replica.
    """

    def __init__(
        self,
        build: Builder,
        names: ExpertNames,
        shape: tuple[int, int, int],  # experts, hidden size, inner size
        routing: Routing,
        *,
        shared: GatedMlp | None = None,
        shared_gate: str | None = None,  # a projection whose sigmoid multiplies the shared expert's result
        activation: Activation = SILU,
        weighs_inputs: bool = False,  # whether the router's weight scales the input, not the result; needs top_k of 1
        vocab_size: int = 0,  # needed only with `names.table`
        router_size: int = 0,  # of the router's inputs, if that is not the experts' hidden size
    ) -> None:
        count, hidden, inner = shape
        down = Piece(names.down, shape, transposed=names.transposed)
        experts, units = build.mesh.share_experts(count, inner, build.input_granule(down))
        self._router = build.router(Piece(names.router, (count, router_size or hidden)))
        self._router_bias = build.vector(Piece(names.router_bias, (count,)), exact=True) if names.router_bias else None
        self._bias = build.vector(Piece(names.bias, (count,)), exact=True) if names.bias else None
        self._scales = build.vector(Piece(names.scales, (count,)), exact=True) if names.scales else None
        self._shared_gate = build.router(Piece(shared_gate, (1, hidden))) if shared_gate else None
        self._table = None
        if names.table:
            self._table = build.expert_table(names.table, (vocab_size, routing.top_k), count)
        self.reads_ids = self._table is not None  # whether `batch.ids` must be the tokens' true ids
        self._gate_up_bias = None
        if names.gate_up_bias:
            bias = Piece(names.gate_up_bias, (count, 2 * inner), (experts, _interleaved(units)))
            self._gate_up_bias = build.vector(bias, convert=lambda values: unpaired(values, 1, 2 * len(units)))
        self._down_bias = None
        if names.down_bias and units.start == 0:  # one rank of each group adds it, so that the sum includes it once
            self._down_bias = build.vector(Piece(names.down_bias, (count, hidden), (experts,)))
        gate_up = _gate_and_up(names, shape, experts, units)
        self._gate_up = build.matrix(*gate_up, biased_experts=bool(self._gate_up_bias))
        down = replace(down, part=(experts, range(hidden), units))
        self._down = build.matrix(down, biased_experts=bool(self._down_bias))
        self._kernels = build.kernels
        self._collectives = build.collectives
        self._replicas = build.mesh.replicas.size
        self._routing = routing
        self._count = count
        self._local_experts = experts
        self._shared = shared
        self._weighs_inputs = weighs_inputs
        build.needs(
            RoutingSpec(
                routing, count, hidden, biased=bool(names.bias), scaled=bool(names.scales), hashed=self.reads_ids
            )
        )
        build.needs(ActivationSpec(len(units), activation))
        self._activation = activation
        # `peak_activations` counts the activations that are alive at once, per token, in the phase that has the most.
        rounds_inputs = any(spec.coding and spec.coding.fp8_inputs for spec in self._down.specs)
        down_width = hidden + (9 * len(units) // 16 if rounds_inputs else 0)  # with its inputs in FP8, and their scales
        routed_width = routing.top_k * (len(units) + max(2 * len(units), down_width) + 12)
        if weighs_inputs:
            routed_width += hidden
        shared_width = 2 * (router_size or hidden) + shared.peak_activations if shared else 0
        router_width = 12 * count
        self.peak_activations = max(self._replicas * routed_width, shared_width, self._replicas * router_width)

    def __call__(self, x: Tensor, batch: Batch, router_inputs: Tensor | None = None) -> Tensor:
        out = self._partial_sum(x, batch, router_inputs)
        if self._shared:
            shared = self._shared.partial_sum(x)
            if self._shared_gate:
                shared = self._kernels.gate(shared, self._shared_gate.multiply(x))
            out = self._kernels.add(out, shared)
        return self._collectives.all_reduce(out)

    def unread_bytes(self, tokens: float) -> float:
        """Return the expected bytes of the experts that no token chooses, if each replica has that many tokens."""
        chance_unchosen = math.pow(1 - self._routing.top_k / self._count, self._replicas * tokens)
        return (self._gate_up.nbytes + self._down.nbytes) * chance_unchosen

    def _partial_sum(self, x: Tensor, batch: Batch, router_inputs: Tensor | None) -> Tensor:
        """Return this rank's contribution to the routed experts' result for the replica's own tokens."""
        return self._collectives.combine(self._routed(x, batch, router_inputs), batch)

    def _routed(self, x: Tensor, batch: Batch, router_inputs: Tensor | None) -> Tensor:
        """Return this rank's part of the weighted sum of the chosen experts, for each token of each replica."""
        kernels = self._kernels
        dispatch = self._collectives.dispatch
        if router_inputs is None:
            x = dispatch(x, batch)
            routes = self._route(x, batch)
        else:
            routes = self._route(dispatch(router_inputs, batch), batch)
            x = dispatch(x, batch)
        inputs = kernels.routing.combine(x, routes) if self._weighs_inputs else x
        # The calls are nested so that each intermediate tensor is freed as early as `peak_activations` assumes.
        results = self._down.multiply_routed(
            kernels.silu_mul(
                self._gate_up.multiply_routed(inputs, routes, _values(self._gate_up_bias)), self._activation
            ),
            routes,
            _values(self._down_bias),
        )
        return results if self._weighs_inputs else kernels.routing.combine(results, routes)

    def _route(self, router_inputs: Tensor, batch: Batch) -> Routes:
        """Choose each token's experts, and keep the choices of this rank's experts."""
        real_tokens = batch.replica_tokens
        if self._replicas == 1 and batch.is_padded:
            real_tokens = batch.row_starts[-1:]
        routes = self._kernels.routing.route(
            self._router.multiply_exactly(router_inputs, _values(self._router_bias)),
            self._routing,
            _values(self._bias),
            real_tokens,
            _values(self._scales),
            FixedExperts(self._table.tensor, self._collectives.dispatch_ids(batch)) if self._table else None,
        )
        local = self._local_experts
        if len(local) == self._count:
            return routes
        return replace(routes, starts=routes.starts[local.start : local.stop + 1], partial=True)


class LatentExperts(Experts):
    """The routed experts work on a narrow projection of the hidden state. The router and the shared expert do not.

    Each rank makes all of that projection, which spares a collective. The ranks divide the projection back.
    """

    def __init__(
        self,
        build: Builder,
        names: ExpertNames,
        shape: tuple[int, int, int],  # experts, latent size, inner size
        routing: Routing,
        *,
        hidden: int,
        projections: tuple[str, str],  # the modules that lead to the latents, and back
        norm: RmsNorm | None,  # of the experts' weighted sum
        shared: GatedMlp | None,
        activation: Activation,
    ) -> None:
        super().__init__(build, names, shape, routing, shared=shared, activation=activation, router_size=hidden)
        latent = shape[1]
        narrow, widen = projections
        self._columns = build.mesh.share(latent, "latent units of the experts")
        self._narrow = build.matrix(Piece(f"{narrow}.weight", (latent, hidden)))
        self._widen = RowParallelLinear(build, widen, hidden, latent, self._columns, bias=False)
        self._norm = norm
        self.peak_activations += latent

    def _partial_sum(self, x: Tensor, batch: Batch, router_inputs: Tensor | None) -> Tensor:
        latents = self._collectives.all_reduce(super()._partial_sum(self._narrow.multiply(x), batch, x))
        if self._norm:
            latents = self._norm(latents)
        if len(self._columns) < latents.shape[1]:
            latents = self._kernels.join([latents[:, self._columns.start : self._columns.stop]])
        return self._widen.partial_sum(latents)


def _gate_and_up(names: ExpertNames, shape: tuple[int, int, int], experts: range, units: range) -> list[Piece]:
    """Return the pieces whose outputs are this rank's units of the gate projection, and then of the up projection."""
    count, hidden, inner = shape
    if names.up:
        return [Piece(name, (count, inner, hidden), (experts, units)) for name in (names.gate, names.up)]
    fused = Piece(names.gate, (count, 2 * inner, hidden), transposed=names.transposed)
    if names.interleaved:
        return [replace(fused, part=(experts, _interleaved(units)), paired=2 * len(units))]
    up_units = range(inner + units.start, inner + units.stop)
    return [replace(fused, part=(experts, part)) for part in (units, up_units)]


def _interleaved(units: range) -> range:
    """Return the outputs that hold these units, where each unit's gate is followed by its up."""
    return range(2 * units.start, 2 * units.stop)


def _values(vector: Vector | None) -> Tensor | None:
    return vector.tensor if vector else None
