"""Agents and their server's coordinator on a simulated clock. An Agent syncs once a second, and sooner at first."""

from collections import Counter

import numpy as np

from brigand import Agent
from brigand.agent.live.sync.link import SYNC_GROWTH
from brigand.agent.live.sync.state import SyncStateMachine
from brigand.common.results import Result
from brigand.common.results_builder import build_result
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import Answer, RegisterRequest, SigningKey
from brigand.server.coordinators.live import LiveCoordinator

KEYS = [SigningKey(secret=b"key")]


class Fleet:
    def __init__(self, arm_lists, seed=0, by_token=False, **options):
        self.rng, self.now, self._by_token = np.random.default_rng(seed), 1.8e9, by_token
        self._agents, self._syncs, self._decisions, self._synced_at = [], [], 0, [0] * len(arm_lists)
        for machine, arms in enumerate(arm_lists):
            agent = Agent("x", arms, seed=100 * seed + machine, clock=lambda: self.now, **options)
            agent._core.has_server = agent._core.shares = True
            start = Definition(name="x", arms=arms, settings=agent._core.model.definition.settings)
            if not machine:
                self.server = LiveCoordinator(
                    Definition(name="x", uid=1, arms=arms, settings=start.settings), {}, self.now
                )
            self._agents.append(agent)
            self._syncs.append(SyncStateMachine(agent._core, RegisterRequest(seed=start)))
            self._sync(machine)

    def _sync(self, machine):
        server, update, answer, number = self.server, self._syncs[machine].update(self.now), Answer(), machine + 1
        if update.HasField("register"):
            server.register(number, update.register, self.now)
            answer.registration.experiment, answer.registration.agent = 1, number
        else:
            assert server.count([(number, update.delta)], self.now) == [None]
        for group in update.token_rewards:
            server.redeem(group.rows, self.now, number)
        server.view(update.known, KEYS, self.now, answer.view, number)
        assert self._syncs[machine].receive(answer, self.now) is None

    def run(self, seconds, per_second, outcome):
        """That many decisions a second on each machine. `outcome(rng, machine, arm)` may be None, for no reward."""
        chosen, size = Counter(), len(self._agents)
        for step in range(seconds * per_second):
            self.now += 1 / per_second
            for machine, agent in enumerate(self._agents):
                decision = agent.choose()
                chosen[decision.arm] += 1
                if (reward := outcome(self.rng, machine, decision.arm)) is not None:
                    agent.reward(decision.token if self._by_token else decision, reward)
                self._decisions += 1
                young = self._decisions >= (1 + SYNC_GROWTH) * self._synced_at[machine]
                if young or step % per_second == (machine + 1) * per_second // size - 1:
                    self._synced_at[machine] = self._decisions
                    self._sync(machine)
        return chosen

    def result(self):
        for machine in range(len(self._agents)):
            self._sync(machine)
        server, facts = self.server, Result(notes=[])
        server.add_facts(facts, self.now, details=False)
        return build_result(server.definition, "running", server.totals, server.estimator()(), facts)
