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
from brigand.server.web.call_metrics import MethodStats
from brigand.server.web.listener import HttpListener
from brigand.server.web.metrics import Metrics

ROWS_LISTED = 200
PAGES_CACHED = 16
# A prior service that hangs must not hold up every page.
FAMILIES_TIMEOUT_S = 2.0
# A page is served again for this many times as long as it took to make, within these limits.
CACHE_RATIO = 40
LEAST_CACHE_S, MOST_CACHE_S = 1.0, 60.0


class _CachedPage(NamedTuple):
    page: bytes
    until: float


class Site:
    def __init__(self, control: ControlService, committer: GroupCommitter, calls: Mapping[str, MethodStats]) -> None:
        self._control, self._experiments, self._metrics = control, committer.experiments, Metrics(committer, calls)
        self._cache: dict[tuple[str, str], _CachedPage] = {}
        self._one_at_a_time = asyncio.Lock()

    async def serve(self, listener: HttpListener, url: str, identity: Identity) -> None:
        """Until cancelled."""
        app = Starlette(
            routes=[Route("/", self._listing), Route("/experiment", self._experiment), Route("/metrics", self._scrape)],
            middleware=[Middleware(BaseHTTPMiddleware, dispatch=AuthMiddleware(listener, url, identity))],
            exception_handlers={BrigandError: _error_page},
        )
        config = uvicorn.Config(
            app,
            ssl_certfile=identity.certificate if listener.secured else None,
            ssl_keyfile=identity.key if listener.secured else None,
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
        return await self._cached(self._listing_page, request.query_params.get("after", ""))

    async def _experiment(self, request: Request) -> Response:
        return await self._cached(self._experiment_page, request.query_params.get("name", ""))

    async def _listing_page(self, after: str) -> str:
        entries = (await self._experiments.listing(after, ROWS_LISTED + 1)).entries
        families = None
        with suppress(TimeoutError):
            families = await asyncio.wait_for(self._control.families(), FAMILIES_TIMEOUT_S)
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

    async def _cached(self, make: Callable[[str], Awaitable[str]], subject: str) -> Response:
        key = make.__name__, subject
        async with self._one_at_a_time:
            if key not in self._cache or self._cache[key].until < time.monotonic():
                self._cache.pop(key, None)
                # Processor time, since waiting for the disk or a prior service costs the fleet nothing.
                started = time.process_time()
                page = (await make(subject)).encode()
                lifetime = min(max(CACHE_RATIO * (time.process_time() - started), LEAST_CACHE_S), MOST_CACHE_S)
                self._cache[key] = _CachedPage(page, time.monotonic() + lifetime)
                if len(self._cache) > PAGES_CACHED:
                    del self._cache[next(iter(self._cache))]
            return HTMLResponse(self._cache[key].page)


def _error_page(_: Request, error: Exception) -> Response:
    """It polls, so the page of an experiment that is yet to be created turns into it."""
    page = render("error.html", served=True, polls=True, error=error)
    return HTMLResponse(page, 404 if isinstance(error, NotFoundError) else 503)
