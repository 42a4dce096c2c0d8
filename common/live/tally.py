"""Observations summed by time, arm and rival. Tallies add, so they can travel as deltas and be stored as a journal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from brigand.common.stats.evidence import Array, Evidence

# The finest division of time.
TICK_S = 2.0
# What a cell's `rival` is when it is no arm: decisions among all arms, or among some. Below these, delay bin b of the
# rewards is FIRST_DELAY - b. Cells with a true rival count the decisions of RESTRICTED again, each weighted by the
# chance that the rival had.
UNRESTRICTED, RESTRICTED, FIRST_DELAY = -1, -2, -3
# A tally that keeps growing has about this many stretches of time for each doubling of age, and this many cells of
# pairs. Beyond that, the lightest pairs go.
STRETCHES_PER_OCTAVE, MOST_PAIRS = 8, 250_000


class Cells(NamedTuple):
    """The rows of a tally's table."""

    time: Array
    arm: Array
    rival: Array
    decisions: Array
    pulls: Array
    total: Array
    # The root of M2, which would itself underflow for rewards near 1e-160.
    scatter: Array
    # The mean of the weights, by which a weighted mean is less noisy than its pulls suggest.
    weight: Array


def stretch_of(
    times: Array, now: float, per_octave: float, finest: float = TICK_S, widest: Array | float = math.inf
) -> Array:
    """The middle of the stretch that holds each time. Widths double with age, and a stretch only ever joins others."""
    width = 2.0 ** np.floor(np.log2(np.maximum((now - times) / per_octave, 1)))
    width /= 1 + ((times // width + 1) * width > now - per_octave * width)
    width = np.minimum(np.maximum(width, finest), widest)
    return np.asarray((times // width + 0.5) * width)


def factorized(values: Array) -> tuple[Array, Array]:
    """The distinct values in order, and each value's place among them."""
    distinct = np.sort(values)
    distinct = distinct[np.concatenate([[True], distinct[1:] != distinct[:-1]])]
    return distinct, distinct.searchsorted(values)


def root_sum_of_squares(groups: Array, values: Array, size: int) -> Array:
    largest = float(max(values.max(initial=1e-300), -values.min(initial=0)))
    return np.asarray(largest * np.sqrt(np.bincount(groups, np.square(values * (1 / largest)), size)))


@dataclass(frozen=True)
class Tally:
    EMPTY: ClassVar["Tally"]

    table: Array
    # The least and the greatest reward.
    low: float = math.inf
    high: float = -math.inf
    # The number of cells at which `+` will merge old stretches.
    limit: int = 512

    @property
    def cells(self) -> Cells:
        return Cells(*self.table)

    @property
    def raw(self) -> Array:
        """Marks the cells that between them count each observation once."""
        return np.asarray(np.abs(self.table[2] - (UNRESTRICTED + RESTRICTED) / 2) < 1)

    @cached_property
    def sums(self) -> Array:
        """The decisions, the rewards, and the rewards' sum."""
        return np.asarray(self.table[3:6] @ self.raw)

    @property
    def decisions(self) -> int:
        return int(self.sums[0])

    @property
    def rewards(self) -> int:
        return int(self.sums[1])

    def __len__(self) -> int:
        return int(self.table.shape[1])

    def __getitem__(self, cells: Array) -> "Tally":
        return Tally(self.table[:, cells], self.low, self.high, self.limit)

    def __add__(self, other: "Tally") -> "Tally":
        both = Tally.joined([self, other])
        if len(both) <= both.limit:
            return both
        both = both.merged(stretch_of(both.cells.time, both.cells.time.max(), STRETCHES_PER_OCTAVE))
        pairs = np.flatnonzero(both.cells.rival >= 0)
        lightest = pairs[np.argsort(-(both.cells.decisions + both.cells.pulls)[pairs])[MOST_PAIRS:]]
        return Tally(np.delete(both.table, lightest, axis=1), both.low, both.high, both.limit)

    @staticmethod
    def joined(parts: Sequence["Tally"]) -> "Tally":
        parts = [part for part in parts if len(part)]
        if len(parts) < 2:
            return parts[0] if parts else Tally.EMPTY
        table = np.concatenate([part.table for part in parts], axis=1)
        low, high = min(part.low for part in parts), max(part.high for part in parts)
        return Tally(table, low, high, max(part.limit for part in parts))

    def merged(self, times: Array | float) -> "Tally":
        """With each cell moved to the time given, and pooled with those of the same arm and rival there."""
        if not len(self):
            return self
        cells, keys = self.cells, self.table[:3].copy()
        keys[0] = times
        # One number for each time, arm and rival is several times as quick to sort as the three.
        _, arms, rivals = (keys.max(axis=1) + 1).tolist()
        rivals -= float(cells.rival.min())
        codes = (factorized(keys[0])[1] * int(arms) + cells.arm.astype(np.int64)) * int(rivals)
        codes += cells.rival.astype(np.int64)
        order = codes.argsort()
        codes, starts = codes[order], np.ones(len(order), bool)
        starts[1:] = codes[1:] != codes[:-1]
        groups = np.empty_like(order)
        groups[order] = starts.cumsum() - 1
        mass = cells.decisions + cells.pulls
        decisions, pulls, total, weight = (np.bincount(groups, row) for row in (*self.table[3:6], mass * cells.weight))
        # Chan, Golub and LeVeque's pooling: M2 = Σ (M2 of a part + its n · (its mean - the whole's mean)²).
        apart = cells.total / np.maximum(cells.pulls, 1e-300) - (total / np.maximum(pulls, 1e-300))[groups]
        scatter = root_sum_of_squares(groups, np.hypot(cells.scatter, np.sqrt(cells.pulls) * apart), len(pulls))
        weight = weight / np.maximum(decisions + pulls, 1e-300)
        table = [*keys.take(order[starts], axis=1), decisions, pulls, total, scatter, weight]
        return Tally(np.array(table), self.low, self.high, 2 * len(pulls) + Tally.limit)

    def by_arm(self, arms: int) -> tuple[Array, Evidence]:
        """Each arm's decisions and rewards."""
        cells = Cells(*self.table[:, self.raw])
        slots = cells.arm.astype(np.int64)
        rewards = Evidence(cells.pulls, cells.total, cells.scatter**2).grouped(slots, arms)
        return np.bincount(slots, cells.decisions, arms).astype(float), rewards

    def renumbered(self, numbers: Array) -> "Tally":
        """With arm i called `numbers[i]`, and left out if that is negative."""
        table, paired = self.table.copy(), self.cells.rival >= 0
        table[1] = numbers[table[1].astype(np.int64)]
        table[2, paired] = numbers[table[2, paired].astype(np.int64)]
        return Tally(table[:, (table[1] >= 0) & ~(paired & (table[2] < 0))], self.low, self.high, self.limit)


Tally.EMPTY = Tally(np.zeros((len(Cells._fields), 0)))
