"""The worker's loop and the gateway's link to it, joined by a real socket, with an engine that can be held up."""

import asyncio
import socket
import threading

import pytest
import torch

from splitfire.engine import worker as worker_module
from splitfire.engine.link import GatewayLink
from splitfire.gateway import link as link_module
from splitfire.protocol.messages import Ready, Start, WorkerOptions
from splitfire.protocol.request import Request

from support.engines import make_engine, make_kernels


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
def test_health_survives_a_long_step_but_not_a_stuck_loop(tiny, monkeypatch):
    for module in (worker_module, link_module):
        monkeypatch.setattr(module, "HEARTBEAT_S", 0.02)
    monkeypatch.setattr("os._exit", lambda status: exit())  # ends one of the worker's threads, not the tests
    engine, proceed = make_engine(tiny, make_kernels("torch", torch.float32)), threading.Event()
    turn = engine.turn
    engine.turn = lambda: proceed.wait() and turn()
    ours, theirs = socket.socketpair()
    far_end = GatewayLink(theirs)
    far_end.send(Ready(512, 64, 32, "cpu", "float32", "torch"))
    threading.Thread(target=worker_module.Worker(engine, far_end).serve, daemon=True).start()

    async def scenario():
        link, events = link_module.WorkerLink("w", 0), []
        await link.start(ours, Start("", 0, [], WorkerOptions()))
        link.submit([(Request("a", [5, 6], 400), events.append)])
        await asyncio.sleep(1.5)  # more beats than the gateway would wait for
        assert not events and link.reserved_tokens == 2
        await until(lambda: link.healthy)

        monkeypatch.setattr(worker_module, "STALL_S", 0.5)
        await until(lambda: events)
        assert not link.healthy and [event.finish for event in events] == ["lost"]
        proceed.set()
        await until(lambda: link.healthy and engine.scheduler.idle)
        assert len(events) == 1 and link.reserved_tokens == 0

    asyncio.run(scenario())
    ours.close()
    for thread in threading.enumerate():
        if thread.name in ("link", "heartbeat"):
            thread.join(60)
