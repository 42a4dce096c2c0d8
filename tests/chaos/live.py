"""Live Agents in the faulty world: the state machines that ship, with the world in place of their thread.

Each decision is for an arm of its own, so the server's totals say of each reward how often it was counted.
"""

import tempfile
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from brigand.agent.live.arm_values import ArmValues
from brigand.agent.live.core import AgentCore
from brigand.agent.live.local_state import LocalState
from brigand.agent.live.sync.link import SyncScheduler
from brigand.common.errors import UnavailableError
from brigand.common.live.tokens import FORMAT, HEADER, PROBABILITY
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.live_pb2 import RegisterRequest, SyncRequest, Terms
from chaos.world import FAULTY_STEPS, MOST_CALM_STEPS, Caller

DECISIONS = 80
# Nothing connects to it: the world carries the messages.
URL = "brigand+insecure://127.0.0.1:1"


class LiveAgent(Caller):
    def __init__(self, world, definition, ledger):
        self.world, self.ledger = world, ledger
        self.issuer = world.rng.getrandbits(63)
        self.core = AgentCore(Terms(definition=definition), ArmValues(), np.random.default_rng(self.issuer))
        self.core.has_server = self.core.shares = True
        self.state = LocalState(ledger.folder, "x", URL)
        self.link = SyncScheduler(URL, self.core, RegisterRequest(seed=definition), self.state)
        self.link.resume(0)
        self.sync = self.link.sync
        # The arm of each reward that it has taken, and the number of the first update that could have carried it.
        self.reported = {}
        self.send()

    def send(self):
        if self.call:
            self.link.receive(UnavailableError("the call timed out"))
            self.link.problem = None if self.world.rng.random() < 0.5 else self.link.problem
        self.turn += 1
        self.call = "sync", SyncRequest(updates=self.link.updates())
        super().act()

    def act(self):
        world, ledger = self.world, self.ledger
        if ledger.traffic and ledger.arms:
            self.decide(ledger.arms.pop())
        if ledger.traffic and ledger.tokens:
            arm, payload = world.rng.choice(ledger.tokens[-5:])
            if not self.core.redeem(payload, 1.0, world.now):
                self.reported.setdefault(arm, self.sync.begun + 1)
        if ledger.traffic and world.rng.random() < ledger.forgetfulness:
            self.forget_a_registration()
        if ledger.traffic and world.rng.random() < ledger.saving:
            self.save()
        if not self.call or world.rng.random() < 0.5:
            self.send()

    def save(self):
        self.link.save_outbox()
        self.ledger.saved |= self.reported.keys()

    def crash(self):
        """Or close in an outage. Either way it may be in the midst of delivering what another has saved."""
        if self.world.rng.random() < 0.5:
            self.save()
        if self.state._lock:
            self.state._lock.close()

    def decide(self, arm):
        core, now = self.core, self.world.now
        _, probability, draw = core.draw(arm, (arm,), None, now)
        if self.world.rng.random() < 0.7:
            core.sampler.rewards.extend((draw, now, 1.0))
            self.reported[arm] = self.sync.begun + 1
        else:
            key = int.from_bytes(draw[8:16], "little")
            header = HEADER.pack(FORMAT, False, 0, self.issuer, len(self.ledger.tokens), key, now)
            self.ledger.tokens.append((arm, ("x", header + PROBABILITY.pack(probability), draw[24:])))

    def forget_a_registration(self):
        """As after a week of silence, and so not between two copies of one attempt."""
        world = self.world
        repeated = {
            update.registration.agent
            for agent, turn, _, request in world.requests
            if turn == agent.turn
            for update in request.updates
        }
        for coordinator in world.committer.experiments:
            if known := sorted(coordinator.agents.keys() - repeated):
                coordinator.leave(world.rng.choice(known))
                world.committer.changed(coordinator)

    def receive(self, reply):
        self.turn, self.call = self.turn + 1, None
        self.link.receive(reply.answers[:])
        assert self.link.problem is None

    def flushed(self):
        return {arm for arm, update in self.reported.items() if update <= self.link.flushed}


async def play_live(world):
    with tempfile.TemporaryDirectory() as folder, mock.patch("os.fsync"):  # Processes crash here, not the machine.
        await play_in(world, Path(folder))


async def play_in(world, folder):
    rng, names = world.rng, [f"arm-{number}" for number in range(DECISIONS)]
    definition = define("x", Spec(live=True), ArmsTable(names))
    await world.create(definition)
    ledger = SimpleNamespace(traffic=True, arms=names[:], tokens=[], saved=set(), folder=folder)
    ledger.forgetfulness, ledger.saving = rng.choice([0, 0.5]), rng.choice([0, 0.1])
    everyone = []

    def make_agent():
        everyone.append(LiveAgent(world, definition, ledger))
        return everyone[-1]

    world.agents += [make_agent() for _ in range(3)]
    for number in range(FAULTY_STEPS + MOST_CALM_STEPS):
        ledger.traffic = number < FAULTY_STEPS
        await world.step(make_agent, faulty=ledger.traffic)
        caught_up = not ledger.traffic and all(agent.flushed() == agent.reported.keys() for agent in world.agents)
        if caught_up and not any(folder.glob("*/outbox-*")):
            break
    else:
        raise AssertionError("the agents did not catch up once the faults stopped")

    stored = await world.stored()
    assert stored.totals.pulls.max() <= 1, "a reward was counted twice"
    assert stored.live_model.decisions.max() <= 1, "a decision was counted twice"
    counted = {arm for arm, pulls in zip(names, stored.totals.pulls, strict=True) if pulls}
    assert counted <= {arm for agent in everyone for arm in agent.reported}
    promised = ledger.saved.union(*(agent.flushed() for agent in everyone))
    dropped = sum(agent.core.refused["dropped"] for agent in everyone)
    assert len(promised - counted) <= dropped, "a reward was lost in silence"
    assert ledger.forgetfulness or not dropped
