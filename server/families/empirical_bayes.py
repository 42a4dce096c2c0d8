"""The default model, which is told nothing: mean = the task's level + the arm's offset + a deviation of their own.

Offsets ~ N(0, σq²), deviations ~ N(0, σ0²) and levels ~ N(μ, τ²): crossed random effects, with half-Cauchy priors on
σq, σ0 and τ (Gelman, 2006), whose log-likelihoods are summed over a grid. A task's level is fitted once, on arrival, to
the offsets as then known. Given the levels, the rest is the Gaussian hierarchy of Meta-TS at each point of the grid.
An arm's reading in a task has precision p and lies r from the level. With w = 1/(1/p + σ0²), W = Σ w and V = Σ w·r:

    offset ~ N(V/(W + 1/σq²), 1/(W + 1/σq²))
    ln L(σ0, σq) = -½ Σ_readings [ln(1 + p·σ0²) + w·r²] + ½ Σ_arms [V²/(W + 1/σq²) - ln(1 + W·σq²)] - ½ Σ_tasks ln P

where P = Σ 1/(1/w + the offset's variance) is the precision of a task's level, which is integrated out.
"""

from typing import Any

import numpy as np

from brigand.common.algorithms.meta_ts import Normal, normal_posterior
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.profiles import NormalLikelihoods, mean_readings, normalized, rate_moments, rate_readings
from brigand.common.stats.reward_models import Gaussian
from brigand.proto.families_pb2 import Prior, Profile
from brigand.server.families.models import Model, SufficientStats

# The variances tried: in log-odds, or for Gaussian rewards in units of the first task's. Stored sums depend on them.
GRID = 2.0 ** np.arange(-16, 11)
# The family's variance of one reward counts as this many of a new task's pulls.
NOISE_PULLS = 12.0
# In the grid's units. A wilder reading would leave rounding errors in the sums when it is taken out again.
WILDEST = 1e4
# Arms in one step over the whole grid. Its arrays then fit in a processor's cache.
_ARMS_AT_ONCE = 128
_WHOLE = np.dtype(
    [
        *((name, "<f8") for name in ("tasks", "origin", "unit", "noise")),
        ("fit", "<f8", (len(GRID), len(GRID))),  # The log-likelihood of each σ0² and σq², given the levels
        ("levels", "<f8", (3, len(GRID), len(GRID))),  # `_moments` of the levels, at each σ0² and τ²
    ]
)


def _whole(sums: SufficientStats) -> Any:
    """A view, by name, through which they can be changed."""
    return sums.whole.view(_WHOLE)[0]


def _half_cauchy(scale: float) -> Array:
    """Log-chances on the grid, for a standard deviation whose median is `scale`."""
    return np.asarray(0.5 * np.log(GRID) - np.log1p(GRID / scale**2))


# Whoever names a family says that its tasks are alike, so before any evidence they differ less than its arms do.
_DEVIATION_PRIOR, _OFFSET_PRIOR, _LEVEL_PRIOR = _half_cauchy(0.1), _half_cauchy(0.5), _half_cauchy(0.3)


def _moments(readings: NormalLikelihoods) -> tuple[Array, Array, Array]:
    """For each reading and each variance of the grid: its weight, weight × value, and log-likelihood about 0."""
    values, precisions = readings.values[..., None], readings.precisions[..., None]
    gains = 1 + precisions * GRID
    weights = precisions / gains
    weighted = weights * values
    return weights, weighted, -0.5 * (np.log(gains) + weighted * values)


def _typical(belief: Array) -> Array:
    """The variance to act on, given chances on the grid along the last axis: a plain mean could be all tail."""
    return np.asarray(np.exp(belief @ np.log(GRID)))


def _by_row(log_weights: Array) -> tuple[Array, Array]:
    """The log of each row's sum, and the chances within each row."""
    peaks = log_weights.max(axis=1, keepdims=True)
    weights = np.exp(log_weights - peaks)
    sums = weights.sum(axis=1, keepdims=True)
    return (peaks + np.log(sums))[:, 0], weights / sums


