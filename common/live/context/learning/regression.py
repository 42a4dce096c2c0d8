"""Bayesian linear regression with one set of weights that all arms share, and one more for each arm.

    score = x · (shared + own[arm]) + noise,   shared[j] ~ N(0, s[group of j]),   own[arm][j] ~ N(0, o[group of j])

The spreads s and o are learned by the evidence framework's fixed point (MacKay, 1992), a step at each fit. So a feature
that means nothing shrinks away, and one that moves all arms alike is learned once, from all of them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from brigand.common.live.context.encoding import ELIGIBLE
from brigand.common.live.context.learning.basis import CONSTANT, KERNEL
from brigand.common.live.context.learning.blas import one_blas_thread
from brigand.common.live.context.learning.sums import Sums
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
    # A feature's own spread is at least this share of its shared one: what multiplies a rate multiplies the gaps
    # between arms too. Without it, an arm that is worse for most may go untried on the few for whom it is best.
    LEAST_OWN = 0.03
    NEGLIGIBLE = 1e-9


@dataclass(frozen=True)
class VarianceComponents:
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
        own = np.maximum(own, Prior.LEAST_OWN * shared * (groups != CONSTANT))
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
    # The mean of all contexts' columns.
    usual: Array
    # Of the scores under the prior, but for a term that does not depend on the spreads.
    log_likelihood: float

    @property
    def level(self) -> Array:
        """Weights for how far the arms' mean score lies above the usual, in standard deviations of the noise."""
        shares = self.counts / max(self.counts.sum(), 1e-9)
        level = shares @ self.weights / np.sqrt(shares @ self.noise + 1e-300)
        level[0] -= level @ self.usual
        return np.asarray(level)

    def covariance(self, columns: Array) -> Array:
        """Among the arms, of columns[arm] · weights[arm]."""
        own = (self.roots @ columns[:, :, None])[:, :, 0]
        shared = (own[:, None] @ self.roots)[:, 0] @ self.coupling.T
        return np.asarray(np.diag(np.vecdot(own, own)) + shared @ shared.T)


@one_blas_thread()
def fit(
    sums: Sums, groups: Array, spreads: VarianceComponents, interacting: Sequence[int] | None = None
) -> tuple[Fit, VarianceComponents]:
    """`groups` are those of the columns. Also gives the spreads for the next fit.

    If only some groups are `interacting` with the arm, each of the others moves all arms alike.
    """
    names, group = np.unique(groups, return_inverse=True)
    shared, own = (each[group] for each in spreads.of(names))
    if interacting is not None:
        alike = ~np.isin(groups, [CONSTANT, *interacting])
        shared, own = shared + own * alike, np.where(alike, Prior.NEGLIGIBLE, own)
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
    # ln p(scores) = ½ moments · weights + ½ ln(det posterior covariance / det prior covariance) + a constant.
    shrinkage = np.log(np.einsum("kii->ki", scaled)).sum() + np.log(shared_root.diagonal() / np.sqrt(shared)).sum()
    log_likelihood = float(np.vecdot(moments, common + deviations).sum() / 2 + shrinkage)

    # MacKay's γ: how many weights the data have determined. One arm's worth of them goes to the shared ones.
    shared_gamma = np.bincount(group, 1 - (shared_root**2).sum(axis=0) / shared)
    own_gamma = np.bincount(group, resolved.diagonal())
    own_gamma = np.maximum(own_gamma - shared_gamma, own_gamma / 2)
    fading = 1 / (1 + sums.counts.sum() / arms / Prior.FADING)
    learned = VarianceComponents(
        names,
        _next_spreads(names, np.bincount(group, common**2), shared_gamma, fading),
        _next_spreads(names, np.bincount(group, (deviations**2).sum(axis=0)), own_gamma, fading),
        _next_noise(sums, weights, len(own) - np.vecdot(stacked, stacked).reshape(arms, -1).sum(axis=1)),
    )
    averages = (np.vecdot(sums.gram[:, 0], weights) + 1e-9 * weights[:, 0]) / (sums.counts + 1e-9)
    roots *= sd
    coupling, usual = shared_root / own / sd, sums.gram[:, 0].sum(axis=0) / max(sums.counts.sum(), 1e-9)
    noise = learned.noise * variance
    return Fit(weights, roots, coupling, averages, noise, sums.counts.copy(), usual, log_likelihood), learned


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
    errors, freedom = np.maximum(sums.squares - explained, 0) / sums.variance, np.maximum(sums.raw[:, 0] - gamma, 0)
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
