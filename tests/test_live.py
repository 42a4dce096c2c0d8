"""Agents that learn through a real server: its terms, its outages and its steering."""

import math
import random
import time
from collections import Counter

import pytest
from conftest import cli, cli_json, eventually
from live_traffic import ARMS, play, pulls

import brigand
from brigand import Agent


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


@pytest.mark.parametrize(("theirs", "ours"), [("caf\u00e9", "cafe\u0301"), ("cafe\u0301", "caf\u00e9")])
def test_an_agent_that_starts_in_an_outage_need_not_know_how_the_server_spells_an_arm(server, theirs, ours):
    server.admin.create("x", arms=["tea", theirs], algorithm="pooled", control=theirs)
    server.kill()
    with pytest.warns(UserWarning, match="kept"), Agent("x", [ours, "tea"], server.url) as closed:  # noqa: PT031
        closed.reward(closed.choose([ours]), 1)
        closed.close(0)
    with Agent("x", [ours, "tea"], server.url, control=ours) as agent:
        agent.reward(agent.choose([ours], {"device": "phone"}), 1)
        agent.reward(agent.choose([ours]).token, 1)
        early = agent.choose([ours]).token
        server.start()
        agent.flush()
        assert agent.choose(previous=early).token == early
        agent.reward(early, 1)
        assert (agent.result().pulls, agent.status().refused) == ({"tea": 0, theirs: 4}, {})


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
