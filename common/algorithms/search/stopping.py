"""When a search is sure: Chernoff's generalized likelihood ratio test (1959).

An arm a is ruled out by a chosen arm b once the likeliest means at which a is better by the tolerance have

    n_a·KL(mean_a, m) + n_b·KL(mean_b, m − tolerance) > ln((1 + ln t) / δ)

after t calls. That is the threshold with which Garivier and Kaufmann (2016) ran the test. No prior has a say in it.
"""

import math

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import bernoulli_kl
from brigand.common.stats.reward_models import Bounded, RewardModel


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
