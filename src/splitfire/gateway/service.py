"""The gateway without its HTTP: a model's text side, its workers, and the way in for jobs."""

import asyncio
import time
from typing import Any, Self

from msgspec.structs import replace

from splitfire.api.job import Job
from splitfire.checkpoint.hub import locate_draft
from splitfire.errors import SplitfireError
from splitfire.gateway.generation import Generation
from splitfire.gateway.link import WorkerLink
from splitfire.gateway.metrics import Metrics
from splitfire.gateway.misses import Turns
from splitfire.gateway.prepare import prepare
from splitfire.gateway.process import WorkerProcess
from splitfire.gateway.router import route
from splitfire.protocol.messages import Start, WorkerOptions
from splitfire.text.model import TextModel


class Gateway:
    def __init__(self, name: str, model: TextModel, fleet: list[WorkerLink]) -> None:
        self.name = name
        self.model = model
        self.fleet = fleet
        self.context = min(worker.ready.context for worker in fleet)
        self.metrics = Metrics(name, fleet)
        self._turns = Turns()

    @classmethod
    async def start(cls, name: str, model: TextModel, process: WorkerProcess, options: WorkerOptions) -> Self:
        link = WorkerLink("worker-0", process.pid)
        if options.draft is not None:
            options = replace(options, draft=str(locate_draft(options.draft)))
        try:
            await link.start(process.socket, Start(str(model.folder), model.vocab_size, sorted(model.eos_ids), options))
        except ConnectionError:
            raise SplitfireError(f"{process.describe_exit()} while starting") from None
        return cls(name, model, [link])

    @property
    def healthy(self) -> bool:
        return any(worker.healthy for worker in self.fleet)

    async def prepare(self, job: Job) -> Generation:
        """Raises RequestError for a bad job. The result starts running when it is entered."""
        arrived_s = time.monotonic()
        route(1, self.fleet)  # if there is no room, say so before the expensive work
        prepared = await asyncio.to_thread(prepare, job, self.model, self._turns, self.context)
        return Generation(prepared, self.model, self.fleet, self.metrics, arrived_s)

    def status(self) -> dict[str, Any]:
        return {"model": self.name, "context": self.context, "workers": [_status(worker) for worker in self.fleet]}

    def close(self) -> None:
        for worker in self.fleet:
            worker.close("the server is shutting down")


def _status(worker: WorkerLink) -> dict[str, Any]:
    load, ready = worker.load, worker.ready
    return {
        "id": worker.id,
        "role": worker.role,
        "pid": worker.pid,
        "rank_pids": [worker.pid],
        "healthy": worker.healthy,
        "device": ready.device,
        "dtype": ready.dtype,
        "kernels": ready.kernels,
        "running": load.running,
        "waiting": load.waiting,
        "page_size": ready.page_size,
        "pages": ready.pages,
        "pages_leased": load.pages_leased,
        "pages_cached": load.pages_cached,
        "prefilled_tokens": load.prefilled_tokens,
        "received_pages": 0,  # a worker has no peers to receive from
    }