class _Beliefs:
    """What follows from the sums, in the grid's units."""

    def __init__(self, sums: SufficientStats) -> None:
        whole = _whole(sums)
        precision, weighted, fit = whole["levels"]
        # μ has a flat prior, and is integrated out.
        precision = np.maximum(precision, 1e-300)
        levels_fit, of_levels = _by_row(_LEVEL_PRIOR + fit + 0.5 * (weighted**2 / precision - np.log(precision)))
        offsets_fit, of_offsets = _by_row(_OFFSET_PRIOR + whole["fit"])
        chances = normalized(_DEVIATION_PRIOR + levels_fit + offsets_fit)
        of_levels *= chances[:, None]

        self.deviation_variance = float(_typical(chances))
        self.offset_variance = float(_typical(chances @ of_offsets))
        self.level = float((of_levels * weighted / precision).sum())
        self.level_variance = float(_typical(of_levels.sum(axis=0)) + 1 / (of_levels * precision).sum())
        precision, weighted = sums.rows[:, : len(GRID)], sums.rows[:, len(GRID) :]
        each = normal_posterior(precision, weighted, _typical(of_offsets))
        means = each.mean @ chances
        self.offsets = Normal(means, (each.variance + (each.mean - means[:, None]) ** 2) @ chances)
        # Each arm's offset's precision from the tasks alone.
        self.known = np.maximum(precision, 0) @ chances


def _levels_fit(weights: Array, known: Array) -> Array:
    """-½ Σ_tasks ln P, for each σ0² and σq². `weights` is by task, arm and σ0², and `known` by task and arm."""
    with np.errstate(divide="ignore", over="ignore"):
        spreads, doubts = 1 / weights[..., None], 1 / (1 / GRID + known[..., None, None])
    precisions = np.zeros((len(weights), len(GRID), len(GRID)))
    for first in range(0, weights.shape[1], _ARMS_AT_ONCE):
        variances = spreads[:, first : first + _ARMS_AT_ONCE] + doubts[:, first : first + _ARMS_AT_ONCE]
        precisions += np.reciprocal(variances, out=variances).sum(axis=1)
    return np.asarray(-0.5 * np.log(precisions).sum(axis=0))


def _offsets_fit(rows: Array) -> Array:
    """½ Σ_arms [V²/(W + 1/σq²) - ln(1 + W·σq²)], for each σ0² and σq². An arm that is new adds nothing."""
    rows, fit = rows[rows.any(axis=1), :, None], np.zeros((len(GRID), len(GRID)))
    for first in range(0, len(rows), _ARMS_AT_ONCE):
        part = rows[first : first + _ARMS_AT_ONCE]
        gains = 1 + np.maximum(part[:, : len(GRID)], 0) * GRID
        fit += GRID * (part[:, len(GRID) :] ** 2 / gains).sum(axis=0) - np.log(gains).sum(axis=0)
    return 0.5 * fit


def _gaussian_readings(whole: Any, evidence: Evidence) -> tuple[Array, Array, Array]:
    """One task's noise, values and precisions in the grid's units, which the first task whose rewards vary settles."""
    means = evidence.means[evidence.pulls > 0]
    if not whole["tasks"]:
        whole["origin"], whole["unit"] = means.mean(), np.sqrt(evidence.m2.sum() / evidence.pulls.sum() + means.var())
        if whole["unit"] <= max(1e-13 * np.abs(means).max(), 1e-100):
            return np.zeros(1), np.zeros(len(evidence)), np.zeros(len(evidence))
    unit, noise = whole["unit"], Gaussian(minimize=False).noise(evidence)
    raw = mean_readings(evidence, noise)
    values = np.clip((raw.values - whole["origin"]) / unit, -WILDEST, WILDEST)
    precisions = np.minimum(raw.precisions, (WILDEST / unit) ** 2) * unit**2
    return np.array([min(noise, (WILDEST * unit) ** 2) / unit**2]), values, precisions


