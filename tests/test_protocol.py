"""The protocol's state machines, played by the simulator."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import brigand
from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.algorithms.elimination.rules import Rule
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Evidence
from brigand.lab.simulator import play
from brigand.proto.rounds_pb2 import JoinRequest
from brigand.server.coordinators.report_checks import submit_checked
from brigand.server.coordinators.rounds import RoundsCoordinator
from brigand.server.summary import summarizer

SPREAD = {f"arm-{number}": mean for number, mean in enumerate(np.linspace(0.1, 0.9, 10).tolist())}


def definition(means, sds=None, **options):
    table = ArmsTable([f"arm-{number}" for number in range(len(means))], list(means), sds and list(sds))
    return define("test", Spec(**{"seed": 1} | options), table)


@settings(max_examples=250)
@given(
    algorithm=st.sampled_from(["elimination", "paper", "paper-literal", "demab", "pooled"]),
    means=st.lists(st.sampled_from([0, 0.001, 0.5, 0.5, 0.52, 0.999, 1]), min_size=1, max_size=40),
    agents=st.integers(1, 12),
    horizon=st.integers(1, 50) | st.integers(1, 10**5) | st.just(10**12),
    sd=st.sampled_from([None, None, 0, 1]),
    goal=st.sampled_from(["maximize", "minimize"]),
)
def test_every_agent_makes_exactly_its_horizon_and_every_report_passes_the_checks(
    algorithm, means, agents, horizon, sd, goal
):
    sds = None if sd is None or algorithm == "paper-literal" else [sd] * len(means)
    chosen = definition(means, sds, algorithm=algorithm, agents=agents, horizon=horizon, goal=goal)
    coordinator, policies = RoundsCoordinator(chosen, {}, 0), []
    for member in range(1, agents + 1):
        welcome = coordinator.join(JoinRequest(request=member), 0)
        policies.append(RoundsAgent(welcome, SimulatedSource(chosen, welcome.rank)))
    reports = [policy.open() for policy in policies]
    with np.errstate(all="raise", under="ignore"):
        while not coordinator.over:
            for report in reports:
                submit_checked(coordinator, report, 0)
            if not coordinator.over:
                reports = [policy.follow(coordinator.answer(r)) for policy, r in zip(policies, reports, strict=True)]
        result = summarizer(coordinator, 0)()
    assert [member.pulls for member in coordinator.roster] == [horizon] * agents
    assert sum(result.pulls.values()) == agents * horizon
    assert sum(result.p_best.values()) == pytest.approx(1)
    assert result.rounds <= 100


def test_the_papers_schedule():
    rule, log_size = Rule(agents=8, arms=10, horizon=100_000), math.log(8e6)
    first, second = math.ceil(4 * log_size), math.ceil(16 * log_size)
    assert rule.quota(2, np.array([first, 5000, 0])).tolist() == [second, second, first + second]


@pytest.mark.parametrize("algorithm", ["elimination", "paper"])
@pytest.mark.parametrize("arms", [5, 20_000])
def test_the_burn_in_is_silent_and_a_phase_that_moves_no_arms_takes_at_most_100_bytes(algorithm, arms):
    means = np.random.default_rng(0).uniform(0.4, 0.6, arms)
    coordinator = play(definition(means, algorithm=algorithm, agents=4, horizon=10**12))
    first, *later = coordinator.history
    burn_in = {"paper": 10**12 // (4 * arms), "elimination": 3 * math.ceil(arms / 4)}[algorithm]
    assert (first.kind, first.clock) == ("reallocation", burn_in)
    unmoved = [record for record in later if record.kind in ("max-sample", "shared")]
    assert max((record.largest_report for record in unmoved), default=0) <= 100
    assert unmoved or arms == 5


def test_the_default_beats_the_paper_which_beats_its_own_print():
    default, paper, literal = brigand.simulate(
        arms=SPREAD, agents=8, algorithm="elimination,paper,paper-literal", runs=60, seed=1
    )
    assert paper.regret == pytest.approx(4471, rel=0.1)
    assert default.regret < 0.3 * paper.regret
    assert default.best_lost == paper.best_lost == 0
    assert 0.3 < literal.best_lost < 0.7


def test_pooled_has_less_regret_than_a_central_sampler():
    arms = {f"arm-{number}": mean for number, mean in enumerate(np.random.default_rng(0).beta(4, 12, 100).tolist())}
    pooled, central = brigand.simulate(arms=arms, algorithm="pooled,central", runs=20, seed=1)
    assert (pooled.regret < 0.9 * central.regret, pooled.rounds) == (True, 100)


def test_the_baselines():
    central, independent, demab = brigand.simulate(
        arms=SPREAD, agents=8, algorithm=["central", "independent", "demab"], runs=8, seed=1
    )
    assert central.regret == pytest.approx(81, rel=0.25)
    assert independent.regret == pytest.approx(518, rel=0.15)
    assert (independent.messages, demab.best_found) == (0, 1)


@pytest.mark.parametrize("algorithm", ["elimination", "paper", "pooled"])
@pytest.mark.parametrize(("unit", "offset"), [(1e-3, 0), (1, 1e9), (-1e6, 5)])
def test_gaussian_rewards_do_as_well_in_any_unit(algorithm, unit, offset):
    def regret(unit, offset):
        means, goal = np.linspace(0, 1, 8), "maximize" if unit > 0 else "minimize"
        options = {"algorithm": algorithm, "horizon": 20_000, "goal": goal}
        runs = [play(definition(offset + unit * means, [2 * abs(unit)] * 8, seed=n, **options)) for n in range(12)]
        return np.median([run.totals.pulls @ (1 - means) for run in runs])

    assert regret(unit, offset) == pytest.approx(regret(1, 0), rel=0.05 if unit > 0 else 0.4)


def test_a_search_spends_its_budget_or_stops_when_sure():
    spent = brigand.simulate(arms=SPREAD, budget=1001, agents=3, runs=5, seed=1)
    assert (spent.algorithm, spent.spent, spent.endings) == ("pooled", 1001, {"budget": 1})
    sure = brigand.simulate(arms=SPREAD, budget=10**9, stop_at=0.95, runs=40, seed=1)
    assert (sure.endings, sure.spent < 2000, sure.best_found >= 0.95) == ({"sure": 1}, True, True)


def test_luck_rarely_ends_a_search_between_two_equal_arms():
    result = brigand.simulate(arms={"a": 0.5, "b": 0.5}, budget=2000, stop_at=0.95, agents=1, runs=200, seed=1)
    # Either arm could be the worse by a hair, and each may be named wrongly in 5% of runs.
    assert result.endings["sure"] <= 0.1


def test_a_tolerance_ends_a_search_among_equals():
    equal = {"a": 0.5, "b": 0.5, "c": 0.5}
    result = brigand.simulate(arms=equal, budget=10**7, tolerance=0.05, runs=10, seed=1)
    assert (result.endings, result.spent < 10_000) == ({"sure": 1}, True)


@pytest.mark.parametrize("arms", [3, 200])
def test_p_best_is_calibrated(arms):
    rng, claimed, right = np.random.default_rng(0), [], []
    for seed in range(120):
        means = rng.uniform(0, 1, 3) if arms == 3 else rng.beta(28, 12, arms)
        options = {"algorithm": "pooled", "agents": 1, "horizon": 30 if arms == 3 else 12_000, "seed": seed}
        result = summarizer(play(definition(means, **options)), 0)()
        claimed.append(result.confidence)
        right.append(result.best_arm == f"arm-{means.argmax()}")
    assert 0.3 < np.mean(claimed) < 0.95
    assert np.mean(claimed) == pytest.approx(np.mean(right), abs=0.09)


# The best arm is the second. Most of its rewards are no better than the others', or are worse.
LOPSIDED = {
    "rare sales": lambda arms, rng: 50.0 * (rng.random(len(arms)) < np.array([0.02, 0.05, 0.03])[arms]),
    "one noisy arm": lambda arms, rng: rng.normal(np.array([0.5, 1, 0.4])[arms], np.where(arms == 1, 5, 0.05)),
    "rare timeouts": lambda arms, rng: (
        -rng.normal(100 + 20 * arms, 10) - 5000 * (arms == 0) * (rng.random(len(arms)) < 0.03)
    ),
}


@pytest.mark.parametrize("draw", LOPSIDED.values(), ids=LOPSIDED)
@pytest.mark.parametrize(
    "options",
    [{"budget": 20_000, "tolerance": 0.1}, {"algorithm": "pooled", "horizon": 50_000}],
    ids=["search", "pooled"],
)
def test_gaussian_rewards_that_are_lopsided_do_not_hide_the_best_arm(draw, options, monkeypatch):
    def pull(source, arms, counts):
        slots = np.arange(len(arms)).repeat(counts)
        return Evidence.of_rewards(slots, draw(arms[slots], source._rng), len(arms))

    monkeypatch.setattr(SimulatedSource, "pull", pull)
    winners = [play(definition([0] * 3, [1] * 3, agents=1, seed=seed, **options)).leader() for seed in range(40)]
    assert winners.count(1) >= 38


def test_a_search_with_no_budget_ends_at_the_horizon():
    assert brigand.simulate(arms={"a": 0.5, "b": 0.5}, stop_at=0.999, horizon=20, runs=1, seed=1).endings == {
        "horizon": 1
    }
