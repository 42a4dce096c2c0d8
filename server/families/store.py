"""The prior service's SQL. It knows nothing of what the numbers mean."""

import sqlite3
import threading
from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import filelock

from brigand.common.errors import UnavailableError
from brigand.proto.families_pb2 import Family, Task
from brigand.server.storage.database import open_database

# As the store's: append only.
MIGRATIONS = [
    """
    CREATE TABLE families (
        name TEXT PRIMARY KEY, reward TEXT NOT NULL, arms INTEGER NOT NULL DEFAULT 0,
        real INTEGER NOT NULL DEFAULT 0, simulated INTEGER NOT NULL DEFAULT 0, imported INTEGER NOT NULL DEFAULT 0
    );
    CREATE TABLE forgotten (family TEXT PRIMARY KEY, times INTEGER NOT NULL, latest REAL NOT NULL);
    CREATE TABLE arms (
        family TEXT NOT NULL REFERENCES families ON DELETE CASCADE, name TEXT NOT NULL, PRIMARY KEY (family, name)
    ) WITHOUT ROWID;
    CREATE TABLE tasks (
        family TEXT NOT NULL REFERENCES families ON DELETE CASCADE, name TEXT NOT NULL, source TEXT NOT NULL,
        task BLOB NOT NULL, PRIMARY KEY (family, name)
    );
    CREATE TABLE pools (
        id INTEGER PRIMARY KEY, family TEXT NOT NULL REFERENCES families ON DELETE CASCADE, source TEXT NOT NULL,
        hyperparameters BLOB NOT NULL, tasks INTEGER NOT NULL, whole BLOB NOT NULL
    );
    CREATE INDEX pools_by_family ON pools (family);
    CREATE TABLE sums (
        pool INTEGER NOT NULL REFERENCES pools ON DELETE CASCADE, arm TEXT NOT NULL, row BLOB NOT NULL,
        PRIMARY KEY (pool, arm)
    );
    CREATE TABLE terms (
        pool INTEGER NOT NULL REFERENCES pools ON DELETE CASCADE, task TEXT NOT NULL, term BLOB NOT NULL,
        PRIMARY KEY (pool, task)
    );
    """
]
# How long to wait for another process that is writing to the same file.
BUSY_MS = 30_000
# Every SQLite allows a query 999 values.
_KEYS_AT_ONCE = 900
_FAMILY_COLUMNS = ("name", "reward", "arms", "real", "simulated", "imported")


@dataclass
class AccumulatorRecord:
    id: int
    source: str
    hyperparameters: bytes
    tasks: int = 0
    whole: bytes = b""


