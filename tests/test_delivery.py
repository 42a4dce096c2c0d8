"""What a live Agent holds for its server gets there once, or is counted as given up."""

import time
from collections import Counter
from pathlib import Path

import pytest
from test_sync import Script

from brigand import Agent, InputError
from brigand.agent.live.local_state import LocalState
from brigand.agent.live.sync.link import SyncScheduler
from brigand.proto.live_pb2 import RegisterRequest, View

# Nothing connects to it.
URL = "brigand+insecure://127.0.0.1:1"


def test_a_delta_that_the_server_refuses_does_not_hold_up_the_next(server):
    script = Script(server)
    script.sync.outbox.add_delta(b"damaged", 2, Counter())
    assert isinstance(script.exchange(), InputError)
    script.play(3)
    script.flush()
    assert (script.stored(), server.admin.status("x").refused) == (3, {"dropped": 2})


def test_a_flush_does_not_settle_for_the_update_that_is_under_way(server):
    script = Script(server)
    link = SyncScheduler(URL, script.core, RegisterRequest(), LocalState("state", "x", URL))
    link.sync = script.sync
    answers = [*map(script.call, link.updates())]
    script.play(3)
    wanted = link.ask()
    link.receive(answers)
    assert (link.flushed >= wanted, script.stored()) == (False, 0)
    link.receive([*map(script.call, link.updates())])
    assert (link.flushed >= wanted, script.stored()) == (True, 3)


def test_a_flush_waits_for_token_rewards_that_take_several_updates(server, monkeypatch):
    monkeypatch.setattr("brigand.agent.live.sync.outbox.TOKEN_REWARDS_PER_GROUP", 2)
    monkeypatch.setattr("brigand.agent.live.sync.outbox.TOKEN_BYTES_PER_UPDATE", 1)
    script = Script(server)
    for _ in range(7):
        script.agent.reward(script.agent.choose().token, 1)
    script.flush()
    assert script.stored() == 7


def test_token_rewards_wait_in_bounded_memory_and_a_sync_makes_room(server, monkeypatch):
    monkeypatch.setattr("brigand.agent.live.sync.state.MAX_TOKEN_REWARDS", 2)
    script = Script(server)
    for _ in range(2):
        assert [script.agent.redeem(script.agent.choose().token, 1) for _ in range(3)] == [None, None, "dropped"]
        script.flush()
    script.core.token_room, last = 0, script.agent.choose().token
    assert script.agent.redeem(last, 1) == "dropped"
    script.core.token_room = 1  # As when a sync has made room, and brought no view.
    assert script.agent.redeem(last, 1) is None
    script.flush()
    assert script.stored() == 5


def test_nothing_unsent_for_a_deleted_experiment_reaches_its_successor(server):
    script = Script(server)
    server.admin.delete("x")
    server.admin.create("x", arms=["a", "b"], algorithm="pooled")
    script.play(3)
    script.exchange()  # These three are now in a delta, and the next four in none.
    script.play(4)
    script.flush()
    script.play(1)
    script.flush()
    assert script.stored() == 1


@pytest.mark.parametrize("behind", [3600, -3600])
def test_an_agent_whose_clock_is_wrong_follows_the_servers(server, behind):
    script = Script(server)
    answer = script.send()
    script.sync.receive(answer, answer.view.now - behind)
    assert script.core.clock_offset == pytest.approx(behind)


def test_what_cannot_be_saved_can_still_be_sent():
    Path("file").touch()
    agent = Agent("x", ["a", "b"])
    agent._core.has_server = agent._core.shares = True
    link = SyncScheduler(URL, agent._core, RegisterRequest(), LocalState("file/state", "x", URL))
    for _ in range(3):
        agent.reward(agent.choose(), 1)
    assert "nor could they be saved" in link.save_outbox()
    assert link.unsent_rewards() == 3


def test_the_newest_view_stays_on_disk_whichever_process_saves_last():
    state, now = LocalState("state", "x", URL), time.time()
    for model, age in ((b"old", 300), (b"newest", 100), (b"stale", 200)):
        state.save_view(View(model=model), now - age)
    assert state.load_view().model == b"newest"


def test_it_knows_whether_anything_is_left_to_send(server):
    script = Script(server)
    assert not script.sync.holds_anything(time.time())
    script.agent.reward(script.agent.choose().token, 1)
    script.sync.update(time.time())
    assert script.sync.holds_anything(time.time())
    script.flush()
    assert not script.sync.holds_anything(time.time())


def test_an_agent_does_not_learn_again_what_a_view_already_has(server):
    script = Script(server)
    script.play(5)
    answer = script.send()
    script.sync.outbox.add_delta(b"", 0, Counter())  # So that its outbox is not yet empty.
    assert not answer.view.lacks_update
    script.sync.receive(answer, time.time())
    assert script.core.model.rewards == 5
