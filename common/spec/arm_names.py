"""The name under which an arm that is given as a Python value is stored and shown."""

from enum import Enum
from numbers import Number

from brigand.common.errors import InputError


def name_of(arm: object) -> str:
    if isinstance(arm, str):
        return str.__str__(arm)  # The text itself, whatever a subclass prints.
    if isinstance(arm, Enum):
        return arm.name or str(arm.value)
    if isinstance(arm, Number):
        return str(arm)
    raise InputError(f"an arm must be a string, a number or an Enum member, not {arm!r:.80}")
