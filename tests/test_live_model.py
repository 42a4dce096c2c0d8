"""The statistics of live traffic, driven through the live model's own interface on a simulated clock."""

import numpy as np
from traffic.replay import DAY, HOUR, MIDNIGHT, Replay

from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Decisions, Observations, Rewards


def show(model, now, views, clicks):
    slots = np.arange(len(views)).repeat(views)
    values = np.concatenate([np.arange(seen) < clicked for seen, clicked in zip(views, clicks, strict=True)])
    when, ones, plain = np.full(len(slots), MIDNIGHT + now), np.ones(len(slots)), np.zeros(len(slots), int)
    seen = Observations(
        Decisions(when, slots, ones, plain, ones), Rewards(when, slots, ones, plain, when, 1.0 * values)
    )
    model.add(model.decode(model.encode(model.tally(seen))[0]), MIDNIGHT + now)


def test_an_arm_gains_nothing_from_having_had_the_traffic_at_the_peak():
    model = Replay(2, 0).model
    show(model, 0, [9000, 1000], [900, 120])
    show(model, 6 * HOUR, [1000, 9000], [20, 216])
    assert model.totals.means[0] > 2 * model.totals.means[1]
    assert model.estimator()().leader == 1


def test_what_old_traffic_showed_is_kept_and_stored():
    model = Replay(2, 0).model
    show(model, 0, [5000, 5000], [250, 500])
    show(model, DAY, [50, 50], [4, 3])
    again = LiveModel(model.definition, records={key: value for key, value in model.take_changes().items() if value})
    assert again.policy(None).probabilities[1] > 0.99
    assert again.totals.total.tolist() == [254, 503]
