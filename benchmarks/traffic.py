"""Live traffic: how often it is sure and wrong, late clicks, lift, and real Agents beside the simulator and Redis."""

import multiprocessing
import random
import time

import joblib
import numpy as np

import brigand
from benchmarks import peers
from benchmarks.harness import brigand_server, redis_server, table
from tests.traffic import cases
from tests.traffic.replay import DAY, Replay


def false_winner(seed, per_second):
    """Whether six equal arms ever reach p_best 0.95, looked at every ten minutes for six hours; and at the end."""
    replay, sure = Replay(6, seed), []
    start = replay.rng.uniform(0, DAY)
    for step in range(1, 181):
        rate = 0.02 * (1 + 0.3 * np.sin(2 * np.pi * (start + replay.seconds) / DAY))
        replay.step(120, (None, 120 * per_second, replay.clicks([rate] * 6)))
        if step % 5 == 0:
            sure.append(replay.result().confidence >= 0.95)
    return any(sure), sure[-1]


def late_clicks(seed, per_second, wait_out):
    """An hour's regret, with a 30-minute window and clicks 3 minutes late on average."""
    replay, rates = Replay(6, seed, reward_window=None if wait_out else 1800), np.linspace(0.015, 0.03, 6)

    def clicks(arms):
        clicked, late = replay.clicks(rates)(arms), replay.rng.exponential(180, len(arms))
        return (clicked, 1800) if wait_out else (np.where(clicked & (late <= 1800), 1, np.nan), late)

    return sum((rates.max() - rates[replay.step(15, (None, 15 * per_second, clicks))[0]]).sum() for _ in range(240))


def calibration_rows(runs):
    for case in cases.CASES.values():
        wrong, nearly, held, share, *_ = over_seeds(lambda seed, case=case: cases.judged(case, seed), runs)
        yield case.__doc__, *(f"{figure:.1%}" for figure in (wrong, nearly, held, share))


def over_seeds(function, runs, *arguments):
    return np.mean(joblib.Parallel(-1)(joblib.delayed(function)(seed, *arguments) for seed in range(runs)), axis=0)


RATES = {f"arm-{arm}": rate for arm, rate in enumerate(np.linspace(0.1, 0.5, 20).tolist())}
PROCESSES, PER_SECOND, SECONDS, AT_ONCE = 8, 200, 15, 6


def serve_traffic(url, names, together):
    """One of the 8 processes. It serves several experiments side by side, each at 200 decisions a second."""
    agents = [brigand.Agent(name, RATES, url) for name in names]
    together.wait()
    started = time.perf_counter()
    for step in range(PER_SECOND * SECONDS):
        time.sleep(max(started + step / PER_SECOND - time.perf_counter(), 0))
        for agent in agents:
            decision = agent.choose()
            agent.reward(decision, random.random() < RATES[decision.arm])


def live_results(batches):
    spawning = multiprocessing.get_context("spawn")
    with brigand_server() as (data, _), brigand.Client(data / "agent.url") as client:
        for batch in range(batches):
            names = [f"live-{batch}-{number}" for number in range(AT_ONCE)]
            arguments = data / "agent.url", names, spawning.Barrier(PROCESSES)
            workers = [spawning.Process(target=serve_traffic, args=arguments) for _ in range(PROCESSES)]
            for worker in workers:
                worker.start()
            for worker in workers:
                worker.join()
            for result in map(client.status, names):
                assert sum(result.pulls.values()) == PROCESSES * PER_SECOND * SECONDS
                yield sum(pulls * (0.5 - RATES[arm]) for arm, pulls in result.pulls.items()), result.messages


def redis_regret(redis, batch):
    fleet, rates, regret = [peers.RedisBatched(20, redis, batch) for _ in range(PROCESSES)], list(RATES.values()), 0.0
    for peer in fleet * (PER_SECOND * SECONDS):
        peer.reward(arm := peer.choose(), random.random() < rates[arm])
        regret += 0.5 - rates[arm]
    return regret


def live_rows():
    regrets, syncs = np.array(list(live_results(batches=8))).T
    options = {"agents": PROCESSES, "horizon": PER_SECOND * SECONDS, "runs": 300, "seed": 1}
    simulated = brigand.simulate(arms=RATES, algorithm="pooled", **options).regret
    with redis_server() as redis:
        batch = round(PROCESSES * PER_SECOND * SECONDS / syncs.mean())
        batched = float(np.mean([redis_regret(redis, batch) for _ in range(60)]))
    live = f"{regrets.mean():.0f} ±{2 * regrets.std() / len(regrets) ** 0.5:.0f}"
    yield live, simulated, f"**{regrets.mean() / simulated:.2f}×**", float(syncs.mean()), batched


def figures(scenarios):
    rows = ((rate, *(f"{share:.1%}" for share in over_seeds(false_winner, 300, rate))) for rate in (10, 200))
    table("Six equal arms, 300 runs: `p_best` reaches 0.95", ["Views a second", "At any look", "At the end"], rows)
    regrets = {rate: [float(over_seeds(late_clicks, 60, rate, wait)) for wait in (False, True)] for rate in (20, 200)}
    rows = ((rate, ours, waiting, f"{ours / waiting:.2f}×") for rate, (ours, waiting) in regrets.items())
    table("An hour's regret with late clicks", ["Views a second", "brigand", "Waiting the window out", "Ratio"], rows)
    header = ["Case", "A wrong arm at 0.99", "At 0.95", "Intervals that held", "The best arm's late share"]
    table("Looked at throughout, 100 runs", header, calibration_rows(100))
    header = ["Mean estimate", "Held at the end", "Held at every look", "All traffic: error", "Held"]
    table(
        "A true lift of 20% under a daily swing, 500 runs",
        header,
        [map("{:.1%}".format, over_seeds(cases.lifted, 500))],
    )
    header = ["Live regret", "Simulated", "Ratio", "Syncs", "Batched Redis with as many"]
    table("8 processes at 200 decisions a second for 15 s, 20 arms", header, live_rows())
