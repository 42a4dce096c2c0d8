"""A user's context as bytes that mean the same in every process, with no schema to agree on.

An encoded context is a run of entries, each a feature's code and a value. The code is a hash of the feature's name, odd
for a category and even for a number. A category's value is a hash of its name and text, so no text is in the bytes.
"""

import hashlib
import struct
from collections.abc import Iterable, Mapping
from decimal import Decimal
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from brigand.common.errors import InputError

MAX_FEATURES = 100
MAX_FEATURE_NAME_CHARS = 100
MAX_VALUE_CHARS = 10_000
MAX_NUMBER = 1e100
_LEAST = -MAX_NUMBER
MAX_CONTEXT_ARMS = 200
# A longer list of eligible arms is one entry for the whole list, so that a token still fits in a cookie.
MAX_LISTED_ARMS = 32

ENTRY = np.dtype([("feature", "<u4"), ("value", "<f8")])
MAX_CONTEXT_BYTES = (MAX_FEATURES + MAX_LISTED_ARMS) * ENTRY.itemsize
# No name hashes to a code below the last of these. The first is that of a category: an arm that may be chosen.
ELIGIBLE, FIRST_CODE = 1, 4

MOST_REMEMBERED, LABEL_CHARS = 16_384, 100

Scalar = str | bool | float | None
# A code, then its value, and so on.
Entries = list[Any]
# The text of features and of common values, by their hashes.
Labels = dict[int, str]


class Encoder:
    """Checks and encodes contexts, and remembers in bounded memory what their hashes stand for."""

    def __init__(self) -> None:
        self._codes: dict[str, int] = {}
        self._hashes: dict[tuple[int, str], int] = {}
        self._texts: Labels = {}

    def entries(self, context: Mapping[str, Scalar]) -> Entries:
        if type(context) is not dict and not isinstance(context, Mapping):
            raise InputError(f"context must be a dict of features, not {context!r:.80}")
        if len(context) > MAX_FEATURES:
            raise InputError(f"a context may have {MAX_FEATURES} features, not {len(context):,}")
        entries: Entries = []
        codes = self._codes
        for name, value in context.items():
            code = codes.get(name) or self._code(name)
            if (type(value) is float or type(value) is int) and _LEAST < value < MAX_NUMBER:
                entries += code, value
            elif isinstance(value, str):
                entries += code + 1, self._hashes.get((code, value)) or self._hash(code, name, value)
            elif isinstance(value, bool | np.bool_):
                text = "true" if value else "false"
                entries += code + 1, self._hashes.get((code, text)) or self._hash(code, name, text)
            elif value is not None:
                entries += code, _number(name, value)
        return entries

    def labels(self, hashes: Iterable[int]) -> Labels:
        texts = self._texts
        return {code: text for code in hashes if (text := texts.get(code)) is not None}

    def _code(self, name: object) -> int:
        if not isinstance(name, str) or len(name) > MAX_FEATURE_NAME_CHARS:
            raise InputError(
                f"a feature's name must be a string of at most {MAX_FEATURE_NAME_CHARS} characters, not {name!r:.80}"
            )
        self._make_room()
        code = self._codes[name] = max(_digest(name, 4) & ~1, FIRST_CODE)
        self._texts[code] = self._texts[code + 1] = _label(name)
        return code

    def _hash(self, code: int, name: str, text: str) -> int:
        if len(text) > MAX_VALUE_CHARS:
            raise InputError(f"the feature {name!r} has {len(text):,} characters; the limit is {MAX_VALUE_CHARS:,}")
        self._make_room()
        # Above every feature's code, and exact as a float.
        hashed = 2**48 + _digest(f"{code}={text}", 6)
        self._texts[hashed] = _label(text)
        if len(text) <= LABEL_CHARS:
            self._hashes[code, text] = hashed
        return hashed

    def _make_room(self) -> None:
        if len(self._texts) >= MOST_REMEMBERED:
            for memory in self._codes, self._hashes, self._texts:
                memory.clear()


def eligible_value(arm: int) -> int:
    return 2**52 + (arm >> 12)


def eligible_entries(arms: list[int]) -> Entries:
    """For the keys of the arms that may be chosen."""
    listed = arms if len(arms) <= MAX_LISTED_ARMS else [sum(arms) % 2**64]
    return [each for arm in listed for each in (ELIGIBLE, eligible_value(arm))]


def pack(entries: Entries) -> bytes:
    return _layout(len(entries)).pack(*entries)


def unpack(context: bytes) -> Entries:
    return list(_layout(2 * len(context) // ENTRY.itemsize).unpack(context))


@cache
def _layout(length: int) -> struct.Struct:
    return struct.Struct("<" + "Id" * (length // 2))


def _number(name: str, value: object) -> float:
    if not isinstance(value, Real | Decimal):
        raise InputError(f"the feature {name!r} must be a string, a boolean, a number or None, not {value!r:.80}")
    try:
        number = float(value)
    except (ArithmeticError, ValueError, TypeError):
        number = np.nan
    if not -MAX_NUMBER < number < MAX_NUMBER:
        raise InputError(
            f"the feature {name!r} must be a finite number below {MAX_NUMBER:g}, not {number}; "
            "give None, or leave it out, where it is not known"
        )
    return number


def _digest(text: str, size: int) -> int:
    return int.from_bytes(hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=size).digest())


def _label(text: str) -> str:
    return text[:LABEL_CHARS].encode(errors="replace").decode()
