"""The append-only table of an experiment's real calls, stored as pages of which only the last is ever rewritten."""

import sys
from typing import Any

import numpy as np

from brigand.common.stats.evidence import Array
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.search_pb2 import CallsPage, Leases
from brigand.server.coordinators.base import Records

# The layout of CallsPage.rows. A failed call has the reward NaN.
ROW = np.dtype(
    [
        ("serial", "<u8"),
        ("arm", "<u4"),
        ("case", "<i8"),
        ("rank", "<u4"),
        ("kind", "u1"),
        ("reward", "<f8"),
        ("seconds", "<f4"),
    ]
)
# A row's kind is its lease's; or this, for the failure after which an arm is taken to be unable to do a case.
CALL, PROBE, REUSE, GIVEN_UP = Leases.CALL, Leases.PROBE, Leases.REUSE, 3
PAGE_KEY = "calls/page/"
# A page then fits one of SQLite's.
PAGE_ROWS = 100


class CallLog:
    """Rows never change, so a view of `rows` is safe on any thread."""

    def __init__(self, records: Records) -> None:
        pages: list[bytes] = []
        self.causes: dict[int, str] = {}
        while stored := records.get(f"{PAGE_KEY}{len(pages)}"):
            page = CallsPage.FromString(stored)
            self.causes |= {len(pages) * PAGE_ROWS + row: sys.intern(cause) for row, cause in page.causes.items()}
            pages.append(page.rows)
        self._rows = np.frombuffer(bytearray().join(pages), ROW)
        self._length = len(self._rows)
        # The rows that stand for a call, rather than for the reuse of one.
        self.calls = int((self._rows["kind"] != REUSE).sum())

    def __len__(self) -> int:
        return self._length

    @property
    def rows(self) -> Array:
        return self._rows[: self._length]

    def rewarded(self, first: int = 0) -> Array:
        """The numbers of the rows, from `first` on, whose calls gave a reward."""
        rows = self.rows[first:]
        return first + np.flatnonzero((rows["kind"] != REUSE) & ~np.isnan(rows["reward"]))

    def append(self, rows: Array, causes: dict[int, str]) -> list[str]:
        """`causes` is by position in `rows`. Returns the keys of the pages that must be stored."""
        first, self._length = self._length, self._length + len(rows)
        if self._length > len(self._rows):
            self._rows = np.concatenate([self._rows[:first], np.zeros(self._length, ROW)])
        self._rows[first : self._length] = rows
        self.causes |= {first + row: sys.intern(cause) for row, cause in causes.items()}
        self.calls += int((rows["kind"] != REUSE).sum())
        return self.page_keys(first)

    def without(self, kind: int) -> "CallLog":
        kept, copy = np.flatnonzero(self.rows["kind"] != kind), CallLog({})
        copy.append(self.rows[kept], {int(kept.searchsorted(row)): cause for row, cause in self.causes.items()})
        return copy

    def page_keys(self, first: int = 0) -> list[str]:
        return [f"{PAGE_KEY}{page}" for page in range(first // PAGE_ROWS, -(-self._length // PAGE_ROWS))]

    def page(self, number: int) -> bytes:
        first = number * PAGE_ROWS
        rows = self.rows[first : first + PAGE_ROWS]
        causes = {row: self.causes[first + row] for row in np.flatnonzero(np.isnan(rows["reward"])).tolist()}
        return CallsPage(rows=rows.tobytes(), causes=causes).SerializeToString()

    def columns(self, definition: Definition, first: int, last: int) -> dict[str, list[Any]]:
        """Those of calls.csv, for the calls among these rows."""
        numbers = first + np.flatnonzero(self.rows[first:last]["kind"] != REUSE)
        rows, arms, cases = self.rows[numbers], definition.arms, definition.cases.names
        errors = [self.causes.get(number) for number in numbers.tolist()]
        return {
            "arm": [arms[arm] for arm in rows["arm"].tolist()],
            "case": [cases[case] if case >= 0 else None for case in rows["case"].tolist()],
            "reward": [None if error else value for value, error in zip(rows["reward"].tolist(), errors, strict=True)],
            "agent": rows["rank"].tolist(),
            "seconds": rows["seconds"].astype(float).round(6).tolist(),
            "error": errors,
        }
