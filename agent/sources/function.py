"""Real rewards. Each call is leased from the server, which stores its outcome and decides on any retry."""

import logging
import threading
import time
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable

import numpy as np

from brigand.agent.sources.base import Source
from brigand.agent.sources.reward_function import Caller, describe
from brigand.agent.sources.slots import Call, CallExecutor
from brigand.common.algorithms.registry import make_algorithm
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.random_streams import REWARDS, random_stream
from brigand.common.stats.reward_models import reward_model
from brigand.proto.rounds_pb2 import Report, Welcome
from brigand.proto.search_pb2 import LeaseReply, LeaseRequest, Leases

log = logging.getLogger(__name__)

# Quick calls are asked for ahead: twice as many as were just made, up to this many. Any that wait this long go back.
MOST_AHEAD, LONGEST_WAIT_S = 4_000, 0.5


class FunctionSource(Source):
    """One thread talks to the server for as long as the agent has its seat. In a search that is all there is to do.

    Invariant: each pull of the batch under way is `_wanted`, asked for, leased and in `_owed`, or rewarded and stored.
    """

    real = True

    def __init__(
        self, caller: Caller, concurrency: int, welcome: Welcome, exchange: Callable[[LeaseRequest], LeaseReply]
    ) -> None:
        super().__init__()
        self._caller, self._exchange, self._definition = caller, exchange, welcome.definition
        settings = self._definition.settings
        self._model, self._rng = reward_model(settings), random_stream(settings.seed, REWARDS, welcome.rank)
        self._trials = settings.reward == "bounded" and make_algorithm(self._definition).trial_per_pull
        self._seat = LeaseRequest(experiment=self._definition.uid, member=welcome.member)
        self._slots = CallExecutor(self._start, self._model, concurrency, settings.pull_timeout)
        self._batch_done = threading.Condition(self._slots.lock)
        # The batch under way: by arm, in round-robin order, how many more calls it wants; serials; and rewards by arm.
        self._wanted: OrderedDict[int, int] = OrderedDict()
        self._owed: set[int] = set()
        self._rewards: defaultdict[int, list[float]] = defaultdict(list)
        self._in_batch = self._urgent = self._leaving = self._finished = False
        self._kinds_told: set[str] = set()
        self._outage, self._fed_at = "", 0.0
        # The server's last word.
        self.failure = ""
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._lease_calls, name="brigand-lease", daemon=True)
        self._thread.start()

    def _start(self, call: Call) -> object:
        return self._caller.start(call.arm, call.case, call.serial)

    def pull(self, arms: Array, counts: Array) -> Evidence:
        with self._batch_done:
            self.given_up, self._rewards = set(), defaultdict(list)
            for arm, count in zip(arms.tolist(), counts.tolist(), strict=True):
                self._want(arm, count)
            self._in_batch = self._urgent = True
            self._slots.news.notify()
            self._batch_done.wait_for(lambda: self._finished or not self._in_batch)
        places, rewards, model = list[int](), list[float](), self._model
        for place, (arm, count) in enumerate(zip(arms.tolist(), counts.tolist(), strict=True)):
            theirs, self._rewards[arm] = self._rewards[arm][:count], self._rewards[arm][count:]
            places += [place] * len(theirs)
            rewards += theirs
        values = np.array(rewards)
        if self._trials:
            values = np.where(self._rng.uniform(model.low, model.high, len(values)) < values, model.high, model.low)
        return Evidence.of_rewards(np.array(places, int), values, len(arms))

    def annotate(self, report: Report) -> None:
        """The server knows all that there is to tell."""

    def stop(self) -> None:
        with self._slots.news:
            self.stopped = True
            self._slots.news.notify()

    def wait(self) -> None:
        """Until it has stopped, and told the server all. Raises what the server refused it with, if anything."""
        self._thread.join()
        if self._error:
            raise self._error

    def leave(self, patience_s: float) -> None:
        """Stop, and give up the seat."""
        self._leaving = True
        self.stop()
        self._thread.join(patience_s)

    def _want(self, arm: int, count: int = 1) -> None:
        if count > 0 and arm not in self.given_up:
            self._wanted[arm] = self._wanted.get(arm, 0) + count

    def _lease_calls(self) -> None:
        slots, pause, last = self._slots, 0.0, False
        try:
            while not last:
                with slots.news:
                    self._await_news(pause)
                    last, ended, slots.ended = self.stopped, slots.ended, []
                    request = self._request(ended, last=last)
                reply = self._exchange(request)
                self._tell_outage(reply.outage)
                with slots.news:
                    self._take(ended, request, reply)
                self.failure, last, pause = reply.failure, last or reply.over, reply.pause_s
        except Exception as error:
            self._error = error
        finally:
            with slots.news:
                slots.close()
                self.stopped = self._finished = True
                self._batch_done.notify_all()

    def _await_news(self, pause: float) -> None:
        slots, until = self._slots, time.monotonic() + pause
        while True:
            overdue_in, left = slots.end_overdue(), until - time.monotonic()
            if slots.ended or self.stopped or self._urgent or left <= 0:
                self._urgent = False
                return
            slots.news.wait(min(overdue_in, left))

    def _request(self, ended: list[Call], *, last: bool) -> LeaseRequest:
        slots, request = self._slots, LeaseRequest(leaving=last and self._leaving)
        request.MergeFrom(self._seat)
        request.serials.extend([call.serial for call in ended])
        request.rewards.extend([call.reward for call in ended])
        request.seconds.extend([call.seconds for call in ended])
        failed = [call for call in ended if call.error]
        for call in failed:
            self._describe(call, request)
        returned = slots.close() if last else []
        if failed or time.monotonic() - self._fed_at > LONGEST_WAIT_S:
            returned += slots.queued
            slots.queued.clear()
        request.returned.extend([call.serial for call in returned])
        for call in (*failed, *returned):
            if call.serial in self._owed:
                self._owed.remove(call.serial)
                self._want(call.arm)
        if not last:
            ahead = 0 if failed else min(2 * sum(call.load < 0.5 for call in ended), MOST_AHEAD)
            request.room = max(slots.concurrency + ahead - len(slots.running) - len(slots.queued), 0)
            request.arms.extend(self._next_wanted(request.room))
        return request

    def _describe(self, call: Call, request: LeaseRequest) -> None:
        assert call.error
        failure = request.failures[call.serial]
        failure.cause, kind, trace = describe(call.error)
        if kind not in self._kinds_told:
            self._kinds_told.add(kind)
            failure.traceback.kind = kind
            failure.traceback.text = (
                f"The reward function failed on {self._caller.label(call.arm, call.case)}:\n{trace}"
            )
            log.info("%s", failure.traceback.text)

    def _next_wanted(self, room: int) -> list[int]:
        arms: list[int] = []
        while self._wanted and len(arms) < room:
            arm, count = self._wanted.popitem(last=False)
            arms.append(arm)
            self._want(arm, count - 1)
        return arms

    def _take(self, ended: list[Call], request: LeaseRequest, reply: LeaseReply) -> None:
        slots, leases, unanswered = self._slots, reply.leases, Counter(request.arms[:])
        for call in ended if self._owed else ():
            if call.serial in self._owed:
                self._owed.remove(call.serial)
                self._rewards[call.arm].append(call.reward)
        for call in map(Call, leases.serials[:], leases.arms[:], leases.cases[:], leases.kinds[:]):
            if request.arms and call.kind != Leases.PROBE:
                unanswered[call.arm] -= 1
                self._owed.add(call.serial)
            if call.kind == Leases.REUSE:
                call.reward = reply.known[call.serial]
            (slots.ended if call.kind == Leases.REUSE else slots.queued).append(call)
        if leases.serials:
            self._seat.next_serial, self._fed_at = max(leases.serials) + 1, time.monotonic()
        for arm in reply.set_aside:
            self.given_up.add(arm)
            self._wanted.pop(arm, None)
        for arm, count in unanswered.items():
            self._want(arm, count)
        self._urgent |= bool(reply.set_aside)
        slots.stored()
        if self._in_batch and not (self._wanted or self._owed):
            self._in_batch = False
            self._batch_done.notify()

    def _tell_outage(self, outage: str) -> None:
        if bool(outage) != bool(self._outage):
            log.info("%s", f"every call fails, so the fleet is paused: {outage}" if outage else "calls work again")
        self._outage = outage
