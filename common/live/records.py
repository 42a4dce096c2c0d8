"""The live model's bytes: the view that agents get, and the records that the server stores."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from brigand.common.live.inference.beliefs import MOST_COUPLED, ArmState, Beliefs
from brigand.common.live.inference.changepoints import Hypotheses
from brigand.common.live.inference.level import Level
from brigand.common.live.inference.scales import Scale
from brigand.common.live.tally import UNRESTRICTED, Tally
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import unpack_evidence, unpack_rows

# A view has the likeliest hypothesis of every arm, and all that is known of this many with the most traffic.
VIEWED_ARMS = 64
_MOST_AXES = 4


def pack_arrays(arrays: Sequence[Array]) -> bytes:
    """Little-endian doubles: the number of arrays, the shape of each, padded with -1, and then their contents."""
    shapes = [length for array in arrays for length in (*array.shape, *[-1] * (_MOST_AXES - array.ndim))]
    return np.concatenate([[len(arrays), *shapes], *(array.ravel() for array in arrays)], dtype="<f8").tobytes()


def unpack_arrays(data: bytes) -> list[Array]:
    numbers, arrays = np.frombuffer(data, "<f8").copy(), []
    start = 1 + _MOST_AXES * int(numbers[0])
    for padded in numbers[1:start].reshape(-1, _MOST_AXES).astype(int).tolist():
        shape = [length for length in padded if length >= 0]
        arrays.append(numbers[start : start + math.prod(shape)].reshape(shape))
        start += math.prod(shape)
    return arrays


def beliefs_arrays(beliefs: Beliefs, *, whole: bool) -> list[Array]:
    """Eight arrays, whose bytes for an arm mostly stay the same until it is pulled."""
    arms = np.arange(len(beliefs))
    if not whole and len(arms) > VIEWED_ARMS:
        arms = np.sort(np.argpartition(-beliefs.state[2], VIEWED_ARMS)[:VIEWED_ARMS])
    brief = np.concatenate([beliefs.hypotheses[1:4, :, 0], beliefs.state[:2]])[
        :, : 0 if len(arms) == len(beliefs) else None
    ]
    clock = np.array([beliefs.decisions, beliefs.changed_at, beliefs.unrestricted, beliefs.upsets, beliefs.level.value])
    detail = beliefs.hypotheses[:, arms], beliefs.state[:, arms], beliefs.tallies[:, arms]
    return [clock, beliefs.level.filters, brief.T, arms, *detail, beliefs.pairs]


def beliefs_from(arrays: Sequence[Array], scale: Scale, slots: Array, size: int) -> Beliefs:
    """The inverse of `beliefs_arrays`, with its arm i in `slots[i]` of `size`."""
    clock, filters, brief, arms, hypotheses, state, tallies, pairs = arrays
    beliefs, detailed = Beliefs(scale), slots[arms.astype(np.int64)]
    beliefs.widen(size)
    beliefs.decisions, beliefs.changed_at, beliefs.unrestricted, beliefs.upsets, level = clock.tolist()
    beliefs.level, kept = Level(level, filters), min(hypotheses.shape[2], beliefs.hypotheses.shape[2])
    listed = slots[: len(brief)]
    beliefs.hypotheses[1:4, listed, 0], beliefs.state[:2, listed] = brief.T[:3], brief.T[3:]
    Hypotheses(*beliefs.hypotheses).seen_at[listed, 0], ArmState(*beliefs.state).upsets[:] = brief.T[4], beliefs.upsets
    beliefs.hypotheses[:, detailed, :kept] = hypotheses[:, :, :kept]
    beliefs.hypotheses[0] /= beliefs.hypotheses[0].sum(axis=1, keepdims=True)
    beliefs.state[:, detailed], beliefs.tallies[:, detailed] = state, tallies
    if len(pairs) and size <= MOST_COUPLED:
        beliefs.pairs = np.zeros((size, size))
        beliefs.pairs[np.ix_(slots, slots)] = pairs
    return beliefs


def format_1_keys(records: Mapping[str, bytes]) -> list[str]:
    return [key for key in records if key in ("past", "archive") or key.startswith("bucket/")]


def read_format_1(records: Mapping[str, bytes], window: float) -> tuple[Evidence, Tally, Tally]:
    """The comparable evidence and the plain counts of its archive, and the counts of its recent buckets.

    A bucket was named by its first tick of 600 s, and had enough ticks to make a 24th of the reward window.
    """
    width = 600 * max(math.ceil(window / 24 / 600), 1)
    starts = {key: 600 * int(key.removeprefix("bucket/")) for key in records if key.startswith("bucket/")}
    recent = Tally.joined([_format_1_tally(records[key], start + width / 2) for key, start in starts.items()])
    past = _format_1_tally(records.get("past", b""), min(starts.values(), default=width) - width / 2)
    return unpack_evidence(records.get("archive", b"")), past, recent


def _format_1_tally(record: bytes, time: float) -> Tally:
    decisions, pulls, total, m2 = unpack_rows(record, 4)
    ones, used = np.ones(len(pulls)), decisions + pulls > 0
    table = np.array(
        [time * ones, np.arange(len(pulls)), UNRESTRICTED * ones, decisions, pulls, total, np.sqrt(m2), ones]
    )
    # The extremes were not kept. The means lie within them.
    means = total[pulls > 0] / pulls[pulls > 0]
    return Tally(table[:, used], means.min(initial=np.inf), means.max(initial=-np.inf))
