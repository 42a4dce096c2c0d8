"""Live traffic: a daily swing and late clicks on a simulated clock, and real Agents beside the simulator and Redis."""

import multiprocessing
import random
import time
from collections import defaultdict

import joblib
import numpy as np

import brigand
from benchmarks import peers
from benchmarks.harness import brigand_server, redis_server, table
from brigand.agent.live.learner import Learner
from brigand.common.live.timeline import TICK_S, Tally, arm_keys
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Evidence
from brigand.common.stats.packing import unpack_evidence
from brigand.proto.live_pb2 import Delta, Terms
from brigand.server.coordinators.live import LiveCoordinator
from brigand.server.summary import summarizer

MIDNIGHT = 1.8e9 // 86_400 * 86_400


class Fleet:
    """The real coordinator and learner, with a step's traffic as one delta."""

    def __init__(self, arms, window=None):
        names = [f"arm-{arm}" for arm in range(arms)]
        definition = define("x", Spec(live=True, reward_window=window), ArmsTable(names))
        self.server, self.learner = LiveCoordinator(definition, {}, MIDNIGHT), Learner(Terms(definition=definition))
        self.server.register(1, "", MIDNIGHT)
        self.keys, self.number = arm_keys(names).tobytes(), 0

    def decide(self, count, rng):
        return rng.multinomial(count, self.learner.shares(None)[1]).astype(float)

    def report(self, now, *entries):
        """Each entry is the time of some decisions, their counts, how many rewards they got, and the clicks."""
        self.number += 1
        delta = Delta(agent=1, number=self.number)
        for decided, decisions, rewards, clicks in entries:
            tally = Tally(decisions, Evidence(rewards, clicks, clicks * (rewards - clicks) / np.maximum(rewards, 1)))
            delta.buckets.add(tick=int(decided // TICK_S), arms=self.keys, table=tally.packed())
        self.learner.take_view(unpack_evidence(self.server.sync(delta, now).evidence), now)


def false_winner(seed, per_second):
    """Whether six equal arms ever reach p_best 0.95, looked at every ten minutes for six hours; and at the end."""
    rng, fleet, sure = np.random.default_rng(seed), Fleet(6), []
    start = MIDNIGHT + rng.uniform(0, 86_400)
    for step in range(1, 181):
        now = start + 120 * step
        shown = fleet.decide(120 * per_second, rng)
        clicks = rng.binomial(shown.astype(int), 0.02 * (1 + 0.3 * np.sin(2 * np.pi * now / 86_400)))
        fleet.report(now, (now, shown, shown, clicks.astype(float)))
        if step % 5 == 0:
            sure.append(max(summarizer(fleet.server, now)().p_best.values()) >= 0.95)
    return any(sure), sure[-1]


def late_clicks(seed, per_second, wait_out):
    """An hour's regret, with a 30-minute window and clicks 3 minutes late on average."""
    rng, rates, step_s = np.random.default_rng(seed), np.linspace(0.015, 0.03, 6), 15
    fleet, due, regret, nothing = Fleet(6, None if wait_out else 1800), defaultdict(list), 0.0, np.zeros(6)
    start = MIDNIGHT + rng.uniform(0, 86_400)
    for step in range(3600 // step_s):
        now, shown = start + step * step_s, fleet.decide(step_s * per_second, rng)
        clicks = rng.binomial(shown.astype(int), rates)
        regret += shown @ (rates.max() - rates)
        if wait_out:
            due[step + 1800 // step_s].append((now, shown, shown, clicks.astype(float)))
        else:
            due[step].append((now, shown, nothing, nothing))
            clicked, late = np.arange(6).repeat(clicks), (rng.exponential(180, clicks.sum()) / step_s).round()
            for delay in np.unique(late[late <= 1800 // step_s]):
                arrived = np.bincount(clicked[late == delay], minlength=6).astype(float)
                due[step + int(delay)].append((now, nothing, arrived, arrived))
        fleet.report(now, *due.pop(step, []))
    return regret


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
    header = ["Live regret", "Simulated", "Ratio", "Syncs", "Batched Redis with as many"]
    table("8 processes at 200 decisions a second for 15 s, 20 arms", header, live_rows())
