"""Leases, the circuit breaker and resuming, on the real coordinator under a simulated clock."""

from collections import Counter
from functools import partial
from itertools import compress

import numpy as np
import pytest
from leased_fleet import LeasedFleet

import brigand
from brigand.proto.search_pb2 import LeaseRequest
from brigand.server.coordinators.calls.failure_rates import FailureRates
from brigand.server.coordinators.calls.log import ROW

CASES = list(range(400))


def table(arms, seed=0, spread=0.5):
    """Passes and fails, on cases that differ far more than the arms do. Later arms are likely better."""
    rng = np.random.default_rng(seed)
    return (np.linspace(0, spread, arms)[:, None] + 2 * rng.normal(size=400) > rng.logistic(size=(arms, 400))) * 1.0


def failures_count(result):
    return any("worst reward" in note for note in result.notes)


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
    assert not failures_count(result)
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


@pytest.mark.parametrize(
    ("arms", "cases", "cause", "seconds"),
    [
        (1, None, "RuntimeError: no API key", 0),
        (3, CASES, "TypeError: get() got an unexpected keyword argument 'timeout'", 0),
        (5000, None, "a reward must be a number from 0 to 1, not 503", 0),
        (3, None, "HTTPError: HTTP Error 401: Unauthorized", 0),
        (3, CASES, "ConnectionRefusedError: [Errno 111] Connection refused", 60),
    ],
)
def test_a_function_that_never_works_soon_ends_the_run(arms, cases, cause, seconds):
    fleet = LeasedFleet(arms, lambda *_: None, budget=10**6, cases=cases, cause=cause)
    result = fleet.play()
    assert result.failure == f"the reward function failed on every arm: {cause}"
    assert (seconds <= fleet.now < seconds + 2, result.failed_calls < 100) == (True, True)


@pytest.mark.parametrize("cases", [CASES, None])
@pytest.mark.parametrize(("cause", "seconds"), [("RateLimitError: slow down", 300), ("APITimeoutError", 45)])
def test_an_outage_from_the_first_call_is_waited_out(cases, cause, seconds):
    rewards = table(30)
    fleet = LeasedFleet(
        30,
        lambda arm, case, _, now: None if now < seconds else rewards[arm, case],
        budget=600,
        cases=cases,
        cause=cause,
    )
    assert fleet.play(until=30).paused
    result = fleet.play()
    assert (result.ending, result.set_aside, result.agents_lost, failures_count(result)) == ("budget", {}, 0, False)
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
    assert not failures_count(result)


def test_an_arm_cannot_win_by_failing_on_the_hard_cases():
    def call(arm, case, *_):
        return [(0.9, 1.0), (0.4, None)][case % 4 == 0][arm]

    result = LeasedFleet(2, call, cases=CASES).play()
    assert (result.best_arm, result.set_aside) == ("0", {})
    assert result.failures["1"] > 0


@pytest.mark.parametrize("options", [{}, {"reward": "gaussian"}, {"reward": "gaussian", "goal": "minimize"}])
@pytest.mark.parametrize("failing", [0, 0.1])
def test_without_cases_an_arm_cannot_win_by_failing_either(options, failing):
    rng, sign = np.random.default_rng(0), -1 if "goal" in options else 1

    def call(arm, *_):
        hard = rng.random() < 0.3
        return (
            None
            if rng.random() < failing or (hard and arm)
            else sign * (rng.uniform(0, 0.9) if hard else 0.95 + 0.05 * arm)
        )

    result = LeasedFleet(2, call, stop_at=0.95, budget=1500, **options).play()
    assert (result.best_arm, failures_count(result)) == ("0", True)


def test_a_search_is_not_sure_of_a_lead_that_a_few_more_failures_would_explain():
    rng = np.random.default_rng(0)

    def call(arm, *_):
        reward = rng.normal(1 + 0.01 * arm, 0.002) if arm < 2 else 0.0
        return None if rng.random() < (0.12 if arm == 1 else 0.1) else reward

    result = LeasedFleet(3, call, stop_at=0.95, budget=1200, reward="gaussian").play()
    assert (result.ending, failures_count(result)) == ("budget", False)


