"""Live Agents in the faulty world: the state machines that ship, with the world in place of their thread.

Each decision is for an arm of its own, so the server's totals say of each reward how often it was counted.
"""

from types import SimpleNamespace

import numpy as np

from brigand.agent.live.core import AgentCore
from brigand.agent.live.sync import SyncState
from brigand.common.live.tokens import FORMAT, HEADER, PROBABILITY
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.live_pb2 import RegisterRequest, SyncRequest, Terms
from chaos.world import FAULTY_STEPS, MOST_CALM_STEPS, Caller

DECISIONS = 80


class LiveAgent(Caller):
    def __init__(self, world, definition, ledger):
        self.world, self.ledger = world, ledger
        self.issuer = world.rng.getrandbits(63)
        self.core = AgentCore(Terms(definition=definition), np.random.default_rng(self.issuer), has_server=True)
        self.sync = SyncState(self.core, RegisterRequest(seed=definition))
        # The arm of each reward that it has taken, and the number of the first update that could have carried it.
        self.reported = {}
        self.send()

    def send(self):
        self.turn += 1
        self.call = "sync", SyncRequest(updates=[self.sync.update(self.world.now)])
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
            self.be_forgotten()
        if not self.call or world.rng.random() < 0.5:  # It is time to sync, or the call has timed out.
            self.send()

    def decide(self, arm):
        core, now = self.core, self.world.now
        core.refill(arm, [arm], now)
        _, probability, draw = next(core.pool.by_key[arm])
        if self.world.rng.random() < 0.7:
            core.pool.rewards.extend((draw, now, 1.0))
            self.reported[arm] = self.sync.begun + 1
        else:
            key = int.from_bytes(draw[8:16], "little")
            header = HEADER.pack(FORMAT, False, 0, self.issuer, len(self.ledger.tokens), key, now)
            self.ledger.tokens.append((arm, ("x", header + PROBABILITY.pack(probability), draw[24:])))

    def be_forgotten(self):
        """As after a week of silence, and so not between two copies of one attempt."""
        if not any(request[:2] == (self, self.turn) for request in self.world.requests):
            for coordinator in self.world.committer.experiments:
                coordinator.leave(self.sync.outbox.state.registration.agent)
                self.world.committer.changed(coordinator)

    def receive(self, reply):
        self.turn, self.call = self.turn + 1, None
        assert self.sync.receive(reply.answers[0], self.world.now) is None

    def flushed(self):
        return {arm for arm, update in self.reported.items() if update <= self.sync.flushed}


async def play_live(world):
    names = [f"arm-{number}" for number in range(DECISIONS)]
    definition = define("x", Spec(live=True), ArmsTable(names))
    await world.create(definition)
    ledger = SimpleNamespace(traffic=True, arms=names[:], tokens=[], forgetfulness=world.rng.choice([0, 0.3]))
    everyone = []

    def make_agent():
        everyone.append(LiveAgent(world, definition, ledger))
        return everyone[-1]

    world.agents += [make_agent() for _ in range(3)]
    for number in range(FAULTY_STEPS + MOST_CALM_STEPS):
        ledger.traffic = number < FAULTY_STEPS
        await world.step(make_agent, faulty=ledger.traffic)
        if not ledger.traffic and all(agent.flushed() == agent.reported.keys() for agent in world.agents):
            break
    else:
        raise AssertionError("the agents did not catch up once the faults stopped")

    stored = await world.stored()
    assert stored.totals.pulls.max() <= 1, "a reward was counted twice"
    assert stored.live_model.decisions.max() <= 1, "a decision was counted twice"
    counted = {arm for arm, pulls in zip(names, stored.totals.pulls, strict=True) if pulls}
    assert counted <= {arm for agent in everyone for arm in agent.reported}
    for agent in everyone:
        assert len(agent.flushed() - counted) <= agent.core.refused["dropped"], "a reward was lost in silence"
        assert ledger.forgetfulness or not agent.core.refused["dropped"]
