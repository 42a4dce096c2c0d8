"""Real processes that are killed, frozen, cut off, late, or out of disk."""

import os
import random
import resource
import signal
import sqlite3
import threading
import time
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
from conftest import cli, eventually, free_port
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthStub

import brigand
from brigand import Agent
from brigand.common.rpc.channels import open_channel
from brigand.common.rpc.urls import resolve

pytestmark = pytest.mark.slow

ARMS = [f"arm-{number}" for number in range(12)]


def start_workers(server, name, count, function=None, **options):
    threads = [
        threading.Thread(target=brigand.Worker(name, server.url, function, **options).run, daemon=True)
        for _ in range(count)
    ]
    for thread in threads:
        thread.start()
    return threads


def test_fifty_kills_of_the_server_under_load_lose_nothing_and_count_nothing_twice(server):
    options = {"agents": 3, "seed": 5, "horizon": 10**7}
    for algorithm in ("elimination", "pooled"):
        server.admin.create(algorithm, algorithm=algorithm, lease=60, **options)
        start_workers(server, algorithm, 3, delay_ms=100)
    agents = [Agent("live", ARMS, server.url) for _ in range(3)]
    made, done = [Counter() for _ in agents], threading.Event()

    def load(agent, chosen):
        while not done.wait(0.002):
            decision = agent.choose()
            agent.reward(decision.token if chosen.total() % 3 == 0 else decision, chosen.total() % 2)
            chosen[decision.arm] += 1

    loaders = [threading.Thread(target=load, args=pair) for pair in zip(agents, made, strict=True)]
    for loader in loaders:
        loader.start()
    rng = random.Random(0)
    for kill in range(50):
        agents[kill % 3].flush(60)
        time.sleep(rng.uniform(0, 0.1))
        server.kill()
        server.start()
    done.set()
    for loader, agent in zip(loaders, agents, strict=True):
        loader.join()
        agent.close(timeout=60)

    assert Counter(server.admin.status("live").pulls) == sum(made, Counter())
    for algorithm in ("elimination", "pooled"):
        result = server.admin.wait(algorithm)
        assert (result.agents_lost, sum(result.pulls.values())) == (0, 3 * 10**7)
        assert result.pulls == brigand.simulate(algorithm=algorithm, runs=1, **options).pulls


@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
def test_a_third_of_the_agents_killed_in_stage_two(server, spawn, algorithm):
    server.admin.create("x", agents=6, horizon=10**6, seed=2, lease=3, algorithm=algorithm)
    start_workers(server, "x", 4, delay_ms=20)
    doomed = [spawn("agent", "x", "--server", server.agent_file, "--delay-ms", 200) for _ in range(2)]
    eventually(lambda: server.admin.status("x").rounds >= 3)
    for process in doomed:
        process.kill()
    result = server.admin.wait("x")
    assert (result.state, result.best_arm, result.agents_lost) == ("finished", "arm-24", 2)
    assert 4 * 10**6 < sum(result.pulls.values()) < 6 * 10**6 - result.pulls_unreported + 1
    assert sum("was lost: it was silent" in note for note in result.notes) == 2


def test_a_frozen_agent_is_lost_and_gets_new_work_when_it_thaws(server, spawn):
    server.admin.create("x", arms={"a": 0.5, "b": 0.5}, agents=2, horizon=10**12, lease=2, algorithm="pooled")
    frozen, _ = (spawn("agent", "x", "--server", server.agent_file, "--delay-ms", 250) for _ in range(2))
    eventually(lambda: server.admin.status("x").rounds >= 2)
    frozen.send_signal(signal.SIGSTOP)
    eventually(lambda: server.admin.status("x").agents_lost)
    frozen.send_signal(signal.SIGCONT)

    def newcomer_has_pulled():
        return [row["pulls"] > 0 for row in server.admin.status("x", details=True).agent_table][2:] == [True]

    eventually(newcomer_has_pulled)
    server.admin.stop("x")
    assert (frozen.wait(), server.admin.wait("x").agents_lost) == (0, 1)


def test_an_agent_whose_pull_holds_the_gil_is_not_taken_for_dead(server, spawn):
    Path("hog.py").write_text(
        "import ctypes, os, time\n"
        "def score(arm):\n"
        "    if os.environ.pop('HOG', None):\n"
        "        time.sleep(1)\n"
        "        ctypes.PyDLL(None).sleep(15)\n"
        "    return arm == 'b'\n"
    )
    server.admin.create("x", arms=["a", "b"], agents=2, lease=3)
    for extra in ({}, {"HOG": "1"}):
        spawn("agent", "x", "--server", server.agent_file, "--reward-fn", "hog:score", env=os.environ | extra)
    result = server.admin.wait("x")
    assert (result.agents_lost, result.best_arm, result.wait_ms["p99"] > 5000) == (0, "b", True)


def test_the_rest_go_on_without_agents_that_never_come(server):
    server.admin.create("x", agents=3, patience=4)
    assert server.admin.status("x").agents_awaited == 3
    start_workers(server, "x", 2)
    eventually(lambda: server.admin.status("x").agents_awaited == 1)
    result = server.admin.wait("x")
    assert (sum(result.pulls.values()), result.notes) == (200_000, ["It began without 1 of its 3 agents."])


