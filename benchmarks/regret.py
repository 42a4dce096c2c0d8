"""Regret on the eight scenarios, and on other tables, beside the paper's schedule and a central sampler."""

from statistics import geometric_mean

import numpy as np
from scipy.special import expit

import brigand
from benchmarks.harness import table
from brigand.agent.sources.base import SimulatedSource
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Evidence
from brigand.lab.simulator import play

# Each table's agents, horizon and runs.
SCENARIOS = {
    "spread-10": (8, 100_000, 200),
    "needle-10": (8, 100_000, 200),
    "close-3": (64, 20_000, 200),
    "uniform-100": (8, 100_000, 200),
    "captions-509": (8, 100_000, 200),
    "captions-559": (16, 100_000, 100),
    "captions-636": (32, 100_000, 30),
    "zozo-80": (32, 1_000_000, 100),
}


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


def named(means):
    return {f"arm-{arm}": float(mean) for arm, mean in enumerate(means)}


def compared(label, runs, **options):
    paper, literal, default, pooled, seldom = (
        brigand.simulate(runs=runs, seed=1, **options, **choice)
        for choice in ({"algorithm": "paper"}, {"algorithm": "paper-literal"}, {}, {"rounds": 100}, {"rounds": 20})
    )
    central = brigand.simulate(algorithm="central", runs=max(runs // 3, 2), seed=1, **options)
    ratios = [default.regret / paper.regret, *(each.regret / central.regret for each in (default, pooled, seldom))]
    eliminating = paper.regret, f"{literal.regret:,.0f} ({literal.best_lost:.0%})", default.regret, *ratios[:2]
    eliminating += f"{default.best_lost:.1%}", max(run["rounds"] for run in default.run_table)
    pooling = central.regret, pooled.regret, ratios[2], pooled.regret_p95 / central.regret_p95, ratios[3]
    return ratios, (label, *eliminating), (label, *pooling)


def print_both(title, results):
    ratios, eliminating, pooling = zip(*results, strict=True)
    of_paper, of_central, pooled, seldom = map(geometric_mean, zip(*ratios, strict=True))
    header = ["Table", "`paper`", "`paper-literal` (best lost)", "`elimination`", "÷ `paper`", "÷ `central`"]
    heading = f"Elimination, {title}: {of_paper:.3f} of `paper`'s regret, and {of_central:.2f} of `central`'s"
    table(heading, [*header, "Best lost", "Most rounds"], eliminating)
    header = ["Table", "`central`", "`pooled`", "÷ `central`", "95th percentiles' ratio", "In 20 rounds, ÷ `central`"]
    table(f"Pooled, {title}: {pooled:.2f} of `central`'s regret, and {seldom:.2f} in 20 rounds", header, pooling)


def on_scenarios(scenarios):
    results = [
        compared(name, runs, arms=scenarios / f"{name}.csv", agents=agents, horizon=horizon)
        for name, (agents, horizon, runs) in SCENARIOS.items()
    ]
    print_both("scenarios", results)
    dpe2 = brigand.simulate(arms=scenarios / "spread-10.csv", algorithm="dpe2", agents=8, runs=200, seed=1)
    table("`dpe2` on spread-10", ["Regret", "Rounds"], [(dpe2.regret, dpe2.rounds)])


def on_others():
    tables = [(label, named(means)) for label, means in other_tables().items()]
    print_both(
        "other tables", [compared(label, 30 if len(arms) > 999 else 150, arms=arms, agents=4) for label, arms in tables]
    )


def fresh_table(number):
    """Votes with a long right tail; arms with one far ahead; an even spread; or rare clicks."""
    rng, arms = np.random.default_rng([14, number]), round(2 * 2500 ** (number / 29))
    normal, shape = rng.standard_normal(arms), ("votes", "outlier", "votes", "even", "votes", "clicks")[number % 6]
    means = {
        "votes": expit(rng.uniform(-1.5, 0) + rng.uniform(0.25, 0.5) * (normal + 0.15 * normal**2)),
        "outlier": expit(-1 + 0.2 * normal + 0.9 * (np.arange(arms) == 0)),
        "even": rng.uniform(0.05, 0.95, arms),
        "clicks": expit(-4.5 + 0.4 * normal),
    }
    return f"{arms:,} arms, {shape}", means[shape]


def bad_runs():
    """With many arms a central sampler's regret hardly varies, so it needs few runs."""

    def row(number):
        label, means = fresh_table(number)
        options = {"arms": named(means), "agents": 1, "horizon": max(400_000, 600 * len(means)), "seed": 1}
        pooled = brigand.simulate(algorithm="pooled", runs=40 if len(means) > 999 else 100, **options)
        central = brigand.simulate(algorithm="central", runs=int(np.clip(2000 / len(means), 4, 60)), **options)
        return label, central.regret, pooled.regret / central.regret, pooled.regret_p95 / central.regret_p95

    header = ["Table", "`central`", "`pooled` ÷ `central`", "95th percentiles' ratio"]
    table("Pooled on 30 tables that it was not tuned on", header, map(row, range(30)))


class UnequalSource(SimulatedSource):
    """Two of four agents are a fifth worse: slower, or less often successful."""

    def __init__(self, definition, rank):
        super().__init__(definition, rank)
        self._worse = rank >= 2

    def pull(self, arms, counts):
        if self._sds is None:
            wins = self._rng.binomial(counts, self._rates[arms] * (0.8 if self._worse else 1))
            return Evidence(1.0 * counts, 1.0 * wins, wins * (counts - wins) / np.maximum(counts, 1))
        batch, factor = super().pull(arms, counts), 1.2 if self._worse else 1
        return Evidence(batch.pulls, factor * batch.total, factor**2 * batch.m2)


def unequal_machines(runs=200):
    names, places = [*map(str, range(24))], np.arange(24)
    latencies = {"goal": "minimize", "horizon": 1000}
    cases = {
        "Latencies 2 apart, sd 10": (ArmsTable(names, [*100 + 2.0 * places], [10] * 24), latencies),
        "Latencies 0.5 apart, sd 10": (ArmsTable(names, [*100 + 0.5 * places], [10] * 24), latencies),
        "Rates 0.02 apart": (ArmsTable(names, [*0.8 - 0.02 * places]), {"horizon": 10_000}),
    }

    def row(label, algorithm):
        arms, options = cases[label]
        chosen = (define("x", Spec(algorithm=algorithm, agents=4, seed=seed, **options), arms) for seed in range(runs))
        estimates = [play(each, UnequalSource).estimator()() for each in chosen]
        right, sure = np.array([(each.leader == 0, each.p_best[each.leader]) for each in estimates]).T
        return label, f"`{algorithm}`", *(f"{x.mean():.1%}" for x in (right, sure, (1 - right) * (sure > 0.95)))

    header = ["Arms", "Algorithm", "Right", "Mean confidence", "Wrong, yet 95% sure"]
    rows = (row(label, algorithm) for label in cases for algorithm in ("elimination", "pooled", "paper"))
    table(f"24 arms on unequal machines, {runs} runs", header, rows)


def figures(scenarios):
    on_others()
    bad_runs()
    unequal_machines()
    if scenarios:
        on_scenarios(scenarios)
