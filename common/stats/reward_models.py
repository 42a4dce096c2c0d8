"""The two reward models: how evidence in the user's units, and a prior, become a posterior over scores."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from brigand.common.errors import InputError
from brigand.common.limits import MAX_REWARD
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Beta, Posterior, Student
from brigand.proto.experiment_pb2 import Settings

# An arm's variance starts from that of all arms, with the weight of this many pulls.
BORROWED_PULLS = 4.0
# Smaller variances would vanish when divided by the pulls. Rewards that differ by less than its root look alike.
LEAST_NOISE = 1e-200


@dataclass(frozen=True, slots=True)
class ArmPriors:
    """A prior for each arm's mean: on 0..1 for bounded rewards, in the rewards' units otherwise, whatever the goal."""

    mean: Array
    variance: Array
    # The chance that the prior is wrong about an arm. It lets a few pulls outvote a confident prior.
    flat_share: float = 0.01
    # For Gaussian rewards, the variance of one reward if it is known from elsewhere, and how many pulls that is worth.
    noise: float = 0.0
    noise_pulls: float = 0.0
    # For bounded rewards, the rate to expect of an arm about which the prior is wrong, if not the arm's own mean.
    typical: float = 0.0
    # Whether it comes from other experiments.
    learned: bool = False

    def __getitem__(self, arms: Array | slice) -> "ArmPriors":
        return replace(self, mean=self.mean[arms], variance=self.variance[arms])


class RewardModel(ABC):
    """A kind of reward, with its range and the experiment's goal."""

    def __init__(self, low: float, high: float, minimize: bool) -> None:
        self.low, self.high, self.minimize = low, high, minimize

    def checked(self, reward: Any, fix: str = "; give another reward_range, or gaussian rewards") -> float:
        """One reward as a float, or InputError if it is not a number within the range."""
        try:
            value = math.nan if isinstance(reward, (str, bytes)) else float(reward)
        except (TypeError, ValueError, ArithmeticError):
            value = math.nan
        if self.low <= value <= self.high:
            return value
        if self.high == MAX_REWARD:
            raise InputError(f"a reward must be a finite number, not {reward!r:.60}")
        fix = fix if math.isfinite(value) else ""
        raise InputError(f"a reward must be a number from {self.low:g} to {self.high:g}, not {reward!r:.60}{fix}")

    @abstractmethod
    def posterior(self, evidence: Evidence, priors: ArmPriors | None = None, noise: float = 0.0) -> Posterior:
        """Beliefs about these arms. `noise` is `self.noise` of all arms, for a caller that holds only some."""

    def unswayed(self, evidence: Evidence, score: float, noise: float = 0.0, weight: float = 1.0) -> Posterior:
        """Beliefs for comparing arms with this score, under a prior that says nothing for or against them."""
        return self.posterior(evidence, None, noise)

    @abstractmethod
    def noise(self, evidence: Evidence) -> float:
        """The typical variance of one reward, on the scale of `ArmPriors`."""

    @abstractmethod
    def levels(self, evidence: Evidence) -> Array:
        """Each arm's observed mean, on the scale of `ArmPriors`."""

    @abstractmethod
    def scores(self, evidence: Evidence) -> Array:
        """Each arm's observed mean as a score."""

    @abstractmethod
    def to_reward(self, scores: Array) -> Array: ...

    def plausible(self, level: float, evidence: Evidence) -> float:
        """A level fitted to `evidence`, kept off any end of the range that so few pulls cannot vouch for."""
        return level

    @property
    @abstractmethod
    def unit(self) -> float:
        """The size of one unit of score, in the rewards' units."""


