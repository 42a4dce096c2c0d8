"""`brigand.Agent` with a real server."""

import base64
import gc
import hashlib
import json
import math
import random
import struct
import subprocess
import sys
import textwrap
import threading
import time
import weakref
from collections import Counter
from pathlib import Path

import pytest
from conftest import cli, cli_json, eventually

import brigand
from brigand import Agent
from brigand.common.rpc.urls import resolve, token_key
from brigand.server.identity import replace_secrets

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
    with Agent("x", ARMS, server.url, min_share=0.01) as first:
        chosen = play(first, 3000)
        first.flush()
        assert pulls(server) == chosen
        assert (first.status().connected, first.status().unsent) == (True, 0)
    with Agent("x", server=server.agent_file) as second:
        assert Counter(second.choose().arm for _ in range(100))["b"] > 85
    (status,) = cli_json("status", "x", "--server", server.agent_file)
    assert (status.best_arm, status.regret, status.rewards["b"]) == ("b", None, chosen["b"])
    assert status.intervals["b"][0] < status.means["b"] < status.intervals["b"][1]
    assert status.p_best["b"] > 0.99 > 0.01 > status.expected_loss >= 0
    assert status.agents == 0
    assert "The best arm so far is b" in cli("status", "x", "--server", server.agent_file).stdout


def test_the_servers_arms_and_terms_rule(server):
    server.admin.create("x", arms=ARMS, algorithm="pooled", reward="gaussian", goal="minimize")
    with Agent("x", ["c", "z"], server.url) as agent:
        assert agent.status().arms == [*ARMS, "z"]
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
    with Agent("x", [*ARMS, "new"], server.url) as agent:
        chosen = play(agent, 3000)
        clicked = agent.choose(["a"])
        token = clicked.token
        assert chosen["b"] > 2900
        with pytest.raises(TimeoutError, match="cannot reach"):
            agent.flush(timeout=0.5)
        status = agent.status()
        assert (status.connected, status.stale_s, status.unsent) == (False, math.inf, 3000)
        server.start()
        agent.flush()
        assert agent.status().refused == {}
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
        assert agent.choose(previous=agent.choose(["c"]).token).arm == "a"

        cli("resume", "x")
        eventually(lambda: agent.status().winner is None)
        assert (agent.result().state, agent.choose().probability < 1) == ("running", True)

        cli("delete", "x")
        eventually(lambda: "no experiment" in (agent.status().problem or ""))
        play(agent, 10)
        assert server.admin.experiments() == []

        server.admin.create("x", arms=["new"], algorithm="pooled")
        eventually(lambda: agent.choose().arm == "new")
    assert server.admin.status("x").pulls == {"new": 0, "a": 0, "b": 0, "c": 0}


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
    with pytest.warns(UserWarning, match="5 rewards were not sent.*they are kept"):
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
        assert len(agent._core.model.encode(agent._core.unsent)[0]) < 80_000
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


def test_old_and_new_lists_of_arms_run_side_by_side(server):
    def served(agent):
        agent.flush()
        return {agent.choose().arm for _ in range(200)}

    with Agent("x", ["old", "b"], server.url) as old, Agent("x", ["new", "b"], server.url) as new:
        assert (served(old), served(new)) == ({"old", "b"}, {"new", "b"})
        server.admin.change_arms("x", add=["d", "new"], retire=["b"])
        assert (served(old), served(new)) == ({"old", "new", "d"}, {"new", "d"})
        server.kill()
        server.start()
    with Agent("x", ["b"], server.url) as later, Agent("x", server=server.url) as listless:
        assert (served(later), served(listless)) == ({"new", "d"}, {"old", "new", "d"})
        server.admin.change_arms("x", retire=["new", "d"])
        later.flush()
        with pytest.raises(brigand.ConflictError, match="retired"):
            later.choose()


def test_names_in_two_unicode_forms_are_one_arm_on_the_server(server):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    with Agent("x", [decomposed, 2], server.url), Agent("x", [composed, 2], server.url) as agent:
        decision = agent.choose([composed])
        assert decision.arm == composed
        agent.reward(decision.token, 1)
        assert agent.result().pulls == {decomposed: 1, "2": 0}
        server.admin.change_arms("x", retire=[composed])
        agent.flush()
        assert agent.status().arms == [2]


def test_many_agents_share_a_thread_and_one_that_is_dropped_flushes_and_frees_it(server):
    def threads():
        return [thread for thread in threading.enumerate() if thread.name.startswith("brigand")]

    eventually(lambda: not threads())
    agents = [Agent(f"x{number}", ARMS, server.url) for number in range(20)]
    assert len(threads()) == 1
    for agent in agents:
        play(agent, 3)
    core = weakref.ref(agent._core)
    del agent, agents
    eventually(lambda: not threads())
    assert [entry.pulls for entry in server.admin.experiments()] == [3] * 20
    gc.collect()
    assert core() is None


def test_tokens_outlive_rotations_even_for_an_agent_that_starts_in_an_outage(server):
    with Agent("x", ARMS, server.agent_file) as agent, Agent("brief", ARMS, server.url, reward_window=0.5) as brief:
        tokens = [agent.choose().token for _ in range(3)]
        brief_key = brief._core.key_ring.keys
    server.kill()
    for _ in range(6):
        replace_secrets(server.data)
    forged = tokens[0][:-1] + ("0" if tokens[0][-1] != "0" else "1")
    with pytest.warns(UserWarning, match="kept"):  # noqa: PT031
        closed = Agent("x", ARMS, server.agent_file)
        closed.reward(tokens[0], 1)
        closed.close(0)
    with Agent("x", ARMS, server.agent_file) as agent:
        for token in (tokens[1], forged):
            agent.reward(token, 1)
        assert (agent.status().refused, agent.status().unsent) == ({}, 2)
        server.start()
        agent.flush()
        agent.reward(tokens[2], 1)
        assert agent.redeem(forged, 1) == "invalid"
        assert agent.status().refused == {"invalid": 2}
    assert (pulls(server).total(), server.admin.status("x").refused) == (3, {"invalid": 2})

    time.sleep(0.5)
    with Agent("brief", server=server.url) as brief:
        ring = brief._core.key_ring
        good, ring.keys = ring.keys, brief_key
        outdated, ring.keys = brief.choose().token, good
        assert brief.redeem(outdated, 1) == "invalid"


def test_a_token_of_format_1_counts_once(server):
    with Agent("x", ARMS, server.url) as agent:
        key, arm = token_key(resolve(server.url).secret), hashlib.blake2b(b"b", digest_size=8).digest()
        packed = struct.pack("<B?QQQ8sd", 1, False, 0, 77, 0, arm, time.time()) + b"x"
        body = base64.urlsafe_b64encode(packed).rstrip(b"=")
        token = body.decode() + hashlib.blake2s(body, key=key, digest_size=12).hexdigest()
        assert agent.choose(previous=token).token == token
        assert [agent.redeem(token, 1) for _ in range(2)] == [None, "duplicate"]
    assert +pulls(server) == {"b": 1}
