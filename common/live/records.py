"""The live model's bytes: the view that agents get, and the records that the server stores."""

import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from brigand.common.live.history import History
from brigand.common.live.inference.baseline import SharedBaseline
from brigand.common.live.inference.beliefs import MOST_COUPLED, ArmState, Beliefs
from brigand.common.live.inference.changepoints import Hypotheses
from brigand.common.live.inference.delays import Delays
from brigand.common.live.inference.head_to_head import HeadToHead
from brigand.common.live.inference.scales import Scale, scale_for
from brigand.common.live.inference.tracker import ChangeTracker
from brigand.common.live.tally import UNRESTRICTED, Tally, stretch_of
from brigand.common.live.tallying import encode_tally
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import unpack_evidence, unpack_rows
from brigand.common.stats.reward_models import RewardModel

# A view has the likeliest hypothesis of every arm, and all that is known of this many with the most traffic.
VIEWED_ARMS = 64
SNAPSHOT, JOURNAL = "model", "model/journal"
# A snapshot begins with this. Any change to what it holds, or to the rows of a tally, needs another and a migration.
FORMAT = 2
# A snapshot is stored this often, or less for very many arms.
SNAPSHOT_S, ARMS_PER_SECOND = 60.0, 200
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


def _beliefs_arrays(beliefs: Beliefs, *, whole: bool) -> list[Array]:
    """Eight arrays, whose bytes for an arm mostly stay the same until it is pulled."""
    arms = np.arange(len(beliefs))
    if not whole and len(arms) > VIEWED_ARMS:
        arms = np.sort(np.argpartition(-beliefs.state[2], VIEWED_ARMS)[:VIEWED_ARMS])
    brief = np.concatenate([beliefs.hypotheses[1:4, 0], beliefs.state[:2]])[
        :, : 0 if len(arms) == len(beliefs) else None
    ]
    clock = np.array([beliefs.decisions, beliefs.changed_at, beliefs.unrestricted, beliefs.upsets, beliefs.level.value])
    hypotheses, counts, pairs = beliefs.hypotheses[..., arms], beliefs.change_counts[..., arms], beliefs.pairs
    if not whole:
        _round_alternatives(Hypotheses(*hypotheses[:, 1:]), beliefs.scale, beliefs.present.noise[arms])
        counts, pairs = _rounded(counts, counts), _rounded(pairs, pairs)
    return [clock, beliefs.level.filters, brief.T, arms, hypotheses.mT, beliefs.state[:, arms], counts.mT, pairs]


def _rounded(values: Array, size: Array) -> Array:
    """To within a 128th of `size`, on a grid that seldom moves. Where that is 0 or far too fine, they stay."""
    grid = np.ldexp(1.0, np.maximum(np.frexp(size)[1] - 7, np.frexp(values)[1] - 53).clip(-1000))
    return np.where(size > 0, np.round(values / grid) * grid, values)


def _round_alternatives(rows: Hypotheses, scale: Scale, noise: Array) -> None:
    """In place, and far within their own errors. Most then stay the same from view to view, and the rest compress."""
    error = 1 / np.sqrt(rows.worth * scale.information(rows.mean, noise) + 1e-300)
    # A rate must not reach an end of its range.
    room = np.minimum(np.abs(rows.mean), np.abs(1 - rows.mean))
    rows.mean[:] = _rounded(rows.mean, np.minimum(error * scale.slope(rows.mean), room))
    rows.seen_at[:], rows.before[:] = _rounded(rows.seen_at, error), _rounded(rows.before, rows.before_width)
    for row in (rows.chance, rows.worth, rows.m2, rows.paired, rows.before_width):
        row[:] = _rounded(row, row)


def _beliefs_from(arrays: Sequence[Array], scale: Scale, slots: Array, size: int) -> Beliefs:
    """The inverse of `_beliefs_arrays`, with its arm i in `slots[i]` of `size`."""
    clock, filters, brief, arms, hypotheses, state, change_counts, pairs = arrays
    beliefs, detailed = Beliefs(scale), slots[arms.astype(np.int64)]
    beliefs.widen(size)
    beliefs.decisions, beliefs.changed_at, beliefs.unrestricted, beliefs.upsets, level = clock.tolist()
    beliefs.level, kept = SharedBaseline(level, filters), min(hypotheses.shape[2], beliefs.hypotheses.shape[1])
    listed = slots[: len(brief)]
    beliefs.hypotheses[1:4, 0, listed], beliefs.state[:2, listed] = brief.T[:3], brief.T[3:]
    Hypotheses(*beliefs.hypotheses).seen_at[0, listed], ArmState(*beliefs.state).upsets[:] = brief.T[4], beliefs.upsets
    beliefs.hypotheses[:, :kept, detailed] = hypotheses.mT[:, :kept]
    beliefs.hypotheses[0] /= beliefs.hypotheses[0].sum(axis=0)
    beliefs.state[:, detailed], beliefs.change_counts[..., detailed] = state, change_counts.mT
    if len(pairs) and size <= MOST_COUPLED:
        beliefs.pairs = np.zeros((size, size))
        beliefs.pairs[np.ix_(slots, slots)] = pairs
    return beliefs


