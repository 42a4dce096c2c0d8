import json
import runpy
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from brigand import Agent
from brigand.server.identity import replace_secrets

EACH = 5_000
FORKING = """
import multiprocessing, random, sys
from brigand import Agent

agent = Agent("routes", ["a", "b", "c"], sys.argv[1], log="log.jsonl")
agent.reward(agent.choose(), 1)  # Still waiting to be written when the forks come.

def serve():
    for number in range(int(sys.argv[2])):
        decision = agent.choose(["a", "b"] if number % 2 else None)
        agent.reward(decision if number % 5 else decision.token, random.random() < 0.3)

workers = [multiprocessing.get_context("fork").Process(target=serve) for _ in range(4)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
"""


def test_the_log_of_four_forked_processes_adds_up_to_the_servers_totals(server):
    subprocess.run([sys.executable, "-c", FORKING, server.agent_file, str(EACH)], check=True)
    decisions, rewards, lines = {}, Counter(), 0
    with Path("log.jsonl").open() as log:
        for record in map(json.loads, log):
            lines += 1
            if record["type"] == "decision":
                assert record["arm"] in record["eligible"]
                decisions[record["id"]] = record["arm"]
            else:
                rewards[decisions[record["id"]]] += record["reward"]
    result = server.admin.status("routes")
    assert lines == 2 * len(decisions) == 2 * (4 * EACH + 1)
    assert (Counter(decisions.values()), rewards) == (Counter(result.pulls), Counter(result.rewards))


def test_a_reward_that_waits_for_a_new_key_is_logged_under_its_decision(server):
    records = []
    with Agent("routes", ["a"], server.agent_file, log=records.append) as agent:
        tokens = [agent.choose().token for _ in range(2)]
    server.kill()
    replace_secrets(server.data)
    with pytest.warns(UserWarning, match="kept"), Agent("routes", ["a"], server.agent_file) as closed:  # noqa: PT031
        closed.reward(tokens[0], 0.25)
        closed.close(0)
    with Agent("routes", ["a"], server.agent_file, log=records.append) as agent:
        agent.reward(tokens[1], 0.5)
        agent.reward(tokens[1][:-24] + "0" * 24, 1)
        server.start()
        agent.flush()
        with Agent("other", ["a"], server.agent_file, log=records.append) as other:
            other.reward(agent.choose().token, 0.75)
    ids = [record["id"] for record in records if record["type"] == "decision"]
    rewards = [(each["reward"], each["experiment"], each["id"]) for each in records if each["type"] == "reward"]
    assert sorted(rewards) == list(zip([0.25, 0.5, 0.75], ["routes"] * 3, ids, strict=True))


def test_the_example_finds_a_known_policys_value():
    example = runpy.run_path(str(Path(__file__).parent.parent / "examples/off_policy.py"))
    example["make_log"]("log.jsonl")
    for policy, truth in [(example["policy"], 0.35), (lambda *_: {"short": 1}, 0.275)]:
        estimate, (low, high) = example["evaluate"]("log.jsonl", policy)
        assert low < truth < high < low + 0.2
        assert abs(estimate - truth) < 0.03
