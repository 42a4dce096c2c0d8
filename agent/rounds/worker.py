"""The gRPC driver of an agent: joins an experiment, plays its rounds or makes its search's calls, until it ends."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.rounds.attendance import attending
from brigand.agent.rounds.heartbeat import beating
from brigand.agent.sources.base import SimulatedSource
from brigand.agent.sources.function import FunctionSource
from brigand.agent.sources.recorded import RecordedResults
from brigand.agent.sources.reward_function import Caller, FunctionCaller, RewardFunction
from brigand.common import plugins
from brigand.common.algorithms.registry import allow_algorithm, allow_rule, is_search
from brigand.common.errors import ExperimentError, NotFoundError, StaleError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.rpc.connection import Connection, persistently
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.search_methods import LEASE
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Report, Seat, Welcome

log = logging.getLogger(__name__)

STAND_BY_PAUSE_S = 1.0
# How long an agent that is interrupted tries to have its last calls stored.
LEAVE_S = 2.0


@dataclass(frozen=True)
class Worker:
    """One agent of `experiment`. Without a reward function, rewards are simulated from the experiment's means."""

    experiment: str
    server: ServerUrl = field(repr=False)
    # A function, or its name as module:function.
    reward_fn: str | Callable[..., Any] | None = None
    concurrency: int = 1
    # Added to each direction of each exchange.
    delay_ms: float = 0.0
    # The elimination rule, or the algorithm, as module:Class, if the experiment has one of its own.
    rule: str | None = None
    algorithm: str | None = None
    # What the reward function gets in place of each arm's name, and of the server's cases.
    arms: Mapping[str, Any] = field(default_factory=dict, repr=False)
    cases: Sequence[Any] | None = field(default=None, repr=False)
    # No proxy stands between it and the server, so pings show that it lives.
    direct: bool = False

    def run(self, dismissed: threading.Event | None = None) -> None:
        """Waits for the server and the experiment if need be, and outlasts their outages unless `dismissed` is set."""
        # Faults in the user's code show before a seat is taken.
        function = self.function()
        if self.rule:
            allow_rule(self.rule)
        allow_algorithm(self.algorithm)
        member = 0
        while True:
            with closing(_Link(self.server, dismissed)) as link:
                welcome = self._join(link, member)
                member = welcome.member
                try:
                    failure = "" if welcome.admission == Welcome.ENDED else self._take_seat(link, welcome, function)
                except StaleError as error:
                    log.warning("%s", error)
                    continue
            if failure:
                raise ExperimentError(failure)
            log.info("%s is over", self.experiment)
            return

    def function(self) -> RewardFunction | None:
        if self.reward_fn is None:
            return None
        function = RewardFunction(plugins.load(self.reward_fn) if isinstance(self.reward_fn, str) else self.reward_fn)
        if self.cases is not None:
            function.check_sees_cases()
        return function

    def _join(self, link: "_Link", former: int) -> Welcome:
        real = self.reward_fn is not None
        request = JoinRequest(experiment=self.experiment, request=secrets.randbits(63) + 1, replaces=former, real=real)
        request.label = f"{socket.gethostname()}:{os.getpid()}"
        request.concurrency = self.concurrency if real else 1
        join = partial(persistently, partial(link.call, methods.JOIN, request))
        welcome = join(despite=(UnavailableError, NotFoundError))
        if welcome.admission == Welcome.STAND_BY:
            log.info("%s has all its agents; standing by to replace one", self.experiment)
        while welcome.admission == Welcome.STAND_BY:
            time.sleep(STAND_BY_PAUSE_S)
            welcome = join()
        return welcome

    def _take_seat(self, link: "_Link", welcome: Welcome, function: RewardFunction | None) -> str:
        """Returns the cause, if the experiment failed."""
        log.info("joined %s as agent %d", self.experiment, welcome.rank)
        definition, seat = welcome.definition, Seat(experiment=welcome.definition.uid, member=welcome.member)
        searches = is_search(definition.settings)
        caller: Caller | None = FunctionCaller(function, definition, self.arms, self.cases) if function else None
        if searches and definition.cases.names:
            caller = caller or RecordedResults(definition)
        with ExitStack() as stack:
            if not self.direct:
                stack.enter_context(beating(self.server, seat, may_hold_gil=function is not None))
            stopped = stack.enter_context(attending(self.server, seat))
            # In rounds, the delay is that of the algorithm's own messages.
            lease = partial(link.exchange, LEASE, delay_ms=self.delay_ms if searches else 0)
            calls = FunctionSource(caller, self.concurrency, welcome, lease) if caller else None
            source = calls or SimulatedSource(definition, welcome.rank)
            stopped.add_done_callback(lambda _: source.stop())
            stack.callback(partial(calls.leave, LEAVE_S) if calls else source.stop)
            if calls and searches:
                calls.wait()
                return calls.failure
            return self._play_rounds(link, RoundsAgent(welcome, source))

    def _play_rounds(self, link: "_Link", agent: RoundsAgent) -> str:
        directive, latency_ms = self._exchange(link, agent.open())
        while directive.task != Directive.DONE:
            report = agent.follow(directive)
            report.latency_ms = latency_ms
            directive, latency_ms = self._exchange(link, report)
        return directive.failure

    def _exchange(self, link: "_Link", report: Report) -> tuple[Directive, float]:
        directive = link.exchange(methods.EXCHANGE, report, delay_ms=self.delay_ms)
        # A repeated call is answered with the wait of the first, which may be longer than this one took.
        return directive, max(link.took_ms[methods.EXCHANGE] - directive.wait_ms, 0)


class _Link:
    """A connection that stays closed, so that no thread of an agent outlives its seat."""

    def __init__(self, server: ServerUrl, dismissed: threading.Event | None) -> None:
        self.connection, self._dismissed, self.closed = Connection(server), dismissed, False
        # By method, how long the last attempt that worked took.
        self.took_ms: dict[Method[Any, Any], float] = {}

    def call(self, method: Method[Request, Reply], request: Request, delay_ms: float = 0) -> Reply:
        if self.closed or (self._dismissed and self._dismissed.is_set()):
            raise ExperimentError("the agent was dismissed")
        sent = time.perf_counter()
        if delay_ms:
            time.sleep(delay_ms / 1000)
        reply = self.connection.call(method, request)
        if delay_ms:
            time.sleep(delay_ms / 1000)
        self.took_ms[method] = 1000 * (time.perf_counter() - sent)
        return reply

    def exchange(self, method: Method[Request, Reply], request: Request, *, delay_ms: float) -> Reply:
        return persistently(partial(self.call, method, request, delay_ms))

    def close(self) -> None:
        self.closed = True
        self.connection.close()
