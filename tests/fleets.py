"""Experiments played with no network, on rewards that a test makes up."""

import numpy as np

from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Evidence
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.server.coordinators.report_checks import submit_checked
from brigand.server.coordinators.rounds import RoundsCoordinator


def definition(means, sds=None, **options):
    table = ArmsTable([f"arm-{number}" for number in range(len(means))], [*map(float, means)], sds and list(sds))
    return define("test", Spec(**{"seed": 1} | options), table)


class DrawnSource(SimulatedSource):
    """Counts as real. `draw(arms, rank, rng)` gives a reward for each entry of `arms`."""

    real = True

    def __init__(self, chosen, rank, draw):
        super().__init__(chosen, rank)
        self.rank, self.draw = rank, draw

    def pull(self, arms, counts):
        slots = np.arange(len(arms)).repeat(counts)
        return Evidence.of_rewards(slots, 1.0 * self.draw(arms[slots], self.rank, self._rng), len(arms))


def played(chosen, draw=None, *, restarts=False):
    """The coordinator at the end. Reports are checked; with `restarts` it is loaded afresh after each round."""
    coordinator, agents, records = RoundsCoordinator(chosen, {}, 0), [], {}
    for request in range(1, chosen.settings.agents + 1):
        welcome = coordinator.join(JoinRequest(request=request, real=bool(draw)), 0)
        source = DrawnSource(chosen, welcome.rank, draw) if draw else SimulatedSource(chosen, welcome.rank)
        agents.append(RoundsAgent(welcome, source))
    reports = [agent.open() for agent in agents]
    while True:
        for report in reports:
            submit_checked(coordinator, report, 0)
        if restarts:
            records |= coordinator.take_changes()
            coordinator = RoundsCoordinator(chosen, records, 0)
        if coordinator.over:
            return coordinator
        reports = [agent.follow(coordinator.answer(report)) for agent, report in zip(agents, reports, strict=True)]
