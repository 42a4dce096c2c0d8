"""`brigand.Agent` by itself, with no server."""

import asyncio
import base64
import copy
import enum
import json
import math
import pickle
import random
import re
import threading
import time
from collections import Counter
from decimal import Decimal

import numpy as np
import pytest
from scipy import stats

import brigand
from brigand import Agent

RATES = {"a": 0.2, "b": 0.5, "c": 0.45}


def play(agent, decisions, rates=RATES, seed=0):
    rng, arms = random.Random(seed), []
    for _ in range(decisions):
        decision = agent.choose()
        agent.reward(decision, rng.random() < rates[decision.arm])
        arms.append(decision.arm)
    return arms


@pytest.fixture
def clock():
    class Clock(list):
        def __call__(self):
            return self[0]

    return Clock([1.8e9])


def test_it_learns_alone_and_a_seed_repeats_it(clock):
    first, second = (play(Agent("x", RATES, seed=1, clock=clock), 20_000) for _ in range(2))
    assert first == second
    assert first[10_000:].count("b") > 9000


@pytest.mark.parametrize(("unit", "offset"), [(1, 0), (1e-6, 0), (1000, 1e9)])
def test_gaussian_rewards_in_any_unit(unit, offset):
    agent, rng, means = Agent("x", ["a", "b", "c"], reward="gaussian", goal="minimize", seed=2), random.Random(1), RATES
    chosen = Counter()
    for _ in range(5000):
        decision = agent.choose()
        agent.reward(decision, offset + unit * rng.gauss(means[decision.arm], 1))
        chosen[decision.arm] += 1
    assert chosen["a"] > 4000


@pytest.mark.parametrize("among", [None, ["b", "c"]])
def test_frequencies_match_probability(among, clock):
    agent = Agent("x", RATES, seed=3, clock=clock)
    play(agent, 40)
    decisions = [agent.choose(among) for _ in range(100_000)][1000:]
    chances = dict({(decision.arm, decision.probability) for decision in decisions})
    counts = Counter(decision.arm for decision in decisions)
    assert set(counts) == set(among or RATES)
    assert sum(chances.values()) == pytest.approx(1)
    assert (
        stats.chisquare([counts[arm] for arm in chances], [p * len(decisions) for p in chances.values()]).pvalue > 0.01
    )


def test_equal_arms_share_traffic_equally():
    shares = Counter()
    for seed in range(60):
        shares.update(play(Agent("x", RATES, seed=seed), 300, dict.fromkeys(RATES, 0.3), seed))
    assert all(count / 18_000 == pytest.approx(1 / 3, abs=0.07) for count in shares.values())
    assert Agent("x", RATES).choose().probability == pytest.approx(1 / 3)


def test_among_passes_over_unknown_names_but_needs_one_arm():
    agent = Agent("x", RATES)
    assert {agent.choose(among={"a", "new"}).arm for _ in range(50)} == {"a"}
    for among in ([], ["new"], "ab"):
        with pytest.raises(brigand.InputError, match="among"):
            agent.choose(among)


def test_ever_new_among_lists_keep_it_learning_in_bounded_memory():
    names = [f"arm-{number}" for number in range(40)]
    agent, rng, chosen = Agent("x", names, seed=1), random.Random(1), []
    for _ in range(3000):
        decision = agent.choose(["arm-0", *rng.sample(names[1:], 4)])
        agent.reward(decision, rng.random() < (0.9 if decision.arm == "arm-0" else 0.3))
        chosen.append(decision.arm)
    assert chosen[2000:].count("arm-0") > 900
    assert len(agent._core.sampler.policies) <= 4096


def test_min_share_is_kept():
    assert min(Counter(play(Agent("x", RATES, min_share=0.1, seed=1), 30_000)[10_000:]).values()) > 1800


@pytest.mark.parametrize("bad", [math.nan, None, 1.01, -1, math.inf, "1", np.array([1, 0]), 1j])
@pytest.mark.parametrize("by_token", [False, True])
def test_a_bad_reward_raises_and_changes_nothing(bad, by_token):
    agent = Agent("x", RATES)
    decision = agent.choose()
    handle = decision.token if by_token else decision
    with pytest.raises(brigand.BrigandError, match="a number from 0 to 1"):
        agent.reward(handle, bad)
    agent.reward(handle, np.float32(1))
    assert agent.status().refused == {}


