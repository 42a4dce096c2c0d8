"""A live agent's background thread: it registers, sends what the outbox holds, and brings back the fleet's view."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from brigand.agent.live.core import AgentCore
from brigand.agent.live.outbox import Outbox, by_experiment
from brigand.common.errors import (
    BrigandError,
    ConflictError,
    FlushTimeoutError,
    InputError,
    NotFoundError,
    StaleError,
    UnavailableError,
)
from brigand.common.rpc import methods
from brigand.common.rpc.h2_connection import H2Connection
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.live_pb2 import Delta, RegisterRequest, Registration, View

log = logging.getLogger(__name__)

LONGEST_PAUSE_S, SHORTEST_PAUSE_S = 1.0, 0.02
# While the fleet's evidence is young, sync each time that it has grown by this share.
SYNC_GROWTH = 0.1
FORK_WAIT_S = 0.2


class SyncThread:
    """`lock` guards the core, and is never held during a call. `on_view` is told of each view, under that lock."""

    def __init__(
        self,
        server: ServerUrl,
        request: RegisterRequest,
        core: AgentCore,
        lock: threading.RLock,
        on_view: Callable[[View], None],
    ) -> None:
        assert core.outbox
        self._connection, self._request = H2Connection(server), request
        self._core, self._lock, self._on_view = core, lock, on_view
        self._outbox: Outbox = core.outbox
        self._registration: Registration | None = None
        # Whether the delta in flight may have been counted although no acknowledgement came.
        self._in_doubt = False
        self._calling, self._held = threading.Lock(), False
        self._wake, self._progress = threading.Event(), threading.Condition()
        self._begun = self._tried = self._completed = 0
        self._closing = False
        self.problem: BrigandError | None = None
        self.heard_at: float | None = None
        self._heard = (0.0, 0.0)
        self._thread = threading.Thread(target=self._run, name="brigand-link", daemon=True)
        self._thread.start()

    def hurry(self) -> None:
        self._wake.set()

    def first_contact(self, timeout: float) -> None:
        """Wait for the first attempt, and raise its error unless that is an outage."""
        with self._progress:
            self._progress.wait_for(lambda: self._tried, timeout)
        if self._lasting_problem:
            raise self._lasting_problem

    @property
    def _lasting_problem(self) -> BrigandError | None:
        return None if isinstance(self.problem, UnavailableError) else self.problem

    def flush(self, timeout: float | None) -> None:
        timeout = timeout and min(timeout, threading.TIMEOUT_MAX)
        with self._progress:
            wanted = self._begun + 1
            self._wake.set()
            self._progress.wait_for(
                lambda: self._completed >= wanted or (self._tried >= wanted and self._lasting_problem), timeout
            )
            if self._completed < wanted:
                why = self.problem or "the server did not answer"
                raise self._lasting_problem or FlushTimeoutError(f"not flushed in {timeout:g} s, but kept: {why}")

    def close(self) -> None:
        self._closing = True
        self._wake.set()
        if not self.problem:
            self._thread.join(methods.LEAVE.deadline_s)

    def hold_calls(self) -> None:
        """For a fork, lest the child inherit a lock of the TLS library. A call that takes longer is only waiting."""
        self._held = self._calling.acquire(timeout=FORK_WAIT_S)

    def allow_calls(self) -> None:
        if self._held:
            self._held = False
            self._calling.release()

    def _call(self, method: Method[Request, Reply], request: Request) -> Reply:
        with self._calling:
            return self._connection.call(method, request)

    def _run(self) -> None:
        while not self._closing:
            with self._progress:
                self._begun += 1
                self._wake.clear()
            problem = self._cycle()
            if problem and str(problem) != str(self.problem) and not self._closing:
                log.warning("%s: %s", self._request.seed.name, problem)
            with self._progress:
                self.problem, self._tried = problem, self._begun
                self._completed = self._completed if problem else self._begun
                self._progress.notify_all()
            if problem:
                time.sleep(10 * SHORTEST_PAUSE_S)
            self._wake.wait(0 if self._closing else self._pause())
        if self._registration and not self.problem:
            with suppress(BrigandError):
                self._call(methods.LEAVE, self._addressed(Delta()))
        self._connection.close()

    def _cycle(self) -> BrigandError | None:
        """Claims go before the delta, so that the view that comes back has them."""
        try:
            try:
                self._register()
            except (NotFoundError, ConflictError):
                self._redeem()  # Claims for other experiments are good even if this one is not.
                raise
            self._redeem()
            self._sync()
        except BrigandError as error:
            return error
        return None

    def _pause(self) -> float:
        now, seen = time.monotonic(), self._core.learner.seen
        (then, seen_then), self._heard = self._heard, (now, seen)
        if self.problem or seen <= seen_then:
            return LONGEST_PAUSE_S
        return min(max(SYNC_GROWTH * seen * (now - then) / (seen - seen_then), SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def _sync(self) -> None:
        """Send until the server has all that there was at the start."""
        with self._lock:
            is_repeat = self._outbox.in_flight is not None
            delta = self._addressed(self._core.next_delta(time.time()))
        in_doubt, self._in_doubt = self._in_doubt and is_repeat, True
        try:
            view = self._call(methods.SYNC, delta)
        except (StaleError, NotFoundError):
            # The server has forgotten which deltas it had. One that it cannot have had is safe to send anew.
            self._registration, self._in_doubt = None, False
            if in_doubt:
                self._give_up_delta()
            self._register()
            return self._sync()
        except InputError:
            # The next would be refused too if the terms have changed, as by a restore, so they are fetched.
            self._give_up_delta()
            view = self._call(methods.SYNC, self._addressed(Delta()))
            with self._lock:
                self._take(view)
            raise
        with self._lock:
            self._outbox.in_flight = None
            self._take(view)
        return self._sync() if is_repeat else None

    def _register(self) -> None:
        if self._registration:
            return
        if self._core.learner.definition.uid:
            # An experiment that was deleted must not come back by being seeded again.
            self._request.seed.ClearField("arms")
        registration = self._call(methods.REGISTER, self._request)
        with self._lock:
            if self._core.learner.definition.uid not in (0, registration.experiment):
                self._core.collect(time.time())
                self._outbox.discard()
            self._registration = registration
            self._take(registration.view)

    def _take(self, view: View) -> None:
        self.heard_at = time.monotonic()
        self._on_view(view)

    def _addressed(self, delta: Delta) -> Delta:
        if registration := self._registration:
            delta.experiment, delta.agent = registration.experiment, registration.agent
        return delta

    def _give_up_delta(self) -> None:
        with self._lock:
            self._core.refuse("dropped", self._outbox.rewards_in_flight())
            self._outbox.in_flight = None

    def _redeem(self) -> None:
        """Send the claims that there were at the start. Repeating them is harmless."""
        left = len(self._outbox.claims)
        while left > 0:
            with self._lock:
                claims = self._outbox.oldest_claims(left)
            for call in by_experiment(claims):
                try:
                    self._call(methods.REDEEM, call)
                except (NotFoundError, ConflictError, InputError):
                    with self._lock:
                        self._core.refuse("invalid", len(call.claims))
            for _ in claims:
                self._outbox.claims.popleft()
            left -= len(claims)
