"""Leases, the circuit breaker and resuming, on the real coordinator under a simulated clock."""

from collections import Counter
from functools import partial
from itertools import compress

import numpy as np
import pytest
from leased_fleet import LeasedFleet

import brigand
from brigand.proto.search_pb2 import LeaseRequest

CASES = list(range(400))


def table(arms, seed=0, spread=0.5):
    """Passes and fails, on cases that differ far more than the arms do. Later arms are likely better."""
    rng = np.random.default_rng(seed)
    return (np.linspace(0, spread, arms)[:, None] + 2 * rng.normal(size=400) > rng.logistic(size=(arms, 400))) * 1.0


@pytest.mark.parametrize("cases", [CASES, None])
@pytest.mark.parametrize(("seconds", "most_failed"), [(45, 70), (300, 100)])
def test_an_outage_pauses_the_fleet_and_sets_nothing_aside(cases, seconds, most_failed):
    rewards = table(30)
    fleet = LeasedFleet(
        30, lambda arm, case, _, now: None if 5 < now < 5 + seconds else rewards[arm, case], budget=2000, cases=cases
    )
    assert fleet.play(until=30).paused
    result = fleet.play()
    assert (result.ending, result.spent, result.set_aside, result.agents_lost) == ("budget", 2000, {}, 0)
    assert 8 < result.failed_calls <= most_failed
    assert not any("worst reward" in note for note in result.notes)
    paused, again = fleet.coordinator.progress(0)["notices"]
    assert ("the fleet is paused" in paused, "work again" in again) == (True, True)


def test_an_outage_in_which_calls_hang_sets_nothing_aside():
    fleet = LeasedFleet(5, lambda arm, case, _, now: (None, 60) if 5 < now < 600 else 0.5, budget=1000, cases=CASES)
    result = fleet.play()
    assert (result.ending, result.set_aside, result.agents_lost, len(result.notes)) == ("budget", {}, 0, 1)


def test_an_outage_that_never_ends_ends_the_run_after_an_hour():
    fleet = LeasedFleet(3, lambda arm, case, _, now: None if now > 2 else 0.5, budget=5000, agents=1)
    result = fleet.play()
    assert (result.state, result.set_aside, round(fleet.now, -2)) == ("failed", {}, 3600)


@pytest.mark.parametrize(("arms", "cases"), [(1, None), (3, CASES), (5000, None)])
def test_a_function_that_never_works_ends_the_run_at_once(arms, cases):
    fleet = LeasedFleet(arms, lambda *_: None, budget=10**6, cases=cases)
    result = fleet.play()
    assert (result.failure, fleet.now < 2) == ("the reward function failed on every arm: refused", True)
    assert result.failed_calls < 100


@pytest.mark.parametrize("cases", [CASES, None])
@pytest.mark.parametrize("breaks_at", [0, 3])
def test_a_broken_arm_is_set_aside_though_it_led(cases, breaks_at):
    rewards = table(6, spread=3)
    fleet = LeasedFleet(
        6,
        lambda arm, case, _, now: None if arm == 5 and now >= breaks_at else rewards[arm, case],
        budget=2500,
        cases=cases,
    )
    result = fleet.play()
    assert (result.set_aside, result.best_arm != "5", result.agents_lost) == ({"5": "refused"}, True, 0)
    assert result.failures == {"5": result.failed_calls}
    assert result.failed_calls < 120


@pytest.mark.parametrize("breaks_at", [0, 3])
def test_a_broken_agent_is_sent_away_and_costs_no_arm_or_case(breaks_at):
    rewards = table(6)
    fleet = LeasedFleet(
        6,
        lambda arm, case, agent, now: None if agent == 1 and now >= breaks_at else rewards[arm, case],
        budget=2000,
        cases=CASES,
    )
    result = fleet.play()
    assert (fleet.sent_away, result.set_aside, result.failed_calls < 100) == ([1], {}, True)
    assert not any("worst reward" in note for note in result.notes)


