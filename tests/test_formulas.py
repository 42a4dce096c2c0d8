"""Formulas whose errors a whole run would hide, each against a value worked out another way."""

import numpy as np
import pytest
from fleets import definition
from scipy.stats import multivariate_normal
from traffic.replay import Replay

from brigand.common.algorithms import pooled
from brigand.common.algorithms.elimination.schedule import PullSchedule
from brigand.common.algorithms.search.stopping import log_likelihood_ratios
from brigand.common.live.inference.baseline import SharedBaseline
from brigand.common.live.inference.delays import Delays, delay_edges
from brigand.common.live.inference.scales import scale_for
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.common.stats import profiles
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.regret import gaps
from brigand.common.stats.reward_models import Gaussian, reward_model
from brigand.lab.simulator import play

NOW = 1.8e9


def unit_variance(pulls, means):
    pulls = np.array(pulls, float)
    return Evidence(pulls, pulls * means, pulls - 1)


def tally_of_one_arm(model, decided, rewarded, values):
    """Decisions at the times `decided`, of which the first have rewards."""
    zeros, ones, count = np.zeros(len(decided), int), np.ones(len(decided)), len(values)
    rewards = Rewards(decided[:count], zeros[:count], ones[:count], zeros[:count], rewarded, values)
    return model.tally(Observations(Decisions(decided, zeros, ones, zeros, ones), rewards))


@pytest.mark.parametrize(("goal", "expected"), [("maximize", [0.7, 0.5, 0]), ("minimize", [0, 0.2, 0.7])])
def test_regret_follows_the_goal(goal, expected):
    assert gaps(definition([0.1, 0.3, 0.8], goal=goal)) == pytest.approx(expected)


def test_a_sharpened_gaussian_belief_is_that_of_as_many_more_pulls():
    few, many = (Gaussian(minimize=False).posterior(unit_variance([pulls], 3)) for pulls in (1000, 9000))
    assert few.sharpened(9).scale == pytest.approx(many.scale, rel=0.01)


def test_a_search_allows_for_the_error_of_both_gaussian_means():
    evidence = unit_variance([10_000, 40_000], [0.03, 0])
    z_squared = 0.03**2 / (1 / 10_000 + 1 / 40_000)
    ratios = log_likelihood_ratios(Gaussian(minimize=False), evidence, 0, 0)
    assert ratios == pytest.approx([0, z_squared / 2], rel=0.01)


def test_a_prior_helps_to_eliminate_an_arm_but_cannot_do_so_alone():
    own, prior = np.array([1.0, 4, 4, 6]), np.array([9.0, 2, 0, 0])
    assert PullSchedule.beaten(own, prior, np.full(4, 5.0)).tolist() == [False, True, False, True]


def test_pooled_explores_for_the_pulls_that_the_whole_fleet_has_left(monkeypatch):
    batches, allocate = [], pooled.batch_allocation

    def watched(model, evidence, priors, batch, left, rng):
        batches.append(evidence.pulls.sum() + batch + left)
        return allocate(model, evidence, priors, batch, left, rng)

    monkeypatch.setattr(pooled, "batch_allocation", watched)
    play(definition([0.1, 0.2], algorithm="pooled", agents=4, horizon=100))
    assert set(batches) == {400}


def test_merging_stretches_of_time_keeps_the_variance():
    times = NOW + np.arange(4).repeat(10) * 100.0
    values = np.random.default_rng(0).normal(times - NOW, 5)
    tally = tally_of_one_arm(Replay(1, 0, reward="gaussian").model, times, times, values)
    assert (len(tally), len(merged := tally.merged(NOW))) == (4, 1)
    assert merged.by_arm(1)[1].m2 == pytest.approx([40 * values.var()])


def test_the_shared_level_moves_as_a_kalman_filter_does():
    """A prior N(0, 1), and four rewards of variance 1 that are 1 above a known mean, give N(4/5, 1/5)."""
    level, one = SharedBaseline(), np.ones(1)
    level.filters[2] = 1
    scale = scale_for(Gaussian(minimize=False), window=0, low=0, high=1)
    move, variance, _ = level.proposals(scale, 0 * one, 1e12 * one, 4 * one, 4 * one, one, 1)
    assert (move, variance) == (pytest.approx(0.8), pytest.approx(0.2))


def test_decisions_whose_window_is_half_over_give_the_final_rate():
    """Of 1,000 decisions 600 will have a reward, at any time in 64 s, so half of those have come."""
    times = np.full(1000, NOW + 1)
    tally = tally_of_one_arm(Replay(1, 0, reward_window=64).model, times, times[:300] + 10, np.ones(300))
    masses = 0.6 * np.diff([delay_edges(64)]) / 64
    ripe = Delays(64, masses, 1, 1).ripened(tally[tally.raw], 0, NOW + 33)
    assert ripe.by_arm(1)[1].means == pytest.approx([0.6])


