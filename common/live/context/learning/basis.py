"""The columns of the regression, chosen from the contexts that have been seen, so that no unit or schema matters.

A context becomes a constant, some ramps and some kernel columns. A ramp is clip((x - start) / width, 0, 1). A number
has one between each two of its quantiles, so its effect is piecewise linear and an outlier is only a high value. A
common category has one that is 1 where it is present. The kernel columns carry interactions among features: they are
Nyström features (Williams and Seeger, 2001) of a Gaussian kernel on the ramps.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from brigand.common.live.context.encoding import ELIGIBLE, MAX_NUMBER
from brigand.common.live.context.table import RewardsByContext
from brigand.common.stats.evidence import Array

# An absent feature reads as this, below every number. The ramps that tell only whether it is there follow.
ABSENT = -4 * MAX_NUMBER
IS_PRESENT, IS_ABSENT = (-3 * MAX_NUMBER, MAX_NUMBER), (-2 * MAX_NUMBER, -MAX_NUMBER)
# The groups of the columns that belong to no one feature. Every other column's group is its feature's code.
CONSTANT, KERNEL = 0, 3

# `key` is a number's code or a category's value. `usage` is the share of recent contexts that have it.
RAMP = np.dtype(
    [("feature", "<i8"), ("key", "<i8"), *((name, "<f8") for name in ("start", "width", "mean", "scale", "usage"))]
)


class BasisConstants:
    # Arms times columns squared, which is the size of the statistics and the cost of a decision.
    CELLS = 2**20
    MOST_COLUMNS = 256
    # Shared among the numbers. Half as many made a fifth more errors, and twice as many no fewer.
    RAMPS, MOST_RAMPS_EACH = 32, 8
    # 32 made a tenth more errors than 64, whose decisions cost a fifth more than these.
    LANDMARKS = 48
    # The kernel is exp(-this * the mean squared distance of the standardized features). 0.4 to 3 do about as well.
    KERNEL_PRECISION = 2.0
    # The outer quantiles.
    TAIL = 0.01
    # A category gets a column once it has been seen this often, and in this share of contexts.
    LEAST_COUNT, LEAST_SHARE = 4, 0.002
    # A number gets another ramp when this share of its values lie beyond all that it has.
    OUT_OF_RANGE = 0.2
    # `usage` looks back about this many decisions.
    USAGE_MEMORY = 50_000


def most_columns(arms: int) -> int:
    return min(int((BasisConstants.CELLS / max(arms, 1)) ** 0.5), BasisConstants.MOST_COLUMNS)


@dataclass(frozen=True)
class Basis:
    ramps: NDArray[np.void]
    # With h the standardized ramps, the kernel columns are exp(-precision · (h - landmark)²) @ whitening - kernel_mean.
    precision: Array
    landmarks: Array
    whitening: Array
    kernel_mean: Array

    @classmethod
    def empty(cls) -> Self:
        return cls(np.empty(0, RAMP), np.empty(0), np.empty((0, 0)), np.empty((0, 0)), np.empty(0))

    @classmethod
    def of(cls, seen: RewardsByContext, columns: int) -> "Basis":
        """A basis of at most so many columns for these contexts."""
        landmarks = min(BasisConstants.LANDMARKS, columns // 3)
        ramps = _wanted_ramps(np.empty(0, RAMP), seen)
        ramps = ramps[np.argsort(-ramps["usage"], kind="stable")[: columns - 1 - landmarks]]
        ramps = ramps[np.argsort(ramps["feature"], kind="stable")]
        weights = seen.visits() + 1e-9
        weights /= weights.sum()
        heights = cls.empty()._with_ramps(ramps).heights(seen)
        ramps["mean"] = weights @ heights
        heights -= ramps["mean"]
        # Each feature's ramps have a variance of 1 in all, unless it hardly varies.
        _, feature = np.unique(ramps["feature"], return_inverse=True)
        variances = np.bincount(feature, weights @ heights**2)[feature]
        ramps["scale"] = np.maximum(variances, 0.05) ** -0.5
        basis = cls.empty()._with_ramps(ramps)
        varies = (ramps["feature"] != ELIGIBLE) & (variances > 1e-6)
        if (features := len(set(feature[varies].tolist()))) < 2:
            return basis
        return basis._with_kernel(
            heights * ramps["scale"], weights, varies * BasisConstants.KERNEL_PRECISION / features, landmarks
        )

    def _with_ramps(self, ramps: NDArray[np.void]) -> "Basis":
        return replace(self, ramps=ramps, precision=np.zeros(len(ramps)), landmarks=np.empty((0, len(ramps))))

    def _with_kernel(self, heights: Array, weights: Array, precision: Array, most: int) -> "Basis":
        landmarks = _cluster_centres(heights, weights, precision, most)
        basis = replace(self, precision=precision, landmarks=landmarks)
        spectrum, directions = np.linalg.eigh(basis._similarities(landmarks))
        whitening = directions / np.sqrt(spectrum + 1e-3)
        columns = basis._similarities(heights) @ whitening
        mean = weights @ columns
        scale = (weights @ ((columns - mean) ** 2).sum(axis=1) + 0.01) ** -0.5
        return replace(basis, whitening=whitening * scale, kernel_mean=mean * scale)

    def extended(self, seen: RewardsByContext, outcomes: float, columns: int) -> tuple["Basis", Array]:
        """With ramps for what is new in these contexts, in place of the least used if there is no room.

        They are a sample of so many `outcomes`. Also gives each column's number in this basis, or -1 for a new one.
        A new ramp is 0 in contexts that lack what it stands for, so earlier sums hold with a 0 for it.
        """
        visits, known = seen.visits(), self.ramps.copy()
        recent = visits @ (self.readings(seen)[:, self.slot_of_ramp] > ABSENT) / max(visits.sum(), 1)
        known["usage"] += (recent - known["usage"]) * outcomes / (BasisConstants.USAGE_MEMORY + outcomes)
        ramps = np.concatenate([known, _wanted_ramps(known, seen)])
        # A ramp gives way only to one that is used twice as much, lest two take turns.
        claim = ramps["usage"] * np.where(np.arange(len(ramps)) < len(known), 2, 1)
        kept = np.sort(np.argsort(-claim, kind="stable")[: columns - 1 - min(len(self.landmarks), columns // 3)])
        new = len(ramps) - len(known)
        precision, landmarks = np.pad(self.precision, (0, new)), np.pad(self.landmarks, ((0, 0), (0, new)))
        basis = replace(self, ramps=ramps[kept], precision=precision[kept], landmarks=landmarks[:, kept])
        kernel = 1 + len(known) + np.arange(len(landmarks))
        return basis, np.concatenate([[0], np.where(kept < len(known), kept + 1, -1), kernel])

    @cached_property
    def groups(self) -> Array:
        """Of each column."""
        return np.concatenate([[CONSTANT], self.ramps["feature"], np.full(len(self.landmarks), KERNEL)])

    @cached_property
    def slots(self) -> dict[float, int]:
        """Where each key stands among a context's readings."""
        return {key: slot for slot, key in enumerate(sorted(set(self.ramps["key"].tolist())))}

    @cached_property
    def slot_of_ramp(self) -> Array:
        return np.unique(self.ramps["key"], return_inverse=True)[1]

    def readings(self, seen: RewardsByContext) -> Array:
        """For each context, the value under each key. The last slot takes all that has no ramp."""
        owners, entries = seen.entries
        keys, known = keys_of(entries), np.array([*self.slots, np.inf])
        slots = known.searchsorted(keys)
        slots[known[slots] != keys] = len(self.slots)
        readings = np.full((len(seen.contexts), len(known)), ABSENT)
        readings[owners, slots] = entries["value"]
        return readings

    def heights(self, seen: RewardsByContext) -> Array:
        return self._heights(self.readings(seen))

    def columns(self, seen: RewardsByContext) -> Array:
        """A row for each context."""
        return self.columns_of(self.readings(seen))

    def columns_of(self, readings: Array) -> Array:
        heights = self._heights(readings)
        kernel = self._similarities(heights) @ self.whitening
        kernel -= self.kernel_mean
        return np.concatenate([np.ones((len(heights), 1)), heights, kernel], axis=1)

    def _heights(self, readings: Array) -> Array:
        start, width, mean, scale = (self.ramps[name].copy() for name in ("start", "width", "mean", "scale"))
        heights = readings.take(self.slot_of_ramp, axis=1)
        heights -= start
        heights /= width
        heights.clip(0, 1, out=heights)
        heights -= mean
        heights *= scale
        return heights

    def _similarities(self, heights: Array) -> Array:
        exponents = _distances(heights, self.landmarks, -self.precision)
        return np.asarray(np.exp(exponents, out=exponents))


