"""One experiment played by the real agents and coordinator, handing messages over by function call."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource, Source
from brigand.common.errors import ExperimentError
from brigand.common.results import Result, regret_curve
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.ties import best_arm
from brigand.lab.baselines import Sampler
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.server.coordinators.rounds import RoundsCoordinator
from brigand.server.coordinators.rounds_summary import traffic


def play(definition: Definition, source: Callable[[Definition, int], Source] = SimulatedSource) -> RoundsCoordinator:
    """Returns the coordinator, once the experiment has ended."""
    # The ids and timings are those of a real run in size alone, so that the same bytes are counted.
    definition.uid = 1
    coordinator = RoundsCoordinator(definition, {}, now=0)
    agents = []
    for member in range(1, definition.settings.agents + 1):
        welcome = coordinator.join(JoinRequest(request=member), now=0)
        agents.append(RoundsAgent(welcome, source(welcome.definition, welcome.rank)))
    reports = [agent.open() for agent in agents]
    while True:
        for report in reports:
            coordinator.submit(report, now=0)
        if coordinator.run.failure:
            raise ExperimentError(coordinator.run.failure)
        if coordinator.run.ending:
            return coordinator
        reports = [agent.follow(member.reply) for agent, member in zip(agents, coordinator.roster, strict=True)]
        for report in reports:
            report.latency_ms = 0


@dataclass(frozen=True)
class Outcome:
    evidence: Evidence
    leader: int | None
    survivors: Array
    # The result's rounds, messages, bytes, ending and curve.
    facts: Result


def outcome_of(definition: Definition) -> Outcome:
    """Of any algorithm, the baselines included."""
    return _BASELINES.get(definition.settings.algorithm, _in_rounds)(definition)


def _in_rounds(definition: Definition) -> Outcome:
    coordinator = play(definition)
    points = [(0, 0.0), *((at.clock * definition.settings.agents, at.regret) for at in coordinator.history)]
    facts = Result(traffic(coordinator.history), ending=coordinator.run.ending, curve=regret_curve(points))
    return Outcome(coordinator.totals, coordinator.leader(), ~coordinator.eliminated(), facts)


def _central(definition: Definition) -> Outcome:
    """The fleet would have to call it for every pull."""
    agents, horizon = definition.settings.agents, definition.settings.horizon
    return _sampled(definition, 1, agents * horizon, Result(rounds=horizon, messages=2 * agents * horizon, bytes=None))


def _independent(definition: Definition) -> Outcome:
    settings = definition.settings
    return _sampled(definition, settings.agents, settings.horizon, Result(rounds=0, messages=0, bytes=0))


def _sampled(definition: Definition, samplers: int, pulls: int, facts: Result) -> Outcome:
    sampler = Sampler(definition)
    seen, curves = zip(*(sampler.play(rank, pulls) for rank in range(samplers)), strict=True)
    evidence = sum(seen[1:], seen[0])
    leader = best_arm(definition, evidence, sampler.posterior(evidence), np.flatnonzero(evidence.pulls))
    facts |= {"ending": "horizon", "curve": regret_curve(np.sum(curves, axis=0).tolist())}
    return Outcome(evidence, leader, np.ones(len(evidence), bool), facts)


_BASELINES = {"central": _central, "independent": _independent}
