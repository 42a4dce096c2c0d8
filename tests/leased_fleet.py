"""Agents that lease calls from a coordinator, on a simulated clock. They stand in for `FunctionSource`."""

import math

import numpy as np

from brigand.common.errors import ConflictError
from brigand.common.spec.definition import accepted, define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.proto.search_pb2 import LeaseRequest
from brigand.server.coordinators.calls.resume import resumed
from brigand.server.coordinators.kinds import rounds_coordinator
from brigand.server.summary import summarizer

ROUND_TRIP_S = 0.002


def definition_of(arms, **options):
    return accepted(define("test", Spec(**{"seed": 1} | options), ArmsTable([str(arm) for arm in range(arms)])))


class LeasedFleet:
    """`call(arm, case, agent, now)` gives a reward, or None to fail at once; or that and how long it takes.

    It checks at each lease that the pair is neither under way nor already rewarded.
    """

    def __init__(self, arms, call, slots=8, cause="refused", **options):
        self.call, self.slots, self.now, self.made, self.sent_away = call, slots, 0.0, [], []
        self.cause, self.records, self.rewarded = cause, {}, set()
        self._seat(definition_of(arms, **options))

    def _seat(self, definition):
        self.coordinator, self.agents = rounds_coordinator(definition, self.records, self.now), []
        for _ in range(definition.settings.agents):
            self.join()

    def join(self, replaces=0):
        request = JoinRequest(request=len(self.agents) + 1, real=True, concurrency=self.slots, replaces=replaces)
        member = self.coordinator.join(request, self.now).member
        self.coordinator.roster.arrive(member, self.now)
        self.agents.append({"request": LeaseRequest(member=member), "running": {}, "wakes": self.now})

    def restart_agent(self, rank):
        """Its calls under way are lost."""
        self.agents[rank] |= {"running": {}, "wakes": math.inf}
        self.join(replaces=self.agents[rank]["request"].member)

    def give_back(self, rank):
        """With its next request, the agent abandons its calls under way."""
        agent = self.agents[rank]
        agent["request"].returned.extend(agent["running"])
        agent["running"].clear()

    def _store(self):
        self.records = {key: value for key, value in (self.records | self.coordinator.take_changes()).items() if value}

    def restart_server(self):
        self._store()
        self.coordinator = rounds_coordinator(self.coordinator.definition, self.records, self.now)
        for agent in self.agents:
            self.coordinator.roster.arrive(agent["request"].member, self.now)

    def resume(self, arms, **options):
        definition, self.records = resumed(self.coordinator, definition_of(arms, **options))
        self._seat(definition)

    def play(self, until=math.inf, each_exchange=None):
        while not self.coordinator.over and self.now < until:
            rank = min(range(len(self.agents)), key=lambda each: self.agents[each]["wakes"])
            self.now = self.agents[rank]["wakes"]
            assert self.now < 10_000, "it never ends"
            try:
                self._exchange(rank, each_exchange)
            except ConflictError:
                self.sent_away.append(rank)
                self.agents[rank] |= {"running": {}, "wakes": math.inf}
        return summarizer(self.coordinator, self.now, details=True)()

    def _exchange(self, rank, each_exchange):
        agent = self.agents[rank]
        running, request = agent["running"], LeaseRequest()
        request.CopyFrom(agent["request"])
        del agent["request"].returned[:]
        for serial, (ends, reward, pair) in list(running.items()):
            if ends <= self.now:
                del running[serial]
                request.serials.append(serial)
                request.rewards.append(np.nan if reward is None else reward)
                request.seconds.append(0)
                if reward is None:
                    request.failures[serial].cause = self.cause
                else:
                    self.rewarded.add(pair)
        request.room = self.slots - len(running)
        reply = self.coordinator.lease(request, self.now)
        if each_exchange:
            reply = each_exchange(request) or reply
        for serial, arm, case in zip(reply.leases.serials, reply.leases.arms, reply.leases.cases, strict=True):
            under_way = (pair for each in self.agents for *_, pair in each["running"].values())
            assert case < 0 or not ((arm, case) in self.rewarded or (arm, case) in under_way), "a pair is leased twice"
            outcome = self.call(arm, case, rank, self.now)
            reward, seconds = outcome if isinstance(outcome, tuple) else (outcome, 0 if outcome is None else 0.5)
            running[serial], agent["request"].next_serial = (self.now + seconds, reward, (arm, case)), serial + 1
            self.made.append((arm, case, rank, reward))
        soonest = min([self.now + reply.pause_s, *(ends for ends, *_ in running.values())])
        agent["wakes"] = soonest + ROUND_TRIP_S

    @property
    def pairs(self):
        return [(arm, case) for arm, case, _, reward in self.made if reward is not None]
