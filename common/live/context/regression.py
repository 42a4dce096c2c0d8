"""Bayesian linear regression with one set of weights that all arms share, and one more for each arm.

    score = x · (shared + own[arm]) + noise,   shared[j] ~ N(0, s[group of j]),   own[arm][j] ~ N(0, o[group of j])

The spreads s and o are learned by the evidence framework's fixed point (MacKay, 1992), a step at each fit. So a feature
that means nothing shrinks away, and one that moves all arms alike is learned once, from all of them.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from brigand.common.live.context.basis import CONSTANT, KERNEL
from brigand.common.live.context.encoding import ELIGIBLE
from brigand.common.stats.evidence import Array


class Prior:
    """Spreads are variances, in units of the variance of all scores. Regret is flat over a tenfold range of each."""

    # Among arms; of all features together; and of the kernel.
    ARMS, FEATURES, KERNEL = 0.3, 0.2, 0.2
    # A spread leans on the level above it with the say of this many well-measured weights: a feature's on the mean of
    # all features', and that on the figure above.
    POOLING = 1.0
    # Those figures fade as 1 / (1 + outcomes an arm / this), since effects so large would have shown. Without that, a
    # click rate's small effects drown in the noise that the fit takes up.
    FADING = 200
    # An arm's noise leans on all arms' with the say of this many outcomes, and is at least this share of it: an arm
    # that has had nothing but zeros is not free of noise.
    NOISE_POOLING, LEAST_NOISE = 100, 0.5
    # The slope of the noise against the level leans on 0 with the say of this many outcomes a standard deviation away.
    NOISE_SLOPE = 5.0
    NEGLIGIBLE = 1e-9


@dataclass
class Sums:
    """For each arm, Σ xxᵀ, Σ x·score and Σ score². The first column is 1, so they hold the count and the total too."""

    gram: Array
    moments: Array
    squares: Array

    @classmethod
    def empty(cls, arms: int, columns: int) -> Self:
        return cls(np.zeros((arms, columns, columns)), np.zeros((arms, columns)), np.zeros(arms))

    @property
    def counts(self) -> Array:
        return self.gram[:, 0, 0]

    @property
    def mean(self) -> float:
        return float(self.moments[:, 0].sum() / max(self.counts.sum(), 1))

    @property
    def variance(self) -> float:
        """Of all scores. It is never 0, nor so small that rounding could be taken for an effect."""
        mean_square = float(self.squares.sum() / max(self.counts.sum(), 1))
        return max(mean_square - self.mean**2, 1e-12 * mean_square, 1e-200)

    def add(self, arm: int, columns: Array, counts: Array, totals: Array, squares: Array) -> None:
        weighted = columns * np.sqrt(counts)[:, None]
        self.gram[arm] += weighted.T @ weighted
        self.moments[arm] += totals @ columns
        self.squares[arm] += squares.sum()

    def taken(self, arms: Array, columns: Array) -> "Sums":
        """For these arms and columns, of which -1 is a new one."""
        gram = np.pad(self.gram, (0, 1))[np.ix_(arms, columns, columns)]
        return Sums(gram, np.pad(self.moments, (0, 1))[np.ix_(arms, columns)], np.append(self.squares, 0)[arms])

    def decay(self, factor: float, arms: int | slice = slice(None)) -> None:
        for array in self.gram, self.moments, self.squares:
            array[arms] *= factor

    def shift(self, arm: int, amount: float) -> None:
        """As if each of the arm's scores had been higher by this much."""
        self.squares[arm] += amount * (2 * self.moments[arm, 0] + amount * self.counts[arm])
        self.moments[arm] += amount * self.gram[arm, 0]

    def loosen(self, arm: int, drift: Array) -> None:
        """A Kalman filter's prediction step: each of the arm's weights has drifted by this variance, over the noise."""
        gram, moments, count = self.gram[arm], self.moments[arm], max(self.counts[arm], 1e-9)
        variance = max(self.squares[arm] / count - (moments[0] / count) ** 2, 0)
        loosened = np.linalg.solve(np.eye(len(drift)) + gram * drift, np.column_stack([gram, moments]))
        self.gram[arm], self.moments[arm] = (loosened[:, :-1] + loosened[:, :-1].T) / 2, loosened[:, -1]
        count = max(self.counts[arm], 1e-9)
        self.squares[arm] = count * variance + self.moments[arm, 0] ** 2 / count


