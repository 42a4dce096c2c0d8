"""What an Agent that has a server keeps on the local disk."""

import math
import os
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

import pytest
from conftest import eventually

from brigand import Agent
from brigand.agent.live import local_state
from brigand.agent.live.sync import closing, link
from brigand.proto.live_pb2 import Delta
from brigand.proto.stored_live_pb2 import OutboxState

pytestmark = pytest.mark.filterwarnings("ignore:.*were not sent")
ARMS = ["a", "b", "c"]


def play(agent, decisions, best="b"):
    chosen = Counter()
    for number in range(decisions):
        decision = agent.choose()
        agent.reward(decision.token if number % 2 else decision, decision.arm == best)
        chosen[decision.arm] += 1
    return chosen


def leave_unsent(server, decisions=10, **options):
    agent = Agent("x", ARMS, server, **options)
    chosen = play(agent, decisions)
    agent.close(0)
    return chosen


def stored(server):
    return +Counter(server.admin.status("x").pulls)


def outboxes():
    return list(Path().rglob("outbox-*"))


def test_an_agent_that_starts_in_an_outage_has_the_last_view_and_terms(server):
    with Agent("x", ARMS, server.url, reward_range=(0, 5)) as agent:
        play(agent, 1000)
        server.admin.change_arms("x", add=["d"], retire=["a"])
        agent.flush()
        play(agent, 1000)
    with Agent("stopped", ARMS, server.url) as stopped:
        server.admin.stop("stopped", "c")
        stopped.flush()
        server.kill()
        stopped.close(0)
    assert Agent("stopped", ARMS, server.url).choose().arm == "c"
    listless, changed = Agent("x", server=server.agent_file), Agent("x", ["a", "b", "new"], server.url)
    assert (listless.status().arms, changed.status().arms) == (["b", "c", "d"], ["b", "d", "new"])
    assert [listless.choose().arm for _ in range(100)].count("b") > 80
    listless.reward(listless.choose(), 5)
    for agent in (listless, changed):
        agent.close(0)
    assert {path.stat().st_mode & 0o077 for path in Path("home/agents").rglob("*")} == {0}


def test_the_next_agents_learn_from_what_was_saved_and_deliver_it_once(unstarted_server):
    server = unstarted_server
    chosen = leave_unsent(server.agent_file, 2000)
    next_one = Agent("x", ARMS, server.agent_file)
    assert [next_one.choose().arm for _ in range(100)].count("b") > 80
    next_one.close(0)
    server.start()
    for agent in [Agent("x", ARMS, server.agent_file) for _ in range(3)]:
        agent.close(60)
    assert (stored(server), outboxes()) == (chosen, [])


def test_state_names_the_folder_and_another_experiment_or_server_leaves_it_alone(server, tmp_path):
    server.kill()
    chosen = leave_unsent(server.url, state="mine")
    assert [path.parts[0] for path in outboxes()] == ["mine"]
    server.start()
    Agent("x", ARMS, server.url).close()
    Agent("y", ARMS, server.url, state="mine").close()
    assert not stored(server)
    Agent("x", ARMS, server.agent_file, state=tmp_path / "mine").close(60)
    assert stored(server) == chosen


