"""A family's profile meets one task's evidence: an arm's mean is the task's level plus the arm's offset.

The sum is taken on an axis without ends: the log-odds of a rate, or a Gaussian reward itself. There

    readingₐ ~ N(level + offsetₐ, c·varianceₐ + 1/precisionₐ),   level ~ N(the family's level, d·level_variance)

where c and d are unknown factors with an inverse gamma prior, which makes both distributions Student's (Lange, Little
and Taylor, 1989). They are summed out on a grid, and the level in closed form.
"""

from dataclasses import dataclass

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import Gaussian, blend
from brigand.proto.families_pb2 import Profile

# The chance that the family's offsets say nothing about a task.
UNLIKE_SHARE = 0.01
# How far, in log-odds, a reading may lie from the rate at which it was taken.
LONGEST_STEP = 3.0
# A task may stray further than its family has, so each variance is multiplied by an unknown one of these. Their prior
# is the one that turns a normal distribution into Student's, with this many degrees of freedom.
_WIDENINGS = 2.0 ** np.arange(-2, 19)
_FREEDOM = 6
_LOG_WIDENINGS = np.log(_WIDENINGS)
_WIDENING_PRIOR = -_FREEDOM / 2 * (_LOG_WIDENINGS + 1 / _WIDENINGS)
_JOINT_PRIOR = _WIDENING_PRIOR[:, None] + _WIDENING_PRIOR


@dataclass(frozen=True, slots=True)
class NormalLikelihoods:
    """Each arm's likelihood as a normal curve on the axis. An arm never pulled has precision 0."""

    values: Array
    precisions: Array

    def weights(self, variances: Array | float) -> Array:
        """The precision of each reading about a centre from which its arm strays with this variance."""
        return np.asarray(self.precisions / (1 + self.precisions * variances))


def rate_readings(pulls: Array, successes: Array, offsets: Array) -> NormalLikelihoods:
    """The binomial likelihood, expanded at each rate shrunk by one event toward what its offset leads one to expect."""
    total, won = pulls.sum(-1, keepdims=True), successes.sum(-1, keepdims=True)
    centre = (pulls * offsets).sum(-1, keepdims=True) / np.maximum(total, 1e-300)
    odds = (won + 0.5) / (total - won + 0.5) * np.exp((offsets - centre).clip(-30, 30))
    wins, losses = successes + np.maximum(odds, 1), pulls - successes + np.maximum(1 / odds, 1)
    rates = wins / (wins + losses)
    slopes = successes - pulls * rates
    precisions = np.maximum(pulls * rates * (1 - rates), np.abs(slopes) / LONGEST_STEP)
    return NormalLikelihoods(np.log(wins / losses) + slopes / np.maximum(precisions, 1e-300), precisions)


def mean_readings(evidence: Evidence, noise: float) -> NormalLikelihoods:
    """`noise` is the typical variance of one reward."""
    return NormalLikelihoods(
        evidence.means, evidence.pulls / Gaussian(minimize=False).posterior(evidence, noise=noise).noise
    )


def rate_moments(log_odds: Array, variances: Array) -> tuple[Array, Array]:
    """The mean and variance of the Beta whose log-odds have about this mean and variance."""
    odds = np.exp(log_odds.clip(-30, 30))
    alpha, beta = (1 + odds) / variances + 0.5, (1 + 1 / odds) / variances + 0.5
    return alpha / (alpha + beta), alpha * beta / (alpha + beta) ** 2 / (alpha + beta + 1)


def normalized(log_weights: Array) -> Array:
    weights = np.exp(log_weights - log_weights.max())
    return np.asarray(weights / weights.sum())


def fitted(profile: Profile, offsets: Array, variances: Array, readings: NormalLikelihoods) -> tuple[Array, Array]:
    """Each arm's prior mean and variance in the task that gave these readings, which may be unlike its family."""
    if not readings.precisions.any():
        return profile.level + offsets, variances
    # The first row is for a task that is like its family, and the second for one that is not.
    centres, spreads = np.empty((2, 2, len(offsets)))
    centres[0], spreads[0] = profile.level + offsets, variances
    centres[1], spreads[1] = profile.level, profile.newcomer_variance
    fit, means, variances = _shifted(readings, centres, spreads, profile.level_variance)
    return blend(np.log(1 / UNLIKE_SHARE - 1) + fit[0] - fit[1], (means[0], variances[0]), (means[1], variances[1]))


def _shifted(
    readings: NormalLikelihoods, centres: Array, variances: Array, level_variance: float
) -> tuple[Array, Array, Array]:
    """For each row: the log-likelihood, and the arms' means and variances, with the level and their spread fitted.

    What is unknown about the level before any reading moves all arms alike, so it is left out of their variances.
    """
    (seen,) = readings.precisions.nonzero()
    readings = NormalLikelihoods(readings.values[seen] - centres[:, None, seen], readings.precisions[seen])
    # The second axis has the widenings of the arms' variances, and the third the arms, or the level's widenings.
    weights = readings.weights(_WIDENINGS[:, None] * variances[:, None, seen])
    precision = weights.sum(axis=2, keepdims=True)
    shift = weights @ readings.values.mT / precision
    deviance = (weights * (readings.values - shift) ** 2 - np.log(weights)).sum(axis=2, keepdims=True)
    inflation = 1 + precision * (_WIDENINGS * level_variance)
    fit = _JOINT_PRIOR - 0.5 * (deviance + np.log(inflation) + shift**2 * precision / inflation)
    best, shrinkage = fit.max(axis=(1, 2), keepdims=True), 1 - 1 / inflation
    posterior = np.exp(fit - best)
    posterior /= (mass := posterior.sum(axis=(1, 2), keepdims=True))
    widening, shrunk = np.exp(posterior.sum(axis=2) @ _LOG_WIDENINGS[:, None]), posterior * shrinkage
    means = centres + (shrunk * shift).sum(axis=(1, 2))[:, None]
    variances = widening * variances + (shrunk * shrinkage / precision).sum(axis=(1, 2))[:, None]
    return (best + np.log(mass)).ravel(), means, variances
