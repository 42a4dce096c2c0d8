"""Rewards summed by context and arm. Tables add, so they serve as deltas between processes that share no schema."""

import json
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from brigand.common.errors import InputError
from brigand.common.live.context.encoding import ENTRY, LABEL_CHARS, MAX_CONTEXT_BYTES, MAX_NUMBER, Labels
from brigand.common.stats.evidence import Array

# `count` outcomes and so many `rewards`, which sum to `total` and whose squares sum to `squares`; a reward is negated
# if less is better. Under a reward window each decision is an outcome, and `period` tells when it was made. Otherwise
# each reward is, and `period` is 0.
SUMS = "count", "rewards", "total", "squares"
ROW = np.dtype([("context", "<u4"), ("period", "<u4"), ("arm", "<u8"), *((name, "<f8") for name in SUMS)])
# A sum of tables that grows past this keeps its newer half.
MOST_BYTES = 4 * 2**20
MOST_LABELS = 1_024
_HEADER = struct.Struct("<III")


@dataclass(frozen=True, eq=False)
class RewardsByContext:
    contexts: list[bytes]
    rows: NDArray[np.void]
    # For whoever shows the result. They may come with no rows, from a process that decides and gets no rewards.
    labels: Labels

    def __len__(self) -> int:
        return len(self.rows)

    def __bool__(self) -> bool:
        return bool(len(self.rows) or self.labels)

    def __add__(self, other: "RewardsByContext") -> "RewardsByContext":
        if not self and not other:
            return self
        table = merged([self, other]) if self and other else self or other
        while table.rows.nbytes + sum(map(len, table.contexts)) > MOST_BYTES:
            table = table.where(np.arange(len(table) // 2, len(table)))
        return table

    def where(self, kept: Array) -> "RewardsByContext":
        rows = self.rows[kept]
        used, rows["context"] = np.unique(rows["context"], return_inverse=True)
        return RewardsByContext([self.contexts[number] for number in used.tolist()], rows, self.labels)

    def grouped(self) -> "RewardsByContext":
        """With one row for each context, period and arm."""
        rows = self.rows
        if len(rows) <= len(self.contexts):
            return self
        keys = rows["context"].astype(np.uint64) << 32 | rows["period"]
        order = np.lexsort((rows["arm"], keys))
        keys, arms = keys[order], rows["arm"][order]
        starts = np.flatnonzero(np.append(True, (keys[1:] != keys[:-1]) | (arms[1:] != arms[:-1])))
        groups = rows[order[starts]]
        for name in SUMS:
            groups[name] = np.add.reduceat(rows[name][order], starts)
        return RewardsByContext(self.contexts, groups, self.labels)

    @cached_property
    def entries(self) -> tuple[Array, NDArray[np.void]]:
        """The number of the context that each entry belongs to, and the entries of all contexts in one array."""
        sizes = self._sizes // ENTRY.itemsize
        return np.arange(len(sizes)).repeat(sizes), np.frombuffer(b"".join(self.contexts), ENTRY)

    @cached_property
    def _sizes(self) -> Array:
        return np.fromiter(map(len, self.contexts), np.int64, len(self.contexts))

    def visits(self) -> Array:
        """The outcomes in each context."""
        return np.bincount(self.rows["context"], self.rows["count"], len(self.contexts)).astype(float)

    def scores(self, silence: float) -> tuple[Array, Array, Array]:
        """Each row's outcomes, Σ score and Σ score². A score is a reward less `silence`, and 0 where none has come."""
        rows = self.rows
        total = rows["total"] - silence * rows["rewards"]
        return rows["count"], total, rows["squares"] - silence * (rows["total"] + total)

    def has_valid_contexts(self) -> bool:
        sizes = self._sizes
        whole = ((sizes <= MAX_CONTEXT_BYTES) & (sizes % ENTRY.itemsize == 0)).all()
        return bool(whole and (np.abs(self.entries[1]["value"]) <= MAX_NUMBER).all())

    def encode(self) -> bytes:
        labels = json.dumps(list(self.labels.items())).encode()
        header = _HEADER.pack(len(self.rows), len(self.contexts), len(labels))
        return b"".join([header, self.rows.tobytes(), self._sizes.astype("<u2").tobytes(), labels, *self.contexts])


NO_ROWS = RewardsByContext([], np.empty(0, ROW), {})


def merged(tables: Sequence[RewardsByContext]) -> RewardsByContext:
    """One table that has each context once."""
    if len(tables) == 1:
        return tables[0]
    numbers: dict[bytes, int] = {}
    renumbered = [numbers.setdefault(context, len(numbers)) for table in tables for context in table.contexts]
    starts = np.cumsum([0, *(len(table.contexts) for table in tables)])[:-1]
    rows = np.frombuffer(bytearray().join([table.rows.tobytes() for table in tables]), ROW)
    shifts = starts.repeat([len(table) for table in tables])
    rows["context"] = np.array(renumbered, np.uint32)[rows["context"] + shifts]
    labels = {key: text for table in tables for key, text in table.labels.items()}
    return RewardsByContext(list(numbers), rows, dict(list(labels.items())[-MOST_LABELS:])).grouped()


def decode_table(data: bytes) -> RewardsByContext:
    """A table from outside, if it is whole and its numbers are finite."""
    try:
        row_count, context_count, label_bytes = _HEADER.unpack_from(data)
        rows = np.frombuffer(data, ROW, row_count, _HEADER.size)
        sizes = np.frombuffer(data, "<u2", context_count, _HEADER.size + rows.nbytes)
        start = _HEADER.size + rows.nbytes + sizes.nbytes
        labels = dict(json.loads(data[start : start + label_bytes]))
        ends = (start + label_bytes + np.cumsum([0, *sizes.tolist()])).tolist()
        table = RewardsByContext([data[first:last] for first, last in pairwise(ends)], rows, labels)
        if (
            ends[-1] == len(data)
            and table.has_valid_contexts()
            and (rows["context"] < context_count).all()
            and all(((rows[name] >= 0) & (rows[name] < 2**53)).all() for name in ("count", "rewards"))
            and (np.abs(rows["total"]) < 1e120).all()
            and ((rows["squares"] >= 0) & (rows["squares"] < 1e220)).all()
            and len(labels) <= MOST_LABELS
            and all(type(key) is int and len(str.encode(text)) <= 4 * LABEL_CHARS for key, text in labels.items())
        ):
            return table
    except (struct.error, ValueError, TypeError, RecursionError):
        pass
    raise InputError("the rewards by context were refused: they are malformed")
