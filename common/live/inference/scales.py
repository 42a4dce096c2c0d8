"""The two kinds of reward as the live model sees them: a mean, a link on which shifts add, and a likelihood."""

import math
from abc import ABC, abstractmethod

import numpy as np
from scipy.special import expit, rel_entr

from brigand.common.live.inference.delays import silent_reward
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import BORROWED_PULLS, Bounded, RewardModel

EDGE = 1e-12
# A rate is kept this near to a half on the link, where it and 1 less it both still have digits.
MOST_LOG_ODDS = 27.0
MOST_ODDS = math.exp(MOST_LOG_ODDS)


class Scale(ABC):
    """A value v on this scale is the reward `origin + unit · v`. A belief is a mean and the pulls that it is worth."""

    # The mean and worth of the belief about an arm never pulled.
    blank: tuple[float, float]
    linear: bool

    def __init__(self, model: RewardModel, origin: float, unit: float) -> None:
        self.model, self.origin, self.unit = model, origin, unit
        self.sign = -1.0 if model.minimize else 1.0

    @abstractmethod
    def link(self, mean: Array) -> Array: ...

    @abstractmethod
    def inverse(self, link: Array) -> Array: ...

    @abstractmethod
    def shifted(self, mean: Array, worth: Array, by: Array | float) -> tuple[Array, Array]:
        """The belief moved along the link, and as wide there as it was."""

    @abstractmethod
    def slope(self, mean: Array) -> Array | float:
        """d mean / d link."""

    @abstractmethod
    def variance(self, mean: Array, noise: Array) -> Array:
        """Of one reward. `noise` is the arm's, as measured."""

    @abstractmethod
    def noise(self, mean: Array, worth: Array, m2: Array) -> tuple[Array, float]:
        """Each arm's noise, and the natural size of a step along the link."""

    @abstractmethod
    def log_likelihood(self, mean: Array, worth: Array, pulls: Array, total: Array, noise: Array) -> Array:
        """Of these rewards under a belief, up to a term that is the same for all beliefs."""

    @abstractmethod
    def divergence(self, seen: Array, mean: Array, noise: Array) -> Array:
        """KL(a reward with the mean that was seen, one with this mean)."""

    @abstractmethod
    def belief(self, link: Array, width: Array | float, noise: Array) -> tuple[Array, Array]:
        """The mean and worth of the belief with this centre and standard deviation on the link."""

    @abstractmethod
    def vague(self, mean: Array) -> tuple[Array | float, float]:
        """The belief that an arm with this mean has become anything at all."""

    @abstractmethod
    def possible(self, mean: Array, worth: Array) -> Array: ...

    @abstractmethod
    def evidence(self, mean: Array, worth: Array, m2: Array) -> Evidence:
        """The evidence from which `model.posterior` would arrive at these beliefs."""

    def information(self, mean: Array, noise: Array) -> Array:
        """The precision on the link that one pull gives."""
        return np.asarray(self.slope(mean) ** 2 / self.variance(mean, noise))


