"""From single decisions and rewards to a tally, and from a tally to a delta and back."""

import struct
from collections.abc import Sequence
from itertools import repeat

import numpy as np

from brigand.common.errors import InputError
from brigand.common.limits import MAX_HORIZON
from brigand.common.live.inference.delays import MOST_BINS, delay_edges
from brigand.common.live.observations import Observations
from brigand.common.live.tally import (
    FIRST_DELAY,
    RESTRICTED,
    TICK_S,
    UNRESTRICTED,
    Cells,
    Tally,
    factorized,
    root_sum_of_squares,
)
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import RewardModel

# A restricted decision names the likeliest arms that were on offer, each by the low half of its key.
OFFER, MOST_OFFERS = np.dtype([("key", "<u4"), ("chance", "<f2")]), 64
# The bounds of each row of a tally, and which of its arm, rival, decisions and pulls are whole in a cell of a pair too.
_LEAST = np.array([-1e12, 0, FIRST_DELAY - MOST_BINS + 1, 0, 0, -1e115, 0, 0])[:, None]
_MOST = np.array([1e12, np.inf, np.inf, MAX_HORIZON, MAX_HORIZON, 1e115, 1e115, 1 + 1e-9])[:, None]
_ALWAYS_WHOLE = np.array([True, True, False, False])[:, None]


def describe_offer(keys: Array, probabilities: Array) -> bytes:
    if len(keys) > MOST_OFFERS:
        likeliest = np.argpartition(-probabilities, MOST_OFFERS)[:MOST_OFFERS]
        keys, probabilities = keys[likeliest], probabilities[likeliest]
    offer = np.empty(len(keys), OFFER)
    offer["key"], offer["chance"] = keys, probabilities
    return offer.tobytes()


