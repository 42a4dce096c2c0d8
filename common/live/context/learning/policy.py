"""Each arm's odds in one context. This runs for each decision, so it makes as few calls as it can."""

from collections.abc import Sequence
from math import exp, hypot, log, sqrt

import numpy as np

from brigand.common.live.context.encoding import Entries
from brigand.common.live.context.learning.basis import ABSENT, Basis
from brigand.common.live.context.learning.blas import one_blas_thread
from brigand.common.live.context.learning.regression import Fit
from brigand.common.stats.evidence import Array


class PolicyConstants:
    # The log odds that an arm loses for each standard error by which it trails. Normal tails in place of these did as
    # well over 100,000 decisions, but over a million they left a better arm untried more often.
    # It moves from the first to the second, halfway at so many outcomes an arm: haste pays early, and patience late.
    SHARPNESS, LATE_SHARPNESS, HALFWAY = 6.5, 3.5, 20_000
    # With none, and the best sharpness for that, regret is nearly a tenth higher.
    OPTIMISM = 0.3
    # Where rewards are over this many times as noisy as usual, the posterior is widened to match.
    NOISIER = 1.2

    @classmethod
    def sharpness(cls, fit: Fit) -> float:
        return float(cls.LATE_SHARPNESS + (cls.SHARPNESS - cls.LATE_SHARPNESS) / (1 + fit.counts.mean() / cls.HALFWAY))

    @classmethod
    def optimism(cls, fit: Fit) -> float:
        """In standard deviations. It grows as a confidence bound does, so that an unlucky arm is tried again."""
        return cls.OPTIMISM * sqrt(log(1 + fit.counts.mean()))


class ContextPolicy:
    """Optimistic Thompson sampling, in closed form.

        centre = mean + optimism · sd,   odds = exp(-sharpness · (leader's centre - centre) / √(leader's sd² + sd²))

    These are an arm's odds of beating the leader if their difference is sampled with logistic tails. They need no
    quadrature, and give the very probabilities that are used.

    Where bad scores reach further from the mean than good ones, by `tail`, an sd from n outcomes grows by tail / n, as
    in Bernstein's inequality. Otherwise one timeout among an arm's first calls would rule it out for good.
    """

    @one_blas_thread()
    def __init__(self, basis: Basis, fit: Fit, arms: int, noisiness: Array, tail: float) -> None:
        """For the first so many of the fit's arms."""
        ramps, landmarks, weights, roots = basis.ramps, basis.landmarks, fit.weights[:arms], fit.roots[:arms]
        self._slots, self._slot_of_ramp = basis.slots, basis.slot_of_ramp
        self._readings = np.full(len(basis.slots) + 1, ABSENT)
        self._writable, self._absent = self._readings.data, self._readings.copy().data
        ends = ramps["start"] + ramps["width"]
        self._low, self._high = np.minimum(ramps["start"], ends), np.maximum(ramps["start"], ends)
        self._zero, self._slope = ramps["start"] + ramps["mean"] * ramps["width"], ramps["scale"] / ramps["width"]

        # One buffer holds h², 1, h and the similarities to the landmarks, h being the standardized ramps.
        count = len(ramps)
        work = np.ones(1 + 2 * count + len(landmarks))
        self._squares, self._inputs, self._raw = work[:count], work[: 1 + 2 * count], work[count:]
        self._heights, self._similarities = work[1 + count : 1 + 2 * count], work[1 + 2 * count :]
        squares = np.tile(-basis.precision, (len(landmarks), 1))
        self._exponents = np.column_stack([squares, -(landmarks**2) @ basis.precision, 2 * basis.precision * landmarks])

        # One product gives all means and all roots of variances, with the kernel's whitening folded in. Single
        # precision halves its cost, and is enough for differences between arms in units of the largest doubt.
        unit, sharpening = float(np.abs(roots).max()), 1 / PolicyConstants.sharpness(fit)
        means, roots = weights - weights.mean(axis=0), roots.reshape(-1, len(self._raw))
        rows = np.concatenate([[noisiness], means / unit, roots * (sharpening / unit)])
        kernel = rows[:, 1 + count :]
        rows[:, 0] -= kernel @ basis.kernel_mean
        kernel[:] = kernel @ basis.whitening.T
        self._matrix, self._product = np.asfortranarray(rows, np.float32), np.empty(len(rows), np.float32)
        self._means, self._roots = self._product[1 : 1 + arms], self._product[1 + arms :].reshape(arms, -1)
        self._optimism = np.full(arms, PolicyConstants.optimism(fit) / sharpening, np.float32)
        # n = noise / sd².
        self._tail = (tail * unit / sharpening / fit.noise[:arms]).astype(np.float32) if tail else None

    def odds(self, entries: Entries, arms: Sequence[int]) -> list[float]:
        """For each of these arms, against their leader. One thread at a time."""
        readings, slot_of, pairs = self._writable, self._slots.get, iter(entries)
        readings[:] = self._absent
        for feature, value in zip(pairs, pairs):  # noqa: B905
            readings[slot_of(value if feature & 1 else feature, -1)] = value
        heights = self._readings[self._slot_of_ramp]
        np.maximum(heights, self._low, out=heights)
        np.minimum(heights, self._high, out=heights)
        heights -= self._zero
        np.multiply(heights, self._slope, self._heights)
        np.square(self._heights, self._squares)
        np.exp(self._exponents.dot(self._inputs), self._similarities)
        self._matrix.dot(self._raw.astype(np.float32), self._product)
        spreads = np.sqrt(np.vecdot(self._roots, self._roots))
        if self._tail is not None:
            spreads *= 1 + self._tail * spreads
        if (noisiness := self._product.item(0)) > PolicyConstants.NOISIER:
            spreads *= sqrt(noisiness)
        centres, widths = (self._means + self._optimism * spreads).tolist(), spreads.tolist()
        leader = max(arms, key=centres.__getitem__)
        best, width = centres[leader], widths[leader] + 1e-30
        return [exp((centres[arm] - best) / hypot(width, widths[arm])) for arm in arms]
