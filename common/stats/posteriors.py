"""Beliefs about arms' means, always turned so that a larger score is better. Knows nothing of units or priors."""

from dataclasses import dataclass
from typing import Protocol, Self

import numpy as np

from brigand.common.stats.evidence import Array


class Posterior(Protocol):
    """Independent beliefs about the scores of some arms.

    Quadrature works on an axis without ends, on which each belief is roughly normal: the log-odds of a rate, or the
    score itself.
    """

    @property
    def mean(self) -> Array: ...

    @property
    def parameters(self) -> tuple[Array, ...]:
        """Arrays that are all equal at two arms only if the beliefs about them are."""

    def __getitem__(self, arms: Array) -> Self: ...

    def sample(self, rng: np.random.Generator) -> Array: ...

    def sharpened(self, factor: float) -> Self:
        """As if there were `factor` times as much evidence."""

    def with_variance_floor(self, noise: float | None = None) -> Self:
        """As if no arm's rewards varied less than the leader's: one that seems quiet may have missed a rare prize.

        `noise` is the leader's, if it is not among these arms.
        """

    @property
    def noise(self) -> Array:
        """The estimated variance of one reward."""

    @property
    def variance(self) -> Array:
        """Of each arm's score: its noise over its effective sample size."""

    def log_ratio(self, best: float, best_variance: float) -> Array:
        """The generalized log likelihood ratio against each arm being as good as one of that score and variance.

        0 for an arm at or above it (Chernoff, 1959; Garivier and Kaufmann, 2016).
        """

    def effective_sample_size(self) -> Array:
        """How many pulls each belief is worth, its prior included."""

    def divergence(self, rival: float) -> Array:
        """KL(one reward at each arm's mean, one at `rival`): what a pull does to tell them apart."""

    def quantile(self, chance: float) -> Array: ...

    def location_scale(self) -> tuple[Array, Array]:
        """Each belief's location and scale on the axis."""

    def normal_scores(self, points: Array) -> Array:
        """z such that Φ(z[point, arm]) is the chance that the arm lies below the point on the axis."""

    def to_score(self, points: Array) -> Array: ...

    def to_axis(self, scores: Array) -> Array: ...


def bernoulli_kl(rate: Array | float, other: Array | float) -> Array:
    """Between two Bernoulli distributions, neither within 1e-15 of an end. log1p keeps close rates accurate."""
    gap = rate - other
    return np.asarray(rate * np.log1p(gap / other) + (1 - rate) * np.log1p(-gap / (1 - other)))


@dataclass(slots=True)
class Beta:
    """Beliefs about rates of success: density ∝ p^(α−1) · (1 − p)^(β−1)."""

    alpha: Array
    beta: Array

    @property
    def mean(self) -> Array:
        mean: Array = self.alpha / (self.alpha + self.beta)
        return mean

    @property
    def parameters(self) -> tuple[Array, ...]:
        return self.alpha, self.beta

    def __getitem__(self, arms: Array) -> "Beta":
        return Beta(self.alpha[arms], self.beta[arms])

    def sample(self, rng: np.random.Generator) -> Array:
        return rng.beta(self.alpha, self.beta)

    def sharpened(self, factor: float) -> "Beta":
        return Beta(self.alpha * factor, self.beta * factor)

    def with_variance_floor(self, noise: float | None = None) -> "Beta":
        return self  # It already allows each rate the most variance that the rate can have.

    @property
    def noise(self) -> Array:
        mean = self.mean
        return np.asarray(mean * (1 - mean))

    @property
    def variance(self) -> Array:
        return np.asarray(self.noise / (self.alpha + self.beta))

    def log_ratio(self, best: float, best_variance: float) -> Array:
        """n·KL(mean, m) + n*·KL(best, m), m being the pooled mean of the two."""
        best = min(max(best, 1e-15), 1 - 1e-15)
        pulls, best_pulls = self.alpha + self.beta, best * (1 - best) / max(best_variance, 1e-200)
        mean = np.minimum(np.maximum(self.alpha / pulls, 1e-15), best)
        pooled = best + (mean - best) * (pulls / (pulls + best_pulls))
        return np.asarray(np.maximum(pulls * bernoulli_kl(mean, pooled) + best_pulls * bernoulli_kl(best, pooled), 0))

    def effective_sample_size(self) -> Array:
        return np.asarray(self.alpha + self.beta)

    def divergence(self, rival: float) -> Array:
        return bernoulli_kl(np.clip(self.mean, 1e-15, 1 - 1e-15), min(max(rival, 1e-15), 1 - 1e-15))

    def quantile(self, chance: float) -> Array:
        from scipy.special import betaincinv  # Slow to import, and agents that eliminate never need it.

        return np.asarray(betaincinv(self.alpha, self.beta, chance))

    def location_scale(self) -> tuple[Array, Array]:
        return np.log(self.alpha / self.beta), np.sqrt(1 / self.alpha + 1 / self.beta)

    def normal_scores(self, points: Array) -> Array:
        """Peizer and Pratt's approximation (1968): within 0.01 of the incomplete beta function, and far quicker."""
        wins, losses = np.maximum(self.alpha - 0.5, 0.1), np.maximum(self.beta - 0.5, 0.1)
        trials = wins + losses
        points = points[:, None]
        log_rate = -np.logaddexp(0, -points)
        deviance = wins * np.log(wins / trials) + losses * np.log(losses / trials) + losses * points
        deviance -= trials * log_rate
        rate = np.exp(log_rate)
        excess = trials * rate - wins
        # The small terms give the ratio its limit where the deviance and the excess both vanish.
        ratio = (np.abs(deviance) + 5e-4) / (excess * excess + 1e-3 * wins * losses / trials)
        at_zero = 1 / 6 + 0.02 / self.alpha + 0.01 / (trials + 1)
        at_one = 1 / 6 + 0.02 / self.beta + 0.01 / (trials + 1)
        excess += rate * (at_zero + at_one) - at_zero
        scores: Array = excess * np.sqrt(ratio * (2 / (1 + 1 / (6 * trials))))
        return scores

    def to_score(self, points: Array) -> Array:
        return np.asarray(np.exp(-np.logaddexp(0, -points)))

    def to_axis(self, scores: Array) -> Array:
        inside = np.clip(scores, 1e-15, 1 - 1e-15)
        return np.asarray(np.log(inside / (1 - inside)))


