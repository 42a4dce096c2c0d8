"""A seeded world of the real services, store and agents' state machines, in which everything that can go wrong does.

Messages are lost, repeated, delayed and reordered; commits fail; agents and the server crash; links are cut. Then the
faults stop, and the experiment must end with exact totals. Each seed has its own rate of each fault.
"""

import asyncio
import random
from concurrent.futures import Future
from types import SimpleNamespace

from brigand.common.errors import StaleError, UnavailableError
from brigand.common.rpc import methods
from brigand.server.families.prior_client import PriorClient
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore
from brigand.server.rpc.control_service import ControlService
from brigand.server.rpc.live_service import LiveService
from brigand.server.rpc.rounds_service import RoundsService
from brigand.server.storage.committer import GroupCommitter
from brigand.server.storage.experiments import ExperimentCache
from brigand.server.storage.store import Store

FAULTY_STEPS, MOST_CALM_STEPS = 500, 20_000
HIGHEST_RATES = {
    "server crashes": 0.03,
    "agent crashes": 0.03,
    "link is cut": 0.03,
    "message is lost": 0.3,
    "message is repeated": 0.3,
    "commit fails": 0.12,
    "commit is in doubt": 0.06,
    "prior service is away": 0.5,
}


def copied(message):
    return type(message).FromString(message.SerializeToString())


class SlowDisk:
    """Stands in for the store's thread, so that the world decides when, and whether, a commit happens."""

    def __init__(self):
        self.job, self.reads = None, []

    def submit(self, method, *arguments):
        future = Future()
        if method.__name__ == "write":
            self.job = future, method, *arguments
        elif self.job:
            self.reads.append((future, method, arguments))
        else:
            future.set_result(method(*arguments))
        return future

    def commit(self, *, written, told):
        (future, write, changes), self.job = self.job, None
        if written:
            write(changes)
        if told:
            future.set_result(None)
        else:
            future.set_exception(UnavailableError("the disk is full"))
        for future, method, arguments in self.reads:
            future.cancelled() or future.set_result(method(*arguments))
        self.reads = []

    def shutdown(self):
        pass


class FaultyPriorClient(PriorClient):
    """Its calls are made on the event loop, and may be lost on the way there or back."""

    def __init__(self, world):
        super().__init__(world.committer, world.families)
        self.world = world

    async def call(self, method, request):
        if not self.world.strikes("prior service is away"):
            reply = self._service.call(method, request)
            if method == methods.GIVE:
                self.world.delivered.append(request.task)
            if not self.world.strikes("prior service is away"):
                return reply
        raise UnavailableError("no answer")


class World:
    def __init__(self, seed, folder):
        self.rng, self.now = random.Random(seed), 1.8e9
        self.store = Store(folder / "store.sqlite")
        self.store._database.execute("PRAGMA synchronous=OFF")  # Processes crash here, not the machine.
        self.requests, self.replies, self.agents = [], [], []
        self.calls, self.faulty = [], False
        self.rates = {fault: max(self.rng.uniform(-0.25, 1), 0) * most for fault, most in HIGHEST_RATES.items()}
        self.families, self.delivered = FamilyService(FamilyStore.in_memory()), []
        self.start_server()

    def strikes(self, fault):
        return self.faulty and self.rng.random() < self.rates[fault]

    def clock(self):
        return self.now

    def start_server(self):
        self.store.thread = self.disk = SlowDisk()
        self.committer = committer = GroupCommitter(ExperimentCache(self.store, self.rng))
        self.prior_client = FaultyPriorClient(self)
        control = ControlService(committer, self.prior_client)
        services = control, RoundsService(committer), LiveService(committer, SimpleNamespace(token_keys=[]), control)
        self.services = {
            answer.__name__: answer
            for each in services
            for answer in each.handlers().values()
            if hasattr(answer, "__name__")
        }

    async def crash_server(self):
        if self.disk.job and self.rng.random() < 0.5:
            self.disk.job[1](self.disk.job[2])
        for task in filter(None, (*self.calls, self.committer._task)):
            task.cancel()
        await self.settle()
        self.start_server()

    async def settle(self):
        for _ in range(12):
            await asyncio.sleep(0)
        for call in [call for call in self.calls if call.done()]:
            self.calls.remove(call)
            call.cancelled() or call.result()

    def start(self, coroutine):
        self.calls.append(asyncio.ensure_future(coroutine))
        return self.calls[-1]

    async def serve(self, agent, turn, method, request):
        try:
            reply = copied(await self.services[method](copied(request)))
        except (StaleError, UnavailableError) as error:
            reply = error
        self.replies.append((agent, turn, reply))

    def take(self, messages):
        """Any of them, and so in any order. With faults it may be lost, or stay to arrive again."""
        place = self.rng.randrange(len(messages))
        message = messages[place] if self.strikes("message is repeated") else messages.pop(place)
        return None if self.strikes("message is lost") else message

    async def step(self, make_agent, *, faulty):
        rng, agent = self.rng, self.rng.choice(self.agents)
        roll, self.faulty = rng.random(), faulty
        if self.strikes("server crashes"):
            await self.crash_server()
        elif self.strikes("agent crashes"):
            agent.crash()
            self.agents.remove(agent)
            self.agents.append(make_agent())
        elif self.strikes("link is cut"):
            agent.cut_off()
        elif roll < 0.02:
            self.start(self.prior_client.deliver())
        elif roll < 0.08:
            self.now += rng.expovariate(1 / 4) if faulty else 0.5
            self.committer.tick()
        elif roll < 0.2 or not (self.requests or self.replies or self.disk.job):
            agent.act()
        elif self.disk.job and roll < 0.45:
            written = not self.strikes("commit fails")
            self.disk.commit(written=written, told=written and not self.strikes("commit is in doubt"))
        elif self.requests and (roll < 0.75 or not self.replies):
            if request := self.take(self.requests):
                self.start(self.serve(*request))
        elif self.replies and (reply := self.take(self.replies)):
            receiver, turn, message = reply
            if receiver in self.agents and turn == receiver.turn and not isinstance(message, UnavailableError):
                receiver.receive(message)
        await self.settle()

    async def create(self, definition):
        self.start(self.services["create"](definition))
        await self.settle()
        self.disk.commit(written=True, told=True)
        await self.settle()

    async def deliver_all(self):
        """What a restarted server still has to tell its families."""
        self.faulty = False
        await self.crash_server()
        await self.prior_client.deliver()

    async def stored(self):
        """The experiment as a restarted server would find it."""
        self.store.thread = SlowDisk()
        return await ExperimentCache(self.store, self.rng).get("x")


class Caller:
    """Has one call outstanding, which it repeats until it is answered."""

    turn, call, cut_until = 0, None, 0

    def ask(self, method, request):
        self.turn, self.call = self.turn + 1, (method, copied(request))
        self.act()

    def act(self):
        if self.call and self.world.now >= self.cut_until:
            self.world.requests.append((self, self.turn, *self.call))

    def crash(self):
        self.cut_off()

    def cut_off(self):
        self.cut_until = self.world.now + self.world.rng.uniform(0, 30)
