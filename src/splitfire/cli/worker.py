"""Implements `splitfire worker`, which runs a model for gateways that are started separately."""

import logging
import os
import secrets
import socket
import sys
from typing import Annotated, cast, get_args

from msgspec.structs import replace
from typer import Option

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.options import tier_options, with_ranks, worker_options
from splitfire.gc_freeze import importing
from splitfire.protocol.messages import Role, WorkerInfo
from splitfire.sockets import bind, is_loopback, parse_address
from splitfire.tls import client_context, peer_tls, read_certificate
from splitfire.worker.dial import Addresses, GatewayAddress
from splitfire.worker.probes import Probes
from splitfire.worker.timings import StartupTimings

log = logging.getLogger(__name__)


def worker(
    model: flags.Model,
    join: Annotated[
        list[str], Option(metavar="GATEWAY", help="A gateway's HOST:PORT or https://HOST:PORT. Repeat it for more.")
    ],
    role: Annotated[str, Option(help="prefill, decode, both, or auto to follow the load.")] = "both",
    secret: flags.Secret = None,
    host: Annotated[
        str | None, Option(help="The address to serve KV to other workers on. Default: the one that faces the gateway.")
    ] = None,
    port: Annotated[int, Option(min=0, max=65535, help="The port to serve KV on. 0 picks a free port.")] = 0,
    probe_port: Annotated[
        int | None, Option(min=1, max=65535, metavar="PORT", help="Answer /health/live and /health/ready there.")
    ] = None,
    ssl_ca_certs: Annotated[
        str | None, Option(metavar="FILE", help="The authority that signs the gateways' and workers' certificates.")
    ] = None,
    ssl_certfile: flags.SslCertfile = None,
    ssl_keyfile: flags.SslKeyfile = None,
    context: flags.Context = None,
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    kv_dtype: flags.KvDtype = "auto",
    kv_memory: flags.KvMemory = None,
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
    language_model_only: flags.LanguageModelOnly = False,
) -> None:
    """Run a model for gateways. SIGTERM moves its requests to other workers, and then it leaves."""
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
    if role not in (*get_args(Role), "auto"):
        raise SplitfireError(f"--role {role!r} is unknown: use prefill, decode, both or auto")
    gateways = _gateway_addresses(join, ssl_ca_certs)
    certificate = read_certificate(ssl_certfile, ssl_keyfile)
    if certificate:
        peer_tls(certificate, ssl_ca_certs)  # so that a mistake shows before the model loads
    _check_encryption(gateways, ssl_ca_certs, has_certificate=bool(certificate))
    secret = flags.server_secret("--secret", secret)
    hosts = [host or "127.0.0.1", *(gateway.host for gateway in gateways)]
    if secret is None and not all(map(is_loopback, hosts)):
        raise SplitfireError("links beyond loopback need --secret (or SPLITFIRE_SECRET), the same as the gateway's")
    bind(host or "127.0.0.1", port).close()  # try the port now, so that a busy port is reported before the model loads
    probes = Probes()
    if probe_port:
        probes.listen(host or "0.0.0.0", probe_port)
    timings = StartupTimings()

    with importing():
        from splitfire.checkpoint.hub import locate
        from splitfire.gateway.service import start_message
        from splitfire.text.model import TextModel
        from splitfire.worker.join import run_worker

    timings.end("imports")
    start = start_message(TextModel(locate(model, options.draft), images=options.images), options)
    timings.end("finding the model")
    worker_id = f"{socket.gethostname()}-{secrets.token_hex(3)}"
    first_role = "both" if role == "auto" else cast(Role, role)
    info = WorkerInfo(worker_id, first_role, secret=secret or "", auto_role=role == "auto")
    run_worker(replace(start, info=info), Addresses(gateways, host, port, certificate, ssl_ca_certs), probes, timings)
    sys.stderr.flush()
    os._exit(0)  # exit without waiting for threads, which may be stuck in a grammar or on the device


def _gateway_addresses(joins: list[str], ca_file: str | None) -> list[GatewayAddress]:
    """Parse the values of --join, each of which may list several gateways with commas between them."""
    addresses = []
    for text in ",".join(joins).replace(",", " ").split() or [""]:
        scheme, _, rest = text.partition("://")
        uses_tls = scheme.lower() == "https"
        host, port = parse_address(rest, "--join", 443) if uses_tls else parse_address(text, "--join", 8000)
        addresses.append(GatewayAddress(host, port, uses_tls, ca_file))
    return list(dict.fromkeys(addresses))


def _check_encryption(gateways: list[GatewayAddress], ca_file: str | None, *, has_certificate: bool) -> None:
    """Make sure that no link is left unencrypted without the operator's knowledge."""
    plain = [gateway for gateway in gateways if not gateway.tls]
    if ca_file is not None:
        client_context(ca_file)
        if plain:
            log.warning("The link to %s is not encrypted: give --join https://%s for that", plain[0], plain[0])
    if len(plain) < len(gateways) and not has_certificate:
        log.warning("The links to other workers carry prompts, and are not encrypted: give --ssl-certfile for that")
