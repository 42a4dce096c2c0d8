"""Each arm's odds in one context. This runs for each decision, so it makes as few calls as it can."""

from collections.abc import Sequence
from math import erfc, hypot, sqrt

import numpy as np

from brigand.common.live.context.basis import ABSENT, Basis
from brigand.common.live.context.encoding import Entries
from brigand.common.live.context.regression import Fit


class Sampling:
    """An arm's sample is centred so many standard deviations above its mean, and is so many times narrower.

    With 0 and 1.5, which is plain sharpened sampling, regret is about a tenth higher.
    """

    OPTIMISM, SHARPNESS = 1.0, 3.0


class ContextPolicy:
    """Optimistic Thompson sampling, in closed form.

    An arm's odds against the leader are those of its having the higher sample of the two. With two arms that is exactly
    Thompson sampling. With more it is close, needs no quadrature, and gives the very probabilities that are used.
    """

    def __init__(self, basis: Basis, fit: Fit) -> None:
        ramps, landmarks, arms = basis.ramps, basis.landmarks, len(fit.weights)
        self._slots, self._absent = basis.slots, [ABSENT] * (len(basis.slots) + 1)
        self._slot_of_ramp = basis.slot_of_ramp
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
        unit, sharpening = float(np.abs(fit.roots).max()), sqrt(2) / Sampling.SHARPNESS
        means, roots = fit.weights - fit.weights.mean(axis=0), fit.roots.reshape(-1, len(self._raw))
        rows = np.concatenate([means / unit, roots * (sharpening / unit)])
        kernel = rows[:, 1 + count :]
        rows[:, 0] -= kernel @ basis.kernel_mean
        kernel[:] = kernel @ basis.whitening.T
        self._matrix, self._product = rows.astype(np.float32), np.empty(len(rows), np.float32)
        self._means, self._roots = self._product[:arms], self._product[arms:].reshape(arms, -1)
        self._optimism = np.full(arms, Sampling.OPTIMISM / sharpening, np.float32)

    def odds(self, entries: Entries, arms: Sequence[int]) -> list[float]:
        """For each of these arms, against their leader. One thread at a time."""
        readings, slot_of, pairs = self._absent.copy(), self._slots.get, iter(entries)
        for feature, value in zip(pairs, pairs):  # noqa: B905
            readings[slot_of(value if feature % 2 else feature, -1)] = value
        heights = np.array(readings, float)[self._slot_of_ramp]
        np.maximum(heights, self._low, out=heights)
        np.minimum(heights, self._high, out=heights)
        heights -= self._zero
        np.multiply(heights, self._slope, self._heights)
        np.square(self._heights, self._squares)
        np.exp(self._exponents.dot(self._inputs), self._similarities)
        self._matrix.dot(self._raw.astype(np.float32), self._product)
        spreads = np.sqrt(np.vecdot(self._roots, self._roots))
        centres, widths = (self._means + self._optimism * spreads).tolist(), spreads.tolist()
        leader = max(arms, key=centres.__getitem__)
        best, width = centres[leader], widths[leader] + 1e-30
        return [(tail := erfc((best - centres[arm]) / hypot(width, widths[arm]))) / (2 - tail) for arm in arms]
