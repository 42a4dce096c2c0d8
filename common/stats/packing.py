"""Evidence to and from its packed form, and the checks that packed evidence from outside must pass."""

from collections.abc import Sequence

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
    # NaN fails every comparison, so each of these also refuses it.
    if not ((counts == np.floor(np.abs(counts))) & (counts <= MAX_HORIZON)).all():
        raise InputError("counts must be whole numbers, not negative, and within the limit")
    half_range = (model.high - model.low) / 2 + 1e-9 * max(abs(model.low), abs(model.high))
    in_range = np.abs(total - pulls * ((model.low + model.high) / 2)) <= pulls * half_range
    if not (in_range & (m2 >= 0) & (m2 <= pulls * half_range**2)).all():
        raise InputError("the rewards' sum or spread is not possible for that many pulls within the reward range")
    return unpacked


def checked_pulls(counts: Counts, arms: int, model: RewardModel) -> float:
    """The pulls in counts of some of so many arms, if they could be true."""
    named = counts.arms[:]
    if not named and not counts.table:
        return 0
    if len(set(named)) < len(named) or max(named, default=0) >= arms:
        raise InputError("it counts an arm twice, or an unknown arm")
    return float(checked_rows(counts.table, 3, len(named), model)[0].sum())


class Unsent:
    """Batches of evidence that the coordinator has not had yet."""

    def __init__(self) -> None:
        self._batches: list[tuple[Array, Evidence]] = []

    def add(self, arms: Array, batch: Evidence) -> None:
        self._batches.append((arms, batch))
        if len(self._batches) > 1000:
            self._batches = [self._pooled()]

    def take(self, arm: int | None = None) -> Counts:
        """Those of one arm, or of all."""
        if not self._batches:
            return Counts()
        arms, evidence = self._pooled()
        taken = evidence.pulls > 0 if arm is None else arms == arm
        self._batches = [] if arm is None else [(arms[~taken], evidence[~taken])]
        return pack_counts(arms[taken], evidence[taken])

    def _pooled(self) -> tuple[Array, Evidence]:
        arms, evidence = zip(*self._batches, strict=True)
        if len(arms) == 1 and len(set(arms[0].tolist())) == len(arms[0]):
            return self._batches[0]
        return Evidence.joined(evidence).by_arm(np.concatenate(arms))
