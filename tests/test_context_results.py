"""What is reported with contexts stays true when traffic is out of the ordinary."""

import random
from collections import Counter
from itertools import cycle

import numpy as np
import pytest
from test_context import alone
from test_context_model import NOW, definition, tally

from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.observations import NO_REWARDS, Decisions, Observations, Rewards


def traffic(agent, count, reward, rng, step=0.01):
    """A reward of None is silence. Returns each visitor's device and arm."""
    chosen = []
    for _ in range(count):
        agent.clock.now += step
        device = rng.choice("pq")
        decision = agent.choose(context={"device": device})
        if (value := reward(device, decision.arm)) is not None:
            agent.reward(decision, value)
        chosen.append((device, decision.arm))
    return chosen


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("window", [20, 120])
def test_equal_arms_that_sometimes_hang_stay_equal(window):
    for seed in range(4):
        agent, rng = (
            alone(["a", "b"], seed, reward="gaussian", goal="minimize", reward_window=window),
            random.Random(seed),
        )

        def latency(device, arm, rng=rng):
            return rng.gauss(100 + 50 * (device == "p"), 5) if rng.random() > 0.02 else None

        traffic(agent, 1000, latency, rng, step=0.2)
        result = agent.result()
        assert (result.changes, result.context["features"]) == ([], {})
        assert result.confidence < 0.95
        assert all(low < 160 < high < 3000 for low, high in result.intervals.values())
        # Each decision is in the same period as its reward.
        rows = agent._core.model._learner.known.sample.rows
        assert (rows["rewards"] <= rows["count"])[rows["period"] < rows["period"].max() - 1].all()


def test_rewards_may_come_before_their_decisions():
    model, rng = ContextualModel(definition("ab", reward_window=600)), np.random.default_rng(0)
    conditions = [model.policy(None, {"device": device}).conditions for device in "pq"]

    def stretch(count):
        slots, devices, times = rng.integers(2, size=count), rng.integers(2, size=count), np.full(count, NOW)
        made = Decisions(times, slots, np.ones(count), devices, np.ones(count))
        clicked = rng.random(count) < 0.1 + 0.5 * (slots == devices)
        return made, Rewards(*(column[clicked] for column in (*made[:4], times, made.counts)))

    def add(made, rewards):
        model.add(model.tally(Observations(made, rewards, conditions)), NOW)
        model.refresh(NOW)

    for _ in range(6):
        add(*stretch(150))
    (few, few_rewards), (backlog, backlog_rewards) = stretch(60), stretch(700)
    add(few, Rewards(*map(np.append, few_rewards, backlog_rewards)))
    add(backlog, NO_REWARDS)
    assert model.estimator()().means == pytest.approx([0.35, 0.35], abs=0.05)


def test_a_new_arm_leaves_what_is_known_of_the_others(tmp_path):
    latencies = {"p": {"fast": 80, "cheap": 140, "new": 60}, "q": {"fast": 130, "cheap": 70, "new": 150}}
    for seed in range(3):
        rng = random.Random(seed)
        for arms in ["fast", "cheap"], ["fast", "new"]:
            with alone(arms, seed, reward="gaussian", goal="minimize", state=tmp_path / str(seed)) as agent:
                chosen = traffic(agent, 900, lambda device, arm, rng=rng: rng.gauss(latencies[device][arm], 10), rng)
                result = agent.result()
        assert chosen.count(("q", "new")) < 50
        assert result.changes == []


def test_the_lift_of_all_traffic_counts_what_goes_to_the_control():
    agent, rng = alone(["a", "b"], reward="gaussian", control="a", min_share=0.4), random.Random(0)
    traffic(agent, 1500, lambda device, arm: rng.gauss(100 + 50 * (arm == "b") + 50 * (device == "p"), 10), rng)
    result = agent.result()
    assert result.context["adjusted"]
    assert (result.lift["b"]["estimate"], result.overall_lift["estimate"]) == pytest.approx((0.4, 0.24), abs=0.03)


