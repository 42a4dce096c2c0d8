"""The calls of live Agents, and those that steer live traffic."""

import time

from brigand.common.errors import ConflictError
from brigand.common.rpc import methods
from brigand.common.rpc.methods import Handlers
from brigand.proto.control_pb2 import ArmsChange
from brigand.proto.experiment_pb2 import Definition, Empty
from brigand.proto.live_pb2 import Claims, Delta, RegisterRequest, Registration, View
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.identity import Identity
from brigand.server.rpc.control_service import ControlService
from brigand.server.storage.committer import GroupCommitter


class LiveService:
    def __init__(self, committer: GroupCommitter, identity: Identity, control: ControlService) -> None:
        self._committer, self._experiments = committer, committer.experiments
        self._identity = identity
        self._control = control

    def handlers(self) -> Handlers:
        return {
            methods.REGISTER: self.register,
            methods.SYNC: self.sync,
            methods.REDEEM: self.redeem,
            methods.LEAVE: self.leave,
            methods.CHANGE_ARMS: self.change_arms,
        }

    async def _coordinator(self, experiment: int | str) -> LiveCoordinator:
        return (await self._experiments.get(experiment)).as_kind(LiveCoordinator)

    async def register(self, request: RegisterRequest) -> Registration:
        seed = request.seed
        if seed.arms and not await self._experiments.find(seed.name):
            seeded = Definition(name=seed.name, arms=seed.arms, settings=seed.settings)
            seeded.settings.live = True
            try:
                await self._control.create(seeded)
            except ConflictError:
                if not await self._experiments.find(seed.name):  # Or else another agent was quicker.
                    raise
        coordinator, now = await self._coordinator(seed.name), time.time()
        coordinator.check_agrees(seed.settings)
        registration = Registration(experiment=coordinator.definition.uid, agent=self._experiments.new_id())
        coordinator.register(registration.agent, request.label, now)
        coordinator.honour(request.token_key)
        registration.view.CopyFrom(coordinator.view(Delta(), now))
        registration.view.token_keys.extend(self._identity.token_keys)
        await self._committer.stored(coordinator)
        return registration

    async def sync(self, delta: Delta) -> View:
        coordinator, now = await self._coordinator(delta.experiment), time.time()
        view = coordinator.sync(delta, now)
        view.token_keys.extend(self._identity.token_keys)
        await self._committer.stored(coordinator)
        return view

    async def redeem(self, claims: Claims) -> Empty:
        coordinator = await self._coordinator(claims.experiment)
        coordinator.redeem(claims.claims, time.time())
        await self._committer.stored(coordinator)
        return Empty()

    async def leave(self, delta: Delta) -> Empty:
        coordinator = await self._coordinator(delta.experiment)
        coordinator.leave(delta.agent)
        await self._committer.stored(coordinator)
        return Empty()

    async def change_arms(self, change: ArmsChange) -> Empty:
        coordinator = await self._coordinator(change.experiment)
        coordinator.change_arms(change)
        await self._committer.stored(coordinator)
        return Empty()