def test_where_nothing_can_be_written_it_does_without_and_says_what_is_lost(server, monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("BRIGAND_HOME", "file/home")
    with Agent("x", ARMS, server.url) as agent:
        chosen = play(agent, 10)
    assert stored(server) == chosen
    server.kill()
    with pytest.warns(UserWarning, match="10 rewards were not sent.*nor could they be saved"):
        leave_unsent(server.url)


def test_it_is_bounded_and_a_damaged_file_costs_only_itself(server, monkeypatch, caplog):
    Agent("x", ARMS, server.url).close()
    server.kill()
    monkeypatch.setattr(local_state, "MAX_OUTBOXES", 2)
    leave_unsent(server.url)
    for path in [*outboxes(), *Path().rglob("view")]:
        path.write_bytes(path.read_bytes()[:-3])
    chosen = leave_unsent(server.url)
    with pytest.warns(UserWarning, match="holds all that it may"):
        leave_unsent(server.url)
    server.start()
    Agent("x", ARMS, server.url).close(60)
    assert (stored(server), outboxes()) == (chosen, [])
    assert "is damaged" in caplog.text


def test_what_was_saved_for_a_deleted_experiment_is_not_its_successors(server):
    Agent("x", ARMS, server.url).close()
    server.kill()
    leave_unsent(server.url)
    server.start().admin.delete("x")
    with Agent("x", ARMS, server.url) as agent:
        chosen = play(agent, 4)
        agent.flush()
    assert (stored(server), outboxes()) == (chosen, [])


def test_a_folder_that_nobody_uses_is_removed(server):
    Agent("old", ARMS, server.url).close()
    (folder,) = Path("home/agents").iterdir()
    os.utime(folder, (long_ago := time.time() - 31 * 86_400, long_ago))
    Agent("x", ARMS, server.url).close()
    assert [each == folder for each in Path("home/agents").iterdir()] == [False]


@pytest.mark.parametrize("frozen", [False, True])
def test_twelve_agents_wait_for_the_server_only_once(server, monkeypatch, frozen):
    agents = [Agent(f"x{number}", ARMS, server.url) for number in range(12)]
    server.process.send_signal(signal.SIGSTOP) if frozen else server.kill()
    # Time passes only by waiting, and no wait is real.
    waited = []
    monkeypatch.setattr(closing, "time", type("Clock", (), {"monotonic": lambda: sum(waited)}))
    monkeypatch.setattr(
        closing.SyncScheduler, "wait", lambda _, done, timeout: done() or waited.append(max(timeout, 0))
    )
    for agent in agents:
        play(agent, 2)
        agent.close()
    assert (sum(waited), len(outboxes())) == (5, 12)


def test_an_exit_in_an_outage_saves_for_each_agent(server):
    server.kill()
    source = (
        "import sys, brigand.agent.live.session as session; from brigand import Agent; session.CLOSING_S = 0.1\n"
        "agents = [Agent(name, ['a'], sys.argv[1]) for name in 'xyz']\n"
        "for agent in agents[:2]: agent.reward(agent.choose(), 1)"
    )
    printed = subprocess.run([sys.executable, "-c", source, server.url], capture_output=True, text=True, check=True)
    assert (printed.stderr.count("1 rewards were not sent"), len(outboxes())) == (2, 2)


def test_a_process_that_is_killed_in_an_outage_has_saved_its_rewards(server):
    Agent("x", ARMS, server.url).close()
    server.kill()
    source = (
        "import os, sys, time; from brigand.agent.live.sync import link; link.SAVE_OUTBOX_S = 0\n"
        "from brigand import Agent; agent = Agent('x', server=sys.argv[1])\n"
        "for number in range(100): decision = agent.choose(); agent.reward([decision, decision.token][number % 2], 1)\n"
        "while agent.status().unsent and agent._session.link.sync.unsent_rewards(): time.sleep(0.05)\n"
        "os.kill(os.getpid(), 9)"
    )
    assert subprocess.run([sys.executable, "-c", source, server.url], timeout=60).returncode == -9
    server.start()
    Agent("x", ARMS, server.url).close(60)
    assert (stored(server).total(), outboxes()) == (100, [])


def test_what_a_running_agent_saved_in_an_outage_is_unsent_until_it_is_counted_once(server, monkeypatch):
    monkeypatch.setattr(link, "SAVE_OUTBOX_S", 0)
    with Agent("x", ARMS, server.url) as agent:
        server.kill()
        chosen = Counter()
        for files in (1, 2):
            chosen += play(agent, 50)
            eventually(lambda files=files: len(outboxes()) >= files)
        chosen += play(agent, 50)
        assert agent.status().unsent == 150
        server.start()
        agent.flush()
        assert (stored(server), outboxes(), agent.status().unsent) == (chosen, [], 0)


def test_a_disk_that_takes_nothing_is_not_tried_after_every_call_of_an_outage(server, monkeypatch):
    """Each try leaves one more delta in memory."""
    monkeypatch.setattr(link, "SAVE_OUTBOX_S", math.inf)
    Path("file").touch()
    with Agent("x", ARMS, server.url, state="file/state") as agent:
        agent.flush()
        server.kill()
        scheduler = agent._session.link
        with agent._core.lock:
            for _ in range(60_000):
                agent.reward(agent.choose().token, 0)
        for _ in range(6):
            agent.reward(agent.choose(), 0)
            wanted = scheduler.ask()
            assert scheduler.wait(lambda wanted=wanted: scheduler.tried >= wanted, 60)
        assert len(scheduler.sync.outbox.state.deltas) <= 2
        server.start()
        agent.flush(200)
        assert stored(server).total() == 60_006


def test_only_one_agent_at_a_time_delivers_and_only_the_owner_waits_for_it(tmp_path):
    owner, first, second = (local_state.LocalState(tmp_path, "x", "agent.url") for _ in range(3))
    owner.save_outbox(OutboxState(deltas=[Delta(number=1)]))

    def step(state):
        updates, settled = state.updates(lambda _: None)
        return len(updates), settled

    assert [step(state) for state in (first, second, owner)] == [(1, False), (0, True), (0, False)]
    first.receive([])
    assert step(second) == (1, False)
    second.receive([])


def test_a_short_outage_is_logged_and_writes_nothing(server, monkeypatch, caplog):
    monkeypatch.setattr(link, "SAVE_OUTBOX_S", 600)
    with Agent("x", ARMS, server.url) as agent:
        agent.flush()
        server.kill()
        play(agent, 5)
        wanted = (scheduler := agent._session.link).ask()
        assert scheduler.wait(lambda: scheduler.tried >= wanted, 60)
        assert outboxes() == []
        assert any(record.getMessage().startswith("x: ") for record in caplog.records)
        server.start()
