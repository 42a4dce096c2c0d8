"""How often the default elimination pulls an arm, and how much evidence drops it.

Evidence is in nats: the log of the likelihood ratio between an arm being as it seems and its being as good as θ*.
"""

import math

import numpy as np

from brigand.common.stats.evidence import Array


class Constants:
    """Changes in regret are geometric means over the eight scenarios, in a vectorized model of this schedule."""

    # The fewest from which a Gaussian arm's variance has two degrees of freedom. 8 costs 3% more.
    FIRST_PULLS = 3
    # Of the level in each phase; 1.6 costs 11% more. It is raised where needed to end within 60 rounds.
    GROWTH, MOST_PHASES = 1.3, 54
    # Samples are drawn as if from this many times the evidence. With plain ones the leader is too often a long shot,
    # and regret doubles; 3 costs 8% more.
    SHARPNESS = 9
    # The leader's pulls, as a multiple of a close rival's. With two close arms, 1 costs 8% more and 12 costs 36% more.
    LEADER = 6
    # An arm with evidence against it falls behind by exp(−PACING · nats), so that it meets a better θ*; without that
    # regret is 14% higher. A longer delay gains nothing, and puts off the end.
    PACING, MOST_DELAY = 0.5, 2.0
    # The power of the stake. 1 costs 6% more; 0.8 saves 5%, but loses the best of 20 rare arms in 2% of runs.
    CAUTION = 0.9
    # However little is at stake. With 3, the best of 20 rare arms is lost in 5% of runs rather than 1%.
    LEAST_ODDS = 30
    # An eliminated arm comes back if the evidence against it falls to this share of the threshold.
    RETURN = 0.5
    # A family's prior adds no more than this, about the log of the odds at which it is trusted.
    PRIOR_NATS = 4.0
    # Its nats cost no pulls, and so delay an arm more. On home-runs a family then gives 0.75 of the regret.
    PRIOR_PACING = 2.0
    # Its fit to the task is dealt afresh once the counts have grown about fourfold.
    PRIOR_PHASES = 5


class PullSchedule:
    def __init__(self, agents: int, arms: int, horizon: int) -> None:
        self._agents, self._arms, self._horizon = agents, arms, horizon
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
    def beaten(own: Array, prior: Array, threshold: Array) -> Array:
        """A prior may be wrong, so an arm's own pulls must also speak against it."""
        return np.asarray((own + prior >= threshold) & (own >= math.log(Constants.LEAST_ODDS)))

    def quota(self, phase: int, pulls: Array, own: Array, prior: Array, threshold: Array) -> Array:
        """Up to level · exp(−delay) in all; but no more than would beat the arm, nor a sudden leap."""
        delay = np.minimum(Constants.PACING * own, Constants.MOST_DELAY)
        # Any one of K arms may be the one about which the prior is wrong.
        delay += np.minimum(Constants.PRIOR_PACING * prior, math.log(self._arms))
        paced = self._level(phase) * np.exp(-delay)
        enough = np.maximum((threshold - prior) / np.maximum(own, 1e-9), 1.05)
        leap = np.maximum(self._growth**2, np.sqrt(paced / np.maximum(pulls, 1)))
        target = np.minimum(paced, np.maximum(pulls * np.minimum(enough, leap), pulls + 1))
        return np.asarray(np.ceil(np.maximum(target - pulls, 0)))

    def may_lead(self, phase: int, pulls: Array) -> Array:
        """An arm that has come back catches up first, or a long shot would get a whole late phase of the fleet's."""
        return np.asarray(pulls >= self._level(phase) * math.exp(-Constants.MOST_DELAY) / self._growth**2)

    def leader_quota(self, phase: int, rivals: int) -> int:
        """On each agent. It keeps up with a rival on the same machine, and with LEADER rivals in the fleet."""
        step = self._level(phase) - self._level(phase - 1)
        return math.ceil(step * max(min(rivals, self._agents), Constants.LEADER) / self._agents)
