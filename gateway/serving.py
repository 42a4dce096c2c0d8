"""Runs a gateway: its socket, its TLS, and its end."""

import asyncio
import ipaddress
import re
import signal
import socket
import ssl
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from brigand.agent.live.decision_log import writable
from brigand.common.errors import BrigandError, ConflictError, InputError
from brigand.common.rpc.urls import ServerUrl, agent_secret, resolve, split_address
from brigand.gateway.agents import AgentPool
from brigand.gateway.app import Gateway

MAX_HEADER_BYTES = 64 * 2**10
# How long a request may take to arrive, from its first byte to its last.
REQUEST_S = 30.0
REVIEW_S = 1.0
# How long requests that are under way may take once the gateway has been told to end.
DRAIN_S = 3
# Longer than load balancers keep an idle connection, so that they never send on one that is being closed.
KEEP_ALIVE_S = 620
# httptools skips the body of a request with this header, and Java's client offers HTTP/2 by it with every request.
_UPGRADE = re.compile(rb"\r\n(?i:upgrade):")


class BoundedRequests(HttpToolsProtocol):
    """httptools is several times as fast as h11, but waits for ever and holds headers of any length."""

    # Since the request began or the last one ended; None while a body is being read.
    _header_bytes: int | None = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._await_request()
        self._watch()

    def connection_lost(self, exc: Exception | None) -> None:
        self._watcher.cancel()
        super().connection_lost(exc)

    def _await_request(self) -> None:
        self._header_bytes, self._cut_off_at = 0, self.loop.time() + KEEP_ALIVE_S + REQUEST_S

    def _watch(self) -> None:
        """One timer for the connection, which costs less than one for each request."""
        if (left := self._cut_off_at - self.loop.time()) <= 0:
            self.transport.abort()
        else:
            self._watcher = self.loop.call_later(min(left, REQUEST_S), self._watch)

    def data_received(self, data: bytes | memoryview) -> None:
        self._cut_off_at = min(self._cut_off_at, self.loop.time() + REQUEST_S)
        if self._header_bytes is not None:
            self._header_bytes += len(data)
            data = _UPGRADE.sub(b"\r\nIgnored:", data)
        super().data_received(data)
        if (self._header_bytes or 0) > MAX_HEADER_BYTES and not self.transport.is_closing():
            self.send_400_response(f"The headers are larger than the limit of {MAX_HEADER_BYTES // 2**10} KiB.")

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._await_request()
        super().on_message_complete()


def http_server(app: ASGIApp, **tls: Any) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        http=BoundedRequests,
        lifespan="off",
        ws="none",
        log_config=None,
        log_level="error",
        access_log=False,
        server_header=False,
        proxy_headers=False,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=DRAIN_S,
        **tls,
    )
    return uvicorn.Server(config)


def listening(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError):
        raise ConflictError(f"cannot listen on {address}: it is in use, or is not this machine's") from None
    # Connections inherit it. Without it each answer's body would wait 40 ms for its headers to be acknowledged.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(
    server: ServerUrl,
    listen: str,
    *,
    certificate: Path | None,
    key: Path | None,
    insecure: bool,
    log: Path | None,
    state: Path | None,
    on_start: Callable[[str], object],
) -> None:
    """Until SIGTERM or SIGINT, after which it sends what it holds. `on_start` is given the gateway's URL."""
    if (certificate is None) != (key is None) or (insecure and certificate):
        raise InputError("give --certificate and --key together, and neither with --insecure")
    if certificate:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
        except OSError as error:
            raise InputError(
                f"{certificate} and {key} are not a PEM certificate and its unencrypted key: {error}"
            ) from None
    secret, pool = agent_secret(resolve(server).secret), AgentPool(server, log=log and writable(log), state=state)
    with listening(listen) as listener:
        host, port = listener.getsockname()[:2]
        loopback = ipaddress.ip_address(host).is_loopback
        if not (loopback or insecure or (certificate and secret)):
            lack = "the server has no secret, so anyone could call it" if certificate else "it needs TLS"
            raise InputError(
                f"other machines can reach {listen}, and {lack}; give --certificate and --key, with a server that "
                "has a secret, or --insecure if a proxy or a private network protects it"
            )
        gateway = Gateway(pool, secret, loopback=loopback)
        http = http_server(gateway, ssl_certfile=certificate, ssl_keyfile=key)
        # uvicorn raises the signal again once it has stopped, which must not end the process before the last flush.
        for ending in (signal.SIGTERM, signal.SIGINT):
            signal.signal(ending, http.handle_exit)
        on_start(f"{'https' if certificate else 'http'}://{listen.rpartition(':')[0]}:{port}")
        asyncio.run(_run(http, listener, gateway, pool, server))


async def _run(
    http: uvicorn.Server, listener: socket.socket, gateway: Gateway, pool: AgentPool, server: ServerUrl
) -> None:
    async def keep_current() -> None:
        while True:
            await asyncio.sleep(REVIEW_S)
            # The file holds a new secret once the server's have been replaced. One that is lost opens nothing.
            with suppress(BrigandError):
                gateway.secret = agent_secret(resolve(server).secret) or gateway.secret
            await pool.review()

    pool.deliver_saved()
    reviewing = asyncio.create_task(keep_current())
    try:
        await http.serve([listener])
    finally:
        reviewing.cancel()
        await pool.close()
