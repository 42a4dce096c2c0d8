"""Rows that share a key, such as a task and an arm, and sums over them."""

from functools import cached_property

import numpy as np
from numpy.typing import NDArray


class Groups:
    """The distinct keys in ascending order. A key is a code from each of the columns, the first counting most."""

    def __init__(self, *columns: NDArray[np.intp]) -> None:
        self.of_row, self.count = _renumbered(columns[0])
        for codes in columns[1:]:
            self.of_row, self.count = _renumbered(self.of_row * (int(codes.max()) + 1) + codes)

    @cached_property
    def first_rows(self) -> NDArray[np.intp]:
        rows = np.full(self.count, len(self.of_row))
        np.minimum.at(rows, self.of_row, np.arange(len(self.of_row)))
        return rows

    def first_repeat(self) -> tuple[int, int] | None:
        """The first row whose key an earlier row has, and that earlier row."""
        if self.count == len(self.of_row):
            return None
        earlier = self.first_rows[self.of_row]
        row = int(np.argmax(earlier != np.arange(len(earlier))))
        return row, int(earlier[row])

    def sums(self, values: NDArray[np.float64]) -> NDArray[np.float64]:
        return np.asarray(np.bincount(self.of_row, values, self.count), np.float64)

    def means(self, values: NDArray[np.float64]) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Of the values that are not NaN, and how many those are. The mean of none is NaN."""
        missing, of_row = np.isnan(values), self.of_row
        if missing.any():
            values, of_row = values[~missing], of_row[~missing]
        sizes = np.bincount(of_row, minlength=self.count).astype(float)
        with np.errstate(invalid="ignore"):
            return np.bincount(of_row, values, self.count) / sizes, sizes


def _renumbered(keys: NDArray[np.intp]) -> tuple[NDArray[np.intp], int]:
    """From 0 and without gaps, in the same order."""
    span = int(keys.max()) + 1
    if span > 8 * len(keys):
        distinct, codes = np.unique(keys, return_inverse=True)
        return codes, len(distinct)
    used = np.zeros(span, bool)
    used[keys] = True
    return (keys, span) if used.all() else ((used.cumsum() - 1)[keys], int(used.sum()))