def test_an_early_change_leaves_the_visitors_as_they_were():
    agent, rng = alone(["a", "b", "c"], reward="gaussian"), random.Random(0)
    means = {"p": {"a": 10, "b": 0, "c": 5}, "q": {"a": 0, "b": 10, "c": 5}}
    traffic(agent, 1200, lambda device, arm: rng.gauss(means[device][arm], 2), rng)
    means["p"]["a"] = -10
    traffic(agent, 400, lambda device, arm: rng.gauss(means[device][arm], 2), rng)
    result = agent.result()
    assert result.changes
    assert result.shares["b"] == pytest.approx(0.5, abs=0.08)


def test_a_feature_that_settles_every_reward_is_named():
    agent = alone(["a", "b"])
    traffic(agent, 2500, lambda device, arm: (arm == "a") == (device == "p"), random.Random(0))
    found = agent.result().context
    assert list(found["features"]) == ["device"]
    assert 0 < found["gain"]["interval"][0] < found["gain"]["interval"][1] <= 1


def test_a_feature_is_seldom_named_at_any_look_while_the_arms_are_equal():
    """Members convert better, which puts the context in charge. One run in 40 names a feature."""
    named = set()
    for seed in range(8):
        model, rng = ContextualModel(definition()), random.Random(seed)
        for _ in range(8):
            visitors = [{name: rng.choice("pqr") for name in ("member", "u", "v", "w", "x")} for _ in range(300)]
            model.add(
                tally(model, visitors, rng, lambda c, _, rng: rng.random() < 0.1 + 0.4 * (c["member"] == "p")), NOW
            )
            context = model.facts(NOW)["context"]
            if context["features"]:
                named.add(seed)
        assert context["adjusted"]
    assert len(named) <= 2


def test_a_timeout_on_an_arms_first_call_does_not_rule_it_out():
    agent, rng, calls = alone(["a", "b"], reward="gaussian", goal="minimize"), random.Random(0), Counter()

    def latency(device, arm):
        calls[arm] += 1
        timed_out = calls[arm] % 50 == 0 if arm == "a" else calls[arm] == 1
        return 30_000 if timed_out else rng.gauss(100 + 3000 * (device == "p"), 10)

    chosen = traffic(agent, 3000, latency, rng)
    assert min(chosen[-1000:].count((device, "b")) for device in "pq") > 250
    low, high = agent.result().intervals["b"]
    assert low < 1600 < high


def test_the_gain_is_not_said_to_be_nothing_while_one_arm_only_seems_to_lead():
    model, rng = ContextualModel(definition("ab")), random.Random(0)
    pays = {
        (device, slot): cycle([1] * wins + [0] * (10 - wins)) for device in "pq" for slot, wins in enumerate([5, 4])
    }
    model.add(
        tally(model, [{"device": d} for d in "pq" * 100], rng, lambda c, slot, _: next(pays[c["device"], slot])), NOW
    )
    gain = model.facts(NOW)["context"]["gain"]
    assert gain["estimate"] == 0
    assert gain["interval"][1] > 0.02


def test_a_retired_arm_is_still_compared_with_and_comes_back_knowing_its_visitors():
    model, rng = ContextualModel(definition(control="a")), random.Random(0)
    rates = {"p": [0.9, 0.3, 0.2], "q": [0.3, 0.5, 0.2]}
    for _ in range(10):
        visitors = [{"device": rng.choice("pq")} for _ in range(400)]
        model.add(tally(model, visitors, rng, lambda c, slot, rng: rng.random() < rates[c["device"]][slot]), NOW)
        model.refresh(NOW)

    model.adopt(model.definition, retired=[0])
    model.refresh(NOW)
    model = ContextualModel(model.definition, [0], records=model.records())
    facts, estimates = model.facts(NOW), model.estimator()()
    assert facts["lift"]["b"]["estimate"] == pytest.approx(-1 / 3, abs=0.08)
    assert (facts["shares"]["a"], estimates.p_best[0], estimates.leader) == (0, 0, 1)
    assert facts["context"]["best_single_arm"] == "b"

    model.adopt(model.definition)
    model.refresh(NOW)
    assert model.policy(None, {"device": "p"}).probabilities[0] > 0.95
    assert model.policy(None, {"device": "q"}).probabilities[0] < 0.1
