"""`brigand.simulate` beside a step-by-step NumPy loop: 100 arms, 8 agents, 100,000 pulls each."""

import random
import time

import brigand
from benchmarks.harness import fresh_arms, seconds, table
from benchmarks.peers import NumpyLoop


def rows():
    arms = fresh_arms(100)
    peer, rates, started = NumpyLoop(100), list(arms.values()), time.perf_counter()
    for _ in range(8 * 100_000):
        peer.reward(arm := peer.choose(), random.random() < rates[arm])
    loop = time.perf_counter() - started
    brigand.simulate(runs=1)

    for algorithm in ("elimination", "pooled"):

        def simulate(runs, horizon=100_000, algorithm=algorithm):
            return seconds(
                lambda: brigand.simulate(arms=arms, algorithm=algorithm, agents=8, horizon=horizon, runs=runs)
            )

        alone, longer = (sum(simulate(1, horizon) for _ in range(40)) / 40 for horizon in (100_000, 1_000_000))
        shared = simulate(400) / 400
        yield algorithm, 1000 * alone, 1000 * shared, 1000 * loop, f"**{loop / alone:.0f}×**", f"{longer / alone:.2f}×"


def figures():
    header = ["Algorithm", "On one core", "On all cores", "NumPy loop", "Loop ÷ one core", "At 10 times the horizon"]
    table("ms for a simulated run", header, rows())
