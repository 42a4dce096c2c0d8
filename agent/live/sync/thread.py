"""The one thread, and the one connection, through which all of a process's Agents talk to a server."""

import logging
import math
import os
import threading
import time
from typing import ClassVar, Protocol

from brigand.common.errors import BrigandError
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.live_methods import SYNC
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.live_pb2 import Answer, SyncRequest, Update

log = logging.getLogger(__name__)

FORK_WAIT_S = 0.2


class SyncParticipant(Protocol):
    # When it next wants a turn, on the monotonic clock, and how much sooner one will do.
    due_at: float
    slack_s: float

    def updates(self) -> list[Update]: ...

    def receive(self, answers: list[Answer] | BrigandError) -> None: ...


class SyncThread:
    """It runs while it has clients. `progress` guards them and their times, and is never held during a call."""

    _by_server: ClassVar[dict[str, "SyncThread"]] = {}

    def __init__(self, server: ServerUrl) -> None:
        self._connection, self._calling = Connection(server), threading.Lock()
        self.progress, self.clients = threading.Condition(), dict[SyncParticipant, None]()
        # Whether an Agent has waited in vain for the server to come back, so that the next need not.
        self.given_up = False
        self._thread: threading.Thread | None = None
        self._pid, self._held = os.getpid(), False

    @classmethod
    def to(cls, server: ServerUrl) -> "SyncThread":
        return cls._by_server.setdefault(os.fspath(server), cls(server))

    def add(self, client: SyncParticipant) -> None:
        with self.progress:
            self.clients[client] = None
            self.progress.notify_all()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run, name="brigand-sync", daemon=True)
                self._thread.start()

    def remove(self, client: SyncParticipant) -> None:
        with self.progress:
            self.clients.pop(client, None)
            self.progress.notify_all()

    def wait_until_idle(self, timeout: float) -> None:
        if (thread := self._thread) and not self.clients:
            thread.join(timeout)

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        with self._calling:
            if self._pid != os.getpid():
                raise SystemExit  # Under gevent it is a greenlet, and so lives on in a forked child.
            return self._connection.call(method, request)

    @classmethod
    def before_fork(cls) -> None:
        """Pause all calls, lest the child inherit a lock of the TLS library. One that takes longer is only waiting."""
        for thread in list(cls._by_server.values()):
            thread._held = thread._calling.acquire(timeout=FORK_WAIT_S)

    @classmethod
    def after_fork(cls, *, in_child: bool) -> None:
        for thread in list(cls._by_server.values()):
            if in_child:
                thread.clients = {}
            elif thread._held:
                thread._held = False
                thread._calling.release()
        if in_child:
            cls._by_server = {}

    def _run(self) -> None:
        while clients := self._due():
            try:
                self._exchange(clients)
            except Exception as error:
                log.exception("syncing failed")
                for client in clients:
                    client.receive(BrigandError(f"syncing failed: {error!r}"))
            del clients

    def _due(self) -> list[SyncParticipant]:
        """Wait until a client is due. Those that soon will be go with it, so that they come to share their calls."""
        with self.progress:
            while self.clients:
                now = time.monotonic()
                if (wait := min(client.due_at for client in self.clients) - now) <= 0:
                    due = [client for client in self.clients if client.due_at <= now + client.slack_s]
                    for client in due:
                        client.due_at = math.inf
                    return due
                self.progress.wait(wait)
            if self._pid == os.getpid():
                with self._calling:
                    self._connection.close()
            self._thread = None
            return []

    def _exchange(self, clients: list[SyncParticipant]) -> None:
        updates = [client.updates() for client in clients]
        request = SyncRequest(updates=[update for some in updates for update in some])
        try:
            answers = iter(self.call(SYNC, request).answers if request.updates else ())
        except BrigandError as error:
            for client in clients:
                client.receive(error)
            return
        self.given_up &= not request.updates
        for client, sent in zip(clients, updates, strict=True):
            client.receive([next(answers) for _ in sent])
