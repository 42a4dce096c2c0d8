"""The calls of agents that play rounds: each finds its coordinator, hands over a message, and waits for the disk."""

import time
from collections.abc import AsyncIterator

from brigand.common.errors import ConflictError, StaleError
from brigand.common.rpc import methods
from brigand.common.rpc.methods import Handlers
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Notice, Report, Seat, Welcome
from brigand.server.coordinators.report_checks import submit_checked
from brigand.server.coordinators.rounds import RoundsCoordinator
from brigand.server.rpc.search_service import SearchService
from brigand.server.storage.committer import GroupCommitter


class RoundsService:
    def __init__(self, committer: GroupCommitter) -> None:
        self._committer, self._experiments = committer, committer.experiments

    def handlers(self) -> Handlers:
        own: Handlers = {methods.JOIN: self.join, methods.ATTEND: self.attend, methods.EXCHANGE: self.exchange}
        return own | SearchService(self._committer).handlers()

    async def _coordinator(self, experiment: int | str) -> RoundsCoordinator:
        return (await self._experiments.get(experiment)).as_kind(RoundsCoordinator)

    async def join(self, request: JoinRequest) -> Welcome:
        coordinator = await self._coordinator(request.experiment)
        welcome = coordinator.join(request, time.time())
        await self._committer.stored(coordinator)
        return welcome

    async def attend(self, seat: Seat) -> AsyncIterator[Notice]:
        coordinator = await self._coordinator(seat.experiment)
        run, roster = coordinator.run, coordinator.roster
        roster.arrive(seat.member, time.time())
        try:
            yield Notice()
            await self._committer.until(coordinator, lambda: run.stopping or run.ending or not roster.get(seat.member))
            await self._committer.stored(coordinator)
            yield Notice(stop=True)
            await self._committer.until(coordinator, lambda: run.ending or not roster.get(seat.member))
        finally:
            roster.depart(seat.member, time.time())

    async def exchange(self, report: Report) -> Directive:
        coordinator, now = await self._coordinator(report.experiment), time.time()
        try:
            submit_checked(coordinator, report, now)
            self._committer.changed(coordinator)
            await self._committer.until(coordinator, lambda: coordinator.has_answer(report))
            directive = coordinator.answer(report)
        except (StaleError, ConflictError):
            await self._committer.stored(coordinator)
            raise
        await self._committer.stored(coordinator)
        return directive
