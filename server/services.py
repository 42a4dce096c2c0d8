"""The gRPC driver of the coordinators: each call finds its own, hands over a message, and waits for the disk."""

import asyncio
import json
import logging
import os
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from brigand.common import methods
from brigand.common.defining import accepted
from brigand.common.errors import BrigandError, ConflictError, InputError, StaleError
from brigand.common.families import described
from brigand.common.methods import Method
from brigand.common.results import Result
from brigand.common.spec import BASELINES
from brigand.proto import control_pb2 as control
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.families_pb2 import FamilyQuery
from brigand.proto.live_pb2 import Claims, Delta, RegisterRequest, Registration, View
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Notice, Report, Seat, Welcome
from brigand.server.checks import submit_checked
from brigand.server.coordinator import Coordinator
from brigand.server.details import round_table
from brigand.server.families.courier import Courier, open_courier
from brigand.server.identity import Identity
from brigand.server.keeper import Keeper
from brigand.server.live import LiveCoordinator
from brigand.server.rounds import RoundsCoordinator
from brigand.server.summary import summarizer

log = logging.getLogger(__name__)

WATCH_HOLD_S = 1.0


def _in_rounds(coordinator: Coordinator) -> RoundsCoordinator:
    if isinstance(coordinator, RoundsCoordinator):
        return coordinator
    raise ConflictError(
        f"{coordinator.definition.name} serves live traffic through brigand.Agent; "
        "for `brigand agent`, create an experiment with --agents, --horizon or --budget"
    )


def _live(coordinator: Coordinator) -> LiveCoordinator:
    if isinstance(coordinator, LiveCoordinator):
        return coordinator
    raise ConflictError(
        f"{coordinator.definition.name} is played in rounds by `brigand agent`; for live traffic, "
        "create an experiment with --algorithm pooled and no --agents, --horizon or --budget"
    )


