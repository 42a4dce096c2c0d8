"""A stage-2 round on agent processes, with TLS and storage on, beside a bare barrier. Its time is one agent's from one
report to the next, so it includes the pulls and the sampling."""

import sys
import time
from contextlib import ExitStack, closing

import numpy as np

import brigand
from benchmarks.harness import brigand_server, process, table
from brigand.lab.crew import LocalCrew

BARE = [sys.executable, "-m", "benchmarks.bare"]


class TimedWorker(brigand.Worker):
    def _exchange(self, connection, report):
        SENT.append(time.perf_counter())
        return super()._exchange(connection, report)


SENT = []


def bare_ms(agents):
    with ExitStack() as stack:
        port = stack.enter_context(process([*BARE, "server", agents])).stdout.readline().strip()
        clients = [stack.enter_context(process([*BARE, "client", port])) for _ in range(agents)]
        return float(np.median([float(client.stdout.readline()) for client in clients]))


def round_ms(url, agents, experiments=5, meanwhile=None):
    """The median max-sample round and its `latency_ms`. Equal arms keep every agent in such rounds to the end."""
    times, latencies = [], []
    with brigand.Client(url) as client, closing(LocalCrew(agents - 1)) as crew:
        for _ in range(experiments):
            name = f"rounds-{time.time_ns()}"
            client.create(name, arms={f"arm-{n}": 0.5 for n in range(10 * agents)}, agents=agents, horizon=10**12)
            crew.assign(brigand.Worker(name, url))
            SENT.clear()
            TimedWorker(name, url).run()
            rows = client.wait(name, details=True).round_table
            sampled = [number for number, row in enumerate(rows[:-1]) if row["kind"] == "max-sample"]
            times += [1000 * (SENT[number + 1] - SENT[number]) for number in sampled]
            latencies += [rows[number]["latency_ms_p50"] for number in sampled]
    return float(np.median(times)), float(np.median(latencies))


def rows(url):
    for agents in (8, 32, 64):
        (ours, latency), floor = round_ms(url, agents, experiments=15), bare_ms(agents)
        yield agents, ours, latency, floor, f"**{ours / floor:.2f}×**"


def figures():
    with brigand_server() as (data, _):
        header = ["Agents", "brigand", "Its `latency_ms`", "Bare barrier", "Ratio"]
        table("ms for a stage-2 round", header, rows(str(data / "agent.url")))
