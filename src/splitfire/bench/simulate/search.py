"""Finds the least of one resource that meets a goal, in few simulations."""

import math
from bisect import bisect_left
from collections.abc import Callable
from dataclasses import dataclass

from msgspec.structs import replace

from splitfire.bench.simulate.goal import Goal
from splitfire.bench.simulate.profile import Profile
from splitfire.bench.simulate.setup import AUTO, MOST_WORKERS, Result, Setup
from splitfire.bench.simulate.workload import Arrival, alone, ideal_hit_rate, pooled_hit_rate

_CLOSE = 1.1  # a search ends once what meets the goal is within this factor of what misses it
_SPLITS = 3  # ratios of prefill to decode that are tried for one number of workers
_BUSY = 0.5  # how busy the first guess keeps the workers


def least(meets: Callable[[int], bool], guess: int, most: int) -> None:
    """Probes from 1 to `most`, in ever longer strides from the guess and then by halves. More is taken to be better."""
    missed, met, value, stride = 0, None, min(max(guess, 1), most), _CLOSE**2
    while True:
        missed, met = (missed, value) if meets(value) else (value, met)
        if missed == most or (met and met <= max(missed + 1, missed * _CLOSE)):
            return
        if met is None:
            value = min(most, math.ceil(missed * stride))
        else:
            value = max(missed + 1, round(math.sqrt(missed * met))) if missed else max(1, int(met / stride))
        stride = min(stride**2, 4)


@dataclass(frozen=True)
class Search:
    workload: list[Arrival]
    profile: Profile
    goal: Goal
    simulate: Callable[[Setup], Result]

    def run(self, setup: Setup) -> None:
        """One of its sizes is `AUTO`."""
        if setup.workers == AUTO:
            self._workers(setup)
        else:
            self._tier(setup, "host_tokens" if setup.host_tokens == AUTO else "shared_tokens")

    def _meets(self, result: Result) -> bool:
        return self.goal.met(result.figures, ideal_hit_rate(self.workload))

    def _workers(self, setup: Setup) -> None:
        times = self.profile.times
        prefill_s = sum(alone(one, self.profile)[0] for one in self.workload)
        decode_s = sum(one.output_tokens * (alone(one, self.profile)[1] - times.step_s) for one in self.workload)

        def meets(count: int) -> bool:
            whole = replace(setup, workers=count)
            return self._meets(self.simulate(whole)) or self._split(whole, prefill_s / (prefill_s + decode_s))

        guess = math.ceil((prefill_s + decode_s) / _BUSY / max(1, self.workload[-1].at_s))
        least(meets, guess, min(MOST_WORKERS, 2 * len(self.workload)))

    def _split(self, setup: Setup, prefill_share: float) -> bool:
        """Late first tokens call for more prefillers, and slow streams for more decoders."""
        count, tried = setup.workers, set[int]()
        prefill = min(max(1, round(prefill_share * count)), count - 1)
        while 0 < prefill < count and prefill not in tried and len(tried) < _SPLITS:
            tried.add(prefill)
            if self._meets(result := self.simulate(replace(setup, prefill=prefill))):
                return True
            wants = {1 if late.name == "first-token" else -1 for late in self.goal.late(result.figures)}
            step = sum(wants) * math.ceil(count / 8)
            # With too few decoders first tokens are late too, since a handoff needs their pages from its start.
            prefill += step if prefill + step < count else -step
        return False

    def _tier(self, setup: Setup, name: str) -> None:
        if self._meets(self.simulate(replace(setup, **{name: 0}))):
            return
        everything = sum(one.longest - one.lineage.seen_tokens for one in self.workload)
        unit = max(self.profile.page_size, 10 ** int(math.log10(setup.kv_tokens) - 1))  # so that sizes are round
        most, guess = everything // unit + 1, setup.kv_tokens // unit
        if self.goal.ideal_share:  # at best, the fleet's caches do as well as one of their total size
            rate = self.goal.ideal_share * ideal_hit_rate(self.workload)
            pooled = bisect_left(range(most), rate, key=lambda units: pooled_hit_rate(self.workload, units * unit))
            guess = max(guess, pooled // setup.workers - guess if name == "host_tokens" else pooled)
        least(lambda units: self._meets(self.simulate(replace(setup, **{name: units * unit}))), guess, most)
