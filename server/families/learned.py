"""The default model, which is told nothing: mean = the task's level + the arm's offset + a deviation of their own.

Offsets ~ N(0, σq²), deviations ~ N(0, σ0²) and levels ~ N(μ, τ²), and the log-likelihoods of σq, σ0 and τ are summed
over a grid. A task's level is fitted once, when it arrives, to the offsets as they are then known. Given the levels,
the rest is the Gaussian hierarchy of Meta-TS at each point of the grid.
"""

import numpy as np

from brigand.common.evidence import Array, Evidence
from brigand.common.profiles import Readings, mean_readings, normalized, rate_moments, rate_readings
from brigand.common.rewards import Gaussian
from brigand.proto.families_pb2 import Prior, Profile
from brigand.server.families.closed_forms import Normal, normal_posterior
from brigand.server.families.models import Model, Sums

# The variances tried: in log-odds, or for Gaussian rewards in units of the first task's. Stored sums depend on them.
GRID = 2.0 ** np.arange(-16, 11)
# Before any task, each standard deviation is half-Cauchy with this scale.
TYPICAL_SD = 0.3
# The family's variance of one reward counts as this many of a new task's pulls.
NOISE_PULLS = 12.0
# In the grid's units. A wilder reading would leave rounding errors in the sums when it is taken out again.
WILDEST = 1e4
_ARMS_AT_ONCE = 2_000
_GRID_PRIOR = 0.5 * np.log(GRID) - np.log1p(GRID / TYPICAL_SD**2)
_WHOLE = np.dtype(
    [
        *((name, "<f8") for name in ("tasks", "origin", "unit", "noise")),
        ("levels", "<f8", (3, len(GRID))),  # `_moments` of the tasks' levels, at each τ²
        ("fit", "<f8", (len(GRID), len(GRID))),  # The log-likelihood of each σ0² and σq²
    ]
)


def _moments(readings: Readings) -> Array:
    """For each reading and each variance of the grid: its weight, weight × value, and log-likelihood about 0."""
    values, precisions = readings.values[:, None], readings.precisions[:, None]
    weights = Readings(values, precisions).weights(GRID)
    return np.array([weights, weights * values, -0.5 * (np.log1p(precisions * GRID) + weights * values * values)])


def _offsets_fit(rows: Array) -> Array:
    """What integrating these arms' offsets out adds to the log-likelihood of each σ0² and σq²."""
    fit = np.zeros((len(GRID), len(GRID)))
    for first in range(0, len(rows), _ARMS_AT_ONCE):
        precision, weighted = np.hsplit(rows[first : first + _ARMS_AT_ONCE, :, None], 2)
        gain = 1 + np.maximum(precision, 0) * GRID
        fit += 0.5 * (weighted * weighted * GRID / gain - np.log(gain)).sum(axis=0)
    return fit


def _typical(belief: Array) -> Array:
    """The variance to act on, given chances on the grid along the last axis. Its plain mean may be all tail."""
    return np.asarray((belief @ np.sqrt(GRID) / np.maximum(belief.sum(axis=-1), 1e-300)) ** 2 + 1e-12)


def _offsets(sums: Sums) -> tuple[Normal, float, float]:
    """The arms' offsets, σ0² and σq²."""
    belief = normalized(sums.whole.view(_WHOLE)[0]["fit"] + _GRID_PRIOR[:, None] + _GRID_PRIOR)
    chances = belief.sum(axis=1)
    precision, weighted = np.hsplit(sums.rows, 2)
    each = normal_posterior(precision, weighted, _typical(belief))
    means = each.mean @ chances
    variances = (each.variance + (each.mean - means[:, None]) ** 2) @ chances
    return Normal(means, variances), float(_typical(chances)), float(chances @ _typical(belief))


def _level(levels: Array) -> tuple[float, float]:
    """The mean and variance of a new task's level, under a flat prior on μ."""
    precision, weighted, fit = np.maximum(levels[0], 1e-300), levels[1], levels[2]
    belief = normalized(_GRID_PRIOR + fit + 0.5 * (weighted * weighted / precision - np.log(precision)))
    return float(belief @ (weighted / precision)), float(_typical(belief) + (belief @ precision**-0.5) ** 2)


