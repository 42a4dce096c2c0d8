"""Search on shared cases: its statistics, replays, and going on after an interruption."""

import csv
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from conftest import cli, cli_json, eventually
from leased_fleet import definition_of
from test_transports import nginx  # noqa: F401

import brigand
from brigand.common.algorithms.search.paired import CaseRewards, PairedFit
from brigand.common.algorithms.search.planner import ArmBudgets, Planner
from brigand.common.algorithms.search.stopping import SensitivityInputs, log_likelihood_ratios
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.reward_models import Bounded, Gaussian
from brigand.lab import saved_runs

ROOT = Path(__file__).parent.parent


def recorded(rewards):
    Path("recorded.csv").write_text(
        "arm,case,reward\n"
        + "".join(f"a{arm},c{case},{value}\n" for (arm, case), value in np.ndenumerate(rewards) if not np.isnan(value))
    )
    return "recorded.csv"


def passes(arms, cases, seed=0, spread=0.5):
    rng = np.random.default_rng(seed)
    odds = np.linspace(0, spread, arms)[:, None] + 3 * rng.normal(size=cases)
    return (odds > rng.logistic(size=(arms, cases))) * 1.0


def fit_of(model, rewards, depths):
    arm, case = np.nonzero(np.arange(rewards.shape[1]) < np.array(depths)[:, None])
    return PairedFit(model, CaseRewards(arm, case, rewards[arm, case]), *rewards.shape)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1e-6, 1e3)])
def test_an_arm_is_not_blamed_for_the_cases_that_it_met(scale, offset):
    rng = np.random.default_rng(0)
    # The first twenty cases are far harder than the rest, and arm 1, which has met only those, is better by 0.5.
    rewards = np.array([[0], [0.5]]) + rng.normal(0, 3, 200) - 3 * (np.arange(200) < 20) + rng.normal(0, 0.1, (2, 200))
    fit = fit_of(Gaussian(False), offset + scale * rewards, [200, 20])
    assert rewards[1, :20].mean() < rewards[0].mean() - 1
    assert (fit.means[0] - offset) / scale == pytest.approx(rewards[0].mean(), abs=1e-4)
    assert (fit.errors[0], fit.errors[1] > 0) == (0, True)
    assert fit.means[1] > fit.raw.means[1] + scale
    assert fit.differences(0).mean[1] / scale == pytest.approx(0.5, abs=0.1)


def test_the_errors_of_the_differences_are_as_large_as_they_are_said_to_be():
    rewards, rng, scores = passes(6, 300), np.random.default_rng(1), []
    for _ in range(200):
        fit = fit_of(Bounded(0, 1, False), rewards[:, rng.permutation(300)], [300, 200, 100, 60, 60, 30])
        scores.append((fit.means - rewards.mean(axis=1))[1:] / np.sqrt(fit.errors[1:]))
    assert np.std(scores, axis=0) == pytest.approx(np.ones(5), abs=0.25)


def test_the_likelihood_ratio_by_hand():
    evidence = Evidence(np.array([100.0, 100.0]), np.array([70.0, 50.0]), np.zeros(2))
    by_hand = 70 * np.log(7 / 6) + 30 * np.log(3 / 4) + 50 * np.log(5 / 6) + 50 * np.log(5 / 4)
    assert log_likelihood_ratios(Bounded(0, 1, False), evidence, 0, 0) == pytest.approx([0, by_hand])
    assert log_likelihood_ratios(Bounded(0, 1, True), evidence, 1, 0) == pytest.approx([by_hand, 0])
    assert log_likelihood_ratios(Bounded(0, 1, False), evidence, 0, 0.1)[1] > 2 * by_hand


def test_shared_cases_find_the_best_more_often_than_drawing_them_apart():
    rewards = passes(12, 400, spread=1.2)
    paired = brigand.simulate(arms=recorded(rewards), budget=800, runs=30, seed=1)
    means = {f"a{arm}": mean for arm, mean in enumerate(rewards.mean(axis=1).tolist())}
    assert paired.best_found > brigand.simulate(arms=means, budget=800, runs=30, seed=1).best_found + 0.1
    assert paired.spent == 800


@pytest.mark.parametrize(("goal", "best"), [("maximize", slice(-1, -4, -1)), ("minimize", slice(3))])
def test_with_no_budget_it_ends_once_it_is_sure_of_the_top(goal, best):
    rewards = passes(12, 500, spread=6)
    result = brigand.simulate(arms=recorded(rewards), top=3, goal=goal, runs=5, seed=1)
    assert (result.endings, result.top_found, result.spent < rewards.size / 2) == ({"sure": 1}, 1, True)
    assert set(result.top) == {f"a{arm}" for arm in rewards.mean(axis=1).argsort()[best]}


