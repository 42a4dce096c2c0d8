"""All that has been learned of contexts, and its bytes for agents and for the store. Its size is bounded."""

import io
from dataclasses import dataclass, field, fields
from typing import Any, Self

import numpy as np

from brigand.common.live.context.learning.basis import Basis
from brigand.common.live.context.learning.changes import Detector
from brigand.common.live.context.learning.regression import VarianceComponents
from brigand.common.live.context.learning.sums import Sums
from brigand.common.live.context.learning.track_record import TrackRecord
from brigand.common.live.context.table import NO_ROWS, RewardsByContext, decode_table
from brigand.common.stats.evidence import Array

CHANGE = np.dtype([("arm", "<u8"), ("time", "<f8"), ("before", "<f8"), ("after", "<f8")])


@dataclass
class LearnerState:
    # The keys of the arms that `sums`, `spreads` and `detector` are of.
    arms: Array = field(default_factory=lambda: np.empty(0, np.uint64))
    basis: Basis = field(default_factory=Basis.empty)
    sums: Sums = field(default_factory=lambda: Sums.empty(0, 1))
    spreads: VarianceComponents = field(default_factory=VarianceComponents.empty)
    detector: Detector = field(default_factory=lambda: Detector.empty(0))
    record: TrackRecord = field(default_factory=TrackRecord.empty)
    # At first all rows, and later some of the newest. Its labels are those of the basis.
    sample: RewardsByContext = NO_ROWS
    changes: Array = field(default_factory=lambda: np.empty(0, CHANGE))
    # The outcomes taken in: in all, and when the basis was made.
    outcomes: float = 0.0
    basis_outcomes: float = 0.0
    # What a decision that gets no reward counts as in `sums`, negated if less is better. Scores are measured from it.
    silence: float = 0.0
    # When rows were last taken in.
    updated: float = 0.0

    def encode(self) -> bytes:
        arrays = {name: getattr(self, name) for name in ("arms", "changes", *_NUMBERS)}
        for part in _PARTS:
            whole = getattr(self, part)
            arrays |= {f"{part}.{each.name}": getattr(whole, each.name) for each in fields(whole)}
        arrays["sums.gram"] = self.sums.gram[:, np.tri(len(self.basis.groups), dtype=bool)]
        arrays["sample"] = np.frombuffer(self.sample.encode(), np.uint8)
        file = io.BytesIO()
        np.savez(file, **arrays)
        return file.getvalue()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        arrays: dict[str, Any] = dict(np.load(io.BytesIO(data)))
        arms, columns = arrays["sums.moments"].shape
        lower, gram = np.tri(columns, dtype=bool), np.empty((arms, columns, columns))
        gram[:, lower] = gram.transpose(0, 2, 1)[:, lower] = arrays["sums.gram"]
        arrays["sums.gram"] = gram
        values: dict[str, Any] = {name: float(arrays[name]) for name in _NUMBERS}
        for part, kind in _PARTS.items():
            values[part] = kind(*(arrays[f"{part}.{each.name}"] for each in fields(kind)))
        return cls(
            **values, arms=arrays["arms"], changes=arrays["changes"], sample=decode_table(arrays["sample"].tobytes())
        )


_NUMBERS = "outcomes", "basis_outcomes", "silence", "updated"
_PARTS: dict[str, Any] = {
    "basis": Basis,
    "sums": Sums,
    "spreads": VarianceComponents,
    "detector": Detector,
    "record": TrackRecord,
}
