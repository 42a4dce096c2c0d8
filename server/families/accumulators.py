"""One model's sums over some of a family's tasks. A call reads and writes only the rows of its own arms."""

from collections.abc import Iterator, Sequence

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.proto.families_pb2 import Hyperparameters, Prior, Task
from brigand.server.families.empirical_bayes import EmpiricalBayesModel
from brigand.server.families.models import FixedBetaModel, FixedGaussianModel, Model, SufficientStats
from brigand.server.families.store import AccumulatorRecord, FamilyStore, arms_of

# Tasks that arrive together are read in batches, each by what was known before it. A batch adds at most this share
# to the tasks that are known, so little is missed, and has at most this many arms, so its arrays stay small.
BATCH_SHARE, BATCH_ARMS = 1 / 8, 2_000


def _model(reward: str, given: Hyperparameters) -> Model:
    if given.sigma:
        return FixedGaussianModel(given)
    return FixedBetaModel(given) if given.phi_beta else EmpiricalBayesModel(gaussian=reward == "gaussian")


def _packed(values: Array) -> bytes:
    return values.astype("<f8", copy=False).tobytes()


def evidence_of(tasks: Sequence[Task]) -> Evidence:
    """A row for each of these tasks, which have the same number of arms."""
    tables = np.frombuffer(b"".join(task.table for task in tasks), "<f8").reshape(len(tasks), 3, -1)
    return Evidence(*tables.swapaxes(0, 1))


def by_size(tasks: Sequence[Task]) -> Iterator[list[Task]]:
    groups: dict[int, list[Task]] = {}
    for task in tasks:
        groups.setdefault(len(task.arms), []).append(task)
    yield from groups.values()


class ModelAccumulator:
    """For use within one transaction. Invariant: its sums are those of the stored terms, one for each task counted."""

    def __init__(self, store: FamilyStore, record: AccumulatorRecord, reward: str) -> None:
        self._store, self.record = store, record
        self._model = _model(reward, Hyperparameters.FromString(record.hyperparameters))

    def prior(self, arms: Sequence[str], rng: np.random.Generator | None = None) -> Prior:
        return self._model.prior(self._sums(arms), rng)

    def add(self, tasks: Sequence[Task], replaced: dict[str, Task]) -> None:
        """`replaced` holds, by name, the earlier versions of some of them."""
        first = 0
        while first < len(tasks):
            last, arms = first + 1, len(tasks[first].arms)
            while last < min(first + BATCH_SHARE * self.record.tasks, len(tasks)) and arms < BATCH_ARMS:
                last, arms = last + 1, arms + len(tasks[last].arms)
            self._remove([replaced[task.name] for task in tasks[first:last] if task.name in replaced])
            for alike in by_size(tasks[first:last]):
                self._apply(alike)
            first = last

    def _remove(self, tasks: Sequence[Task]) -> None:
        terms = self._store.pop_terms(self.record.id, [task.name for task in tasks])
        for alike in by_size([task for task in tasks if task.name in terms]):
            joined = np.frombuffer(b"".join(terms[task.name] for task in alike), "<f8")
            self._apply(alike, undo=joined.reshape(len(alike), -1))

    def _apply(self, tasks: Sequence[Task], undo: Array | None = None) -> None:
        """Count tasks of one size; or take out the terms that they were counted with."""
        places = {arm: place for place, arm in enumerate(arms_of(tasks))}
        sums, arms = self._sums(list(places)), np.array([[places[arm] for arm in task.arms[:]] for task in tasks])
        taught, terms = (
            self._model.terms(sums, arms, evidence_of(tasks)) if undo is None else (np.arange(len(tasks)), undo)
        )
        if not len(taught):
            return
        sign = 1 if undo is None else -1
        self._model.add(sums, arms[taught], terms, sign)
        self.record.tasks, self.record.whole = self.record.tasks + sign * len(taught), _packed(sums.whole)
        names, touched = list(places), np.unique(arms[taught]).tolist()
        new = {tasks[task].name: _packed(term) for task, term in zip(taught.tolist(), terms, strict=True) if sign > 0}
        self._store.put_pool(self.record, {names[place]: _packed(sums.rows[place]) for place in touched}, new)

    def _sums(self, arms: Sequence[str]) -> SufficientStats:
        found, zeros = self._store.rows(self.record.id, arms), bytes(8 * self._model.row_size)
        rows = np.frombuffer(bytearray().join(found.get(arm, zeros) for arm in arms), "<f8")
        whole = np.frombuffer(bytearray(self.record.whole or 8 * self._model.whole_size), "<f8")
        return SufficientStats(whole, rows.reshape(len(arms), self._model.row_size))
