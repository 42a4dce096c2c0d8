"""`brigand.Agent` with a real server."""

import json
import math
import random
import subprocess
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path

import pytest
from conftest import cli, cli_json, eventually

import brigand
from brigand import Agent

ARMS = ["a", "b", "c"]


def play(agent, decisions, best="b"):
    chosen = Counter()
    for _ in range(decisions):
        decision = agent.choose()
        agent.reward(decision, decision.arm == best)
        chosen[decision.arm] += 1
    return chosen


def pulls(server, name="x"):
    return Counter(server.admin.status(name).pulls)


def script(source, *arguments):
    Path("script.py").write_text(textwrap.dedent(source))
    done = subprocess.run(
        [sys.executable, "script.py", *map(str, arguments)], capture_output=True, text=True, timeout=200
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_agents_learn_as_one(server):
    with Agent("x", ARMS, server.url) as first:
        chosen = play(first, 500)
        first.flush()
        assert pulls(server) == chosen
        assert (first.status().connected, first.status().unsent) == (True, 0)
    with Agent("x", server=server.agent_file) as second:
        assert Counter(second.choose().arm for _ in range(100))["b"] > 90
    (status,) = cli_json("status", "x", "--server", server.agent_file)
    assert (status.best_arm, status.regret, status.rewards["b"]) == ("b", None, chosen["b"])
    assert status.intervals["b"][0] < status.means["b"] < status.intervals["b"][1]
    assert status.p_best["b"] > 0.99 > 0.01 > status.expected_loss >= 0
    assert status.agents == 0
    assert "The best arm so far is b" in cli("status", "x", "--server", server.agent_file).stdout


def test_the_servers_arms_and_terms_rule(server):
    server.admin.create("x", arms=ARMS, algorithm="pooled", reward="gaussian", goal="minimize")
    with Agent("x", ["c", "z"], server.url) as agent:
        assert agent.status().arms == ARMS
        agent.reward(agent.choose(), 250.5)
    assert sum(server.admin.status("x").rewards.values()) == 250.5
    for conflict in ({"reward": "bounded"}, {"goal": "maximize"}, {"reward_window": 60}):
        with pytest.raises(brigand.ConflictError, match=next(iter(conflict))):
            Agent("x", ARMS, server.url, **conflict)
    with pytest.raises(brigand.BrigandError, match="no experiment 'y'"):
        Agent("y", server=server.url)
    server.admin.create("rounds")
    with pytest.raises(brigand.ConflictError, match="in rounds"):
        Agent("rounds", ARMS, server.url)
    assert "live traffic" in cli("agent", "x", "--server", server.agent_file, status=1).stderr


def test_it_learns_while_the_server_is_down_and_catches_up(server):
    server.admin.create("x", arms=["c", "b", "a"], algorithm="pooled")
    server.kill()
    with Agent("x", [*ARMS, "unknown"], server.url) as agent:
        misplaced = agent.choose(["unknown"])
        agent.reward(misplaced, 0)
        chosen = play(agent, 2999) + Counter([misplaced.arm])
        clicked = agent.choose(["a"])
        token = clicked.token
        assert chosen["b"] > 2900
        with pytest.raises(TimeoutError, match="cannot reach"):
            agent.flush(timeout=0.5)
        status = agent.status()
        assert (status.connected, status.stale_s, status.unsent) == (False, math.inf, 3000)
        server.start()
        agent.flush()
        assert agent.status().refused == {"dropped": chosen.pop("unknown")}
    with Agent("x", server=server.url) as other:
        other.reward(token, 1)
    assert pulls(server) == chosen + Counter("a")


def test_a_token_counts_once_wherever_and_whenever_it_is_rewarded(server):
    with Agent("x", ARMS, server.url, reward="gaussian") as first:
        decisions = [first.choose() for _ in range(10)]
        tokens = [decision.token for decision in decisions]
        first.reward(decisions[0], 5)
    server.kill()
    server.start()
    for name in ("next", "x"):
        with Agent(name, ARMS, server.url) as later:
            for token in tokens:
                later.reward(token, 7)
            later.reward("forged", 1)
    status = server.admin.status("x")
    assert Counter(status.pulls) == Counter(decision.arm for decision in decisions)
    assert (sum(status.rewards.values()), status.refused) == (5 + 9 * 7, {"duplicate": 11, "invalid": 1})


def test_a_window_counts_views_and_expires_tokens(server):
    with Agent("x", ARMS, server.url, reward_window=2) as agent:
        tokens = [agent.choose().token for _ in range(100)]
        for token in tokens[:7]:
            agent.reward(token, 1)
    time.sleep(2.1)
    with Agent("next", ARMS, server.url) as later:
        later.reward(tokens[-1], 1)
    status = server.admin.status("x")
    assert (sum(status.pulls.values()), sum(status.rewards.values()), status.refused) == (100, 7, {"expired": 1})


def test_clicks_alone_name_no_winner(server):
    with pytest.warns(UserWarning, match="Only successes"), Agent("x", ARMS, server.url) as agent:  # noqa: PT031
        for decision in [agent.choose() for _ in range(300)][::10]:
            agent.reward(decision, 1)
    status = server.admin.status("x")
    assert (status.best_arm, set(status.p_best.values())) == (None, {None})
    assert "reward_window" in cli("status", "x", "--server", server.agent_file).stdout
    assert "--winner" in cli("stop", "x", "--server", server.admin_file, status=1).stderr


def test_live_control_reaches_a_connected_agent(server, monkeypatch):
    monkeypatch.setenv("BRIGAND_SERVER", str(server.admin_file))
    with Agent("x", ARMS, server.url) as agent:
        play(agent, 2000)
        late = agent.choose(["b"])
        cli("arms", "add", "x", "d")
        cli("arms", "retire", "x", "b")
        eventually(lambda: agent.status().arms == ["a", "c", "d"])
        chosen = play(agent, 2000, best="d")
        assert (chosen["b"], chosen["d"] > 1800) == (0, True)
        agent.flush()
        before = pulls(server)["b"]
        agent.reward(late, 1)
        agent.flush()
        assert pulls(server)["b"] == before + 1

        cli("arms", "min-share", "x", 0.2)
        eventually(lambda: agent.choose(["a", "d"]).probability < 0.81)
        assert "min_share" in cli("arms", "min-share", "x", 0.5, status=2).stderr
        assert "every arm" in cli("arms", "retire", "x", "a", "c", "d", status=1).stderr
        assert "no arm 'z'" in cli("stop", "x", "--winner", "z", status=2).stderr

        cli("stop", "x", "--winner", "a")
        eventually(lambda: agent.status().winner == "a")
        assert {(decision.arm, decision.probability) for decision in (agent.choose() for _ in range(99))} == {("a", 1)}
        assert agent.choose(["c", "d"]).arm == "d"
        assert cli_json("status", "x", "--wait")[0].winner == "a"

        cli("delete", "x")
        eventually(lambda: "no experiment" in (agent.status().problem or ""))
        play(agent, 10)
        assert server.admin.experiments() == []

        server.admin.create("x", arms=["new"], algorithm="pooled")
        eventually(lambda: agent.choose().arm == "new")
    assert server.admin.status("x").pulls == {"new": 0}


def test_forked_workers_with_threads_make_a_million_decisions_and_the_totals_are_exact(server):
    printed = script(
        """
        import json, multiprocessing, sys, threading
        from collections import Counter
        from brigand import Agent

        agent = Agent("x", [f"arm-{n}" for n in range(20)], sys.argv[1], seed=1)

        def decide(count, log):
            for number in range(count):
                decision = agent.choose()
                agent.reward(decision.token if number % 100 == 0 else decision, number % 2)
                log.append(decision.arm)

        def work(results):
            opening, logs = [agent.choose().arm for _ in range(30)], [[] for _ in range(4)]
            threads = [threading.Thread(target=decide, args=(31_250, log)) for log in logs]
            [thread.start() for thread in threads]
            agent.reward(inherited, 1)
            [thread.join() for thread in threads]
            results.put((opening, Counter(sum(logs, []))))

        before = []
        decide(100, before)
        inherited = agent.choose()
        forking = multiprocessing.get_context("fork")
        results = forking.Queue()
        workers = [forking.Process(target=work, args=(results,)) for _ in range(8)]
        [worker.start() for worker in workers]
        agent.reward(inherited, 1)
        openings, counts = zip(*[results.get() for _ in workers])
        [worker.join() for worker in workers]
        assert len(set(map(tuple, openings))) == 8
        print(json.dumps(sum(counts, Counter([*before, inherited.arm]))))
        """,
        server.agent_file,
    )
    status = server.admin.status("x")
    assert Counter(status.pulls) == json.loads(printed)
    assert (sum(status.pulls.values()), sum(status.rewards.values())) == (1_000_101, 500_051)
    assert status.refused == {"duplicate": 8}


def test_forks_in_the_midst_of_syncing_leave_every_child_able_to_sync(server):
    script(
        """
        import os, subprocess, sys, threading, warnings
        from brigand import Agent

        warnings.simplefilter("ignore", DeprecationWarning)
        agent, done = Agent("x", ["a", "b"], sys.argv[1]), threading.Event()

        def keep_calling():
            while not done.is_set():
                agent.flush()

        threading.Thread(target=keep_calling, daemon=True).start()
        for _ in range(60):
            agent.reward(agent.choose(), 0)
            if not (child := os.fork()):
                agent.reward(agent.choose(), 1)
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            subprocess.run("true", preexec_fn=lambda: None)
        done.set()
        assert "grpc" not in sys.modules
        """,
        server.agent_file,
    )
    status = server.admin.status("x")
    assert (sum(status.pulls.values()), sum(status.rewards.values())) == (120, 60)


def test_messages_larger_than_any_window_go_both_ways(server):
    arms = [f"arm-{number}" for number in range(100_000)]
    with Agent("x", arms, server.url) as agent:
        chosen = play(agent, 60_000)
        agent.flush()
        assert agent.status().arms == arms
    assert +pulls(server) == chosen


def test_closing_says_what_could_not_be_sent(server):
    agent = Agent("x", ARMS, server.url)
    server.kill()
    play(agent, 5)
    with pytest.warns(UserWarning, match="5 rewards were not sent"):
        agent.close(timeout=0.1)
    with pytest.raises(brigand.BrigandError, match="closed"):
        agent.choose()


def test_weeks_offline_take_bounded_memory_and_lose_nothing(server, monkeypatch):
    server.kill()
    behind = [14 * 86_400]
    monkeypatch.setattr("brigand.agent.live.agent.time", lambda: time.time() - behind[0])
    with Agent("x", ARMS, server.url) as agent:
        chosen = Counter()
        while behind[0] > 0:
            behind[0] -= 3600
            chosen += play(agent, 5, best=random.Random(behind[0]).choice(ARMS))
        assert len(agent._core.model.encode(agent._core.unsent)[0]) < 20_000
        server.start()
        agent.flush()
    assert pulls(server) == chosen


def test_tokens_from_before_the_servers_first_start_are_good_everywhere(unstarted_server):
    with Agent("x", ARMS, unstarted_server.agent_file) as early:
        token = early.choose().token
        server = unstarted_server.start()
        early.flush()
        with Agent("x", server=server.url) as other:
            other.reward(token, 1)
    assert pulls(server).total() == 1


def test_decisions_of_a_deleted_experiment_do_not_count_in_its_successor(server):
    with Agent("x", ARMS, server.url) as agent:
        old = agent.choose()
        server.admin.delete("x")
        server.admin.create("x", arms=[*ARMS, "d"], algorithm="pooled")
        eventually(lambda: "d" in agent.status().arms)
        agent.reward(old, 1)
        play(agent, 1)
    assert pulls(server).total() == 1
    with pytest.raises(brigand.BrigandError, match="closed"):
        agent.choose()


def test_a_childs_threads_may_outlast_its_target(server):
    script(
        """
        import multiprocessing, sys, threading
        from concurrent.futures import ThreadPoolExecutor
        from brigand import Agent

        agents, pool = [Agent(name, ["a"], sys.argv[1]) for name in "xy"], ThreadPoolExecutor()

        def decide(agents):
            for agent in agents:
                agent.reward(agent.choose(), 1)

        def work():
            pool.submit(decide, agents[:1]).result()
            threading.Timer(0.5, decide, [agents]).start()

        child = multiprocessing.get_context("fork").Process(target=work)
        child.start()
        child.join()
        agents[0].flush(float("inf"))
        """,
        server.agent_file,
    )
    assert (pulls(server, "x"), pulls(server, "y")) == ({"a": 2}, {"a": 1})


def test_status_points_out_decisions_and_arms_without_rewards(server):
    with Agent("x", ARMS, server.url, reward="gaussian") as agent:
        for number, decision in enumerate([agent.choose(["a", "b"]) for _ in range(1000)][::20]):
            agent.reward(decision, 20 + number % 5)
    silence, untried = server.admin.status("x").notes
    assert "Only 50 of 1,000 decisions have a reward" in silence
    assert "Arms with no reward yet" in untried
