"""What a decoding step costs, learnt from the steps that run."""

from typing import NamedTuple

import numpy as np

_NOISE = 0.1  # of one step's time
_DRIFT = 0.02  # of all costs together, in a step: a busy host slows everything alike
_OWN_DRIFT = 0.005  # of each alone
_DOUBT = 0.005  # how far the costs move back toward the prior, with each step seen
_SURPRISE = 0.3  # the most error that is believed of one step
_STALL = 3  # a step that many times too slow has captured a graph or lost its core


class Parts(NamedTuple):
    """How much of each a step has, or what one of each costs."""

    step: float
    token: float
    kv_token: float  # that attention reads
    head_pass: float
    head_token: float


# Only their ratios matter, and only until some steps have been timed.
CPU_PRIOR = Parts(1, 0.08, 1e-4, 0.1, 0.01)
GPU_PRIOR = Parts(1, 0.004, 1e-5, 0.08, 0.0005)


class StepCost:
    """A Kalman filter over a linear model. It follows the line through the kind of steps that are running now."""

    def __init__(self, prior: Parts) -> None:
        self._prior = np.array(prior)
        self._ratios = np.ones(len(prior))  # to the prior, so that all have one scale
        self._covariance = np.ones((len(prior), len(prior))) + 0.5 * np.eye(len(prior))
        self._unit_s = 0.0
        self.each = prior  # in seconds, once a step has been timed

    def of(self, parts: Parts) -> float:
        return sum(count * cost for count, cost in zip(parts, self.each, strict=True))

    def observe(self, parts: Parts, seconds: float) -> None:
        weights, ratios = self._prior * parts, self._ratios
        self._unit_s = self._unit_s or seconds / float(weights.sum())
        predicted = weights @ ratios
        surprise = seconds / self._unit_s / predicted
        if not 1 / _STALL < surprise < _STALL:  # this step stalled, or the one that set the scale did
            self._unit_s *= min(surprise, 1.1)
            surprise = 1
        error = predicted * min(surprise - 1, _SURPRISE)
        # Without changing this step's prediction. A cost that was once overrated would else never be tried again.
        ratios = ratios + _DOUBT * (predicted / weights.sum() - ratios)
        drift = _DRIFT**2 * np.outer(ratios, ratios) + (_OWN_DRIFT * ratios.mean()) ** 2 * np.eye(len(ratios))
        spread = (self._covariance + drift) @ weights
        gain = spread / (weights @ spread + (_NOISE * predicted) ** 2)
        self._covariance += drift - np.outer(gain, spread)
        self._ratios = np.maximum(
            ratios + gain * max(error, -_SURPRISE * predicted), 0.05 * sorted(ratios)[len(ratios) // 2]
        )
        self.each = Parts(*(self._prior * self._ratios * self._unit_s).tolist())
