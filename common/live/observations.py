"""What passes between the live model and the code around it: decisions and rewards in, probabilities out."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from brigand.common.errors import InputError
from brigand.common.spec.tables.text import normalize_name
from brigand.common.stats.evidence import Array


def arm_keys(names: Iterable[str]) -> Array:
    """What stands for arms on the wire, so that processes need not agree on their order."""
    return np.frombuffer(b"".join(hashlib.blake2b(name.encode(), digest_size=8).digest() for name in names), "<u8")


def _normal_names(arms: Sequence[str]) -> dict[str, str]:
    """Each name in its normal Unicode form, unless another arm has that, as release 0.1.0 allowed."""
    taken, normal_names = set(arms), {}
    for name in arms:
        normal = normalize_name(name)
        normal_names[name] = name if normal in taken else normal
        taken.add(normal)
    return normal_names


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


class ArmSlots:
    """Arms are kept in slots, in the order in which this process heard of them, which may not be the definition's.

    An arm's key is that of its normal name, so an Agent need not know how the server spells it.
    """

    def __init__(self) -> None:
        self.names, self.keys = np.empty(0, object), arm_keys([])
        self.slot_of_key: dict[int, int] = {}
        self._slot_of_name: dict[str, int] = {}
        self._slot_of_half_key: dict[int, int] = {}

    def _place(self, arms: Sequence[str], retired: Sequence[int]) -> None:
        normal_names = _normal_names(arms)
        new, names, keys = [name for name in arms if name not in self._slot_of_name], [*self.names], self.keys.tolist()
        for name, key in zip(new, arm_keys(map(normal_names.__getitem__, new)).tolist(), strict=True):
            if (slot := self.slot_of_key.setdefault(key, len(names))) == len(names):
                names.append(name)
                keys.append(key)
            names[slot], self._slot_of_name[name], self._slot_of_half_key[key % 2**32] = name, slot, slot
            if normal_names[name] != name:  # Tokens of format 1 have the key of the name as it is spelled.
                self.slot_of_key[arm_keys([name]).item()] = slot
        self.names, self.keys = np.array(names, object), np.array(keys, "<u8")

        # The slot of each of the definition's arms, and the numbers of those that get traffic.
        self._slots = np.array([self._slot_of_name[name] for name in arms], np.int64)
        self._active = np.delete(np.arange(len(self._slots)), list(retired))
        self._arm_of_name = {arms[arm]: arm for arm in self._active.tolist()}

    @property
    def arms(self) -> list[str]:
        return list(self._arm_of_name)

    def _eligible(self, among: Iterable[str], experiment: str) -> Array:
        arms = set(map(self._arm_of_name.get, among))
        arms.discard(None)
        if not arms:
            raise InputError(f"among must list at least one arm of {experiment} that is not retired")
        numbers = np.fromiter(arms, np.int64, len(arms))
        numbers.sort()
        return numbers
