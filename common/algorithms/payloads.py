"""An algorithm's reports and messages as bytes. Nothing that is decoded can run."""

from typing import Any

from google.protobuf.message import DecodeError, Message

from brigand.common.errors import InputError


def encode(value: Any) -> bytes:
    return b"" if value is None else bytes(value.SerializeToString())


def decode(payload: bytes, kind: type[Message] | None) -> Any:
    try:
        return kind.FromString(payload) if kind else None
    except DecodeError:
        raise InputError("a payload could not be decoded") from None
