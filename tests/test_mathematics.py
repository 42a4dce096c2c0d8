"""Evidence, posteriors and quadrature against slow, plain computations."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from brigand.common.algorithms.batch_allocation import batch_allocation
from brigand.common.algorithms.thompson import thompson_allocation
from brigand.common.stats.empirical_bayes import fitted_priors
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import EvidenceBuffer, unpack_counts
from brigand.common.stats.posteriors import Beta, Student
from brigand.common.stats.profiles import mean_readings
from brigand.common.stats.quadrature import chance_within, chances_of_best, expected_losses
from brigand.common.stats.random_streams import apportion
from brigand.common.stats.reward_models import ArmPriors, Bounded, Gaussian

CLICKS = Bounded(0, 1, minimize=False)


def binomial(pulls, wins):
    pulls, wins = np.array(pulls, float), np.array(wins, float)
    return Evidence(pulls, wins, wins * (pulls - wins) / np.maximum(pulls, 1))


@given(st.lists(st.tuples(st.integers(0, 2), st.floats(-5, 5)), max_size=30), st.integers(0, 30))
def test_pooling_in_parts_keeps_the_variance_of_rewards_near_a_billion(pulls, cut):
    arms, noise = np.array([arm for arm, _ in pulls], int), np.array([value for _, value in pulls])
    first, second = (Evidence.of_rewards(arms[part], 1e9 + noise[part], 3) for part in (slice(cut), slice(cut, None)))
    pooled = first + second
    for arm in set(arms):
        own = noise[arms == arm]
        assert pooled.pulls[arm] == len(own)
        assert pooled.m2[arm] == pytest.approx(own.var() * len(own), abs=1e-3)


BELIEFS = {
    "untried": Beta(np.ones(3), np.ones(3)),
    "few pulls": Beta(np.array([1.0, 2, 5]), np.array([2.0, 1, 4])),
    "one narrow among wide": Beta(np.array([6e5, 3, 1, 50]), np.array([4e5, 3, 4, 40])),
    "rare": Beta(np.array([1.0, 40, 4, 3000]), np.array([300.0, 1e4, 2000, 7e5])),
    "nearly certain": Beta(np.array([300.0, 1e4, 2000]), np.array([1.0, 40, 4])),
    "a billion pulls": Beta(np.array([5e8, 5e8 + 3e4]), np.array([5e8, 5e8 - 3e4])),
    "many": Beta(np.r_[900, np.arange(300) % 7 + 1.0], np.r_[100, np.arange(300) % 5 + 4.0]),
    "heavy tails": Student(1e9 + np.array([0, 0.5, -3]), np.array([0.01, 1, 2]), np.array([999.0, 4, 5]), np.ones(3)),
}


@pytest.mark.parametrize("posterior", BELIEFS.values(), ids=BELIEFS)
def test_quadrature_agrees_with_sampling(posterior):
    rng, arms = np.random.default_rng(0), len(posterior.mean)
    draws = 4_000_000 // max(arms, 20)
    samples = posterior[np.tile(np.arange(arms), draws)].sample(rng).reshape(draws, arms)
    sampled = np.bincount(samples.argmax(axis=1), minlength=arms) / draws
    assert chances_of_best(posterior) == pytest.approx(sampled, abs=0.015)
    assert chances_of_best(posterior, 128) == pytest.approx(sampled, abs=0.01)
    shortfall = samples.max(axis=1, keepdims=True) - samples
    assert expected_losses(posterior) == pytest.approx(shortfall.mean(axis=0), rel=0.05)
    leader = int(posterior.mean.argmax())
    tolerance = shortfall[:, leader].mean()
    within = (shortfall[:, leader] <= tolerance).mean()
    assert chance_within(posterior, leader, tolerance) == pytest.approx(within, abs=0.015)


@given(
    st.lists(st.floats(0, 1), min_size=1, max_size=20).filter(lambda weights: sum(weights) > 1e-9),
    st.integers(0, 10**9),
)
def test_apportioning_is_exact(weights, pulls):
    shares = np.array(weights) / sum(weights)
    counts = apportion(shares, pulls, np.random.default_rng(0))
    assert counts.sum() == pulls
    assert (np.abs(counts - shares * pulls) <= 1.001).all()
    assert (counts[shares == 0] == 0).all()


def test_bounded_rewards_are_rescaled_and_turned_for_the_goal():
    # Ten pulls on 1..5 that sum to 40 are 7.5 successes.
    posterior = Bounded(1, 5, minimize=True).posterior(Evidence(np.array([10.0]), np.array([40.0]), np.zeros(1)))
    assert (posterior.alpha[0], posterior.beta[0]) == (3.5, 8.5)


def test_a_gaussian_interval_is_students():
    rewards = np.random.default_rng(0).normal(3, 2, 400)
    posterior = Gaussian(minimize=False).posterior(Evidence.of_rewards(np.zeros(400, int), rewards, 1))
    expected = stats.t.interval(0.95, 399, rewards.mean(), stats.sem(rewards))
    assert (posterior.quantile(0.025)[0], posterior.quantile(0.975)[0]) == pytest.approx(expected, abs=1e-3)


def test_the_fitted_prior_recovers_the_spread_of_the_arms():
    rng = np.random.default_rng(0)
    priors = fitted_priors(CLICKS, binomial([40] * 3000, rng.binomial(40, rng.beta(30, 70, 3000))))
    assert priors.mean[0] == pytest.approx(0.3, abs=0.005)
    assert priors.variance[0] == pytest.approx(0.3 * 0.7 / 101, rel=0.25)


def test_a_few_tied_rewards_are_not_taken_for_no_noise():
    tied = Evidence(np.array([2.0, 2.0]), np.array([8.0, 10.0]), np.zeros(2))
    assert chances_of_best(Gaussian(minimize=False).posterior(tied))[1] < 0.99


def test_the_log_ratio_of_two_rates_is_half_the_g_statistic():
    table = np.array([[30, 70], [200, 200]])
    g = stats.chi2_contingency(table, correction=False, lambda_="log-likelihood").statistic
    arms = Beta(np.array([30.0, 60]), np.array([70.0, 40]))
    assert arms.log_ratio(0.5, 0.25 / 400) == pytest.approx([g / 2, 0])


def test_the_log_ratio_of_two_gaussian_means_is_half_the_square_of_z_once_the_variance_is_known():
    arms = Student(np.array([1.0, 9]), np.full(2, 0.003), np.full(2, 1e6), np.full(2, 9.0))
    assert arms.log_ratio(1.015, 0.004**2) == pytest.approx([3**2 / 2, 0], rel=1e-4)


def test_perfect_pulls_are_no_evidence_against_an_arm_at_rates_near_1():
    for model, wins in ((CLICKS, 3), (Bounded(0, 1, minimize=True), 0)):
        assert model.unswayed(binomial([3], [wins]), 0.9995).log_ratio(0.9995, 1e-9) == pytest.approx([0], abs=1e-6)


def test_a_batch_gives_an_arm_no_more_than_would_settle_it():
    """With KL(0.2, 0.8) = 0.83, n = 10⁶ · exp(−1.15 · 0.83 n) at n = 12."""
    evidence, rng = binomial([10**5, 9, 10**5], [80_000, 1.2, 79_990]), np.random.default_rng(0)
    pulls = evidence.pulls + 2 * 10**6 * batch_allocation(CLICKS, evidence, None, 2 * 10**6, 10**9, rng)
    assert pulls[1] == pytest.approx(12, abs=1.5)
    assert pulls[0] > pulls[2] > 10**5


@pytest.mark.parametrize("unit", [1e-150, 1e-155, 1e-160, 1e-163, 1e-300])
@pytest.mark.parametrize("pulls", [1, 3, 10**9])
def test_tiny_gaussian_rewards_leave_every_figure_finite(unit, pulls):
    model, rng, counts = Gaussian(minimize=False), np.random.default_rng(0), np.r_[0, np.full(6, float(pulls))]
    evidence = Evidence(counts, counts * unit * np.arange(7), np.maximum(counts - 1, 0) * unit**2)
    with np.errstate(all="raise", under="ignore"):
        family = ArmPriors(unit * np.arange(7.0), np.full(7, unit**2), noise=unit**2, noise_pulls=9, learned=True)
        for priors in (None, fitted_priors(model, evidence), family):
            posterior = model.posterior(evidence, priors)
            shares = chances_of_best(posterior), thompson_allocation(model, evidence, priors)
            assert np.sum([*shares, batch_allocation(model, evidence, priors, 10, 100, rng)], 1) == pytest.approx(1)
            figures = expected_losses(posterior), posterior.quantile(0.9), posterior.log_ratio(7 * unit, 0)
            assert np.isfinite([*np.ravel(figures), chance_within(posterior, 6, unit)]).all()
        assert np.isfinite(mean_readings(evidence, unit**2).precisions).all()


@given(st.lists(st.integers(0, 3) | st.lists(st.tuples(st.integers(0, 3), st.floats(-5, 5)), min_size=1), max_size=40))
def test_unsent_evidence_is_handed_in_once_whether_by_arm_or_whole(steps):
    """A number hands in that arm, and a list is a batch of single rewards."""
    unsent, owed = EvidenceBuffer(), Evidence.empty(4)
    for step in [*steps, 2, None]:
        if isinstance(step, list):
            arms, rewards = map(np.array, zip(*step, strict=True))
            unsent.add(arms, Evidence(np.ones(len(arms)), rewards, np.zeros(len(arms))))
            owed += Evidence.of_rewards(arms, rewards, 4)
            continue
        arms, taken = unpack_counts(unsent.take() if step is None else unsent.take_arm(step))
        assert np.array(taken.rows) == pytest.approx(np.array(owed[arms].rows), abs=1e-9)
        owed[arms] = Evidence.empty(len(arms))
    assert not owed.pulls.any()
