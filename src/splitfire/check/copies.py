"""Checks the copies of KV pages: to the host and back, and from a second process by each transport."""

import time
from collections.abc import Callable, Iterator
from functools import cache, partial

import msgspec

from splitfire.check.child import Check, CheckFailedError, CheckSkippedError, Findings
from splitfire.check.pages import NumberedPages
from splitfire.check.partner import HOST
from splitfire.check.subject import Subject
from splitfire.engine.setup.machine import machine_id
from splitfire.kv.memory import HostPages
from splitfire.parallel.calls import dial
from splitfire.protocol.peers import ReadCached, decode_pages
from splitfire.protocol.request import Peer


def checks(subject: Subject) -> Iterator[Check]:
    @cache
    def start_peer() -> Peer:
        config = msgspec.json.encode(subject.configs[0])
        port = subject.partner.call("serve_pages", str(subject.device), config, subject.sizes.copy_bytes)
        return Peer("partner", HOST, port, machine_id())

    yield Check("KV to the host and back", partial(_copy_through_host, subject))
    yield Check("KV from another process by TCP", partial(_fetch, subject, start_peer, "tcp"))
    yield Check("KV from another process by CUDA IPC", partial(_fetch, subject, start_peer, "cuda-ipc"))


def _new_pages(subject: Subject) -> NumberedPages:
    return NumberedPages(str(subject.device), subject.configs[0], subject.sizes.copy_bytes)


def _copy_through_host(subject: Subject, findings: Findings) -> None:
    pages = _new_pages(subject)
    memory = pages.memory
    host = HostPages(memory, pages.count)
    # Never free this memory: the driver would treat whatever is mapped at its address next as pinned.
    subject.kept.append(host)
    host.prepare(pages.count)
    host.rows.zero_()  # touch every page now, so that page faults are not timed
    in_order = range(pages.count)
    backward = in_order[::-1]

    started_s = time.perf_counter()
    host.save(in_order, backward)
    findings.figures["to_host_bytes_per_s"] = memory.pages.nbytes / (time.perf_counter() - started_s)
    pages.clear()
    started_s = time.perf_counter()
    host.load(in_order, in_order)
    findings.figures["from_host_bytes_per_s"] = memory.pages.nbytes / (time.perf_counter() - started_s)
    pages.require(backward)


def _fetch(subject: Subject, start_peer: Callable[[], Peer], name: str, findings: Findings) -> None:
    if name == "cuda-ipc" and not subject.on_gpu:
        raise CheckSkippedError("it needs a GPU")
    peer = start_peer()
    pages = _new_pages(subject)
    transport = pages.transport(name)
    connect = partial(dial, (peer.host, peer.port), subject.partner.secret)
    if not transport.reaches(peer, lambda _: connect()):
        raise CheckFailedError("the other process's memory cannot be mapped, so workers here would use TCP")
    for _ in range(2):  # the first copy also pins buffers
        pages.clear()
        with connect() as channel:
            started_s = time.perf_counter()
            channel.send(ReadCached(name, [], []))
            places = channel.receive(decode_pages).places
            transport.receive(channel, peer, places, list(range(pages.count)))
            findings.figures["rate_bytes_per_s"] = pages.memory.pages.nbytes / (time.perf_counter() - started_s)
        pages.require(range(pages.count)[::-1])