def test_a_restarted_agent_takes_over_when_the_only_one_died(server, spawn):
    server.admin.create("x", agents=1, lease=1, seed=1)
    first = spawn("agent", "x", "--server", server.agent_file, "--delay-ms", 200)
    eventually(lambda: server.admin.status("x").rounds >= 2)
    first.kill()
    eventually(lambda: server.admin.status("x").state == "waiting")
    cli("agent", "x", "--server", server.agent_file)
    result = server.admin.status("x")
    assert (result.state, result.agents_lost) == ("finished", 1)


def test_a_full_disk_refuses_writes_says_why_and_recovers(server):
    with Agent("x", ARMS, server.url) as agent:
        agent.reward(agent.choose(), 1)
        agent.flush()
        # To the server, a limit on the size of files is a full disk: a write that would grow one fails.
        _, unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        agent.reward(agent.choose(), 1)
        eventually(lambda: "cannot store" in (agent.status().problem or ""))
        with pytest.raises(brigand.FlushTimeoutError):
            agent.flush(timeout=0.5)
        with pytest.raises(brigand.UnavailableError, match="cannot store"):
            server.admin.stop("x", ARMS[0])
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        agent.flush()
    status = server.admin.status("x")
    assert (sum(status.pulls.values()), status.state) == (2, "running")


def test_health_recovers_from_a_full_disk_without_any_call_that_writes(server):
    def is_serving():
        return HealthStub(channel).Check(HealthCheckRequest(), timeout=30).status == HealthCheckResponse.SERVING

    server.admin.create("x")
    _, unlimited = resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
    with pytest.raises(brigand.UnavailableError):
        server.admin.stop("x")
    with open_channel(resolve(server.url)) as channel:
        eventually(lambda: not is_serving())
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (unlimited, unlimited))
        eventually(is_serving)


def test_a_backup_that_fails_says_why_and_can_be_made_again(server, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Or the limit could leave half a .pyc behind.
    backup = "backup", "--data", server.data, "copy"
    done = cli(*backup, status=1, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
    assert "cannot back up to copy" in done.stderr
    cli(*backup)
    assert "once a server has started" in cli("rotate", "--data", "copy").stdout
    Path("copy/secrets.json").write_text("")
    assert "secrets.json is damaged" in cli("server", "--data", "copy", status=2).stderr


def test_a_second_server_fails_at_once_and_sigterm_ends_the_first_cleanly(server, tmp_path):
    same_folder = cli("server", "--data", server.data, "--listen", f"127.0.0.1:{free_port()}", status=1)
    assert "another server is using" in same_folder.stderr
    assert "in use" in cli("server", "--data", tmp_path / "other", "--listen", server.address, status=1).stderr
    server.admin.create("x", agents=2)
    start_workers(server, "x", 1)
    eventually(lambda: server.admin.status("x").agents_awaited == 1)
    server.process.terminate()
    assert server.process.wait() == 0
    server.start().admin.stop("x")
    assert server.admin.wait("x").state == "stopped"


def test_after_a_restore_running_agents_carry_on_and_count_nothing_twice(server, tmp_path):
    server.admin.create("rounds", agents=2, horizon=10**6, algorithm="pooled", seed=1)
    workers = start_workers(server, "rounds", 2, delay_ms=40)
    with Agent("live", ARMS, server.url) as early:
        token = early.choose().token
        early.reward(token, 1)
        early.reward(early.choose(), 1)
        early.flush()
        eventually(lambda: server.admin.status("rounds").rounds >= 2)
        cli("backup", "--data", server.data, tmp_path / "copy")
        with Agent("live", ARMS, server.url) as late:
            early.reward(early.choose(), 0.5)  # Acknowledged after the backup, and so not in it.
            early.flush()
            server.kill()
            server.data.rename(tmp_path / "ruined")
            (tmp_path / "copy").rename(server.data)
            server.start()
            late.flush()
            for agent in (early, late):
                agent.reward(agent.choose(), 1)
            late.reward(token, 1)
    status = server.admin.status("live")
    assert (sum(status.pulls.values()), sum(status.rewards.values())) == (4, 4)
    result = server.admin.wait("rounds")
    assert sum(result.pulls.values()) + result.pulls_unreported >= 2 * 10**6 >= sum(result.pulls.values())
    for worker in workers:
        worker.join()


def test_a_newer_format_is_refused_untouched(server):
    server.process.terminate()
    server.process.wait()
    database = server.data / "experiments.sqlite"
    with closing(sqlite3.connect(database)) as connection:
        connection.execute("PRAGMA user_version=99")
    before = database.read_bytes()
    assert "format 99, which needs a newer brigand" in cli("server", "--data", server.data, status=1).stderr
    assert database.read_bytes() == before


def test_a_busy_agent_gives_up_an_arm_that_a_restore_took_away(server, tmp_path):
    with Agent("x", ["a"], server.url, min_share=0.5) as agent:
        cli("backup", "--data", server.data, tmp_path / "copy")
        server.admin.change_arms("x", add=["b"])
        agent.flush()
        server.kill()
        server.data.rename(tmp_path / "ruined")
        (tmp_path / "copy").rename(server.data)
        agent.reward(agent.choose(["b"]), 0)
        server.start()

        def keeps_serving():
            agent.reward(agent.choose(), 0)
            return agent.status().arms == ["a"] and server.admin.status("x").pulls["a"]

        eventually(keeps_serving)
