"""A copy of a data folder, on which a server can start."""

import shutil
import sqlite3
import tempfile
from contextlib import closing
from pathlib import Path

from brigand.common.errors import InputError, UnavailableError
from brigand.server.identity import CERTIFICATE_FILE, KEY_FILE, SECRETS_FILE, check_data_folder


def back_up(folder: Path, target: Path) -> None:
    """Even while a server runs on `folder`. A backup that fails leaves nothing that could be taken for one."""
    check_data_folder(folder)
    if target.exists() and not (target.is_dir() and not any(target.iterdir())):
        raise InputError(f"{target} is not an empty folder; back up to a new one")
    target.mkdir(0o700, parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=target) as drafts:
            copies = [_copy_database(database, Path(drafts, database.name)) for database in folder.glob("*.sqlite")]
            copies += [Path(shutil.copy(folder / name, drafts)) for name in (CERTIFICATE_FILE, KEY_FILE, SECRETS_FILE)]
            for copy in copies:
                copy.rename(target / copy.name)
    except (sqlite3.Error, OSError) as error:
        raise UnavailableError(f"cannot back up to {target}: {error}") from None


def _copy_database(source: Path, target: Path) -> Path:
    """A consistent copy, even while a server writes to the source."""
    target.touch(0o600)
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)
    return target
