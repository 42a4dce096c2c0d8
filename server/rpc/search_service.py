"""The calls that lease, list and resume real calls."""

import asyncio
import json
import time

from brigand.common.errors import ConflictError, InputError
from brigand.common.rpc import search_methods as methods
from brigand.common.rpc.methods import Handlers
from brigand.common.spec.definition import accepted
from brigand.common.spec.options import BASELINES
from brigand.proto.control_pb2 import Json
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.rounds_pb2 import Seat
from brigand.proto.search_pb2 import CallsRequest, LeaseReply, LeaseRequest
from brigand.server.coordinators.calls.coordinator import CallsCoordinator
from brigand.server.coordinators.calls.resume import resumed
from brigand.server.storage.committer import GroupCommitter

# With the longest names and errors, a page of this many calls is still within the limit on a message.
PAGE_CALLS = 10_000


class SearchService:
    def __init__(self, committer: GroupCommitter) -> None:
        self._committer, self._experiments = committer, committer.experiments

    def handlers(self) -> Handlers:
        return {
            methods.LEASE: self.lease,
            methods.HEARTBEAT: self.heartbeat,
            methods.LIST_CALLS: self.list_calls,
            methods.RESUME: self.resume,
        }

    async def _coordinator(self, experiment: int | str) -> CallsCoordinator:
        return (await self._experiments.get(experiment)).as_kind(CallsCoordinator)

    async def lease(self, request: LeaseRequest) -> LeaseReply:
        coordinator = await self._coordinator(request.experiment)
        try:
            return coordinator.lease(request, time.time())
        finally:
            await self._committer.stored(coordinator)

    async def heartbeat(self, seat: Seat) -> Empty:
        (await self._coordinator(seat.experiment)).roster.beat(seat.member, time.time())
        return Empty()

    async def list_calls(self, request: CallsRequest) -> Json:
        coordinator = await self._experiments.get(request.experiment)
        if not isinstance(coordinator, CallsCoordinator) or request.start >= len(coordinator.log):
            return Json(text=json.dumps({"next": request.start}))
        log, last = coordinator.log, min(request.start + PAGE_CALLS, len(coordinator.log))
        await self._committer.stored(coordinator)
        columns = await asyncio.to_thread(log.columns, coordinator.definition, request.start, last)
        return Json(text=json.dumps({"next": last, "columns": columns}))

    async def resume(self, sent: Definition) -> Empty:
        definition, coordinator = accepted(sent), await self._coordinator(sent.name)
        if definition.settings.algorithm in BASELINES:
            raise InputError(f"{definition.settings.algorithm} is a baseline, which only `brigand simulate` plays")
        if definition.settings.live:
            raise ConflictError(f"{sent.name} does not serve live traffic; give --budget, --horizon or --agents")
        if coordinator.definition.request != definition.request or not definition.request:
            old, coordinator = coordinator, self._experiments.replace(coordinator, *resumed(coordinator, definition))  # type: ignore[assignment]
            self._committer.changed(old)  # Lets go of the calls that were waiting for it.
        await self._committer.stored(coordinator)
        return Empty()
