"""The gRPC driver of a policy: joins an experiment played in rounds, and stays until it ends."""

import logging
import os
import secrets
import socket
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource, Source
from brigand.agent.sources.function import FunctionSource
from brigand.agent.sources.reward_function import RewardFunction
from brigand.common import plugins
from brigand.common.algorithms.registry import allow_rule
from brigand.common.errors import BrigandError, ExperimentError, NotFoundError, StaleError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.rpc.connection import Connection, persistently
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Report, Seat, Welcome

log = logging.getLogger(__name__)

STAND_BY_PAUSE_S = 1.0
ATTEND_PAUSE_S = 0.3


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
    # The elimination rule, as module:Class, if the experiment has one of its own.
    rule: str | None = None

    def run(self) -> None:
        """Waits for the server and the experiment if need be, and outlasts their outages."""
        # Faults in the user's code show before a seat is taken.
        make_source = self._source_maker()
        if self.rule:
            allow_rule(self.rule)
        connection, member = Connection(self.server), 0
        try:
            while True:
                welcome = self._join(connection, member)
                member = welcome.member
                if welcome.admission == Welcome.ENDED:
                    log.info("%s is over", self.experiment)
                    return None
                try:
                    return self._play(connection, welcome, make_source(welcome.definition, welcome.rank))
                except StaleError as error:
                    log.warning("%s", error)
        finally:
            connection.close()

    def _join(self, connection: Connection, former: int) -> Welcome:
        real = self.reward_fn is not None
        request = JoinRequest(experiment=self.experiment, request=secrets.randbits(63) + 1, replaces=former, real=real)
        request.label = f"{socket.gethostname()}:{os.getpid()}"
        request.concurrency = self.concurrency if real else 1
        join = partial(persistently, partial(connection.call, methods.JOIN, request))
        welcome = join(despite=(UnavailableError, NotFoundError))
        if welcome.admission == Welcome.STAND_BY:
            log.info("%s has all its agents; standing by to replace one", self.experiment)
        while welcome.admission == Welcome.STAND_BY:
            time.sleep(STAND_BY_PAUSE_S)
            welcome = join()
        return welcome

    def _source_maker(self) -> Callable[[Definition, int], Source]:
        if self.reward_fn is None:
            return SimulatedSource
        function = plugins.load(self.reward_fn) if isinstance(self.reward_fn, str) else self.reward_fn
        return partial(FunctionSource, RewardFunction(function), self.concurrency)

    def _play(self, connection: Connection, welcome: Welcome, source: Source) -> None:
        log.info("joined %s as agent %d", self.experiment, welcome.rank)
        seat = Seat(experiment=welcome.definition.uid, member=welcome.member)
        threading.Thread(target=_attend, args=(connection, seat, source), name="brigand-attend", daemon=True).start()
        try:
            policy = RoundsAgent(welcome, source)
            directive, latency_ms = persistently(partial(self._exchange, connection, policy.open()))
            while directive.task != Directive.DONE:
                report = policy.follow(directive)
                report.latency_ms = latency_ms
                directive, latency_ms = persistently(partial(self._exchange, connection, report))
        finally:
            source.stop()
        if directive.failure:
            raise ExperimentError(directive.failure)
        log.info("%s is over", self.experiment)

    def _exchange(self, connection: Connection, report: Report) -> tuple[Directive, float]:
        sent = time.perf_counter()
        self._cross_link()
        directive = connection.call(methods.EXCHANGE, report)
        self._cross_link()
        # A repeated call is answered with the wait of the first, which may be longer than this one took.
        return directive, max(1000 * (time.perf_counter() - sent) - directive.wait_ms, 0)

    def _cross_link(self) -> None:
        if self.delay_ms:
            time.sleep(self.delay_ms / 1000)


def _attend(connection: Connection, seat: Seat, source: Source) -> None:
    """Show that this agent lives, and stop its pulls once they are of no use."""
    while not source.stopped:
        try:
            for notice in connection.stream(methods.ATTEND, seat):
                if notice.stop:
                    source.stop()
            time.sleep(ATTEND_PAUSE_S)
        except UnavailableError:
            time.sleep(ATTEND_PAUSE_S)
        except BrigandError:
            source.stop()
