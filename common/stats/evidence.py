"""What has been seen of some arms, in the rewards' own units. Knows nothing of goals, priors or the wire."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


class Evidence:
    """Each arm's pulls, the sum of its rewards, and M2, the sum of their squared distances from its mean.

    M2 stays accurate for rewards near 1e9, where a sum of squares would lose the variance to rounding.
    """

    __slots__ = ("m2", "pulls", "total")

    def __init__(self, pulls: Array, total: Array, m2: Array) -> None:
        self.pulls = pulls
        self.total = total
        self.m2 = m2

    @classmethod
    def empty(cls, arms: int) -> Self:
        return cls(np.zeros(arms), np.zeros(arms), np.zeros(arms))

    @classmethod
    def of_rewards(cls, arms: Array, rewards: Array, size: int) -> Self:
        """Summarize single rewards, `rewards[i]` having come from arm `arms[i]` of `size` arms."""
        return cls(np.ones(len(arms)), rewards, np.zeros(len(arms))).grouped(arms, size)

    @classmethod
    def joined(cls, parts: Sequence["Evidence"]) -> Self:
        return cls(*np.concatenate([part.rows for part in parts], axis=1))

    @property
    def rows(self) -> tuple[Array, Array, Array]:
        return self.pulls, self.total, self.m2

    @property
    def means(self) -> Array:
        """Each arm's mean reward; 0 for an arm never pulled."""
        means: Array = self.total / np.maximum(self.pulls, 1e-300)
        return means

    def grouped(self, groups: Array, size: int) -> Self:
        """Pool the entries that share a group number."""
        pooled = type(self)(*(np.bincount(groups, row, size).astype(float, copy=False) for row in self.rows))
        pooled.m2 += np.bincount(groups, self.pulls * (self.means - pooled.means[groups]) ** 2, size)
        return pooled

    def by_arm(self, arms: Array) -> tuple[Array, Self]:
        """Given each entry's arm: the distinct arms, and the entries of each pooled."""
        distinct = np.unique(arms)
        return distinct, self.grouped(distinct.searchsorted(arms), len(distinct))

    def padded(self, arms: int) -> "Evidence":
        """The same evidence, followed by unpulled arms up to `arms` in all."""
        return self if len(self) == arms else Evidence.joined([self, Evidence.empty(arms - len(self))])

    def __len__(self) -> int:
        return len(self.pulls)

    def __getitem__(self, arms: Array | slice) -> "Evidence":
        return Evidence(self.pulls[arms], self.total[arms], self.m2[arms])

    def __setitem__(self, arms: Array | slice, other: "Evidence") -> None:
        self.pulls[arms], self.total[arms], self.m2[arms] = other.rows

    def __add__(self, other: "Evidence") -> "Evidence":
        """Pool two sets of pulls of the same arms (Chan, Golub and LeVeque, 1979).

        M2 = M2₁ + M2₂ + (mean₁ − mean₂)² · n₁n₂ / (n₁ + n₂)
        """
        pulls = self.pulls + other.pulls
        between = (self.means - other.means) ** 2 * (self.pulls * other.pulls / np.maximum(pulls, 1e-300))
        return Evidence(pulls, self.total + other.total, self.m2 + other.m2 + between)
