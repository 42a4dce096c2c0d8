"""A client's connection to one server: opened on first use, and opened anew after a failure."""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from h2.exceptions import H2Error

from brigand.common.errors import BrigandError, UnavailableError
from brigand.common.rpc import status
from brigand.common.rpc.http2 import Session
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import ServerUrl, resolve

log = logging.getLogger(__name__)
Outcome = TypeVar("Outcome")

LONGEST_RETRY_PAUSE_S = 1.0


class Connection:
    """Safe from many threads and across forks: each call under way has a session to itself, which later calls reuse.

    A URL file is read again at each reconnection, so a replaced secret is picked up.
    """

    def __init__(self, server: ServerUrl) -> None:
        self._server = server
        # No lock, which a forked child could inherit held: each operation on these is atomic.
        self._idle: list[Session] = []
        self._busy: set[Session] = set()
        self._closings = 0

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        """A session that ends is not yet an outage: a server ends idle ones, and a proxy ends them at a reload."""
        closings = self._closings
        outcome = self._attempt(method, request, closings)
        if isinstance(outcome, BrigandError) and closings == self._closings:
            outcome = self._attempt(method, request, closings)
        if isinstance(outcome, BrigandError):
            raise outcome
        return outcome

    def close(self) -> None:
        """Calls under way fail at once. A later call connects again."""
        self._closings += 1
        for session in self._busy.copy():
            if not session.inherited:
                session.interrupt()
        self._close_idle()

    def _attempt(self, method: Method[Request, Reply], request: Request, closings: int) -> Reply | BrigandError:
        """Returns an error that a new session may not meet, and raises any other."""
        session, reusable = self._take(), False
        self._busy.add(session)
        try:
            if closings != self._closings:
                raise ConnectionAbortedError("the connection was closed")
            reply = session.exchange(method, request.SerializeToString())
            if isinstance(reply, bytes):
                reusable = True
                return method.reply.FromString(reply)
            error = reply.error(session.url, self._server)
            reusable = not status.needs_new_connection(error)
            if reusable or reply.from_server:
                raise error
            return error
        except TimeoutError as failure:
            raise status.unreachable(session.url.address, failure) from None
        except (OSError, H2Error) as failure:
            return status.unreachable(session.url.address, failure)
        finally:
            self._busy.remove(session)
            if reusable and closings == self._closings:
                self._idle.append(session)
            else:
                session.socket.close()
                self._close_idle()  # They would fail in the same way.

    def _take(self) -> Session:
        with suppress(IndexError):
            while (session := self._idle.pop()).inherited:
                session.socket.close()
            return session
        return Session(resolve(self._server))

    def _close_idle(self) -> None:
        with suppress(IndexError):
            while True:
                self._idle.pop().socket.close()


def persistently(
    attempt: Callable[[], Outcome],
    *,
    despite: tuple[type[BrigandError], ...] = (UnavailableError,),
    for_s: float = float("inf"),
) -> Outcome:
    """Repeat an attempt until it works, saying once what it waits for."""
    give_up_at, pause, said = time.monotonic() + for_s, 0.02, ""
    while True:
        try:
            return attempt()
        except despite as error:
            if time.monotonic() >= give_up_at:
                raise
            if str(error) != said:
                log.warning("%s; waiting", said := str(error))
        # Uneven pauses keep a fleet from knocking all at once.
        time.sleep(pause * _JITTER.uniform(0.5, 1))
        pause = min(2 * pause, LONGEST_RETRY_PAUSE_S)


_JITTER = random.SystemRandom()
