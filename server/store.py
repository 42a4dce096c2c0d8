"""Experiments on disk: SQLite, holding each as a few named records that only its coordinator understands."""

import sqlite3
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from brigand.common.errors import UnavailableError, VersionError
from brigand.proto.control_pb2 import Listing

# MIGRATIONS[n] turns format n into format n + 1. Append only: a released format must open in every later release.
MIGRATIONS = [
    """
    CREATE TABLE experiments (
        id INTEGER PRIMARY KEY, uid TEXT NOT NULL UNIQUE, name TEXT NOT NULL UNIQUE,
        algorithm TEXT NOT NULL, state TEXT NOT NULL, arms INTEGER NOT NULL, pulls INTEGER NOT NULL
    );
    CREATE TABLE records (
        experiment INTEGER NOT NULL REFERENCES experiments ON DELETE CASCADE, key TEXT NOT NULL, value BLOB NOT NULL,
        PRIMARY KEY (experiment, key)
    );
    CREATE TABLE debts (uid TEXT PRIMARY KEY, family TEXT NOT NULL, mark INTEGER NOT NULL, bequest BLOB NOT NULL);
    CREATE INDEX debts_by_family ON debts (family);
    """
]


def open_database(path: Path, migrations: Sequence[str]) -> sqlite3.Connection:
    """A connection whose commits are on disk when they return, to a database in the latest format."""
    try:
        if not path.exists():
            path.touch(0o600)
        with ExitStack() as unless_opened:
            database = unless_opened.enter_context(closing(sqlite3.connect(path, check_same_thread=False)))
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version > len(migrations):
                raise VersionError(f"{path} has format {version}, which needs a newer brigand; it was left untouched")
            database.executescript("PRAGMA journal_mode=WAL; PRAGMA synchronous=FULL; PRAGMA foreign_keys=ON;")
            for number, script in enumerate(migrations[version:], version + 1):
                database.executescript(f"BEGIN; {script}; PRAGMA user_version={number}; COMMIT;")
            unless_opened.pop_all()
    except (sqlite3.Error, OSError) as error:
        raise UnavailableError(f"cannot open {path}: {error}") from None
    return database


@dataclass(frozen=True)
class Change:
    """What one commit does to one experiment."""

    uid: int
    # None deletes the experiment.
    entry: Listing.Entry | None
    records: dict[str, bytes | None] = field(default_factory=dict)
    # The family that is now owed its evidence, if any; and that evidence, if the experiment is being deleted.
    creditor: str = ""
    bequest: bytes = b""


@dataclass(frozen=True)
class Debt:
    """An experiment whose latest evidence its family may not have."""

    uid: int
    # Changes with each commit, so that what arrived during a delivery stays owed.
    mark: int
    bequest: bytes


class Store:
    """`write` may run on one thread while the other methods run on another."""

    def __init__(self, path: Path) -> None:
        self._writer = open_database(path, MIGRATIONS)
        self._reader = open_database(path, MIGRATIONS)

    def write(self, changes: Sequence[Change]) -> None:
        """All or nothing."""
        with self._transaction():
            for change in changes:
                self._apply(change)

    def settle(self, debt: Debt) -> None:
        """On the thread of `write`."""
        with self._transaction():
            self._writer.execute("DELETE FROM debts WHERE uid = ? AND mark = ?", (f"{debt.uid:x}", debt.mark))

    def probe(self) -> None:
        """A commit that changes nothing. On the thread of `write`."""
        with self._transaction():
            self._writer.execute(f"PRAGMA user_version={len(MIGRATIONS)}")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._writer:
                yield
        except sqlite3.Error as error:
            raise UnavailableError(f"the server cannot store anything: {error}") from None

    def _apply(self, change: Change) -> None:
        writer, entry, uid = self._writer, change.entry, f"{change.uid:x}"
        if change.creditor:
            writer.execute(
                "INSERT INTO debts VALUES (?, ?, random(), ?) ON CONFLICT DO UPDATE SET mark = random(), bequest = ?3",
                (uid, change.creditor, change.bequest),
            )
        if entry is None:
            writer.execute("DELETE FROM experiments WHERE uid = ?", (uid,))
            return
        ((row,),) = writer.execute(
            """INSERT INTO experiments VALUES (NULL, ?, ?, ?, ?, ?, ?) ON CONFLICT (uid) DO UPDATE
            SET state = excluded.state, arms = excluded.arms, pulls = excluded.pulls RETURNING id""",
            (uid, entry.name, entry.algorithm, entry.state, entry.arms, entry.pulls),
        )
        writer.executemany(
            "INSERT INTO records VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET value = excluded.value",
            [(row, key, value) for key, value in change.records.items() if value is not None],
        )
        if gone := [(row, key) for key, value in change.records.items() if value is None]:
            writer.executemany("DELETE FROM records WHERE experiment = ? AND key = ?", gone)

    def uid_of(self, name: str) -> int | None:
        row = self._reader.execute("SELECT uid FROM experiments WHERE name = ?", (name,)).fetchone()
        return int(row[0], 16) if row else None

    def records(self, uid: int) -> dict[str, bytes]:
        """Empty if there is no such experiment."""
        query = "SELECT key, value FROM records JOIN experiments ON experiment = id WHERE uid = ?"
        return dict(self._reader.execute(query, (f"{uid:x}",)))

    def listing(self, after: str, limit: int) -> Listing:
        query = "SELECT name, algorithm, state, arms, pulls FROM experiments WHERE name > ? ORDER BY name LIMIT ?"
        listing = Listing()
        for name, algorithm, state, arms, pulls in self._reader.execute(query, (after, limit)):
            listing.entries.add(name=name, algorithm=algorithm, state=state, arms=arms, pulls=pulls)
        return listing

    def debts(self, family: str | None = None) -> list[Debt]:
        """Oldest first."""
        where, values = ("WHERE family = ?", [family]) if family else ("", [])
        rows = self._reader.execute(f"SELECT uid, mark, bequest FROM debts {where} ORDER BY rowid", values)
        return [Debt(int(uid, 16), mark, bequest) for uid, mark, bequest in rows]

    def count(self) -> int:
        return int(self._reader.execute("SELECT count(*) FROM experiments").fetchone()[0])

    def close(self) -> None:
        self._reader.close()
        self._writer.close()
