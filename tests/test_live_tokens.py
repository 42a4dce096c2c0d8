"""Rewards by token, across Agents, restarts and changes of key."""

import base64
import hashlib
import struct
import time
from collections import Counter

import pytest
from live_traffic import ARMS, pulls

from brigand import Agent
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import arm_keys
from brigand.common.rpc.urls import resolve, token_key
from brigand.proto.experiment_pb2 import Definition, Settings
from brigand.server.identity import replace_secrets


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


def test_tokens_from_before_the_servers_first_start_are_good_everywhere(unstarted_server):
    with Agent("x", ARMS, unstarted_server.agent_file) as early:
        token = early.choose().token
        server = unstarted_server.start()
        early.flush()
        with Agent("x", server=server.url) as other:
            other.reward(token, 1)
    assert pulls(server).total() == 1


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


def test_two_spellings_that_release_0_1_0_took_for_two_arms_stay_apart():
    names = ["A\u030a", "\u212b", "cafe\u0301", "caf\u00e9"]
    model = LiveModel(Definition(arms=names, settings=Settings(reward="gaussian", goal="maximize", live=True)))
    assert [model.slot_of_key[key] for key in arm_keys(names).tolist()] == [0, 1, 2, 3]


@pytest.mark.parametrize("name", ["b", "cafe\u0301"])
def test_a_token_of_format_1_counts_once(server, name):
    with Agent("x", ["a", name], server.url) as agent:
        key, arm = token_key(resolve(server.url).secret), hashlib.blake2b(name.encode(), digest_size=8).digest()
        packed = struct.pack("<B?QQQ8sd", 1, False, 0, 77, 0, arm, time.time()) + b"x"
        body = base64.urlsafe_b64encode(packed).rstrip(b"=")
        token = body.decode() + hashlib.blake2s(body, key=key, digest_size=12).hexdigest()
        assert agent.choose(previous=token).token == token
        assert [agent.redeem(token, 1) for _ in range(2)] == [None, "duplicate"]
    assert +pulls(server) == {name: 1}
