"""The protocol's state machines, played by the simulator."""

import math
from contextlib import closing

import numpy as np
import pytest
from fleets import definition, played
from hypothesis import given, settings
from hypothesis import strategies as st

import brigand
from brigand.agent.sources.base import SimulatedSource
from brigand.common.algorithms.elimination.rules import Rule
from brigand.common.algorithms.elimination.schedule import PullSchedule
from brigand.common.rpc import methods
from brigand.common.stats.evidence import Evidence
from brigand.lab.simulation import play_in_family
from brigand.lab.simulator import play
from brigand.server.families.deliveries import request_for
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore
from brigand.server.summary import summarizer

SPREAD = {f"arm-{number}": mean for number, mean in enumerate(np.linspace(0.1, 0.9, 10).tolist())}


@settings(max_examples=150)
@given(
    algorithm=st.sampled_from(["elimination", "paper", "paper-literal", "demab", "pooled", "dpe2"]),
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
    with np.errstate(all="raise", under="ignore"):
        coordinator = played(chosen)
        result = summarizer(coordinator, 0)()
    assert not coordinator.run.failure
    assert [member.pulls for member in coordinator.roster] == [horizon] * agents
    assert sum(result.pulls.values()) == agents * horizon
    assert sum(result.p_best.values()) == pytest.approx(1)
    assert result.rounds <= {"elimination": 60, "dpe2": math.inf}.get(algorithm, 100)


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
    assert default.regret < 0.025 * paper.regret
    assert default.best_lost == paper.best_lost == 0
    assert 0.3 < literal.best_lost < 0.7


def test_pooled_has_less_regret_than_a_central_sampler_even_in_20_rounds():
    arms = {f"arm-{number}": mean for number, mean in enumerate(np.random.default_rng(0).beta(4, 12, 100).tolist())}
    often, seldom, central = brigand.simulate(arms=arms, algorithm="pooled,central", rounds=[100, 20], runs=15, seed=1)
    assert (often.rounds, seldom.rounds) == (100, 20)
    assert (often.regret < 0.72 * central.regret, seldom.regret < 0.95 * central.regret) == (True, True)


@pytest.mark.parametrize(("horizon", "rounds"), [(100, 20), (5000, 40), (10**6, 100)])
def test_pooled_talks_less_in_a_small_experiment(horizon, rounds):
    assert len(play(definition([0.1, 0.2], algorithm="pooled", agents=2, horizon=horizon)).history) == rounds


def test_a_fitted_prior_does_not_bury_an_outlier():
    means = np.r_[0.35, np.random.default_rng(0).normal(0.2, 0.01, 499)]
    options = {"algorithm": "pooled", "agents": 1, "horizon": 200_000, "rounds": 40}
    assert sum(play(definition(means, seed=seed, **options)).leader() == 0 for seed in range(30)) >= 29


@pytest.mark.parametrize("algorithm", ["elimination", "paper", "pooled", "dpe2"])
@pytest.mark.parametrize("family", [None, "f"])
def test_gaussian_rewards_too_small_to_square_are_played_to_the_end(algorithm, family, tmp_path):
    rows = [f"{task},{arm},{arm}e-160,1e-160" for task in range(3) for arm in range(6)]
    (tmp_path / "tiny.csv").write_text("\n".join(["task,arm,mean,sd", *rows]))
    with np.errstate(invalid="raise", divide="raise"):
        result = brigand.simulate(arms="tiny.csv", algorithm=algorithm, family=family, horizon=500, runs=1, seed=1)
    assert (result.spent, math.isfinite(result.regret)) == (6000, True)


def test_an_arm_that_comes_back_late_catches_up_before_it_may_lead():
    schedule, pulls = PullSchedule(agents=32, arms=80, horizon=10**6), np.array([300.0, 100_000])
    assert schedule.may_lead(42, pulls).tolist() == [False, True]
    # The level is near 200,000, and the geometric mean of that and 300 near 8,000.
    assert schedule.quota(42, pulls, np.zeros(2), np.zeros(2), np.full(2, 7))[0] == pytest.approx(8000, rel=0.15)


def after_tasks(usual, means, runs, **options):
    """Coordinators that start from what 20 tasks with the `usual` means have taught a family."""
    options |= {"agents": 2, "family": "f"}
    with closing(FamilyService(FamilyStore.in_memory())) as family:
        for seed in range(20):
            play_in_family(definition(usual, seed=seed, **options), family)
        chosen = [definition(means, seed=100 + run, **options) for run in range(runs)]
        for each in chosen:
            each.prior.CopyFrom(family.call(methods.ASK, request_for(each)))
    return [*map(play, chosen)]


@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
def test_a_family_saves_regret(algorithm):
    means, options = np.linspace(0.02, 0.06, 8), {"algorithm": algorithm, "horizon": 1000}
    taught = sum(run.totals.pulls for run in after_tasks(means, means, 15, **options))
    alone = sum(play(definition(means, agents=2, seed=seed, **options)).totals.pulls for seed in range(15))
    assert taught @ (0.06 - means) < 0.6 * alone @ (0.06 - means)


@pytest.mark.parametrize(("algorithm", "most"), [("elimination", 100), ("pooled", 60)])
def test_a_stale_family_is_soon_outvoted(algorithm, most):
    runs = after_tasks([0.04, 0.058], [0.12, 0.058], 25, algorithm=algorithm, horizon=5000)
    assert not any(run.eliminated()[0] for run in runs)
    assert np.mean([run.totals.pulls[1] for run in runs]) * (0.12 - 0.058) < most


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


@pytest.mark.slow
@pytest.mark.parametrize("arms", [3, 200])
def test_p_best_is_calibrated(arms):
    rng, claimed, right = np.random.default_rng(0), [], []
    for seed in range(300):
        means = rng.uniform(0, 1, 3) if arms == 3 else rng.beta(28, 12, arms)
        options = {"algorithm": "pooled", "agents": 1, "horizon": 30 if arms == 3 else 12_000, "rounds": 15}
        estimates = play(definition(means, seed=seed, **options)).estimator()()
        claimed.append(estimates.p_best[estimates.leader])
        right.append(estimates.leader == means.argmax())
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
    [{"budget": 20_000, "tolerance": 0.1}, {"algorithm": "pooled", "horizon": 50_000}, {"horizon": 50_000}],
    ids=["search", "pooled", "elimination"],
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
