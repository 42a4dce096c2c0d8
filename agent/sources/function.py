"""Rewards from the user's own function, with concurrency, timeouts and retries."""

import threading
import time
from collections import deque
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from brigand.agent.sources.base import Source
from brigand.agent.sources.retries import Attempt, Retries
from brigand.agent.sources.reward_function import RewardFunction
from brigand.common.algorithms.registry import make_algorithm
from brigand.common.plugins import one_line
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.random_streams import REWARDS, random_stream
from brigand.common.stats.reward_models import reward_model
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Report

# Agents that replace lost ones count their pulls from far apart.
INDEXES_PER_LATE_RANK = 2**40


@dataclass(slots=True, eq=False)
class _Call:
    slot: int  # The arm's position in the batch.
    attempt: Attempt
    index: int
    deadline: float
    coroutine: Future[Any] | None = None


@dataclass
class _Batch:
    arms: list[int]
    wanted: list[int]
    # The slots that still want calls, in round-robin order.
    turns: deque[int]
    calls_left: float
    # Those that want calls, but wait for the outcome of one that is running.
    held: set[int] = field(default_factory=set)
    slots: list[int] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)


class FunctionSource(Source):
    """Worker threads make the calls; the thread that asked for the batch watches their deadlines.

    Python cannot kill a thread, so a plain call that times out is abandoned, and another worker takes its place.
    """

    real = True

    def __init__(self, function: RewardFunction, concurrency: int, definition: Definition, rank: int) -> None:
        super().__init__()
        self._function = function
        self._definition, self._settings, self._rank = definition, definition.settings, rank
        self._model = reward_model(self._settings)
        self._trials = make_algorithm(definition).trial_per_pull
        self._rng = random_stream(self._settings.seed, REWARDS, rank)
        lock = threading.Lock()
        self._work_arrived, self._batch_ended = threading.Condition(lock), threading.Condition(lock)
        self._batch = _Batch([], [], deque(), 0)
        self._running: set[_Call] = set()
        self._calls = 0
        self._retries = Retries(self._settings.retries)
        self._news, self._barren = Report(), False
        for _ in range(concurrency):
            self._start_worker()

    def pull(self, arms: Array, counts: Array) -> Evidence:
        turns, self.given_up = deque(np.flatnonzero(counts).tolist()), set()
        allowance = counts.sum() if self._settings.budget else np.inf
        with self._batch_ended:
            batch = self._batch = _Batch(arms.tolist(), counts.tolist(), turns, allowance)
            self._work_arrived.notify_all()
            while not self.stopped and (self._running or self._has_work):
                self._batch_ended.wait(self._abandon_overdue())
        if batch.rewards or self._news.failed_calls:
            self._barren = not batch.rewards
        rewards, model = np.array(batch.rewards), self._model
        if self._trials and self._settings.reward == "bounded":
            rewards = np.where(self._rng.uniform(model.low, model.high, len(rewards)) < rewards, model.high, model.low)
        return Evidence.of_rewards(np.array(batch.slots, int), rewards, len(arms))

    def annotate(self, report: Report) -> None:
        report.MergeFrom(self._news)
        report.barren = self._barren
        self._news = Report()

    def stop(self) -> None:
        with self._batch_ended:
            self.stopped = True
            for call in list(self._running):
                self._abandon(call)
            self._work_arrived.notify_all()
            self._batch_ended.notify()

    @property
    def _has_work(self) -> bool:
        return bool(self._batch.turns) and self._batch.calls_left > 0

    def _start_worker(self) -> None:
        threading.Thread(target=self._work, name="brigand-reward", daemon=True).start()

    def _work(self) -> None:
        while call := self._next_call():
            try:
                outcome: float | str = self._model.checked(self._make(call))
            except BaseException as error:  # Even SystemExit: it would end this thread, and not the agent.
                outcome = one_line(error)
            with self._batch_ended:
                if call not in self._running:
                    return
                self._running.remove(call)
                self._settle(call, outcome)

    def _next_call(self) -> _Call | None:
        with self._work_arrived:
            self._work_arrived.wait_for(lambda: self.stopped or self._has_work)
            if self.stopped:
                return None
            batch, agents = self._batch, self._settings.agents
            slot = batch.turns.popleft()
            batch.wanted[slot] -= 1
            batch.calls_left -= 1
            attempt = self._retries.attempt(batch.arms[slot])
            if batch.wanted[slot] and self._retries.goes_singly(attempt.arm):
                batch.held.add(slot)
            elif batch.wanted[slot]:
                batch.turns.append(slot)
            late = self._rank >= agents
            index = self._rank * INDEXES_PER_LATE_RANK + self._calls if late else self._rank + agents * self._calls
            self._calls += 1
            call = _Call(slot, attempt, index, time.monotonic() + attempt.pause + self._settings.pull_timeout)
            self._running.add(call)
            return call

    def _make(self, call: _Call) -> Any:
        if call.attempt.pause:
            time.sleep(call.attempt.pause)
            if self.stopped:
                return None
        outcome = self._function.start(self._definition, call.attempt.arm, call.index)
        if isinstance(outcome, Future):
            call.coroutine = outcome
            return outcome.result()
        return outcome

    def _settle(self, call: _Call, outcome: float | str) -> None:
        """Count a reward, or act on the cause of a failure."""
        batch = self._batch
        if isinstance(outcome, str):
            self._fail(call, outcome)
        else:
            batch.slots.append(call.slot)
            batch.rewards.append(outcome)
            self._retries.worked(call.attempt)
            if call.slot in batch.held:
                batch.held.remove(call.slot)
                batch.turns.append(call.slot)
                self._work_arrived.notify_all()
        if not self._running and not self._has_work:
            self._batch_ended.notify()

    def _fail(self, call: _Call, cause: str) -> None:
        batch, slot, arm = self._batch, call.slot, call.attempt.arm
        self._news.failed_calls += 1
        self._news.last_failure = cause
        if arm in self.given_up:
            return
        if slot in batch.held:
            batch.held.remove(slot)
        elif batch.wanted[slot]:
            batch.turns.remove(slot)
        if self._retries.run_out(call.attempt):
            self.given_up.add(arm)
            self._news.given_up[arm] = cause
            return
        batch.wanted[slot] += 1
        if self._retries.goes_singly(arm) and any(other.slot == slot for other in self._running):
            batch.held.add(slot)
        else:
            batch.turns.insert(len(batch.turns) if self._retries.goes_last(arm) else 0, slot)
            self._work_arrived.notify()

    def _abandon_overdue(self) -> float:
        """Returns the time until another call could be overdue."""
        now, timeout = time.monotonic(), self._settings.pull_timeout
        overdue = [call for call in self._running if call.deadline <= now]
        for call in overdue:
            self._abandon(call)
            self._settle(call, f"timed out after {timeout:g} s; raise --pull-timeout if that is too soon")
            self._start_worker()
        return 0 if overdue else min((call.deadline - now for call in self._running), default=timeout)

    def _abandon(self, call: _Call) -> None:
        self._running.remove(call)
        if call.coroutine:
            call.coroutine.cancel()
