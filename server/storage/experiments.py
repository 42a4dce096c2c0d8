"""All of a server's experiments: loaded from the store when they are needed, and gathered up for each commit."""

import random
import time
from collections.abc import Iterator

from brigand.common import limits
from brigand.common.errors import ConflictError, InputError, NotFoundError
from brigand.proto.control_pb2 import Listing
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator
from brigand.server.coordinators.kinds import coordinator_for
from brigand.server.families.deliveries import delivery_of, family_to_update
from brigand.server.storage.store import Change, Store

# An experiment that nobody has asked for in this long leaves memory.
IDLE_S = 10
PAGE_ENTRIES = 5_000


class ExperimentCache:
    """Memory runs ahead of the store. After `take_changes`, call `committed` or, if the commit failed, `forget`."""

    def __init__(self, store: Store, rng: random.Random) -> None:
        self.store, self._rng = store, rng
        self._stored_count = self._committing_count = store.count()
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
        self._count = self._stored_count

    def __iter__(self) -> Iterator[Coordinator]:
        """Those in memory."""
        return iter(list(self._loaded.values()))

    def __len__(self) -> int:
        return self._count

    def new_id(self) -> int:
        return self._rng.getrandbits(63) + 1

    def holds(self, coordinator: Coordinator) -> bool:
        return self._loaded.get(coordinator.definition.uid) is coordinator

    async def find(self, experiment: int | str) -> Coordinator | None:
        """By its uid or its name."""
        coordinator = self._in_memory(experiment)
        if coordinator is None:
            records = await self.store.run(self.store.records, experiment)
            # Another call may have loaded, created or deleted it meanwhile.
            coordinator = self._in_memory(experiment)
            if coordinator is None:
                definition = Definition.FromString(records.get("definition", b""))
                if not records or definition.uid in self._deleted:
                    return None
                coordinator = self._hold(coordinator_for(definition, records, time.time()))
        self._used_at[coordinator.definition.uid] = time.time()
        return coordinator

    def _in_memory(self, experiment: int | str) -> Coordinator | None:
        return self._loaded.get(self._uids.get(experiment, 0) if isinstance(experiment, str) else experiment)

    async def get(self, experiment: int | str) -> Coordinator:
        if coordinator := await self.find(experiment):
            return coordinator
        named = isinstance(experiment, str)
        raise NotFoundError(
            f"the server has no experiment {experiment!r:.120}" if named else "the experiment has been deleted"
        )

    def _hold(self, coordinator: Coordinator) -> Coordinator:
        definition = coordinator.definition
        self._loaded[definition.uid], self._uids[definition.name] = coordinator, definition.uid
        return coordinator

    async def create(self, definition: Definition) -> Coordinator:
        """`definition` has been accepted. A repeat of the request that created it changes nothing."""
        if existing := await self.find(definition.name):
            if existing.definition.request == definition.request != 0:
                return existing
            raise ConflictError(f"{definition.name} exists; choose another name, or `brigand delete` it first")
        if self._count >= limits.MAX_EXPERIMENTS:
            raise InputError(f"the server holds its limit of {limits.MAX_EXPERIMENTS:,} experiments; delete some")
        definition.uid = self.new_id()
        coordinator = self._hold(coordinator_for(definition, {}, time.time()))
        self._used_at[definition.uid] = time.time()
        self._count += 1
        return coordinator

    def delete(self, coordinator: Coordinator) -> None:
        uid = coordinator.definition.uid
        self._release(coordinator)
        self._touched.pop(uid, None)
        self._deleted.add(uid)
        family = family_to_update(coordinator)
        evidence = delivery_of(coordinator).SerializeToString() if family else b""
        self._deletions.append(Change(uid, None, family=family, final_evidence=evidence))
        self._count -= 1

    def replace(self, old: Coordinator, definition: Definition, records: dict[str, bytes]) -> Coordinator:
        """In one commit, its records go and these take their place. The uid and the name stay."""
        self._release(old)
        self._touched.pop(definition.uid, None)
        self._deletions.append(Change(definition.uid, None))
        new = self._hold(coordinator_for(definition, records, time.time()))
        new.changed |= records.keys()
        self._used_at[definition.uid] = time.time()
        # Or a commit could hold the deletion alone.
        self.touch(new)
        return new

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
        self._committing_count = self._count
        touched, self._touched = self._touched, {}
        return changes + [
            Change(uid, _entry(changed), changed.take_changes(), family_to_update(changed))
            for uid, changed in touched.items()
        ]

    def committed(self, changes: list[Change]) -> None:
        self._stored_count = self._committing_count
        self._deleted -= {change.uid for change in changes if change.entry is None}

    def release_idle(self, now: float, committing: set[int]) -> None:
        for uid, coordinator in list(self._loaded.items()):
            if now - self._used_at[uid] > IDLE_S and not (coordinator.busy or coordinator.changed or uid in committing):
                self._release(coordinator)

    async def listing(self, after: str, limit: int = PAGE_ENTRIES) -> Listing:
        listing = await self.store.run(self.store.listing, after, limit)
        for entry in listing.entries:
            if entry.name in self._uids:
                entry.state = self._loaded[self._uids[entry.name]].state
        return listing


def _entry(coordinator: Coordinator) -> Listing.Entry:
    definition = coordinator.definition
    return Listing.Entry(
        name=definition.name,
        algorithm=definition.settings.algorithm,
        state=coordinator.stored_state,
        arms=len(definition.arms),
        pulls=min(coordinator.pulls, 2**63 - 1),
    )