@dataclass(slots=True)
class Student:
    """Beliefs about means whose rewards have unknown variance: (μ − mean) / scale has Student's distribution."""

    mean: Array
    scale: Array
    freedom: Array
    noise: Array

    @property
    def parameters(self) -> tuple[Array, ...]:
        return self.mean, self.scale, self.freedom

    def __getitem__(self, arms: Array) -> "Student":
        return Student(self.mean[arms], self.scale[arms], self.freedom[arms], self.noise[arms])

    def sample(self, rng: np.random.Generator) -> Array:
        sample: Array = self.mean + self.scale * rng.standard_t(self.freedom)
        return sample

    def sharpened(self, factor: float) -> "Student":
        return Student(self.mean, self.scale / factor**0.5, self.freedom * factor, self.noise)

    def with_variance_floor(self, noise: float | None = None) -> "Student":
        floored = np.maximum(self.noise, self.noise[self.mean.argmax()] if noise is None else noise)
        return Student(self.mean, self.scale / np.sqrt(self.noise) * np.sqrt(floored), self.freedom, floored)

    @property
    def variance(self) -> Array:
        return self.scale**2

    def log_ratio(self, best: float, best_variance: float) -> Array:
        """(n − 1)/2 · ln(1 + t²/n): the tail of Student's t, which a lucky pair of close rewards cannot make large."""
        pulls, gap = self.effective_sample_size(), np.maximum(best - self.mean, 0)
        spread = np.sqrt(self.noise + pulls * best_variance)
        return np.asarray(np.maximum(pulls - 1, 0) * np.log(np.hypot(gap / spread, 1)))

    def effective_sample_size(self) -> Array:
        return np.asarray(self.noise / self.scale**2)

    def divergence(self, rival: float) -> Array:
        """½ ln(1 + gap² / σ²): the least KL to a Gaussian with the rival's mean (Burnetas and Katehakis, 1996)."""
        return np.asarray(0.5 * np.log1p((rival - self.mean) ** 2 / self.noise))

    def quantile(self, chance: float) -> Array:
        from scipy.special import stdtrit  # Slow to import, and agents that eliminate never need it.

        return np.asarray(self.mean + self.scale * stdtrit(self.freedom, chance))

    def location_scale(self) -> tuple[Array, Array]:
        return self.mean, self.scale * (1 + 4 / self.freedom)

    def normal_scores(self, points: Array) -> Array:
        """z = ±√((df − ½) · ln(1 + t²/df)): Wallace's approximation (1959) to Student's distribution."""
        t = (points[:, None] - self.mean) / self.scale
        return np.asarray(np.copysign(np.sqrt((self.freedom - 0.5) * np.log1p(t * t / self.freedom)), t))

    def to_score(self, points: Array) -> Array:
        return points

    def to_axis(self, scores: Array) -> Array:
        return scores
