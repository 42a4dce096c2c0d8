"""An arm that has just broken is seen as broken by a server that gets the news all at once, or reads it from disk."""

import pytest
from traffic.replay import MIDNIGHT, Replay

from brigand.common.live.model import LiveModel
from brigand.common.live.tally import Tally

RATES = [(5, 400), (200, 26), (200, 130)]


def deltas(per_second, before_s, after_s):
    """The definition, and an agent's tally for each second, with its time. The best arm, arm-0, breaks."""
    replay, made = Replay(3, per_second), []
    add = replay.model.add
    replay.model.add = lambda tally, now: (made.append((tally, now)), add(tally, now))
    for second in range(before_s + after_s):
        replay.step(1, (None, per_second, replay.clicks([0.98 if second < before_s else 0.05, 0.9, 0.8])))
    return replay.model.definition, made


def check(model, before_s, after_s):
    assert model.estimator()().p_best[0] < 0.5
    if after_s < 60:  # The older a backlog's traffic, the more coarsely it is timed.
        (change,) = model.facts(MIDNIGHT + before_s + after_s)["changes"]
        assert (change["arm"], change["before"]) == ("arm-0", pytest.approx(0.98, abs=0.03))
        assert change["time"] == pytest.approx(MIDNIGHT + before_s, abs=after_s / 2)


@pytest.mark.parametrize("after_s", [14, 45])
@pytest.mark.parametrize(("per_second", "before_s"), RATES)
def test_a_restart_soon_after_a_change_does_not_undo_it(per_second, before_s, after_s):
    definition, made = deltas(per_second, before_s, after_s)
    server, stored = LiveModel(definition), {}
    for tally, now in made:
        server.add(tally, now)
        stored |= server.take_changes()
        server.view(now)
    check(server, before_s, after_s)
    check(LiveModel(definition, records={key: value for key, value in stored.items() if value}), before_s, after_s)


@pytest.mark.parametrize("after_s", [14, 45, 300])
@pytest.mark.parametrize(("per_second", "before_s"), RATES)
def test_a_change_during_an_outage_is_seen_in_the_backlog(per_second, before_s, after_s):
    definition, made = deltas(per_second, before_s, after_s)
    server, now = LiveModel(definition), made[-1][1]
    server.add(sum((tally for tally, _ in made), Tally.EMPTY), now)
    check(server, before_s, after_s)