def test_the_top_is_found_without_cases_too():
    result = brigand.simulate(arms={"a": 0.2, "b": 0.7, "c": 0.4, "d": 0.9, "e": 0.5}, top=2, runs=5, seed=1)
    assert (result.endings, sorted(result.top), result.top_found) == ({"sure": 1}, ["b", "d"], 1)


@pytest.mark.parametrize("options", [{}, {"budget": 10**6}])
def test_twins_end_it_once_they_have_met_every_case(options):
    rewards = passes(4, 300, spread=12)
    rewards[2] = rewards[3]
    result = brigand.simulate(arms=recorded(rewards), runs=1, seed=1, **options)
    assert (result.endings, result.pulls["a2"], result.pulls["a3"]) == ({"cases": 1}, 300, 300)
    assert result.pulls["a0"] < 150


@pytest.mark.parametrize(("met", "sure"), [(30, False), (300, True)])
def test_a_steady_lead_is_not_trusted_until_rare_disasters_would_have_shown(met, sure):
    rewards = np.r_[np.full(60, 0.2), 0.86, 0.9][:, None] + np.random.default_rng(0).normal(0, 0.005, (62, 1000))
    planner, given = Planner(definition_of(62, cases=list(range(1000)))), np.full(62, met)
    fit = fit_of(planner.model, rewards, given)
    standing = ArmBudgets(np.ones(62, bool), given, 1000 - given)
    assert planner.plan(fit.evidence, standing, 100, fit, SensitivityInputs(0, 1, None)).sure == sure


@pytest.mark.parametrize(("worst_seen", "sure"), [(-1, True), (-100, False)])
def test_a_gaussian_search_fears_of_its_leader_what_any_arm_has_shown(worst_seen, sure):
    planner, pulls = Planner(definition_of(2, reward="gaussian", stop_at=0.95)), np.full(2, 300.0)
    evidence, standing = Evidence(pulls, pulls * [0, 0.5], pulls), ArmBudgets(pulls > 0, pulls, pulls)
    assert planner.plan(evidence, standing, 10, None, SensitivityInputs(worst_seen, 3, None)).sure == sure


def test_a_rare_prize_on_few_cases_is_seldom_missed():
    # Arm 0 is a little worse on most cases, and far better on one in thirty.
    rng = np.random.default_rng(0)
    rewards = rng.normal(10, 3, 600) + rng.normal(0, 0.3, (2, 600)) + [[-0.3], [0]]
    rewards[0, ::30] += 20
    result = brigand.simulate(arms=recorded(rewards), reward="gaussian", runs=40, seed=1)
    assert result.best_found >= 0.95


@pytest.mark.parametrize(
    "options", [{}, {"algorithm": "elimination", "horizon": 2000}, {"algorithm": "central", "horizon": 300}]
)
def test_a_replay_draws_only_the_pairs_that_the_table_has(options):
    rewards = np.array([[0.25, 0.5, np.nan, np.nan], [np.nan, 0.75, 0.75, 0.75]])
    result = brigand.simulate(arms=recorded(rewards), runs=2, seed=1, **options)
    assert (result.best_arm, result.regret) == ("a1", pytest.approx(0.375 * result.pulls["a0"]))
    assert options or result.pulls == {"a0": 2, "a1": 3}


JUDGE = """
import os, random, time
def score(arm, pull):
    case = pull.case["id"] if pull.case else pull.index
    with open("started", "a") as log:
        log.write(f"{arm} {case}\\n")
    time.sleep(0.004)
    while os.path.getsize("started") > int(open("stall at").read()):
        open(f"stalled {os.getpid()}", "w").close()
        time.sleep(0.01)
    return random.Random(f"{arm}{case}").random() < 0.3 + 0.02 * int(arm)
"""
RUN = ("run", "--arms", "1,2,3,4", "--reward-fn", "judge:score", "--agents", 2, "--concurrency", 2, "--seed", 1)


def stall_at(size):
    """Replaces the file whole. A call that read it empty would fail, and be made again."""
    Path("next").write_text(str(size))
    Path("next").replace("stall at")


@pytest.fixture
def started():
    Path("judge.py").write_text(JUDGE)
    Path("cases.jsonl").write_text("".join(json.dumps({"id": f"q{case}"}) + "\n" for case in range(300)))
    stall_at(1_000_000)
    return lambda: Path("started").read_text().splitlines()


def rows_of(path):
    with Path(path).open() as lines:
        return list(csv.DictReader(lines))


