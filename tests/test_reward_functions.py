"""Real rewards from the user's function."""

import asyncio
import itertools
import math
import os
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from conftest import cli, cli_json, eventually
from hypothesis import given
from hypothesis import strategies as st

import brigand
from brigand.agent.sources.function import FunctionSource
from brigand.agent.sources.reward_function import RewardFunction
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.rounds_pb2 import Report


def pull(function, counts, concurrency=1, **options):
    """One batch on arms a, b, …: the evidence, and what the source would report."""
    definition = define("test", Spec(**options), ArmsTable(list("abcdef"[: len(counts)])))
    source, report = FunctionSource(RewardFunction(function), concurrency, definition, 0), Report()
    evidence = source.pull(np.arange(len(counts)), np.array(counts))
    source.annotate(report)
    source.stop()
    return evidence, report


def test_a_function_in_the_working_directory_gets_columns_and_unique_indexes():
    Path("arms.csv").write_text("arm,Quality\n007,0.9\nNA,0.1\nc,0.2\n")
    Path("judge.py").write_text(
        "async def score(arm, pull):\n"
        "    print('chatter')\n"
        "    with open('indexes', 'a') as log: log.write(f'{pull.index}\\n')\n"
        "    return float(pull.columns['Quality'])\n"
    )
    (result,) = cli_json("run", "--arms", "arms.csv", "--reward-fn", "judge:score", "--agents", 3, "--concurrency", 4)
    indexes = Path("indexes").read_text().split()
    assert len(set(indexes)) == len(indexes) == sum(result.pulls.values()) < 3 * result.horizon
    assert (result.best_arm, result.regret, result.ending) == ("007", None, "one arm left")
    assert result.rewards["NA"] == pytest.approx(0.1 * result.pulls["NA"])


def test_run_takes_a_function_from_python():
    milliseconds = {"near": 20, "far": 90}
    result = brigand.run(
        arms=list(milliseconds), reward_fn=lambda arm: milliseconds[arm], reward_range=(0, 100), goal="minimize"
    )
    assert result.best_arm == "near"
    assert result.interval[0] < 20 < result.interval[1]


@pytest.mark.parametrize("is_async", [False, True])
def test_concurrency_keeps_that_many_calls_going_and_no_more(is_async):
    together, going, most = threading.Barrier(5, timeout=30), set(), []

    def plain(arm, pull):
        going.add(pull.index)
        together.wait()
        time.sleep(0.05)  # A sixth call has time to show itself.
        most.append(len(going))
        going.remove(pull.index)
        return 1

    async def awaiting(arm, pull):
        with ThreadPoolExecutor(1) as pool:
            return await asyncio.wrap_future(pool.submit(plain, arm, pull))

    evidence, report = pull(awaiting if is_async else plain, [6, 4], concurrency=5)
    assert (evidence.pulls.tolist(), report.failed_calls, max(most)) == ([6, 4], 0, 5)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1.5, -0.1, None, "1", [1, 0], OSError("down"), SystemExit(3)])
def test_a_bad_outcome_is_retried_and_never_counted(bad):
    outcomes = itertools.cycle([bad, 1])

    def flaky(arm):
        if isinstance(outcome := next(outcomes), BaseException):
            raise outcome
        return outcome

    evidence, report = pull(flaky, [5, 3])
    assert evidence.pulls.tolist() == evidence.total.tolist() == [5, 3]
    assert (report.failed_calls, dict(report.given_up)) == (8, {})


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hung_call_times_out(is_async):
    released = threading.Event()

    async def awaiting(arm):
        return await asyncio.sleep(600 if arm == "a" else 0, 1)

    function = awaiting if is_async else lambda arm: arm == "b" or released.wait()
    evidence, report = pull(function, [2, 2], pull_timeout=0.5, retries=1)
    released.set()
    assert evidence.pulls.tolist() == [0, 2]
    assert report.failed_calls == 2
    assert "timed out after 0.5 s" in report.given_up[0]


def test_an_outage_is_waited_out_at_any_concurrency_and_for_arms_not_yet_tried():
    calls, over_at = itertools.count(), []

    def rate_limited(arm):
        if next(calls) == 0:
            return 1
        over_at.append(time.monotonic() + 1)
        if time.monotonic() < over_at[0]:
            raise ConnectionError("429")
        return 1

    definition = define("test", Spec(), ArmsTable(["a", "b"]))
    source = FunctionSource(RewardFunction(rate_limited), 32, definition, 0)
    source.pull(np.array([0]), np.array([1]))
    evidence = source.pull(np.array([0, 1]), np.array([100, 3]))
    source.stop()
    assert (evidence.pulls.tolist(), source.given_up) == ([100, 3], set())


