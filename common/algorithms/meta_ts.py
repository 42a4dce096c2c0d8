"""The meta-posteriors of Meta-TS (Kveton et al., 2021). Each is a function of a sum over tasks of one term a task."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import betaln

from brigand.common.stats.evidence import Array
from brigand.common.stats.profiles import normalized
from brigand.proto.families_pb2 import Hyperparameters


class Normal(NamedTuple):
    mean: Array
    variance: Array

    def draw(self, rng: np.random.Generator) -> Array:
        return np.asarray(rng.normal(self.mean, np.sqrt(self.variance)))


def normal_posterior(precision: Array, weighted: Array, prior_variance: Array | float) -> Normal:
    """Of a mean with prior N(0, prior_variance), given readings' Σ precision and Σ precision × value."""
    variance = 1 / (1 / prior_variance + np.maximum(precision, 0))
    return Normal(weighted * variance, variance)


@dataclass(frozen=True)
class GaussianHierarchy:
    """γ ~ N(0, σq²) for each arm, a task's mean ~ N(γ, σ0²), and a reward ~ N(that mean, σ²)."""

    sigma: float
    sigma_0: float
    sigma_q: float

    @classmethod
    def of(cls, given: Hyperparameters) -> Self:
        return cls(given.sigma, given.sigma_0, given.sigma_q)

    def term(self, pulls: Array, totals: Array) -> Array:
        """Two rows: n/(n σ0² + σ²) and S/(n σ0² + σ²)."""
        return np.asarray(np.array([pulls, totals]) / (pulls * self.sigma_0**2 + self.sigma**2))

    def meta_posterior(self, terms: Array) -> Normal:
        """Of γ: precision 1/σq² + Σ n/(n σ0² + σ²), and mean Σ S/(n σ0² + σ²) over that, for sums of rewards S."""
        return normal_posterior(terms[0], terms[1], self.sigma_q**2)

    def draw(self, terms: Array, rng: np.random.Generator) -> Array:
        return self.meta_posterior(terms).draw(rng)

    def draw_tasks(self, tasks: int, arms: int, rng: np.random.Generator) -> tuple[Array, Array]:
        """A γ from the meta-prior, and a row of means for each task."""
        gamma = rng.normal(0, self.sigma_q, arms)
        return gamma, rng.normal(gamma, self.sigma_0, (tasks, arms))

    def task_prior(self, gamma: Array) -> tuple[Array, Array]:
        """The mean and variance of a task's means, given γ."""
        return gamma, np.full(gamma.shape, self.sigma_0**2)

    def posterior(self, gamma: Array, pulls: Array, totals: Array, gamma_variance: Array | float = 0.0) -> Normal:
        """Of a task's means, from N(γ, σ0² + `gamma_variance`). That integrates γ out, as AdaTS does (Basu, 2021)."""
        noise = self.sigma**2
        excess = normal_posterior(pulls / noise, (totals - pulls * gamma) / noise, self.sigma_0**2 + gamma_variance)
        return Normal(gamma + excess.mean, excess.variance)

    def sample(self, gamma: Array, pulls: Array, totals: Array, rng: np.random.Generator) -> Array:
        return self.posterior(gamma, pulls, totals).draw(rng)


@dataclass(frozen=True)
class BetaHierarchy:
    """γ is one of some candidates, a task's rates ~ Beta(alpha[γ], beta[γ]), and a reward ~ Bernoulli(that rate)."""

    # A row for each candidate, and a column for each arm or one for all.
    alpha: Array
    beta: Array
    log_q: Array

    @classmethod
    def of(cls, given: Hyperparameters) -> Self:
        means, phi = np.array([candidate.means[:] for candidate in given.candi_means]), given.phi_beta
        with np.errstate(divide="ignore"):
            return cls(means / phi, (1 - means) / phi, np.log(given.Q[:] or np.ones(len(means))))

    def term(self, pulls: Array, totals: Array) -> Array:
        """Each candidate's Σ ln B(α+s, β+f)/B(α, β), less the largest, so that sums over tasks keep their digits."""
        fits = betaln(self.alpha + totals, self.beta + (pulls - totals)) - betaln(self.alpha, self.beta)
        return np.asarray((fits - fits.max(axis=0)).sum(axis=1))

    def meta_posterior(self, terms: Array) -> Array:
        """The chance of each candidate: Q · Π B(α+s, β+f)/B(α, β) over tasks and arms, normalized."""
        return normalized(self.log_q + terms)

    def draw(self, terms: Array, rng: np.random.Generator) -> Array:
        return np.asarray(rng.choice(len(self.log_q), p=self.meta_posterior(terms)))

    def draw_tasks(self, tasks: int, arms: int, rng: np.random.Generator) -> tuple[Array, Array]:
        gamma = self.draw(np.zeros(len(self.log_q)), rng)
        return gamma, rng.beta(self.alpha[gamma], self.beta[gamma], (tasks, arms))

    def task_prior(self, gamma: Array) -> tuple[Array, Array]:
        strength = self.alpha[gamma] + self.beta[gamma]
        mean = self.alpha[gamma] / strength
        return mean, mean * (1 - mean) / (strength + 1)

    def posterior(self, gamma: Array, pulls: Array, totals: Array) -> Array:
        """The α and the β of a task's rates."""
        return np.array([self.alpha[gamma] + totals, self.beta[gamma] + (pulls - totals)])

    def sample(self, gamma: Array, pulls: Array, totals: Array, rng: np.random.Generator) -> Array:
        """In log-odds, by Gamma(a) = Gamma(a+1) U^(1/a): under tiny parameters, rates would tie at exactly 0 and 1."""
        shapes = self.posterior(gamma, pulls, totals)
        log_gammas = np.log(rng.standard_gamma(shapes + 1)) - rng.standard_exponential(shapes.shape) / shapes
        return np.asarray(log_gammas[0] - log_gammas[1])