@pytest.mark.parametrize("first", ["decision", "token", "pickled", "copied"])
@pytest.mark.parametrize("second", ["decision", "token", "pickled"])
def test_a_second_reward_counts_once(first, second):
    agent = Agent("x", RATES)
    decision = agent.choose()
    ways = {
        "decision": lambda: decision,
        "token": lambda: decision.token,
        "pickled": lambda: pickle.loads(pickle.dumps(decision)),
        "copied": lambda: copy.copy(decision),
    }
    for way in (first, second):
        agent.reward(ways[way](), 1)
    assert agent.status().refused == {"duplicate": 1}


def test_a_forged_or_malformed_token_is_counted():
    agent = Agent("ünï/code", RATES)
    token = agent.choose().token
    assert re.fullmatch(r"[\w-]+", token, re.ASCII)
    altered = [
        token[:place] + ("A" if token[place] != "A" else "B") + token[place + 1 :] for place in range(len(token))
    ]
    junk = [
        *altered,
        "",
        "é",
        "\ud800",
        token[:-1],
        token + "=",
        "x" * 10**6,
        None,
        7,
        Agent("x", RATES).choose().token,
    ]
    for text in junk:
        agent.reward(text, 1)
    agent.reward(token, 1)
    assert agent.status().refused == {"invalid": len(junk)}


def test_with_a_window_silence_counts_as_zero_and_late_clicks_expire(clock):
    agent, rng, chosen = Agent("x", RATES, reward_window=60, seed=1, clock=clock), random.Random(1), []
    for _ in range(8000):
        clock[0] += 0.5
        decision = agent.choose()
        chosen.append(decision.arm)
        if rng.random() < {"a": 0.02, "b": 0.1, "c": 0.03}[decision.arm]:
            agent.reward(decision.token, 1)
    assert chosen[4000:].count("b") > 3500
    late = [agent.choose(), agent.choose().token]
    clock[0] += 61
    for handle in late:
        agent.reward(handle, 1)
    assert agent.status().refused == {"expired": 2}


def test_clicks_alone_without_a_window_are_pointed_out():
    agent = Agent("x", RATES, seed=1)
    with pytest.warns(UserWarning, match="reward_window"):  # noqa: PT031
        for number in range(500):
            decision = agent.choose()
            if number % 10 == 0:
                agent.reward(decision, 1)
    assert "Only successes" in agent.status().problem


def test_threads_and_tasks_rewarding_the_same_decisions_count_each_once():
    agent = Agent("x", RATES)
    decisions = [agent.choose() for _ in range(5000)]

    async def reward_all():
        for decision in decisions:
            agent.reward(decision, 0)

    threads = [threading.Thread(target=asyncio.run, args=(reward_all(),)) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert agent.status().refused == {"duplicate": 15_000}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arms": []}, "1 to"),
        ({"arms": None}, "needs arms"),
        ({"arms": "abc"}, "list of names"),
        ({"arms": 5}, "list of names"),
        ({"arms": [None, 2]}, "a string, a number or an Enum"),
        ({"arms": [1, 1.0]}, "list each once"),
        ({"arms": ["caf\u00e9", "cafe\u0301"]}, "listed 2 times|Unicode form"),
        ({"arms": ["a"], "clock": 5}, "returns seconds"),
        ({"arms": ["a"], "clock": time.time, "server": "agent.url"}, "no server"),
        ({"arms": ["a"], "state": __file__}, "must be a folder"),
        ({"arms": ["a", "a"]}, "listed 2 times"),
        ({"arms": ["a"], "goal": "most"}, "maximize"),
        ({"arms": ["a", "b"], "min_share": 0.6}, "min_share"),
        ({"arms": ["a"], "reward_window": 5, "reward_range": (1, 5)}, "include 0"),
        ({"arms": ["a"], "server": "http://example"}, "join URL"),
    ],
)
def test_bad_arguments_are_named(options, message):
    with pytest.raises(brigand.InputError, match=message):
        Agent("x", **options)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("reward", [np.float32(0.1), np.float16(3), Decimal("0.1"), 2**60 + 1, np.True_])
