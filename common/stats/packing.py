"""Evidence to and from its packed form, and the checks that packed evidence from outside must pass."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from brigand.common.errors import InputError
from brigand.common.limits import MAX_HORIZON
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import RewardModel
from brigand.proto.experiment_pb2 import Counts


def pack_rows(rows: Sequence[Array]) -> bytes:
    return np.concatenate(rows, dtype="<f8").tobytes()


def unpack_rows(table: bytes, rows: int) -> Array:
    return np.frombuffer(table, "<f8").reshape(rows, -1)


def unpack_evidence(table: bytes) -> Evidence:
    return Evidence(*unpack_rows(table, 3).copy())


def pack_counts(arms: Array, evidence: Evidence) -> Counts:
    return Counts(arms=arms.tolist(), table=pack_rows(evidence.rows))


def unpack_counts(counts: Counts) -> tuple[Array, Evidence]:
    return numbers(counts.arms), unpack_evidence(counts.table)


def joined_counts(handed_in: list[Counts]) -> tuple[Array, Evidence]:
    """The entries of all these counts, end to end."""
    joined = Evidence(*np.concatenate([unpack_rows(counts.table, 3) for counts in handed_in], axis=1))
    return numbers([arm for counts in handed_in for arm in counts.arms]), joined


def numbers(repeated: Sequence[int]) -> Array:
    return np.array(repeated[:], np.int64)


def checked_rows(table: bytes, rows: int, arms: int, model: RewardModel) -> Array:
    """Unpack a table that ends in the three rows of evidence, after rows of other counts, if it could be true."""
    if len(table) != 8 * rows * arms:
        raise InputError(f"a table of {arms} arms must have {8 * rows * arms} bytes, not {len(table)}")
    unpacked = unpack_rows(table, rows)
    counts, pulls, total, m2 = unpacked[:-2], unpacked[-3], unpacked[-2], unpacked[-1]
    _require_possible(_are_counts(counts.clip(-1, 2 * MAX_HORIZON)).all(), _are_rewards(pulls, total, m2, model).all())
    return unpacked


def _are_counts(counts: Any) -> Any:
    """Of arrays or plain floats. NaN fails every comparison, so this and the next also refuse it."""
    return (abs(counts) <= MAX_HORIZON) & (counts == abs(counts) // 1)


def _are_rewards(pulls: Any, total: Any, m2: Any, model: RewardModel) -> Any:
    half_range = (model.high - model.low) / 2 + 1e-9 * max(abs(model.low), abs(model.high))
    in_range = abs(total - pulls * ((model.low + model.high) / 2)) <= pulls * half_range
    return in_range & (m2 >= 0) & (m2 <= pulls * half_range**2)


def _require_possible(counts: object, rewards: object) -> None:
    if not counts:
        raise InputError("counts must be whole numbers, not negative, and within the limit")
    if not rewards:
        raise InputError("the rewards' sum or spread is not possible for that many pulls within the reward range")


def checked_pulls(counts: Counts, arms: int, model: RewardModel) -> float:
    """The pulls in counts of some of so many arms, if they could be true."""
    named = counts.arms[:]
    if not named and not counts.table:
        return 0
    if len(set(named)) < len(named) or max(named, default=0) >= arms:
        raise InputError("it counts an arm twice, or an unknown arm")
    if len(named) == 1 and len(counts.table) == 24:  # As in most reports, which NumPy would take four times as long on.
        pulls, total, m2 = struct.unpack("<3d", counts.table)
        _require_possible(_are_counts(pulls), _are_rewards(pulls, total, m2, model))
        return float(pulls)
    return float(checked_rows(counts.table, 3, len(named), model)[0].sum())


class EvidenceBuffer:
    """Batches of evidence that the coordinator has not had yet. They are pooled seldom, since that is slow."""

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Evidence]] = []
        # Invariant: the batches before this place hold no pulls of the arm that was last taken.
        self._taken_arm, self._taken_until = -1, 0

    def add(self, arms: Array, batch: Evidence) -> None:
        self._batches.append((arms, Evidence(*np.array(batch.rows))))
        if len(self._batches) > 16:
            self._batches, self._taken_until = [self._pooled()], 0

    def take(self) -> Counts:
        if not self._batches:
            return Counts()
        (arms, evidence), self._batches, self._taken_until = self._pooled(), [], 0
        return pack_counts(arms, evidence) if evidence.pulls.all() else pack_counts(*_pulled(arms, evidence))

    def take_arm(self, arm: int) -> Counts:
        pulls = total = m2 = 0.0
        for arms, batch in self._batches[self._taken_until if arm == self._taken_arm else 0 :]:
            for place in (arms == arm).nonzero()[0].tolist():
                more, added, spread = (row.item(place) for row in batch.rows)
                between = (total / pulls - added / more) ** 2 * pulls * more / (pulls + more) if pulls and more else 0
                pulls, total, m2 = pulls + more, total + added, m2 + spread + between
                batch.pulls[place] = batch.total[place] = batch.m2[place] = 0
        self._taken_arm, self._taken_until = arm, len(self._batches)
        return Counts(arms=[arm], table=struct.pack("<3d", pulls, total, m2))

    def _pooled(self) -> tuple[Array, Evidence]:
        arms, evidence = zip(*self._batches, strict=True)
        if len(arms) == 1 and len(set(arms[0].tolist())) == len(arms[0]):
            return self._batches[0]
        return Evidence.joined(evidence).by_arm(np.concatenate(arms))


def _pulled(arms: Array, evidence: Evidence) -> tuple[Array, Evidence]:
    return arms[evidence.pulls > 0], evidence[evidence.pulls > 0]