@pytest.mark.parametrize(
    "options",
    [
        ("--cases", "cases.jsonl", "--budget", 400, "--out", "out"),
        pytest.param(("--algorithm", "pooled", "--horizon", 200), marks=pytest.mark.slow),
        ("--horizon", 200),
    ],
    ids=["search", "pooled", "elimination"],
)
def test_after_a_kill_resume_repeats_only_the_calls_under_way(spawn, started, options):
    stall_at(2000)
    launcher = spawn(*RUN, *options)
    eventually(lambda: list(Path().glob("stalled *")))
    launcher.kill()
    launcher.communicate()
    before = len(started())
    stall_at(1_000_000)
    (result,) = cli_json(*RUN, *options, "--resume")
    assert 100 < before < result.spent <= 400
    assert result.spent <= len(started()) <= result.spent + 4
    assert sum(result.pulls.values()) == result.spent
    if "--out" in options:
        calls = rows_of("out/calls.csv")
        assert list(calls[0]) == ["arm", "case", "reward", "agent", "seconds", "error"]
        assert sorted(f"{call['arm']} {call['case']}" for call in calls) == sorted(set(started()))


@pytest.mark.slow
def test_a_run_never_replaces_paid_calls_and_its_calls_can_be_replayed(started):
    options = (*RUN, "--cases", "cases.jsonl", "--out", "out")
    first = cli(*options, "--budget", 60, "--top", 2).stdout
    assert re.search(r"^top 2 +\d, \d$", first, re.MULTILINE)
    assert "less the best, on shared cases" in first
    assert "holds 60 calls of an earlier run; add --resume" in cli(*options, "--budget", 90, status=2).stderr
    (result,) = cli_json(*options, "--budget", 90, "--resume", "--arms", "5,1,2,3,4")
    assert (len(set(started())), len(started()), result.spent, result.pulls["5"] > 0) == (90, 90, 90, True)

    rewards = {(call["arm"], call["case"]): float(call["reward"]) for call in rows_of("out/calls.csv")}
    for arm, said in result.differences.items():
        shared = [case for each, case in rewards if each == arm and (result.best_arm, case) in rewards]
        gap = np.mean([rewards[arm, case] - rewards[result.best_arm, case] for case in shared])
        assert (said["cases"], said["estimate"]) == (len(shared), pytest.approx(gap))
        assert -1 <= said["interval"][0] <= gap <= said["interval"][1] <= 1
        assert said["interval"][0] < said["interval"][1]
    differing = [row for row in rows_of("out/differing_cases.csv") if row["reward"]]
    assert differing
    assert all(float(row["reward"]) == rewards[row["arm"], row["case"]] for row in differing)

    replay = brigand.run(arms="out/calls.csv", agents=2)
    replayed = dict(
        zip(
            zip(replay.call_table["arm"], replay.call_table["case"], strict=True),
            replay.call_table["reward"],
            strict=True,
        )
    )
    assert (replayed.items() <= rewards.items(), len(replayed), len(started())) == (True, replay.spent, 90)


def test_a_run_that_could_be_resumed_says_so(caplog):
    def run(calls_before_dying):
        left = iter(range(calls_before_dying))

        def score(arm):
            time.sleep(0.004)
            return 1 if next(left, None) is not None else os._exit(3)

        return brigand.run(arms=["a", "b"], reward_fn=score, agents=1, budget=30)

    with pytest.raises(brigand.BrigandError, match="agents died"):
        run(9)
    assert "add --resume to go on from them" in caplog.text
    assert run(99).spent == 30
    assert "an interrupted run has 9 calls stored" in caplog.text


@pytest.mark.parametrize(("room", "kept"), [(2_500_000, {"20", "40", "linked"}), (0, {"20", "linked"})])
def test_old_runs_are_deleted_once_they_fill_their_folder(monkeypatch, room, kept):
    runs = Path("home/runs/other")
    for folder, days in [(runs / "40", 40), (runs / "50", 50), (runs / "20", 20), (Path("out"), 35)]:
        folder.mkdir(parents=True)
        (folder / "calls.sqlite").write_bytes(bytes(10**6))
        os.utime(folder / "calls.sqlite", (time.time() - days * 86_400,) * 2)
    (runs / "linked").symlink_to(Path("out").resolve())
    monkeypatch.setattr(saved_runs, "MOST_BYTES", room)
    brigand.run(arms=["a", "b"], reward_fn=lambda arm: 1, agents=1, budget=2)
    assert {store.parent.name for store in runs.glob("*/calls.sqlite")} == kept


@pytest.mark.slow
def test_calls_that_agents_never_handed_in_are_counted_and_used(server, spawn, started):
    server.admin.create("x", arms=list("1234"), agents=2, horizon=3000, algorithm="paper", seed=1)
    stall_at(1500)
    command = ("agent", "x", "--server", server.agent_file, "--reward-fn", "judge:score")
    agents = [spawn(*command) for _ in range(2)]
    for agent in agents:  # One that was ended while it joined would keep its seat.
        eventually(Path(f"stalled {agent.pid}").exists)
    for agent in agents:
        agent.terminate()
        agent.communicate()
    result, before = server.admin.status("x"), len(started())
    assert before - 2 <= result.spent == sum(result.pulls.values()) > 100
    # The next agent's first pulls are answered from those, so it stalls only once it has used some.
    eventually(Path(f"stalled {spawn(*command).pid}").exists)
    server.admin.stop("x")
    result = server.admin.wait("x", details=True)
    assert result.agent_table[-1]["pulls"] > 50
    assert len(started()) == before + 1
    assert sum(result.pulls.values()) == result.spent


