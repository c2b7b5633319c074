"""`splitfire gateway`."""

import asyncio

from splitfire.cli import flags
from splitfire.errors import SplitfireError
from splitfire.gateway.fleet import Fleet, Limits
from splitfire.sockets import bind, is_loopback


def gateway(
    model: flags.Model,
    host: flags.Host = "127.0.0.1",
    port: flags.Port = 8000,
    api_key: flags.ApiKey = None,
    secret: flags.Secret = None,
    name: flags.Name = None,
    max_requests: flags.MaxRequests = None,
    drain_seconds: flags.DrainSeconds = 30,
    token_reuse: flags.TokenReuse = True,
) -> None:
    """Serve the APIs for workers that join from any machine. It needs no GPU, and downloads no weights."""
    flags.check_not_blank("--api-key", api_key)
    flags.check_not_blank("--secret", secret)
    if secret is None and (api_key or not is_loopback(host)):
        raise SplitfireError(
            f"{'--api-key' if api_key else f'--host {host}'} needs --secret (or SPLITFIRE_SECRET) too: "
            "without one, anyone who reaches the port could join as a worker and read prompts"
        )
    listener = bind(host, port)
    import uvloop

    from splitfire.checkpoint.hub import locate_text
    from splitfire.gateway.door import Door
    from splitfire.gateway.routes import build_app
    from splitfire.gateway.server import run_server
    from splitfire.gateway.service import Gateway
    from splitfire.text.model import TextModel

    text_model = TextModel(locate_text(model), token_reuse=token_reuse)
    service = Gateway(name or model, text_model, Fleet(Limits(max_requests, drain_seconds)))
    app = build_app(service, api_key, Door(service.fleet, text_model.folder, secret or ""))
    uvloop.run(run_server(service, app, listener, asyncio.Event()))