class Bounded(RewardModel):
    """Rewards within a range, rescaled to 0..1. A fraction counts as that much of a success."""

    @property
    def unit(self) -> float:
        return self.high - self.low

    def successes(self, evidence: Evidence) -> Array:
        rescaled = (evidence.total - self.low * evidence.pulls) / self.unit
        return np.asarray(np.minimum(np.maximum(rescaled, 0), evidence.pulls))

    def noise(self, evidence: Evidence) -> float:
        rate = (self.successes(evidence).sum() + 0.5) / (evidence.pulls.sum() + 1)
        return float(rate * (1 - rate))

    def levels(self, evidence: Evidence) -> Array:
        return np.asarray(self.successes(evidence) / np.maximum(evidence.pulls, 1e-300))

    def plausible(self, level: float, evidence: Evidence) -> float:
        margin = 1 / (float(evidence.pulls.sum()) + 2)
        return min(max(level, margin), 1 - margin)

    def scores(self, evidence: Evidence) -> Array:
        return 1 - self.levels(evidence) if self.minimize else self.levels(evidence)

    def to_reward(self, scores: Array) -> Array:
        return self.high - scores * self.unit if self.minimize else self.low + scores * self.unit

    def posterior(self, evidence: Evidence, priors: ArmPriors | None = None, noise: float = 0.0) -> Beta:
        wins = self.successes(evidence)
        losses = evidence.pulls - wins
        alpha, beta = (wins + 1, losses + 1) if priors is None else _hedged_beta(wins, losses, priors)
        return Beta(beta, alpha) if self.minimize else Beta(alpha, beta)

    def unswayed(self, evidence: Evidence, score: float, noise: float = 0.0, weight: float = 1.0) -> Beta:
        """The prior is `weight` pulls at that score. A flat one would count against every arm at rates near 1."""
        wins, score = self.successes(evidence), min(max(score, 1e-6), 1 - 1e-6)
        wins, losses = (evidence.pulls - wins, wins) if self.minimize else (wins, evidence.pulls - wins)
        return Beta(wins + weight * score, losses + weight * (1 - score))


class Gaussian(RewardModel):
    """Rewards of any size. Every scale is taken from the data, so no result depends on their unit or offset.

    With k pulls' worth of the typical variance σ² borrowed, an arm's is s² = (M2 + kσ²) / (n − 1 + k), and its mean is
    Student's with n − 1 + k degrees of freedom and scale s/√n: the normal and scaled inverse χ² conjugate model.
    """

    unit = 1.0

    def __init__(self, minimize: bool) -> None:
        super().__init__(-MAX_REWARD, MAX_REWARD, minimize)

    def noise(self, evidence: Evidence) -> float:
        means = evidence.means[evidence.pulls > 0]
        if not len(means):
            return 1.0
        # Each arm has a limited weight, so that a much-pulled leader does not speak for all.
        weights = np.minimum(np.maximum(evidence.pulls - 1, 0), 30)
        within = float(weights @ (evidence.m2 / np.maximum(evidence.pulls - 1, 1)))
        # The spread between arms stands in until there are repeats, and keeps constant rewards from giving zero.
        between = float(means.var())
        estimate = (within or between) / weights.sum() if weights.sum() >= 2 else max(within, between)
        return max(float(max(estimate, (1e-13 * np.abs(means).max()) ** 2)) or 1e-100, LEAST_NOISE)

    def levels(self, evidence: Evidence) -> Array:
        return evidence.means

    def scores(self, evidence: Evidence) -> Array:
        return self.to_reward(evidence.means)

    def to_reward(self, scores: Array) -> Array:
        return -scores if self.minimize else scores

    def posterior(self, evidence: Evidence, priors: ArmPriors | None = None, noise: float = 0.0) -> Student:
        borrowed = BORROWED_PULLS
        if priors is not None and priors.noise:
            noise, borrowed = priors.noise, priors.noise_pulls
        noise = max(noise or self.noise(evidence), LEAST_NOISE)
        freedom = np.maximum(evidence.pulls - 1, 0) + borrowed
        variance = (evidence.m2 + borrowed * noise) / freedom
        mean, uncertainty = evidence.means, variance / np.maximum(evidence.pulls, 1e-2)
        if priors is not None:
            mean, uncertainty = _hedged_normal(mean, evidence.pulls / variance, priors, noise)
        elif (pulled := evidence.pulls > 0).any() and not pulled.all():
            mean = np.where(pulled, mean, mean[pulled].mean())
            uncertainty = np.where(pulled, uncertainty, uncertainty + mean[pulled].var())
        return Student(self.to_reward(mean), np.sqrt(uncertainty), freedom, variance)


