"""What a family learns, and what that does to regret."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from scipy.special import expit

import brigand
from brigand.common.rpc import methods
from brigand.common.stats.packing import pack_rows
from brigand.proto.families_pb2 import Delivery, History, Hyperparameters, PriorRequest, Task
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore

ARMS = list("abcd")


@pytest.fixture
def service():
    with closing(FamilyService(FamilyStore.in_memory())) as service:
        yield service


def give(service, name, pulls, means, sd=1.0, family="f", reward="gaussian", version=0):
    table = pack_rows([pulls, pulls * means, (pulls - 1) * sd**2])
    task = Task(name=str(name), version=version, arms=ARMS, table=table)
    service.call(methods.GIVE, Delivery(family=family, reward=reward, task=task))


def ask(service, family="f", reward="gaussian", seed=0, **given):
    request = PriorRequest(family=family, reward=reward, arms=ARMS, hyperparameters=Hyperparameters(**given), seed=seed)
    return service.call(methods.ASK, request)


def simulate(means, sd="", **options):
    rows = [f"{task},{arm},{mean}{sd and f',{sd}'}\n" for (task, arm), mean in np.ndenumerate(means)]
    Path("tasks.csv").write_text(f"task,arm,mean{sd and ',sd'}\n" + "".join(rows))
    return brigand.simulate(arms="tasks.csv", **{"agents": 2, "runs": 1, "seed": 1} | options)


@pytest.mark.parametrize(("origin", "unit"), [(0, 1), (1e9, 1e3), (0, 1e-30)])
def test_spreads_and_offsets_are_learned_in_any_unit(service, origin, unit):
    rng, offsets = np.random.default_rng(0), np.array([-0.6, 0, 0.2, 0.4])
    for task in range(200):
        pulls = rng.choice([10.0, 50, 400], 4)
        means = rng.normal(3, 2) + rng.normal(offsets, 0.2) + rng.normal(0, pulls**-0.5)
        give(service, task, pulls, origin + unit * means, sd=unit)
    profile = ask(service).profile
    assert np.diff(profile.offsets) / unit == pytest.approx(np.diff(offsets), abs=0.06)
    assert np.sqrt(profile.variances) / unit == pytest.approx([0.2] * 4, rel=0.25)
    assert [(profile.level - origin) / unit, profile.level_variance**0.5 / unit] == pytest.approx([3, 2], rel=0.25)


def test_explicit_values_give_the_classes_prior_whenever_they_are_first_named(service):
    learner = brigand.GaussianMetaTS(1, 0.3, 2, 3, 4, method="ada-ts")
    for task, means in enumerate([np.arange(4.0), np.ones(4)]):
        give(service, task, np.ones(4), means)
        for arm, reward in enumerate(means):
            learner.receive_reward(task, 0, arm, reward, episode_finished=True)
        prior = ask(service, sigma=1, sigma_0=0.3, sigma_q=2)
        assert prior.means[:] == pytest.approx(learner.posterior_u[2])
        assert prior.variances[:] == pytest.approx(learner.posterior_cov_diag[2])
    draws = [ask(service, seed=seed, sigma=1, sigma_0=0.3, sigma_q=2, method="meta-ts") for seed in range(300)]
    assert draws[0].variances[:] == pytest.approx([0.09] * 4)
    assert np.var([draw.means[0] for draw in draws]) == pytest.approx(learner.meta_post.variance[0], rel=0.25)


def history(count, shift=0.0):
    """Tasks of two to four arms, some of which teach nothing."""
    rng = np.random.default_rng(0)
    for number in range(count):
        arms = rng.permutation(4)[: rng.integers(2, 5)]
        trials = rng.choice([0, 200, 900], len(arms), p=[0.1, 0.45, 0.45])
        wins = rng.binomial(trials, expit(rng.normal(-2, 0.5) + (0.2 + shift) * arms + rng.normal(0, 0.1, len(arms))))
        yield Task(name=str(number), arms=[ARMS[arm] for arm in arms], table=pack_rows([trials, wins, 0 * wins]))


@pytest.mark.parametrize("given", [{}, {"phi_beta": 0.1, "candi_means": [{"means": [0.14]}, {"means": [0.16]}]}])
def test_an_import_teaches_as_its_tasks_would_one_by_one_and_can_be_corrected(service, given):
    def imported(family, tasks):
        return service.call(methods.IMPORT, History(family=family, tasks=tasks))

    def moments(family):
        prior = ask(service, family, "bounded", **given)
        return [*prior.means, *np.sqrt(prior.variances), *np.diff(prior.profile.offsets), int(prior.note.split()[4])]

    for task in history(300):
        imported("single", [task])
    imported("whole", history(300))
    imported("corrected", history(300, shift=-0.4))
    assert moments("corrected") != pytest.approx(moments("single"), rel=0.1)
    assert imported("corrected", history(300)).replaced > 250
    assert moments("whole") == pytest.approx(moments("single"), rel=0.01)
    assert moments("corrected")[:4] == pytest.approx(moments("single")[:4], rel=0.2)


@pytest.mark.filterwarnings("error")
def test_rewards_too_small_to_square_teach_nothing(service):
    give(service, "tiny", np.full(4, 50.0), 1e-160 * np.arange(4), sd=1e-160)
    assert not ask(service).means


def test_an_accent_matches_however_it_is_encoded(service):
    def task(accent):
        return Task(
            name=f"{accent}t", arms=[f"caf{accent}", "b"], table=pack_rows(np.array([[99, 99], [60, 9], [0, 0]]))
        )

    service.call(methods.IMPORT, History(family="f", tasks=[task("e\u0301")]))
    assert service.call(methods.IMPORT, History(family="f", tasks=[task("\xe9")])).unchanged == 1
    means = service.call(methods.ASK, PriorRequest(family="f", reward="bounded", arms=["caf\xe9", "new"])).means
    assert means[0] > 1.2 * means[1]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("reward", "means", "sd"),
    [
        ("bounded", [0, 0, 1, 1], 0),
        ("bounded", [0, 0, 0, 0], 0),
        ("bounded", [1, 1, 1, 1], 0),
        ("gaussian", [1, 2, 3, 4], 0),
        ("gaussian", [5, 5, 5, 5], 0),
        ("gaussian", [1e100, -1e100, 0, 1], 1e99),
    ],
)
def test_extreme_tasks_leave_a_usable_prior(service, reward, means, sd):
    give(service, "plain", np.full(4, 50.0), np.array([0.1, 0.2, 0.3, 0.4]), sd=0.4, reward=reward)
    for task in range(3):
        give(service, task, np.array([1e9, 1, 1e9, 2]), np.array(means, float), sd, reward=reward)
    prior = ask(service, reward=reward)
    assert np.isfinite([prior.means, prior.variances]).all()
    assert min(prior.variances) > 0


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_arms_that_rise_and_fall_together_still_teach_their_order(goal):
    rates = expit(np.random.default_rng(0).normal(-2, 1, (15, 1)) + np.linspace(-0.4, 0.4, 4))
    options = {"algorithm": "pooled", "horizon": 300, "goal": goal}
    assert simulate(rates, family="f", **options).regret < 0.7 * simulate(rates, **options).regret


def test_gaussian_tasks_need_no_hyperparameters():
    means, options = np.random.default_rng(0).normal([0, 0.3, 0.6, -0.4], 0.1, (15, 4)), {"algorithm": "pooled"}
    shared, alone = (simulate(means, "1", horizon=100, family=family, **options) for family in ("f", None))
    assert shared.regret < 0.6 * alone.regret


@pytest.mark.parametrize("algorithm", ["elimination", "pooled"])
def test_data_outvotes_a_family_that_misleads(algorithm):
    usual = np.linspace(0.1, 0.9, 10)
    series = [*[usual] * (50 if algorithm == "elimination" else 10), usual[[9, *range(1, 9), 0]]]
    result = simulate(np.array(series), algorithm=algorithm, horizon=1000, family="f", runs=2)
    assert [run["best_arm"] for run in result.run_table] == ["0", "0"]
    assert result.best_lost == 0


@pytest.mark.parametrize("options", [{"algorithm": "pooled", "horizon": 5000}, {"budget": 10_000, "stop_at": 0.95}])
def test_data_outvotes_a_family_at_the_rates_of_clicks(options):
    series = np.array([*[[0.04, 0.06]] * 15, [0.12, 0.06]])
    assert [run["best_arm"] for run in simulate(series, family="f", runs=4, **options).run_table] == ["0"] * 4
