"""Files that only their owner can read, and that are never seen half written."""

import fcntl
import os
import tempfile
from pathlib import Path


def write_private(path: Path, content: bytes, *, durable: bool = True, dated: float | None = None) -> None:
    """With mode 0600, and whole or not at all. A file that is already right is left, so a full disk is no obstacle."""
    if not dated and path.exists() and path.read_bytes() == content:
        return
    descriptor, name = tempfile.mkstemp(dir=path.parent, prefix=".")
    draft = Path(name)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(content)
        if dated:
            os.utime(draft, (dated, dated))
        if durable:
            _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if durable:
        _sync(path.parent)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
        if hasattr(fcntl, "F_FULLFSYNC"):  # On macOS, fsync leaves the data in the drive's cache.
            fcntl.fcntl(descriptor, fcntl.F_FULLFSYNC)
    finally:
        os.close(descriptor)
