"""A copy of a data folder, on which a server can start."""

import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

from brigand.common.errors import InputError
from brigand.server.identity import CERTIFICATE_FILE, KEY_FILE, SECRETS_FILE


def back_up(folder: Path, target: Path) -> None:
    """Make `target` a data folder that a server can start on, even while one runs on `folder`."""
    if not (folder / SECRETS_FILE).exists():
        raise InputError(f"{folder} is not a server's data folder")
    if target.exists() and any(target.iterdir()):
        raise InputError(f"{target} is not empty; back up to a new folder")
    target.mkdir(0o700, parents=True, exist_ok=True)
    for database in folder.glob("*.sqlite"):
        _copy_database(database, target / database.name)
    for name in (CERTIFICATE_FILE, KEY_FILE, SECRETS_FILE):
        shutil.copy(folder / name, target / name)


def _copy_database(source: Path, target: Path) -> None:
    """A consistent copy, even while a server writes to the source."""
    target.touch(0o600)
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)
