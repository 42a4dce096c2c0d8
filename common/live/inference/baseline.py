"""The level that all arms share, such as the time of day's: a random walk on the link, of unknown speed.

There is a Kalman filter for each of a few speeds, mixed as interacting multiple models (Blom and Bar-Shalom, 1988).
"""

import numpy as np

from brigand.common.live.inference.scales import Scale
from brigand.common.stats.evidence import Array


class RandomWalkConstants:
    # The variance that the level gains with each decision. The fastest follows a ninefold daily swing at one
    # decision in ten seconds.
    SPEEDS = np.array([0, 1e-10, 1e-8, 3e-7, 1e-5, 3e-4])
    PRIOR = np.array([0.9, 0.04, 0.03, 0.025, 0.004, 0.001])
    # The chance, with each decision, that the speed is drawn anew.
    SWITCHING = 1e-6
    # A step's surprise counts as at most this many standard deviations, so that one wild reward moves little.
    MOST_SURPRISE = 20.0
    # In what is reported, the level's variance counts this many times, since a random walk lags behind a smooth swing.
    # Under a daily swing, intervals then hold 93% of the time and not 80%.
    LAG = 3.0


class SharedBaseline:
    """For each speed: its chance, how far its level is from `value`, and its variance, in natural steps of the link."""

    def __init__(self, value: float = 0.0, filters: Array | None = None) -> None:
        self.value = value
        self.filters = (
            np.array([RandomWalkConstants.PRIOR, 0 * RandomWalkConstants.PRIOR, 0 * RandomWalkConstants.PRIOR])
            if filters is None
            else filters
        )

    @property
    def variance(self) -> float:
        return float(self.filters[0] @ self.filters[2])

    def wander(self, decisions: float) -> None:
        chance, offset, variance = self.filters
        switching = -np.expm1(-RandomWalkConstants.SWITCHING * decisions)
        staying, arriving = (1 - switching) * chance, switching * RandomWalkConstants.PRIOR + 1e-300
        kept = staying / (staying + arriving)
        variance = (
            kept * variance + (1 - kept) * (self.variance + kept * offset**2) + decisions * RandomWalkConstants.SPEEDS
        )
        self.filters = np.array([staying + arriving, kept * offset, variance])

    def proposals(
        self, scale: Scale, mean: Array, worth: Array, pulls: Array, total: Array, noise: Array, step: float
    ) -> tuple[Array, Array, Array]:
        """Each speed's move if no arm has changed, its variance then, and its log-probability (Laplace's method)."""
        _, offset, variance = self.filters
        count, observed, link, move = pulls * worth / (pulls + worth), total / pulls, scale.link(mean), offset
        for _ in range(4):
            expected = scale.inverse(link + step * move[:, None])
            slope = step * scale.slope(expected)
            weights = count * slope / scale.variance(expected, noise)
            precision = np.sum(weights * slope + 0 * expected, axis=1)
            gain = 1 + variance * precision
            limit = RandomWalkConstants.MOST_SURPRISE * np.sqrt(precision * gain)
            pull = np.minimum(np.maximum((weights * (observed - expected)).sum(axis=1), -limit), limit)
            change = (variance * pull - (move - offset)) / gain
            if scale.linear or np.abs(change).max() < 0.1:
                move = move + change
                break
            move = move + np.clip(change, -1, 1)
        return move, variance / gain, -0.5 * ((move - offset) ** 2 / (variance + 1e-300) + np.log(gain))

    def settle(self, move: Array, variance: Array, log_likelihood: Array, step: float) -> float:
        """Weigh the proposals, and return how far the level has moved along the link."""
        odds = np.log(self.filters[0]) + log_likelihood
        chance = np.exp(odds - odds.max())
        chance /= chance.sum()
        moved = float(chance @ move)
        self.value += step * moved
        self.filters = np.array([chance, move - moved, variance])
        return step * moved