def test_an_arm_cannot_win_by_failing_on_the_hard_cases():
    def call(arm, case, *_):
        return [(0.9, 1.0), (0.4, None)][case % 4 == 0][arm]

    result = LeasedFleet(2, call, cases=CASES).play()
    assert (result.best_arm, result.set_aside) == ("0", {})
    assert result.failures["1"] > 0


@pytest.mark.parametrize("all_fail", [False, True])
def test_without_cases_it_says_if_the_leader_may_lead_by_failing(all_fail):
    rng = np.random.default_rng(0)
    hard = None if all_fail else 0.4
    result = LeasedFleet(2, lambda arm, *_: [(0.9, 1.0), (hard, None)][rng.random() < 0.25][arm], budget=600).play()
    assert any("0 is better. Give --cases" in note for note in result.notes) != all_fail


@pytest.mark.parametrize("failing", [0.1, 0.4])
def test_calls_that_fail_at_random_are_made_again_and_move_no_mean(failing):
    rewards, rng = table(3), np.random.default_rng(0)
    rewards[1] = rewards[2]
    fleet = LeasedFleet(3, lambda arm, case, *_: None if rng.random() < failing else rewards[arm, case], cases=CASES)
    result = fleet.play()
    assert (result.ending, result.set_aside, result.agents_lost) == ("cases", {}, 0)
    assert result.means["1"] == result.means["2"] == pytest.approx(rewards[1].mean())
    assert max(Counter(fleet.pairs).values()) == 1


def test_a_case_on_which_every_arm_fails_costs_no_arm():
    rewards = table(40, spread=2)
    fleet = LeasedFleet(
        40, lambda arm, case, *_: None if case % 10 == 0 else rewards[arm, case], cases=CASES, budget=4000
    )
    result = fleet.play()
    assert (result.set_aside, result.agents_lost, int(result.best_arm) > 30) == ({}, 0, True)
    assert fleet.now < 1.5 * 4000 * 0.5 / 32


def test_a_fast_agent_does_more_and_a_slow_call_holds_up_nobody():
    rewards, rng = table(20), np.random.default_rng(0)
    fleet = LeasedFleet(
        20,
        lambda arm, case, agent, _: (
            rewards[arm, case],
            (5 if agent == 0 else 0.5) * (50 if rng.random() < 0.02 else 1),
        ),
        budget=3000,
        cases=CASES,
    )
    fleet.play(until=100)
    made = Counter(agent for _, _, agent, _ in fleet.made)
    # Three agents of eight slots, at 0.99 s a call on average.
    assert made[0] < made[1] / 5
    assert made[1] + made[2] + made[3] > 0.9 * 24 * 100 / 0.99


def test_lost_replies_and_restarts_of_the_server_repeat_no_pair_and_lose_none():
    rewards, rng = table(8), np.random.default_rng(0)
    fleet = LeasedFleet(8, lambda arm, case, *_: rewards[arm, case], budget=1200, cases=CASES)

    def disturb(request):
        if rng.random() < 0.2:
            fleet.restart_server()
        return fleet.coordinator.lease(request, fleet.now) if rng.random() < 0.3 else None

    result = fleet.play(each_exchange=disturb)
    assert len(set(fleet.pairs)) == len(fleet.pairs) == sum(result.pulls.values()) == result.spent == 1200
    assert sum(result.rewards.values()) == sum(rewards[pair] for pair in fleet.pairs)


@pytest.mark.parametrize("fault", [LeasedFleet.give_back, LeasedFleet.restart_agent, None])
def test_a_restarted_server_repeats_no_pair_whatever_it_first_hears(fault):
    def call(arm, case, _, now):
        return None if not fault and not now and arm else 0.5, 0.5

    fleet = LeasedFleet(2, call, cases=CASES[:20], agents=1)
    fleet.play(until=0.001)
    fleet.restart_server()
    if fault:
        fault(fleet, 0)
    else:
        fleet.agents[0]["wakes"] = 0.5  # Its first news is of rewards and failures together.
    assert fleet.play().pulls == {"0": 20, "1": 20}


