"""Opening an SQLite file durably, and bringing it to the latest format."""

import sqlite3
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path

from brigand.common.errors import UnavailableError, VersionError

# The first with RETURNING.
OLDEST_SQLITE = (3, 35)
# Without fullfsync, macOS leaves a commit in the drive's cache.
PRAGMAS = "PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA fullfsync=ON; PRAGMA foreign_keys=ON;"


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """A connection whose commits are on disk when they return, to a database in the latest format."""
    if sqlite3.sqlite_version_info < OLDEST_SQLITE:
        raise VersionError(
            f"this Python has SQLite {sqlite3.sqlite_version}, and brigand needs 3.35 or later; "
            "upgrade the system's SQLite, or use a Python from python.org, uv or conda-forge"
        )
    try:
        if not path.exists():
            path.touch(0o600)
        with ExitStack() as unless_opened:
            database = unless_opened.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > len(migrations):
                raise VersionError(f"{path} has format {version}, which needs a newer brigand; it was left untouched")
            database.executescript(PRAGMAS)
            for number, script in enumerate(migrations[version:], version + 1):
                database.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT;")
            unless_opened.pop_all()
    except (sqlite3.Error, OSError) as error:
        raise UnavailableError(f"cannot open {path}: {error}") from None
    return database