@pytest.mark.parametrize(
    "fails",
    [
        lambda rng, arm, now: rng.random() < 0.2,
        lambda rng, arm, now: now > 10 and rng.random() < 0.3,
        lambda rng, arm, now: 10 < now < 40,
        lambda rng, arm, now: arm == 9 or rng.random() < 0.1,
    ],
    ids=["always", "later", "an outage", "beside a broken arm"],
)
def test_failures_that_strike_all_arms_alike_move_no_mean(fails):
    rng = np.random.default_rng(0)
    fleet = LeasedFleet(10, lambda arm, case, _, now: None if fails(rng, arm, now) else 0.7 - 0.07 * arm, stop_at=0.95)
    result = fleet.play()
    assert (result.ending, result.best_arm, failures_count(result)) == ("sure", "0", False)
    assert result.means["0"] == pytest.approx(0.7, abs=0.005)


@pytest.mark.parametrize(
    ("calls", "differ"),
    [
        # A letter is a call of that arm, and a capital one that failed.
        ("ab" * 200 + "aAab" * 50, True),
        ("ab" * 200 + "aAaaAaaAabbB" * 5 + "aAa" * 300, False),
        ("ab" * 400 + "A" * 30 + "B" + "ab" * 100, False),
    ],
    ids=["one arm", "a bad hour", "an outage"],
)
def test_an_arm_is_not_blamed_for_when_it_was_called(calls, differ):
    rows = np.zeros(len(calls), ROW)
    rows["serial"], rows["arm"] = range(len(calls)), [call in "bB" for call in calls]
    rows["reward"] = [np.nan if call.isupper() else 1 for call in calls]
    assert FailureRates(rows, np.ones(2, bool), worst=0).differ == differ


def test_a_gaussian_search_looks_for_a_rare_prize_in_each_of_a_few_rivals():
    calls = Counter()

    def call(arm, *_):
        calls[arm] += 1
        return 0.01 * (calls[arm] % 5) + (1 if arm else 0.5 + 100 * (calls[arm] % 50 == 0))

    assert LeasedFleet(2, call, stop_at=0.95, budget=1000, reward="gaussian").play().best_arm == "0"


def test_a_function_that_may_be_noisy_is_not_sure_of_a_lead_that_luck_could_give():
    rewards = table(2, seed=1, spread=0)
    result = LeasedFleet(2, lambda arm, case, *_: rewards[arm, case], cases=CASES).play()
    (difference,) = result.differences.values()
    assert (result.ending, result.best_arm) == ("cases", str(rewards.mean(axis=1).argmax()))
    assert list(result.means.values()) == pytest.approx(rewards.mean(axis=1))
    assert result.confidence < 0.95
    assert difference["interval"][0] < 0 < difference["interval"][1]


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


def test_a_function_that_fails_everywhere_waits_a_little_for_agents_that_have_yet_to_come():
    fleet = LeasedFleet(2, lambda *_: None, cause="NameError", agents=1, budget=10_000)
    fleet.coordinator.settings.agents = 2
    assert fleet.play(until=60).ending == "failed"
    assert 5 < fleet.now < 20


def test_with_no_budget_a_search_of_equal_arms_ends_at_the_horizon():
    rng = np.random.default_rng(0)
    result = LeasedFleet(2, lambda *_: float(rng.random() < 0.5), agents=2, horizon=100, stop_at=0.999).play()
    assert (result.ending, result.spent) == ("horizon", 200)


def test_a_search_on_cases_has_each_mean_inside_its_interval():
    rng = np.random.default_rng(0)
    result = LeasedFleet(3, lambda *_: float(rng.random() < 0.5), agents=1, cases=list(range(200)), budget=150).play()
    assert all(low < result.means[arm] < high for arm, (low, high) in result.intervals.items())
