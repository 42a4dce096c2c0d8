"""Tokens: a decision written out, URL-safe and signed, so that any process can reward it later."""

import base64
import hashlib
import hmac
import struct
from collections.abc import Sequence
from typing import NamedTuple

_FIELDS = struct.Struct("<B?QQQQd")
_FORMAT = 1
_SIGNATURE_CHARS = 24
_LONGEST = 1_000


class TokenPayload(NamedTuple):
    """What a token says. The fields are those of a Claim."""

    experiment: str
    spent: bool  # The decision had been rewarded before its token was made.
    uid: int
    issuer: int
    serial: int
    arm: int
    decided: float


def _signature(body: bytes, key: bytes) -> bytes:
    return hashlib.blake2s(body, key=key, digest_size=_SIGNATURE_CHARS // 2).hexdigest().encode()


def write_token(ticket: TokenPayload, key: bytes) -> str:
    body = base64.urlsafe_b64encode(_FIELDS.pack(_FORMAT, *ticket[1:]) + ticket.experiment.encode()).rstrip(b"=")
    return (body + _signature(body, key)).decode()


def read_token(token: object, keys: Sequence[bytes]) -> TokenPayload | None:
    """None for anything but a token signed with one of these keys."""
    if isinstance(token, str):
        token = token.encode(errors="replace")
    if not isinstance(token, bytes) or len(token) > _LONGEST:
        return None
    body, signature = token[:-_SIGNATURE_CHARS], token[-_SIGNATURE_CHARS:]
    for key in keys:
        if hmac.compare_digest(signature, _signature(body, key)):
            packed = base64.urlsafe_b64decode(body + b"==")
            return TokenPayload(packed[_FIELDS.size :].decode(), *_FIELDS.unpack_from(packed)[1:])
    return None
