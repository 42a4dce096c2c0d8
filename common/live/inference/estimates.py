"""What is reported of each arm. It is less sure than the beliefs that traffic follows, for five reasons.

An arm may have changed since it was last pulled; two arms may be equal, and the result is looked at again and again;
the level is only roughly known; a rare, large reward may not have been seen yet; and rewards may be still to come.
"""

from typing import Any

import numpy as np
from scipy.special import ndtr

from brigand.common.live.inference.allocation import Allocation, prizes, with_doubt
from brigand.common.live.inference.baseline import RandomWalkConstants
from brigand.common.live.inference.beliefs import AUDIENCE, Beliefs
from brigand.common.live.inference.changepoints import ChangeKind, Hypotheses
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.quadrature import chances_of_best, distinct, expected_losses


class EstimateConstants:
    # A rival that has changed has at least this chance of having gone back since it was last pulled.
    GONE_BACK = 0.02
    # Arms that are not equal differ by a little or by a lot: standard deviations, in natural steps of the link.
    DIFFERENCES = np.array([0.3, 3.0])[:, None, None]
    # The prior odds that the leader has an equal. Two equal arms then reach 0.95 with a chance of at most 1 / 18.
    EQUAL = 2.0
    # While the level moves, comparisons are worth this much less than they seem, since it is followed with a lag.
    MOVING = 0.3
    # Equal arms look unequal chiefly when the level has moved while one of them had all the traffic. It has at least
    # this chance of having done so, with this variance in natural steps.
    UNNOTICED, DRIFT = 0.3, 0.25
    # An arm that has been unlucky gets few pulls in which to recover, so for intervals its pulls count as this much.
    STARVED = 0.75
    # An interval covers every hypothesis with at least this chance.
    PLAUSIBLE = 0.05
    # One reward more, x times the rarest seen, has a chance of 1 / (1 + x). Intervals allow for this x.
    PRIZE = 20.0
    # An arm that has had no rare reward says nothing of the size of its own, which may be this many times larger.
    # Without that, 2% × 50 reached 0.95 against 0.2% × 750 in 7 of 40 runs.
    LARGER = 3.0
    # The chance that an arm has a lot more rewards still to come than the leader has.
    SLOWER = 0.3


def estimates(
    beliefs: Beliefs,
    allocation: Allocation,
    slots: Array,
    active: Array,
    extremes: tuple[float, float],
    to_come: Array,
    lateness: Array,
) -> Estimates | None:
    """`to_come` bounds what rewards that are still to come may add to each arm's mean, and `lateness` is the
    variance that the delays add to it; both on the scale.
    """
    scale, model, present, evidence = beliefs.scale, beliefs.scale.model, beliefs.present, allocation.evidence
    posterior, pulled = model.posterior(evidence, allocation.priors), evidence.pulls > 0
    if not pulled[active].any():
        return None
    # Scores are the posterior's units, in which more is better.
    per_score = scale.unit if scale.linear else 1.0
    scores = posterior.mean
    leader = int(active[np.where(pulled, scores, -np.inf)[active].argmax()])
    worth, gaps = np.maximum(evidence.pulls, 1), np.maximum(scores[leader] - scores, 1e-300)
    worse, better = prizes(beliefs, slots[pulled], extremes)
    to_come = np.maximum(scale.sign * to_come, 0)
    late = lateness / scale.slope(present.mean[slots]) ** 2
    posterior = _widened(posterior, late).sharpened(1 - EstimateConstants.MOVING * (1 - beliefs.level.filters[0, 0]))

    chance, centre, width = beliefs.outlook(slots)
    changed = Hypotheses(*beliefs.hypotheses).before_width[0, slots] > 0
    chance[ChangeKind.BACK - len(ChangeKind)] += (
        EstimateConstants.GONE_BACK * changed * (np.arange(len(slots)) != leader)
    )
    chance /= chance.sum(axis=0)
    p_best, unlinked = np.zeros(len(slots)), _unlinked(beliefs)[slots]
    p_best[active] = chances_of_best(posterior[active].with_variance_floor(), points=128)
    if len(active) > 1:
        p_best[active] = with_doubt(p_best[active], chance[:, active], centre[:, active], width[:, active])
        z, precision = _leads(beliefs, posterior, slots, leader, unlinked)
        ties = _ties(z, precision * present.step**2, beliefs) * EstimateConstants.EQUAL / (len(active) - 1)
        # Each term is twice a chance that the arm is better, since it gets half of what the leader is ahead by.
        overtaking = ties / (1 + ties) + 2 * ndtr(-z[0]) * (unlinked > 0)
        hoped = better * (1 + EstimateConstants.LARGER / (1 + allocation.prizes_had(beliefs, slots, extremes)))
        overtaking += hoped / (hoped + worth * gaps) + worse / (worse + worth[leader] * gaps) / (len(active) - 1)
        overtaking += 2 * EstimateConstants.SLOWER * np.maximum(1 - gaps / np.maximum(to_come, gaps), 0)
        overtaking *= np.isin(np.arange(len(slots)), active) & (p_best < p_best[leader])
        moved = overtaking / max(overtaking.sum(), 1) * (p_best[leader] - p_best) / 2
        p_best += moved
        p_best[leader] -= moved.sum()

    level = (RandomWalkConstants.LAG * beliefs.level.variance + unlinked / 4) * present.step**2
    widened = _widened(posterior, level).sharpened(EstimateConstants.STARVED)
    first, kinds, _ = distinct(widened.parameters)
    low, high = (widened[first].quantile(end)[kinds] for end in (0.025, 0.975))
    plausible, reach = chance[1:] >= EstimateConstants.PLAUSIBLE, 1.96 * np.sqrt(width[1:] ** 2 + level)
    low = np.minimum(low, np.where(plausible, scale.inverse(centre[1:] - reach), np.inf).min(axis=0))
    high = np.maximum(high, np.where(plausible, scale.inverse(centre[1:] + reach), -np.inf).max(axis=0))
    if not scale.linear:
        # An arm that has hardly ever failed, or hardly ever worked, may always do so.
        low, high = np.where(worth * scores < 3, 0, low), np.where(worth * (1 - scores) < 3, 1, high)
    ends = np.array(
        [low - EstimateConstants.PRIZE * worse / worth, high + EstimateConstants.PRIZE * better / worth + to_come]
    )

    intervals = np.sort(model.to_reward(ends), axis=0).T * per_score
    means = model.to_reward(scores) * per_score
    least, most = model.low, model.high
    if scale.linear:
        # Rewards that have all had one sign, as times and prices have, are taken to keep it.
        means, least, most = np.clip(means, *extremes), -np.inf, np.inf
        intervals = np.array([np.minimum(intervals[:, 0], means), np.maximum(intervals[:, 1], means)]).T
        least, most = 0 if extremes[0] >= 0 else least, 0 if extremes[1] <= 0 > extremes[0] else most
    missed = chance[1:] * np.maximum(scale.inverse(centre[1:]) - scores[leader], 0) * (gaps > 1e-300)
    loss = (expected_losses(posterior[active])[active.searchsorted(leader)] + missed[:, active].sum()) * scale.unit
    return Estimates(
        leader, np.where(pulled, means, np.nan), intervals.clip(least, most), p_best.round(12), float(loss)
    )


