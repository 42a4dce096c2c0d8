"""What stands between an Agent's core and the world: its link, its files and its log, through forks and to the end.

A session outlives its Agent for as long as it takes to close.
"""

import json
import logging
import math
import os
import socket
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from typing import TYPE_CHECKING

import numpy as np

from brigand.agent.live.core import AgentCore
from brigand.agent.live.local_state import LocalState
from brigand.agent.live.model_store import ModelStore
from brigand.agent.live.process import HAS_GIL, ProcessHooks, after_uwsgi_fork, in_uwsgi_master
from brigand.agent.live.reviewer import BackgroundReviewer
from brigand.agent.live.sync.closing import CLOSING_S, deliver, leave
from brigand.agent.live.sync.link import SyncScheduler
from brigand.agent.live.sync.thread import SyncThread
from brigand.common.errors import BrigandError, FlushTimeoutError, InputError
from brigand.common.live.terms import fleet_facts
from brigand.common.results import Result
from brigand.common.results_builder import build_result
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.methods import STATUS
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.control_pb2 import StatusRequest
from brigand.proto.live_pb2 import RegisterRequest

if TYPE_CHECKING:
    from brigand.agent.live.decision_log import DecisionLog, LogTarget

log = logging.getLogger(__name__)

# An Agent with no server saves its model this often.
SAVE_EVERY_S = 30.0
# Whoever sends SIGTERM to a process that does not handle it expects it to end at once.
SIGNAL_S = 1.0
WORKERS_FORKED_S = 2.0


class Session(ABC):
    """Call `begin` before each use that is not a hot path."""

    def __init__(self, core: AgentCore, log_target: "LogTarget | None") -> None:
        self.core = core
        self.log: DecisionLog | None = None
        if log_target is not None:
            from brigand.agent.live import decision_log

            self.log = decision_log.DecisionLog(log_target, core.name)
            core.log_reward, core.issuer.numbered = self.log.reward, True
        self.link: SyncScheduler | None = None
        # With no server there is none, so that a seed repeats the choices.
        self.reviewer: BackgroundReviewer | None = None
        self.running = self.closed = self.saves = False
        with _registry:
            _sessions.add(self)

    def open(self, timeout: float) -> None:
        self.begin()

    def begin(self) -> None:
        """Start what runs in the background, on first use in each process."""
        hooks.notice_fork()
        if self.closed:
            raise InputError(f"the Agent for {self.core.name} is closed")
        if not self.running:
            with self.core.lock:
                self.running = self.running or self._start()
                self.core.stopped = not self.running

    @abstractmethod
    def _start(self) -> bool:
        """Returns whether it is now running."""

    @abstractmethod
    def has_learned(self) -> None:
        """Call, with the lock, when the core's policies have been worked out again."""

    @abstractmethod
    def flush(self, timeout: float | None) -> None: ...

    @abstractmethod
    def result(self) -> Result: ...

    def close(self, timeout: float = CLOSING_S) -> None:
        hooks.notice_fork()
        if not self.closed:
            close_all([self], timeout)

    def abandon(self) -> None:
        """Its Agent is gone. This runs wherever the garbage collector does, so it must not wait for another thread."""
        if not self.closed and (self.link or self.log):
            with suppress(RuntimeError):  # The process is ending, and will close it.
                threading.Thread(target=self.close, name="brigand-close", daemon=True).start()
        elif self.running and self.saves:
            self.close()
        else:
            _sessions.discard(self)

    def after_fork(self, *, in_child: bool) -> None:
        # Decisions still open are now in two processes, so their rewards must go the way of tokens.
        self.core.issuer.forked = True
        self.core.renew_issuer()
        if in_child:
            self.core.restart(np.random.default_rng())
            self.link, self.reviewer, self.running = None, None, False
            if self.log:
                self.log.after_fork()


class LocalSession(Session):
    """With no server. What it learns goes to its file, and to its family on this machine, if it has those."""

    def __init__(
        self, core: AgentCore, log_target: "LogTarget | None", clock: Callable[[], float], store: ModelStore | None
    ) -> None:
        super().__init__(core, log_target)
        self._clock, self._store, self._family = clock, store, core.model.definition.settings.family
        self.saves = bool(store or self._family)
        self._save_at = time.monotonic() + SAVE_EVERY_S if store else math.inf

    def _start(self) -> bool:
        if self.log or self.saves:
            hooks.watch_end()
        return True

    def has_learned(self) -> None:
        self.core.only_successes = self.core.model.only_successes()
        if time.monotonic() >= self._save_at:
            self._save_at = time.monotonic() + SAVE_EVERY_S
            threading.Thread(target=self._save, name="brigand-save", daemon=True).start()

    def flush(self, timeout: float | None) -> None:
        self._save()
        if self.log:
            self.log.flush(timeout)
        if self._family:
            from brigand.lab.home import teach_local_family

            with self.core.lock:
                self.core.collect(self._clock())
                model = self.core.model
                evidence, version = model.comparable(), 0 if model.only_successes() else model.pulls + model.rewards
            if version:
                teach_local_family(model.definition, evidence, version)

    def _save(self) -> None:
        try:
            if self._store:
                self._store.save(self.core, self._clock())
        except (OSError, BrigandError) as error:
            log.warning("%s: what was learned could not be saved: %s", self.core.name, error)

    def result(self) -> Result:
        core, model, now = self.core, self.core.model, self._clock()
        with core.lock:
            core.collect(now)
            facts = fleet_facts(core.terms, core.refused, agents=1) | model.facts(now)
            totals, estimate = model.totals, model.estimator()
        return build_result(model.definition, "running", totals, estimate(), facts)

    def after_fork(self, *, in_child: bool) -> None:
        super().after_fork(in_child=in_child)
        if in_child and self._store:
            self._store.restart()


