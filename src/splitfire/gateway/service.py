"""The gateway without its HTTP server: it turns jobs into generations that run on the fleet."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from msgspec.structs import asdict, replace

from splitfire.api.exchange import Exchange, Json
from splitfire.api.images import take_images
from splitfire.api.job import Job
from splitfire.checkpoint.hub import locate_draft
from splitfire.fair_pool import stop_if_cancelled
from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.fleet.link import WorkerLink
from splitfire.gateway.keys.api_keys import ApiKey, ApiKeys
from splitfire.gateway.keys.quotas import Quotas
from splitfire.gateway.metrics.prometheus import Metrics
from splitfire.gateway.metrics.usage import UsageByKey
from splitfire.gateway.other_gateways import OtherGateways
from splitfire.gateway.pools import KnownGrammars, Pools, grammar_digest
from splitfire.gateway.requests.cache_misses import TurnHistory
from splitfire.gateway.requests.failover import RequestGroup
from splitfire.gateway.requests.generation import Generation
from splitfire.gateway.requests.images import ImageReader, images_to_fetch
from splitfire.gateway.requests.prepare import Prepared, prepare
from splitfire.gateway.routing.affinity import KeyChain, Session
from splitfire.gateway.routing.roles import INTERVAL_S, RolePolicy
from splitfire.protocol.messages import SetRole, Start, WorkerOptions
from splitfire.protocol.request import Tenant
from splitfire.text.image_parts import ImagePart
from splitfire.text.model import TextModel

_Tokenised = tuple[Prepared, list[KeyChain]]


def start_message(model: TextModel, options: WorkerOptions) -> Start:
    """Build the message that tells a worker what to load. A draft head's name is resolved to a folder here."""
    if options.draft is not None:
        options = replace(options, draft=str(locate_draft(options.draft, model.config)))
    return Start(
        folder=str(model.folder),
        vocab_size=model.vocab_size,
        eos_ids=sorted(model.eos_ids),
        options=options,
    )


