"""The pooled algorithm: how to share the next pulls among arms, given all that the fleet has seen."""

import numpy as np

from brigand.common.evidence import Array, Evidence
from brigand.common.posteriors import Posterior
from brigand.common.quadrature import chances_of_best
from brigand.common.rewards import ArmPriors, RewardModel

# Thompson sampling explores more than it needs to; drawing from a sharper posterior costs less.
SHARPNESS = 1.25
# A learned prior affords up to this much more, by the square of its share of all that is known. Kept up once the
# experiment's own pulls dominate, it would lock on to wrong arms.
LEARNED_SHARPNESS = 4.5
# The floor leaves an arm alone until the leader has this many times its pulls; Thompson sampling covers the rest.
HEAD_START = 16
# However bad a learned prior says an arm is, it gets a pull for each factor of e by which all pulls exceed this.
FIRST_DOUBT_PULLS = 200


def earning_shares(model: RewardModel, evidence: Evidence, priors: ArmPriors | None) -> Array:
    """Shares that keep regret low: sharpened Thompson sampling, with a floor that keeps it from locking on."""
    posterior = model.posterior(evidence, priors)
    sharpness, learned = SHARPNESS, priors is not None and priors.learned
    if learned:
        sharpness += LEARNED_SHARPNESS * max(1 - evidence.pulls.sum() / posterior.worth().sum(), 0) ** 2
    shares = chances_of_best(posterior.sharpened(sharpness))
    floor = _exploration_floor(posterior, evidence.pulls, doubt_prior=learned)
    return np.asarray(shares * (1 - floor.sum()) + floor)


def _exploration_floor(posterior: Posterior, pulls: Array, *, doubt_prior: bool) -> Array:
    """Shares for the arms with n·KL(their mean, the leader's) < ln(the leader's n / (HEAD_START·n)).

    The best arm looks that bad with a chance of about exp(-n·KL), so this keeps the expected cost of overlooking it
    near the cost of checking.
    """
    total, means, worth = max(float(pulls.sum()), 1.0), posterior.mean, posterior.worth()
    leader = means.argmax()
    separation = worth * posterior.divergence(float(means[leader]))
    neglected = separation < np.log(worth[leader] / HEAD_START / worth)
    if doubt_prior:
        neglected |= pulls + 1 <= np.log(total / FIRST_DOUBT_PULLS)
    # Enough for a neglected arm's pulls to grow a few times faster than the total.
    floor = neglected * (3 * pulls + 5) / total
    return np.asarray(floor / max(1.0, 2 * floor.sum()))


def apportion(shares: Array, pulls: int, rng: np.random.Generator) -> Array:
    """Whole numbers that sum to `pulls`, each within 1 of its share and equal to it on average."""
    marks = np.minimum(np.floor(shares.cumsum() * pulls + rng.random()), pulls).astype(np.int64)
    marks[np.flatnonzero(shares)[-1] :] = pulls
    return np.asarray(np.diff(marks, prepend=0))
