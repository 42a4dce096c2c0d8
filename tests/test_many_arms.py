"""With thousands of arms, `choose` does not wait for the model to learn."""

import itertools
import math
import sys
import threading
import time
from collections import Counter
from contextlib import suppress

import pytest
from conftest import eventually
from live_traffic import play, pulls

from brigand import Agent
from brigand.agent.live.reviewer import BackgroundReviewer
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


@pytest.mark.filterwarnings("ignore:Exception ignored")  # As Ctrl-C is, in a weak reference's callback.
@pytest.mark.parametrize("expires", [0, math.inf], ids=["a review is due", "none is"])
def test_reviews_go_on_wherever_ctrl_c_interrupts_a_decision(expires):
    agent = Agent("x", ARMS)
    agent.choose()
    core, reviewer = agent._core, BackgroundReviewer(agent._core, lambda: None)

    def draw():
        reviewer.draw(None, None, None, time.time())
        for thread in threading.enumerate():
            if thread.name == "brigand-review":
                thread.join(60)

    def interrupt(frame, event, _):
        """Python looks for signals as its functions begin, and as those in C return."""
        nonlocal left
        caller = {"call": frame.f_back, "c_return": frame}.get(event)
        if caller and caller.f_globals["__name__"] == BackgroundReviewer.__module__ and (left := left - 1) < 0:
            raise KeyboardInterrupt

    for step in itertools.count():
        left, core.sampler.expires = step, expires
        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            draw()
        sys.setprofile(None)
        assert not core.lock._is_owned()
        core.sampler.expires = 0
        draw()
        assert core.sampler.expires
        if left >= 0:
            break


def test_it_learns_in_the_background_through_an_outage_and_leaves_a_retired_arm_at_once(server):
    with Agent("x", ARMS, server.url) as agent:
        server.kill()
        eventually(lambda: play(agent, 1_000, best="arm-7")["arm-7"] > 900)
        server.start()
        server.admin.change_arms("x", retire=["arm-7"])
        eventually(lambda: play(agent, 100, best="arm-7") and "arm-7" not in agent.status().arms)
        assert "arm-7" not in play(agent, 1_000)
