"""Real rewards from the user's function."""

import asyncio
import enum
import itertools
import logging
import math
import os
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, cli_json, eventually

import brigand
from brigand.agent.sources.reward_function import index_of
from brigand.agent.sources.slots import Call, CallExecutor
from brigand.common.rpc.search_methods import stored_calls
from brigand.common.stats.reward_models import Bounded


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    with brigand.Server(tmp_path_factory.mktemp("data"), listen="127.0.0.1:0") as server:
        yield server


@pytest.fixture
def play(running, request):
    """Plays an experiment on arms a and b with one agent, a thread of this process. Gives its result and calls."""

    def played(function, concurrency=1, **options):
        name = request.node.name[-90:].encode("ascii", "ignore").decode().strip()
        with brigand.Client(running.admin_url) as client:
            client.create(name, **{"arms": ["a", "b"], "agents": 1, "seed": 1} | options)
            with suppress(brigand.BrigandError):
                brigand.Worker(name, running.agent_url, function, concurrency, direct=True).run()
            return client.status(name), stored_calls(client.connection, name)

    return played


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


def test_one_arm_needs_no_calls():
    result = brigand.run(arms=["only"], reward_fn=lambda arm: Path("called").touch() or 1, agents=2)
    assert (result.ending, result.spent, Path("called").exists()) == ("one arm left", 0, False)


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


@pytest.mark.parametrize(
    ("is_async", "options"),
    # The paper's algorithm asks for more calls at a time than there are slots.
    [(False, {"budget": 12}), (True, {"budget": 12}), (False, {"algorithm": "paper", "horizon": 12})],
)
def test_concurrency_keeps_that_many_calls_going_and_no_more(play, is_async, options):
    together, going, most = threading.Barrier(3, timeout=30), set(), []

    def plain(arm, pull):
        going.add(pull.index)
        together.wait()
        time.sleep(0.05)  # A fourth call has time to show itself.
        most.append(len(going))
        going.remove(pull.index)
        return 1

    async def awaiting(arm, pull):
        with ThreadPoolExecutor(1) as pool:
            return await asyncio.wrap_future(pool.submit(plain, arm, pull))

    result, _ = play(awaiting if is_async else plain, concurrency=3, **options)
    assert (result.spent, result.failed_calls, max(most)) == (12, 0, 3)


def test_slots_start_no_more_calls_than_the_concurrency_however_many_are_leased():
    release, started = threading.Event(), []
    slots = CallExecutor(lambda call: started.append(call) or release.wait(), Bounded(0, 1, False), 3, timeout=60)
    with slots.lock:
        slots.queued.extend(Call(serial, 0, -1, 0) for serial in range(10))
        slots.stored()
    eventually(lambda: len(started) == 3)
    time.sleep(0.05)
    release.set()
    # Those three took a while, so their slots wait until they are stored.
    eventually(lambda: len(slots.ended) == 3)
    time.sleep(0.05)
    with slots.lock:
        assert (len(started), len(slots.close())) == (3, 7)


@pytest.mark.parametrize("bad", [math.nan, math.inf, 1.5, -0.1, None, "1", [1, 0], OSError("down"), SystemExit(3)])
def test_a_bad_outcome_is_retried_and_never_counted(play, bad):
    outcomes = itertools.cycle([bad, 1, 1])

    def flaky(arm):
        if isinstance(outcome := next(outcomes), BaseException):
            raise outcome
        return outcome

    result, calls = play(flaky, algorithm="pooled", horizon=8)
    assert result.pulls == result.rewards
    assert (sum(result.pulls.values()) >= 8, result.failed_calls >= 4, result.set_aside) == (True, True, {})
    assert [reward is None for reward in calls["reward"]] == [error is not None for error in calls["error"]]
    assert sum(result.failures.values()) == calls["reward"].count(None) == result.failed_calls


@pytest.mark.parametrize("is_async", [False, True])
def test_a_hung_call_times_out(play, is_async):
    released = threading.Event()

    async def awaiting(arm):
        return await asyncio.sleep(600 if arm == "a" else 0, 1)

    function = awaiting if is_async else lambda arm: arm == "b" or released.wait()
    result, _ = play(function, pull_timeout=0.5, retries=1, budget=20)
    released.set()
    assert (result.best_arm, result.pulls["a"]) == ("b", 0)
    assert "timed out after 0.5 s" in result.set_aside["a"]


@pytest.mark.parametrize("algorithm", ["elimination", "pooled", "paper"])
def test_an_arm_cannot_win_by_failing_under_any_algorithm(play, algorithm):
    outcomes = itertools.cycle([1, None, 1, 1, None])
    result, _ = play(lambda arm: 0.8 if arm == "a" else next(outcomes), algorithm=algorithm, horizon=400)
    assert (result.best_arm, result.means["b"]) == ("a", pytest.approx(0.6, abs=0.15))


def test_the_pull_may_be_a_keyword(play):
    assert set(play(lambda arm, scale=1, *, pull: scale * (pull.arm == arm), budget=4)[1]["reward"]) == {1}


def test_the_result_gives_the_cause_of_calls_that_failed(play):
    result, _ = play(lambda arm, pull: pull.index % 3 * 0.75, budget=30)
    assert "must be a number from 0 to 1, not 1.5; give another reward_range" in result.notes[0]


