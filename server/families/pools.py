"""One model's sums over some of a family's tasks, on disk. A call reads and writes only the rows of its own arms."""

import sqlite3
from collections.abc import Sequence

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import unpack_evidence
from brigand.proto.families_pb2 import Hyperparameters, Prior, Task
from brigand.server.families.learned import Learned
from brigand.server.families.models import GivenBeta, GivenGaussian, Model, Sums


def _model(reward: str, given: Hyperparameters) -> Model:
    if given.sigma:
        return GivenGaussian(given)
    return GivenBeta(given) if given.phi_beta else Learned(gaussian=reward == "gaussian")


def _packed(values: Array) -> bytes:
    return values.astype("<f8").tobytes()


class Pool:
    """For use within one transaction."""

    def __init__(self, database: sqlite3.Connection, number: int, reward: str) -> None:
        self._database, self._number = database, number
        query = "SELECT hyperparameters, tasks, whole FROM pools WHERE id = ?"
        given, self.tasks, whole = database.execute(query, (number,)).fetchone()
        self._model = _model(reward, Hyperparameters.FromString(given))
        self._whole = np.frombuffer(whole, "<f8").copy() if whole else np.zeros(self._model.whole_size)

    def arms(self, most: int) -> list[str]:
        query = "SELECT arm FROM sums WHERE pool = ? ORDER BY arm LIMIT ?"
        return [arm for (arm,) in self._database.execute(query, (self._number, most))]

    def prior(self, arms: Sequence[str], rng: np.random.Generator | None = None) -> Prior:
        return self._model.prior(self._sums(arms), rng)

    def add(self, task: Task) -> None:
        sums = self._sums(task.arms)
        term = self._model.term(sums, unpack_evidence(task.table))
        if term is not None:
            self._database.execute("INSERT INTO terms VALUES (?, ?, ?)", (self._number, task.name, _packed(term)))
            self._apply(task.arms, sums, term, 1)

    def remove(self, task: Task) -> None:
        query = "DELETE FROM terms WHERE pool = ? AND task = ? RETURNING term"
        for (term,) in self._database.execute(query, (self._number, task.name)).fetchall():
            self._apply(task.arms, self._sums(task.arms), np.frombuffer(term, "<f8"), -1)

    def _sums(self, arms: Sequence[str]) -> Sums:
        rows = np.zeros((len(arms), self._model.row_size))
        for row, arm in zip(rows, arms, strict=True):
            query = "SELECT row FROM sums WHERE pool = ? AND arm = ?"
            if found := self._database.execute(query, (self._number, arm)).fetchone():
                row[:] = np.frombuffer(found[0], "<f8")
        return Sums(self._whole, rows)

    def _apply(self, arms: Sequence[str], sums: Sums, term: Array, sign: int) -> None:
        self._model.add(sums, term, sign)
        self.tasks += sign
        self._database.executemany(
            "INSERT INTO sums VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET row = excluded.row",
            [(self._number, arm, _packed(row)) for arm, row in zip(arms, sums.rows, strict=True)],
        )
        query = "UPDATE pools SET tasks = ?, whole = ? WHERE id = ?"
        self._database.execute(query, (self.tasks, _packed(self._whole), self._number))
