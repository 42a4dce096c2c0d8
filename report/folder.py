"""A report's folder. It lists the files that were written to it, so that no file of the user's is ever replaced."""

import hashlib
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from brigand.common.errors import InputError

PAGE = "report.html"
TABLES = ("summary", "arms", "rounds", "agents", "holdings", "tasks", "runs", "curves")
_NAMES = (PAGE, *(f"{table}.{kind}" for table in TABLES for kind in ("csv", "json")))
_DIGESTS = ".report-digests"


def _digest(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()


def prepare_folder(folder: str | os.PathLike[str]) -> list[Path]:
    """Make the folder and try it, so that a long run has somewhere to write. Returns an earlier report's files."""
    try:
        Path(folder).mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        ours = Path(folder, _DIGESTS).read_text().split() if Path(folder, _DIGESTS).exists() else []
        found = [path for name in _NAMES if (path := Path(folder, name)).exists()]
        for path in found:
            if _digest(path.read_bytes()) not in ours:
                raise InputError(f"a report in {folder} would replace your {path.name}; move it, or use another folder")
    except OSError as error:
        why = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise InputError(f"cannot write a report in {folder}: {why}") from None
    return found


def replace_report(folder: str | os.PathLike[str], texts: Mapping[str, str]) -> None:
    for earlier in prepare_folder(folder):
        earlier.unlink()
    contents = {name: text.encode() for name, text in texts.items()}
    Path(folder, _DIGESTS).write_text("".join(f"{_digest(content)}\n" for content in contents.values()))
    for name, content in contents.items():
        Path(folder, name).write_bytes(content)