def test_any_kind_of_number_is_a_reward_and_prints_nothing(reward):
    agent = Agent("x", RATES, reward="gaussian")
    for handle in (agent.choose(), agent.choose().token):
        agent.reward(handle, reward)
        agent.reward(handle, reward)
    assert agent.status().refused == {"duplicate": 2}


class Route(enum.Enum):
    FAST, CHEAP = "a", "b"


class Colour(enum.StrEnum):
    RED, BLUE = "red", "blue"


@pytest.mark.parametrize("arms", [[1, 2], [0.5, 0], list(np.arange(2)), Route, Colour, [False, True]], ids=repr)
def test_arms_come_back_as_they_were_given(arms):
    agent, (worse, better) = Agent("x", arms, seed=1), arms
    chosen = play(agent, 500, {worse: 0.1, better: 0.9})
    assert {type(arm) for arm in chosen} == {type(worse), type(better)}
    assert chosen.count(better) > 400
    assert agent.choose([worse]).arm is worse
    assert agent.choose(previous=agent.choose([better]).token).arm is better
    assert agent.status().arms == [worse, better]


def test_among_matches_a_name_in_another_unicode_form():
    assert Agent("x", ["caf\u00e9", "tea"]).choose(["cafe\u0301"]).arm == "caf\u00e9"


def test_a_table_gives_its_rows_as_arms():
    agent = Agent("x", [{"arm": "a", "successes": 10, "trials": 1000}, {"arm": "b", "successes": 300, "trials": 1000}])
    assert agent.status().arms == ["a", "b"]
    assert agent.result().shares["b"] > 0.7


@pytest.mark.parametrize("arms", [["a", "b"], [7, 8], Route])
def test_rewarding_an_arm_is_named_as_a_mistake(arms, caplog):
    agent = Agent("x", arms)
    agent.reward("forged", 1)
    assert agent.status().problem is None
    for _ in range(2):
        agent.reward(agent.choose().arm, 1)
    assert "give it the decision" in agent.status().problem
    assert caplog.text.count("give it the decision") == 1


def test_a_returning_visitor_gets_the_same_decision_while_its_window_is_open():
    now = [0.0]
    agent = Agent("x", RATES, reward_window=60, clock=lambda: now[0])
    first = agent.choose()
    now[0] = 59
    for previous in (first, first.token, first.token.encode()):
        again = agent.choose(previous=previous)
        assert (again.arm, again.probability, again.token) == (first.arm, first.probability, first.token)
        agent.reward(again, 1)
    assert agent.status().refused == {"duplicate": 2}
    others = [arm for arm in RATES if arm != first.arm]
    assert agent.choose(others, previous=first.token).arm in others
    for junk in ("", "forged", first.token[:-1], 7, Agent("x", RATES).choose().token):
        assert agent.choose(previous=junk).token != first.token
    now[0] = 61
    assert agent.choose(previous=first.token).token != first.token
    assert sum(agent.result().decisions.values()) == 1 + 1 + 5 + 1


def test_a_log_has_each_decision_and_reward_under_one_id():
    records = []
    with Agent("x", [1, 2, 3], log=records.append, clock=lambda: 5.0) as agent:
        decisions = [agent.choose(), agent.choose([2, 3, 9])]
        agent.choose(previous=decisions[1].token)
        for handle, value in ((decisions[1].token, 0.25), (decisions[0], 0.5), (decisions[0], 1)):
            agent.reward(handle, value)
    first, second, *rewards = records
    assert [(record["arm"], record["probability"]) for record in (first, second)] == [
        (str(decision.arm), decision.probability) for decision in decisions
    ]
    assert (first["eligible"], second["eligible"], first["time"]) == (["1", "2", "3"], ["2", "3"], 5)
    assert [(record["id"], record["reward"]) for record in rewards] == [(second["id"], 0.25), (first["id"], 0.5)]


