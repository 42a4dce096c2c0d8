"""`simulate --tasks`: tasks drawn from a meta-prior, and the methods compared on them."""

from pathlib import Path

import numpy as np
import pytest
from conftest import cli_json
from reading_reports import chart_titles, rows, save_spec

import brigand

METHODS = ["oracle", "ada-ts", "meta-ts", "none"]
GAUSSIAN = {"sigma": 1, "sigma_0": 0.1, "sigma_q": 0.5, "arms": list("abcd"), "agents": 1, "seed": 1}
BERNOULLI = {"phi_beta": 0.02, "candi_means": [[0.3, 0.6], [0.6, 0.3]], "Q": [0.3, 0.7], "agents": 1, "seed": 1}


def test_one_command_draws_the_figure_of_meta_ts():
    Path("spec.toml").write_text('sigma = 1\nsigma_0 = 0.1\nsigma_q = 0.5\narms = ["a", "b", "c", "d"]\nseed = 1')
    flags = "--tasks 20 --horizon 200 --agents 1 --algorithm central --runs 1000 --out out"
    results = cli_json("simulate", "spec.toml", *flags.split(), "--method", ",".join(METHODS))

    # From a simulation of 3,000 runs that was written apart from this code.
    assert [result.regret for result in results] == pytest.approx([58, 114, 227, 448], rel=0.1)
    assert [result.method for result in results] == METHODS
    assert [sum(result.task_regret) for result in results] == pytest.approx([result.regret for result in results])
    assert chart_titles("out")[:2] == ["Regret by task", "Total regret by task"]
    totals = [row for row in rows("out/figures/total-regret-by-task.csv") if row["tasks so far"] == "20"]
    assert [[float(row["low"]), float(row["high"])] for row in totals] == [
        pytest.approx(result.regret_interval) for result in results
    ]


@pytest.mark.parametrize("method", ["ada-ts", "meta-ts"])
def test_bernoulli_runs_in_lockstep_agree_with_the_class(method):
    def regrets(seed):
        rng, model = np.random.default_rng([1, seed]), {key: BERNOULLI[key] for key in ("phi_beta", "candi_means", "Q")}
        learner = brigand.BernoulliMetaTS(**model, N=3, K=2, seed=seed, method=method)
        means = np.array(model["candi_means"][rng.choice(2, p=model["Q"])])
        for task, rates in enumerate(rng.beta(means * 50, (1 - means) * 50, (3, 2))):
            for step in range(8):
                arm = learner.take_action(task, step)
                learner.receive_reward(task, step, arm, float(rng.random() < rates[arm]), episode_finished=step == 7)
                yield rates.max() - rates[arm]

    expected = [sum(regrets(seed)) for seed in range(400)]
    result = brigand.simulate(**BERNOULLI, tasks=3, horizon=8, algorithm="central", method=method)
    assert result.regret == pytest.approx(np.mean(expected), abs=3 * np.std(expected) / 400**0.5)


@pytest.mark.parametrize("model", [GAUSSIAN, BERNOULLI | {"reward_range": (-5, 5)}], ids=["gaussian", "bernoulli"])
@pytest.mark.parametrize(("algorithm", "goal"), [("central", "minimize"), ("pooled", "maximize")])
def test_sharing_pays_under_any_algorithm(model, algorithm, goal):
    options = {"tasks": 6, "horizon": 12, "runs": 300 if algorithm == "central" else 8, "goal": goal}
    oracle, learned, none = brigand.simulate(**model, **options, algorithm=algorithm, method="oracle,ada-ts,none")
    assert learned.task_regret[0] == pytest.approx(none.task_regret[0])
    assert oracle.regret < learned.regret < 0.9 * none.regret


@pytest.mark.parametrize("algorithm", ["central", "pooled"])
def test_regret_is_in_the_units_of_the_rewards(algorithm):
    options = BERNOULLI | {"algorithm": algorithm, "tasks": 2, "horizon": 10, "runs": 3}
    assert brigand.simulate(**options, reward_range=(0, 8)).regret == pytest.approx(
        8 * brigand.simulate(**options).regret
    )


def test_every_algorithm_meets_the_same_tasks_and_each_run_new_ones():
    # With so many pulls, and tasks so alike, a run's best arm is that of its γ.
    options = GAUSSIAN | {"sigma": 1e-3, "sigma_0": 1e-4, "tasks": 2, "horizon": 40, "runs": 6}
    results = brigand.simulate(**options, algorithm="central,elimination")
    winners = [[run["best_arm"] for run in result.run_table] for result in results]
    assert winners[0] == winners[1]
    assert len(set(winners[0])) > 1
    assert [(result.seed, result.spec["seed"]) for result in results] == [(1, 1)] * 2
    assert brigand.simulate(**options | {"seed": 4, "runs": 1}).regret == results[1].run_table[3]["regret"]
    brigand.write_report(results, "out")
    assert [again.task_regret for again in brigand.simulate(save_spec("out"))] == [each.task_regret for each in results]


def test_none_on_a_table_of_tasks_is_no_family():
    Path("tasks.csv").write_text("task,arm,mean\n" + "".join(f"{task},a,0.3\n{task},b,0.5\n" for task in range(4)))
    options = {"arms": "tasks.csv", "algorithm": "pooled", "agents": 1, "horizon": 30, "runs": 2, "seed": 1}
    learned, none = brigand.simulate(**options, method=["ada-ts", "none"])
    assert none.task_regret == brigand.simulate(**options).task_regret != learned.task_regret
    assert learned.task_regret == brigand.simulate(**options, family="f").task_regret


@pytest.mark.parametrize(
    ("play", "options", "message"),
    [
        (brigand.simulate, {"tasks": 3}, "give sigma, sigma_0 and sigma_q, or phi_beta"),
        (brigand.simulate, {"method": "oracle"}, "needs --tasks"),
        (brigand.simulate, {"method": "ada-ts,best"}, "method is 'best'"),
        (brigand.simulate, GAUSSIAN | {"tasks": 3, "arms": {"a": 0.1}}, "by name alone"),
        (brigand.simulate, GAUSSIAN | {"tasks": 3, "reward": "bounded"}, "are for gaussian rewards"),
        (brigand.simulate, BERNOULLI | {"tasks": 3, "arms": list("abc")}, "each of the 3 arms"),
        (brigand.simulate, {"cases": [1, 2]}, "are for `run`"),
        (brigand.run, {"family": "f", "method": "none"}, "are for `brigand simulate`"),
        (brigand.run, GAUSSIAN | {"tasks": 3}, "are for `brigand simulate`"),
    ],
)
def test_what_cannot_be_drawn_is_named(play, options, message):
    with pytest.raises(brigand.InputError, match=message):
        play(**options)