def blend(log_odds: Array, trusted: tuple[Array, Array], flat: tuple[Array, Array]) -> tuple[Array, Array]:
    """The mean and variance of a mixture of two beliefs, each a mean and variance, given the odds of the first.

    With w the second's weight, the law of total variance gives (1 − w)·v₁ + w·v₂ + w(1 − w)·(m₂ − m₁)².
    """
    weight = np.exp(-np.logaddexp(0, log_odds))
    gap = flat[0] - trusted[0]
    return trusted[0] + weight * gap, (1 - weight) * (trusted[1] + weight * gap * gap) + weight * flat[1]


def _prior_log_odds(priors: ArmPriors) -> float:
    return float(np.log((1 - priors.flat_share) / max(priors.flat_share, 1e-300)))


def _beta_moments(alpha: Array, beta: Array) -> tuple[Array, Array]:
    mean = alpha / (alpha + beta)
    return mean, mean * (1 - mean) / (alpha + beta + 1)


def _beta_with(mean: Array, variance: Array) -> tuple[Array, Array]:
    """The Beta with these moments, made no wider than one that still has a peak or an end as its likeliest rate."""
    strength = np.maximum(mean * (1 - mean) / variance - 1, 1 / np.minimum(mean, 1 - mean))
    return mean * strength, (1 - mean) * strength


def _hedged_beta(wins: Array, losses: Array, priors: ArmPriors) -> tuple[Array, Array]:
    """The Beta with the moments of the posterior under a mixture of the prior and a broad one (Schmidli et al., 2014).

    The data multiply each part's weight by its marginal likelihood, B(α + wins, β + losses) / B(α, β).
    """
    from scipy.special import betaln  # Slow to import, and only needed with a prior.

    if len(wins) > 100 and np.ptp(priors.mean) == np.ptp(priors.variance) == 0:
        priors = priors[:1]  # The arms share it, as they do a fitted one, which halves the work.
    mean = np.clip(priors.mean, 1e-9, 1 - 1e-9)
    alpha, beta = _beta_with(mean, priors.variance)
    broad_alpha, broad_beta = _beta_with(np.clip(priors.typical or mean, 1e-9, 1 - 1e-9), np.ones(1))
    log_odds = _prior_log_odds(priors) + betaln(alpha + wins, beta + losses) - betaln(alpha, beta)
    log_odds -= betaln(broad_alpha + wins, broad_beta + losses) - betaln(broad_alpha, broad_beta)
    trusted = _beta_moments(alpha + wins, beta + losses)
    return _beta_with(*blend(log_odds, trusted, _beta_moments(broad_alpha + wins, broad_beta + losses)))


def _hedged_normal(observed: Array, precision: Array, priors: ArmPriors, noise: float) -> tuple[Array, Array]:
    """The mean and variance of the posterior under a mixture of the prior and a broad one of the same mean."""
    surprise = np.where(precision > 0, observed - priors.mean, 0)

    def update(variance: Array) -> tuple[Array, tuple[Array, Array]]:
        gain = 1 + variance * precision
        log_likelihood = -0.5 * (np.log(gain) + surprise * surprise * precision / gain)
        return log_likelihood, (priors.mean + surprise * (1 - 1 / gain), variance / gain)

    fit, trusted = update(priors.variance)
    # Widening by the surprise gives the broad prior heavy tails: no offset is too far for it.
    broad_fit, broad = update(priors.variance + noise + surprise * surprise)
    return blend(_prior_log_odds(priors) + fit - broad_fit, trusted, broad)


def reward_model(settings: Settings) -> RewardModel:
    minimize = settings.goal == "minimize"
    if settings.reward == "gaussian":
        return Gaussian(minimize)
    low, high = settings.reward_range
    return Bounded(low, high, minimize)