def test_the_paper_turns_a_fraction_into_a_trial(play):
    trials, calls = play(lambda arm: 3, algorithm="paper", reward_range=(2, 6), horizon=2000)
    assert set(calls["reward"]) == {3}
    assert sum(trials.rewards.values()) / trials.spent == pytest.approx(3, abs=0.2)
    assert trials.rewards != {arm: 3 * pulls for arm, pulls in trials.pulls.items()}


def test_an_async_function_that_exits_has_only_failed(play):
    async def leave(arm):
        raise SystemExit("no key")

    assert "SystemExit: no key" in play(leave)[0].failure


@pytest.mark.parametrize("options", [{"horizon": 4000}, {"horizon": 400, "algorithm": "pooled"}, {"budget": 2000}])
def test_an_agent_whose_function_alone_fails_is_sent_away_and_no_arm_is(running, options, request):
    rewards, name, gone = {"a": 0.6, "b": 0.5, "c": 0.45, "d": 0.3}, request.node.name, threading.Event()

    def working(arm):
        gone.wait(0.01)
        return rewards[arm]

    with brigand.Client(running.admin_url) as client, ThreadPoolExecutor(3) as pool:
        client.create(name, arms=list(rewards), agents=3, retries=3, seed=1, **options)
        worker = brigand.Worker(name, running.agent_url, working, direct=True)
        expired = pool.submit(replace(worker, reward_fn=lambda arm: {}["key"]).run)
        expired.add_done_callback(lambda _: gone.set())
        for _ in range(2):
            pool.submit(worker.run)
        result = client.wait(name)
    assert "fails where others' works: KeyError" in str(expired.exception())
    assert (result.best_arm, result.set_aside, result.agents_lost) == ("a", {}, 1)


@pytest.mark.parametrize("options", [{"horizon": 1500}, {"budget": 3000}])
def test_a_run_of_broken_arms_costs_no_agent(options):
    arms = range(200)
    result = brigand.run(arms=arms, reward_fn=lambda arm: None if arm < 9 else arm / 200, agents=2, seed=1, **options)
    assert (result.agents_lost, list(result.set_aside)) == (0, list("012345678"))


def test_agents_do_not_share_a_random_stream():
    Path("script.py").write_text(
        "import random as module, brigand, numpy as np\n"
        "from random import random\n"
        "from numpy.random import rand\n"
        "rng, legacy, own = np.random.default_rng(), np.random.RandomState(1), module.Random()\n"
        "def draw(arm):\n"
        "    drawn = random(), module.random(), rand(), rng.random(), legacy.rand(), own.random()\n"
        "    print(*drawn, file=open('draws', 'a'))\n"
        "    return 0.5\n"
        "brigand.run(arms=['a', 'b'], reward_fn=draw, agents=3, algorithm='pooled', horizon=3)\n"
    )
    subprocess.run([sys.executable, "script.py"], check=True)
    assert len(set(Path("draws").read_text().split())) == 6 * 9


@pytest.mark.parametrize("modulus", [2, 4, 5, 16, 500])
def test_indexes_are_unique_and_fair_under_any_modulus(modulus):
    indexes = np.array([index_of(serial, seed=7) for serial in range(40_000)])
    assert (len(set(indexes)), indexes.max() < 2**31) == (40_000, True)
    # As if the arms took turns, with as many arms as residues.
    counts = np.bincount(indexes[:: min(modulus, 16)] % modulus, minlength=modulus)
    assert ((counts - counts.mean()) ** 2 / counts.mean()).sum() < modulus + 5 * (2 * modulus) ** 0.5


class Size(enum.Enum):
    SMALL, LARGE = 1, 2


@pytest.mark.parametrize(("arms", "best"), [([1, 2.5], "2.5"), (Size, "LARGE")])
def test_arms_reach_the_function_as_they_were_given(arms, best):
    wanted = list(arms)[1]
    result = brigand.run(arms=arms, reward_fn=lambda arm, pull: arm == pull.arm == wanted, budget=40, agents=1)
    assert (result.best_arm, result.rewards[best]) == (best, result.pulls[best])


def test_a_function_that_cannot_be_pickled_runs_in_the_callers_process():
    client = threading.Lock()

    def score(arm):
        with client:
            return arm == "b"

    assert brigand.run(arms=["a", "b"], reward_fn=score, budget=40, agents=2).best_arm == "b"


def test_what_a_function_logs_reaches_the_caller_and_each_kind_of_failure_is_shown_once(caplog):
    def score(arm, pull):
        logging.getLogger("judge").info("judging %s", arm, extra={"case": pull.case})
        logging.getLogger("judge").debug("too fine")
        return 1 / (pull.case - 3) ** 2 if arm == "a" else [1][pull.case == 5]

    caplog.set_level(logging.INFO, "judge")
    result = brigand.run(arms=["a", "b"], cases=range(8), reward_fn=score, agents=2, budget=100)
    judged = [record for record in caplog.records if record.name == "judge"]
    assert (len(judged), {record.getMessage() for record in judged}) == (result.spent, {"judging a", "judging b"})
    assert {record.case for record in judged} == set(range(8))
    shown = sorted(message for message in caplog.messages if "reward function failed" in message)
    assert shown == sorted(result.tracebacks)
    assert [text.splitlines()[-1].split(":")[0] for text in shown] == ["ZeroDivisionError", "IndexError"]
    assert "'a', case 3" in shown[0]
    assert f'"{__file__}", line {score.__code__.co_firstlineno + 3}, in score' in shown[0]
