"""Finding the best arm on a budget, and how often a search that stopped as sure was right."""

import numpy as np

import brigand
from benchmarks.harness import table

RUNS = 400


def named(means):
    return {f"arm-{arm}": float(mean) for arm, mean in enumerate(means)}


def rows(scenarios):
    tables = [
        ("20 arms, 0.005 apart", named(0.6 - 0.005 * np.arange(20)), 200_000),
        ("3 arms: 0.51, 0.50, 0.50", named([0.51, 0.5, 0.5]), 200_000),
        ("2 arms, 0.005 apart", named([0.505, 0.5]), 1_000_000),
    ]
    if scenarios:
        tables[:0] = [("search-200", scenarios / "search-200.csv", budget) for budget in (20_000, 200_000)]
    for label, arms, budget in tables:
        whole = brigand.simulate(arms=arms, budget=budget, runs=RUNS, seed=1)
        early = brigand.simulate(arms=arms, budget=budget, stop_at=0.95, runs=RUNS, seed=1)
        sure = [run for run in early.run_table if run["ending"] == "sure"]
        right, spent = (float(np.mean([run[key] for run in sure])) for key in ("best_found", "spent"))
        yield label, budget, f"{whole.best_found:.1%}", f"{len(sure) / RUNS:.1%}", f"{right:.1%}", spent


def figures(scenarios):
    header = ["Table", "Budget", "Best found", "Stopped by `--stop-at 0.95`", "Of those, right", "They spent"]
    table(f"Search, {RUNS} runs", header, rows(scenarios))
