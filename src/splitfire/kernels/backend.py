"""The base class of backends. A backend is one implementation of one operation."""

from dataclasses import dataclass
from typing import Any

import torch


@dataclass(frozen=True)
class Precision:
    """The device that backends run on, and the dtype of each kind of tensor there."""

    device: torch.device
    weight: torch.dtype
    activation: torch.dtype
    kv: torch.dtype
    exact: torch.dtype  # for sums, rope and logits


class UnavailableError(Exception):
    """A backend cannot run here, for an ordinary reason such as a library that is not installed."""


class Backend:
    """Each operation's reference derives from this class, and the operation's other backends from the reference."""

    name = "torch"
    reads_on_host = False  # whether the backend waits for the device, which a CUDA graph cannot do

    def __init__(self, precision: Precision) -> None:
        self.precision = precision

    def input_rounding(self, spec: Any) -> float:
        """Return the relative error that this backend adds by rounding its inputs below the activations' dtype."""
        return 0.0

    def runs(self, spec: Any) -> bool:
        """Tell whether this backend does any of the spec's work itself, and does not pass all of it to the next."""
        return True

    def activate(self, specs: list[Any]) -> None:
        """Load whatever the backend needs to run those specs, or raise `UnavailableError`."""