class EmpiricalBayesModel(Model):
    """A term is the task's noise and level, its readings less that level, and how well their offsets were known."""

    whole_size, row_size = _WHOLE.itemsize // 8, 2 * len(GRID)

    def __init__(self, *, gaussian: bool) -> None:
        self._gaussian = gaussian

    def terms(self, sums: SufficientStats, arms: Array, evidence: Evidence) -> tuple[Array, Array]:
        pulled = np.count_nonzero(evidence.pulls, axis=1)
        tasks = np.flatnonzero((pulled >= 2) & (evidence.pulls.sum(axis=1) > pulled))
        if not len(tasks):
            return tasks, tasks
        beliefs, arms = _Beliefs(sums), arms[tasks]
        offsets = beliefs.offsets.mean[arms]
        if self._gaussian:
            each = (_gaussian_readings(_whole(sums), Evidence(*(row[task] for row in evidence.rows))) for task in tasks)
            noises, *rows = map(np.array, zip(*each, strict=True))
            readings = NormalLikelihoods(*rows)
        else:
            noises = np.zeros((len(tasks), 1))
            readings = rate_readings(evidence.pulls[tasks], evidence.total[tasks], offsets)
        weights = readings.weights(beliefs.deviation_variance + beliefs.offsets.variance[arms])
        precisions = weights.sum(axis=1, keepdims=True)
        levels = (weights * (readings.values - offsets)).sum(axis=1, keepdims=True) / np.maximum(precisions, 1e-300)
        terms = np.hstack([noises, levels, readings.values - levels, readings.precisions, beliefs.known[arms]])
        informative = precisions[:, 0] >= WILDEST**-2
        return tasks[informative], terms[informative]

    def add(self, sums: SufficientStats, arms: Array, terms: Array, sign: int) -> None:
        whole = _whole(sums)
        whole["tasks"] += sign * len(terms)
        if not whole["tasks"]:
            sums.whole[:] = sums.rows[:] = 0
            return
        whole["noise"] += sign * terms[:, 0].sum()
        before, step = _offsets_fit(sums.rows), max(_ARMS_AT_ONCE // arms.shape[1], 1)
        for first in range(0, len(terms), step):
            part = terms[first : first + step]
            values, precisions, known = part[:, 2:].reshape(len(part), 3, -1).swapaxes(0, 1)
            weights, weighted, fit = _moments(NormalLikelihoods(values, precisions))
            sums.add_to_rows(arms[first : first + step], sign * np.concatenate([weights, weighted], axis=2))
            whole["fit"] += sign * (fit.sum(axis=(0, 1))[:, None] + _levels_fit(weights, known))
            level_precisions = weights.sum(axis=1)
            levels = np.array(
                [moment.sum(axis=0) for moment in _moments(NormalLikelihoods(part[:, 1:2], level_precisions))]
            )
            # `_levels_fit` has already counted how sharply the readings fix the level.
            levels[2] += 0.5 * np.log(level_precisions).sum(axis=0)[:, None]
            whole["levels"] += sign * levels
        whole["fit"] += _offsets_fit(sums.rows) - before

    def prior(self, sums: SufficientStats, rng: np.random.Generator | None) -> Prior:
        whole = _whole(sums)
        if not whole["tasks"]:
            return Prior()
        beliefs, unit = _Beliefs(sums), float(whole["unit"]) if self._gaussian else 1.0
        offsets, doubts = (beliefs.offsets.draw(rng), np.zeros(len(sums.rows))) if rng else beliefs.offsets
        offsets, variances = unit * offsets, unit**2 * (beliefs.deviation_variance + doubts)
        profile = Profile(
            level=whole["origin"] + unit * beliefs.level,
            level_variance=unit**2 * beliefs.level_variance,
            offsets=offsets,
            variances=variances,
            newcomer_variance=unit**2 * (beliefs.deviation_variance + beliefs.offset_variance),
        )
        means, variances = profile.level + offsets, profile.level_variance + variances
        if not self._gaussian:
            means, variances = rate_moments(means, variances)
            return Prior(means=means, variances=variances, profile=profile)
        noise = unit**2 * max(whole["noise"] / whole["tasks"], WILDEST**-2)
        return Prior(means=means, variances=variances, profile=profile, noise=noise, noise_pulls=NOISE_PULLS)
