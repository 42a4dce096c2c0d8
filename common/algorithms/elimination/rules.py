"""Elimination rules: how long a phase is, and how far below θ* an arm may fall. The variants differ in nothing else."""

import math
from dataclasses import dataclass

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.common.stats.posteriors import Posterior


@dataclass(slots=True)
class Standing:
    """Some arms at the end of a phase. A score is a mean turned so that larger is better, on 0..1 if bounded."""

    phase: int
    pulls: Array
    observed: Array  # Each arm's mean score so far.
    posterior: Posterior
    pulls_left: float  # The pulls that a wrong elimination would spoil.
    span: float  # The range of scores: 1 if they are bounded, else two standard deviations of a reward.
    judges: int = 1  # How many agents must each drop an arm for it to be lost: M in the burn-in.
    theta_noise: float = 0.0  # Once θ* is known: the variance of one reward of the arm that it came from.


class Rule:
    """The paper's rule, and the base of any other. Override `quota`, `margins` or `samples`.

    Each agent and the coordinator make their own instance, so a rule must keep no state between calls.
    """

    # A fractional reward is replaced by a Bernoulli trial, rather than counted as that much of a success.
    trial_per_pull = True
    # The posterior sees a single Bernoulli trial on each phase's mean.
    trial_per_phase = False
    # A last phase that the horizon cuts short is played round-robin, rather than spent on the leader.
    plays_unfinished_phase = True

    def __init__(self, agents: int, arms: int, horizon: int) -> None:
        self.agents, self.arms, self.horizon = agents, arms, horizon

    def quota(self, phase: int, pulls: Array) -> Array:
        """How often to pull each arm in this phase (1, 2, …), given its pulls so far: m_l = ⌈4^l ln(MKT)⌉."""
        log_size = max(math.log(self.agents * self.arms * self.horizon), 1.0)
        lengths = [math.ceil(4.0**earlier * log_size) for earlier in range(1, phase + 1)]
        # An arm that has missed phases, as a lost agent's has, catches up.
        return np.asarray(np.maximum(lengths[-1], sum(lengths) - pulls))

    def samples(self, standing: Standing, rng: np.random.Generator) -> Array:
        """The score by which each arm is judged. The largest in the fleet is θ*."""
        return standing.posterior.sample(rng)

    def margins(self, standing: Standing, theta: float) -> Array | float:
        """An arm is dropped if its sample lies more than this below θ*."""
        return standing.span * 0.5**standing.phase


class PaperLiteral(Rule):
    """The paper as printed: the posterior gains one observation a phase while the margin halves."""

    trial_per_phase = True


class Demab(Rule):
    """Wang, Hu, Chen and Wang's baseline (2020): the paper's schedule, judged on empirical means."""

    def samples(self, standing: Standing, rng: np.random.Generator) -> Array:
        return standing.observed
