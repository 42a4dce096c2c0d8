"""The calls that create, watch, stop and delete experiments of any kind."""

import asyncio
import json
import logging
import time
from contextlib import suppress
from functools import partial

from brigand.common.errors import BrigandError, InputError
from brigand.common.results import Result
from brigand.common.rpc import methods
from brigand.common.rpc.families_client import described
from brigand.common.rpc.methods import Handlers
from brigand.common.spec.definition import accepted
from brigand.common.spec.options import BASELINES
from brigand.proto import control_pb2 as control
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.families_pb2 import FamilyQuery
from brigand.server.families.prior_client import PriorClient
from brigand.server.storage.committer import GroupCommitter
from brigand.server.summary import summarizer

log = logging.getLogger(__name__)

WATCH_HOLD_S = 1.0


class ControlService:
    def __init__(self, committer: GroupCommitter, prior_client: PriorClient) -> None:
        self._committer, self._experiments = committer, committer.experiments
        self._prior_client = prior_client

    def handlers(self) -> Handlers:
        return {
            methods.CREATE: self.create,
            methods.STATUS: self.status,
            methods.WATCH: self.watch,
            methods.LIST: self.listing,
            methods.STOP: self.stop,
            methods.DELETE: self.delete,
            **{method: partial(self._prior_client.relay, method) for method in methods.FAMILIES},
        }

    async def families(self) -> list[Result] | None:
        """None if the prior service is away."""
        try:
            listing = await self._prior_client.call(methods.LIST_FAMILIES, FamilyQuery())
        except BrigandError:
            return None
        return [described(family) for family in listing.families]

    async def create(self, sent: Definition) -> Empty:
        definition = accepted(sent)
        if definition.settings.algorithm in BASELINES:
            raise InputError(f"{definition.settings.algorithm} is a baseline, which only `brigand simulate` plays")
        if definition.settings.family and not await self._experiments.find(definition.name):
            definition.prior.CopyFrom(await self._prior_client.prior_for(definition))
        coordinator = await self._experiments.create(definition)
        await self._committer.stored(coordinator)
        log.info("created %s", definition.name)
        return Empty()

    async def result(self, name: str, *, details: bool) -> Result:
        coordinator = await self._experiments.get(name)
        summarize = summarizer(coordinator, time.time(), details=details)
        await self._committer.stored(coordinator)
        return await asyncio.to_thread(summarize)

    async def status(self, request: control.StatusRequest) -> control.Json:
        return control.Json(text=json.dumps(await self.result(request.experiment, details=request.details)))

    async def watch(self, request: control.WatchRequest) -> control.Json:
        coordinator = await self._experiments.get(request.experiment)
        with suppress(TimeoutError):
            async with asyncio.timeout(WATCH_HOLD_S):
                await self._committer.until(
                    coordinator, lambda: coordinator.over or coordinator.rounds_played > request.after_round
                )
        news = {"state": coordinator.state, "over": coordinator.over} | coordinator.progress(request.after_round)
        news["followed_by"] = coordinator.definition.followed_by
        await self._committer.stored(coordinator)
        return control.Json(text=json.dumps(news))

    async def listing(self, request: control.ListRequest) -> control.Listing:
        return await self._experiments.listing(request.after)

    async def stop(self, request: control.StopRequest) -> Empty:
        coordinator = await self._experiments.get(request.experiment)
        coordinator.stop(request.winner if request.HasField("winner") else None, time.time())
        await self._committer.stored(coordinator)
        return Empty()

    async def delete(self, request: control.DeleteRequest) -> Empty:
        await self._committer.delete(await self._experiments.get(request.experiment))
        log.info("deleted %s", request.experiment)
        return Empty()
