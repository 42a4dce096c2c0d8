"""With thousands of arms, `choose` does not wait for the model to learn."""

import threading
from collections import Counter

import pytest
from conftest import eventually
from live_traffic import play, pulls

from brigand import Agent
from brigand.common.live.model import LiveModel

ARMS = [f"arm-{number}" for number in range(1_000)]


@pytest.mark.parametrize("among", [None, ARMS[:3]], ids=["plain", "a list in use"])
def test_decisions_go_on_and_all_count_while_a_review_is_stuck(server, monkeypatch, among):
    refresh, stuck, released = LiveModel.refresh, threading.Event(), threading.Event()

    def slow_refresh(model, now):
        assert threading.current_thread() is not threading.main_thread()
        stuck.set()
        released.wait()
        return refresh(model, now)

    def decide():
        decision = agent.choose(among)
        agent.reward(decision, 0)
        chosen[decision.arm] += 1
        return decision

    chosen = Counter()
    with Agent("x", ARMS, server.url) as agent:
        agent.flush()
        with agent._core.lock:  # So that no view comes before the list is in use.
            decide()
            decide()
            monkeypatch.setattr(LiveModel, "refresh", slow_refresh)
        try:
            while not stuck.is_set():
                decide()
            late = [decide() for _ in range(300)]
        finally:
            released.set()
            monkeypatch.setattr(LiveModel, "refresh", refresh)
    chances = {decision.arm: decision.probability for decision in late}
    assert all(decision.probability == chances[decision.arm] for decision in late)
    assert sum(chances.values()) == pytest.approx(1 if among else len(chances) / len(ARMS), rel=0.1)
    assert +pulls(server) == +Counter(server.admin.status("x").decisions) == chosen


def test_it_learns_in_the_background_through_an_outage_and_leaves_a_retired_arm_at_once(server):
    with Agent("x", ARMS, server.url) as agent:
        server.kill()
        eventually(lambda: play(agent, 1_000, best="arm-7")["arm-7"] > 900)
        server.start()
        server.admin.change_arms("x", retire=["arm-7"])
        eventually(lambda: play(agent, 100, best="arm-7") and "arm-7" not in agent.status().arms)
        assert "arm-7" not in play(agent, 1_000)
