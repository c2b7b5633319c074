"""Implements `splitfire gateway`, which serves the APIs for workers that are started separately."""

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.fleet.fleet import Limits
from splitfire.gateway.front import Front, GatewaySettings
from splitfire.sockets import is_loopback
from splitfire.tls import read_certificate


def gateway(
    model: flags.Model,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    api_key: flags.ApiKey = None,
    key_file: flags.KeyFile = None,
    secret: flags.Secret = None,
    name: flags.Name = None,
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
    """Serve the APIs for workers that join from any machine. It needs no GPU, and downloads no weights."""
    api_key = flags.server_secret("--api-key", api_key)
    flags.check_not_blank("--key-file", key_file)
    secret = flags.server_secret("--secret", secret)
    if secret is None and (api_key or key_file or not is_loopback(host)):
        if api_key:
            flag = "--api-key"
        elif key_file:
            flag = "--key-file"
        else:
            flag = f"--host {host}"
        raise SplitfireError(
            f"{flag} needs --secret (or SPLITFIRE_SECRET) too: "
            "without one, anyone who reaches the port could join as a worker and read prompts"
        )
    settings = GatewaySettings(
        names=flags.model_names(name, model),
        limits=Limits(max_requests, drain_seconds, drain_delay_seconds),
        token_reuse=token_reuse,
        processes=gateway_processes,
        certificate=read_certificate(ssl_certfile, ssl_keyfile),
        traces_endpoint=otlp_traces_endpoint,
        secret=secret,
        starts_workers=False,
        images=not language_model_only,
        media_hosts=flags.media_hosts(allowed_media_domains),
    )
    front = Front(settings, host, port, api_key, key_file)

    from splitfire.checkpoint.hub import locate_text
    from splitfire.gateway.processes.primary import run_gateway

    run_gateway(front, locate_text(model))
