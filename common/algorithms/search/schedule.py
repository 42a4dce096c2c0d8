"""The order in which arms meet the cases: one shuffled order for all, and no case twice."""

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import numbers
from brigand.common.stats.random_streams import COORDINATOR, random_stream
from brigand.proto.experiment_pb2 import Definition


class CaseOrder:
    """Invariant: an arm has been given just the cases before its cursor, less its `_returned`, and its `_ahead`."""

    def __init__(self, definition: Definition, arms: Array, cases: Array) -> None:
        """`arms` and `cases` are the pairs that have been given already, none of them twice."""
        count, recorded = len(definition.cases.names), definition.cases.recorded
        self._rng = random_stream(definition.settings.seed, COORDINATOR, 0)
        order = self._rng.permutation(count)
        self._orders = [order] * len(definition.arms)
        if recorded.arms:
            # A table may lack pairs. The cases that most arms have go first, so that arms are compared on those.
            their_arms, their_cases = numbers(recorded.arms), numbers(recorded.cases)
            place = (order - count * np.bincount(their_cases, minlength=count))[their_cases]
            ends = np.bincount(their_arms, minlength=len(definition.arms)).cumsum()
            self._orders = np.split(their_cases[np.lexsort((place, their_arms))], ends[:-1])
        self.given = np.bincount(arms, minlength=len(self._orders))
        self._sizes = np.array([len(each) for each in self._orders])
        self._cursors = [0] * len(self._orders)
        self._returned: dict[int, list[int]] = {}
        self._ahead: dict[int, set[int]] = {}
        for arm, case in zip(arms.tolist(), cases.tolist(), strict=True):
            self._ahead.setdefault(arm, set()).add(case)

    @property
    def room(self) -> Array:
        return np.asarray(self._sizes - self.given)

    def take(self, arm: int, count: int) -> list[int]:
        """The arm's next cases, as far as it has any."""
        returned, ahead = self._returned.get(arm), self._ahead.get(arm)
        cases = [returned.pop() for _ in range(min(count, len(returned)))] if returned else []
        while len(cases) < count and (cursor := self._cursors[arm]) < self._sizes[arm]:
            stretch = self._orders[arm][cursor : cursor + count - len(cases)].tolist()
            self._cursors[arm] += len(stretch)
            cases += [case for case in stretch if case not in ahead] if ahead else stretch
        self.given[arm] += len(cases)
        return cases

    def take_any(self, arm: int) -> int | None:
        """One from further on, in case the next is one on which every arm fails."""
        ahead, near = self._ahead.setdefault(arm, set()), self._orders[arm][self._cursors[arm] :][:64]
        if not (choices := [case for case in near.tolist() if case not in ahead]):
            return next(iter(self.take(arm, 1)), None)
        ahead.add(case := choices[self._rng.integers(len(choices))])
        self.given[arm] += 1
        return int(case)

    def give_back(self, arm: int, case: int) -> None:
        self._returned.setdefault(arm, []).append(case)
        self.given[arm] -= 1


class NoCases:
    """Without cases, every call is new."""

    def __init__(self, given: Array) -> None:
        self.given, self.room = given, np.full(len(given), np.inf)

    def take(self, arm: int, count: int) -> list[int]:
        self.given[arm] += count
        return [-1] * count

    def take_any(self, arm: int) -> int:
        return self.take(arm, 1)[0]

    def give_back(self, arm: int, case: int) -> None:
        self.given[arm] -= 1
