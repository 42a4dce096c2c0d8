"""When a search is sure: Chernoff's generalized likelihood ratio test (1959).

An arm a is ruled out by a chosen arm b once the likeliest means at which a is better by the tolerance have

    n_a·KL(mean_a, m) + n_b·KL(mean_b, m − tolerance) > ln((1 + ln t) / δ)

after t calls. That is the threshold with which Garivier and Kaufmann (2016) ran the test. No prior has a say in it.
"""

import math
from typing import NamedTuple

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import bernoulli_kl
from brigand.common.stats.reward_models import Bounded, RewardModel


class SensitivityInputs(NamedTuple):
    """What the evidence of real calls does not show."""

    # The least and the most that a reward can be or, with no range, has been.
    low: float
    high: float
    # The evidence on a less trusting reading: with failed calls as the worst reward, or with noise in each case's.
    second_reading: Evidence | None


def rare_outcomes(model: RewardModel, means: Array, chosen: Array, sensitivity: SensitivityInputs) -> Array:
    """How far from its mean an outcome could be that an arm has yet to show: a chosen arm's worst, or another's best.

    With the variance that one such outcome would add, a test at three standard errors keeps to the rule of three.
    """
    falls = np.isin(np.arange(len(means)), chosen) != model.minimize
    return np.where(falls, means - sensitivity.low, sensitivity.high - means)


def beaten_together(ratios: Array, confidence: float) -> Array:
    """The test on the second reading: the most arms whose one-sided p-values add up to no more than 1 − confidence.

    It allows for no repeated looks. The first test's threshold would double the calls where a fifth of all fail.
    """
    chances = np.array([math.erfc(root) / 2 for root in np.sqrt(np.maximum(ratios, 0)).tolist()])
    order, beaten = chances.argsort(), np.zeros(len(ratios), bool)
    beaten[order] = chances[order].cumsum() <= 1 - confidence
    return beaten


def threshold(confidence: float, calls: float) -> float:
    return math.log((1 + math.log(max(calls, 1))) / (1 - confidence))


def log_likelihood_ratios(model: RewardModel, evidence: Evidence, chosen: int, tolerance: float) -> Array:
    """For each arm, the evidence that it is not better than `chosen` by more than the tolerance."""
    scores, pulls = model.scores(evidence), np.maximum(evidence.pulls, 1e-9)
    slack = tolerance / model.unit
    gaps = scores[chosen] + slack - scores
    if isinstance(model, Bounded):
        # The likeliest m is the pooled mean if there is no tolerance, and near enough to it if there is.
        rival = np.clip(scores + gaps * (pulls[chosen] / (pulls + pulls[chosen])), slack, 1)
        ratios = pulls * _kl(scores, rival) + pulls[chosen] * _kl(scores[chosen], rival - slack)
    else:
        # An arm that seems quiet may have missed a rare prize, so none is taken to vary less than the chosen one.
        noise = model.posterior(evidence).noise
        errors = np.maximum(noise, noise[chosen]) / pulls + noise[chosen] / pulls[chosen]
        # Student's form of the ratio, since the variances are estimates.
        ratios = (pulls + 1) / 2 * np.log1p(gaps * gaps / errors / (pulls + 1))
    return np.where(gaps > 0, ratios, 0)


def _kl(p: Array, q: Array) -> Array:
    """Between Bernoulli rates. It bounds that between any rewards in a range (Hoeffding, 1963)."""
    return bernoulli_kl(np.clip(p, 1e-12, 1 - 1e-12), np.clip(q, 1e-12, 1 - 1e-12))
