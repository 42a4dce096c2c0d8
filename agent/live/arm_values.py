"""An Agent's own list of arms: the values that `choose` returns, and the names that the experiment has for them."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from brigand.common.errors import InputError
from brigand.common.spec.arm_names import name_of
from brigand.common.spec.tables.text import normalize_name
from brigand.proto.live_pb2 import Terms


class ArmValues:
    """With no values, an Agent has no list, and takes all the experiment's arms by their names."""

    def __init__(self, values: Sequence[Any] = ()) -> None:
        self._value_of = {normalize_name(name_of(value)): value for value in values}
        if len(self._value_of) < len(values) or len(set(values)) < len(values):
            raise InputError("two of the arms are the same, or differ only in Unicode form; list each once")
        self.by_slot = np.empty(0, object)
        self._name_of: dict[Any, str] = {}

    def left_out(self, terms: Terms) -> list[int]:
        """The arms that came only from other Agents' lists."""
        if not self._value_of:
            return []
        return [arm for arm in terms.from_agents if normalize_name(terms.definition.arms[arm]) not in self._value_of]

    def follow(self, names_by_slot: Iterable[str], listed: Iterable[str]) -> None:
        self.by_slot = np.fromiter(map(self.value, names_by_slot), object)
        self._name_of = {form: name for name in listed for form in (normalize_name(name), self.value(name))}
        self._name_of |= {name: name for name in listed}

    def value(self, name: str) -> Any:
        return self._value_of.get(normalize_name(name), name)

    def name(self, arm: Any) -> str | None:
        """The experiment's name for an arm that is given in any way. None if it has no such arm."""
        with suppress(TypeError, InputError):
            return self._name_of.get(arm) or self._name_of.get(normalize_name(name_of(arm)))
        return None

    def names(self, arms: Sequence[Any]) -> list[str]:
        try:
            return [self._name_of[arm] for arm in arms]
        except (KeyError, TypeError):
            return [name for arm in arms if (name := self.name(arm))]
