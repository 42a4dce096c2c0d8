"""The regression's sufficient statistics. They add, and can be made to forget."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from brigand.common.stats.evidence import Array


@dataclass
class Sums:
    """For each arm, Σ xxᵀ, Σ x·score and Σ score². The first column is 1, so they hold the count and the total too.

    Invariant: `shift` and `loosen` keep the least sum of squared errors as it was, and leave `raw` alone.
    """

    gram: Array
    moments: Array
    squares: Array
    # For each arm, the count, Σ score and Σ score² as they came.
    raw: Array

    @classmethod
    def empty(cls, arms: int, columns: int) -> Self:
        return cls(np.zeros((arms, columns, columns)), np.zeros((arms, columns)), np.zeros(arms), np.zeros((arms, 3)))

    @property
    def counts(self) -> Array:
        """How many outcomes each arm's sums are now worth."""
        return self.gram[:, 0, 0]

    @property
    def mean(self) -> float:
        return float(self.moments[:, 0].sum() / max(self.counts.sum(), 1e-9))

    @property
    def variance(self) -> float:
        """Of all scores. It is never 0, nor so small that rounding could be taken for an effect."""
        _, mean, mean_square = (self.raw.sum(axis=0) / max(self.raw[:, 0].sum(), 1)).tolist()
        return float(max(mean_square - mean**2, 1e-12 * mean_square, 1e-200))

    def add(self, arm: int, columns: Array, counts: Array, totals: Array, squares: Array) -> None:
        weighted = columns * np.sqrt(counts)[:, None]
        self.gram[arm] += weighted.T @ weighted
        self.moments[arm] += totals @ columns
        self.squares[arm] += squares.sum()
        self.raw[arm] += counts.sum(), totals.sum(), squares.sum()

    def taken(self, arms: Array, columns: Array) -> "Sums":
        """For these arms and columns, of which -1 is a new one."""
        gram, moments = np.pad(self.gram, (0, 1)), np.pad(self.moments, (0, 1))
        squares, raw = np.append(self.squares, 0), np.pad(self.raw, ((0, 1), (0, 0)))
        return Sums(gram[np.ix_(arms, columns, columns)], moments[np.ix_(arms, columns)], squares[arms], raw[arms])

    def decay(self, factor: float, arms: int | slice = slice(None)) -> None:
        for array in self.gram, self.moments, self.squares, self.raw:
            array[arms] *= factor

    def shift(self, arm: int, weights: Array) -> None:
        """As if each of the arm's scores had been higher by x · weights."""
        added = self.gram[arm] @ weights
        self.squares[arm] += weights @ (2 * self.moments[arm] + added)
        self.moments[arm] += added

    def loosen(self, arm: int, drift: Array) -> None:
        """A Kalman filter's prediction step: each of the arm's weights has drifted by this variance, over the noise."""
        gram, moments, loose = self.gram[arm], self.moments[arm], np.flatnonzero(drift)
        sd = np.sqrt(drift[loose])
        coupled = np.column_stack([gram[loose], moments[loose]]) * sd[:, None]
        lost = coupled.T @ np.linalg.solve(np.eye(len(sd)) + coupled[:, loose] * sd, coupled)
        gram -= (lost[:-1, :-1] + lost[:-1, :-1].T) / 2
        moments -= lost[:-1, -1]
        self.squares[arm] -= lost[-1, -1]