def keys_of(entries: NDArray[np.void]) -> Array:
    return np.where(entries["feature"] & 1, entries["value"], entries["feature"])


def _wanted_ramps(known: NDArray[np.void], seen: RewardsByContext) -> NDArray[np.void]:
    """Ramps for what these contexts often hold, and the known ramps do not tell."""
    (owners, entries), visits = seen.entries, seen.visits()
    keys, first, which = np.unique(keys_of(entries), return_index=True, return_inverse=True)
    counts, total = np.bincount(which, visits[owners], len(keys)), visits.sum()
    common = np.flatnonzero(counts >= max(BasisConstants.LEAST_COUNT, BasisConstants.LEAST_SHARE * total))
    features = entries["feature"][first[common]]
    each = int(np.clip(BasisConstants.RAMPS // max((features % 2 == 0).sum(), 1), 1, BasisConstants.MOST_RAMPS_EACH))
    known_keys, wanted = set(known["key"].tolist()), []
    for number, feature in zip(common.tolist(), features.tolist(), strict=True):
        key, share = int(keys[number]), counts[number] / total
        if feature % 2:
            spans = [] if key in known_keys else [IS_PRESENT]
        else:
            here = which == number
            spans = _spans(known[known["key"] == key], entries["value"][here], visits[owners[here]], share, each)
        wanted += [(feature, key, start, width, 0.0, 1.0, share) for start, width in spans]
    return np.array(wanted, RAMP)


def _spans(
    known: NDArray[np.void], values: Array, weights: Array, share: float, count: int
) -> list[tuple[float, float]]:
    """The start and width of each new ramp for a number, which is present in this share of contexts."""
    sloped, spans = known[np.abs(known["start"]) < MAX_NUMBER], []
    if len(sloped) == len(known) and share < 1 - BasisConstants.TAIL:
        spans.append(IS_ABSENT if len(known) else IS_PRESENT)
    if not len(sloped):
        knots = sorted(
            set(
                _quantiles(
                    values, weights, np.linspace(BasisConstants.TAIL, 1 - BasisConstants.TAIL, count + 1)
                ).tolist()
            )
        )
        spans += [(start, end - start) for start, end in pairwise(knots)]
    elif len(sloped) < 2 * BasisConstants.MOST_RAMPS_EACH:
        ends, most = [*sloped["start"], *sloped["start"] + sloped["width"]], BasisConstants.OUT_OF_RANGE * weights.sum()
        if weights @ (values > max(ends)) > most:
            spans.append((max(ends), _quantiles(values, weights, 1 - BasisConstants.TAIL) - max(ends)))
        if weights @ (values < min(ends)) > most:
            spans.append((min(ends), _quantiles(values, weights, BasisConstants.TAIL) - min(ends)))
    # Dividing by anything narrower could overflow.
    return [(start, width) for start, width in spans if abs(width) > 1 / MAX_NUMBER]


def _quantiles(values: Array, weights: Array, shares: Any) -> Any:
    return np.quantile(values, shares, weights=weights, method="inverted_cdf")


def _distances(points: Array, centres: Array, precision: Array) -> Array:
    """Squared, from each point to each centre."""
    distances = points @ (-2 * precision * centres).T
    distances += centres**2 @ precision
    distances += (points**2 @ precision)[:, None]
    return np.asarray(distances)


def _cluster_centres(points: Array, weights: Array, precision: Array, most: int) -> Array:
    """A few steps of k-means, from the commonest distinct points, or the first to come."""
    signatures = (points * precision) @ np.cos(np.arange(len(precision)))
    _, first, which = np.unique(signatures.round(9), return_index=True, return_inverse=True)
    points, weights = points[first], np.bincount(which, weights)
    centres = points[np.lexsort((first, -weights))[:most]]
    for _ in range(3 if len(points) > most else 0):
        members = (_distances(points, centres, precision).argmin(axis=1) == np.arange(most)[:, None]) * weights
        centres = (members @ points + 1e-9 * centres) / (members.sum(axis=1)[:, None] + 1e-9)
    return centres
