"""Arms tables: what one holds, and the one call that reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from brigand.common.spec.tables.sources import Source


@dataclass(frozen=True, eq=False)
class Recorded:
    """Results of arms on shared cases. The arrays have an entry for each pair that was tried, by arm and then case."""

    cases: list[str]
    arm: NDArray[np.intp]
    case: NDArray[np.intp]
    reward: NDArray[np.float64]  # The mean of the pair's calls that gave one; NaN if all failed.

    def matrix(self) -> NDArray[np.float64]:
        """Arms by cases, with NaN where there is no reward."""
        rewards = np.full((self.arm[-1] + 1, len(self.cases)), np.nan)
        rewards[self.arm, self.case] = self.reward
        return rewards


@dataclass(frozen=True)
class ArmsTable:
    """The arms of one experiment. Every list has one entry for each arm, in the file's order."""

    names: list[str]
    means: list[float] | None = None  # None where rewards are real
    sds: list[float] | None = None
    successes: list[float] | None = None
    trials: list[float] | None = None
    columns: dict[str, list[str]] = field(default_factory=dict)  # all but `arm` and `task`, for the reward function
    task: str | None = None
    recorded: Recorded | None = None
    reading: str = ""  # How the table was read, where that is not plain from its header.


def read_arms(
    source: Source, columns: Mapping[str, str] | None = None, *, needs_rates: bool = True, real: bool = False
) -> list[ArmsTable]:
    """One table for each task, in order of first appearance; a single one when there is no `task` column.

    Unless it `needs_rates`, an arm may have no trials, as one that a past experiment never showed. Where rewards are
    `real`, only our own words stand for numbers, since the other columns are the reward function's.
    """
    # Imported here, since an Agent needs the classes above and starts sooner without the reader.
    from brigand.common.spec.tables.arms_reader import ArmsReader

    return ArmsReader(source, columns or {}, needs_rates=needs_rates, real=real).tables()
