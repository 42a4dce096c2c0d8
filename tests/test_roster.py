"""Who is given up for lost, and what is kept of their work."""

import numpy as np
import pytest
from fleets import definition

from brigand import InputError
from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import pack_counts
from brigand.proto.rounds_pb2 import JoinRequest, Report
from brigand.server.coordinators.report_checks import submit_checked
from brigand.server.coordinators.rounds import RoundsCoordinator


class Fleet:
    def __init__(self, agents):
        chosen = definition([0.1, 0.2, 0.3], algorithm="pooled", agents=agents, horizon=1000, lease=10)
        self.coordinator = RoundsCoordinator(chosen, {}, 0)
        self.roster = self.coordinator.roster
        welcomes = [self.coordinator.join(JoinRequest(request=number + 1), 0) for number in range(agents)]
        self.ids = [welcome.member for welcome in welcomes]
        self.agents = [RoundsAgent(welcome, SimulatedSource(chosen, welcome.rank)) for welcome in welcomes]
        self.reports = [agent.open() for agent in self.agents]
        for member in self.ids:
            self.roster.arrive(member, 0)

    def play(self, rounds):
        for _ in range(rounds):
            for report in self.reports:
                submit_checked(self.coordinator, report, 0)
            answers = map(self.coordinator.answer, self.reports)
            self.reports = [agent.follow(answer) for agent, answer in zip(self.agents, answers, strict=True)]

    def lose(self, *ranks):
        for rank in ranks:
            self.roster.depart(self.ids[rank], 0)
        self.coordinator.tick(11)


def test_once_all_were_cut_off_the_first_to_return_leaves_the_others_a_whole_lease():
    fleet = Fleet(2)
    fleet.lose(0, 1)
    fleet.roster.arrive(fleet.ids[0], 100)
    fleet.coordinator.tick(109)
    assert len(fleet.roster) == 2
    fleet.coordinator.tick(111)
    assert [member.rank for member in fleet.roster] == [0]


def test_the_regret_of_every_lost_agent_stays_in_the_curve():
    fleet = Fleet(3)
    fleet.play(12)
    fleet.lose(0, 1)
    submit_checked(fleet.coordinator, fleet.reports[2], 11)
    assert fleet.coordinator.history[-1].regret == pytest.approx(fleet.coordinator.totals.pulls @ [0.2, 0.1, 0])


def test_the_report_of_a_lost_agent_does_not_stand_in_for_anothers():
    fleet = Fleet(3)
    for report in fleet.reports[:2]:
        submit_checked(fleet.coordinator, report, 0)
    fleet.lose(0)
    assert fleet.coordinator.rounds_played == 0
    submit_checked(fleet.coordinator, fleet.reports[2], 11)
    assert fleet.coordinator.history[0].ranks == [1, 2]


def test_pulls_cannot_be_handed_in_twice():
    fleet = Fleet(1)
    fleet.play(5)
    (honest,) = fleet.reports
    padded, pulls = Report(), np.array([float(honest.clock)])
    padded.CopyFrom(honest)
    padded.counts.CopyFrom(pack_counts(np.array([0]), Evidence(pulls, 0 * pulls, 0 * pulls)))
    with pytest.raises(InputError, match="more pulls than steps"):
        submit_checked(fleet.coordinator, padded, 0)
    fleet.play(1)
    assert fleet.coordinator.pulls == honest.clock


def test_a_heartbeat_brings_back_an_agent_that_had_fallen_silent():
    fleet = Fleet(2)
    fleet.roster.beat(fleet.ids[0], 0)
    fleet.roster.miss_beats(9)
    fleet.roster.beat(fleet.ids[0], 15)
    fleet.coordinator.tick(20)
    assert len(fleet.roster) == 2