def _widened(posterior: Posterior, variance: Array | float) -> Posterior:
    """With this much more variance on the link."""
    factor: Any = 1 / (1 + np.minimum(variance / posterior.location_scale()[1] ** 2, posterior.effective_sample_size()))
    return posterior.sharpened(factor)


def _leads(beliefs: Beliefs, posterior: Posterior, slots: Array, leader: int, unlinked: Array) -> tuple[Array, Array]:
    """The lead over each arm in standard errors, and its precision: if the level is as believed, and if not."""
    scale, present, (centre, width) = beliefs.scale, beliefs.present, posterior.location_scale()
    believed = 1 / (width**2 + width[leader] ** 2)
    # From each arm's own distribution, whose tail may be far from normal after a few pulls.
    gap = np.abs(posterior.normal_scores(centre[[leader]])[0]) * width

    noise = np.maximum(present.noise[slots], present.noise[slots[leader]]) if scale.linear else 1.0
    lead, direct = beliefs.head_to_head.against(slots[leader])[:, slots] / noise
    # What was not seen head to head is in error by as much as the level, or the audiences, may have differed.
    error = (np.array([[0], [EstimateConstants.DRIFT]]) + unlinked) * present.step**2
    trust = 1 / (1 + error * np.maximum(believed - direct, believed / 2))
    precision = trust * believed + (1 - trust) * direct
    return (trust * believed * gap + (1 - trust) * scale.sign * lead) / np.sqrt(precision), precision


def _ties(z: Array, precision: Array, beliefs: Beliefs) -> Array:
    """The Bayes factor for each arm's being equal to the leader, whether or not the level is as believed.

    Its inverse is the statistic of a mixture sequential test (Robbins, 1970), so however often equal arms are looked
    at, it falls to 1/x with a chance of at most 1/x.
    """
    narrowing = EstimateConstants.DIFFERENCES**2 * precision
    evidence = np.exp(0.5 * z.clip(0, 30) ** 2 * narrowing / (1 + narrowing)) / np.sqrt(1 + narrowing)
    steady = (1 - EstimateConstants.UNNOTICED) * beliefs.level.filters[0, 0]
    return np.asarray([steady, 1 - steady] @ (1 / evidence.mean(axis=0)))


def _unlinked(beliefs: Beliefs) -> Array:
    """The variance that audiences add to each arm, where there are too many to keep track of which met which."""
    return np.asarray(AUDIENCE * Hypotheses(*beliefs.hypotheses).paired[0] ** 2 * (not len(beliefs.pairs)))