@pytest.mark.parametrize("seed", range(12))
def test_under_any_faults_each_pair_is_paid_for_once(seed):
    rng = np.random.default_rng(seed)
    options = {"cases": CASES[:40], "agents": 2}
    fleet = LeasedFleet(4, lambda *_: (None if rng.random() < 0.15 else 0.5, rng.choice([0.1, 0.3])), 3, **options)
    while not fleet.coordinator.over:
        rank = rng.choice([rank for rank, agent in enumerate(fleet.agents) if agent["wakes"] < np.inf])
        faults = [fleet.restart_server, partial(fleet.give_back, rank), partial(fleet.restart_agent, rank)]
        for fault in compress([*faults, partial(fleet.resume, 4, **options)], rng.random(4) < [0.5, 0.2, 0.2, 0.05]):
            fault()
        result = fleet.play(until=fleet.now + 0.3)
    assert (result.ending, result.pulls, len(fleet.rewarded)) == ("cases", dict.fromkeys("0123", 40), 160)


def test_the_leases_of_a_lost_agent_go_to_others():
    fleet = LeasedFleet(2, lambda arm, case, *_: 0.5, cases=CASES[:40], agents=2)
    fleet.play(until=0.7)
    fleet.coordinator.roster.depart(fleet.agents[1]["request"].member, fleet.now)
    fleet.agents[1] |= {"running": {}, "wakes": np.inf}
    result = fleet.play()
    assert (result.ending, result.pulls, result.agents_lost) == ("cases", {"0": 40, "1": 40}, 1)


def test_a_search_can_be_resumed_before_its_first_call():
    fleet = LeasedFleet(2, lambda *_: 0.5, budget=10)
    fleet.resume(3, budget=20)
    assert fleet.play().spent == 20


def test_a_finished_search_goes_on_with_a_larger_budget_and_more_arms():
    rewards = table(12, spread=3)
    fleet = LeasedFleet(8, lambda arm, case, *_: rewards[arm, case], budget=500, cases=CASES)
    fleet.play()
    fleet.resume(12, budget=1500, cases=CASES, seed=2)
    result = fleet.play()
    assert len(set(fleet.pairs)) == len(fleet.pairs) == result.spent == 1500
    assert (result.seed, int(result.best_arm) >= 8) == (1, True)


@pytest.mark.parametrize(
    ("arms", "options", "why"),
    [
        (2, {"cases": CASES}, "it had the arm '2'"),
        (3, {"cases": CASES[::-1]}, "its cases were different"),
        (3, {"cases": CASES, "reward": "gaussian"}, "its reward was bounded"),
    ],
)
def test_calls_are_not_reused_for_another_question(arms, options, why):
    fleet = LeasedFleet(3, lambda *_: 0.5, budget=50, cases=CASES)
    fleet.play()
    with pytest.raises(brigand.BrigandError, match=why):
        fleet.resume(arms, budget=100, **options)


@pytest.mark.parametrize(
    "fault",
    [
        {"serials": [0], "rewards": [2], "seconds": [0]},
        {"serials": [0], "rewards": [1], "seconds": [np.nan]},
        {"serials": [0, 1], "rewards": [1], "seconds": [0]},
        {"arms": [3]},
    ],
)
def test_a_request_that_could_not_be_true_changes_nothing(fault):
    fleet = LeasedFleet(3, lambda *_: 0.5, budget=50)
    fleet.play(until=0.1)
    with pytest.raises(brigand.InputError, match="refused"):
        fleet.coordinator.lease(LeaseRequest(member=fleet.agents[0]["request"].member, **fault), fleet.now)
    assert sum(fleet.play().rewards.values()) == 25
