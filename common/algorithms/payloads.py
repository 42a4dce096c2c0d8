"""An algorithm's reports, messages and state as bytes: protobuf for one that names a type, else MessagePack.

Nothing that is decoded can run.
"""

from typing import Any

import msgpack
import numpy as np
from google.protobuf.message import DecodeError, Message

from brigand.common.errors import InputError
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import pack_rows, unpack_evidence

_ARRAY, _EVIDENCE = 1, 2
# Booleans, whole numbers and floats.
_ARRAY_KINDS = "biuf"


def encode(value: Any) -> bytes:
    if value is None:
        return b""
    return value.SerializeToString() if isinstance(value, Message) else bytes(msgpack.packb(value, default=_extended))


def decode(payload: bytes, kind: type[Message] | None = None) -> Any:
    try:
        if kind:
            return kind.FromString(payload)
        return msgpack.unpackb(payload, ext_hook=_restored, strict_map_key=False) if payload else None
    except (DecodeError, ValueError, TypeError):
        raise InputError("a payload could not be decoded") from None


def _extended(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray) and value.dtype.kind in _ARRAY_KINDS:
        return msgpack.ExtType(_ARRAY, msgpack.packb([value.dtype.str, value.shape, value.tobytes()]))
    if isinstance(value, Evidence):
        return msgpack.ExtType(_EVIDENCE, pack_rows(value.rows))
    raise TypeError(
        f"a {type(value).__name__} cannot be sent or stored; use numbers, text, lists, dicts, NumPy arrays or Evidence"
    )


def _restored(code: int, packed: bytes) -> Any:
    if code == _EVIDENCE:
        return unpack_evidence(packed)
    kind, shape, cells = msgpack.unpackb(packed)
    if np.dtype(kind).kind not in _ARRAY_KINDS:
        raise ValueError(kind)
    return np.frombuffer(cells, kind).reshape(shape).copy()
