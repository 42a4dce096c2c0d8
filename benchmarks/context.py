"""Contexts: errors and regret through one Agent, and through eight connected processes."""

import csv
import itertools
import multiprocessing
import random
import time
from collections import defaultdict

import joblib
import numpy as np

from benchmarks.harness import brigand_server, table
from brigand import Agent

# The share of wrong guesses of LinUCB, on standardized features and with the better of two settings.
LINUCB = {"satellite": 0.189, "shuttle": 0.062, "letters": 0.375}
RUNS, ROUTES_DECISIONS, FLEET = 8, 100_000, 8
NAMES = (f"bench-{number}" for number in itertools.count())


def labelled(path):
    """The arms, and for each decision its context, its eligible arms and their means."""
    with path.open() as file:
        rows = [(row.pop("label"), {name: float(x) for name, x in row.items()}) for row in csv.DictReader(file)]
    arms = sorted({label for label, _ in rows})
    means = {label: {arm: float(arm == label) for arm in arms} for label in arms}
    return arms, [(context, None, means[label]) for label, context in rows]


def routes(path, seed):
    means, weights = defaultdict(dict), {}
    with path.open() as file:
        for row in csv.DictReader(file):
            kind = tuple((name, row[name]) for name in ("origin", "dest", "daypart"))
            means[kind][row["arm"]], weights[kind] = float(row["mean"]), float(row["weight"])
    kinds = [(dict(kind), list(means[kind]), means[kind]) for kind in means]
    arms = sorted({arm for each in means.values() for arm in each})
    return arms, random.Random(seed).choices(kinds, list(weights.values()), k=ROUTES_DECISIONS)


def scenario(folder, name, seed):
    path = folder / "contexts" / f"{name}.csv"
    return routes(path, seed) if name == "routes" else labelled(path)


def regret(agent, visits, seed, after_each=lambda: None):
    luck, total = random.Random(f"luck {seed}").random, 0.0
    for context, among, means in visits:
        decision = agent.choose(among, context)
        agent.reward(decision, luck() < means[decision.arm])
        total += max(means.values()) - means[decision.arm]
        after_each()
    return total


def alone(folder, name, seed):
    arms, visits = scenario(folder, name, seed)
    return regret(Agent("x", arms, seed=seed), visits, seed)


def worker(url, experiment, folder, name, seed, number, start, per_second):
    """One process's share of the visitors, at a steady pace."""
    arms, visits = scenario(folder, name, seed)
    with Agent(experiment, arms, url) as agent:
        start.wait()
        due = itertools.count(time.monotonic(), FLEET / per_second)

        def pace():
            if (early := next(due) - time.monotonic()) > 0.002:
                time.sleep(early)

        return regret(agent, visits[number::FLEET], (seed, number), pace)


def fleet(url, folder, name, seed, per_second):
    spawn, experiment = multiprocessing.get_context("spawn"), next(NAMES)
    with spawn.Manager() as manager, spawn.Pool(FLEET) as pool:
        start = manager.Barrier(FLEET)
        return sum(
            pool.starmap(worker, [(url, experiment, folder, name, seed, n, start, per_second) for n in range(FLEET)], 1)
        )


def learning(folder, url):
    for name, per_second in ("satellite", 200), ("shuttle", 500), ("letters", 500), ("routes", 2_000):
        one = float(np.mean(joblib.Parallel(-1)(joblib.delayed(alone)(folder, name, seed) for seed in range(RUNS))))
        many, count = fleet(url, folder, name, 0, per_second), len(scenario(folder, name, 0)[1])
        yield (
            name,
            one,
            f"{one / count / LINUCB[name]:.2f}×" if name in LINUCB else "",
            f"{many / one:.2f}×",
            per_second,
        )


def figures(scenarios):
    with brigand_server() as (data, _):
        header = ["Scenario", "Regret", "Errors ÷ LinUCB's", f"{FLEET} processes ÷ one", "Their decisions a second"]
        table(f"Contexts, one Agent, mean of {RUNS} runs", header, learning(scenarios, data / "agent.url"))
