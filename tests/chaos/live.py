"""Live Agents in the faulty world."""

from collections import Counter
from types import SimpleNamespace

import numpy as np

from brigand.agent.live.core import AgentCore
from brigand.agent.live.learner import Learner
from brigand.agent.live.outbox import by_experiment
from brigand.common.live.tokens import TokenPayload
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.packing import unpack_rows
from brigand.proto.live_pb2 import RegisterRequest, Terms
from chaos.world import FAULTY_STEPS, MOST_CALM_STEPS, Caller


class LiveAgent(Caller):
    def __init__(self, world, definition, ledger):
        self.world, self.ledger = world, ledger
        self.issuer = world.rng.getrandbits(63)
        self.core = AgentCore(Learner(Terms(definition=definition)), np.random.default_rng(self.issuer), connected=True)
        self.ask("register", RegisterRequest(seed=definition))

    def act(self):
        super().act()
        world, core, ledger = self.world, self.core, self.ledger
        if not ledger.traffic:
            return
        core.refill(None, world.now)
        arm, _, cell = next(core.cards)
        if world.rng.random() < 0.7:
            core.rewards.extend((cell, 1.0))
            ledger.made[self.issuer] += 1
        else:
            key = core.learner.keys.item(core.learner.arms.index(arm))
            ledger.tickets.append(TokenPayload("x", False, 0, self.issuer, len(ledger.tickets), key, world.now))
        if ledger.tickets:
            core.claim(world.rng.choice(ledger.tickets[-5:]), 0, world.now)

    def receive(self, reply):
        (method, request), outbox, ledger = self.call, self.core.outbox, self.ledger
        if method == "register":
            self.registration = reply
            self.core.take_view(reply.view, self.world.now)
        elif method == "sync":
            ledger.acknowledged[self.issuer] += outbox.rewards_in_flight()
            outbox.in_flight = None
            self.core.take_view(reply, self.world.now)
        else:
            ledger.redeemed |= {outbox.claims.popleft()[0] for _ in request.claims}
        if outbox.claims and method == "sync":
            self.ask("redeem", *by_experiment(outbox.oldest_claims(9)))
            return
        delta = self.core.next_delta(self.world.now)
        delta.experiment, delta.agent = self.registration.experiment, self.registration.agent
        ledger.deltas[delta.agent, delta.number] = sum(unpack_rows(b.table, 4)[1].sum() for b in delta.buckets)
        self.ask("sync", delta)


async def play_live(world):
    definition = define("x", Spec(live=True), ArmsTable(["a", "b", "c"]))
    await world.create(definition)
    ledger = SimpleNamespace(
        traffic=True, made=Counter(), acknowledged=Counter(), deltas={}, tickets=[], redeemed=set()
    )
    everyone = []

    def make_agent():
        everyone.append(LiveAgent(world, definition, ledger))
        return everyone[-1]

    world.agents += [make_agent() for _ in range(3)]
    for number in range(FAULTY_STEPS + MOST_CALM_STEPS):
        ledger.traffic = number < FAULTY_STEPS
        await world.step(make_agent, faulty=ledger.traffic)
        settled = (
            ledger.made[a.issuer] == ledger.acknowledged[a.issuer] and not a.core.outbox.claims for a in world.agents
        )
        if not ledger.traffic and all(settled):
            break
    else:
        raise AssertionError("the agents did not catch up once the faults stopped")

    # Plain rewards are all 1 and those by token all 0, so the totals tell them apart.
    stored = await world.stored()
    plain, by_token = stored.totals.total.sum(), stored.pulls - stored.totals.total.sum()
    counted = [size for (agent, number), size in ledger.deltas.items() if number <= stored.agents[agent].number]
    assert ledger.acknowledged.total() <= plain == sum(counted)
    in_doubt = {claim[0] for agent in everyone if agent not in world.agents for claim in agent.core.outbox.claims}
    assert len(ledger.redeemed) <= by_token <= len(ledger.redeemed | in_doubt)
