"""An agent's slots: threads that make the leased calls, each within its time limit."""

import math
import threading
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from brigand.common.stats.reward_models import RewardModel

# A slot goes on without waiting for the server only while its unstored calls have taken less than this in all. So a
# crash costs no more work than was under way, yet calls that take no time are stored in bulk.
UNSTORED_S = 0.002


@dataclass(slots=True, eq=False)
class Call:
    serial: int
    arm: int
    case: int
    kind: int
    started: float = 0.0
    seconds: float = 0.0
    reward: float = math.nan
    error: BaseException | None = None
    coroutine: Future[Any] | None = None

    @property
    def load(self) -> float:
        """How much of a slot it keeps until it is stored. A failure keeps them all: it may be an outage's first."""
        return math.inf if self.error else min(self.seconds / UNSTORED_S, 1)


class CallExecutor:
    """A call goes from `queued` to `running` to `ended`. Hold `news`, which is notified at each end, to touch them.

    Invariant: no call starts unless those running, and the load of those not yet stored, are below the concurrency.
    Python cannot kill a thread, so a plain call that times out is abandoned, and another thread takes its place.
    """

    def __init__(self, start: Callable[[Call], Any], model: RewardModel, concurrency: int, timeout: float) -> None:
        self._start, self._model, self.concurrency, self._timeout = start, model, concurrency, timeout
        self.lock = threading.Lock()
        self.news, self._work = threading.Condition(self.lock), threading.Condition(self.lock)
        self.queued: deque[Call] = deque()
        self.running: set[Call] = set()
        self.ended: list[Call] = []
        self._unstored, self._closed = 0.0, False
        for _ in range(concurrency):
            self._add_thread()

    def stored(self) -> None:
        """All that was taken from `ended` has been stored, and `queued` may have grown."""
        self._unstored = sum(call.load for call in self.ended)
        self._work.notify(len(self.queued))

    def close(self) -> list[Call]:
        """Returns the calls that will now never end."""
        self._closed, unfinished = True, [*self.running, *self.queued]
        self.queued.clear()
        for call in list(self.running):
            self._abandon(call)
        self._work.notify_all()
        return unfinished

    def end_overdue(self) -> float:
        """Returns the time until another call could be overdue."""
        now = time.perf_counter()
        for call in [call for call in self.running if now - call.started >= self._timeout]:
            self._abandon(call)
            cause = f"timed out after {self._timeout:g} s; raise --pull-timeout if that is too soon"
            self._end(call, math.nan, TimeoutError(cause), now)
            self._add_thread()
        return min((call.started for call in self.running), default=now) + self._timeout - now

    def _abandon(self, call: Call) -> None:
        self.running.remove(call)
        if call.coroutine:
            call.coroutine.cancel()

    def _end(self, call: Call, reward: float, error: BaseException | None, now: float) -> None:
        call.reward, call.error, call.seconds = reward, error, now - call.started
        self._unstored += call.load
        self.ended.append(call)
        self.news.notify()

    def _add_thread(self) -> None:
        threading.Thread(target=self._make_calls, name="brigand-reward", daemon=True).start()

    def _make_calls(self) -> None:
        while call := self._next():
            reward, error = math.nan, None
            try:
                outcome = self._start(call)
                if isinstance(outcome, Future):
                    call.coroutine = outcome
                    outcome = outcome.result()
                reward = self._model.checked(outcome)
            except BaseException as raised:  # Even SystemExit: it would end this thread, and not the agent.
                error = raised
            now = time.perf_counter()
            with self.lock:
                if call not in self.running:
                    return
                self.running.remove(call)
                self._end(call, reward, error, now)

    def _next(self) -> Call | None:
        with self.lock:
            while not (self._closed or (self.queued and len(self.running) + self._unstored < self.concurrency)):
                self._work.wait()
            if self._closed:
                return None
            call = self.queued.popleft()
            call.started = time.perf_counter()
            self.running.add(call)
            return call
