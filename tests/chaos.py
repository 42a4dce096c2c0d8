"""A seeded world of the real services, store and agents' state machines, in which everything that can go wrong does.

Messages are lost, repeated, delayed and reordered; commits fail; agents and the server crash; links are cut. Then the
faults stop, and the experiment must end with exact totals. For many seeds: python tests/chaos.py FIRST COUNT
"""

import asyncio
import logging
import random
import sys
import tempfile
from collections import Counter
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np

from brigand.agent.desk import Desk
from brigand.agent.learner import Learner
from brigand.agent.outbox import by_experiment
from brigand.agent.policies import make_policy
from brigand.agent.sources import SimulatedSource
from brigand.agent.tokens import Ticket
from brigand.common.defining import define
from brigand.common.errors import StaleError, UnavailableError
from brigand.common.spec import Spec
from brigand.common.tables import ArmsTable
from brigand.common.wire import unpack_counts, unpack_rows
from brigand.proto.live_pb2 import RegisterRequest, Terms
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Seat, Welcome
from brigand.server.details import holders
from brigand.server.elimination import ELIMINATED
from brigand.server.keeper import Keeper
from brigand.server.registry import Registry
from brigand.server.services import Services
from brigand.server.store import Store

FAULTY_STEPS, MOST_CALM_STEPS = 500, 20_000


def copied(message):
    return type(message).FromString(message.SerializeToString())


class SlowDisk:
    """Stands in for the store's thread, so that the world decides when, and whether, a commit happens."""

    def __init__(self):
        self.job = None

    def submit(self, write, changes):
        self.job = Future(), write, changes
        return self.job[0]

    def commit(self, *, written, told):
        (future, write, changes), self.job = self.job, None
        if written:
            write(changes)
        if told:
            future.set_result(None)
        else:
            future.set_exception(UnavailableError("the disk is full"))


class World:
    def __init__(self, seed, folder):
        self.rng, self.now = random.Random(seed), 1.8e9
        self.store = Store(folder / "store.sqlite")
        self.store._writer.execute("PRAGMA synchronous=OFF")  # Processes crash here, not the machine.
        self.requests, self.replies, self.agents = [], [], []
        self.calls = []
        self.start_server()

    def clock(self):
        return self.now

    def start_server(self):
        self.keeper = Keeper(Registry(self.store, self.rng), self.store)
        self.keeper._writer = self.disk = SlowDisk()
        self.services = Services(self.keeper, SimpleNamespace(token_keys=[]), courier=None)

    async def crash_server(self):
        if self.disk.job and self.rng.random() < 0.5:
            self.disk.job[1](self.disk.job[2])
        for task in filter(None, (*self.calls, self.keeper._committer)):
            task.cancel()
        await self.settle()
        self.start_server()

    async def settle(self):
        for _ in range(7):
            await asyncio.sleep(0)
        for call in [call for call in self.calls if call.done()]:
            self.calls.remove(call)
            call.cancelled() or call.result()

    def start(self, coroutine):
        self.calls.append(asyncio.ensure_future(coroutine))
        return self.calls[-1]

    async def serve(self, agent, turn, method, request):
        try:
            reply = copied(await getattr(self.services, method)(copied(request)))
        except (StaleError, UnavailableError) as error:
            reply = error
        self.replies.append((agent, turn, reply))

    def take(self, messages, faulty):
        """Any of them, and so in any order. With faults it may be lost, or stay to arrive again."""
        place, fate = self.rng.randrange(len(messages)), self.rng.random() if faulty else 1
        message = messages[place] if fate < 0.1 else messages.pop(place)
        return None if 0.1 <= fate < 0.2 else message

    async def step(self, make_agent, *, faulty):
        rng, agent = self.rng, self.rng.choice(self.agents)
        roll = rng.random()
        if faulty and roll < 0.01:
            await self.crash_server()
        elif faulty and roll < 0.02:
            agent.cut_off()
            self.agents.remove(agent)
            self.agents.append(make_agent())
        elif faulty and roll < 0.03:
            agent.cut_off()
        elif roll < 0.08:
            self.now += rng.expovariate(1 / 4) if faulty else 0.5
            self.keeper.tick()
        elif roll < 0.2 or not (self.requests or self.replies or self.disk.job):
            agent.act()
        elif self.disk.job and roll < 0.45:
            luck = rng.random() if faulty else 1
            self.disk.commit(written=luck > 0.04, told=luck > 0.06)
        elif self.requests and (roll < 0.75 or not self.replies):
            if request := self.take(self.requests, faulty):
                self.start(self.serve(*request))
        elif self.replies and (reply := self.take(self.replies, faulty)):
            receiver, turn, message = reply
            if receiver in self.agents and turn == receiver.turn and not isinstance(message, UnavailableError):
                receiver.receive(message)
        await self.settle()

    async def create(self, definition):
        self.start(self.services.create(definition))
        await self.settle()
        self.disk.commit(written=True, told=True)
        await self.settle()

    def stored(self):
        """The experiment as a restarted server would find it."""
        return Registry(self.store, self.rng).named("x", self.now)


