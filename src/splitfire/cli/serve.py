"""Implements `splitfire serve`, which runs a gateway and its workers on this machine."""

import asyncio
import secrets
from typing import Annotated

from typer import Option

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.fleet.fleet import Limits
from splitfire.gateway.fleet.supervisor import Supervisor
from splitfire.gateway.front import Front, GatewaySettings
from splitfire.gateway.http.logs import log_can_fill
from splitfire.gateway.options import tier_options, with_ranks, worker_options
from splitfire.protocol.messages import Role, WorkerInfo, WorkerOptions
from splitfire.tls import read_certificate


def _count(about: str) -> object:
    return Option(min=1, max=256, metavar="N", help=about)


def serve(
    model: flags.Model,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    api_key: flags.ApiKey = None,
    key_file: flags.KeyFile = None,
    name: flags.Name = None,
    context: flags.Context = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    kv_dtype: flags.KvDtype = "auto",
    kv_memory: flags.KvMemory = None,
    workers: Annotated[int | None, _count("Workers that both prefill and decode. Default: 1.")] = None,
    prefill: Annotated[int | None, _count("Workers that prefill prompts for the --decode workers.")] = None,
    decode: Annotated[int | None, _count("Workers that decode what the --prefill workers computed.")] = None,
    role: Annotated[str, Option(help="both, or auto: the --workers move between prefill and decode.")] = "both",
    transport: flags.Transport = "auto",
    host_cache: flags.HostCache = None,
    disk_cache: flags.DiskCache = None,
    disk_cache_size: flags.DiskCacheSize = None,
    mooncake_store: flags.MooncakeStore = None,
    mooncake_memory: flags.MooncakeMemory = None,
    mooncake_ssd: flags.MooncakeSsd = None,
    speculate: flags.Speculate = "auto",
    draft: flags.Draft = None,
    weights: flags.Weights = "auto",
    step_tokens: flags.StepTokens = None,
    tp: flags.Tp = None,
    pp: flags.Pp = None,
    ep: flags.Ep = None,
    dp: flags.Dp = None,
    ray: flags.Ray = None,
    max_requests: flags.MaxRequests = None,
    drain_seconds: flags.DrainSeconds = 30,
    drain_delay_seconds: flags.DrainDelaySeconds = 0,
    gateway_processes: flags.GatewayProcesses = 1,
    ssl_certfile: flags.SslCertfile = None,
    ssl_keyfile: flags.SslKeyfile = None,
    otlp_traces_endpoint: flags.OtlpTracesEndpoint = None,
    token_reuse: flags.TokenReuse = True,
    language_model_only: flags.LanguageModelOnly = False,
    allowed_media_domains: flags.AllowedMediaDomains = None,
) -> None:
    """Serve a model over OpenAI's and Anthropic's APIs, with workers on this machine."""
    tiers = tier_options(host_cache, disk_cache, disk_cache_size, mooncake_store, mooncake_memory, mooncake_ssd)
    options = worker_options(
        device=device,
        dtype=dtype,
        context=context,
        kv_memory=kv_memory,
        speculate=speculate,
        draft=draft,
        step_tokens=step_tokens,
        transport=transport,
        tiers=tiers,
        weights=weights,
        kv_dtype=kv_dtype,
        language_model_only=language_model_only,
    )
    options = with_ranks(options, tp=tp, pp=pp, ep=ep, dp=dp, ray=ray)
    roles = _roles(workers, prefill, decode, role)
    api_key = flags.server_secret("--api-key", api_key)
    flags.check_not_blank("--key-file", key_file)
    settings = GatewaySettings(
        names=flags.model_names(name, model),
        limits=Limits(max_requests, drain_seconds, drain_delay_seconds),
        token_reuse=token_reuse,
        processes=gateway_processes,
        certificate=read_certificate(ssl_certfile, ssl_keyfile),
        traces_endpoint=otlp_traces_endpoint,
        secret=secrets.token_hex() if gateway_processes > 1 else None,
        starts_workers=True,
        images=not language_model_only,
        media_hosts=flags.media_hosts(allowed_media_domains),
    )
    front = Front(settings, host, port, api_key, key_file)
    _run(front, model, options, roles, auto_role=role == "auto")


def _run(front: Front, model: str, options: WorkerOptions, roles: list[Role], *, auto_role: bool) -> None:
    other_ports = [ports.private.getsockname()[1] for ports in front.ports[1:] if ports.private]
    info = WorkerInfo(secret=front.settings.secret, auto_role=auto_role, other_gateway_ports=other_ports)
    supervisor = Supervisor(roles, relay_logs=log_can_fill(), info=info)
    try:
        from splitfire.checkpoint.hub import locate
        from splitfire.gateway.processes.primary import run_gateway
        from splitfire.gateway.service import Gateway, start_message

        async def start_workers(gateway: Gateway) -> asyncio.Event:
            await supervisor.start(gateway.fleet, start_message(gateway.model, options))
            return supervisor.gave_up

        run_gateway(front, locate(model, options.draft), start_workers)
    finally:
        supervisor.stop()
    if supervisor.failure:
        raise SplitfireError(supervisor.failure)


def _roles(workers: int | None, prefill: int | None, decode: int | None, role: str) -> list[Role]:
    """Return the role of each worker to start."""
    if role not in ("both", "auto"):
        raise SplitfireError(
            f"--role {role!r} does not go with serve: use both or auto, or give --prefill and --decode"
        )
    if role == "auto" and (prefill or decode):
        raise SplitfireError("--role auto does not go with --prefill and --decode: give --workers instead")
    if workers and (prefill or decode):
        raise SplitfireError("--workers does not go with --prefill and --decode: give one or the others")
    if bool(prefill) != bool(decode):
        raise SplitfireError("--prefill and --decode go together: give both, or use --workers")
    counts: dict[Role, int] = {"both": workers or 1}
    if prefill and decode:
        counts = {"prefill": prefill, "decode": decode}
    return [role for role, count in counts.items() for _ in range(count)]