@pytest.mark.slow
def test_a_server_gives_its_agents_the_cases_and_takes_any_number_of_them(server, spawn, started):
    create = ("create", "x", "--server", server.admin_file, "--arms", "1,2", "--cases", "cases.jsonl", "--agents", 1)
    cli(*create, "--budget", 40)
    stall_at(0)
    command = ("agent", "x", "--server", server.agent_file, "--reward-fn", "judge:score")
    agents = [spawn(*command) for _ in range(2)]
    eventually(lambda: Path("started").exists() and len(started()) == 2)
    stall_at(1_000_000)
    assert [agent.wait() for agent in agents] == [0, 0]
    cli(*create, "--budget", 50, "--resume")
    assert spawn(*command).wait() == 0
    cli("report", "x", "--server", server.admin_file, "--out", "out")
    assert sorted(f"{call['arm']} {call['case']}" for call in rows_of("out/calls.csv")) == sorted(set(started()))
    assert len(started()) == 50


def test_a_sweep_lists_the_calls_of_every_run_and_is_resumed_as_a_whole():
    def score(arm):
        with Path("calls").open("a") as log:
            return log.write(".") / 2

    for resume in (False, True):
        result = brigand.run(arms=["a", "b"], reward_fn=score, budget=10, runs=2, agents=1, seed=1, resume=resume)
        assert (Counter(result.call_table["seed"]), len(Path("calls").read_text())) == ({1: 10, 2: 10}, 20)


def test_a_search_on_cases_teaches_its_family():
    rewards = passes(3, 40, spread=3)
    brigand.run(
        arms=range(3), cases=range(40), reward_fn=lambda arm, pull: rewards[arm, pull.case], family="f", agents=1
    )
    assert json.loads(cli("family", "show", "f", "--json").stdout)["real"] == 1


def test_searches_that_format_1_left_half_finished_go_on(unstarted_server):
    shutil.copytree(ROOT / "tests/samples/format-1-searches", unstarted_server.data)
    server, calls = unstarted_server.start(), Counter()
    before = server.admin.status("real")
    assert (before.pulls, before.spent, before.rounds) == ({"a": 20, "b": 67, "c": 58}, 146, 35)
    brigand.Worker("real", server.url, lambda arm: calls.update(arm) or 0.5, direct=True).run()
    brigand.Worker("simulated", server.url).run()
    real, simulated = map(server.admin.status, ("real", "simulated"))
    assert (real.ending, real.spent, real.pulls) == ("budget", 400, dict(Counter(before.pulls) + calls))
    assert (simulated.ending, simulated.best_arm) == ("budget", "b")
    server.admin.create("real", arms=list("abcd"), budget=420, resume=True)
    brigand.Worker("real", server.url, lambda arm: calls.update(arm) or 0.5, direct=True).run()
    assert server.admin.status("real").pulls == dict(Counter(before.pulls) + calls)
    assert calls.total() == 420 - 146


@pytest.mark.slow
def test_behind_a_proxy_a_frozen_agent_is_lost_and_one_that_holds_the_gil_is_not(nginx, unstarted_server, spawn):  # noqa: F811
    admin = unstarted_server.admin
    admin.create("x", arms=["a", "b"], agents=2, lease=1)
    Path("holds.py").write_text(
        "import ctypes, os\n"
        "def score(arm):\n"
        "    open(f'calling {os.getpid()}', 'w').close()\n"
        "    ctypes.PyDLL(None).sleep(600)\n"
    )
    busy, frozen = (spawn("agent", "x", "--server", nginx.url, "--reward-fn", "holds:score") for _ in range(2))
    eventually(lambda: Path(f"calling {busy.pid}").exists())
    eventually(lambda: Path(f"calling {frozen.pid}").exists())
    frozen.send_signal(signal.SIGSTOP)
    eventually(lambda: admin.status("x").agents_lost)
    health = {row["label"].rpartition(":")[2]: row["health"] for row in admin.status("x", details=True).agent_table}
    assert health == {str(busy.pid): "alive", str(frozen.pid): "lost"}


@pytest.mark.slow
def test_the_example_finds_the_best_model_with_a_fraction_of_the_fits():
    pytest.importorskip("sklearn")
    printed = subprocess.check_output([sys.executable, ROOT / "examples/search.py"], text=True)
    assert printed.startswith("SVC(C=10, gamma=0.001) is best")
    assert int(re.search(r"It took (\d+) fits, of the 1260", printed)[1]) < 500
