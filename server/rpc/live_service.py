"""The calls of live Agents, and those that steer live traffic."""

import asyncio
import logging
import time

from brigand.common.errors import BrigandError, ConflictError, NotFoundError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.rpc.live_methods import SYNC
from brigand.common.rpc.methods import Handlers
from brigand.common.rpc.status import STATUS_OF_ERROR, details_of
from brigand.proto.control_pb2 import ArmsChange
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.live_pb2 import Answer, RegisterRequest, SigningKey, SyncReply, SyncRequest, Update
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.identity import Identity
from brigand.server.rpc.control_service import ControlService
from brigand.server.storage.committer import GroupCommitter

log = logging.getLogger(__name__)


class LiveService:
    def __init__(self, committer: GroupCommitter, identity: Identity, control: ControlService) -> None:
        self._committer, self._experiments = committer, committer.experiments
        self._identity = identity
        self._control = control
        self._secrets: list[bytes] = []
        self._keys: list[SigningKey] = []
        self._uncounted: dict[LiveCoordinator, list[tuple[Update, Answer]]] = {}

    def handlers(self) -> Handlers:
        return {SYNC: self.sync, methods.CHANGE_ARMS: self.change_arms}

    async def _coordinator(self, experiment: int | str) -> LiveCoordinator:
        return (await self._experiments.get(experiment)).as_kind(LiveCoordinator)

    async def sync(self, request: SyncRequest) -> SyncReply:
        """An experiment may be created first, and views come last, so that they have all that the request brought."""
        reply, touched, senders = SyncReply(), set[LiveCoordinator](), []
        for update in request.updates:
            answer = reply.answers.add()
            if own := await self._sender(update, answer):
                senders.append((own, update, answer))
                touched.add(own)
            for group in update.token_rewards:
                try:
                    touched.add(coordinator := await self._coordinator(group.experiment))
                    coordinator.redeem(group.rows, time.time(), update.registration.agent)
                except (NotFoundError, ConflictError):
                    answer.undeliverable += len(group.rows)
        for own, update, answer in senders:
            if not update.HasField("register"):
                self._uncounted.setdefault(own, []).append((update, answer))
        try:
            await asyncio.sleep(0)  # The other calls that have arrived add their deltas, to be counted in one pass.
        finally:
            self._count()
        for own, update, answer in senders:
            if update.HasField("known"):
                own.view(update.known, self._signing_keys(), time.time(), answer.view, update.registration.agent)
        if len(touched) == 1:
            await self._committer.stored(touched.pop())  # Without the cost of a task.
        elif touched:
            await asyncio.gather(*map(self._committer.stored, touched))
        return reply

    async def _sender(self, update: Update, answer: Answer) -> LiveCoordinator | None:
        """The sender's own experiment, unless that is refused."""
        try:
            if update.HasField("register"):
                return await self._register(update.register, answer)
            return await self._coordinator(update.registration.experiment)
        except UnavailableError:
            raise
        except BrigandError as error:
            _refuse(answer, error)
            return None

    def _count(self) -> None:
        while self._uncounted:
            coordinator, waiting = self._uncounted.popitem()
            try:
                faults = coordinator.count([(each.registration.agent, each.delta) for each, _ in waiting], time.time())
            except Exception:
                # Were this call alone to fail, the others would say that their deltas had been counted.
                log.exception("could not count live traffic")
                faults = [UnavailableError("the server failed to count a delta; its log has the cause")] * len(waiting)
            for (update, answer), fault in zip(waiting, faults, strict=True):
                if fault:
                    _refuse(answer, fault)
                elif update.leave:
                    coordinator.leave(update.registration.agent)

    def _signing_keys(self) -> list[SigningKey]:
        """The same list for as long as the keys are the same."""
        identity = self._identity
        if identity.token_keys != self._secrets:
            self._secrets = identity.token_keys
            self._keys = [SigningKey(secret=key, retired_at=identity.retired_at.get(key, 0)) for key in self._secrets]
        return self._keys

    async def _register(self, request: RegisterRequest, answer: Answer) -> LiveCoordinator:
        seed = request.seed
        if request.create and not await self._experiments.find(seed.name):
            seeded = Definition(name=seed.name, arms=seed.arms, settings=seed.settings, history=seed.history)
            seeded.settings.live = True
            try:
                await self._control.create(seeded)
            except ConflictError:
                if not await self._experiments.find(seed.name):  # Or else another agent was quicker.
                    raise
        coordinator = await self._coordinator(seed.name)
        coordinator.register(agent := self._experiments.new_id(), request, time.time())
        answer.registration.experiment, answer.registration.agent = coordinator.definition.uid, agent
        return coordinator

    async def change_arms(self, change: ArmsChange) -> Empty:
        coordinator = await self._coordinator(change.experiment)
        coordinator.change_arms(change)
        await self._committer.stored(coordinator)
        return Empty()


def _refuse(answer: Answer, error: BrigandError) -> None:
    answer.status, answer.error = STATUS_OF_ERROR[type(error)], details_of(error)