def pack_view(tracker: ChangeTracker, history: History) -> bytes:
    masses = tracker.delays.masses if tracker.delays else np.zeros((0, 0))
    masses = masses if len(masses) <= VIEWED_ARMS else masses.mean(axis=0, keepdims=True)
    head = np.array([history.low, history.high, *history.sums])
    return pack_arrays([head, masses, *_beliefs_arrays(tracker.beliefs, whole=False)])


def unpack_view(
    view: bytes, model: RewardModel, window: float, slots: Array, size: int
) -> tuple[ChangeTracker, History, Array]:
    """A tracker to go on from, an empty history, and the sums of the fleet's. The view's arm i goes in `slots[i]`."""
    head, masses, *arrays = unpack_arrays(view)
    low, high = head[:2].tolist()
    tracker = ChangeTracker(scale_for(model, window, low, high), window)
    tracker.beliefs = tracker.settled = _beliefs_from(arrays, tracker.settled.scale, slots, size)
    tracker.settled.head_to_head = HeadToHead.empty(size)  # Only the server's results need it.
    if window:
        by_slot = np.tile(masses.mean(axis=0), (size, 1))
        by_slot[slots[: len(masses)]] = masses
        tracker.delays = Delays(window, by_slot, low, high)
    return tracker, History(Tally(Tally.EMPTY.table, low, high)), head[2:]


def pack_snapshot(tracker: ChangeTracker, history: Tally, keys: Array, now: float) -> bytes:
    arrays = [np.array([FORMAT, now, history.low, history.high]), keys.view("<f8"), history.table, tracker.open.table]
    arrays += [tracker.settled_lift, tracker.settled.changes, *_beliefs_arrays(tracker.settled, whole=True)]
    arrays += [tracker.settled.head_to_head.leaders, tracker.settled.head_to_head.sums]
    return pack_arrays(arrays)


def unpack_snapshot(snapshot: bytes, tracker: ChangeTracker, slot_of_key: dict[int, int]) -> tuple[History, float]:
    """Restores the tracker, and returns the history and the snapshot's time."""
    head, keys, history, still_open, lift, changes, *arrays = unpack_arrays(snapshot)
    _, now, low, high = head.tolist()
    slots = np.array([slot_of_key[key] for key in keys.view("<u8").tolist()], np.int64)
    scale = scale_for(tracker.settled.scale.model, tracker.window, low, high)
    tracker.beliefs = tracker.settled = _beliefs_from(arrays[:8], scale, slots, len(tracker.settled))
    tracker.settled.head_to_head.restore(slots[arrays[8].astype(np.int64)], slots, arrays[9])
    changes[:, 0] = slots[changes[:, 0].astype(np.int64)]
    tracker.settled.changes, tracker.open = changes, Tally(still_open, low, high).renumbered(slots)
    if lift.size and tracker.control >= 0:
        tracker.settled_lift[..., slots] = lift
        tracker.lift = tracker.settled_lift
    return History(Tally(history, low, high).renumbered(slots)), now


class Journal:
    """Decides what to store: now and then a snapshot, and in between the sum of what has been added since.

    Invariant: the stored snapshot and `_stored` and `_unstored` together hold all that was ever added.
    """

    def __init__(self, stored: Tally = Tally.EMPTY, stored_at: float = -math.inf, obsolete: Sequence[str] = ()) -> None:
        self._stored, self._unstored, self._stored_at = stored, Tally.EMPTY, stored_at
        self._obsolete, self._changed = obsolete, bool(obsolete)

    def add(self, tally: Tally) -> None:
        self._changed = True
        if self._stored_at > -math.inf:
            self._unstored += tally

    def outdate(self) -> None:
        """Store a snapshot next, as after a change, which the journal's sums might not show again."""
        self._changed, self._stored_at = True, -math.inf

    def take_changes(
        self, snapshot: Callable[[], Mapping[str, bytes]], keys: Array, now: float
    ) -> dict[str, bytes | None]:
        if not self._changed:
            return {}
        since, obsolete = Tally.joined([self._stored, self._unstored]), self._obsolete
        self._unstored, self._obsolete, self._changed = Tally.EMPTY, (), False
        if abs(now - self._stored_at) < max(SNAPSHOT_S, len(keys) / ARMS_PER_SECOND):
            self._stored = since.merged(stretch_of(since.cells.time, now, 1))
            return {JOURNAL: encode_tally(self._stored, keys)}
        self._stored, self._stored_at = Tally.EMPTY, now
        return {**dict.fromkeys([*obsolete, JOURNAL]), **snapshot()}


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
