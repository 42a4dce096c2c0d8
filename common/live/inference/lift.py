"""Each arm's lift over the control, from comparisons made under the same conditions.

With chances p_a and p_c, a reward of arm a has the weight p_c / (p_a + p_c), and one of the control p_a / (p_a + p_c).
Both sides then average over the same times and visitors, however the traffic shifts (Mantel and Haenszel, 1959). For
all the traffic together the divisor is p_c alone, so that every decision counts alike.
"""

import numpy as np

from brigand.common.live.inference.comparison import TrafficBatch
from brigand.common.live.inference.scales import Scale
from brigand.common.stats.evidence import Array

# The interval is a confidence sequence, which holds however often it is looked at (Robbins's normal mixture, 1970).
# It is narrowest for an error of about a third of this lift.
MISSES, TYPICAL_LIFT = 0.05, 0.2


def no_sums(arms: int) -> Array:
    """[against one arm or all, the arm's side or the control's, Σ weight or Σ weight · reward or Σ weight², arm]."""
    return np.zeros((2, 2, 3, arms))


def lift_sums(step: TrafficBatch, control: int) -> Array:
    arms, of_control = len(step.recent), step.arm == control
    strata = step.stratum[step.plain & of_control]
    # The chance of every arm in each stratum in which the control was pulled.
    chances = np.tile(step.recent, (len(strata), 1))
    there = step.plain & np.isin(step.stratum, strata)
    chances[strata.searchsorted(step.stratum[there]), step.arm[there]] += step.pulls[there]
    chances /= step.stratum_size[strata, None]
    of_stratum = np.bincount(step.stratum, step.pulls * step.plain * of_control) + step.recent[control]
    control_chance = np.maximum(of_stratum / step.stratum_size, 1e-9)[step.stratum]

    shares = (step.rewards.pulls + step.recent) / (step.rewards.pulls + step.recent).sum() + 1e-9
    sums, columns = no_sums(arms), np.array([step.pulls, step.total, step.pulls * step.weight])
    for both, (own, controls) in zip((1, 0), sums, strict=True):
        weights = step.plain * control_chance / (control_chance + both * step.chance)
        rivals = chances / (chances[:, [control]] + both * chances)
        divisor = shares[control] + both * shares
        for row, power in enumerate((1, 1, 2)):
            own[row] = step.by_arm(columns[row] * weights**power)
            own[row] += step.by_arm(columns[row] * (step.rival == control)) / divisor**power
            controls[row] = columns[row, step.plain & of_control] @ rivals**power
            controls[row] += step.by_rival(columns[row] * of_control) / divisor**power
    sums[..., control] = 0
    return sums


def lifts(sums: Array, scale: Scale, noise: Array, pulls: Array, control: int) -> tuple[Array, Array]:
    """Rows of (estimate, low, high), NaN where unknown: one for each arm, and one for all the traffic."""
    (own, controls), (all_own, all_controls) = sums
    each = _ratio(own, controls, scale, noise, noise[control])
    others = pulls * (np.arange(len(pulls)) != control)
    typical = noise @ others / max(others.sum(), 1)
    # An arm's weight on the control's side is summed before it is squared, since the control's rewards are shared.
    controls = all_controls.sum(axis=1, keepdims=True)
    controls[2] = np.sqrt(all_controls[2]).sum() ** 2
    whole = _ratio(all_own.sum(axis=1, keepdims=True), controls, scale, typical, noise[control])
    return each, whole[0] * others.sum() / max(pulls.sum(), 1)


def _ratio(own: Array, controls: Array, scale: Scale, noise: Array, control_noise: Array) -> Array:
    """Fieller's interval (1954): the ratios r for which the arm's mean - r · the control's is within chance of 0."""
    with np.errstate(all="ignore"):
        mean, base = (scale.origin / scale.unit + side[1] / side[0] for side in (own, controls))
        noise, control_noise = (
            scale.variance(own[1] / own[0], noise),
            scale.variance(controls[1] / controls[0], control_noise),
        )
        ratio = mean / base
        variance = noise * own[2] / own[0] ** 2 / base**2
        base_variance = control_noise * controls[2] / controls[0] ** 2 / base**2
        narrowing = TYPICAL_LIFT**2 / (variance + base_variance)
        z2 = (1 + 1 / narrowing) * np.log((1 + narrowing) / MISSES**2)
        z2 = np.where(narrowing < 1, 2 * np.log(2 / MISSES**2), np.nan_to_num(z2))
        room = np.where(z2 * base_variance < 1, 1 - z2 * base_variance, np.nan)
        reach = np.sqrt(z2 * (variance * room + ratio**2 * base_variance))
        # Over a control with a negative mean, a larger mean is still a positive lift.
        ends = np.sort((np.array([ratio - reach, ratio + reach]) / room - 1) * np.sign(base), axis=0)
        table = np.array([(ratio - 1) * np.sign(base), *ends]).T
    return np.where(np.isfinite(table), table, np.nan)
