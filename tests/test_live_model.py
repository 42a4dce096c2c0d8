"""The statistics of live traffic, driven through the live model's own interface on a simulated clock."""

import numpy as np

from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.proto.experiment_pb2 import Definition, Settings


def two_arms():
    return LiveModel(Definition(arms=["a", "b"], settings=Settings(reward="bounded", reward_range=(0, 1))))


def show(model, now, views, clicks):
    slots = np.arange(2).repeat(views)
    values = np.concatenate([np.arange(seen) < clicked for seen, clicked in zip(views, clicks, strict=True)])
    when, ones, plain = np.full(len(slots), float(now)), np.ones(len(slots)), np.zeros(len(slots), int)
    seen = Observations(
        Decisions(when, slots, ones, plain, ones), Rewards(when, slots, ones, plain, when, values * 1.0)
    )
    model.add(model.decode(model.encode(model.tally(seen))[0]), now)


def test_an_arm_gains_nothing_from_having_had_the_traffic_at_the_peak():
    model = two_arms()
    show(model, 0, [9000, 1000], [900, 120])
    show(model, 600, [1000, 9000], [20, 216])
    assert model.totals.means[0] > 2 * model.totals.means[1]
    assert model.winner_now(600) == 1


def test_what_old_buckets_showed_is_kept_and_stored():
    model = two_arms()
    show(model, 0, [5000, 5000], [250, 500])
    show(model, 86_400, [50, 50], [4, 3])
    stored = {key: value for key, value in model.take_changes().items() if value}
    again = LiveModel(model.definition, records=stored)
    assert again.policy(None).probabilities[1] > 0.99
    assert again.totals.total.tolist() == [254, 503]