class Services:
    def __init__(self, keeper: Keeper, identity: Identity, courier: Courier) -> None:
        self._keeper, self._registry, self._identity, self._courier = keeper, keeper.registry, identity, courier

    def handlers(self) -> dict[Method[Any, Any], Callable[[Any], Any]]:
        return {
            methods.JOIN: self.join,
            methods.ATTEND: self.attend,
            methods.EXCHANGE: self.exchange,
            methods.REGISTER: self.register,
            methods.SYNC: self.sync,
            methods.REDEEM: self.redeem,
            methods.LEAVE: self.leave,
            methods.CREATE: self.create,
            methods.STATUS: self.status,
            methods.WATCH: self.watch,
            methods.LIST: self.list,
            methods.STOP: self.stop,
            methods.DELETE: self.delete,
            methods.CHANGE_ARMS: self.change_arms,
            **{method: partial(self._courier.relay, method) for method in methods.FAMILIES},
        }

    async def families(self) -> list[Result] | None:
        """None if the prior service is away."""
        try:
            listing = await self._courier.call(methods.LIST_FAMILIES, FamilyQuery())
        except BrigandError:
            return None
        return [described(family) for family in listing.families]

    def _named(self, name: str) -> Coordinator:
        return self._registry.named(name, time.time())

    async def _acknowledged(self, coordinator: Coordinator) -> Empty:
        await self._keeper.stored(coordinator)
        return Empty()

    async def join(self, request: JoinRequest) -> Welcome:
        coordinator = _in_rounds(self._named(request.experiment))
        welcome = coordinator.join(request, time.time())
        await self._keeper.stored(coordinator)
        return welcome

    async def attend(self, seat: Seat) -> AsyncIterator[Notice]:
        coordinator = _in_rounds(self._registry.with_uid(seat.experiment, time.time()))
        run, roster = coordinator.run, coordinator.roster
        roster.arrive(seat.member, time.time())
        try:
            yield Notice()
            await self._keeper.until(coordinator, lambda: run.stopping or run.ending or not roster.get(seat.member))
            await self._keeper.stored(coordinator)
            yield Notice(stop=True)
            await self._keeper.until(coordinator, lambda: run.ending or not roster.get(seat.member))
        finally:
            roster.depart(seat.member, time.time())

    async def exchange(self, report: Report) -> Directive:
        now = time.time()
        coordinator = _in_rounds(self._registry.with_uid(report.experiment, now))
        try:
            submit_checked(coordinator, report, now)
            self._keeper.changed(coordinator)
            await self._keeper.until(coordinator, lambda: coordinator.has_answer(report))
            directive = coordinator.answer(report)
        except (StaleError, ConflictError):
            await self._keeper.stored(coordinator)
            raise
        await self._keeper.stored(coordinator)
        return directive

    async def register(self, request: RegisterRequest) -> Registration:
        seed = request.seed
        if seed.arms and not self._registry.find(seed.name, time.time()):
            seeded = Definition(name=seed.name, arms=seed.arms, settings=seed.settings)
            seeded.settings.live = True
            try:
                await self.create(seeded)
            except ConflictError:
                if not self._registry.find(seed.name, time.time()):  # Or else another agent was quicker.
                    raise
        coordinator, now = _live(self._named(seed.name)), time.time()
        coordinator.check_agrees(seed.settings)
        registration = Registration(experiment=coordinator.definition.uid, agent=self._registry.new_id())
        coordinator.register(registration.agent, request.label, now)
        coordinator.honour(request.token_key)
        registration.view.CopyFrom(coordinator.view(Delta(), now))
        registration.view.token_keys.extend(self._identity.token_keys)
        await self._keeper.stored(coordinator)
        return registration

    async def sync(self, delta: Delta) -> View:
        now = time.time()
        coordinator = _live(self._registry.with_uid(delta.experiment, now))
        view = coordinator.sync(delta, now)
        view.token_keys.extend(self._identity.token_keys)
        await self._keeper.stored(coordinator)
        return view

    async def redeem(self, claims: Claims) -> Empty:
        coordinator = _live(self._named(claims.experiment))
        coordinator.redeem(claims.claims, time.time())
        return await self._acknowledged(coordinator)

    async def leave(self, delta: Delta) -> Empty:
        coordinator = _live(self._registry.with_uid(delta.experiment, time.time()))
        coordinator.leave(delta.agent)
        return await self._acknowledged(coordinator)

    async def create(self, sent: Definition) -> Empty:
        definition = accepted(sent)
        if definition.settings.algorithm in BASELINES:
            raise InputError(f"{definition.settings.algorithm} is a baseline, which only `brigand simulate` plays")
        if definition.settings.family and not self._registry.find(definition.name, time.time()):
            definition.prior.CopyFrom(await self._courier.prior_for(definition))
        coordinator = self._registry.create(definition, time.time())
        await self._keeper.stored(coordinator)
        log.info("created %s", definition.name)
        return Empty()

    async def result(self, name: str, *, details: bool) -> Result:
        coordinator = self._named(name)
        summarize = summarizer(coordinator, time.time(), details=details)
        await self._keeper.stored(coordinator)
        return await asyncio.to_thread(summarize)

    async def status(self, request: control.StatusRequest) -> control.Json:
        return control.Json(text=json.dumps(await self.result(request.experiment, details=request.details)))

    async def watch(self, request: control.WatchRequest) -> control.Json:
        coordinator = self._named(request.experiment)
        history = coordinator.history if isinstance(coordinator, RoundsCoordinator) else []
        with suppress(TimeoutError):
            async with asyncio.timeout(WATCH_HOLD_S):
                await self._keeper.until(coordinator, lambda: coordinator.over or len(history) > request.after_round)
        news: dict[str, Any] = {"state": coordinator.state, "over": coordinator.over, "awaited": 0, "rounds": []}
        if isinstance(coordinator, RoundsCoordinator):
            news |= {"awaited": coordinator.awaited, "rounds": round_table(coordinator, request.after_round)}
        await self._keeper.stored(coordinator)
        return control.Json(text=json.dumps(news))

    async def list(self, request: control.ListRequest) -> control.Listing:
        return self._registry.listing(request.after)

    async def stop(self, request: control.StopRequest) -> Empty:
        coordinator = self._named(request.experiment)
        coordinator.stop(request.winner if request.HasField("winner") else None, time.time())
        return await self._acknowledged(coordinator)

    async def delete(self, request: control.DeleteRequest) -> Empty:
        await self._keeper.delete(self._named(request.experiment))
        log.info("deleted %s", request.experiment)
        return Empty()

    async def change_arms(self, change: control.ArmsChange) -> Empty:
        coordinator = _live(self._named(change.experiment))
        coordinator.change_arms(change)
        return await self._acknowledged(coordinator)


@asynccontextmanager
async def open_services(keeper: Keeper, identity: Identity, priors: str | os.PathLike[str]) -> AsyncIterator[Services]:
    async with open_courier(keeper, priors) as courier:
        yield Services(keeper, identity, courier)