@pytest.mark.parametrize("concurrency", [1, 8])
def test_an_outage_among_arms_that_are_all_new_costs_none(concurrency):
    calls, over_at = itertools.count(), []

    def interrupted(arm):
        if next(calls) >= 2:
            over_at.append(time.monotonic() + 1)
        return None if over_at and time.monotonic() < over_at[0] else 1

    definition = define("test", Spec(), ArmsTable([str(number) for number in range(50)]))
    source = FunctionSource(RewardFunction(interrupted), concurrency, definition, 0)
    source.pull(np.arange(2), np.ones(2, int))
    evidence = source.pull(np.arange(2, 50), np.full(48, 2))
    source.stop()
    assert (set(evidence.pulls), source.given_up) == ({2}, set())


def test_an_arm_that_breaks_is_retried_by_one_call_at_a_time():
    calls = itertools.count()

    def breaking(arm):
        works = next(calls) < 40
        time.sleep(0.01)
        return 1 if works else None

    _, report = pull(breaking, [10_000], concurrency=32, retries=3)
    assert (list(report.given_up), report.failed_calls < 300) == ([0], True)


@given(
    counts=st.lists(st.integers(0, 12), min_size=1, max_size=6),
    failing=st.lists(st.booleans(), max_size=80),
    concurrency=st.sampled_from([1, 3, 16]),
    retries=st.integers(0, 3),
)
def test_whatever_fails_each_arm_gets_its_pulls_or_is_given_up(counts, failing, concurrency, retries):
    def erratic(arm, pull):
        time.sleep(0)
        return None if pull.index < len(failing) and failing[pull.index] else 1

    with mock.patch("brigand.agent.retries.FIRST_PAUSE_S", 0):
        evidence, report = pull(erratic, counts, concurrency, retries=retries, agents=1)
    for arm, (made, wanted) in enumerate(zip(evidence.pulls, counts, strict=True)):
        assert made < wanted if arm in report.given_up else made == wanted


def test_one_arm_needs_no_calls():
    result = brigand.run(arms=["only"], reward_fn=lambda arm: Path("called").touch() or 1, agents=2)
    assert (result.ending, result.spent, Path("called").exists()) == ("one arm left", 0, False)


def test_the_pull_may_be_a_keyword():
    assert pull(lambda arm, scale=1, *, pull: scale * (pull.arm == arm), [2])[0].total.tolist() == [2]


def test_the_result_gives_the_cause_of_calls_that_failed():
    result = brigand.run(arms=["a", "b"], reward_fn=lambda arm, pull: pull.index % 3 * 0.75, budget=30, agents=1)
    assert "must be a number from 0 to 1, not 1.5; give another reward_range" in result.notes[0]


def test_the_paper_turns_a_fraction_into_a_trial_and_the_default_keeps_it():
    trials, _ = pull(lambda arm: 3, [4000], algorithm="paper", reward_range=(2, 6), seed=1)
    assert trials.means[0] == pytest.approx(3, abs=0.1)
    assert trials.m2[0] / 4000 == pytest.approx(16 * 0.25 * 0.75, rel=0.1)
    kept, _ = pull(lambda arm: 3, [4000], reward_range=(2, 6))
    assert (kept.means[0], kept.m2[0]) == (3, 0)


@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
def test_an_arm_that_keeps_failing_is_set_aside(algorithm):
    rewards = {"good": 0.8, "poor": 0.2}
    result = brigand.run(
        arms=["good", "broken", "poor"], reward_fn=lambda arm: rewards[arm], agents=2, horizon=300, algorithm=algorithm
    )
    assert result.set_aside == {"broken": "KeyError: 'broken'"}
    assert (result.best_arm, result.pulls["broken"], result.p_best["broken"]) == ("good", 0, 0)