class Caller:
    """Has one call outstanding, which it repeats until it is answered."""

    turn, call, cut_until = 0, None, 0

    def ask(self, method, request):
        self.turn, self.call = self.turn + 1, (method, copied(request))
        self.act()

    def act(self):
        if self.call and self.world.now >= self.cut_until:
            self.world.requests.append((self, self.turn, *self.call))

    def cut_off(self):
        self.cut_until = self.world.now + self.world.rng.uniform(0, 30)


class RoundsAgent(Caller):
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
            async for _ in self.world.services.attend(self.seat):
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
            self.policy = make_policy(reply, SimulatedSource(reply.definition, reply.rank))
            self.report(self.policy.open())
        elif isinstance(reply, Directive) and reply.task != Directive.DONE:
            self.acknowledged.add(self.key)
            self.report(self.policy.follow(reply))
        elif isinstance(reply, Directive) or reply.admission == Welcome.ENDED:
            self.call = self.seat = None
            self.turn += 1


def check_every_arm_has_an_owner(coordinator):
    """Each arm that is still in is with a member; or its holder was lost, and it is soon dealt again."""
    run, alive = coordinator.run, set(np.flatnonzero(holders(coordinator) != ELIMINATED).tolist())
    assert alive
    if coordinator.settings.algorithm == "pooled" or not run.round or run.unsettled or run.ending:
        return
    if run.current.task == Directive.SAMPLE:
        assert set(holders(coordinator)[list(alive)].tolist()) <= {member.rank for member in run.members}
    elif run.current.task == Directive.FILL_ORDER:
        assert {arm for member in run.members for arm in member.reply.order.arms} == alive


async def play_rounds(world, algorithm):
    rng, sent, acknowledged = world.rng, {}, set()
    arms, agents = rng.choice([1, 2, 5, 12, 30]), rng.randint(1, 5)
    table = ArmsTable([f"arm-{number}" for number in range(arms)], [rng.random() for _ in range(arms)])
    horizon = rng.choice([3, 25] if algorithm == "pooled" else [3, 400, 10**6])
    spec = Spec(algorithm=algorithm, agents=agents, horizon=horizon, seed=rng.getrandbits(30), patience=20)
    await world.create(define("x", spec, table))

    def make_agent():
        return RoundsAgent(world, sent, acknowledged)

    world.agents += [make_agent() for _ in range(max(agents + rng.choice([-1, 0, 0, 1]), 1))]
    for number in range(FAULTY_STEPS + MOST_CALM_STEPS):
        await world.step(make_agent, faulty=number < FAULTY_STEPS)
        for coordinator in world.keeper.registry:
            check_every_arm_has_an_owner(coordinator)
        if not any(agent.call for agent in world.agents):
            break

    stored = world.stored()
    assert stored.state == "finished", "it did not end once the faults stopped"
    counted = {(rank, number) for number, record in enumerate(stored.history) for rank in record.ranks}
    assert acknowledged <= counted
    pulls, rewards = np.zeros(arms), np.zeros(arms)
    for key in counted:
        pulled, evidence = unpack_counts(sent[key].counts)
        pulls[pulled] += evidence.pulls
        rewards[pulled] += evidence.total
    assert (stored.totals.pulls.tolist(), stored.totals.total.tolist()) == (pulls.tolist(), rewards.tolist())
    assert pulls.sum() <= agents * horizon


