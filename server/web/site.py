"""The pages that a server serves. They only read, and however many are open they take a small share of its time."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from typing import NamedTuple

import uvicorn
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Route

from brigand.common.errors import BrigandError, NotFoundError
from brigand.report.pages import experiment_page, render
from brigand.server.identity import Identity
from brigand.server.rpc.control_service import ControlService
from brigand.server.storage.committer import GroupCommitter
from brigand.server.web.auth import AuthMiddleware
from brigand.server.web.call_metrics import Calls
from brigand.server.web.listener import HttpListener
from brigand.server.web.metrics import Metrics

ROWS_LISTED = 200
PAGES_KEPT = 16
# A prior service that hangs must not hold up every page.
FAMILIES_PATIENCE_S = 2.0
# A page is served again for this many times as long as it took to make, within these limits.
REST_RATIO = 40
LEAST_REST_S, MOST_REST_S = 1.0, 60.0


class _Kept(NamedTuple):
    page: bytes
    until: float


class Site:
    def __init__(self, control: ControlService, committer: GroupCommitter, calls: Mapping[str, Calls]) -> None:
        self._control, self._experiments, self._metrics = control, committer.experiments, Metrics(committer, calls)
        self._kept: dict[tuple[str, str], _Kept] = {}
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, listener: HttpListener, url: str, identity: Identity) -> None:
        """Until cancelled."""
        app = Starlette(
            routes=[Route("/", self._listing), Route("/experiment", self._experiment), Route("/metrics", self._scrape)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=AuthMiddleware(listener, url, identity))],
            exception_handlers={BrigandError: _apology},
        )
        config = uvicorn.Config(
            app,
            ssl_certfile=identity.certificate if listener.locked else None,
            ssl_keyfile=identity.key if listener.locked else None,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            # It would hold the secret, which a first visit has in its address.
            access_log=False,
            server_header=False,
        )
        server = uvicorn.Server(config)
        try:
            await server.serve([listener.socket])
        finally:
            # Requests under way are cut off, as calls are: a browser must not hold up the server's exit.
            for listener in getattr(server, "servers", ()):
                listener.close()
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.gather(*server.server_state.tasks)

    async def _scrape(self, _: Request) -> Response:
        return Response(self._metrics.exposition(), media_type=CONTENT_TYPE_LATEST)

    async def _listing(self, request: Request) -> Response:
        return await self._recent(self._listing_page, request.query_params.get("after", ""))

    async def _experiment(self, request: Request) -> Response:
        return await self._recent(self._experiment_page, request.query_params.get("name", ""))

    async def _listing_page(self, after: str) -> str:
        entries = (await self._experiments.listing(after, ROWS_LISTED + 1)).entries
        families = None
        with suppress(TimeoutError):
            families = await asyncio.wait_for(self._control.families(), FAMILIES_PATIENCE_S)
        return await asyncio.to_thread(
            render,
            "listing.html",
            served=True,
            polls=True,
            experiments=entries,
            stored=len(self._experiments),
            families=families,
            most=ROWS_LISTED,
        )

    async def _experiment_page(self, name: str) -> str:
        return await asyncio.to_thread(experiment_page, await self._control.result(name, details=True), served=True)

    async def _recent(self, make: Callable[[str], Awaitable[str]], subject: str) -> Response:
        key = make.__name__, subject
        async with self._one_at_a_time:
            if key not in self._kept or self._kept[key].until < time.monotonic():
                self._kept.pop(key, None)
                # Processor time, since waiting for the disk or a prior service costs the fleet nothing.
                started = time.process_time()
                page = (await make(subject)).encode()
                rest = min(max(REST_RATIO * (time.process_time() - started), LEAST_REST_S), MOST_REST_S)
                self._kept[key] = _Kept(page, time.monotonic() + rest)
                if len(self._kept) > PAGES_KEPT:
                    del self._kept[next(iter(self._kept))]
            return HTMLResponse(self._kept[key].page)


def _apology(_: Request, error: Exception) -> Response:
    """It polls, so the page of an experiment that is yet to be created turns into it."""
    page = render("apology.html", served=True, polls=True, error=error)
    return HTMLResponse(page, 404 if isinstance(error, NotFoundError) else 503)
