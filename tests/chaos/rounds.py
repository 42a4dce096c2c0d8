"""Agents of an experiment in rounds, in the faulty world."""

import numpy as np

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.algorithms.elimination.protocol import Task
from brigand.common.errors import StaleError, UnavailableError
from brigand.common.rpc import methods
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.packing import unpack_counts
from brigand.proto.families_pb2 import FamilyQuery
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Seat, Welcome
from brigand.server.coordinators.rounds import counts_in
from brigand.server.families.deliveries import delivery_of
from chaos.world import FAULTY_STEPS, MOST_CALM_STEPS, Caller


class Member(Caller):
    def __init__(self, world, sent, acknowledged):
        self.world, self.sent, self.acknowledged = world, sent, acknowledged
        self.member, self.seat, self.stream = 0, None, None
        self.join()

    def join(self):
        self.hang_up()
        self.seat = None
        self.ask("join", JoinRequest(experiment="x", request=self.world.rng.getrandbits(63), replaces=self.member))

    def hang_up(self):
        if self.stream:
            self.stream.cancel()

    def cut_off(self):
        super().cut_off()
        self.hang_up()

    async def attend(self):
        try:
            async for _ in self.world.services["attend"](self.seat):
                pass
        except UnavailableError:
            pass

    def act(self):
        super().act()
        if self.seat and self.world.now >= self.cut_until and (not self.stream or self.stream.done()):
            self.stream = self.world.start(self.attend())

    def report(self, report):
        self.key = self.rank, report.round
        self.sent[self.key] = report
        self.ask("exchange", report)

    def receive(self, reply):
        if isinstance(reply, StaleError):
            self.join()
        elif isinstance(reply, Welcome) and reply.admission == Welcome.SEATED:
            self.rank, self.member = reply.rank, reply.member
            self.seat = Seat(experiment=reply.definition.uid, member=reply.member)
            self.policy = RoundsAgent(reply, SimulatedSource(reply.definition, reply.rank))
            self.report(self.policy.open())
        elif isinstance(reply, Directive) and reply.task != Directive.DONE:
            self.acknowledged.add(self.key)
            self.report(self.policy.follow(reply))
        elif isinstance(reply, Directive) or reply.admission == Welcome.ENDED:
            self.call = self.seat = None
            self.turn += 1


def check_every_arm_has_an_owner(coordinator):
    """Each arm that is still in is with a member; or its holder was lost, and it is soon dealt again."""
    run, alive = coordinator.run, set(np.flatnonzero(~coordinator.eliminated()).tolist())
    assert alive
    if coordinator.settings.algorithm in ("pooled", "dpe2") or not run.round or run.unsettled or run.ending:
        return
    algorithm, under_rule = coordinator.algorithm, coordinator.settings.algorithm != "elimination"
    if run.current.task == Directive.STEP and algorithm.stored.task == Task.SAMPLE:
        assert set(algorithm.holders[list(alive)].tolist()) <= {member.rank for member in run.members}
    elif run.current.task == Directive.STEP and algorithm.stored.task == Task.FILL_ORDER and under_rule:
        assert {arm for member in run.members for arm in coordinator.last_sent(member).order.arms} == alive


async def play_rounds(world, algorithm):
    rng, sent, acknowledged = world.rng, {}, set()
    arms, agents = rng.choice([1, 2, 5, 12, 30]), rng.randint(1, 5)
    table = ArmsTable([f"arm-{number}" for number in range(arms)], [rng.random() for _ in range(arms)])
    horizon = rng.choice([3, 25] if algorithm in ("pooled", "dpe2") else [3, 400, 10**6])
    family, seed = rng.choice([None, "f"]), rng.getrandbits(30)
    spec = Spec(algorithm=algorithm, agents=agents, horizon=horizon, seed=seed, patience=20, family=family)
    await world.create(define("x", spec, table))

    def make_agent():
        return Member(world, sent, acknowledged)

    world.agents += [make_agent() for _ in range(max(agents + rng.choice([-1, 0, 0, 1]), 1))]
    for number in range(FAULTY_STEPS + MOST_CALM_STEPS):
        await world.step(make_agent, faulty=number < FAULTY_STEPS)
        for coordinator in world.committer.experiments:
            check_every_arm_has_an_owner(coordinator)
        if not any(agent.call for agent in world.agents):
            break

    stored = await world.stored()
    assert stored.state == "finished", "it did not end once the faults stopped"
    counted = {(rank, number) for number, record in enumerate(stored.history) for rank in record.ranks}
    assert acknowledged <= counted
    pulls, rewards = np.zeros(arms), np.zeros(arms)
    for key in counted:
        pulled, evidence = unpack_counts(counts_in(sent[key]))
        pulls[pulled] += evidence.pulls
        rewards[pulled] += evidence.total
    assert (stored.totals.pulls.tolist(), stored.totals.total.tolist()) == (pulls.tolist(), rewards.tolist())
    assert pulls.sum() <= agents * horizon
    if family and pulls.any():
        await world.deliver_all()
        assert max(world.delivered, key=lambda task: task.version) == delivery_of(stored).task
        assert world.families.call(methods.SHOW_FAMILY, FamilyQuery(family=family)).simulated == 1
