"""How contexts ride in the live model's conditions, tallies and bytes, beside what the plain model keeps there."""

from dataclasses import dataclass, fields, replace

import numpy as np

from brigand.common.errors import InputError
from brigand.common.live.context.encoding import Labels
from brigand.common.live.context.learning.learner import period_of
from brigand.common.live.context.table import NO_ROWS, ROW, RewardsByContext, decode_table
from brigand.common.live.observations import Observations
from brigand.common.live.tally import Tally
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import RewardModel

# Conditions are empty, or two bytes, the plain model's conditions and the context. The two bytes are twice the length
# of the plain model's, plus 1 if there is a context.
_NO_PLAIN_CONDITIONS = (1).to_bytes(2, "little")
# No bytes of the plain model's begin so.
_MARK = b"\xff" * 8


@dataclass(frozen=True)
class ContextTally(Tally):
    by_context: RewardsByContext = NO_ROWS

    def __add__(self, other: Tally) -> Tally:
        return _added(self, other)

    def __radd__(self, other: Tally) -> Tally:
        return _added(other, self)


def _added(first: Tally, second: Tally) -> Tally:
    (first, first_rows), (second, second_rows) = split_tally(first), split_tally(second)
    return joined_tally(first + second, first_rows + second_rows)


_PLAIN_FIELDS = [each.name for each in fields(Tally)]


def joined_tally(plain: Tally, rows: RewardsByContext) -> Tally:
    return ContextTally(**{name: getattr(plain, name) for name in _PLAIN_FIELDS}, by_context=rows) if rows else plain


def split_tally(tally: Tally) -> tuple[Tally, RewardsByContext]:
    if isinstance(tally, ContextTally):
        return Tally(**{name: getattr(tally, name) for name in _PLAIN_FIELDS}), tally.by_context
    return tally, NO_ROWS


def framed(conditions: bytes, *, context: bool) -> bytes:
    """The plain model's conditions, ready for a context to follow or as they will stay."""
    return (2 * len(conditions) + context).to_bytes(2, "little") + conditions if conditions or context else b""


def split_observations(
    observations: Observations, keys: Array, sign: int, window: float, labels: Labels
) -> tuple[Observations, RewardsByContext]:
    """What the plain model is to see, and the rows of those that have a context. `keys` are the arms', by slot."""
    made, rewards, conditions = observations
    offers: dict[bytes, int] = {b"": 0}
    contexts: dict[bytes, int] = {}
    offer_of, context_of = np.zeros(len(conditions), np.int64), np.full(len(conditions), -1)
    if all([each[:2] == _NO_PLAIN_CONDITIONS for each in conditions]):  # noqa: C419  A list is quicker.
        context_of[:] = [contexts.setdefault(each[2:], len(contexts)) for each in conditions]
    else:
        for number, each in enumerate(conditions):
            length, has_context = divmod(int.from_bytes(each[:2], "little"), 2)
            offer_of[number] = offers.setdefault(each[2 : 2 + length], len(offers))
            if has_context:
                context_of[number] = contexts.setdefault(each[2 + length :], len(contexts))
    plain = Observations(
        made._replace(conditions=offer_of[made.conditions]),
        rewards._replace(conditions=offer_of[rewards.conditions]),
        list(offers),
    )
    decisions = len(made.slots) if window else 0
    if not contexts or not decisions + len(rewards.slots):
        return plain, replace(NO_ROWS, labels=labels)

    context, slots, decided = (
        np.concatenate([getattr(made, name)[:decisions], getattr(rewards, name)])
        for name in ("conditions", "slots", "decided")
    )
    rows, scores = np.zeros(len(slots), ROW), sign * rewards.values
    rows["context"], rows["arm"], rows["period"] = context_of[context], keys[slots], period_of(decided, window)
    rows["count"][:decisions], rows["count"][decisions:] = made.counts[:decisions], not window
    rows["rewards"][decisions:], rows["total"][decisions:], rows["squares"][decisions:] = 1, scores, scores**2
    table = RewardsByContext(list(contexts), rows if context_of.min() >= 0 else rows[context_of[context] >= 0], labels)
    if not table.has_valid_contexts():
        raise InputError("a decision's context is malformed")
    table = table.grouped()
    return plain, table if len(table) >= len(contexts) else table.where(np.arange(len(table)))


def join_bytes(own: bytes, plain: bytes) -> bytes:
    """Each from a multiple of 8 bytes, so that views can be compared by words. With none of its own, just `plain`."""
    return b"".join([_MARK, len(own).to_bytes(8, "little"), own, bytes(-len(own) % 8), plain]) if own else plain


def split_bytes(data: bytes) -> tuple[bytes, bytes]:
    if not data.startswith(_MARK):
        return b"", data
    end = 16 + int.from_bytes(data[8:16], "little")
    return data[16:end], data[end + -end % 8 :]


def checked_rows(data: bytes, plain: Tally, model: RewardModel, window: float) -> RewardsByContext:
    """A delta's rows by context, if they could be some of those in its plain tally."""
    table = decode_table(data)
    rows, largest = table.rows, max(-model.low, model.high) * (1 + 1e-9)
    if not (
        rows["count"].sum() <= (plain.decisions if window else plain.rewards)
        and rows["rewards"].sum() <= plain.rewards
        and (np.abs(rows["total"]) <= largest * rows["rewards"]).all()
        and (rows["squares"] <= largest**2 * rows["rewards"]).all()
    ):
        raise InputError("the delta was refused: what it has by context is not possible")
    return table