def tally_of(observations: Observations, slot_of_half_key: dict[int, int], window: float) -> Tally:
    made, rewards, offers = observations
    if not len(made.slots) and not len(rewards.slots):
        return Tally.EMPTY
    ticks = np.floor(np.concatenate([made.decided, rewards.decided]) / TICK_S)
    slots = np.concatenate([made.slots, rewards.slots])
    first, arms, kinds = ticks.min(), slots.max() + 1, len(offers)
    codes = (ticks - first).astype(np.int64) * arms + slots
    if kinds > 1:
        codes = codes * kinds + np.concatenate([made.conditions, rewards.conditions])
    # Counting is much quicker than sorting, where the codes are few.
    codes, groups = (np.arange(top), codes) if (top := codes.max() + 1) < 4 * len(codes) + 64 else factorized(codes)

    size, rewarded = len(codes), groups[len(made.slots) :]
    table = np.ones((len(Cells._fields), size))
    cells = Cells(*table)
    cells.time[:], cells.arm[:] = (first + codes // (arms * kinds) + 0.5) * TICK_S, codes // kinds % arms
    cells.rival[:] = UNRESTRICTED
    cells.decisions[:] = np.bincount(groups[: len(made.slots)], made.counts, size)
    cells.pulls[:], cells.total[:] = np.bincount(rewarded, None, size), np.bincount(rewarded, rewards.values, size)
    means = cells.total / np.maximum(cells.pulls, 1)
    cells.scatter[:] = root_sum_of_squares(rewarded, rewards.values - means[rewarded], size)
    used = cells.decisions + cells.pulls > 0
    tally = Tally(table[:, used], rewards.values.min(initial=np.inf), rewards.values.max(initial=-np.inf))
    if any(offers):
        tally = _with_pairs(tally, (codes % kinds)[used], offers, slot_of_half_key)
    if window and len(rewarded):
        bins = delay_edges(window)[1:-1].searchsorted(rewards.rewarded - rewards.decided)
        codes, counts = np.unique(rewards.slots * MOST_BINS + bins, return_counts=True)
        delays = np.zeros((len(table), len(codes)))
        delays[1], delays[2], delays[4] = codes // MOST_BINS, FIRST_DELAY - codes % MOST_BINS, counts
        tally = Tally.joined([tally, Tally(delays)])
    return tally


def _with_pairs(tally: Tally, kinds: Array, offers: Sequence[bytes], slot_of_half_key: dict[int, int]) -> Tally:
    """Count each restricted cell again for each of its rivals, weighted by that rival's chance."""
    sizes, spare = np.divmod([len(offer) for offer in offers], OFFER.itemsize)
    if spare.any() or sizes.max() > MOST_OFFERS:
        raise InputError("a decision's conditions are malformed")
    entries = np.frombuffer(b"".join(offers), OFFER)
    slots = np.fromiter(map(slot_of_half_key.get, entries["key"].tolist(), repeat(-1)), np.int64, len(entries))
    cell = np.arange(len(tally)).repeat(sizes[kinds])
    entry = np.arange(len(cell)) + (sizes.cumsum()[kinds] - sizes[kinds].cumsum())[cell]
    rivals, chances = slots[entry], entries["chance"][entry].astype(float)

    # An arm that was too unlikely to be named is not counted as its rivals' rival, and so must not count them either.
    itself = rivals == tally.cells.arm[cell]
    tally.cells.rival[cell[itself]] = RESTRICTED
    kept = ~itself & (rivals >= 0) & (chances > 0) & (chances <= 1) & (tally.cells.rival[cell] == RESTRICTED)
    pairs, chances = tally.table.take(cell[kept], axis=1), chances[kept]
    pairs[2], pairs[7] = rivals[kept], chances
    pairs[3:6] *= chances
    pairs[6] *= np.sqrt(chances)
    both = Tally.joined([tally, Tally(pairs)])
    return both.merged(both.cells.time)


def encode_tally(tally: Tally, keys: Array) -> bytes:
    """The number of arms, their keys, the extremes of the rewards, and the table with those arms numbered from 0."""
    if not len(tally):
        return b""
    tally, named = tally.merged(tally.cells.time), np.zeros(len(keys), bool)
    named[tally.cells.arm.astype(np.int64)] = named[tally.cells.rival[tally.cells.rival >= 0].astype(np.int64)] = True
    table = tally.renumbered(named.cumsum() - 1).table
    head = np.concatenate([np.array([named.sum()], "<u8"), keys[named]], dtype="<u8")
    return head.tobytes() + np.concatenate([[tally.low, tally.high], table.ravel()], dtype="<f8").tobytes()


def decode_tally(data: bytes, slot_of_key: dict[int, int], model: RewardModel) -> Tally:
    """The inverse of `encode_tally`, for bytes that may come from anywhere."""
    return decode_tallies([data], slot_of_key, model)[0] if data else Tally.EMPTY


def decode_tallies(deltas: Sequence[bytes], slot_of_key: dict[int, int], model: RewardModel) -> tuple[Tally, Array]:
    """All their cells, and the delta of each. Checking many at once takes little longer than checking one."""
    slots, tables, heads = list[int](), [], []
    try:
        for data in deltas:
            arms = int.from_bytes(data[:8], "little")
            *keys, low, high = struct.unpack_from(f"<{arms}Q2d", data, 8)
            tables.append(np.frombuffer(data, "<f8", -1, 24 + 8 * arms).reshape(len(Cells._fields), -1))
            heads.append((len(slots), arms, low, high))
            slots += [slot_of_key[key] for key in keys]
    except KeyError:
        raise InputError("the delta was refused: it counts an unknown arm") from None
    except (ValueError, struct.error):
        raise InputError("the delta was refused: it is malformed") from None
    delta_of_cell = np.arange(len(tables)).repeat([table.shape[1] for table in tables])
    table, (first_slot, named, lows, highs) = np.concatenate(tables, axis=1), np.array(heads).T[:, delta_of_cell]
    _check(table, named, lows, highs, model)
    table[1:3] += first_slot * (table[1:3] >= 0)
    tally = Tally(table, float(lows.min(initial=np.inf)), float(highs.max(initial=-np.inf)))
    return tally.renumbered(np.array(slots, np.int64)), delta_of_cell


def _check(table: Array, arms: Array, low: Array, high: Array, model: RewardModel) -> None:
    """`arms`, `low` and `high` are those of each cell's delta. NaN fails every comparison, so it is refused too."""
    cells = Cells(*table)
    within = ((table >= _LEAST) & (table <= _MOST)).all() and (table[1:3] < arms).all()
    if not within or (table[1:5] != np.floor(table[1:5])).any(where=_ALWAYS_WHOLE | (cells.rival < 0)):
        raise InputError("the delta was refused: counts must be whole numbers, not negative, and within the limit")
    pulls = cells.pulls * (cells.rival > FIRST_DELAY)
    low, high = np.where((pulls == 0) & (low == np.inf) & (high == -np.inf), model.low, [low, high])
    if ((model.low <= low) & (low <= high) & (high <= model.high)).all():
        reach = (high - low) / 2 + 1e-9 * np.maximum(-low, high) + 1e-300
        off_centre = np.abs(cells.total - pulls * ((low + high) / 2))
        if ((off_centre <= pulls * reach) & (cells.scatter <= np.sqrt(pulls) * reach)).all():
            return
    raise InputError("the delta was refused: the rewards' sum or spread is not possible within the reward range")
