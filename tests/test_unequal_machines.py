"""An arm is not blamed for the machine that it ran on."""

import numpy as np
import pytest
from fleets import definition, played

from brigand.common.stats.evidence import Evidence
from brigand.common.stats.machine_effects import EvidenceByAgent

LATENCIES, RATES = 100 + 2.0 * np.arange(24), 0.8 - 0.03 * np.arange(24)


def latency(arms, rank, rng):
    return rng.normal(LATENCIES[arms], 8) * (1.2 if rank >= 2 else 1)


def success(arms, rank, rng):
    return rng.random(len(arms)) < RATES[arms] * (0.8 if rank >= 2 else 1)


KINDS = {
    "gaussian": (latency, {"reward": "gaussian", "goal": "minimize", "horizon": 1000}),
    "bounded": (success, {"reward": "bounded", "horizon": 10_000}),
}


def run(kind, algorithm, seed):
    draw, options = KINDS[kind]
    return played(definition([0.5] * 24, [1] * 24, algorithm=algorithm, agents=4, seed=seed, **options), draw)


@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
@pytest.mark.parametrize("kind", KINDS)
def test_the_winner_is_right_when_two_of_four_agents_are_a_fifth_worse(kind, algorithm):
    estimates = [run(kind, algorithm, seed).estimator()() for seed in range(20)]
    assert sum(each.leader == 0 for each in estimates) >= 19
    assert min(each.p_best[0] for each in estimates) > 0.05
    # Means are those of the average machine.
    expected = 110 if kind == "gaussian" else 0.72
    assert np.median([each.means[0] for each in estimates]) == pytest.approx(expected, rel=0.01)


def test_agents_on_unequal_machines_still_judge_their_own_arms():
    kinds = [record.kind for seed in range(5) for record in run("gaussian", "elimination", seed).history]
    assert kinds.count("max-sample") > 2 * kinds.count("rebalance")


@pytest.mark.parametrize("sd", [0, 0.01, 0.3])
def test_quiet_arms_that_seem_beaten_on_a_slow_machine_come_back(sd):
    def draw(arms, rank, rng):
        return rng.normal(LATENCIES[arms], sd) * (1.2 if rank >= 2 else 1)

    options = {"agents": 4, "goal": "minimize", "horizon": 1000}
    runs = [played(definition([0] * 24, [1] * 24, seed=seed, **options), draw) for seed in range(15)]
    assert [np.flatnonzero(~each.eliminated()).tolist() for each in runs] == [[0]] * 15


def test_equal_arms_all_stay_in_whichever_machine_holds_them():
    def draw(arms, rank, rng):
        return rng.normal(100 + 30 * (arms >= 8), 0.05) * (1.2 if rank >= 2 else 1)

    for seed in range(5):
        run = played(definition([0] * 24, [1] * 24, agents=4, goal="minimize", horizon=400, seed=seed), draw)
        assert min(record.arms_left for record in run.history[4:-3]) >= 7


def test_a_horizon_that_the_burn_in_could_fill_still_compares_the_machines():
    def draw(arms, rank, rng):
        return rng.normal(100 + 2.0 * arms, 0.1) + 50 * (rank >= 2)

    options = {"agents": 4, "goal": "minimize", "horizon": 45}
    assert {played(definition([0] * 60, [1] * 60, seed=seed, **options), draw).leader() for seed in range(12)} == {0}


def compared(*cells):
    """Each cell is a rank, an arm, its pulls and their mean. Every reward has variance 1."""
    ranks, arms, pulls, means = np.array(cells).T
    ranks, arms, evidence = ranks.astype(int), arms.astype(int), Evidence(pulls, pulls * means, pulls - 1)
    by_agent = EvidenceByAgent(3)
    for half in (slice(None, None, 2), slice(1, None, 2)):
        by_agent.add(ranks[half], arms[half], evidence[half])
    return EvidenceByAgent(3, by_agent.packed()).compared(evidence.grouped(arms, 3))


def test_offsets_come_from_the_shared_arm_and_their_error_counts_against_the_others():
    # Machine 1 adds 10. Arm 2 ran only there, and so looks the best, but is the worst.
    comparison = compared((0, 0, 100, 5), (1, 0, 100, 15), (0, 1, 10**6, 6), (1, 2, 10**6, 14))
    assert comparison.offsets == pytest.approx({0: -5, 1: 5}, abs=0.01)
    assert comparison.evidence.means == pytest.approx([10, 11, 9], abs=0.01)
    # The machines' difference, and so that of arms 1 and 2, has a variance of 1/100 + 1/100.
    assert comparison.evidence.pulls[0] == 200
    assert (1 / comparison.evidence.pulls[1:]).sum() == pytest.approx(0.02, rel=0.2)


def test_machines_that_differ_by_chance_alone_change_nothing():
    comparison = compared((0, 0, 100, 5), (1, 0, 100, 5.2), (0, 1, 50, 6), (1, 2, 50, 14))
    assert (comparison.offsets, comparison.evidence.pulls.tolist()) == ({}, [200, 50, 50])
