"""Tokens: a decision written out, URL-safe and signed, so that any process can reward it later.

    token = base64url(header, experiment, NUL, tail), then a keyed BLAKE2s of that text, in hexadecimal
    tail  = the probability; or, if there are conditions, the probability and the conditions, padded and encrypted

Format 1 ends at the experiment's name. An arm's key is the 8-byte BLAKE2b hash of its name: see ArmSlots.
"""

import math
import re
import struct
from binascii import a2b_base64, b2a_base64
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2s, shake_256
from hmac import compare_digest

import numpy as np

from brigand.common.live.observations import Observations, Rewards
from brigand.common.stats.evidence import Array
from brigand.proto.live_pb2 import SigningKey

FORMAT = 2
MAX_TOKEN_CHARS = 4_000
# The format; whether the decision was rewarded before its token was made; Definition.uid, or 0 if the deciding process
# had not yet heard from the server; the issuer and the serial, which name the decision; the arm's key; the time.
HEADER = struct.Struct("<B?QQQQd")
PROBABILITY, OUTCOME = struct.Struct("<d"), struct.Struct("<dd")
# A header, the probability, and an outcome: the reward's time and value.
REWARD_FIELDS = struct.Struct(HEADER.format + "ddd")
REWARD_ROW = np.dtype(
    [("format", "u1"), ("spent", "?")]
    + [(name, "<u8") for name in ("uid", "issuer", "serial", "arm")]
    + [(name, "<f8") for name in ("decided", "probability", "rewarded", "value")]
)
# Conditions are padded to a multiple of this, so that a token's length says next to nothing about them.
PADDING_BYTES = 32
# How long after a key was replaced an Agent that has not heard of it may still be signing with it.
SIGNING_LAG_S = 3_600

_SIGNATURE_CHARS, _HEADER_BYTES, _PLAIN_TAIL = 24, HEADER.size, PROBABILITY.size
_FORMAT_1_MARK = "Q"  # The second character, as base64 writes a first byte of 1.
_SHAPE = re.compile(rf"(A[Qg][\w-]{{56,{MAX_TOKEN_CHARS}}})[0-9a-f]{{{_SIGNATURE_CHARS}}}", re.ASCII)
_TO_URL, _FROM_URL = bytes.maketrans(b"+/", b"-_"), bytes.maketrans(b"-_", b"+/")

# The experiment's name, the header followed by the probability, and the conditions.
TokenPayload = tuple[str, bytes, bytes]


class TokenKey:
    def __init__(self, key: SigningKey) -> None:
        self.secret = secret = key.secret
        self.retired_at = key.retired_at or math.inf
        # Each format is signed apart, so that a release refuses the formats that came after it.
        self._format_1 = blake2s(key=secret, digest_size=_SIGNATURE_CHARS // 2)
        self._format_2 = blake2s(key=secret, digest_size=_SIGNATURE_CHARS // 2, person=b"format 2")

    def write(self, experiment: bytes, header: bytes, tail: bytes) -> str:
        """`tail` is the probability, followed by the conditions."""
        if len(tail) > _PLAIN_TAIL:
            tail = self._crypt(header, tail + b"\x80" + bytes(-(len(tail) + 1) % PADDING_BYTES))
        text = b2a_base64(b"".join((header, experiment, b"\0", tail))).translate(_TO_URL, b"=\n")
        signature = self._format_2.copy()
        signature.update(text)
        return text.decode() + signature.hexdigest()

    def read(self, token: str) -> TokenPayload | None:
        """None unless this key signed the token, which is ASCII."""
        text = token[:-_SIGNATURE_CHARS].encode()
        signature = (self._format_1 if token[1] == _FORMAT_1_MARK else self._format_2).copy()
        signature.update(text)
        if not compare_digest(signature.hexdigest(), token[-_SIGNATURE_CHARS:]):
            return None
        header, experiment, tail = _unpacked(text)
        if len(tail) <= _PLAIN_TAIL:
            return experiment.decode(), header + (tail or PROBABILITY.pack(1)), b""
        tail = self._crypt(header, tail).rstrip(b"\0")[:-1]
        return experiment.decode(), header + tail[:_PLAIN_TAIL], tail[_PLAIN_TAIL:]

    def _crypt(self, header: bytes, text: bytes) -> bytes:
        """SHAKE as a stream cipher. The header is the nonce: no two decisions have the same."""
        stream = shake_256(self.secret + header).digest(len(text))
        return (int.from_bytes(text) ^ int.from_bytes(stream)).to_bytes(len(text))


class KeyRing:
    """`keys[0]` signs. A key that was replaced is honoured for as long as a token of the experiment lives."""

    def __init__(self, experiment: str) -> None:
        self._experiment, self._lifetime = experiment, math.inf
        self.keys: list[TokenKey] = []

    def replace(self, keys: Iterable[SigningKey], lifetime: float) -> None:
        self.keys, self._lifetime = [TokenKey(key) for key in keys if key.secret], lifetime

    def read(self, token: object, now: float) -> TokenPayload | None:
        if isinstance(token, str) and _SIGNATURE_CHARS < len(token) <= MAX_TOKEN_CHARS and token.isascii():
            for key in self.keys:
                if payload := key.read(token):
                    if now <= key.retired_at:
                        return payload
                    if payload[0] == self._experiment:
                        return payload if now <= key.retired_at + self._lifetime else None
                    # Only the server knows how long another experiment's tokens live, and goes by their dates.
                    return payload if HEADER.unpack_from(payload[1])[-1] <= key.retired_at + SIGNING_LAG_S else None
        return None


def experiment_of(token: object) -> str | None:
    """The experiment that a token names, whoever signed it. None for what is no token."""
    if not (isinstance(token, str) and (shape := _SHAPE.fullmatch(token))):
        return None
    try:
        return _unpacked(shape[1].encode())[1].decode()
    except ValueError:
        return None


def _unpacked(text: bytes) -> tuple[bytes, bytes, bytes]:
    packed = a2b_base64(text.translate(_FROM_URL) + b"==")
    experiment, _, tail = packed[_HEADER_BYTES:].partition(b"\0")
    return packed[:_HEADER_BYTES], experiment, tail


def split_rows(rows: Sequence[bytes], fields: np.dtype[np.void], conditions: dict[bytes, int]) -> tuple[Array, Array]:
    """Rows of `fields` followed by conditions, as a table and each row's number in `conditions`, which is added to."""
    joined, size = b"".join(rows), fields.itemsize
    if len(joined) == size * len(rows):
        return np.frombuffer(joined, fields), np.full(len(rows), conditions.setdefault(b"", len(conditions)))
    distinct = {row: number for number, row in enumerate(dict.fromkeys(rows))}
    which = np.fromiter(map(distinct.__getitem__, rows), np.int64, len(rows))
    table = np.frombuffer(b"".join([row[:size] for row in distinct]), fields)
    return table[which], np.array([conditions.setdefault(row[size:], len(conditions)) for row in distinct])[which]


def observed(rows: Sequence[bytes], slot_of_key: Mapping[int, int]) -> Observations:
    """Token rewards, as a model takes them. Their arms must be known."""
    conditions: dict[bytes, int] = {}
    table, numbers = split_rows(rows, REWARD_ROW, conditions)
    slots = np.fromiter(map(slot_of_key.__getitem__, table["arm"].tolist()), np.int64, len(rows))
    rewards = Rewards(table["decided"], slots, table["probability"], numbers, table["rewarded"], table["value"])
    return Observations(rewards=rewards, conditions=list(conditions))