class LiveAgent(Caller):
    def __init__(self, world, definition, ledger):
        self.world, self.ledger = world, ledger
        self.issuer = world.rng.getrandbits(63)
        self.desk = Desk(Learner(Terms(definition=definition)), np.random.default_rng(self.issuer), connected=True)
        self.ask("register", RegisterRequest(seed=definition))

    def act(self):
        super().act()
        world, desk, ledger = self.world, self.desk, self.ledger
        if not ledger.traffic:
            return
        desk.refill(None, world.now)
        arm, _, cell = next(desk.cards)
        if world.rng.random() < 0.7:
            desk.rewards.extend((cell, 1.0))
            ledger.made[self.issuer] += 1
        else:
            key = desk.learner.keys.item(desk.learner.arms.index(arm))
            ledger.tickets.append(Ticket("x", False, 0, self.issuer, len(ledger.tickets), key, world.now))
        if ledger.tickets:
            desk.claim(world.rng.choice(ledger.tickets[-5:]), 0, world.now)

    def receive(self, reply):
        (method, request), outbox, ledger = self.call, self.desk.outbox, self.ledger
        if method == "register":
            self.registration = reply
            self.desk.take_view(reply.view, self.world.now)
        elif method == "sync":
            ledger.acknowledged[self.issuer] += outbox.rewards_in_flight()
            outbox.in_flight = None
            self.desk.take_view(reply, self.world.now)
        else:
            ledger.redeemed |= {outbox.claims.popleft()[0] for _ in request.claims}
        if outbox.claims and method == "sync":
            self.ask("redeem", *by_experiment(outbox.oldest_claims(9)))
            return
        delta = self.desk.next_delta(self.world.now)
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
            ledger.made[a.issuer] == ledger.acknowledged[a.issuer] and not a.desk.outbox.claims for a in world.agents
        )
        if not ledger.traffic and all(settled):
            break
    else:
        raise AssertionError("the agents did not catch up once the faults stopped")

    # Plain rewards are all 1 and those by token all 0, so the totals tell them apart.
    stored = world.stored()
    plain, by_token = stored.totals.total.sum(), stored.pulls - stored.totals.total.sum()
    counted = [size for (agent, number), size in ledger.deltas.items() if number <= stored.agents[agent].number]
    assert ledger.acknowledged.total() <= plain == sum(counted)
    in_doubt = {claim[0] for agent in everyone if agent not in world.agents for claim in agent.desk.outbox.claims}
    assert len(ledger.redeemed) <= by_token <= len(ledger.redeemed | in_doubt)


async def play(world, algorithm):
    await (play_live(world) if algorithm == "live" else play_rounds(world, algorithm))


def survive(seed):
    algorithm = ["elimination", "live", "elimination", "pooled", "paper", "paper-literal"][seed % 6]
    with tempfile.TemporaryDirectory() as folder:
        world = World(seed, Path(folder))
        try:
            with mock.patch("time.time", world.clock):
                asyncio.run(play(world, algorithm))
        except Exception as error:
            error.add_note(f"seed {seed}, {algorithm}; repeat it with: python tests/chaos.py {seed} 1")
            raise
        finally:
            world.store.close()


if __name__ == "__main__":
    logging.disable()
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        survive(seed)
    print(f"seeds {first} to {first + count - 1} passed")
