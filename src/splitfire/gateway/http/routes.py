"""The HTTP routes: builds the application, and passes each request between its API and the gateway."""

import asyncio
import dataclasses
import time
from collections.abc import AsyncIterator, Callable
from functools import partial
from typing import NamedTuple

import msgspec
from aiohttp import web
from aiohttp.typedefs import Handler

from splitfire.api.body import convert, decode_for
from splitfire.api.chat import ChatExchange, read_conversation
from splitfire.api.completions import CompletionsExchange
from splitfire.api.exchange import Exchange, Json
from splitfire.api.images import with_images
from splitfire.api.job import Job, Options
from splitfire.api.messages import request as messages
from splitfire.api.messages.exchange import MessagesExchange
from splitfire.api.responses.exchange import ResponsesExchange
from splitfire.errors import RequestError
from splitfire.gateway.http import hopeless
from splitfire.gateway.http.auth import METRICS_PATH, auth_middleware, json_response
from splitfire.gateway.http.dashboard import DATA_PATH, PAGE_PATH, Dashboard
from splitfire.gateway.http.intake import Intake
from splitfire.gateway.http.join import JoinHandler
from splitfire.gateway.http.limits import LIMITS, HttpLimits
from splitfire.gateway.http.request_log import KEY, TRACE, request_log
from splitfire.gateway.http.streaming import stream
from splitfire.gateway.keys.api_keys import ApiKey
from splitfire.gateway.keys.quotas import Ticket
from splitfire.gateway.requests.images import images_to_fetch
from splitfire.gateway.requests.prepare import leading_ids, tokenize
from splitfire.gateway.service import Gateway
from splitfire.protocol.messages import JOIN_PATH
from splitfire.text.conversation import Conversation
from splitfire.text.image_parts import ImagePart

_READ_BUFFER_BYTES = 1 << 16  # aiohttp stops reading a body that waits for room when it holds twice this much.
_APIS: dict[str, type[Exchange]] = {
    "/v1/chat/completions": ChatExchange,
    "/v1/completions": CompletionsExchange,
    "/v1/responses": ResponsesExchange,
    "/v1/messages": MessagesExchange,
}


class _TokenizeBody(msgspec.Struct):
    prompt: str
    add_special_tokens: bool = True


class _Counting(NamedTuple):
    """A request that asks only for its prompt's tokens."""

    job: Job
    describe: Callable[[list[int]], Json]  # makes the reply from those tokens


def build_app(
    gateway: Gateway, join_handler: JoinHandler | None = None, limits: HttpLimits | None = None
) -> web.Application:
    """Build the HTTP application. With `join_handler`, workers can join through the same port."""
    open_paths = {"/", "/health", "/health/ready", "/health/live", PAGE_PATH}
    if join_handler:
        open_paths.add(JOIN_PATH)  # A worker proves that it has the fleet's secret, and needs no API key.
    middlewares = [request_log(gateway, _APIS), auth_middleware(gateway, open_paths)]
    handler_args = {"auto_decompress": False, "read_bufsize": _READ_BUFFER_BYTES}
    app = web.Application(middlewares=middlewares, handler_args=handler_args)
    app[LIMITS] = limits or HttpLimits()
    routes = _Routes(gateway, Intake(gateway.pools, app[LIMITS]))
    dashboard = Dashboard(gateway)
    app.cleanup_ctx.append(dashboard.run_ticks)
    app.cleanup_ctx.append(partial(_run_ticks, gateway))
    if join_handler:
        app.router.add_get(JOIN_PATH, join_handler.handle, allow_head=False)
    app.add_routes(
        [
            *(web.post(path, routes.generate(api)) for path, api in _APIS.items()),
            web.post("/v1/messages/count_tokens", routes.count_tokens),
            web.get("/v1/models", routes.models),
            web.get("/v1/models/{name:.+}", routes.model),
            web.post("/tokenize", routes.tokenize),
            web.get("/health", routes.health),
            web.get("/health/ready", routes.health),
            web.get("/health/live", routes.live),
            web.get("/status", routes.status),
            web.get(METRICS_PATH, routes.metrics),
            web.get("/", routes.home),
            web.get(PAGE_PATH, dashboard.page),
            web.get(DATA_PATH, dashboard.data),
        ]
    )
    return app