@dataclass(frozen=True)
class Spreads:
    """What one fit hands to the next."""

    # By group of columns.
    groups: Array
    shared: Array
    own: Array
    # Each arm's variance about its expected score.
    noise: Array

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(0, np.int64), np.empty(0), np.empty(0), np.empty(0))

    def of(self, groups: Array) -> tuple[Array, Array]:
        """The shared and own spreads of these groups. One that is new has the prior's."""
        shared = _by_kind(groups, Prior.FEATURES / max((groups > KERNEL).sum(), 1), Prior.KERNEL)
        own = shared.copy()
        _, here, there = np.intersect1d(groups, self.groups, return_indices=True)
        shared[here], own[here] = self.shared[there], self.own[there]
        # Which arms a visitor may see tells of the visitor, and so moves all arms alike.
        shared[groups == CONSTANT], own[groups == ELIGIBLE] = 1.0, Prior.NEGLIGIBLE
        return shared, own


@dataclass(frozen=True)
class Fit:
    """The posterior of each arm's weights, shared and own together."""

    weights: Array
    # Were the shared weights known, x · weights[arm] would have variance |roots[arm] @ x|².
    roots: Array
    # The doubt about the shared weights adds |coupling @ rootsᵀ @ roots @ x|².
    coupling: Array
    # Each arm's expected score over the contexts in which it was chosen, its noise, and its outcomes.
    averages: Array
    noise: Array
    counts: Array

    def covariance(self, columns: Array) -> Array:
        """Among the arms, of columns[arm] · weights[arm]."""
        own = (self.roots @ columns[:, :, None])[:, :, 0]
        shared = (own[:, None] @ self.roots)[:, 0] @ self.coupling.T
        return np.asarray(np.diag(np.vecdot(own, own)) + shared @ shared.T)


def fit(sums: Sums, groups: Array, spreads: Spreads) -> tuple[Fit, Spreads]:
    """`groups` are those of the columns. Also gives the spreads for the next fit."""
    names, group = np.unique(groups, return_inverse=True)
    shared, own = (each[group] for each in spreads.of(names))
    arms, mean, variance = len(sums.gram), sums.mean, sums.variance
    sd = np.sqrt(variance)
    gram = sums.gram / spreads.noise[:, None, None]
    moments = (sums.moments - mean * sums.gram[:, 0]) / (sd * spreads.noise)[:, None]

    # Given the shared weights, an arm's own have covariance S = (gram + 1/own)⁻¹. Eliminating them leaves a system for
    # the shared weights, with precision 1/shared + Σ (1/own - S/own²) and right side Σ S·moments/own.
    roots = _inverse_roots(gram.copy(), 1 / own)
    scaled = roots / np.sqrt(own)
    stacked = scaled.reshape(-1, len(own))
    resolved = arms * np.eye(len(own)) - stacked.T @ stacked
    [shared_root] = _inverse_roots((resolved / np.sqrt(np.outer(own, own)))[None], 1 / shared + 1e-14 * arms / own)
    common = shared_root.T @ (shared_root @ (_covariance_times(roots, moments).sum(axis=0) / own))
    deviations = _covariance_times(roots, moments - gram @ common)
    weights = sd * (common + deviations)
    weights[:, 0] += mean

    # MacKay's γ: how many weights the data have determined. One arm's worth of them goes to the shared ones.
    shared_gamma = np.bincount(group, 1 - (shared_root**2).sum(axis=0) / shared)
    own_gamma = np.bincount(group, resolved.diagonal())
    own_gamma = np.maximum(own_gamma - shared_gamma, own_gamma / 2)
    fading = 1 / (1 + sums.counts.sum() / arms / Prior.FADING)
    learned = Spreads(
        names,
        _next_spreads(names, np.bincount(group, common**2), shared_gamma, fading),
        _next_spreads(names, np.bincount(group, (deviations**2).sum(axis=0)), own_gamma, fading),
        _next_noise(sums, weights, len(own) - np.vecdot(stacked, stacked).reshape(arms, -1).sum(axis=1)),
    )
    averages = (np.vecdot(sums.gram[:, 0], weights) + 1e-9 * weights[:, 0]) / (sums.counts + 1e-9)
    roots *= sd
    return Fit(weights, roots, shared_root / own / sd, averages, learned.noise * variance, sums.counts.copy()), learned