def test_threads_lose_no_decision_and_no_reward():
    agent = Agent("x", RATES)
    threads = [threading.Thread(target=play, args=(agent, 25_000, RATES, seed)) for seed in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    result = agent.result()
    assert (sum(result.decisions.values()), sum(result.pulls.values())) == (100_000, 100_000)


def test_a_model_is_saved_and_reloaded_with_its_tokens(tmp_path):
    with Agent("x", RATES, state=tmp_path / "state", seed=1, reward_range=(0, 2)) as agent:
        chosen = Counter(play(agent, 2000, {"a": 0.1, "b": 0.9, "c": 0.1}))
        used, open_token = agent.choose(["a"]).token, agent.choose(["a"]).token
        agent.reward(used, 0)
    assert {path.stat().st_mode & 0o077 for path in [tmp_path / "state", *(tmp_path / "state").rglob("*")]} == {0}
    with Agent("x", state=tmp_path / "state") as agent:
        assert [agent.choose().arm for _ in range(100)].count("b") > 85
        assert [agent.redeem(token, 2) for token in (used, open_token)] == ["duplicate", None]
    with Agent("x", ["new", "b"], state=tmp_path / "state") as agent:
        assert agent.status().arms == ["b", "new"]
        assert +Counter(agent.result().pulls) == chosen + Counter(a=2)
    with pytest.raises(brigand.ConflictError, match="goal"):
        Agent("x", RATES, state=tmp_path / "state", goal="minimize")
    (saved,) = tmp_path.glob("state/*/model")
    saved.write_bytes(saved.read_bytes()[:-1])
    with pytest.raises(brigand.InputError, match="damaged"):
        Agent("x", RATES, state=tmp_path / "state")


def test_agents_that_share_a_folder_and_have_no_server_add_up(tmp_path):
    agents = [Agent("x", arms, state=tmp_path) for arms in (["a", "b"], ["c", "b"], ["a"])]
    chosen = Counter()
    for agent in agents * 2:
        chosen.update(play(agent, 50))
        agent.flush()
    agents[0].reward(agents[2].choose().token, 1)
    del agent, agents
    assert Agent("x", state=tmp_path).result().pulls == chosen + Counter("a")


def test_the_result_of_an_agent_with_no_server(clock):
    agent = Agent("x", [1, 2], control=1, seed=1, clock=clock)
    assert agent.result().best_arm is None
    chosen = Counter(map(str, play(agent, 5000, {1: 0.4, 2: 0.6})))
    result = agent.result()
    assert (result.best_arm, result.pulls, result.decisions) == ("2", chosen, chosen)
    assert result.shares["1"] >= 0.05
    assert result.lift["2"]["interval"][0] < 0.5 < result.lift["2"]["interval"][1]
    assert json.loads(json.dumps(result)) == result


def test_an_agent_leaves_an_arm_that_breaks_within_a_few_calls(clock):
    agent, rng, rates, chosen = Agent("x", RATES, seed=1, clock=clock), random.Random(1), {"a": 0.99, "b": 0.9}, []
    for call in range(6000):
        clock[0] += 0.2
        chosen.append((decision := agent.choose()).arm)
        rates["a"] *= call < 5000
        agent.reward(decision, rng.random() < rates.get(decision.arm, 0.8))
    assert chosen[4900:5000].count("a") > 90
    assert chosen[5000:].count("a") <= 30


def test_a_family_on_this_machine_teaches_an_agent_with_no_server():
    for seed in range(8):
        with Agent("x", RATES, family="pages", seed=seed) as agent:
            play(agent, 1000, {"a": 0.1, "b": 0.2, "c": 0.9}, seed)
    assert Agent("next", RATES, family="pages").result().shares["c"] > 0.8


def test_a_token_carries_its_context_and_reveals_none_of_it(clock):
    agent = Agent("x", RATES, seed=1, clock=clock)
    decisions = [agent.choose(context={"plan": plan}) for plan in ("free", "free", "enterprise-with-a-long-name")]
    assert len({len(decision.token) for decision in decisions}) == 1
    for decision in decisions:
        _, fields, conditions = agent._core.key_ring.read(decision.token, clock())
        assert fields[-8:] + conditions == decision._draw[16:]
    tails = [base64.urlsafe_b64decode(decision.token[:-24] + "==")[44:] for decision in decisions]
    assert not any(tails[0][start : start + 4] in tails[1] + decisions[0]._draw for start in range(len(tails[0]) - 3))


@pytest.mark.parametrize("context", [[1], "phone", {"a": [1]}, {"a": math.nan}, {"a": {}}])
def test_a_bad_context_raises_and_counts_no_decision(context):
    agent = Agent("x", RATES)
    with pytest.raises(brigand.InputError, match=r"context|feature"):
        agent.choose(context=context)
    assert not any(agent.result().decisions.values())
