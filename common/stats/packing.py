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


def pooled_counts(handed_in: list[Counts]) -> tuple[Array, Evidence]:
    """The arms that appear in any of these counts, and the evidence for each from all of them."""
    joined = Evidence(*np.concatenate([unpack_rows(counts.table, 3) for counts in handed_in], axis=1))
    return joined.by_arm(numbers([arm for counts in handed_in for arm in counts.arms]))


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
