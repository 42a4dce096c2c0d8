"""The closed forms against brute force, and the two classes against mistakes that are easy to make."""

import numpy as np
import pytest
from scipy import integrate, stats

from brigand import BernoulliMetaTS, GaussianMetaTS, InputError
from brigand.common.algorithms.meta_ts import BetaHierarchy, GaussianHierarchy

CANDIDATES = [np.array([0.2, 0.7]), np.array([0.6, 0.3]), np.array([0.5, 0.5])]
EVERY_WAY = pytest.mark.parametrize(
    ("order", "method"), [(order, method) for order in ("episodic", "concurrent") for method in ("meta-ts", "ada-ts")]
)


def feed(learner, task, arm, rewards, finished=True):
    for t, reward in enumerate(rewards):
        learner.receive_reward(task, t, arm, reward, episode_finished=finished and t == len(rewards) - 1)


def share_of_arm_0(learner, task, draws=4000):
    return np.mean([learner.take_action(task, t) == 0 for t in range(draws)])


def moments(points, density):
    mean = np.average(points, weights=density)
    return mean, np.average((points - mean) ** 2, weights=density)


@pytest.mark.parametrize("order", ["episodic", "concurrent"])
def test_gaussian_posteriors_equal_brute_force(order):
    sigma, sigma_0, sigma_q, tasks = 0.8, 0.3, 0.6, [[1.2, 0.4, 0.9], [-0.3], [0.5, 1.5]]
    learner = GaussianMetaTS(sigma, sigma_0, sigma_q, 4, 1, order, 0, method="ada-ts")
    for task, rewards in enumerate(tasks):
        feed(learner, task, 0, rewards)

    points = np.linspace(-5, 5, 801)
    mean_given_gamma = stats.norm.pdf(points, points[:, None], sigma_0)
    likelihoods = [stats.norm.pdf(np.c_[rewards], points, sigma).prod(axis=0) for rewards in tasks]
    of_gamma = [mean_given_gamma @ likelihood for likelihood in likelihoods]
    from_others = stats.norm.pdf(points, 0, sigma_q) * of_gamma[1] * of_gamma[2]
    from_all = from_others * of_gamma[0]

    assert np.ravel(learner.meta_post) == pytest.approx(moments(points, from_all))
    for task, density in (0, from_others @ mean_given_gamma * likelihoods[0]), (3, from_all @ mean_given_gamma):
        believed = learner.posterior_u[task][0], learner.posterior_cov_diag[task][0]
        assert believed == pytest.approx(moments(points, density))


def chance_of(wins, losses, mean):
    return integrate.quad(lambda p: p**wins * (1 - p) ** losses * stats.beta.pdf(p, 4 * mean, 4 - 4 * mean), 0, 1)[0]


@pytest.mark.parametrize("order", ["episodic", "concurrent"])
def test_candidates_chances_equal_brute_force(order):
    learner = BernoulliMetaTS(1 / 4, CANDIDATES, [0.2, 0.3, 0.5], 2, 2, 1, order, 0)
    chances = np.array([0.2, 0.3, 0.5])
    for task, arm, wins, losses in (0, 0, 3, 1), (1, 0, 0, 2), (0, 1, 1, 4), (1, 1, 2, 0):
        feed(learner, task, arm, [1] * wins + [0] * losses)
        chances *= [chance_of(wins, losses, means[arm]) for means in CANDIDATES]
    assert pytest.approx(chances / chances.sum(), rel=1e-6) == learner.Q
    likeliest = CANDIDATES[chances.argmax()]
    assert learner.posterior_alpha[0] == pytest.approx(4 * likeliest + [3, 1])
    assert learner.posterior_beta[0] == pytest.approx(4 - 4 * likeliest + [1, 4])


def test_a_billion_pulls_give_the_limit_of_known_means():
    pulls, means = np.full(2, 1e9), np.array([0.25, 0.65])
    gaussian = GaussianHierarchy(1, 0.1, 0.5)
    assert gaussian.meta_posterior(gaussian.term(pulls, pulls * means)).mean == pytest.approx(means * 25 / 26)
    for strength in (4, 1e-9):
        alpha, beta = strength * np.array(CANDIDATES), strength * (1 - np.array(CANDIDATES))
        hierarchy, densities = BetaHierarchy(alpha, beta, np.zeros(3)), stats.beta.pdf(means, alpha, beta).prod(axis=1)
        chances = hierarchy.meta_posterior(hierarchy.term(pulls, pulls * means))
        assert chances == pytest.approx(densities / densities.sum(), rel=1e-4)


def test_tiny_beta_parameters_favour_no_arm():
    assert share_of_arm_0(BernoulliMetaTS(1e9, [0.5], [1], 1, 2, seed=0), 0) == pytest.approx(0.5, abs=0.03)


