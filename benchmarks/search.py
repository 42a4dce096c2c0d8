"""Finding the best arm on a budget, beside other methods, and how often a search that stopped as sure was right."""

import csv
import importlib.util
import math
import tempfile
from pathlib import Path

import numpy as np

import brigand
from benchmarks.harness import table
from tests.leased_fleet import LeasedFleet

RUNS, OPTUNA_RUNS, FUNCTION_RUNS = 300, 30, 100
BUDGETS = {"judged-53": (1_000, 2_000, 4_000), "classifiers-58": (2_000, 4_000, 8_000)}


def halving(rewards, budget, rng, top=1):
    """Successive halving (Karnin, Koren and Somekh, 2013), with all arms on the same cases."""
    alive, met = np.arange(len(rewards)), 0
    rounds = math.ceil(math.log2(len(rewards) / top))
    for left in range(rounds, 0, -1):
        more = min(max(budget // left // len(alive), 1), rewards.shape[1] - met)
        met, budget = met + more, budget - more * len(alive)
        order = np.lexsort((rng.random(len(alive)), -rewards[alive, :met].mean(axis=1)))
        alive = alive[order[: max((len(alive) + 1) // 2, top)]]
    return alive[:top]


def ucb_e(rewards, budget, rng, top=1):
    """Zhou et al. (2025), with a = 1: the arm with the largest mean + √(a/n) meets a case that it has not."""
    shuffled, (arms, cases) = rng.permuted(rewards, axis=1), rewards.shape
    met, sums, bounds = np.zeros(arms, int), np.zeros(arms), np.full(arms, np.inf)
    for _ in range(budget):
        arm = bounds.argmax()
        sums[arm] += shuffled[arm, met[arm]]
        met[arm] += 1
        bounds[arm] = sums[arm] / met[arm] + met[arm] ** -0.5 if met[arm] < cases else -np.inf
    return np.argsort(-sums / np.maximum(met, 1))[:top]


def wilcoxon(rewards, budget, rng, top=1):
    """Optuna's WilcoxonPruner with its defaults: a trial for each arm in turn, for as long as the budget lasts."""
    import optuna

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    study, means = optuna.create_study(direction="maximize", pruner=optuna.pruners.WilcoxonPruner()), {}
    for arm, own in enumerate(rewards):
        trial, seen = study.ask(), []
        for case in rng.permutation(len(own))[:budget].tolist():
            seen.append(own[case])
            trial.report(own[case], case)
            # Asking after every case would take minutes a run.
            if len(seen) % 10 == 0 and trial.should_prune():
                break
        study.tell(trial, np.mean(seen))
        budget -= len(seen)
        # A trial that was cut short counts only if none has met every case.
        means[arm] = (len(seen) == len(own), np.mean(seen))
        if not budget:
            break
    return sorted(means, key=means.get, reverse=True)[:top]


def found(method, rewards, budget, top=1, runs=RUNS):
    """The share of the best `top` arms that it names, with arms and cases shuffled in each run."""
    means, shares = rewards.mean(axis=1), []
    for rng in map(np.random.default_rng, range(runs)):
        arms = rng.permutation(len(rewards))
        named = arms[method(rewards[arms][:, rng.permutation(rewards.shape[1])], budget, rng, top)]
        shares.append(np.mean(means[named] >= np.sort(means)[-top] - 1e-12))
    return float(np.mean(shares))


def matrix(path):
    with path.open() as lines:
        rows = list(csv.DictReader(lines))
    (_, arms), (_, cases) = (np.unique([row[key] for row in rows], return_inverse=True) for key in ("arm", "case"))
    rewards = np.zeros((arms.max() + 1, cases.max() + 1))
    rewards[arms, cases] = [float(row["reward"]) for row in rows]
    return rewards


def recorded_tables(scenarios, folder):
    """Each with its budgets. One is made here: prompts of like quality, on cases that differ far more."""
    rng = np.random.default_rng(1)
    odds = 0.35 * rng.normal(size=(50, 1)) + 1.5 * rng.normal(0.3, size=500)
    odds += 0.6 * rng.normal(size=(50, 3)) @ rng.normal(size=(3, 500))
    lines = (f"a{arm},c{case},{won:d}\n" for (arm, case), won in np.ndenumerate(rng.logistic(size=odds.shape) < odds))
    (made := folder / "synthetic-50.csv").write_text("arm,case,reward\n" + "".join(lines))
    given = [(scenarios / "cases" / f"{name}.csv", budgets) for name, budgets in BUDGETS.items() if scenarios]
    return [*given, (made, (2_000, 4_000))]


def on_budgets(tables):
    for path, budgets in tables:
        rewards = matrix(path)
        for budget in budgets:
            ours = brigand.simulate(arms=path, budget=[budget, budget * 4 // 5], runs=RUNS, seed=1)
            shares = [
                *(each.best_found for each in ours),
                found(halving, rewards, budget),
                found(ucb_e, rewards, budget),
            ]
            optuna = importlib.util.find_spec("optuna") and f"{found(wilcoxon, rewards, budget, runs=OPTUNA_RUNS):.0%}"
            five = brigand.simulate(arms=path, budget=budget, top=5, runs=RUNS // 4, seed=1).top_found
            fives = (f"{5 * share:.2f}" for share in (five, found(halving, rewards, budget, top=5)))
            yield path.stem, budget, *(f"{share:.0%}" for share in shares), optuna or "not installed", *fives


def stopped(label, runs, **options):
    early = brigand.simulate(stop_at=0.95, runs=runs, seed=1, **options)
    sure = [run for run in early.run_table if run["ending"] in ("sure", "cases")]
    right, spent = (float(np.mean([run[key] for run in sure])) for key in ("best_found", "spent"))
    return label, f"{len(sure) / runs:.1%}", f"{right:.1%}", spent


def named(means):
    return {f"arm-{arm}": float(mean) for arm, mean in enumerate(means)}


def without_cases(scenarios):
    tables = [
        ("20 arms, 0.005 apart", named(0.6 - 0.005 * np.arange(20)), 200_000),
        ("3 arms: 0.51, 0.50, 0.50", named([0.51, 0.5, 0.5]), 200_000),
        ("2 arms, 0.005 apart", named([0.505, 0.5]), 1_000_000),
    ]
    if scenarios:
        tables[:0] = [("search-200", scenarios / "search-200.csv", budget) for budget in (20_000, 200_000)]
    for label, arms, budget in tables:
        whole = brigand.simulate(arms=arms, budget=budget, runs=RUNS, seed=1)
        yield label, budget, f"{whole.best_found:.1%}", *stopped(label, RUNS, arms=arms, budget=budget)[1:]


def hides_misses(rng, arm, case):
    passed = rng.random() < (0.65 if arm else 0.75)
    return None if rng.random() < 0.1 or (arm and not passed and rng.random() < 0.7) else float(passed)


def hides_hard_calls(rng, arm, case):
    return (None if arm else 0.4) if rng.random() < 0.25 else 1.0 if arm else 0.9


def hides_low_scores(rng, arm, case):
    score = rng.normal(0, 2) if arm == 1 else rng.normal(0.3 - 0.5 * arm)
    return None if arm == 1 and score < -1.5 else score


def flaky_passes(rng, arm, case):
    return None if rng.random() < 0.2 else float(rng.random() < 0.7 - 0.08 * arm)


def flaky_scores(rng, arm, case):
    return None if rng.random() < 0.2 else rng.normal(-0.25 * arm)


def rare_prize(rng, arm, case):
    return rng.normal(1, 0.1) if arm else rng.normal(0.5, 0.1) + 30 * (rng.random() < 0.03)


def rare_sales(rng, arm, case):
    return rng.normal(0.05 * arm, 0.05) + 100 * (rng.random() < (0.003 if arm else 0.012))


def rare_disaster(rng, arm, case):
    return rng.normal(0.3 * arm, 0.1) - 100 * arm * (rng.random() < 0.005)


def noisy_passes(rng, arm, case):
    return float(rng.logistic() < 2 * math.sin(case) + 0.6 - 0.12 * arm)


GAUSSIAN = {"reward": "gaussian"}
# The first arm is always the best.
MISLEADING = [
    ("A rival fails in place of most of its misses", 2, hides_misses, {}),
    ("A rival fails on the hard quarter, and is 0.025 worse", 2, hides_hard_calls, {}),
    ("A rival fails in place of its low scores; Gaussian", 5, hides_low_scores, GAUSSIAN),
    ("A fifth of all calls fail", 10, flaky_passes, {}),
    ("A fifth of all calls fail; Gaussian", 10, flaky_scores, GAUSSIAN),
    ("The best has a prize in 3% of calls; Gaussian", 2, rare_prize, GAUSSIAN),
    ("Sales in 1.2% of calls against 0.3%; Gaussian", 6, rare_sales, GAUSSIAN),
    ("A rival alone has a disaster, in 0.5% of calls; Gaussian", 2, rare_disaster, GAUSSIAN),
    ("A noisy function on 200 cases", 6, noisy_passes, {"cases": list(range(200))}),
]


def with_function(arms, function, seed, **options):
    """The server's own coordinator, with agents on a simulated clock."""
    rng, options = np.random.default_rng(seed), {"agents": 1, "stop_at": 0.95, "seed": seed} | options
    return LeasedFleet(arms, lambda arm, case, *_: function(rng, arm, case), slots=32, **options).play()


def misleading_functions():
    for label, arms, function, options in MISLEADING:
        results = [with_function(arms, function, seed, budget=6_000, **options) for seed in range(FUNCTION_RUNS)]
        sure, wrong = np.array([(each.ending == "sure", each.best_arm != "0") for each in results]).T
        counts = (int(runs.sum()) for runs in (~wrong, sure, sure & wrong))
        yield label, *counts, float(np.mean([each.spent for each in results]))


def figures(scenarios):
    with tempfile.TemporaryDirectory() as folder:
        tables = recorded_tables(scenarios, Path(folder))
        header = ["Table", "Calls", "brigand", "with 0.8 of the calls", "halving", "UCB-E", "WilcoxonPruner"]
        table(f"Search on cases, {RUNS} runs", [*header, "Of the top 5", "halving's"], on_budgets(tables))
        sure = (stopped(path.stem, RUNS // 2, arms=path) for path, _ in tables)
        table(f"Until sure, {RUNS // 2} runs", ["Table", "Ended", "Of those, right", "They spent"], sure)
    header = ["Table", "Budget", "Best found", "Stopped by `--stop-at 0.95`", "Of those, right", "They spent"]
    table(f"Search without cases, {RUNS} runs", header, without_cases(scenarios))
    header = ["Function", "Right", "Sure", "Sure and wrong", "Calls"]
    table(f"Functions that mislead, {FUNCTION_RUNS} runs of at most 6,000 calls", header, misleading_functions())