class FamilyStore:
    """Call its methods within `transaction`, which is safe from many threads, and from many processes on one folder."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._lock = database, threading.Lock()
        self._sql, self._each = database.execute, database.executemany

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        with filelock.FileLock(folder / "families.lock", mode=0o600):
            database = open_database(folder / "families.sqlite", MIGRATIONS)
        database.execute(f"PRAGMA busy_timeout={BUSY_MS}")
        return cls(database)

    @classmethod
    def in_memory(cls) -> Self:
        database = sqlite3.connect(":memory:")
        database.executescript("PRAGMA foreign_keys=ON;" + "".join(MIGRATIONS))
        return cls(database)

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """All or nothing, and on disk when it ends."""
        try:
            with self._lock, self._database:
                self._sql("BEGIN IMMEDIATE")
                yield
        except sqlite3.Error as error:
            raise UnavailableError(f"the prior service cannot store anything: {error}") from None

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _by_key(self, query: str, owner: int | str, keys: Sequence[str]) -> dict[str, Any]:
        """`query` gives pairs, and has `?` for the owner and `{}` for a list of keys."""
        parts = (keys[first : first + _KEYS_AT_ONCE] for first in range(0, len(keys), _KEYS_AT_ONCE))
        return dict(
            pair for part in parts for pair in self._sql(query.format(",".join("?" * len(part))), (owner, *part))
        )

    def families(self, name: str | None = None) -> list[Family]:
        """All, or the one of this name if there is one."""
        where, values = ("ORDER BY name", []) if name is None else ("WHERE name = ?", [name])
        rows = self._sql(f"SELECT {', '.join(_FAMILY_COLUMNS)} FROM families {where}", values)
        return [Family(**dict(zip(_FAMILY_COLUMNS, row, strict=True))) for row in rows]

    def count(self) -> int:
        return int(self._sql("SELECT count(*) FROM families").fetchone()[0])

    def create(self, family: str, reward: str) -> None:
        self._sql("INSERT INTO families (name, reward) VALUES (?, ?)", (family, reward))

    def forget(self, family: str, now: float) -> None:
        self._sql("DELETE FROM families WHERE name = ?", (family,))
        query = "INSERT INTO forgotten VALUES (?, 1, ?) ON CONFLICT DO UPDATE SET times = times + 1, latest = ?2"
        self._sql(query, (family, now))

    def forgotten(self, family: str) -> tuple[int, float]:
        """How many times, and when last."""
        return self._sql("SELECT times, latest FROM forgotten WHERE family = ?", (family,)).fetchone() or (0, 0.0)

    def tasks_named(self, family: str, names: Sequence[str]) -> dict[str, Task]:
        found = self._by_key("SELECT name, task FROM tasks WHERE family = ? AND name IN ({})", family, names)
        return {name: Task.FromString(task) for name, task in found.items()}

    def known_arms(self, family: str, names: Sequence[str]) -> Container[str]:
        return self._by_key("SELECT name, 1 FROM arms WHERE family = ? AND name IN ({})", family, names)

    def tasks_for(self, family: str, source: str) -> Iterator[Task]:
        """Those that teach the pools of this source, oldest first."""
        query = "SELECT task FROM tasks WHERE family = ? AND source IN (?, 'imported') ORDER BY rowid"
        return (Task.FromString(task) for (task,) in self._sql(query, (family, source)))

    def put_tasks(self, family: str, source: str, tasks: Sequence[Task], new: int) -> None:
        """`new` of them replace none."""
        query = "INSERT INTO tasks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET task = excluded.task"
        self._each(query, [(family, task.name, source, task.SerializeToString()) for task in tasks])
        arms = self._each("INSERT OR IGNORE INTO arms VALUES (?, ?)", [(family, arm) for arm in arms_of(tasks)])
        query = f"UPDATE families SET arms = arms + ?, {source} = {source} + ? WHERE name = ?"
        self._sql(query, (arms.rowcount, new, family))

    def pools(self, family: str) -> list[AccumulatorRecord]:
        query = "SELECT id, source, hyperparameters, tasks, whole FROM pools WHERE family = ?"
        return [AccumulatorRecord(*row) for row in self._sql(query, (family,))]

    def create_pool(self, family: str, source: str, hyperparameters: bytes) -> AccumulatorRecord:
        query = "INSERT INTO pools VALUES (NULL, ?, ?, ?, 0, x'') RETURNING id"
        ((number,),) = self._sql(query, (family, source, hyperparameters))
        return AccumulatorRecord(number, source, hyperparameters)

    def put_pool(self, pool: AccumulatorRecord, rows: dict[str, bytes], terms: dict[str, bytes]) -> None:
        """With the rows that changed, by arm, and the terms that are new, by task."""
        self._sql("UPDATE pools SET tasks = ?, whole = ? WHERE id = ?", (pool.tasks, pool.whole, pool.id))
        query = "INSERT INTO sums VALUES (?, ?, ?) ON CONFLICT DO UPDATE SET row = excluded.row"
        self._each(query, [(pool.id, *pair) for pair in rows.items()])
        self._each("INSERT INTO terms VALUES (?, ?, ?)", [(pool.id, *pair) for pair in terms.items()])

    def arms(self, pool: int, most: int) -> list[str]:
        return [arm for (arm,) in self._sql("SELECT arm FROM sums WHERE pool = ? ORDER BY arm LIMIT ?", (pool, most))]

    def rows(self, pool: int, arms: Sequence[str]) -> dict[str, bytes]:
        return self._by_key("SELECT arm, row FROM sums WHERE pool = ? AND arm IN ({})", pool, arms)

    def pop_terms(self, pool: int, tasks: Sequence[str]) -> dict[str, bytes]:
        return self._by_key("DELETE FROM terms WHERE pool = ? AND task IN ({}) RETURNING task, term", pool, tasks)


def arms_of(tasks: Iterable[Task]) -> list[str]:
    """Each once, in the order in which they first appear."""
    return list(dict.fromkeys(arm for task in tasks for arm in task.arms[:]))
