"""What passes between the live model and the code around it: decisions and rewards in, probabilities out."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from brigand.common.stats.evidence import Array


def arm_keys(names: Iterable[str]) -> Array:
    """What stands for arms on the wire, so that processes need not agree on their order."""
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")


class Policy(NamedTuple):
    """The arms that may be chosen, and the exact chance of each."""

    slots: Array
    probabilities: Array
    # What the model must be told with each decision drawn from this policy, and with its reward.
    conditions: bytes = b""


class Decisions(NamedTuple):
    """Columns of equal length. A row stands for `counts` decisions."""

    decided: Array
    slots: Array
    probabilities: Array
    # Positions in `Observations.conditions`.
    conditions: Array
    counts: Array


class Rewards(NamedTuple):
    """A row for each reward. The first four columns are those of its decision."""

    decided: Array
    slots: Array
    probabilities: Array
    conditions: Array
    rewarded: Array
    values: Array


_REALS, _INTEGERS = np.zeros(0), np.zeros(0, np.int64)
NO_DECISIONS = Decisions(_REALS, _INTEGERS, _REALS, _INTEGERS, _REALS)
NO_REWARDS = Rewards(_REALS, _INTEGERS, _REALS, _INTEGERS, _REALS, _REALS)


class Observations(NamedTuple):
    decisions: Decisions = NO_DECISIONS
    rewards: Rewards = NO_REWARDS
    conditions: Sequence[bytes] = (b"",)
