"""Stored before anyone hears of it: grouped commits off the event loop, and calls held until there is news."""

import asyncio
import logging
import time
from collections.abc import Callable, Hashable
from contextlib import suppress

from brigand.common.errors import UnavailableError
from brigand.server.coordinators.base import Coordinator
from brigand.server.storage.experiments import ExperimentCache

log = logging.getLogger(__name__)


class _Waiting:
    def __init__(self, milestone: Hashable) -> None:
        self.milestone = milestone
        self.calls: dict[asyncio.Future[None], Callable[[], object]] = {}


class GroupCommitter:
    """One commit at a time, of all that has changed in any experiment.

    Invariant: each change in memory is on disk, in the commit under way, or in its coordinator's `changed`. A failed
    commit discards all of memory, so nothing that was not stored is ever told.
    """

    def __init__(self, experiments: ExperimentCache) -> None:
        self.experiments, self._store = experiments, experiments.store
        self._task: asyncio.Task[None] | None = None
        # The calls that wait for the commit under way, and for the one after it.
        self._in_this: list[asyncio.Future[None]] = []
        self._in_next: list[asyncio.Future[None]] = []
        self._committing: set[int] = set()
        self._waiting: dict[Coordinator, _Waiting] = {}
        # Why the last commit failed, until one succeeds.
        self.failure: str | None = None

    def changed(self, coordinator: Coordinator) -> None:
        """Call after anything that may have changed it."""
        self.experiments.touch(coordinator)
        if self.experiments.dirty and self._task is None:
            self._task = asyncio.create_task(self._commit())
        waiting = self._waiting.get(coordinator)
        gone = not self.experiments.holds(coordinator)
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
        self.experiments.delete(coordinator)
        self.changed(coordinator)
        await self._join(self._in_next)

    async def probe(self) -> None:
        """Learn whether the store has recovered, since a server that is called unhealthy may be sent no more writes."""
        if self.failure:
            with suppress(UnavailableError):
                await self._store.run(self._store.probe)
                self.failure = None

    async def _join(self, commit: list[asyncio.Future[None]]) -> None:
        commit.append(call := asyncio.get_running_loop().create_future())
        await call

    async def until(self, coordinator: Coordinator, ready: Callable[[], object]) -> None:
        """Hold a call until `ready()`, which is asked at each milestone. Raises if the coordinator goes meanwhile."""
        if self.experiments.holds(coordinator) and not ready():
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
        if not self.experiments.holds(coordinator):
            raise UnavailableError(self.failure or "the experiment has been reloaded or deleted")

    async def _commit(self) -> None:
        try:
            while self.experiments.dirty:
                self._in_this, self._in_next = self._in_next, []
                changes = self.experiments.take_changes()
                self._committing = {change.uid for change in changes}
                await self._store.run(self._store.write, changes)
                self.experiments.committed(changes)
                self.failure = None
                for call in self._in_this:
                    if not call.done():
                        call.set_result(None)
        except Exception as error:
            self._roll_back(str(error))
        finally:
            self._task, self._committing, self._in_this = None, set(), []

    def _roll_back(self, why: str) -> None:
        if why != self.failure:
            log.error("%s", why)
        self.failure = why
        self.experiments.forget()
        for call in (*self._in_this, *self._in_next):
            if not call.done():
                call.set_exception(UnavailableError(why))
        self._in_next = []
        for coordinator in list(self._waiting):
            self.changed(coordinator)

    def tick(self) -> None:
        now = time.time()
        for coordinator in self.experiments:
            coordinator.tick(now)
            self.changed(coordinator)
        self.experiments.release_idle(now, self._committing | {held.definition.uid for held in self._waiting})

    async def close(self) -> None:
        if self._task:
            await self._task
