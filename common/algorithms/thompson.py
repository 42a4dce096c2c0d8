"""How live traffic is shared among arms, given all that the fleet has seen."""

from dataclasses import replace

import numpy as np

from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.quadrature import chances_of_best
from brigand.common.stats.reward_models import ArmPriors, Gaussian, RewardModel


class Constants:
    # Thompson sampling explores more than it needs to; drawing from a sharper posterior costs less.
    SHARPNESS = 1.25
    # A fitted prior is spared most of that. Among thousands of arms it would bury the best in over 5% of runs.
    FITTED_WIDENING = 1.15
    # A learned prior affords up to this much more, by the square of its share of all that is known. Kept up once the
    # experiment's own pulls dominate, it would lock on to wrong arms.
    LEARNED_SHARPNESS = 4.5
    # The floor leaves an arm alone until the leader has this many times its pulls; Thompson sampling covers the rest.
    HEAD_START = 16
    # A learned prior may be wrong, and would never find out about an arm that it starves. So once there are more than
    # this many pulls, up to this share goes where it would without that prior.
    FIRST_DOUBT_PULLS, DOUBTING_SHARE = 200, 0.05


def thompson_allocation(model: RewardModel, evidence: Evidence, priors: ArmPriors | None) -> Array:
    """Shares that keep regret low: sharpened Thompson sampling, with a floor that keeps it from locking on."""
    sharpness, learned = Constants.SHARPNESS, priors is not None and priors.learned
    if priors is not None and not learned:
        priors = replace(priors, variance=Constants.FITTED_WIDENING * priors.variance)
    posterior, total = model.posterior(evidence, priors), max(float(evidence.pulls.sum()), 1.0)
    if learned:
        sharpness += Constants.LEARNED_SHARPNESS * max(1 - total / posterior.effective_sample_size().sum(), 0) ** 2
    floor = _exploration_floor(
        posterior.with_variance_floor(), evidence.pulls, total, force_min_pulls=learned or isinstance(model, Gaussian)
    )
    shares = chances_of_best(posterior.sharpened(sharpness)) * (1 - floor.sum()) + floor
    if learned and total > Constants.FIRST_DOUBT_PULLS:
        without_family = thompson_allocation(model, evidence, fitted_priors(model, evidence))
        shares += Constants.DOUBTING_SHARE * (1 - Constants.FIRST_DOUBT_PULLS / total) * (without_family - shares)
    return np.asarray(shares)


def _exploration_floor(posterior: Posterior, pulls: Array, total: float, *, force_min_pulls: bool) -> Array:
    """Shares for the arms with n·KL(their mean, the leader's) < ln(the leader's n / (HEAD_START·n)).

    The best arm looks that bad with a chance of about exp(-n·KL), so this keeps the expected cost of overlooking it
    near the cost of checking. `force_min_pulls` is for beliefs that can condemn an arm after a pull or none, as a
    learned prior can, or a variance that is borrowed from quieter arms.
    """
    means, sizes = posterior.mean, posterior.effective_sample_size()
    leader = means.argmax()
    separation = sizes * posterior.divergence(float(means[leader]))
    neglected = separation < np.log(sizes[leader] / Constants.HEAD_START / sizes)
    if force_min_pulls:
        neglected |= pulls + 1 <= np.log(total / len(pulls) / Constants.HEAD_START)
    # Enough for a neglected arm's pulls to grow a few times faster than the total.
    floor = neglected * (3 * pulls + 5) / total
    return np.asarray(floor / max(1.0, 2 * floor.sum()))
