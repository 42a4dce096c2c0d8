"""Rewards under a window: how late they come, and so how far a decision's silence counts while its window is open.

The delay has a piecewise constant density over bins, two for each doubling. A bin's mass is the rewards that came in
it, over the decisions that have lived through it.
"""

from functools import lru_cache

import numpy as np

from brigand.common.live.tally import FIRST_DELAY, TICK_S, Tally
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import Bounded, RewardModel

MOST_BINS = 28
# An arm's delays start from those of all arms, with the weight of this many rewards.
BORROWED_REWARDS = 10.0
# What is expected of rewards still to come may be off by this share, since a density is not really flat in a bin.
MISFIT = 0.1
# A reward may be on its way to the model for this long, so until then no silence is final.
TRANSIT_S, RIPE_IN_TRANSIT = 4.0, 0.9


@lru_cache(maxsize=64)
def delay_edges(window: float) -> Array:
    edges = window * 2.0 ** (np.arange(1 - MOST_BINS, 0) / 2)
    return np.concatenate([[0], edges[edges >= TICK_S], [window]])


def silent_reward(model: RewardModel, window: float, low: float, high: float) -> float:
    """What silence counts as: 0, unless that could be the best outcome. `low` and `high` are the rewards' extremes."""
    if isinstance(model, Bounded):
        return model.high if model.minimize else min(max(0.0, model.low), model.high) if model.high > 0 else model.low
    if model.minimize:
        # A call that hangs has taken at least the window, if rewards are seconds. In any unit, it is by far the worst.
        return max(window, 10 * abs(high)) if low <= high else window
    return min(-window, 10 * low) if high <= 0 and low < 0 else 0.0


class Delays:
    """`masses[arm, bin]` is the chance that a decision's reward comes in that bin, as far as has been seen."""

    def __init__(self, window: float, masses: Array, low: float, high: float) -> None:
        self._edges, self.masses = delay_edges(window), masses
        # The extremes of the rewards, on which the value of silence may depend.
        self.low, self.high = low, high
        # For each arm, a bound on the chance of a reward later than any of its decisions is yet old, and the
        # variance that the latest bins add to the chance of a reward, since few decisions have lived through them.
        self.to_come = self.variance = np.zeros(len(masses))

    @classmethod
    def fitted(cls, window: float, history: Tally, still_open: Tally, arms: int, now: float) -> "Delays":
        edges, cells = delay_edges(window), history.cells
        bins, late = len(edges) - 1, cells.rival <= FIRST_DELAY
        codes = cells.arm[late] * bins + np.minimum(FIRST_DELAY - cells.rival[late], bins - 1)
        came = np.bincount(codes.astype(np.int64), cells.pulls[late], arms * bins).reshape(arms, bins)

        made = np.bincount(cells.arm.astype(np.int64), cells.decisions * history.raw, arms)
        young = still_open[still_open.raw].cells
        unlived = (1 - _lived(edges, now - young.time)) * young.decisions[:, None]
        lived = made[:, None] - np.array([np.bincount(young.arm.astype(np.int64), row, arms) for row in unlived.T]).T
        lived = np.maximum(lived, 0)

        # A bin that has only just been reached is not yet taken at its word.
        lived_by_all = lived.sum(axis=0)
        shape = came.sum(axis=0) / (lived_by_all + 0.02 * lived_by_all[0] + 1e-300)
        shape[0] += 1e-12
        shape /= shape.sum()
        rate = (came.sum(axis=1) + 0.5) / (lived @ shape + 1)
        trials = lived + (BORROWED_REWARDS / rate)[:, None]
        delays = cls(window, (came + BORROWED_REWARDS * shape) / trials, history.low, history.high)
        delays.to_come = _to_come(edges, came, lived)
        delays.variance = (delays.masses * (1 / trials - 1 / trials[:, :1])).sum(axis=1)
        unripe = (delays.masses * (1 - lived / np.maximum(lived[:, :1], 1e-300))).sum(axis=1)
        delays.variance += (MISFIT * unripe) ** 2
        return delays

    def ripened(self, tally: Tally, silent: float, now: float) -> Tally:
        """With silent decisions as rewards of `silent`, each weighted by how sure it is that none will come.

        With F the share of rewards that come by its age, and p the chance of a reward at all, the weight is
        F(1 - p) / (1 - pF). Rewards over trials is then the maximum-likelihood p (Chapelle, 2014).
        """
        cells = tally.cells
        arms, ages = np.minimum(cells.arm.astype(np.int64), len(self.masses) - 1), now - cells.time
        rate = self.masses.sum(axis=1)[arms]
        ripe = np.einsum("cb,cb->c", _lived(self._edges, ages), self.masses[arms]) / rate
        ripe, rate = np.where(ages < TRANSIT_S, np.minimum(ripe, RIPE_IN_TRANSIT), ripe), np.minimum(rate, 0.999)
        quiet = np.maximum(cells.decisions - cells.pulls, 0) * ripe * (1 - rate) / (1 - rate * ripe)

        # Rewards whose decisions are not here would make their arm look perfect.
        kept = np.minimum(cells.decisions / np.maximum(cells.pulls, 1e-300), 1)
        pulls, total = kept * cells.pulls, kept * cells.total
        apart = np.sqrt(pulls * quiet / np.maximum(pulls + quiet, 1e-300)) * (
            total / np.maximum(pulls, 1e-300) - silent
        )
        table = tally.table.copy()
        table[4:7] = pulls + quiet, total + quiet * silent, np.hypot(np.sqrt(kept) * cells.scatter, apart)
        return Tally(table, tally.low, tally.high)


def _lived(edges: Array, ages: Array) -> Array:
    """The share of each bin that a decision of each age has lived through. The first bin is over at once."""
    lived = np.clip((ages[:, None] - edges[:-1]) / np.diff(edges), 0, 1)
    lived[:, 0] = 1
    return np.asarray(lived)


def _to_come(edges: Array, came: Array, lived: Array) -> Array:
    """The chance of a reward in the bins not yet reached, if rewards went on coming as fast as they lately may have."""
    widths = np.diff(edges)
    reached = lived > 0.05 * lived[:, :1]
    reached[:, 0] = True
    last = reached.sum(axis=1, keepdims=True) - 1
    latest = np.arange(len(widths)) >= np.maximum(last - 1, 1)
    count, exposure = (came * latest).sum(axis=1), (lived * latest) @ widths
    density = (count + np.sqrt(count) + count.any()) / np.maximum(exposure, 1e-300)
    return np.asarray(np.minimum(density * (~reached @ widths), 1))
