"""Serves the dashboard: one page that holds no data, and the figures that it polls for."""

import asyncio
import base64
import hashlib
from collections.abc import AsyncIterator
from importlib.resources import files
from typing import Any

from aiohttp import web

from splitfire.gateway.http.auth import json_response
from splitfire.gateway.http.request_log import KEY
from splitfire.gateway.metrics.departures import RecentDepartures
from splitfire.gateway.metrics.window import TICK_S, RecentWindow
from splitfire.gateway.service import Gateway
from splitfire.vision.files import MAX_BYTES

PAGE_PATH = "/dashboard"
DATA_PATH = "/dashboard/data"
# The scripts share one scope, and the last starts the page.
_SCRIPTS = ("figures.js", "images.js", "trial.js", "page.js")


class Dashboard:
    """Handles the dashboard's two routes.

    The style and the script are inlined in the page, so that only one route has to be open without a key.
    """

    def __init__(self, gateway: Gateway) -> None:
        self._gateway = gateway
        self._recent = RecentWindow(gateway.metrics.counters)
        self._departures = RecentDepartures(gateway.fleet)
        page = _read_asset("page.html")
        style = _read_asset("page.css")
        script = "\n".join(map(_read_asset, _SCRIPTS))
        page = page.replace("<style></style>", f"<style>{style}</style>")
        self._page = page.replace("<script></script>", f"<script>{script}</script>").encode()
        policy = (
            f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; connect-src 'self'; "
            "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'"
        )
        self._headers = {
            "Content-Type": "text/html; charset=utf-8",
            "Content-Security-Policy": policy,
            "X-Content-Type-Options": "nosniff",
            "Referrer-Policy": "no-referrer",
            "Cache-Control": "no-cache",
        }

    async def page(self, request: web.Request) -> web.Response:
        return web.Response(body=self._page, headers=self._headers)

    async def data(self, request: web.Request) -> web.Response:
        """Return the figures that the caller's key may see."""
        gateway = self._gateway
        viewer = request[KEY]
        data: dict[str, Any] = gateway.status(viewer) | {
            "key": viewer.name if viewer.secret else None,
            "max_image_bytes": MAX_BYTES,
            "healthy": gateway.fleet.healthy,
            "stopping": gateway.fleet.leaving or gateway.fleet.closing,
            "misses": [
                {"time": record.time, "id": record.id, "key": record.key, "miss": record.cache_miss}
                for record in gateway.usage_by_key.misses(viewer)
            ],
        }
        data["statuses"] = {name: dict(gateway.usage_by_key.statuses[name]) for name in data["usage"]}
        if viewer.sees_all:
            data["recent"] = self._recent.figures()
            data["open"] = gateway.fleet.open_requests
            data["departed"] = self._departures.rows()
        response = json_response(data)
        response.headers["Cache-Control"] = "no-store"
        return response

    async def run_ticks(self, app: web.Application) -> AsyncIterator[None]:
        """Advance the recent figures for as long as the app runs. This is an aiohttp cleanup context."""

        async def tick() -> None:
            while True:
                await asyncio.sleep(TICK_S)
                self._recent.tick()
                self._departures.observe()

        task = asyncio.create_task(tick())
        yield
        task.cancel()


def _read_asset(name: str) -> str:
    return (files(__package__) / "page" / name).read_text("utf-8")


def _digest(source: str) -> str:
    """Return the Content-Security-Policy source that allows one inline script or style."""
    digest = hashlib.sha256(source.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
