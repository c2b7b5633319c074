"""Engines with data-parallel replicas. The first replica is in this process, and a test is the others' gateway."""

import contextlib
import threading
import time
from unittest import mock

import torch

from splitfire.parallel.calls import dial
from splitfire.protocol.layout import Layout
from splitfire.protocol.messages import Submit, decode_to_gateway
from splitfire.worker.replicas import start_replicas
from splitfire.worker.server import Worker

from support import engines
from support.binding import assert_same_tokens, generate, has_grammar, ranks_for, workload
from support.engines import Answer, make_kernels, take_turn
from support.ranks import rank_group_of
from support.scripted import make_ready

LAYOUTS = {
    "dp2": Layout(dp=2),
    "dp2 x tp2": Layout(dp=2, tp=2),
    "dp2 x pp2": Layout(dp=2, pp=2),
    "dp2 x ep4": Layout(dp=2, ep=4),
    "dp4 x ep2": Layout(dp=4, ep=2),
}


class OtherReplica:
    """The link to a replica that serves in its own rank, with the answers that it has given."""

    def __init__(self, address):
        self.answers = {}
        self._channel = dial(address, "secret")
        self.ready = self._channel.receive(decode_to_gateway)
        threading.Thread(target=self._receive, daemon=True).start()

    @property
    def is_busy(self):
        return not all(answer.finish for answer in self.answers.values())

    def submit(self, requests):
        for request in requests:
            self.answers[request.id] = Answer()
            self._channel.send(Submit(request))

    def close(self):
        self._channel.interrupt()

    def _receive(self):
        with contextlib.suppress(OSError):
            while True:
                for event in self._channel.receive(decode_to_gateway).events:
                    self.answers[event.id].take(event)


class Replicas:
    """The replicas of one engine. Call `finish` before their ranks are given to another engine."""

    def __init__(self, folder, kernels, layout, rank_group=None, **options):
        rank_group = rank_group or rank_group_of(layout.ranks, device=kernels.device.type)
        self.engine = engines.make_engine(folder, kernels, layout=layout, rank_group=rank_group, **options)
        first = Worker(self.engine, make_ready(layout=layout, other_pids=rank_group.pids), None)
        first.rank_group = rank_group
        start_replicas(first)
        self.others = [OtherReplica(address) for address in first.ready.replica_addresses]

    def wait_for_others(self):
        """Have the first replica, which is idle, take its part in the others' steps until they have answered."""
        deadline_s = time.monotonic() + 500
        while any(other.is_busy for other in self.others) or not self.engine.blocked:
            assert not take_turn(self.engine)
            assert time.monotonic() < deadline_s, "the replicas make no progress"
            if self.engine.blocked:
                time.sleep(0.0005)

    def finish(self):
        self.wait_for_others()
        self.close()

    def close(self):
        self.engine.lockstep.close()
        for other in self.others:
            other.close()


@contextlib.contextmanager
def beside_replicas(requests):
    """Give each engine of the binding test that has a layout its other replicas. Yield a list for their answers.

    They get some of the requests at once, and the rest when the first replica has finished. So each replica works
    alone for a while, and beside the others for a while.
    """
    answers = []
    current = []

    def finish():
        for replicas in current:
            for other in replicas.others:
                other.submit(requests[:2])
            replicas.finish()
            answers.extend(other.answers for other in replicas.others)
        current.clear()

    def make_engine(folder, kernels, layout=None, **options):
        if not layout:
            return engines.make_engine(folder, kernels, **options)
        finish()
        current.append(Replicas(folder, kernels, layout, **options))
        for index, other in enumerate(current[0].others):
            other.submit(requests[2 + index :])
        return current[0].engine

    try:
        with mock.patch("support.binding.make_engine", make_engine):
            yield answers
        finish()
    finally:  # After a failure, the next test needs the ranks.
        for replicas in current:
            replicas.close()


def assert_binds_in(layout, folder, features, plain, head):
    """Run the binding test in float64, on one rank if `layout` is None, and beside any other replicas that it has."""
    ranks = ranks_for(layout, features) if layout else {}
    has_replicas = layout and layout.dp > 1
    with beside_replicas(workload(has_grammar(features))) if has_replicas else contextlib.nullcontext():
        answers = generate(folder, make_kernels("torch", torch.float64), features, plain, head, **ranks)
    assert_same_tokens(answers, plain, features)