@EVERY_WAY
def test_a_new_task_starts_from_the_learned_prior(order, method):
    gaussian = GaussianMetaTS(1, 0.1, 1, 11, 2, order, 0, method=method)
    binary = BernoulliMetaTS(0.01, CANDIDATES, None, 11, 2, 1, order, 0, method=method)
    for learner in gaussian, binary:
        for task in range(10):
            feed(learner, task, 0, [0] * 20)
            feed(learner, task, 1, [1] * 20)
        assert share_of_arm_0(learner, 10, 100) == 0


def test_sigma_0_is_a_standard_deviation():
    learner = GaussianMetaTS(1, 3, 1e-9, 1, 2, "episodic", 0)
    feed(learner, 0, 1, [2.0] * 9, finished=False)
    assert learner.posterior_cov_diag[0] == pytest.approx([9, 1 / (9 + 1 / 9)])
    assert share_of_arm_0(learner, 0) == pytest.approx(stats.norm.cdf(-1.976 / 9.11**0.5), abs=0.03)


@pytest.mark.parametrize("method", ["meta-ts", "ada-ts"])
def test_concurrent_tasks_stay_apart(method):
    learner, rng = GaussianMetaTS(0.1, 1, 1, 2, 2, "concurrent", 0, method=method), np.random.default_rng(0)
    for t, task in enumerate(rng.integers(2, size=200)):
        arm = learner.take_action(task, t)
        learner.receive_reward(task, t, arm, float(arm == task))
    assert [share_of_arm_0(learner, task, 200) for task in (0, 1)] == pytest.approx([1, 0], abs=0.05)
    assert (learner.meta_post.variance > 1 / 3).all()


@pytest.mark.parametrize(("order", "method"), [("concurrent", "meta-ts"), ("episodic", "ada-ts")])
def test_a_tasks_own_pulls_count_once(order, method):
    learner = GaussianMetaTS(1, 0.1, 1, 1, 2, order, 0, method=method)
    feed(learner, 0, 0, [0.7] * 4)
    feed(learner, 0, 1, [0.0] * 4)
    variance = 1 / (4 + 1 / 1.01)
    assert share_of_arm_0(learner, 0) == pytest.approx(stats.norm.cdf(2.8 * variance / (2 * variance) ** 0.5), abs=0.02)


def test_meta_ts_draws_once_for_an_episode():
    learner = GaussianMetaTS(1, 1e-6, 1, 20, 2, "episodic", 0)
    assert {share_of_arm_0(learner, task, 20) for task in range(20)} == {0, 1}


@pytest.mark.parametrize(("order", "changes"), [("episodic", [7]), ("concurrent", [3, 6, 7])])
def test_when_the_meta_posterior_moves(order, changes):
    learner = BernoulliMetaTS(1 / 4, CANDIDATES, None, 1, 2, 3, order, 0)
    for step in range(1, 8):
        before = learner.Q
        learner.receive_reward(0, step, 0, 1, episode_finished=step == 7)
        assert (before != learner.Q).any() == (step in changes)


def test_a_seed_repeats_and_leaves_numpys_own_generator_alone():
    before = str(np.random.get_state())  # noqa: NPY002
    first, second = (GaussianMetaTS(1, 1, 1, 1, 5, "concurrent", 7) for _ in range(2))
    assert [first.take_action(0, t) for t in range(20)] == [second.take_action(0, t) for t in range(20)]
    assert str(np.random.get_state()) == before  # noqa: NPY002


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: GaussianMetaTS(1, 1, 1, 2, 2, "sequential"), "order must be"),
        (lambda: GaussianMetaTS(1, 1, 1, 2, 2, method="mcmc"), "method is 'mcmc'"),
        (lambda: GaussianMetaTS(-1, 1, 1, 2, 2), "sigma is -1"),
        (lambda: GaussianMetaTS(1, 1, 1, 2, 0), "K must be"),
        (lambda: GaussianMetaTS(1, 1, 1, 2, 2).take_action(-1, 0), "from 0 to 1"),
        (lambda: GaussianMetaTS(1, 1, 1, 2, 2).receive_reward(0, 0, 0, np.nan), "finite"),
        (lambda: BernoulliMetaTS(1, CANDIDATES, [1], 2, 2), "one weight for each"),
        (lambda: BernoulliMetaTS(1, CANDIDATES, None, 2, 3), "each of the 3 arms"),
        (lambda: BernoulliMetaTS(1, [[0.5, 1]], None, 2, 2), "less than 1"),
        (lambda: BernoulliMetaTS(1, CANDIDATES, None, 2, 2).receive_reward(0, 0, 0, 2), "from 0 to 1"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(InputError, match=message):
        mistake()
