"""A seeded world of the real services, store and agents' state machines, in which everything that can go wrong does.

Messages are lost, repeated, delayed and reordered; commits fail; agents and the server crash; links are cut. Then the
faults stop, and the experiment must end with exact totals.
"""

import asyncio
import random
from concurrent.futures import Future
from types import SimpleNamespace

from brigand.common.errors import StaleError, UnavailableError
from brigand.server.rpc.control_service import ControlService
from brigand.server.rpc.live_service import LiveService
from brigand.server.rpc.rounds_service import RoundsService
from brigand.server.storage.committer import GroupCommitter
from brigand.server.storage.experiments import ExperimentCache
from brigand.server.storage.store import Store

FAULTY_STEPS, MOST_CALM_STEPS = 500, 20_000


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


class World:
    def __init__(self, seed, folder):
        self.rng, self.now = random.Random(seed), 1.8e9
        self.store = Store(folder / "store.sqlite")
        self.store._database.execute("PRAGMA synchronous=OFF")  # Processes crash here, not the machine.
        self.requests, self.replies, self.agents = [], [], []
        self.calls = []
        self.start_server()

    def clock(self):
        return self.now

    def start_server(self):
        self.store.thread = self.disk = SlowDisk()
        self.committer = committer = GroupCommitter(ExperimentCache(self.store, self.rng))
        control = ControlService(committer, SimpleNamespace(relay=print))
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
            self.committer.tick()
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
        self.start(self.services["create"](definition))
        await self.settle()
        self.disk.commit(written=True, told=True)
        await self.settle()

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

    def cut_off(self):
        self.cut_until = self.world.now + self.world.rng.uniform(0, 30)
