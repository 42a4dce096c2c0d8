"""Regret on the eight scenarios, and on other tables, beside the paper's schedule and a central sampler."""

from statistics import geometric_mean

import numpy as np

import brigand
from benchmarks.harness import table

# Each table's agents, horizon and runs.
SCENARIOS = {
    "spread-10": (8, 100_000, 400),
    "needle-10": (8, 100_000, 400),
    "close-3": (64, 20_000, 400),
    "uniform-100": (8, 100_000, 400),
    "captions-509": (8, 100_000, 400),
    "captions-559": (16, 100_000, 400),
    "captions-636": (32, 100_000, 100),
    "zozo-80": (32, 1_000_000, 400),
}
FEW_ARMS = ("spread-10", "needle-10", "close-3")


def other_tables():
    rng = np.random.default_rng(2027)
    return {
        "2 arms, 0.50 and 0.52": [0.5, 0.52],
        "2 arms, 0.1 and 0.9": [0.1, 0.9],
        "20 arms near 0": rng.uniform(0.0005, 0.005, 20),
        "20 arms near 1": rng.uniform(0.99, 0.9995, 20),
        "a needle in 300": [0.3] * 299 + [0.4],
        "3,000 arms": rng.beta(2, 8, 3000),
    }


def compared(label, runs, **options):
    algorithms = ["paper", "paper-literal", "elimination", "pooled"]
    paper, literal, default, pooled = brigand.simulate(algorithm=algorithms, runs=runs, seed=1, **options)
    central = brigand.simulate(algorithm="central", runs=max(runs // 4, 10), seed=1, **options)
    ratios = default.regret / paper.regret, pooled.regret / central.regret
    most_rounds = max(run["rounds"] for run in default.run_table)
    eliminating = paper.regret, f"{literal.regret:,.0f} ({literal.best_lost:.0%})", default.regret, ratios[0]
    eliminating += f"{default.best_lost:.1%}", most_rounds
    pooling = central.regret, pooled.regret, ratios[1], pooled.regret_p95 / central.regret_p95
    return ratios, (label, *eliminating), (label, *pooling)


def print_both(title, results):
    means = [geometric_mean(column) for column in zip(*(ratios for ratios, _, _ in results), strict=True)]
    header = [
        "Table",
        "`paper`",
        "`paper-literal` (best lost)",
        "`elimination`",
        "÷ `paper`",
        "Best lost",
        "Most rounds",
    ]
    table(f"Elimination, {title}: {means[0]:.2f} of `paper`'s regret", header, (row for _, row, _ in results))
    header = ["Table", "`central`", "`pooled`", "÷ `central`", "95th percentiles' ratio"]
    table(f"Pooled, {title}: {means[1]:.2f} of `central`'s regret", header, (row for _, _, row in results))


def lock_in(scenarios):
    for name in FEW_ARMS:
        agents, horizon, _ = SCENARIOS[name]
        options = {"arms": scenarios / f"{name}.csv", "agents": agents, "horizon": 100 * horizon, "seed": 1}
        pooled = brigand.simulate(algorithm="pooled", runs=1000, **options)
        central = brigand.simulate(algorithm="central", runs=200, **options)
        worst = max(run["regret"] for run in pooled.run_table)
        yield name, central.regret, pooled.regret, pooled.regret / central.regret, worst


def figures(scenarios):
    others = other_tables().items()
    named = {label: {f"arm-{arm}": float(mean) for arm, mean in enumerate(means)} for label, means in others}
    results = [compared(label, 400, arms=arms, agents=8) for label, arms in named.items()]
    print_both("other tables", [*results, compared("the demo", 400, agents=8)])
    if scenarios:
        results = [
            compared(name, runs, arms=scenarios / f"{name}.csv", agents=agents, horizon=horizon)
            for name, (agents, horizon, runs) in SCENARIOS.items()
        ]
        print_both("scenarios", results)
        header = ["Table", "`central`", "`pooled`", "Ratio", "Worst of 1,000 runs"]
        table("Pooled at 100 times the horizon", header, lock_in(scenarios))
