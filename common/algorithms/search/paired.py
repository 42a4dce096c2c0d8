"""Arms compared on shared cases. A case's difficulty is taken out of every reward that was earned on it.

    reward[a, c] = mean[a] + sd[a]·(effect[c] + noise[a, c]),    var(effect) = r,    var(noise) = 1 − r

An arm's true mean is its mean over the N cases, so only those that it has not met are uncertain. But no pair is
run twice, so nothing shows whether a real function would give the same reward again.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from brigand.common.algorithms.search.stopping import SensitivityInputs, rare_outcomes
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import Bounded, RewardModel


class PairedConstants:
    # An arm's variance starts from the one expected of it, with the weight of this many calls.
    VARIANCE_CALLS = 30
    # For that expectation, a bounded arm's rate starts from that of all arms, with the weight of this many.
    RATE_CALLS = 2
    # r starts from 0 with the weight of this many calls, and stays below a limit at which twins are still doubted.
    CORRELATION_CALLS, MOST_CORRELATION = 20, 0.95
    # Two arms that have agreed on a few cases may yet differ, so the model has this weight in their difference.
    DIFFERENCE_CALLS = 10
    # Stands for "exactly known" where a count of pulls must be finite.
    EXACT_PULLS = 1e9


class CaseRewards(NamedTuple):
    """An entry for each pair of an arm and a case that has a reward."""

    arm: Array
    case: Array
    reward: Array


class Differences(NamedTuple):
    """Each arm's rewards less one arm's, over the cases that both have met."""

    cases: Array
    mean: Array
    variance: Array  # Of one case's difference.


class PairedFit:
    def __init__(self, model: RewardModel, results: CaseRewards, arms: int, cases: int, *, noisy: bool = False) -> None:
        self._model, self.results, self.cases, self.noisy = model, results, cases, noisy
        arm, case, reward = results
        self.raw = raw = Evidence.of_rewards(arm, reward, arms)
        met = np.maximum(raw.pulls, 1)
        self.variance = _variances(model, raw)
        sd = np.sqrt(self.variance)
        scores, sharing = (reward - raw.means[arm]) / sd[arm], np.bincount(case)
        rho = self.correlation = _correlation(case, scores, sharing)

        effects = _case_effects(arm, case, scores, met, rho / (1 - rho + sharing * rho))
        means = raw.means + sd * (effects.sum() / cases - np.bincount(arm, effects[case], arms) / met)
        # What is left of a reward's variance, once the other arms on its case have told what they can.
        unexplained = (1 - rho) * (1 + rho / (1 - rho + np.maximum(sharing - 1, 0) * rho))
        noise = self.variance * np.where(raw.pulls > 0, np.bincount(arm, unexplained[case], arms) / met, 1)
        unseen = 1 - raw.pulls / cases
        self.means = np.where(unseen > 0, np.clip(means, model.low, model.high), raw.means)
        # The variance of each mean's error. The part that all arms share is left out, since it moves no comparison.
        self._noise, self.errors = noise, noise * unseen / met
        self.evidence = self._equivalent(self.errors)

    def cautious_evidence(self, chosen: Array, sensitivity: SensitivityInputs) -> Evidence:
        """As if one case in the next n, n being those met, could be a chosen arm's worst or another arm's best."""
        met, reach = np.maximum(self.raw.pulls, 1), rare_outcomes(self._model, self.means, chosen, sensitivity)
        return self._equivalent(np.maximum(self.errors, (reach / met) ** 2 * (1 - met / self.cases)))

    @property
    def rerun_evidence(self) -> Evidence:
        """Of the means that a noisy function would give on average. Its noise is at most what the model leaves."""
        return self._equivalent(self._noise / np.maximum(self.raw.pulls, 1)) if self.noisy else self.evidence

    def _equivalent(self, errors: Array) -> Evidence:
        """The independent pulls that would tell as much of each mean. Priors and posteriors then apply as they are."""
        model, means, noise = self._model, self.means, self._noise
        if isinstance(model, Bounded):
            # Rates at an end of the range have no variance of their own, so they keep that of their calls.
            noise = np.maximum((means - model.low) * (model.high - means), noise)
        pulls = (self.raw.pulls > 0) * noise / np.maximum(errors, noise / PairedConstants.EXACT_PULLS)
        return Evidence(pulls, pulls * means, noise * np.maximum(pulls - 1, 0))

    def differences(self, rival: int) -> Differences:
        arm, case, reward = self.results
        theirs = np.full(case.max(initial=0) + 1, np.nan)
        theirs[case[arm == rival]] = reward[arm == rival]
        gaps = reward - theirs[case]
        shared = ~np.isnan(gaps)
        pooled = Evidence.of_rewards(arm[shared], gaps[shared], len(self.raw))
        return Differences(pooled.pulls, pooled.means, pooled.m2 / np.maximum(pooled.pulls - 1, 1))

    def misfit(self, rival: int) -> Array:
        """By how much, at least 1, each arm's differences from `rival` vary more than the model has it."""
        return np.asarray(np.maximum(self.differences(rival).variance / self._expected_variance(rival), 1))

    def difference_errors(self, rival: int) -> Array:
        """The variance of each arm's mean difference from `rival`, as an estimate of that over all the cases."""
        shared, _, variance = self.differences(rival)
        repeats, weight = np.maximum(shared - 1, 0), PairedConstants.DIFFERENCE_CALLS
        variance = (repeats * variance + weight * self._expected_variance(rival)) / (repeats + weight)
        return np.asarray(variance * (1 / np.maximum(shared, 1) - (0 if self.noisy else 1 / self.cases)))

    def _expected_variance(self, rival: int) -> Array:
        sd = np.sqrt(self.variance)
        return np.asarray(self.variance + self.variance[rival] - 2 * self.correlation * sd * sd[rival])


