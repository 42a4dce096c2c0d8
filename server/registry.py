"""All of a server's experiments: loaded from the store when they are needed, and gathered up for each commit."""

import random
from collections.abc import Iterator

from brigand.common import limits
from brigand.common.errors import ConflictError, InputError, NotFoundError
from brigand.proto.control_pb2 import Listing
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinator import Coordinator, Records
from brigand.server.elimination import EliminationCoordinator
from brigand.server.families.deliveries import creditor, delivery_of
from brigand.server.live import LiveCoordinator
from brigand.server.pooled import PooledCoordinator
from brigand.server.rounds import RoundsCoordinator
from brigand.server.search import SearchCoordinator
from brigand.server.store import Change, Store

# An experiment that nobody has asked for in this long leaves memory.
IDLE_S = 10
PAGE_ENTRIES = 5_000


def rounds_coordinator(definition: Definition, records: Records, now: float) -> RoundsCoordinator:
    settings = definition.settings
    if settings.algorithm != "pooled":
        return EliminationCoordinator(definition, records, now)
    return (SearchCoordinator if settings.budget or settings.stop_at else PooledCoordinator)(definition, records, now)


def _coordinator(definition: Definition, records: Records, now: float) -> Coordinator:
    return (LiveCoordinator if definition.settings.live else rounds_coordinator)(definition, records, now)


class Registry:
    """Memory runs ahead of the store. After `take_changes`, call `committed` or, if the commit failed, `forget`."""

    def __init__(self, store: Store, rng: random.Random) -> None:
        self._store, self._rng = store, rng
        self.forget()

    def forget(self) -> None:
        """Go back to what is stored."""
        self._loaded: dict[int, Coordinator] = {}
        self._uids: dict[str, int] = {}
        self._used_at: dict[int, float] = {}
        self._touched: dict[int, Coordinator] = {}
        # Deleted here, but perhaps still in the store; and those of them that are not yet part of a commit.
        self._deleted: set[int] = set()
        self._deletions: list[Change] = []
        self._count = self._store.count()

    def __iter__(self) -> Iterator[Coordinator]:
        """Those in memory."""
        return iter(list(self._loaded.values()))

    def __len__(self) -> int:
        return self._count

    def new_id(self) -> int:
        return self._rng.getrandbits(63) + 1

    def holds(self, coordinator: Coordinator) -> bool:
        return self._loaded.get(coordinator.definition.uid) is coordinator

    def find(self, name: str, now: float) -> Coordinator | None:
        uid = self._uids.get(name) or self._store.uid_of(name)
        return None if uid is None or uid in self._deleted else self.with_uid(uid, now)

    def named(self, name: str, now: float) -> Coordinator:
        if coordinator := self.find(name, now):
            return coordinator
        raise NotFoundError(f"the server has no experiment {name!r:.120}")

    def with_uid(self, uid: int, now: float) -> Coordinator:
        coordinator = self._loaded.get(uid)
        if coordinator is None:
            records = {} if uid in self._deleted else self._store.records(uid)
            if not records:
                raise NotFoundError("the experiment has been deleted")
            coordinator = self._hold(_coordinator(Definition.FromString(records["definition"]), records, now))
        self._used_at[uid] = now
        return coordinator

    def _hold(self, coordinator: Coordinator) -> Coordinator:
        definition = coordinator.definition
        self._loaded[definition.uid], self._uids[definition.name] = coordinator, definition.uid
        return coordinator

    def create(self, definition: Definition, now: float) -> Coordinator:
        """`definition` has been accepted. A repeat of the request that created it changes nothing."""
        if existing := self.find(definition.name, now):
            if existing.definition.request == definition.request != 0:
                return existing
            raise ConflictError(f"{definition.name} exists; choose another name, or `brigand delete` it first")
        if self._count >= limits.MAX_EXPERIMENTS:
            raise InputError(f"the server holds its limit of {limits.MAX_EXPERIMENTS:,} experiments; delete some")
        definition.uid = self.new_id()
        coordinator = self._hold(_coordinator(definition, {}, now))
        self._used_at[definition.uid] = now
        self._count += 1
        return coordinator

    def delete(self, coordinator: Coordinator) -> None:
        uid = coordinator.definition.uid
        self._release(coordinator)
        self._touched.pop(uid, None)
        self._deleted.add(uid)
        family = creditor(coordinator)
        bequest = delivery_of(coordinator).SerializeToString() if family else b""
        self._deletions.append(Change(uid, None, creditor=family, bequest=bequest))
        self._count -= 1

    def _release(self, coordinator: Coordinator) -> None:
        definition = coordinator.definition
        del self._loaded[definition.uid], self._uids[definition.name], self._used_at[definition.uid]

    def touch(self, coordinator: Coordinator) -> None:
        """Note that it may have changed."""
        if coordinator.changed and self.holds(coordinator):
            self._touched[coordinator.definition.uid] = coordinator

    @property
    def dirty(self) -> bool:
        return bool(self._touched or self._deletions)

    def take_changes(self) -> list[Change]:
        changes, self._deletions = self._deletions, []
        touched, self._touched = self._touched, {}
        return changes + [
            Change(uid, _entry(changed), changed.take_changes(), creditor(changed)) for uid, changed in touched.items()
        ]

    def committed(self, changes: list[Change]) -> None:
        self._deleted -= {change.uid for change in changes if change.entry is None}

    def release_idle(self, now: float, committing: set[int]) -> None:
        for uid, coordinator in list(self._loaded.items()):
            if now - self._used_at[uid] > IDLE_S and not (coordinator.busy or coordinator.changed or uid in committing):
                self._release(coordinator)

    def listing(self, after: str, limit: int = PAGE_ENTRIES) -> Listing:
        listing = self._store.listing(after, limit)
        for entry in listing.entries:
            if entry.name in self._uids:
                entry.state = self._loaded[self._uids[entry.name]].state
        return listing


def _entry(coordinator: Coordinator) -> Listing.Entry:
    definition = coordinator.definition
    # Nobody attends an experiment that has left memory, and then this entry is what is listed.
    unattended = isinstance(coordinator, RoundsCoordinator) and coordinator.state == "running"
    return Listing.Entry(
        name=definition.name,
        algorithm=definition.settings.algorithm,
        state="waiting" if unattended else coordinator.state,
        arms=len(definition.arms),
        pulls=min(coordinator.pulls, 2**63 - 1),
    )