async def _run_ticks(gateway: Gateway, app: web.Application) -> AsyncIterator[None]:
    """Do the gateway's periodic work for as long as the app runs. This is an aiohttp cleanup context."""
    task = asyncio.create_task(gateway.keep_ticking())
    yield
    task.cancel()
    await gateway.close()


class _Routes:
    def __init__(self, gateway: Gateway, intake: Intake) -> None:
        self._gateway = gateway
        self._intake = intake
        self._created = int(time.time())

    def _model_card(self, name: str) -> Json:
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "splitfire",
            "max_model_len": self._gateway.context,
            # Clients look for this where OpenRouter has it.
            "architecture": {"input_modalities": ["text", "image"] if self._gateway.reads_images else ["text"]},
        }

    def generate(self, api: type[Exchange]) -> Handler:
        """Return the handler for one API's generation route."""
        return partial(self._generate, api=api)

    async def count_tokens(self, request: web.Request) -> web.Response:
        return await self._count(request, self._read_count_tokens)

    async def models(self, request: web.Request) -> web.Response:
        return json_response({"object": "list", "data": list(map(self._model_card, self._gateway.names))})

    async def model(self, request: web.Request) -> web.Response:
        name = request.match_info["name"]
        self._check_model(name)
        return json_response(self._model_card(name))

    async def tokenize(self, request: web.Request) -> web.Response:
        return await self._count(request, self._read_tokenize)

    async def health(self, request: web.Request) -> web.Response:
        self._gateway.fleet.check_ready()
        return json_response({"status": "ok"})

    async def live(self, request: web.Request) -> web.Response:
        """Answer whatever the fleet's state, since restarting the gateway would not bring back a worker."""
        return json_response({"status": "ok"})

    async def home(self, request: web.Request) -> web.Response:
        # The address is relative, so that it also works behind a proxy that adds a prefix to paths.
        return web.Response(status=302, headers={"Location": PAGE_PATH.removeprefix("/")})

    async def status(self, request: web.Request) -> web.Response:
        return json_response(self._gateway.status(request[KEY]))

    async def metrics(self, request: web.Request) -> web.Response:
        key = request[KEY]
        if not key.sees_all and not key.options.metrics_only:
            message = "The metrics cover every key, so they need the one named operator, or one marked metrics-only."
            raise RequestError(message, code="permission_denied", status=403)
        content_type = "text/plain; version=0.0.4; charset=utf-8"
        body = await self._gateway.metrics.render()
        return web.Response(body=body, headers={"Content-Type": content_type})

    async def _generate(self, request: web.Request, api: type[Exchange]) -> web.StreamResponse:
        await self._gateway.quotas.wait_for_news(request[KEY])
        with self._intake.open(request), self._gateway.quotas.open(request[KEY]) as ticket:
            return await self._answer(request, api, ticket)

    async def _answer(self, request: web.Request, api: type[Exchange], ticket: Ticket) -> web.StreamResponse:
        read_exchange = partial(self._read_exchange, request, api)
        async with self._intake.read(request) as body:
            exchange, generation = await self._gateway.read_and_prepare(
                lambda: decode_for(read_exchange, body.take()), body.size, request[KEY].tenant, request.headers
            )
        self._gateway.quotas.start(request[KEY], ticket, generation)
        # When the client leaves, this handler is cancelled, and leaving the block aborts the job.
        with self._intake.hold_images(request, generation.image_bytes), generation:
            exchange.progress = generation
            request[TRACE].generation = generation
            if exchange.stream:
                return await stream(request, exchange, generation)
            return json_response(exchange.whole(await generation.read_all()))

    async def _count(self, request: web.Request, read: Callable[[ApiKey, Json], _Counting]) -> web.Response:
        """Answer a route that tokenises. One thread reads the body and replies, unless there are images to fetch."""
        key = request[KEY]
        with self._intake.open(request):
            async with self._intake.read(request) as body:

                def read_and_try() -> tuple[_Counting, Json | None]:
                    counting = decode_for(partial(read, key), body.take())
                    return counting, None if images_to_fetch(counting.job) else self._reply(counting)

                run = partial(self._gateway.pools.for_body(body.size).run, key.name, key.options.weight)
                counting, reply = await run(read_and_try)
                if reply is None:
                    await self._gateway.fetch_images(counting.job)
                    return json_response(await run(partial(self._reply, counting)))
        return json_response(reply)

    def _read_exchange(self, request: web.Request, api: type[Exchange], body: Json) -> Exchange:
        """Read a request. Its reply will carry the name that it asks for, or else the model's main name."""
        images: tuple[ImagePart, ...] = ()
        if api is CompletionsExchange:
            hopeless.refuse_long_ids(body, self._gateway.context)
        else:
            hopeless.refuse_many_messages(body, "input" if api is ResponsesExchange else "messages")
            body, images = self._gateway.take_images(body)
        names = self._gateway.names
        asked = body.get("model")
        exchange = api(body, asked if asked in names else names[0])
        exchange.job = _bound_to_key(with_images(exchange.job, images), request[KEY])
        request[TRACE].id = exchange.id
        self._check_model(exchange.model)
        hopeless.refuse_long_text(exchange.job.prompts, self._gateway.model.tokenizer)
        return exchange

    def _read_tokenize(self, key: ApiKey, body: Json) -> _Counting:
        self._check_model(body.get("model"))
        describe = partial(self._describe_tokens, with_texts=bool(body.get("return_token_strs")))
        if "messages" not in body:
            params = convert(body, _TokenizeBody)
            return _Counting(Job([params.prompt], Options(add_special_tokens=params.add_special_tokens)), describe)
        hopeless.refuse_many_messages(body)
        body, images = self._gateway.take_images(body)
        job = Job([read_conversation(body)], convert(body, Options))
        return _Counting(_bound_to_key(with_images(job, images), key), describe)

    def _read_count_tokens(self, key: ApiKey, body: Json) -> _Counting:
        hopeless.refuse_many_messages(body)
        body, images = self._gateway.take_images(body)
        params, job = messages.read_request(body)
        self._check_model(params.model)
        return _Counting(_bound_to_key(with_images(job, images), key), lambda tokens: {"input_tokens": len(tokens)})

    def _reply(self, counting: _Counting) -> Json:
        model = self._gateway.model
        (prompt,) = counting.job.prompts
        options = counting.job.options
        if isinstance(prompt, str):
            return counting.describe(model.tokenizer.encode(prompt, add_bos=bool(options.add_special_tokens)))
        assert isinstance(prompt, Conversation)
        hopeless.refuse_long_text([prompt], model.tokenizer)
        tokens = tokenize(prompt, model, options.cache_salt, self._gateway.image_reader)
        return counting.describe(leading_ids(options, model) + tokens)

    def _describe_tokens(self, tokens: list[int], *, with_texts: bool) -> Json:
        reply: Json = {"count": len(tokens), "max_model_len": self._gateway.context, "tokens": tokens}
        if with_texts:
            tokenizer = self._gateway.model.tokenizer
            reply["token_strs"] = [tokenizer.piece(token).decode(errors="replace") for token in tokens]
        return reply

    def _check_model(self, name: object) -> None:
        if name and name not in self._gateway.names:
            served = ", ".join(map(repr, self._gateway.names))
            message = f"The model {str(name)[:100]!r} does not exist here: this server has {served}."
            raise RequestError(message, param="model", code="model_not_found", status=404)


def _bound_to_key(job: Job, key: ApiKey) -> Job:
    """Return the job with the API key as its tenant, and with its cache salt bound to that key.

    Everything that the gateway or a worker remembers of a prompt is stored under that salt, so keys share nothing.
    """
    # Some APIs' options are their whole typed body, whose images would stay in memory until the answer ended.
    options = Options(**{name: getattr(job.options, name) for name in Options.__struct_fields__})
    options.cache_salt = key.salt(options.cache_salt)
    return dataclasses.replace(job, options=options, tenant=key.tenant)
