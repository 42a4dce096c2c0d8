"""How each arm has done against the leading arms, at the same times and for the same visitors.

The beliefs also compare arms across times and lists, which holds only so far as the level and the audiences are known.
These sums need neither: between equal arms, `lead` has a mean of 0 and a variance of at most `information` times the
noise, whatever moves all arms together (Mantel and Haenszel, 1959).
"""

import numpy as np

from brigand.common.live.inference.comparison import TrafficBatch
from brigand.common.live.inference.scales import Scale
from brigand.common.stats.evidence import Array

# Each leader takes two numbers an arm, in memory and in the store.
MOST_LEADERS, MANY_ARMS, MOST_LEADERS_OF_MANY = 16, 1024, 4


class HeadToHead:
    """`sums[:, i, a]` is the lead of arm `leaders[i]` over arm a, and the information on the link behind it."""

    def __init__(self, leaders: Array, sums: Array) -> None:
        self.leaders, self.sums = leaders, sums

    @classmethod
    def empty(cls, arms: int = 0) -> "HeadToHead":
        """Given arms from the start, it has no leaders, and so keeps nothing."""
        return cls(np.zeros(0, np.int64), np.zeros((2, 0, arms)))

    def copy(self) -> "HeadToHead":
        return HeadToHead(self.leaders.copy(), self.sums.copy())

    def widen(self, arms: int) -> None:
        _, rows, known = self.sums.shape
        most = 0 if known and not rows else MOST_LEADERS if arms <= MANY_ARMS else MOST_LEADERS_OF_MANY
        added = np.arange(known, arms)[: max(most - rows, 0)]
        self.leaders = np.concatenate([self.leaders, added])
        self.sums = np.pad(self.sums, ((0, 0), (0, len(added)), (0, arms - known)))

    def restore(self, leaders: Array, arms: Array, sums: Array) -> None:
        others = self.leaders[~np.isin(self.leaders, leaders)]
        self.leaders = np.concatenate([leaders, others])[: len(self.leaders)]
        self.sums[:, : len(leaders), arms] = sums[:, : len(self.leaders)]

    def forget(self, arm: int) -> None:
        self.sums[:, self.leaders == arm] = self.sums[..., arm] = 0

    def against(self, leader: int) -> Array:
        """Its lead over each arm, and the information. Both are 0 if it has never been among the leaders."""
        return np.asarray(self.sums[:, self.leaders == leader].sum(axis=1))

    def add(self, step: TrafficBatch, scale: Scale, traffic: Array, expected: Array) -> None:
        """`expected` is each arm's mean on the link, with its audience."""
        if (busiest := traffic.argmax()) not in self.leaders:
            row = traffic[self.leaders].argmin()
            self.leaders[row], self.sums[:, row] = busiest, 0
        rows = np.full(len(traffic), -1)
        rows[self.leaders] = range(len(self.leaders))
        self._add_strata(step, scale, rows)
        if step.any_restricted:
            self._add_pairs(step, scale, rows, expected)

    def _add_strata(self, step: TrafficBatch, scale: Scale, rows: Array) -> None:
        """With n and m pulls in a stratum, the difference of the two means has the weight n·m / (n + m)."""
        used = step.plain & (step.pulls > 0)
        arm, stratum, pulls, total = step.arm[used], step.stratum[used], step.pulls[used], step.total[used]
        theirs = np.zeros((2, len(self.leaders) + 1, step.stratum[-1] + 1))
        theirs[:, rows[arm], stratum] = pulls, total
        their_pulls, their_total = theirs[:, :-1].take(stratum, axis=2)
        both = pulls + their_pulls
        lead = (their_total * pulls - total * their_pulls) / both
        information = pulls * their_pulls / both * scale.slope(scale.possible((total + their_total) / both, both))
        self._add(np.arange(len(self.leaders))[:, None], arm, lead, information)

    def _add_pairs(self, step: TrafficBatch, scale: Scale, rows: Array, expected: Array) -> None:
        """A restricted decision counts for its arm against each rival, by that rival's chance."""
        for leader, other, sign in ((step.arm, step.rival, 1), (step.rival, step.arm, -1)):
            used = step.paired & (rows[leader * step.paired] >= 0)
            between, pulls = scale.inverse((expected[leader[used]] + expected[other[used]]) / 2), step.pulls[used]
            lead = sign * (step.total[used] - pulls * between)
            self._add(rows[leader[used]], other[used], lead, pulls * scale.slope(between) / 2)

    def _add(self, rows: Array, arms: Array, lead: Array, information: Array) -> None:
        places = (rows * self.sums.shape[2] + arms).ravel()
        for sums, values in zip(self.sums, (lead, information), strict=True):
            sums += np.bincount(places, values.ravel(), sums.size).reshape(sums.shape)
