"""Experiments on disk: SQLite, holding each as a few named records that only its coordinator understands."""

import asyncio
import sqlite3
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from brigand.common.errors import UnavailableError
from brigand.proto.control_pb2 import Listing
from brigand.server.storage.database import open_database

Outcome = TypeVar("Outcome")

# `debts` is the outbox for families, and its `bequest` a deleted experiment's final evidence.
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
    """,
    # The tables stay, but records hold calls and a live model that format 1's readers would pass over in silence.
    # Each coordinator converts its own when it is first loaded.
    "SELECT 1",
]


@dataclass(frozen=True)
class Change:
    """What one commit does to one experiment."""

    uid: int
    # None deletes the experiment.
    entry: Listing.Entry | None
    records: dict[str, bytes | None] = field(default_factory=dict)
    # The family that should get its evidence, if any; and that evidence, if the experiment is being deleted.
    family: str = ""
    final_evidence: bytes = b""


@dataclass(frozen=True)
class OutboxEntry:
    """An experiment whose latest evidence its family may not have."""

    uid: int
    # Changes with each commit, so that what arrived during a delivery stays in the outbox.
    mark: int
    final_evidence: bytes


class Store:
    """An event loop calls its methods through `run`."""

    def __init__(self, path: Path) -> None:
        self._database = open_database(path, MIGRATIONS)
        self.thread = ThreadPoolExecutor(1, "brigand-store")

    async def run(self, method: Callable[..., Outcome], *arguments: Any) -> Outcome:
        """On one thread, so reads and writes happen, and are answered, in the order in which they were asked for."""
        return await asyncio.get_running_loop().run_in_executor(self.thread, method, *arguments)

    def write(self, changes: Sequence[Change]) -> None:
        """All or nothing."""
        with self._transaction():
            for change in changes:
                self._apply(change)

    def mark_delivered(self, entry: OutboxEntry) -> None:
        """Take it out of the outbox, unless the experiment has changed since."""
        with self._transaction():
            self._database.execute("DELETE FROM debts WHERE uid = ? AND mark = ?", (f"{entry.uid:x}", entry.mark))

    def probe(self) -> None:
        """A commit that changes nothing."""
        with self._transaction():
            self._database.execute(f"PRAGMA user_version={len(MIGRATIONS)}")

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        try:
            with self._database:
                yield
        except sqlite3.Error as error:
            raise UnavailableError(f"the server cannot store anything: {error}") from None

    def _apply(self, change: Change) -> None:
        writer, entry, uid = self._database, change.entry, f"{change.uid:x}"
        if change.family:
            writer.execute(
                "INSERT INTO debts VALUES (?, ?, random(), ?) ON CONFLICT DO UPDATE SET mark = random(), bequest = ?3",
                (uid, change.family, change.final_evidence),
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

    def records(self, experiment: int | str) -> dict[str, bytes]:
        """Of the experiment with this uid or name. Empty if there is none."""
        column, value = ("name", experiment) if isinstance(experiment, str) else ("uid", f"{experiment:x}")
        query = f"SELECT key, value FROM records JOIN experiments ON experiment = id WHERE {column} = ?"
        return dict(self._database.execute(query, (value,)))

    def all_records(self, key: str) -> list[bytes]:
        """Each experiment's record of this key."""
        query = "SELECT value FROM experiments CROSS JOIN records ON experiment = id WHERE key = ?"
        return [value for (value,) in self._database.execute(query, (key,))]

    def listing(self, after: str, limit: int) -> Listing:
        query = "SELECT name, algorithm, state, arms, pulls FROM experiments WHERE name > ? ORDER BY name LIMIT ?"
        listing = Listing()
        for name, algorithm, state, arms, pulls in self._database.execute(query, (after, limit)):
            listing.entries.add(name=name, algorithm=algorithm, state=state, arms=arms, pulls=pulls)
        return listing

    def outbox(self, family: str | None = None) -> list[OutboxEntry]:
        """Oldest first."""
        where, values = ("WHERE family = ?", [family]) if family else ("", [])
        rows = self._database.execute(f"SELECT uid, mark, bequest FROM debts {where} ORDER BY rowid", values)
        return [OutboxEntry(int(uid, 16), mark, evidence) for uid, mark, evidence in rows]

    def count(self) -> int:
        return int(self._database.execute("SELECT count(*) FROM experiments").fetchone()[0])

    def close(self) -> None:
        self.thread.shutdown()
        self._database.close()