def noisiness(fit: Fit, columns: Array, counts: Array, squared_errors: Array) -> Array:
    """Weights v such that rewards in context x are about x · v times as noisy as usual, fitted to a sample of contexts.

    Clicks, revenue and latency all vary more where they are higher, so the noise is taken to be linear in the level.
    """
    level, total = fit.counts @ fit.weights / max(fit.counts.sum(), 1e-9), max(counts.sum(), 1e-9)
    level[0] -= counts @ columns @ level / total
    levels, usual = columns @ level, squared_errors.sum() / total
    unit = np.sqrt(usual) + 1e-150
    terms = levels / unit * (squared_errors / unit**2 - counts)
    spread = counts @ (levels / unit) ** 2
    slope = terms.sum() / (spread + Prior.NOISE_SLOPE)
    return np.asarray(np.eye(len(level))[0] + slope * level / unit)


def _next_spreads(groups: Array, squares: Array, gamma: Array, fading: float) -> Array:
    """Σ weight² / γ, leaning on the level above."""
    gamma = np.maximum(gamma, 0)

    def pooled(members: Array, prior: float) -> float:
        return float((squares[members].sum() + Prior.POOLING * prior * fading) / (gamma[members].sum() + Prior.POOLING))

    features = groups > KERNEL
    above = _by_kind(
        groups, pooled(features, Prior.FEATURES / max(features.sum(), 1)), pooled(groups == KERNEL, Prior.KERNEL)
    )
    return np.asarray(((squares + Prior.POOLING * above) / (gamma + Prior.POOLING)).clip(Prior.NEGLIGIBLE, 100))


def _next_noise(sums: Sums, weights: Array, gamma: Array) -> Array:
    explained = np.vecdot(weights, 2 * sums.moments - (sums.gram @ weights[:, :, None])[:, :, 0])
    errors, freedom = np.maximum(sums.squares - explained, 0) / sums.variance, np.maximum(sums.counts - gamma, 0)
    pooled = (errors.sum() + 1) / (freedom.sum() + 1)
    each = (errors + Prior.NOISE_POOLING * pooled) / (freedom + Prior.NOISE_POOLING)
    return np.asarray(np.maximum(each, max(Prior.LEAST_NOISE * pooled, 1e-4)))


def _by_kind(groups: Array, feature: float, kernel: float) -> Array:
    return np.where(groups == CONSTANT, Prior.ARMS, np.where(groups == KERNEL, kernel, feature))


def _inverse_roots(matrices: Array, ridge: Array) -> Array:
    """Overwrites each matrix with R, where RᵀR = (matrix + diag(ridge))⁻¹."""
    from scipy.linalg import lapack  # Slow to import, and only contexts need it.

    diagonals = np.einsum("kii->ki", matrices)
    # Rounding in sums of many rows must not outweigh the ridge.
    diagonals += ridge + 1e-11 * np.abs(diagonals).max(axis=1, keepdims=True)
    for matrix in matrices:
        factor, _ = lapack.dpotrf(matrix.T, lower=True, overwrite_a=True)
        matrix[:] = lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]
    return matrices


def _covariance_times(roots: Array, vectors: Array) -> Array:
    return np.asarray(((roots @ vectors[:, :, None]).transpose(0, 2, 1) @ roots)[:, 0])
