"""Decisions drawn ahead. Between refreshes Thompson sampling has fixed probabilities, so `choose` only takes one."""

import struct
from bisect import bisect
from collections.abc import Hashable, Iterator
from itertools import accumulate
from operator import length_hint
from typing import Any

import numpy as np

from brigand.common.live.observations import NO_DECISIONS, NO_REWARDS, Decisions, Observations, Policy, Rewards
from brigand.common.live.tokens import split_rows
from brigand.common.stats.evidence import Array

# How a decision was drawn: these fields, then its policy's conditions. It is all that a reward needs besides times.
DRAW = np.dtype([("slot", "<i8"), ("arm", "<u8"), ("probability", "<f8")])
DRAW_FIELDS = struct.Struct("<qQd")

# The arm, its probability and its draw.
PresampledDecision = tuple[Any, float, bytes]
NONE_LEFT: Iterator[PresampledDecision] = iter(())


class UnbatchedSampler:
    """Draws from a policy one at a time, which is cheaper than a batch until the policy has been used often."""

    __slots__ = ("_cumulative", "policy", "taken")

    def __init__(self, policy: Policy) -> None:
        self.policy, self.taken, chances = policy, 0, policy.probabilities
        self._cumulative = list(accumulate(chances if isinstance(chances, list) else chances.tolist()))

    def draw(self, arms: Array, keys: Array, uniform: float) -> PresampledDecision:
        """`arms` and `keys` are by slot, and `uniform` is below 1."""
        self.taken += 1
        slots, probabilities, conditions = self.policy
        place = bisect(self._cumulative, uniform * self._cumulative[-1])
        slot, probability = slots[place], float(probabilities[place])
        return arms[slot], probability, DRAW_FIELDS.pack(slot, keys.item(slot), probability) + conditions


class DecisionBatch:
    """Any thread may take from `decisions` without a lock, since `next` on a list's iterator is atomic."""

    def __init__(self, policy: Policy, arms: Array, keys: Array, size: int, rng: np.random.Generator) -> None:
        """`arms` and `keys` are by slot."""
        self.policy, self.size = policy, size
        counts = rng.multinomial(size, policy.probabilities)
        drawn = np.flatnonzero(counts)
        slots, probabilities = np.asarray(policy.slots)[drawn], np.asarray(policy.probabilities)[drawn]
        self._draws = table = np.empty(len(drawn), DRAW)
        table["slot"], table["arm"], table["probability"] = slots, keys[slots], probabilities
        draws = [draw + policy.conditions for draw in table.view(f"V{DRAW.itemsize}").tolist()]
        distinct = np.fromiter(zip(arms[slots].tolist(), probabilities.tolist(), draws, strict=True), object)
        self._order = np.arange(len(drawn)).repeat(counts[drawn])
        rng.shuffle(self._order)
        self.decisions: Iterator[PresampledDecision] = iter(distinct[self._order].tolist())
        self._counted = 0

    @property
    def taken(self) -> int:
        return len(self._order) - length_hint(self.decisions)

    def newly_taken(self, decided: float, conditions: dict[bytes, int]) -> Decisions | None:
        """Those taken since this was last asked."""
        counted, self._counted = self._counted, self.taken
        if counted == self._counted:
            return None
        counts = np.bincount(self._order[counted : self._counted])
        arms = np.flatnonzero(counts)
        draws, number = self._draws[arms], conditions.setdefault(self.policy.conditions, len(conditions))
        times, numbers = np.full(len(arms), decided), np.full(len(arms), number)
        return Decisions(times, draws["slot"], draws["probability"], numbers, counts[arms])

    def close(self) -> None:
        """Withdraw the rest in one atomic step, so that no thread takes a decision that goes uncounted."""
        self._order = self._order[: len(self._order) - len(list(self.decisions))]


class DecisionPool:
    """The batches in use, each under the key of its `among` and context, and the rewards for their decisions.

    Invariant: `take` reports each decision that was taken, and each reward, exactly once.
    Only `plain`, `by_key` and `rewards` may be touched without the caller's lock.
    """

    def __init__(self) -> None:
        self.plain = NONE_LEFT
        self.by_key: dict[Hashable, Iterator[PresampledDecision]] = {}
        # A draw, the time of its decision and the reward, and so on.
        self.rewards: list[Any] = []
        self.batches: dict[Hashable, DecisionBatch] = {}
        self.closed: list[DecisionBatch] = []
        self.singles: dict[Hashable, UnbatchedSampler] = {}
        # The draws that were made singly.
        self.drawn: list[bytes] = []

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

    def withdraw(self) -> None:
        """Take all policies out of use."""
        for key in list(self.batches):
            self.close(key)
        self.singles.clear()

    def take(self, decided: float, now: float) -> Observations | None:
        """What has happened since this was last asked. The decisions are dated `decided`."""
        conditions: dict[bytes, int] = {}
        batches, self.closed = [*self.closed, *self.batches.values()], []
        parts = [taken for batch in batches if (taken := batch.newly_taken(decided, conditions))]
        if self.drawn:
            draws, numbers = split_rows(self.drawn, DRAW, conditions)
            times, self.drawn = np.full(len(draws), decided), []
            parts.append(Decisions(times, draws["slot"], draws["probability"], numbers, np.ones(len(draws), np.int64)))
        decisions = Decisions(*map(np.concatenate, zip(*parts, strict=True))) if parts else NO_DECISIONS
        rewards = NO_REWARDS
        if taken_rewards := self.rewards[:]:
            del self.rewards[: len(taken_rewards)]  # Other threads may be appending.
            draws, numbers = split_rows(taken_rewards[::3], DRAW, conditions)
            times, values = (np.fromiter(taken_rewards[start::3], float, len(draws)) for start in (1, 2))
            rewards = Rewards(times, draws["slot"], draws["probability"], numbers, np.full(len(draws), now), values)
        return Observations(decisions, rewards, list(conditions)) if conditions else None
