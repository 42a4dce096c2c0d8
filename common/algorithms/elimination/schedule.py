"""How often the default elimination pulls an arm, and how much evidence drops it.

Evidence is in nats: the log of the likelihood ratio between an arm being as it seems and its being as good as θ*.
"""

import math

import numpy as np

from brigand.common.stats.evidence import Array


class Constants:
    FIRST_PULLS = 3
    GROWTH = 1.3
    MOST_PHASES = 54
    SHARPNESS = 9
    LEADER = 6
    PACING, MOST_DELAY = 0.5, 4.0
    CAUTION = 0.9
    LEAST_ODDS = 30
    RETURN = 0.5
    PRIOR_NATS, PRIOR_PHASES = 4.0, 5


class Schedule:
    def __init__(self, agents: int, horizon: int) -> None:
        self._agents, self._horizon = agents, horizon
        last_level = agents * horizon / Constants.LEADER
        self._growth = max(Constants.GROWTH, (last_level / Constants.FIRST_PULLS) ** (1 / Constants.MOST_PHASES))

    def _level(self, phase: int) -> float:
        """The pulls that an arm with no evidence against it has after this phase."""
        return float(Constants.FIRST_PULLS * self._growth**phase)

    def threshold(self, pulls: Array, clock: int, arms_left: int) -> Array:
        """ln(pulls left / n) balances the cost of a wrong drop against that of n more pulls (Lai, 1987).

        Among many arms each is less likely to be the best, which the square root of their number allows for.
        """
        stake = self._agents * (self._horizon - clock) / (np.maximum(pulls, 1) * max(arms_left, 1) ** 0.5)
        return np.asarray(np.log(Constants.LEAST_ODDS + stake**Constants.CAUTION))

    @staticmethod
    def beaten(nats: Array, own: Array, threshold: Array) -> Array:
        """A prior may be wrong, so an arm's `own` pulls must also speak against it."""
        return np.asarray((nats >= threshold) & (own >= math.log(Constants.LEAST_ODDS)))

    def quota(self, phase: int, pulls: Array, nats: Array, threshold: Array) -> Array:
        """Up to level · exp(−PACING · nats) in all; but no more than would beat the arm, nor a sudden leap."""
        paced = self._level(phase) * np.exp(-Constants.PACING * np.minimum(nats, Constants.MOST_DELAY))
        enough = np.maximum(threshold / np.maximum(nats, 1e-9), 1.05)
        target = np.minimum(paced, np.maximum(pulls * np.minimum(enough, self._growth**2), pulls + 1))
        return np.asarray(np.ceil(np.maximum(target - pulls, 0)))

    def leader_quota(self, phase: int, rivals: int) -> int:
        """On each agent. It keeps up with a rival on the same machine, and with LEADER rivals in the fleet."""
        step = self._level(phase) - self._level(phase - 1)
        return math.ceil(step * max(min(rivals, self._agents), Constants.LEADER) / self._agents)
