"""Fleets whose machines differ, on a simulated clock: the state machines that ship, with no thread or socket."""

import numpy as np
import pytest
from traffic.fleet import Fleet

RATES = {"old": 0.5, "new": 0.4}


def clicks(rates, factors):
    return lambda rng, machine, arm: rng.random() < rates[arm] * factors[machine]


@pytest.mark.parametrize("by_token", [False, True])
def test_regions_with_other_rates_are_no_change_and_the_means_are_the_fleets(by_token):
    fleet = Fleet([list(RATES)] * 2, by_token=by_token)
    fleet.run(40, 150, clicks(RATES, [0.2, 1]))
    result = fleet.result()
    assert (result.changes, result.best_arm) == ([], "old")
    assert result.means == pytest.approx({"old": 0.3, "new": 0.24}, abs=0.04)
    assert sum(result.pulls.values()) == 12_000


def test_equal_arms_have_no_winner_though_one_region_is_slower():
    fleet = Fleet([["a", "b", "c"]] * 3, reward="gaussian", goal="minimize")
    for _ in range(6):
        fleet.run(5, 100, lambda rng, machine, arm: rng.normal([100, 100, 400][machine], 30))
        result = fleet.result()
        assert (result.changes, result.confidence < 0.95) == ([], True)
        assert result.means[result.best_arm] == pytest.approx(200, abs=25)


def test_a_leader_that_breaks_in_every_region_is_left():
    fleet, rates = Fleet([["a", "b"]] * 2), {"a": 0.95, "b": 0.8}
    fleet.run(30, 100, clicks(rates, [0.5, 1]))
    chosen = fleet.run(10, 100, clicks(rates | {"a": 0}, [0.5, 1]))
    assert chosen["a"] < 300
    assert [change["arm"] for change in fleet.result().changes] == ["a"]


def test_a_new_arm_gains_nothing_from_being_tried_only_on_a_better_machine():
    fleet = Fleet([["old"], ["old", "new"]])
    fleet.run(60, 100, clicks(RATES, [0.2, 1]))
    result = fleet.result()
    assert (result.best_arm, result.changes) == ("old", [])
    assert np.isclose(result.shares["old"], 1, atol=0.1)