def _variances(model: RewardModel, raw: Evidence) -> Array:
    repeats, weight = np.maximum(raw.pulls - 1, 0), PairedConstants.VARIANCE_CALLS
    if isinstance(model, Bounded):
        # A rate p allows a variance of p(1 − p). Passes and fails have all of it, and scores some share.
        tried, levels = raw.pulls > 0, model.levels(raw)
        typical = (levels[tried].sum() + 0.5) / (tried.sum() + 1)
        rates = (levels * raw.pulls + PairedConstants.RATE_CALLS * typical) / (raw.pulls + PairedConstants.RATE_CALLS)
        share = (raw.m2.sum() / model.unit**2 + 0.25) / (raw.pulls @ (levels * (1 - levels)) + 0.25)
        expected = share * rates * (1 - rates) * model.unit**2
    else:
        expected = np.full(len(raw), model.noise(raw))
    return np.asarray((raw.m2 + weight * expected) / (repeats + weight))


def _correlation(case: Array, scores: Array, sharing: Array) -> float:
    """The intraclass correlation: the mean product of two arms' standard scores on one case."""
    sums, squares = np.bincount(case, scores), np.bincount(case, scores * scores)
    products = ((sums * sums - squares) / np.maximum(sharing - 1, 1)).sum()
    estimate = products / (squares[sharing > 1].sum() + PairedConstants.CORRELATION_CALLS)
    return float(min(max(estimate, 0), PairedConstants.MOST_CORRELATION))


def _case_effects(arm: Array, case: Array, scores: Array, met: Array, weights: Array) -> Array:
    """Henderson's mixed model equations (1975), with the cases' effects absorbed: one unknown is left for each arm."""

    def effects_of(values: Array) -> Array:
        return np.asarray(weights * np.bincount(case, values))

    def by_arm(effects: Array) -> Array:
        return np.bincount(arm, effects[case], len(met))

    offsets = _conjugate_gradients(lambda x: met * x - by_arm(effects_of(x[arm])), -by_arm(effects_of(scores)), met)
    return effects_of(scores - offsets[arm])


def _conjugate_gradients(times: Callable[[Array], Array], residual: Array, diagonal: Array) -> Array:
    """Solves A·x = residual. SciPy's does too, but importing it takes longer than a whole search's fits."""
    solution, direction = np.zeros(len(residual)), residual / diagonal
    size = residual @ direction
    # `size` is about the squared error that is left, in standard errors.
    for _ in range(100):
        if size < 1e-3:
            break
        image = times(direction)
        step = size / (direction @ image)
        solution, residual = solution + step * direction, residual - step * image
        size, last = residual @ (residual / diagonal), size
        direction = residual / diagonal + size / last * direction
    return solution