@pytest.mark.parametrize("options", [[], ["--algorithm", "pooled"], ["--budget", 10]])
def test_the_run_ends_with_the_cause_if_every_arm_fails(options):
    Path("arms.csv").write_text("arm\na\nb\nc\n")
    Path("broken.py").write_text("def score(arm):\n    raise RuntimeError('no API key')\n")
    done = cli("run", "--arms", "arms.csv", "--reward-fn", "broken:score", *options, status=1)
    assert done.stderr.splitlines()[-1] == "brigand: the reward function failed on every arm: RuntimeError: no API key"


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing:score", "No module named 'missing'"), ("mine:nothing", "nothing"), ("mine:three", "takes (arm)")],
)
def test_a_function_that_cannot_be_used_is_named(name, message):
    Path("arms.csv").write_text("arm\na\nb\n")
    Path("mine.py").write_text("def three(a, b, c): ...\n")
    assert message in cli("run", "--arms", "arms.csv", "--reward-fn", name, "--agents", 1, status=2).stderr


@pytest.mark.parametrize("options", [{"horizon": 4000}, {"horizon": 400, "algorithm": "pooled"}, {"budget": 2000}])
@pytest.mark.parametrize("good_calls", [0, 6])
def test_an_agent_whose_function_alone_fails_is_sent_away_and_no_arm_is(server, options, good_calls):
    rewards, left = {"a": 0.6, "b": 0.5, "c": 0.45, "d": 0.3}, iter(range(good_calls))
    server.admin.create("mixed", arms=list(rewards), agents=4, retries=1, seed=1, **options)
    with ThreadPoolExecutor(4) as pool:
        expiring = pool.submit(brigand.Worker("mixed", server.url, lambda arm: 0 * next(left) + rewards[arm]).run)
        eventually(lambda: server.admin.status("mixed").agents_awaited == 3)
        for _ in range(3):
            pool.submit(brigand.Worker("mixed", server.url, rewards.get).run)
    assert "fails where others' works: StopIteration" in str(expiring.exception())
    result = server.admin.status("mixed")
    assert (result.best_arm, result.set_aside, result.agents_lost) == ("a", {}, 1)


@pytest.mark.parametrize("options", [{"horizon": 1500}, {"budget": 5000}])
def test_a_run_of_broken_arms_costs_no_agent(options):
    arms = [str(number) for number in range(400)]
    result = brigand.run(arms=arms, reward_fn=lambda arm: None if int(arm) < 9 else int(arm) / 400, seed=1, **options)
    assert (result.agents_lost, list(result.set_aside)) == (0, arms[:9])


def test_an_async_function_that_exits_has_only_failed():
    async def leave(arm):
        raise SystemExit("no key")

    assert "SystemExit: no key" in pull(leave, [1])[1].given_up[0]


def test_a_budget_counts_failed_calls():
    def flaky(arm, pull):
        with Path("calls").open("a") as log:
            log.write(".")
        return math.nan if pull.index % 7 == 0 else float(arm == "b")

    result = brigand.run(arms=list("abc"), reward_fn=flaky, budget=301, agents=3, concurrency=2)
    assert len(Path("calls").read_text()) == result.spent == 301
    assert result.failed_calls + sum(result.pulls.values()) == 301
    assert (result.algorithm, result.ending, result.best_arm) == ("pooled", "budget", "b")


@pytest.mark.parametrize("options", [{"budget": 10**6}, {"horizon": 10**8}])
def test_stop_ends_all_calls(server, options):
    calls = []

    def slow(arm):
        calls.append(arm)
        time.sleep(0.005 if len(calls) < 30 else 600)
        return 0.5

    server.admin.create("costly", arms=list("abcdef"), agents=2, **options)
    workers = [threading.Thread(target=brigand.Worker("costly", server.url, slow).run, daemon=True) for _ in range(2)]
    for worker in workers:
        worker.start()
    eventually(lambda: len(calls) >= 30)
    cli("stop", "costly", "--server", server.admin_file)
    result = server.admin.wait("costly")
    for worker in workers:
        worker.join()
    assert result.state == "stopped"
    assert 28 <= sum(result.pulls.values()) < len(calls) <= 32


def test_a_function_that_kills_its_process_ends_the_run():
    with pytest.raises(brigand.BrigandError, match="the agents died; the last with status 7"):
        brigand.run(arms=["a", "b"], reward_fn=lambda arm: os._exit(7), agents=2)


def test_agents_do_not_share_a_random_stream():
    def draw(arm):
        with Path("draws").open("a") as log:
            log.write(f"{random.random()}\n{np.random.random()}\n")  # noqa: NPY002 - as users do.
        return 1

    brigand.run(arms=["a"], reward_fn=draw, agents=3, budget=9)
    assert len(set(Path("draws").read_text().split())) == 18