class LogitScale(Scale):
    """Bounded rewards: Beta beliefs, which shift in the log-odds."""

    # Nearly no prior: one that erred the same way for every arm would look like a falling level as it wore off.
    blank, linear = (0.5, 0.2), False

    def link(self, mean: Array) -> Array:
        return np.asarray(np.log(mean / (1 - mean)))

    def inverse(self, link: Array) -> Array:
        return np.asarray(expit(np.minimum(np.maximum(link, -MOST_LOG_ODDS), MOST_LOG_ODDS)))

    def shifted(self, mean: Array, worth: Array, by: Array | float) -> tuple[Array, Array]:
        odds = mean / (1 - mean) * np.exp(np.minimum(by, 60))
        odds = np.minimum(np.maximum(odds, 1 / MOST_ODDS), MOST_ODDS)
        moved = odds / (1 + odds)
        # The margin keeps an arm that has failed twice from being worth more and more as the level falls.
        margin = 0.5 / (worth + 1)
        return moved, worth * (mean * (1 - mean) + margin) / (moved * (1 - moved) + margin)

    def slope(self, mean: Array) -> Array:
        return np.asarray(mean * (1 - mean))

    def variance(self, mean: Array, noise: Array) -> Array:
        return self.slope(mean)

    def information(self, mean: Array, noise: Array) -> Array:
        return self.slope(mean)

    def noise(self, mean: Array, worth: Array, m2: Array) -> tuple[Array, float]:
        return self.slope(mean), 1.0

    def log_likelihood(self, mean: Array, worth: Array, pulls: Array, total: Array, noise: Array) -> Array:
        """The beta-binomial, ln B(α + s, β + f) - ln B(α, β), by Stirling's formula."""
        wins, losses = worth * mean, worth * (1 - mean)
        return np.asarray(_log_beta(wins + total, losses + (pulls - total)) - _log_beta(wins, losses))

    def divergence(self, seen: Array, mean: Array, noise: Array) -> Array:
        seen = np.minimum(np.maximum(seen, 0), 1)
        return np.asarray(rel_entr(seen, mean) + rel_entr(1 - seen, 1 - mean))

    def belief(self, link: Array, width: Array | float, noise: Array) -> tuple[Array, Array]:
        mean = self.inverse(link)
        return mean, np.maximum(1 / np.square(width), 0.5) / self.slope(mean)

    def vague(self, mean: Array) -> tuple[float, float]:
        return 0.5, 1.0  # Jeffreys's prior, which has weight at both ends: an arm may fail every call.

    def possible(self, mean: Array, worth: Array) -> Array:
        margin = np.minimum(np.maximum(0.1 / worth, EDGE), 0.5)
        return np.asarray(np.minimum(np.maximum(mean, margin), 1 - margin))

    def evidence(self, mean: Array, worth: Array, m2: Array) -> Evidence:
        # Rounding must not make an arm that was never pulled look pulled.
        wins, losses = (np.maximum((worth * share - 0.1).round(6), 0) for share in (mean, 1 - mean))
        return Evidence(wins + losses, self.origin * (wins + losses) + self.unit * wins, m2 * self.unit**2)


def _log_beta(alpha: Array, beta: Array) -> Array:
    both = alpha + beta
    return np.asarray((alpha - 0.5) * np.log(alpha) + (beta - 0.5) * np.log(beta) - (both - 0.5) * np.log(both))


class IdentityScale(Scale):
    """Gaussian rewards: normal beliefs, which shift as they are. Evidence stays in this scale's unit."""

    blank, linear = (0.0, 0.0), True

    def link(self, mean: Array) -> Array:
        return mean

    def inverse(self, link: Array) -> Array:
        return link

    def shifted(self, mean: Array, worth: Array, by: Array | float) -> tuple[Array, Array]:
        return mean + by, worth

    def slope(self, mean: Array) -> float:
        return 1.0

    def variance(self, mean: Array, noise: Array) -> Array:
        return noise

    def noise(self, mean: Array, worth: Array, m2: Array) -> tuple[Array, float]:
        pooled = self.model.noise(self.evidence(mean, worth, m2))
        return (m2 + BORROWED_PULLS * pooled) / (np.maximum(worth - 1, 0) + BORROWED_PULLS), pooled**0.5

    def log_likelihood(self, mean: Array, worth: Array, pulls: Array, total: Array, noise: Array) -> Array:
        widening = 1 + pulls / np.maximum(worth, EDGE)
        surprise = np.minimum(np.abs(total / pulls - mean) / np.sqrt(noise), 1e100)
        return np.asarray(-0.5 * (np.log(widening) + pulls * surprise**2 / widening))

    def divergence(self, seen: Array, mean: Array, noise: Array) -> Array:
        return np.asarray(0.5 * np.minimum(np.abs(seen - mean) / np.sqrt(noise), 1e100) ** 2)

    def belief(self, link: Array, width: Array | float, noise: Array) -> tuple[Array, Array]:
        return link, noise / np.square(width)

    def vague(self, mean: Array) -> tuple[Array, float]:
        return mean, 1e-3

    def possible(self, mean: Array, worth: Array) -> Array:
        return mean

    def evidence(self, mean: Array, worth: Array, m2: Array) -> Evidence:
        return Evidence(worth, worth * mean, m2)


def scale_for(model: RewardModel, window: float, low: float, high: float) -> Scale:
    """`low` and `high` are the extremes of the rewards so far. Tiny ones get a unit in which their squares exist."""
    if isinstance(model, Bounded):
        return LogitScale(model, model.low, model.unit)
    largest = max(high, -low, abs(silent_reward(model, window, low, high)) if window else 0)
    return IdentityScale(model, 0.0, 2.0**-600 if 0 < largest < 1e-90 else 1.0)
