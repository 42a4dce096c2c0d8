"""Where Thompson sampling would put a whole batch of pulls, if it could see each reward as it came.

It pulls an arm about as often as the arm seems likely to be best, so that n ≈ n* · exp(−nats), n* being the leader's
pulls and nats the evidence against the arm (the index of Honda and Takemura, 2015). The evidence grows with n, so this
is solved for the counts after the batch. Shares drawn before it would go on feeding an arm that ten pulls could settle.
"""

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.reward_models import ArmPriors, RewardModel
from brigand.common.stats.ties import best_first


class Constants:
    """Regrets are shares of a central sampler's on the eight scenarios, in a vectorized model of this allocation."""

    # The evidence counts this many times over: 0.67 in 100 rounds, against 0.76 with 1. With 1.3 it locks on to wrong
    # arms, and has 0.74.
    SHARPNESS = 1.15
    # A family's prior adds this · w², w being its share of the effective sample size. On home-runs a family then gives
    # 0.69 of the regret, against 0.78 with 4.5.
    FAMILY_SHARPNESS = 12
    # A family's prior is this many times less likely to be wrong about an arm than a fitted one. When an arm at 4% has
    # risen to 12%, regret is then about 50, against 10 with no family.
    FAMILY_TRUST = 5
    # Arms are explored as if the leader had at most this share of the pulls that are left. In 20 rounds that gives
    # 0.85, against 0.91 with 1, and 0.98 with no regard to the horizon.
    STAKE = 0.3
    # The most that a batch adds to a rival's pulls, as a multiple. In 20 rounds 0.81, against 0.85 with 3.
    LEAP = 1.5


def batch_allocation(
    model: RewardModel, evidence: Evidence, priors: ArmPriors | None, batch: int, left: int, rng: np.random.Generator
) -> Array:
    """Each arm's share of a batch, after which `left` pulls remain."""
    posterior, pulls = model.posterior(evidence, priors).with_variance_floor(), evidence.pulls + 1
    leader = best_first(posterior.mean, rng)[0]
    best, variance, noise = posterior.mean[leader], posterior.variance[leader] / 2, posterior.noise[leader]
    own = model.unswayed(evidence, best).with_variance_floor(noise)

    # A prior may bury the best arm: a family's may be stale, and a fitted one does not expect an outlier. So each arm
    # also gets what its own pulls would earn it, given a chance of 1/K of being that exception.
    own_line = _line(own, best, variance, pulls)
    slopes, starts = zip(_line(posterior, best, variance, pulls) if priors else own_line, own_line, strict=True)
    learned = priors is not None and priors.learned
    exceptional = np.log(len(pulls) * (Constants.FAMILY_TRUST if learned else 1))
    prior_share = max(1 - evidence.pulls.sum() / posterior.effective_sample_size().sum(), 0)
    sharpness = Constants.SHARPNESS + learned * Constants.FAMILY_SHARPNESS * prior_share**2
    slope = np.maximum([sharpness * slopes[0], slopes[1]], 1e-30)
    start = np.log(slope) - [sharpness * starts[0], starts[1] + exceptional]
    # What is learned is worth the pulls that are left to use it on.
    last_level = np.log(Constants.STAKE * max(left, batch / 100))
    most = Constants.LEAP * (pulls + 1) * max(1, (1 + batch / pulls.sum()) / 2) + batch / len(pulls)

    def wanted(level: float) -> Array:
        """The further pulls with which ln n + nats = level."""
        counts = (_lambert_w_of_exp(min(level, last_level) + start) / slope).max(axis=0)
        further = np.minimum(np.maximum(counts - pulls, 0), most)
        further[leader] = max(np.exp(level) - pulls[leader], 0)
        return np.asarray(further)

    (low, below), high = (-3.0, np.zeros(len(pulls))), float(np.log(pulls[leader] + batch)) + 0.1
    above = wanted(high)
    for _ in range(8):
        middle = wanted(level := (low + high) / 2)
        low, below, high, above = (low, below, level, middle) if middle.sum() > batch else (level, middle, high, above)
    shares = below + (above - below) * (batch - below.sum()) / (above.sum() - below.sum())
    return np.asarray(shares / shares.sum())


def _line(posterior: Posterior, best: float, variance: float, pulls: Array) -> tuple[Array, Array]:
    """Each arm's nats as slope · n + start, if its mean stays as it is. The start is the prior's part."""
    size = posterior.effective_sample_size()
    slope = posterior.log_ratio(best, variance) / size
    return slope, slope * np.maximum(size - pulls, 0)


def _lambert_w_of_exp(x: Array) -> Array:
    """The w with w + ln w = x, within 2% (Winitzki, 2003)."""
    softplus = np.logaddexp(0, x)
    return np.asarray(softplus * (1 - np.log1p(softplus) / (2 + softplus)))
