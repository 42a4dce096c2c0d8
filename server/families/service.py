"""The prior service itself: families in SQLite, and the answer to each call. Knows nothing of sockets or experiments.

A family keeps every task's evidence, and a pool of sums for each model in use: one for real experiments and one for
simulated ones. Imported tasks feed both.
"""

import sqlite3
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, Self

import filelock

from brigand.common import limits
from brigand.common.errors import ConflictError, InputError, NotFoundError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.spec.definition import check_name
from brigand.common.stats.random_streams import FAMILY, random_stream
from brigand.proto import families_pb2 as wire
from brigand.report.wording import counted
from brigand.server.families.checks import check_delivery, check_request, check_task
from brigand.server.families.pools import Pool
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
MAX_FAMILIES = 100_000
# Sets of explicit hyperparameters in one family. Each is updated by every task.
MAX_GIVEN_MODELS = 20
# How long to wait for another process that is writing to the same file.
BUSY_MS = 30_000
_SOURCES = {False: "real", True: "simulated"}
_FAMILY_COLUMNS = ("name", "reward", "arms", "real", "simulated", "imported")


class FamilyService:
    """Called as a Connection to the service is. Safe from many threads, and from many processes on one folder."""

    def __init__(self, database: sqlite3.Connection) -> None:
        self._database, self._lock = database, threading.Lock()
        self._sql = database.execute
        self._answers: dict[Method[Any, Any], Callable[[Any], Any]] = {
            methods.ASK: self._ask,
            methods.GIVE: self._give,
            methods.LIST_FAMILIES: self._list,
            methods.SHOW_FAMILY: self._show,
            methods.IMPORT: self._import,
            methods.FORGET: self._forget,
        }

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

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        """All or nothing, and on disk when it returns."""
        try:
            with self._lock, self._database:
                self._sql("BEGIN IMMEDIATE")
                reply: Reply = self._answers[method](request)
        except sqlite3.Error as error:
            raise UnavailableError(f"the prior service cannot store anything: {error}") from None
        return reply

    def close(self) -> None:
        with self._lock:
            self._database.close()

    def _ask(self, request: wire.PriorRequest) -> wire.Prior:
        check_request(request)
        name, given = request.family, wire.Hyperparameters()
        given.CopyFrom(request.hyperparameters)
        given.ClearField("method")
        self._found(name, request.reward)
        pool = self._pool(name, request.reward, _SOURCES[request.simulated], given.SerializeToString())
        draws = request.hyperparameters.method == "meta-ts"
        prior = pool.prior(request.arms, random_stream(request.seed, FAMILY, 0) if draws else None)
        prior.epoch = self._forgotten(name)[0] + 1
        if pool.tasks:
            prior.note = f"The prior comes from {counted(pool.tasks, 'earlier task')} of the family {name}."
        else:
            prior.note = (
                f"The prior {'comes from the hyperparameters alone' if prior.means else 'is flat'}: "
                f"the family {name} has no {_SOURCES[request.simulated]} tasks to learn from yet."
            )
        return prior

    def _give(self, delivery: wire.Delivery) -> wire.Receipt:
        check_delivery(delivery)
        times, latest = self._forgotten(delivery.family)
        if times and (delivery.epoch <= times if delivery.epoch else time.time() - delivery.age <= latest):
            return wire.Receipt(unchanged=1)
        return self._take(delivery.family, delivery.reward, _SOURCES[delivery.simulated], [delivery.task])

    def _import(self, history: wire.History) -> wire.Receipt:
        check_name(history.family)
        for task in history.tasks:
            check_task(task, "bounded")
        return self._take(history.family, "bounded", "imported", history.tasks)

    def _take(self, family: str, reward: str, source: str, tasks: Iterable[wire.Task]) -> wire.Receipt:
        self._found(family, reward)
        query = "SELECT id FROM pools WHERE family = ? AND ? IN (source, 'imported')"
        pools = [Pool(self._database, number, reward) for (number,) in self._sql(query, (family, source)).fetchall()]
        return wire.Receipt(**Counter(self._take_task(family, source, pools, task) for task in tasks))

    def _take_task(self, family: str, source: str, pools: list[Pool], sent: wire.Task) -> str:
        # Under its source's name, so that no delivery can replace an imported task.
        task = wire.Task(name=f"{source}/{sent.name}", version=sent.version, arms=sent.arms, table=sent.table)
        stored = self._sql("SELECT task FROM tasks WHERE family = ? AND name = ?", (family, task.name)).fetchone()
        former = wire.Task.FromString(stored[0]) if stored else None
        if former is not None and (former == task or former.version > task.version):
            return "unchanged"
        for pool in pools:
            if former is not None:
                pool.remove(former)
            pool.add(task)
        self._sql(
            "INSERT INTO tasks VALUES (?, ?, ?, ?) ON CONFLICT DO UPDATE SET task = excluded.task",
            (family, task.name, source, task.SerializeToString()),
        )
        arms = self._database.executemany("INSERT OR IGNORE INTO arms VALUES (?, ?)", [(family, a) for a in task.arms])
        query = f"UPDATE families SET arms = arms + ?, {source} = {source} + ? WHERE name = ?"
        self._sql(query, (arms.rowcount, former is None, family))
        return "added" if former is None else "replaced"

    def _found(self, family: str, reward: str) -> None:
        """Make the family if it is new. Whoever names it first settles its kind of reward."""
        held = self._sql("SELECT reward FROM families WHERE name = ?", (family,)).fetchone()
        if held and held[0] != reward:
            raise ConflictError(f"the family {family} has {held[0]} rewards, not {reward}; use another, or forget it")
        if held:
            return
        if self._sql("SELECT count(*) FROM families").fetchone()[0] >= MAX_FAMILIES:
            raise InputError(f"the prior service holds its limit of {MAX_FAMILIES:,} families; forget some")
        self._sql("INSERT INTO families (name, reward) VALUES (?, ?)", (family, reward))
        for source in _SOURCES.values():
            self._pool(family, reward, source)

    def _pool(self, family: str, reward: str, source: str, given: bytes = b"") -> Pool:
        """Hyperparameters that are new to the family are applied, once, to the tasks that it already has."""
        query = "SELECT hyperparameters, id FROM pools WHERE family = ? AND source = ?"
        numbers = dict(self._sql(query, (family, source)))
        if given in numbers:
            return Pool(self._database, numbers[given], reward)
        if len(numbers) > MAX_GIVEN_MODELS:
            raise InputError(
                f"{family} has its limit of {MAX_GIVEN_MODELS} sets of hyperparameters; use another family"
            )
        ((number,),) = self._sql(
            "INSERT INTO pools VALUES (NULL, ?, ?, ?, 0, x'') RETURNING id", (family, source, given)
        )
        pool = Pool(self._database, number, reward)
        query = "SELECT task FROM tasks WHERE family = ? AND source IN (?, 'imported')"
        for (task,) in self._sql(query, (family, source)):
            pool.add(wire.Task.FromString(task))
        return pool

    def _families(self, where: str, *values: str) -> list[wire.Family]:
        rows = self._sql(f"SELECT {', '.join(_FAMILY_COLUMNS)} FROM families {where}", values)
        return [wire.Family(**dict(zip(_FAMILY_COLUMNS, row, strict=True))) for row in rows]

    def _family(self, name: str) -> wire.Family:
        if found := self._families("WHERE name = ?", name):
            return found[0]
        raise NotFoundError(f"there is no family {name!r:.120}; `brigand family list` shows those there are")

    def _list(self, _: wire.FamilyQuery) -> wire.FamilyListing:
        return wire.FamilyListing(families=self._families("ORDER BY name"))

    def _show(self, query: wire.FamilyQuery) -> wire.Lesson:
        family = self._family(query.family)
        simulated = query.simulated if query.HasField("simulated") else bool(family.simulated and not family.real)
        pool = self._pool(family.name, family.reward, _SOURCES[simulated])
        arms = pool.arms(limits.MAX_ARMS)
        # No arm has an empty name, so the last stands for a newcomer.
        return wire.Lesson(family=family, simulated=simulated, arms=arms, prior=pool.prior([*arms, ""]))

    def _forget(self, query: wire.FamilyQuery) -> wire.Receipt:
        self._sql("DELETE FROM families WHERE name = ?", (self._family(query.family).name,))
        self._sql(
            "INSERT INTO forgotten VALUES (?, 1, ?) ON CONFLICT DO UPDATE SET times = times + 1, latest = ?2",
            (query.family, time.time()),
        )
        return wire.Receipt()

    def _forgotten(self, family: str) -> tuple[int, float]:
        """How many times, and when last."""
        return self._sql("SELECT times, latest FROM forgotten WHERE family = ?", (family,)).fetchone() or (0, 0.0)
