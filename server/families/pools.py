"""One model's sums over some of a family's tasks. A call reads and writes only the rows of its own arms."""

from collections.abc import Sequence

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import unpack_evidence
from brigand.proto.families_pb2 import Hyperparameters, Prior, Task
from brigand.server.families.learned import Learned
from brigand.server.families.models import GivenBeta, GivenGaussian, Model, Sums
from brigand.server.families.store import FamilyStore, PoolRecord


def _model(reward: str, given: Hyperparameters) -> Model:
    if given.sigma:
        return GivenGaussian(given)
    return GivenBeta(given) if given.phi_beta else Learned(gaussian=reward == "gaussian")


def _packed(values: Array) -> bytes:
    return values.astype("<f8").tobytes()


class Pool:
    """For use within one transaction. Invariant: its sums are those of the stored terms, one for each task counted."""

    def __init__(self, store: FamilyStore, record: PoolRecord, reward: str) -> None:
        self._store, self.record = store, record
        self._model = _model(reward, Hyperparameters.FromString(record.hyperparameters))

    def prior(self, arms: Sequence[str], rng: np.random.Generator | None = None) -> Prior:
        return self._model.prior(self._sums(arms), rng)

    def add(self, task: Task) -> None:
        sums = self._sums(task.arms)
        if (term := self._model.term(sums, unpack_evidence(task.table))) is not None:
            self._apply(task, sums, term, 1)

    def remove(self, task: Task) -> None:
        for term in self._store.pop_terms(self.record.id, [task.name]).values():
            self._apply(task, self._sums(task.arms), np.frombuffer(term, "<f8"), -1)

    def _sums(self, arms: Sequence[str]) -> Sums:
        found, zeros = self._store.rows(self.record.id, arms), bytes(8 * self._model.row_size)
        rows = np.frombuffer(bytearray().join(found.get(arm, zeros) for arm in arms), "<f8")
        whole = np.frombuffer(bytearray(self.record.whole or 8 * self._model.whole_size), "<f8")
        return Sums(whole, rows.reshape(len(arms), self._model.row_size))

    def _apply(self, task: Task, sums: Sums, term: Array, sign: int) -> None:
        self._model.add(sums, term, sign)
        self.record.tasks, self.record.whole = self.record.tasks + sign, _packed(sums.whole)
        rows = dict(zip(task.arms, map(_packed, sums.rows), strict=True))
        self._store.put_pool(self.record, rows, {task.name: _packed(term)} if sign > 0 else {})