class Learned(Model):
    """A term is the task's noise, its level and that level's precision, then its readings less the level."""

    whole_size, row_size = _WHOLE.itemsize // 8, 2 * len(GRID)

    def __init__(self, *, gaussian: bool) -> None:
        self._gaussian = gaussian

    def term(self, sums: Sums, evidence: Evidence) -> Array | None:
        whole, pulled = sums.whole.view(_WHOLE)[0], evidence.pulls > 0
        if evidence.pulls.sum() <= pulled.sum() or pulled.sum() < 2:
            return None
        if self._gaussian:
            noise = Gaussian(minimize=False).noise(evidence)
            spread = float(evidence.m2.sum() / evidence.pulls.sum() + evidence.means[pulled].var())
            if not whole["tasks"]:
                if spread <= (1e-13 * np.abs(evidence.means).max()) ** 2:
                    return None
                whole["origin"], whole["unit"] = evidence.means[pulled].mean(), spread**0.5
            raw, unit = mean_readings(evidence, noise), whole["unit"]
            values = np.clip((raw.values - whole["origin"]) / unit, -WILDEST, WILDEST)
            precisions = np.minimum(raw.precisions, (WILDEST / unit) ** 2) * unit**2
            readings, noise = Readings(values, precisions), min(noise, (WILDEST * unit) ** 2) / unit**2
        else:
            whole["unit"] = 1
            readings, noise = rate_readings(evidence.pulls, evidence.total), 0.0
        offsets, deviation, _ = _offsets(sums)
        weights = readings.weights(deviation + offsets.variance)
        if weights.sum() < WILDEST**-2:
            return None
        level = weights @ (readings.values - offsets.mean) / weights.sum()
        return np.concatenate([[noise, level, weights.sum()], readings.values - level, readings.precisions])

    def add(self, sums: Sums, term: Array, sign: int) -> None:
        whole = sums.whole.view(_WHOLE)[0]
        whole["tasks"] += sign
        if not whole["tasks"]:
            sums.whole[:] = sums.rows[:] = 0
            return
        weights, weighted, fit = _moments(Readings(*term[3:].reshape(2, -1)))
        before = _offsets_fit(sums.rows)
        sums.rows += sign * np.hstack([weights, weighted])
        # The second part pays for the degree of freedom that fitting the level took.
        own_fit = fit.sum(axis=0) - 0.5 * np.log(weights.sum(axis=0))
        whole["fit"] += sign * own_fit[:, None] + (_offsets_fit(sums.rows) - before)
        whole["levels"] += sign * _moments(Readings(term[1:2], term[2:3]))[:, 0]
        whole["noise"] += sign * term[0]

    def prior(self, sums: Sums, rng: np.random.Generator | None) -> Prior:
        whole = sums.whole.view(_WHOLE)[0]
        if not whole["tasks"]:
            return Prior()
        unit = float(whole["unit"])
        offsets, deviation, offset_variance = _offsets(sums)
        means, doubts = (offsets.draw(rng), np.zeros(len(sums.rows))) if rng else offsets
        level, level_variance = _level(whole["levels"])
        profile = Profile(
            level=whole["origin"] + unit * level,
            level_variance=unit**2 * level_variance,
            offsets=unit * means,
            variances=unit**2 * (deviation + doubts),
            newcomer_variance=unit**2 * (deviation + offset_variance),
        )
        means, variances = profile.level + unit * means, unit**2 * (deviation + doubts + level_variance)
        if not self._gaussian:
            means, variances = rate_moments(means, variances)
            return Prior(means=means, variances=variances, profile=profile)
        noise = unit**2 * max(whole["noise"] / whole["tasks"], WILDEST**-2)
        return Prior(means=means, variances=variances, profile=profile, noise=noise, noise_pulls=NOISE_PULLS)
