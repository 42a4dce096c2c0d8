"""Regret on arms that change, through `Agent` on a clock of its own, beside samplers that forget."""

import csv
import multiprocessing
import random
import time

import joblib
import numpy as np

import brigand
from benchmarks import peers
from benchmarks.harness import brigand_server, table

# Each file's seconds, and its decisions a second.
FILES = {
    "outage-4": (48 * 3600, 5),
    "sleeper-5": (48 * 3600, 5),
    "fatigue-6": (72 * 3600, 5),
    "steady-10": (48 * 3600, 5),
    "airlines-10": (52 * 7 * 86_400, 0.025),
}
HALF_LIVES = np.array([1e3, 3e3, 1e4, 3e4, 1e5, 3e5, np.inf])
# The runs of each file, and of each made-up scenario. river, which is slow and far behind, has one.
RUNS, OTHER_RUNS = 5, 2


def read(folder, name):
    """A scenario is a list of (decisions, the arms' means during them), and the decisions a second."""
    with (folder / "changing" / f"{name}.csv").open() as file:
        rows = list(csv.DictReader(file))
    means, starts, (seconds, rate) = {}, {}, FILES[name]
    for row in rows:
        means[row["arm"]] = float(row["mean"])
        starts[float(row["second"])] = np.array(list(means.values()))
    lengths = (np.diff([*starts, seconds]) * rate).round().astype(int).tolist()
    return list(zip(lengths, starts.values(), strict=True)), rate


def made_up(seed):
    rng = np.random.default_rng([1, seed])
    walk = -1.5 + rng.normal(0, 0.3, 6) + rng.normal(0, 0.05, (144, 6)).cumsum(axis=0)
    swing = 0.05 + 0.04 * np.sin(2 * np.pi * np.arange(288) / 144)
    return {
        "flapping": [(9000, np.array([(0.99, 0.6)[turn % 2], 0.95, 0.9])) for turn in range(24)],
        "random walks": [(3000, means) for means in 1 / (1 + np.exp(-walk))],
        "20 arms reshuffled": [(108_000, rng.permutation(np.linspace(0.05, 0.3, 20))) for _ in range(4)],
        "a daily swing": [(3000, level * np.linspace(0.9, 1.3, 5)) for level in swing],
        "steady, far apart": [(1_000_000, np.linspace(0.1, 0.5, 5))],
    }


class OnAClock:
    def __init__(self, arms, rate, seed):
        self.now, self.step = 1.8e9, 1 / rate
        self.agent = brigand.Agent("changing", range(arms), seed=seed, clock=lambda: self.now)

    def choose(self):
        self.now += self.step
        self.decision = self.agent.choose()
        return self.decision.arm

    def reward(self, arm, reward):
        self.agent.reward(self.decision, reward)


def regret(policy, stretches, seed):
    rng, total = np.random.default_rng(seed), 0.0
    for decisions, means in stretches:
        rates, best = means.tolist(), means.max()
        for luck in rng.random(decisions).tolist():
            arm = policy.choose()
            policy.reward(arm, luck < rates[arm])
            total += best - rates[arm]
    return total


def forgetting(stretches, seed, batch=20):
    """Thompson sampling whose counts decay, at each half-life."""
    rng, arms = np.random.default_rng(seed), len(stretches[0][1])
    counts, total = np.zeros((2, len(HALF_LIVES), arms)), np.zeros(len(HALF_LIVES))
    for decisions, means in stretches:
        for _ in range(round(decisions / batch)):
            pulls = (rng.beta(*counts + 1, (batch, *counts.shape[1:])).argmax(axis=2)[..., None] == range(arms)).sum(0)
            wins = rng.binomial(pulls, means)
            counts = counts * 0.5 ** (batch / HALF_LIVES[:, None]) + [wins, pulls - wins]
            total += pulls @ (means.max() - means)
    return total


def one_run(stretches, rate, seed):
    return regret(OnAClock(len(stretches[0][1]), rate, seed), stretches, seed), *forgetting(stretches, seed)


def rows(scenarios, rivals=()):
    for name, runs in scenarios.items():
        found = np.array(joblib.Parallel(-1)(joblib.delayed(one_run)(*run, seed) for seed, run in enumerate(runs)))
        (ours, *forgetful), stretches = found.mean(axis=0).tolist(), runs[0][0]
        theirs = [regret(rival(len(stretches[0][1])), stretches, 0) for rival in rivals]
        spread = f"{found[:, 0].min():,.0f} to {found[:, 0].max():,.0f}"
        yield name, ours, spread, min(forgetful), f"**{ours / min(forgetful):.2f}×**", forgetful[-1], *theirs


# Each phase's rate for the leader, and each of the three workers' calls and pause. The second is 5 calls a second.
PHASES = (0.99, 10_000, 0.0002), (0.0, 30, 0.6), (0.0, 10_000, 0.0002), (0.99, 2000, 0.002)


def work(url, name, together, chosen):
    with brigand.Agent(name, ["leader", "b", "c"], url) as agent:
        for phase, (rate, calls, pause) in enumerate(PHASES):
            together.wait()
            leader = []
            for _ in range(calls):
                time.sleep(pause * random.uniform(0.5, 1.5))
                decision = agent.choose()
                agent.reward(decision, random.random() < {"leader": rate, "b": 0.97, "c": 0.95}[decision.arm])
                leader.append(decision.arm == "leader")
            chosen.put((phase, leader))


def outage_on_processes(runs=3):
    spawning = multiprocessing.get_context("spawn")
    with brigand_server() as (data, _):
        for run in range(runs):
            arguments = data / "agent.url", f"outage-{run}", spawning.Barrier(3), (chosen := spawning.Queue())
            workers = [spawning.Process(target=work, args=arguments) for _ in range(3)]
            for worker in workers:
                worker.start()
            reports = [chosen.get() for _ in range(3 * len(PHASES))]
            for worker in workers:
                worker.join()
            broken, back = (np.array([leader for phase, leader in reports if phase == wanted]) for wanted in (1, 3))
            most = np.flatnonzero(back.reshape(3, -1, 20).mean(axis=(0, 2)) > 0.5)
            yield int(broken.sum()), f"{(most[0] + 1) * 60 / 5 / 60:.1f}" if len(most) else "over 20"


def figures(scenarios):
    header = ["Scenario", "brigand", "Its range", "Best forgetting", "Ratio", "Never forgetting"]
    if scenarios:
        files = {name: [read(scenarios, name)] * RUNS for name in FILES}
        found = rows(files, [peers.RiverRolling, peers.RiverDecaying])
        table(f"Regret on arms that change, {RUNS} runs", [*header, "river, rolling", "river, decaying"], found)
    others = {name: [(made_up(seed)[name], 5) for seed in range(OTHER_RUNS)] for name in made_up(0)}
    table(f"Regret on other kinds of change, {OTHER_RUNS} runs", header, rows(others))
    header = ["Calls to the broken leader", "Minutes' traffic until it has most again"]
    table("Three workers and a server, 5 calls a second", header, outage_on_processes())
