"""Rewards replayed from a table of arm, case and reward."""

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import numbers
from brigand.proto.experiment_pb2 import Definition


class RecordedResults:
    """A search names the case, through the methods of a `Caller`. Other algorithms `resample`."""

    def __init__(self, definition: Definition) -> None:
        recorded, self._cases = definition.cases.recorded, len(definition.cases.names)
        pairs = numbers(recorded.arms) * self._cases + numbers(recorded.cases)
        order = pairs.argsort(kind="stable")
        self._pairs, self._rewards = pairs[order], np.array(recorded.rewards[:])[order]
        self._distinct: dict[int, tuple[Array, Array]] = {}

    def rewards(self, arms: Array | int, cases: Array | int) -> Array:
        return np.asarray(self._rewards[self._pairs.searchsorted(arms * self._cases + cases)])

    def start(self, arm: int, case: int, serial: int) -> float:
        return float(self.rewards(arm, case))

    def label(self, arm: int, case: int) -> str:
        return f"arm {arm}, case {case}"

    def resample(self, arms: Array, counts: Array, rng: np.random.Generator) -> Evidence:
        """Each pull draws one of its arm's cases afresh."""
        batch = Evidence.empty(len(arms))
        for place in np.flatnonzero(counts).tolist():
            values, chances = self._outcomes(int(arms[place]))
            drawn = rng.multinomial(counts[place], chances)
            batch.pulls[place], batch.total[place] = counts[place], drawn @ values
            batch.m2[place] = drawn @ (values - batch.total[place] / counts[place]) ** 2
        return batch

    def _outcomes(self, arm: int) -> tuple[Array, Array]:
        if arm not in self._distinct:
            first, last = self._pairs.searchsorted([arm * self._cases, (arm + 1) * self._cases])
            values, cases = np.unique(self._rewards[first:last], return_counts=True)
            self._distinct[arm] = values, cases / cases.sum()
        return self._distinct[arm]
