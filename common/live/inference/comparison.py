"""One step of traffic, and what it says of each arm against only those that it was drawn against.

If a decision picks arm a with chance p_a, then E[(1[a is picked] - p_a) · residual] is p_a · Σ_b p_b · (error_a -
error_b), whatever shifts all arms together, be it the time of day or the visitor (Krishnamurthy, Wu and Syrgkanis,
2018). So a forced decision says nothing, and no conditions need ever repeat.
"""

import numpy as np

from brigand.common.live.inference.scales import Scale
from brigand.common.live.tally import RESTRICTED, UNRESTRICTED, Tally
from brigand.common.stats.evidence import Array, Evidence

# In a stratum of few decisions, the chances are mostly taken from the recent traffic, which counts as this many.
RECENT_DECISIONS = 32.0


class TrafficBatch:
    """Ripe cells, on the scale. Those of one time are a stratum, in which the chances are taken to have been steady."""

    def __init__(self, tally: Tally, scale: Scale, traffic: Array) -> None:
        cells, self._size, self._scale = tally.cells, len(traffic), scale
        self.arm, self.rival, self.weight = cells.arm.astype(np.int64), cells.rival.astype(np.int64), cells.weight
        self.pulls, self.total = cells.pulls, (cells.total - scale.origin * cells.pulls) / scale.unit
        self.plain, self.paired = self.rival == UNRESTRICTED, self.rival >= 0
        raw = self.plain | (self.rival == RESTRICTED)
        each = Evidence(self.pulls[raw], self.total[raw], (cells.scatter[raw] / scale.unit) ** 2)
        self.rewards = each.grouped(self.arm[raw], self._size)
        self.restricted = self.by_arm(self.pulls * (self.rival == RESTRICTED))
        self.any_restricted = bool(self.restricted.any())

        # Cells are in order of time.
        self.stratum = np.concatenate([[0], (cells.time[1:] != cells.time[:-1]).cumsum()])
        self.start = float(cells.time[0])
        self.stratum_size = np.bincount(self.stratum, self.pulls * self.plain) + RECENT_DECISIONS
        self.recent = RECENT_DECISIONS * traffic
        self.chance = self.plain * (self.pulls + self.recent[self.arm]) / self.stratum_size[self.stratum]

    def by_arm(self, values: Array) -> Array:
        return np.bincount(self.arm, values, self._size)

    def by_rival(self, values: Array) -> Array:
        return np.bincount(self.rival[self.paired], values[self.paired], self._size)

    def residuals(self, means: Array) -> Array:
        return np.asarray(self.total - self.pulls * means[self.arm])

    def timing(self, means: Array) -> Array:
        """How much of each arm's total is owed to its having been pulled in the better strata of this step."""
        pulls, residuals = self.pulls * self.plain, self.residuals(means) * self.plain
        levels = np.bincount(self.stratum, residuals - pulls * (residuals.sum() / max(pulls.sum(), 1e-300)))
        return self.by_arm(pulls * (levels / self.stratum_size)[self.stratum])

    def contrasts(self, means: Array) -> tuple[Array, Array]:
        """For each arm, over unrestricted decisions: Σ (1[picked] - p) · residual, and Σ (1 - p) over its own."""
        residuals = self.residuals(means) * self.plain
        shared = self.chance * np.bincount(self.stratum, residuals)[self.stratum]
        return self.by_arm(residuals - shared), self.by_arm(self.pulls * (self.plain - self.chance))

    def pair_contrasts(self, means: Array, audience: Array) -> tuple[Array, Array]:
        """The same score over restricted decisions, and half the precision that each cell gives of its pair.

        Both arms of a pair are expected to do as they would with the same audience, which only lessens the noise.
        """
        residuals, slopes = self._with(means, (audience[self.arm] + audience[self.rival * self.paired]) / 2)
        return self.by_arm(residuals * self.paired) - self.by_rival(residuals), self.pulls * self.paired * slopes / 2

    def audience_errors(self, means: Array, audience: Array) -> tuple[Array, Array]:
        """For each arm, over restricted decisions: Σ p · residual with its present audience, and Σ p."""
        sign = 1.0 * (self.rival == RESTRICTED) - self.paired
        own, others = (self._with(means, audience[arms])[0] for arms in (self.arm, self.rival * self.paired))
        offered = self.by_arm(self.pulls * sign) + self.by_rival(self.pulls)
        return self.by_arm(own * sign) + self.by_rival(others), np.maximum(offered, 0)

    def _with(self, means: Array, audience: Array) -> tuple[Array, Array | float]:
        """Each cell's residual with this audience, and the slope of its mean there."""
        expected = self._scale.inverse(self._scale.link(means[self.arm]) + audience)
        return self.total - self.pulls * expected, self._scale.slope(expected)