@pytest.mark.parametrize(("control", "arm", "lift"), [(10, 12, 0.2), (-10, -8, 0.2), (-10, -12, -0.2)])
def test_a_larger_mean_is_a_positive_lift_whatever_the_controls_sign(control, arm, lift):
    replay, means = Replay(2, 0, reward="gaussian", control="arm-0", min_share=0.4), np.array([control, arm])
    replay.run(200, 5, lambda arms: replay.rng.normal(means[arms]))
    found = replay.result().lift["arm-1"]
    assert found["estimate"] == pytest.approx(lift, abs=0.03)
    assert found["interval"][0] < lift < found["interval"][1]


def test_evidence_is_kept_once_its_window_has_closed():
    replay = Replay(2, 0, reward_window=10)
    replay.run(600, 5, lambda arms: np.where(replay.clicks([0.2, 0.6])(arms), 1, np.nan))
    for _ in range(3):
        replay.step(300, (None, 1, lambda arms: np.full(1, np.nan)))
    result = replay.result()
    assert result.intervals["arm-1"] == pytest.approx([0.58, 0.62], abs=0.03)


@pytest.mark.parametrize(("goal", "expected"), [("maximize", [1, 2, 5]), ("minimize", [5, 4, 1])])
def test_scores_turn_back_into_rewards_of_the_range(goal, expected):
    model = reward_model(definition([2, 3], reward_range=(1, 5), goal=goal).settings)
    assert model.to_reward(np.array([0, 0.25, 1])) == pytest.approx(expected)


def test_a_tasks_likelihood_is_that_of_a_normal_whose_arms_share_a_level():
    values, precisions, variances = np.array([1.5, 2.5, 0.9]), np.array([4.0, 9, 2]), np.array([0.3, 0.2, 0.5])
    centres = np.array([[0.0, 1, 0], [1.4, 2, 1]])

    def mixture(centre):
        return sum(
            np.exp(profiles._JOINT_PRIOR[own, level])
            * multivariate_normal(centre, np.diag(wider * variances + 1 / precisions) + 0.4 * higher).pdf(values)
            for own, wider in enumerate(profiles._WIDENINGS)
            for level, higher in enumerate(profiles._WIDENINGS)
        )

    found = profiles._shifted(profiles.NormalLikelihoods(values, precisions), centres, np.array([variances] * 2), 0.4)[
        0
    ]
    assert found[0] - found[1] == pytest.approx(np.log(mixture(centres[0]) / mixture(centres[1])))


@pytest.mark.parametrize(("rival", "least", "most"), [(0.9, 0.001, 1), (0.5, 0, 0.02)])
def test_the_loss_of_settling_is_about_the_error_for_equal_arms_and_nothing_for_a_clear_winner(rival, least, most):
    replay = Replay(2, 0, reward_range=(0, 100), min_share=0.01 if rival < 0.9 else 0.5)
    replay.run(2000, 5, lambda arms: 100 * replay.clicks([0.9, rival])(arms), most=500)
    assert least <= replay.result().expected_loss < most


def test_the_lift_of_an_arm_that_richer_visitors_see_in_a_list():
    replay, rates = Replay(10, 0, control="arm-0", min_share=0.1), np.array([0.2, 0.3] + [0.1] * 8)
    for _ in range(100):
        replay.step(60, (None, 1000, replay.clicks(rates)), ([0, 1], 200, replay.clicks(3 * rates)))
    assert replay.result().lift["arm-1"]["estimate"] == pytest.approx(0.5, abs=0.06)


def test_an_arm_gains_nothing_by_having_been_pulled_at_the_better_time():
    model, now = Replay(2, 0).model, NOW
    for _ in range(30):
        for slot, count, rate, at in ((0, 900, 0.4, 0), (1, 100, 0.4, 0), (0, 100, 0.1, 20), (1, 900, 0.1, 20)):
            times, slots, zeros = np.full(count, now + at), np.full(count, slot), np.zeros(count, int)
            drawn = times, slots, np.full(count, count / 1000), zeros
            rewards = Rewards(*drawn, times, 1.0 * (np.arange(count) < rate * count))
            model.add(model.tally(Observations(Decisions(*drawn, zeros + 1.0), rewards)), now + 20)
        model.refresh(now := now + 40)
    means = model.estimator()().means
    assert means[0] == pytest.approx(means[1], abs=0.03)  # Their plain means are 0.37 and 0.13.