class Gateway:
    """Holds what all requests share: the model's text handling, the fleet, the API keys and the metrics."""

    def __init__(
        self,
        name: str,
        model: TextModel,
        fleet: Fleet,
        keys: ApiKeys | None = None,
        other_names: Sequence[str] = (),
        media_hosts: Sequence[str] = (),
    ) -> None:
        """`name` is the model's name in logs and metrics. A request may also ask for it by any of `other_names`.

        An image's URL is fetched only from one of the `media_hosts`.
        """
        self.name = name
        self.names = list(dict.fromkeys([name, *other_names]))
        self.model = model
        self.fleet = fleet
        self.keys = keys or ApiKeys({})
        self.quotas = Quotas()
        self.usage_by_key = UsageByKey(self.keys.names)
        self.metrics = Metrics(name, fleet, self.usage_by_key)
        self.pools = Pools()
        self.image_reader = ImageReader(model.image_tokens, media_hosts) if model.image_tokens else None
        self._others = OtherGateways(fleet, self.quotas, model.encoder)
        self._roles: RolePolicy[WorkerLink] = RolePolicy()
        self._known_grammars = KnownGrammars()
        self._turns = TurnHistory()

    @property
    def context(self) -> int:
        return self.fleet.context or self.model.max_context

    @property
    def reads_images(self) -> bool:
        """Whether the model is shown images, and not notes in their place. Until a worker joins, the model decides."""
        return bool(self.image_reader) and (self.fleet.has_had_vision or self.fleet.context is None)

    def take_images(self, body: Json) -> tuple[Json, tuple[ImagePart, ...]]:
        """Return a request's body with a tag for each image that the model is to read, and those images."""
        return take_images(body) if self.reads_images else (body, ())

    async def fetch_images(self, job: Job) -> None:
        """Fetch the images that a job gives by their URLs."""
        if self.image_reader and (parts := images_to_fetch(job)):
            await self.image_reader.fetch(parts, job.options.cache_salt, job.tenant.name)

    async def close(self) -> None:
        if self.image_reader:
            await self.image_reader.close()

    async def keep_ticking(self) -> None:
        while True:
            await asyncio.sleep(INTERVAL_S)
            self._others.tick()
            self.assign_roles(time.monotonic())

    def assign_roles(self, now_s: float) -> None:
        """Move the workers that have automatic roles to where the load is, unless another gateway does that."""
        if not self._others.leads:
            self._roles = RolePolicy()  # What it has measured will be stale by the time that this gateway leads.
            return
        for worker, role in self._roles.decide(self.fleet.workers.values(), now_s).items():
            worker.send(SetRole(role))

    def replace_keys(self, keys: ApiKeys) -> None:
        """Accept these keys from now on. Open requests go on, and the totals of keys that have gone are kept."""
        self.usage_by_key.add_keys(keys.names)
        self.keys = keys

    async def prepare(self, job: Job, session: Session | None = None) -> Generation:
        """Check and tokenise a job. Raises RequestError for a bad job.

        The generation starts running when it is entered as a context manager.
        """
        arrived_s = time.monotonic()
        self.fleet.check_room(1)  # A full queue refuses the job before the expensive work.
        await self.fetch_images(job)
        tokenised = await self.pools.medium.run(job.tenant.name, job.tenant.weight, partial(self._prepare, job))
        return self._generation(tokenised, session or Session(), arrived_s)

    async def read_and_prepare(
        self, read: Callable[[], Exchange], body_bytes: int, tenant: Tenant, headers: Mapping[str, str]
    ) -> tuple[Exchange, Generation]:
        """Like `prepare`, for the job of a request that `read` has yet to parse.

        One thread does both, unless the job has images to fetch or a new grammar. Compiling may take seconds, so it has
        its own threads.
        """
        arrived_s = time.monotonic()
        self.fleet.check_room(1)

        def read_and_try() -> tuple[Exchange, int | None, _Tokenised | None]:
            exchange = read()
            digest = grammar_digest(exchange.job)
            new_grammar = None if digest is None or digest in self._known_grammars else digest
            is_ready = new_grammar is None and not images_to_fetch(exchange.job)
            return exchange, new_grammar, self._prepare(exchange.job) if is_ready else None

        pool = self.pools.for_body(body_bytes)
        exchange, new_grammar, tokenised = await pool.run(tenant.name, tenant.weight, read_and_try)
        if tokenised is None:
            await self.fetch_images(exchange.job)
            pool = pool if new_grammar is None else self.pools.grammars
            tokenised = await pool.run(tenant.name, tenant.weight, partial(self._prepare, exchange.job))
        if new_grammar is not None:
            self._known_grammars.add(new_grammar)
        session = Session.of(headers, exchange.job.options.prompt_cache_key)
        return exchange, self._generation(tokenised, session, arrived_s)

    def status(self, viewer: ApiKey) -> dict[str, Any]:
        """Return the body of /status as `viewer` may see it.

        Workers are listed only for a key that sees all, because their totals would reveal other keys' traffic.
        """
        status: dict[str, Any] = {"model": self.name, "context": self.context, "images": self.reads_images}
        if viewer.sees_all:
            status["workers"] = [_worker_status(worker) for worker in self.fleet.workers.values()]
        status["usage"] = self.usage_by_key.usage(viewer)
        return status

    def _prepare(self, job: Job) -> _Tokenised:
        """Tokenise a job and hash the pages of its prompts. This is slow, so it runs on a thread."""
        stop_if_cancelled()
        prepared = prepare(job, self.model, self._turns, self.context, self.fleet.needs_snapshots, self.image_reader)
        salt = job.options.cache_salt
        images = prepared.requests[0].images
        chains = [self.fleet.chain(ids, salt, images) for ids in prepared.prompt_ids]
        return prepared, chains

    def _generation(self, tokenised: _Tokenised, session: Session, arrived_s: float) -> Generation:
        prepared, chains = tokenised
        vision = ""
        if self.image_reader and prepared.requests[0].images:
            vision = self.image_reader.fingerprint
            self.fleet.check_vision(vision)
        groups = [RequestGroup(chain, session, vision) for chain in chains]
        return Generation(prepared, groups, self.model, self.fleet, self.metrics, arrived_s)


def _worker_status(worker: WorkerLink) -> dict[str, Any]:
    load = worker.load
    ready = worker.ready
    return {
        "id": worker.id,
        "role": ready.role,
        "pid": ready.pid,
        "rank_pids": [ready.pid, *ready.other_pids],
        "layout": asdict(ready.layout),
        "healthy": worker.healthy,
        "draining": worker.draining,
        "address": ready.peer and f"{ready.peer.host}:{ready.peer.port}",
        "device": ready.device,
        "dtype": ready.identity.dtype,
        "kernels": ready.kernels,
        "backends": ready.backends,
        "weights": "lossless" if ready.lossless else "dense",
        "weight_bytes": ready.weight_bytes,
        "images": bool(ready.vision),
        "running": load.running,
        "waiting": load.waiting,
        "step_tokens": ready.step_tokens,
        "page_size": ready.page_size,
        "pages": ready.pages,
        "pages_leased": load.pages_leased,
        "pages_cached": load.pages_cached,
        "tiers": list(ready.tiers),
        "tiers_down": load.tiers_down,
        "host_pages": load.host_pages,
        "host_pages_cached": load.host_pages_cached,
        "saves": load.saves,
        "prefilled_tokens": load.prefilled_tokens,
        "generated_tokens": load.generated_tokens,
        "received_pages": load.received_pages,
        "encoded_images": load.encoded_images,
    }
