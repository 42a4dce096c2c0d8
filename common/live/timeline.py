"""Live traffic counted by arm and stretch of time, so that arms are compared only where they were shown together.

Plain totals mislead: when all rates swing through the day, an arm that got little traffic lately keeps an old rate.
The same comparison makes a bucket usable before its reward window has closed, since all its arms are equally unripe.
"""

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Self

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import pack_rows
from brigand.common.stats.reward_models import Bounded, RewardModel
from brigand.common.stats.time_effects import remove_time_effects

TICK_S = 600
RECENT_BUCKETS = 36
BUCKETS_PER_WINDOW = 24


def arm_keys(names: Iterable[str]) -> Array:
    """What stands for arms on the wire, so that processes need not agree on their order."""
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")


@dataclass(slots=True)
class Tally:
    """How often each arm was chosen, and the rewards reported for it."""

    decisions: Array
    rewards: Evidence

    @classmethod
    def empty(cls, arms: int) -> Self:
        return cls(np.zeros(arms), Evidence.empty(arms))

    @classmethod
    def of_rows(cls, rows: Array) -> Self:
        return cls(rows[0], Evidence(*rows[1:]))

    def packed(self) -> bytes:
        return pack_rows([self.decisions, *self.rewards.rows])

    def grouped(self, groups: Array, size: int) -> "Tally":
        return Tally(np.bincount(groups, self.decisions, size), self.rewards.grouped(groups, size))

    def padded(self, arms: int) -> "Tally":
        missing = arms - len(self.decisions)
        return Tally(np.pad(self.decisions, (0, missing)), self.rewards.padded(arms)) if missing else self

    def __getitem__(self, arms: Array) -> "Tally":
        return Tally(self.decisions[arms], self.rewards[arms])

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.decisions + other.decisions, self.rewards + other.rewards)


class Timeline:
    """Recent buckets, each under its first tick, and an archive of older ones. Its size does not grow with time."""

    def __init__(self, model: RewardModel, window: float, arms: int) -> None:
        self._model, self._window, self._arms = model, window, arms
        self._ticks_per_bucket = max(math.ceil(window / BUCKETS_PER_WINDOW / TICK_S), 1)
        self.buckets: dict[int, Tally] = {}
        # The archived buckets' plain sum, and what they showed of how the arms compare.
        self.past = Tally.empty(arms)
        self.archive = Evidence.empty(arms)

    def bucket_of(self, tick: int, now: float) -> int:
        """What is too old for a bucket of its own goes to the oldest; what lies in the future, to the newest."""
        width, newest = self._ticks_per_bucket, int(now // TICK_S)
        return max(min(tick, newest) // width, newest // width - RECENT_BUCKETS + 1) * width

    def add(self, bucket: int, tally: Tally) -> None:
        self.buckets[bucket] = self.buckets[bucket] + tally if bucket in self.buckets else tally

    def widen(self, arms: int) -> None:
        self._arms = arms
        self.buckets = {bucket: tally.padded(arms) for bucket, tally in self.buckets.items()}
        self.past, self.archive = self.past.padded(arms), self.archive.padded(arms)

    def age(self, now: float) -> list[int]:
        """Archive the buckets that are too old, and return them."""
        oldest = self.bucket_of(0, now)
        old = [bucket for bucket in self.buckets if bucket < oldest]
        if old:
            tallies = [self.buckets.pop(bucket) for bucket in old]
            self.archive, self.past = self._compared(tallies), sum(tallies, self.past)
        return old

    def total(self) -> Tally:
        return reduce(Tally.__add__, self.buckets.values(), self.past)

    def pulls(self) -> float:
        """The pulls of `outcomes(total())`, without the cost of pooling the rewards."""
        tallies = [self.past, *self.buckets.values()]
        rewarded = sum(tally.rewards.pulls for tally in tallies)
        return float(
            np.sum(np.maximum(rewarded, sum(tally.decisions for tally in tallies)) if self._window else rewarded)
        )

    def outcomes(self, tally: Tally) -> Evidence:
        """The rewards, and under a reward window a 0 for each decision that has none."""
        if not self._window:
            return tally.rewards
        zeros = np.zeros(self._arms)
        return tally.rewards + Evidence(np.maximum(tally.decisions - tally.rewards.pulls, 0), zeros, zeros)

    def comparable(self) -> Evidence:
        return self._compared(list(self.buckets.values()))

    def _compared(self, tallies: list[Tally]) -> Evidence:
        stretches = [seen for seen in (self.archive, *map(self.outcomes, tallies)) if seen.pulls.any()]
        return remove_time_effects(self._model, stretches) if len(stretches) > 1 else (stretches or [self.archive])[0]

    def only_successes(self) -> bool:
        """Whether it looks as if only clicks are reported though there is no window, so every arm seems perfect."""
        if self._window or not isinstance(self._model, Bounded):
            return False
        tallies = [self.past, *self.buckets.values()]
        reported = sum(tally.rewards.pulls.sum() for tally in tallies)
        if reported < 3 or sum(tally.decisions.sum() for tally in tallies) < 1.1 * reported + 10:
            return False
        return bool(sum(self._model.successes(tally.rewards).sum() for tally in tallies) > reported - 1e-6)
