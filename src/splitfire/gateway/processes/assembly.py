"""Builds one gateway process's service and HTTP server from the settings."""

from dataclasses import replace
from pathlib import Path

from splitfire.gateway.fleet.fleet import Fleet
from splitfire.gateway.front import GatewaySettings
from splitfire.gateway.http.join import JoinHandler
from splitfire.gateway.http.routes import build_app
from splitfire.gateway.http.server import HttpServer
from splitfire.gateway.http.tracing import export_spans
from splitfire.gateway.keys.api_keys import ApiKeys
from splitfire.gateway.service import Gateway
from splitfire.sizes import cdiv
from splitfire.text.model import TextModel


def assemble(settings: GatewaySettings, folder: Path, keys: ApiKeys, *, is_main: bool) -> HttpServer:
    limits = settings.limits
    if limits.requests:
        limits = replace(limits, requests=cdiv(limits.requests, settings.processes))
    fleet = Fleet(limits)
    main_name, *other_names = settings.names
    model = TextModel(folder, token_reuse=settings.token_reuse, images=settings.images)
    gateway = Gateway(main_name, model, fleet, keys, other_names, settings.media_hosts)
    join_handler = None
    if not settings.starts_workers:
        join_handler = JoinHandler(fleet, folder, settings.secret or "", settings.processes)
    elif not is_main:  # The workers that the main process has started join this one on its private port.
        join_handler = JoinHandler(fleet, None, settings.secret or "")
    app = build_app(gateway, join_handler)
    export_spans(app, settings.traces_endpoint)
    return HttpServer(gateway, app, settings.certificate)