class ServerSession(Session):
    def __init__(
        self,
        core: AgentCore,
        log_target: "LogTarget | None",
        server: ServerUrl,
        register: RegisterRequest,
        state: LocalState,
    ) -> None:
        super().__init__(core, log_target)
        self._server, self._register, self._state = server, register, state
        # When the view that the core started from was heard.
        self._heard_on = 0.0
        self._flush_later: threading.Timer | None = None

    def _start(self) -> bool:
        hooks.watch_end()
        if self.link is None:
            self._register.label = f"{socket.gethostname()}:{os.getpid()}"
            self.link = SyncScheduler(self._server, self.core, self._register, self._state)
            self._heard_on = self.link.resume(self._heard_on)
        elif in_uwsgi_master() and not self._flush_later:
            # It is being used before the workers are forked, and the master has no exit to flush at.
            self._flush_later = threading.Timer(WORKERS_FORKED_S, self._flush_once)
            self._flush_later.daemon = True
            self._flush_later.start()
            time.sleep(0.01)  # Until that thread has let go of the GIL.
        if in_uwsgi_master():
            return False
        self.link.attach()
        if HAS_GIL:  # Without it, `choose` holds the lock that a review needs.
            self.reviewer = BackgroundReviewer(self.core, self.link.has_learned)
        return True

    def _flush_once(self) -> None:
        self._flush_later = None
        with suppress(BrigandError):
            self.flush(CLOSING_S)
        if self.link and not self.running:
            self.link.save_outbox()

    @contextmanager
    def _attached(self) -> Iterator[SyncScheduler]:
        """Where no thread may be left running, one runs only meanwhile."""
        link = self.link
        assert link
        if not self.running:
            link.attach()
        try:
            yield link
        finally:
            if not self.running:
                leave([link])

    def open(self, timeout: float) -> None:
        """Wait for the first attempt, and raise its error unless that is an outage."""
        self.begin()
        if not self.running:
            after_uwsgi_fork(_begin_all)
        with self._attached() as link:
            link.wait(lambda: link.tried, timeout)
        if error := link.lasting_problem():
            self.close(0)
            raise error

    def has_learned(self) -> None:
        if self.link:
            self.link.has_learned()

    def flush(self, timeout: float | None) -> None:
        with self._attached() as link:
            wanted = link.ask()
            link.wait(lambda: link.flushed >= wanted or (link.tried >= wanted and link.lasting_problem()), timeout)
        if self.log:
            self.log.flush(timeout)
        if link.flushed < wanted:
            why = link.problem or "the server did not answer"
            raise link.lasting_problem() or FlushTimeoutError(f"not flushed in {timeout:g} s, but kept: {why}")

    def result(self) -> Result:
        if not self.closed:
            self.begin()
            self.flush(CLOSING_S)
        # On a connection of its own, so that a large result holds up no sync.
        with closing(Connection(self._server)) as connection:
            return Result(json.loads(connection.call(STATUS, StatusRequest(experiment=self.core.name)).text))

    def after_fork(self, *, in_child: bool) -> None:
        if in_child and self.link:
            self._heard_on = max(self._heard_on, self.link.heard_on)
            self._register.create = self.link.sync.outbox.state.register.create
            self._state.restart()
        super().after_fork(in_child=in_child)


def close_all(sessions: list[Session], timeout: float) -> None:
    for session in sessions:
        with session.core.lock:
            session.closed = True
            session.core.renew_issuer()
    _stop(sessions, timeout)
    for session in sessions:
        if session.log:
            session.log.close()
    _sessions.difference_update(sessions)


def _stop(sessions: list[Session], timeout: float) -> None:
    """Get all that these sessions hold onto a disk. They start again if they are used again."""
    links = []
    for session in sessions:
        with session.core.lock:
            link, was_running = session.link, session.running
            session.running, session.core.stopped, session.core.sampler.expires = False, True, 0
            if link and not was_running and link.sync.holds_anything(time.time()):
                link.attach()
        if link and link in link.thread.clients:
            links.append(link)
        elif was_running and not link:
            session.flush(timeout)
    deliver(links, timeout)
    leave(links)
    for session in sessions:
        if session.log and session.link:
            session.log.flush(timeout)


# All sessions that are not closed. The lock is held through a fork.
_sessions: set[Session] = set()
_forking: list[Session] = []
_registry = threading.RLock()


def _all() -> list[Session]:
    hooks.notice_fork()
    with _registry:
        return list(_sessions)


def _begin_all() -> None:
    for session in _all():
        with suppress(InputError):
            session.begin()


def _before_fork() -> None:
    hooks.notice_fork()
    _registry.acquire()
    _forking[:] = _sessions
    for session in _forking:
        session.core.lock.acquire()
    SyncThread.before_fork()


def _after_fork(in_child: bool, announced: bool) -> None:
    SyncThread.after_fork(in_child=in_child)
    for session in _forking if announced else list(_sessions):
        session.after_fork(in_child=in_child)
        if announced:
            session.core.lock.release()
    _forking.clear()
    if announced:
        _registry.release()


hooks = ProcessHooks(_before_fork, _after_fork, lambda: close_all(_all(), CLOSING_S), lambda: _stop(_all(), SIGNAL_S))
