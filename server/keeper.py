"""Stored before anyone hears of it: grouped commits off the event loop, and calls held until there is news."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

from brigand.common.errors import UnavailableError
from brigand.server.coordinator import Coordinator
from brigand.server.registry import Registry
from brigand.server.store import Debt, Store

log = logging.getLogger(__name__)


class _Waiting:
    def __init__(self, milestone: Hashable) -> None:
        self.milestone = milestone
        self.calls: dict[asyncio.Future[None], Callable[[], object]] = {}


class Keeper:
    def __init__(self, registry: Registry, store: Store) -> None:
        self.registry, self._store = registry, store
        self._writer = ThreadPoolExecutor(1, "brigand-store")
        self._committer: asyncio.Task[None] | None = None
        # The calls that wait for the commit under way, and for the one after it.
        self._in_this: list[asyncio.Future[None]] = []
        self._in_next: list[asyncio.Future[None]] = []
        self._committing: set[int] = set()
        self._waiting: dict[Coordinator, _Waiting] = {}
        # Why the last commit failed, until one succeeds.
        self.failure: str | None = None

    def changed(self, coordinator: Coordinator) -> None:
        """Call after anything that may have changed it."""
        self.registry.touch(coordinator)
        if self.registry.dirty and self._committer is None:
            self._committer = asyncio.create_task(self._commit())
        waiting = self._waiting.get(coordinator)
        gone = not self.registry.holds(coordinator)
        if waiting and (gone or waiting.milestone != coordinator.milestone):
            waiting.milestone = coordinator.milestone
            for call, ready in waiting.calls.items():
                if not call.done() and (gone or ready()):
                    call.set_result(None)

    async def stored(self, coordinator: Coordinator) -> None:
        """Return once the coordinator, as it is now, is on disk."""
        self.changed(coordinator)
        self._check_held(coordinator)
        if coordinator.changed:
            await self._join(self._in_next)
        elif coordinator.definition.uid in self._committing:
            await self._join(self._in_this)

    async def delete(self, coordinator: Coordinator) -> None:
        self.registry.delete(coordinator)
        self.changed(coordinator)
        await self._join(self._in_next)

    def debts(self, family: str | None) -> list[Debt]:
        return self._store.debts(family)

    async def settle(self, debt: Debt) -> None:
        await asyncio.get_running_loop().run_in_executor(self._writer, self._store.settle, debt)

    async def probe(self) -> None:
        """Learn whether the store has recovered, since a server that is called unhealthy may be sent no more writes."""
        if self.failure:
            with suppress(UnavailableError):
                await asyncio.get_running_loop().run_in_executor(self._writer, self._store.probe)
                self.failure = None

    async def _join(self, commit: list[asyncio.Future[None]]) -> None:
        commit.append(call := asyncio.get_running_loop().create_future())
        await call

    async def until(self, coordinator: Coordinator, ready: Callable[[], object]) -> None:
        """Hold a call until `ready()`, which is asked at each milestone. Raises if the coordinator goes meanwhile."""
        if self.registry.holds(coordinator) and not ready():
            waiting = self._waiting.setdefault(coordinator, _Waiting(coordinator.milestone))
            call = asyncio.get_running_loop().create_future()
            waiting.calls[call] = ready
            try:
                await call
            finally:
                del waiting.calls[call]
                if not waiting.calls:
                    del self._waiting[coordinator]
        self._check_held(coordinator)

    def _check_held(self, coordinator: Coordinator) -> None:
        if not self.registry.holds(coordinator):
            raise UnavailableError(self.failure or "the experiment has been reloaded or deleted")

    async def _commit(self) -> None:
        try:
            while self.registry.dirty:
                self._in_this, self._in_next = self._in_next, []
                changes = self.registry.take_changes()
                self._committing = {change.uid for change in changes}
                await asyncio.get_running_loop().run_in_executor(self._writer, self._store.write, changes)
                self.registry.committed(changes)
                self.failure = None
                for call in self._in_this:
                    if not call.done():
                        call.set_result(None)
        except Exception as error:
            self._roll_back(str(error))
        finally:
            self._committer, self._committing, self._in_this = None, set(), []

    def _roll_back(self, why: str) -> None:
        if why != self.failure:
            log.error("%s", why)
        self.failure = why
        self.registry.forget()
        for call in (*self._in_this, *self._in_next):
            if not call.done():
                call.set_exception(UnavailableError(why))
        self._in_next = []
        for coordinator in list(self._waiting):
            self.changed(coordinator)

    def tick(self) -> None:
        now = time.time()
        for coordinator in self.registry:
            coordinator.tick(now)
            self.changed(coordinator)
        self.registry.release_idle(now, self._committing | {held.definition.uid for held in self._waiting})

    async def close(self) -> None:
        if self._committer:
            await self._committer
        self._writer.shutdown()
