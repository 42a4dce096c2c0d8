"""Decisions drawn ahead. Between refreshes Thompson sampling has fixed probabilities, so `choose` only takes one."""

import struct
from bisect import bisect
from collections.abc import Hashable, Iterator
from itertools import accumulate
from typing import Any

import numpy as np

from brigand.common.live.observations import NO_DECISIONS, NO_REWARDS, Decisions, Observations, Policy, Rewards
from brigand.common.live.tokens import split_rows
from brigand.common.stats.evidence import Array

# How a decision was drawn: these fields, then its policy's conditions. It is all that a reward needs besides times.
DRAW = np.dtype([("slot", "<i8"), ("arm", "<u8"), ("probability", "<f8")])
DRAW_FIELDS = struct.Struct("<qQd")
# Tuples are the quickest to take, but thousands of new ones set off the garbage collector, which stops every thread.
MOST_TUPLES = 256

# The arm, its probability and its draw.
PresampledDecision = tuple[Any, float, bytes]
NONE_LEFT: Iterator[PresampledDecision] = iter(())


class PolicySampler:
    """Draws from a policy. Single draws are cheaper than a batch until the policy has been used often."""

    __slots__ = ("_arms", "_cumulative", "_keys", "_policy", "taken")

    def __init__(self, policy: Policy, arms: Array, keys: Array) -> None:
        """`arms` and `keys` are by slot."""
        self._policy, self._arms, self._keys, self.taken = policy, arms, keys, 0
        chances = policy.probabilities
        self._cumulative = list(accumulate(chances)) if isinstance(chances, list) else np.add.accumulate(chances).data

    def draw(self, uniform: float) -> PresampledDecision:
        """`uniform` is below 1."""
        self.taken += 1
        slots, probabilities, conditions = self._policy
        place = bisect(self._cumulative, uniform * self._cumulative[-1])
        slot, probability = slots[place], float(probabilities[place])
        return self._arms[slot], probability, DRAW_FIELDS.pack(slot, self._keys.item(slot), probability) + conditions

    def batch(self, size: int, rng: np.random.Generator) -> "DecisionBatch":
        return DecisionBatch(self._policy, self._arms, self._keys, size, rng)


class DecisionBatch:
    """Any thread may take from `decisions` without a lock, since `next` on iterators written in C is atomic."""

    def __init__(self, policy: Policy, arms: Array, keys: Array, size: int, rng: np.random.Generator) -> None:
        self._conditions, self.size = policy.conditions, size
        counts = rng.multinomial(size, policy.probabilities)
        drawn = np.flatnonzero(counts)
        slots, probabilities = np.asarray(policy.slots)[drawn], np.asarray(policy.probabilities)[drawn]
        self._draws = table = np.empty(len(drawn), DRAW)
        table["slot"], table["arm"], table["probability"] = slots, keys[slots], probabilities
        draws = table.view(f"V{DRAW.itemsize}").astype(object)
        if policy.conditions:
            draws[:] = [draw + policy.conditions for draw in draws]
        self._order = order = np.arange(len(drawn)).repeat(counts[drawn])
        rng.shuffle(order)
        columns = arms[slots], probabilities.astype(object), draws
        self.decisions: Iterator[PresampledDecision]
        if len(drawn) <= MOST_TUPLES:
            self.decisions = self._cursor = np.fromiter(zip(*columns, strict=True), object)[order].flat
        else:
            self._cursor, *others = (column[order].flat for column in columns)
            self.decisions = zip(self._cursor, *others)  # noqa: B905  `close` ends the first early.
        self._counted = 0

    @property
    def taken(self) -> int:
        return min(self._cursor.index, len(self._order))

    @property
    def spent(self) -> bool:
        return bool(self._cursor.index == self.size)

    def newly_taken(self, decided: float, conditions: dict[bytes, int]) -> Decisions | None:
        """Those taken since this was last asked."""
        counted, self._counted = self._counted, self.taken
        if counted == self._counted:
            return None
        counts = np.bincount(self._order[counted : self._counted])
        arms = np.flatnonzero(counts)
        draws, number = self._draws[arms], conditions.setdefault(self._conditions, len(conditions))
        times, numbers = np.full(len(arms), decided), np.full(len(arms), number)
        return Decisions(times, draws["slot"], draws["probability"], numbers, counts[arms])

    def close(self) -> None:
        """Withdraw the rest in one atomic step, so that no thread takes a decision that goes uncounted."""
        self._order = self._order[: self.size - len(list(self._cursor))]


class DecisionPool:
    """The batches in use, each under the key of its `among` and context, and the rewards for their decisions.

    Invariant: `take` reports each decision that was taken, and each reward, exactly once.
    Only `plain`, `by_key`, `drawn` and `rewards` may be touched without the caller's lock.
    """

    def __init__(self) -> None:
        self.plain = NONE_LEFT
        self.by_key: dict[Hashable, Iterator[PresampledDecision]] = {}
        # A draw, the time of its decision and the reward, and so on.
        self.rewards: list[Any] = []
        self.batches: dict[Hashable, DecisionBatch] = {}
        self.closed: list[DecisionBatch] = []
        # The time that the batches' decisions are given, since they have none of their own.
        self.batch_time = 0.0
        # A draw that was made singly and its time, and so on.
        self.drawn: list[Any] = []

    def open(self, key: Hashable, batch: DecisionBatch) -> None:
        self.batches[key] = batch
        if key is None:
            self.plain = batch.decisions
        else:
            self.by_key[key] = batch.decisions

    def close(self, key: Hashable) -> DecisionBatch:
        batch = self.batches.pop(key)
        self.by_key.pop(key, None)
        batch.close()
        self.closed.append(batch)
        return batch

    @property
    def uncollected(self) -> int:
        """A measure of the memory that `take` would free."""
        return len(self.rewards) + len(self.drawn) + 100 * len(self.closed)

    def take(self, now: float) -> Observations | None:
        """What has happened since this was last asked."""
        conditions: dict[bytes, int] = {}
        batches, self.closed = [*self.closed, *self.batches.values()], []
        parts = [taken for batch in batches if (taken := batch.newly_taken(self.batch_time, conditions))]
        if drawn := _emptied(self.drawn):
            draws, numbers = split_rows(drawn[::2], DRAW, conditions)
            times, ones = _floats(drawn[1::2]), np.ones(len(draws), np.int64)
            parts.append(Decisions(times, draws["slot"], draws["probability"], numbers, ones))
        decisions = Decisions(*map(np.concatenate, zip(*parts, strict=True))) if parts else NO_DECISIONS
        rewards = NO_REWARDS
        if rewarded := _emptied(self.rewards):
            draws, numbers = split_rows(rewarded[::3], DRAW, conditions)
            times, values = _floats(rewarded[1::3]), _floats(rewarded[2::3])
            rewards = Rewards(times, draws["slot"], draws["probability"], numbers, np.full(len(draws), now), values)
        return Observations(decisions, rewards, list(conditions)) if conditions else None


def _emptied(items: list[Any]) -> list[Any]:
    """What was in a list that other threads may be appending to."""
    taken = items[:]
    del items[: len(taken)]
    return taken


def _floats(items: list[float]) -> Array:
    return np.frombuffer(struct.Struct(f"{len(items)}d").pack(*items))
