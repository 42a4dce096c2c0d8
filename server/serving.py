"""Starting and stopping a server: its data folder, its socket, health, reflection and the passing of time."""

import asyncio
import importlib
import logging
import os
import random
import resource
import socket
import threading
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import filelock
import grpc
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from brigand.common.algorithms.registry import allow_algorithm, allow_rule
from brigand.common.errors import ConflictError, InputError
from brigand.common.limits import MAX_AGENTS
from brigand.common.rpc.channels import SERVER_OPTIONS
from brigand.common.rpc.urls import DEFAULT_LISTEN, resolve, split_address
from brigand.server.families.prior_client import open_prior_client
from brigand.server.identity import Identity
from brigand.server.rpc.auth import AuthInterceptor
from brigand.server.rpc.control_service import ControlService
from brigand.server.rpc.live_service import LiveService
from brigand.server.rpc.rounds_service import RoundsService
from brigand.server.storage.committer import GroupCommitter
from brigand.server.storage.experiments import ExperimentCache
from brigand.server.storage.store import Store
from brigand.server.web.call_metrics import MethodStats, metered
from brigand.server.web.listener import HttpListener

log = logging.getLogger(__name__)

TICK_S = 0.5
UNWIND_S = 1.0
# Each agent's connection is an open file. The second is the most that macOS always allows.
OPEN_FILES_WANTED = (65_536, 10_240)


@dataclass
class Server:
    """A server on a data folder. It serves, from a thread of its own, for the length of a `with` block."""

    data: str | os.PathLike[str]
    listen: str = DEFAULT_LISTEN
    # The address in the join URLs. By default that of `listen`, with this host's name for "all interfaces".
    advertise: str | None = None
    certificate: Path | None = None
    key: Path | None = None
    insecure: bool = False
    # The users' own elimination rules that experiments may name, each as module:Class.
    rules: Sequence[str] = ()
    # Where families are kept: another folder, or a prior service's join URL or URL file. By default, in `data`.
    priors: str | os.PathLike[str] | None = field(default=None, repr=False)
    # Where to serve the pages and /metrics, as HOST:PORT: "127.0.0.1:0" is loopback and any free port, as for
    # `brigand run`. True is the host of `listen`, and port 7071 or, if that is taken, a free one.
    pages: str | bool = False
    # As `advertise`, for the pages.
    advertise_pages: str | None = None
    # The experiments' file, if it is to be kept apart from the secrets in `data`.
    store: Path | None = None
    # As `rules`, for whole algorithms.
    algorithms: Sequence[str] = ()
    # The pages' address while they are served. It holds no secret; the whole link is in `data`/page.url.
    page_url: str | None = field(default=None, init=False)

    @property
    def agent_url(self) -> str:
        return resolve(Path(self.data, "agent.url")).reveal()

    @property
    def admin_url(self) -> str:
        return resolve(Path(self.data, "admin.url")).reveal()

    def __enter__(self) -> Self:
        for rule in self.rules:
            allow_rule(rule)
        for algorithm in self.algorithms:
            allow_algorithm(algorithm)
        started: Future[None] = Future()
        self._finished: Future[None] = Future()
        self._thread = threading.Thread(target=asyncio.run, args=(self._serve(started),), name="brigand", daemon=True)
        self._thread.start()
        started.result()
        return self

    def __exit__(self, *_: object) -> None:
        self._finished.set_result(None)
        self._thread.join()

    async def _serve(self, started: Future[None]) -> None:
        try:
            async with AsyncExitStack() as stack:
                await self._start(stack)
                started.set_result(None)
                await asyncio.wrap_future(self._finished)
        except Exception as error:
            started.set_exception(error)
        # Calls that were cut off need a moment to unwind; gRPC prints a traceback for each that the loop cancels.
        if unwinding := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(unwinding, timeout=UNWIND_S)

    async def _start(self, stack: AsyncExitStack) -> None:
        folder = Path(self.data)
        _raise_open_files_limit()
        stack.enter_context(_claimed(folder))
        store = stack.enter_context(closing(Store(self.store or folder / "experiments.sqlite")))
        identity = Identity(folder, self.certificate, self.key, insecure=self.insecure)
        committer = GroupCommitter(ExperimentCache(store, random.SystemRandom()))
        stack.push_async_callback(committer.close)

        prior_client = await stack.enter_async_context(open_prior_client(committer, self.priors or folder))
        control = ControlService(committer, prior_client)
        services = control, RoundsService(committer), LiveService(committer, identity, control)
        handlers, calls = metered(
            {method: answer for service in services for method, answer in service.handlers().items()}
        )
        server = grpc.aio.server(interceptors=[AuthInterceptor(identity, handlers)], options=SERVER_OPTIONS)
        checkup = health.aio.HealthServicer()
        health_pb2_grpc.add_HealthServicer_to_server(checkup, server)
        names = {method.path.split("/")[1] for method in handlers} | {health.SERVICE_NAME, reflection.SERVICE_NAME}
        reflection.enable_server_reflection(sorted(names), server)
        port = _bind(server, self, identity)
        self.address = self.advertise or f"{_reachable_host(self.listen, None)}:{port}"
        await server.start()
        # Calls under way are cut off, which is safe: their senders repeat them.
        stack.push_async_callback(server.stop, None)
        stack.callback(asyncio.create_task(_keep_time(committer, identity, checkup)).cancel)
        if self.pages:
            listener = stack.enter_context(closing(HttpListener(self.pages, self.listen, insecure=self.insecure)))
            self.page_url = url = _page_url(listener, self)
            identity.publish_pages(url, with_secret=listener.secured)
            stack.push_async_callback(
                _end, asyncio.create_task(_serve_pages(listener, url, identity, control, committer, calls))
            )
        identity.publish(self.address, f"{_reachable_host(self.listen, 'localhost:0')}:{port}")


