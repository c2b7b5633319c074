"""Starts the workers of one machine, watches them, and restarts any that ends or freezes."""

import asyncio
import logging
import secrets

from msgspec.structs import replace

from splitfire.errors import SplitfireError, first_line
from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.fleet.link import WorkerLink, read_message
from splitfire.gateway.fleet.process import WorkerProcess
from splitfire.parallel.calls import dial
from splitfire.protocol.messages import Failed, Ready, Report, Role, Start, ToGateway, WorkerInfo
from splitfire.protocol.wire import frame

log = logging.getLogger(__name__)

_RESTART_TRIES = 3  # The server gives up once every worker has failed to restart this many times in a row.
_MAX_BACKOFF_S = 30
_STARTING_SILENCE_S = 120  # This is long because loading a library from a cold disk holds up even a heartbeat.


class Supervisor:
    """Keeps a worker process running for each entry in `roles`.

    The constructor starts the processes, so that they import torch while the gateway is finding the model.
    """

    def __init__(self, roles: list[Role], *, relay_logs: bool = False, info: WorkerInfo | None = None) -> None:
        """`info` has what the workers have in common. A secret is made for them if it has none."""
        self._infos = _worker_infos(roles, info or WorkerInfo())
        self._relay_logs = relay_logs
        self._processes = {info.id: WorkerProcess(relay_log=relay_logs) for info in self._infos}
        self._stopped = False
        self._unrestartable: set[str] = set()  # the workers that have used up their tries
        self.gave_up = asyncio.Event()  # set when no worker is left and none can be restarted
        self.failure = ""  # why `gave_up` was set

    async def start(self, fleet: Fleet, start: Start) -> None:
        """Tell the workers what to load, and return when every worker is ready and has joined the fleet."""
        fleet.permanent.update(self._processes)
        messages = [replace(start, info=replace(info, gateway=fleet.gateway_id)) for info in self._infos]
        links = await asyncio.gather(*(self._connect(fleet, message) for message in messages))
        # List the workers in the order of their roles, and not in the order in which they became ready.
        fleet.workers = {replica.id: replica for link in links for replica in link.replicas}
        self._tasks = [
            asyncio.create_task(self._supervise(fleet, message, link))
            for message, link in zip(messages, links, strict=True)
        ]

    def stop(self) -> None:
        """Kill the workers and restart no more. Any thread may call this."""
        self._stopped = True
        for process in list(self._processes.values()):
            process.stop()

    async def _connect(self, fleet: Fleet, start: Start) -> WorkerLink:
        """Send a new process its start message, and admit the worker to the fleet once it is ready."""
        process = self._processes[start.info.id]
        reader, writer = await asyncio.open_connection(sock=process.socket)
        writer.write(frame(start))
        try:
            try:
                reply = await _read_start_reply(reader)
            except TimeoutError:
                raise SplitfireError("the worker froze while starting") from None
            except OSError:
                ending = await asyncio.to_thread(process.describe_exit)
                raise SplitfireError(f"the worker {ending} while starting") from None
            if isinstance(reply, Failed):
                raise SplitfireError(reply.message)
            assert isinstance(reply, Ready)
            others = [await _call_replica(address, start.info.secret or "") for address in reply.replica_addresses]
            link = fleet.admit(reply, reader, writer)
            fleet.permanent.update(fleet.admit(*other).id for other in others)
            return link
        except BaseException:
            writer.close()
            raise

    async def _supervise(self, fleet: Fleet, start: Start, link: WorkerLink | None) -> None:
        """Restart a worker whenever its link closes."""
        # The files may have changed since the others started, so a restarted worker reports its real digests first.
        start = replace(start, info=replace(start.info, provisional_digest=None))
        while link:
            await link.closed.wait()
            link = await self._restart(fleet, start, link.close_reason)

    async def _restart(self, fleet: Fleet, start: Start, cause: str) -> WorkerLink | None:
        """Try to restart a worker until that works, and return the new link. Return None if the server stops first."""
        name = start.info.id
        failures = 0
        while not self._stopped and not fleet.closing:
            ending = await asyncio.to_thread(self._processes[name].describe_exit)
            log.warning("Restarting %s: %s", name, cause or f"it {ending}")
            try:
                self._processes[name] = WorkerProcess(relay_log=self._relay_logs)
                link = await self._connect(fleet, start)
            except (SplitfireError, OSError) as error:
                cause = f"the last try failed, since {error}"
                failures += 1
                if failures >= _RESTART_TRIES:
                    self._unrestartable.add(name)
                if len(self._unrestartable) == len(self._infos) and not fleet.closing:
                    self.failure = f"{name} cannot be restarted: {error}"
                    self.gave_up.set()
                await asyncio.sleep(min(2 ** (failures - 1), _MAX_BACKOFF_S))
            else:
                log.info("%s is ready", name)
                self._unrestartable.discard(name)
                return link
        return None


def _worker_infos(roles: list[Role], common: WorkerInfo) -> list[WorkerInfo]:
    """Give each worker its share of the machine and an id, such as worker-0 or prefill-1."""
    secret = common.secret or secrets.token_hex()
    provisional_digest = secrets.token_hex()
    infos = []
    for index, role in enumerate(roles):
        name = "worker" if role == "both" else role
        number = roles[:index].count(role)
        info = replace(
            common,
            id=f"{name}-{number}",
            role=role,
            share=(index, len(roles)),
            secret=secret,
            provisional_digest=provisional_digest,
        )
        infos.append(info)
    return infos


async def _call_replica(
    address: tuple[str, int], secret: str
) -> tuple[Ready, asyncio.StreamReader, asyncio.StreamWriter]:
    """Link to a data-parallel replica that a worker has started."""
    try:
        channel = await asyncio.to_thread(dial, address, secret)
        reader, writer = await asyncio.open_connection(sock=channel.socket)
        ready = await _read_start_reply(reader)
    except OSError as error:
        raise SplitfireError(f"the worker's replica at {address[0]} cannot be reached: {first_line(error)}") from None
    assert isinstance(ready, Ready)
    return ready, reader, writer


async def _read_start_reply(reader: asyncio.StreamReader) -> ToGateway:
    """Skip the heartbeats of a worker that is starting, and return the message that follows them."""
    while True:
        message = await asyncio.wait_for(read_message(reader), _STARTING_SILENCE_S)
        if not isinstance(message, Report):
            return message