def _raise_open_files_limit() -> None:
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in OPEN_FILES_WANTED:
        allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if 0 <= soft < allowed:
            with suppress(ValueError, OSError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
                soft = allowed
    if 0 <= soft < MAX_AGENTS:
        fix = "raise the hard limit (ulimit -Hn, LimitNOFILE in systemd, or --ulimit nofile in Docker)"
        log.warning("only %d files may be open, so fewer agents than that can connect; for more, %s", soft, fix)


@contextmanager
def _claimed(folder: Path) -> Iterator[None]:
    try:
        folder.mkdir(0o700, parents=True, exist_ok=True)
        held = filelock.FileLock(folder / "lock", mode=0o600).acquire(blocking=False)
    except filelock.Timeout:
        raise ConflictError(f"another server is using {folder}") from None
    except OSError as error:
        raise InputError(f"cannot use {folder} as the data folder: {error.strerror}") from None
    with held:
        yield


def _bind(server: grpc.aio.Server, options: Server, identity: Identity) -> int:
    """Returns the port."""
    for address in filter(None, (options.listen, options.advertise, options.advertise_pages)):
        split_address(address)
    try:
        if identity.insecure:
            port = server.add_insecure_port(options.listen)
        else:
            pair = identity.key.read_bytes(), identity.certificate.read_bytes()
            port = server.add_secure_port(options.listen, grpc.ssl_server_credentials([pair]))
    except RuntimeError:
        raise ConflictError(f"cannot listen on {options.listen}: it is in use, or is not this machine's") from None
    return port


def _reachable_host(bound: str, known_as: str | None) -> str:
    """Nobody can connect to "all interfaces", so it gives way to the host of `known_as`, or this machine's name."""
    if split_address(bound)[0] not in ("0.0.0.0", "::"):
        return bound.rpartition(":")[0]
    return known_as.rpartition(":")[0] if known_as else socket.gethostname()


def _page_url(listener: HttpListener, options: Server) -> str:
    address = options.advertise_pages or f"{_reachable_host(listener.address, options.advertise)}:{listener.port}"
    return f"{'https' if listener.secured else 'http'}://{address}/"


async def _serve_pages(
    listener: HttpListener,
    url: str,
    identity: Identity,
    control: ControlService,
    committer: GroupCommitter,
    calls: Mapping[str, MethodStats],
) -> None:
    # The web libraries are slow to load, and most runs are never looked at.
    await listener.first_connection()
    try:
        site = await asyncio.to_thread(importlib.import_module, "brigand.server.web.site")
        await site.Site(control, committer, calls).serve(listener, url, identity)
    except Exception:
        log.exception("the pages failed")
        listener.close()


async def _end(task: asyncio.Task[None]) -> None:
    task.cancel()
    await asyncio.wait([task])


async def _keep_time(committer: GroupCommitter, identity: Identity, checkup: health.aio.HealthServicer) -> None:
    status = health_pb2.HealthCheckResponse
    while True:
        await asyncio.sleep(TICK_S)
        try:
            committer.tick()
            identity.reload()
            await committer.probe()
            await checkup.set("", status.NOT_SERVING if committer.failure else status.SERVING)
        except Exception:
            log.exception("housekeeping failed")
