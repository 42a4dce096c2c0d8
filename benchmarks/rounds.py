"""A stage-2 round on agent processes, with TLS and storage on, beside a bare barrier. Its time is one agent's from one
report to the next, so it includes the pulls and the sampling."""

import sys
import threading
import time
import urllib.request
from contextlib import ExitStack, closing, suppress

import numpy as np

import brigand
from benchmarks.harness import brigand_server, process, table
from brigand.lab.worker_pool import LocalWorkerPool

BARE = [sys.executable, "-m", "benchmarks.bare"]


class TimedWorker(brigand.Worker):
    def _exchange(self, connection, report):
        SENT.append(time.perf_counter())
        return super()._exchange(connection, report)


SENT, NAMES = [], []


def bare_ms(agents, how):
    with ExitStack() as stack:
        port = stack.enter_context(process([*BARE, "server", agents])).stdout.readline().strip()
        clients = [stack.enter_context(process([*BARE, how, port])) for _ in range(agents)]
        return float(np.median([float(client.stdout.readline()) for client in clients]))


def round_ms(url, agents, experiments=8):
    """The median max-sample round. Equal arms keep every agent in such rounds to the end."""
    times = []
    with brigand.Client(url) as client, closing(LocalWorkerPool(agents - 1)) as worker_pool:
        for _ in range(experiments):
            NAMES.append(name := f"rounds-{len(NAMES)}")
            client.create(name, arms={f"arm-{n}": 0.5 for n in range(10 * agents)}, agents=agents, horizon=10**12)
            worker_pool.assign(brigand.Worker(name, url))
            SENT.clear()
            TimedWorker(name, url).run()
            rows = client.wait(name, details=True).round_table
            sampled = [number for number, row in enumerate(rows[:-1]) if row["kind"] == "max-sample"]
            times += [1000 * (SENT[number + 1] - SENT[number]) for number in sampled]
    return float(np.median(times))


def rows(url):
    for agents in (8, 32, 64):
        # The machine's speed wanders, so the three take turns.
        turns = [(round_ms(url, agents), bare_ms(agents, "call"), bare_ms(agents, "stream")) for _ in range(3)]
        ours, *floors = np.median(turns, axis=0).tolist()
        yield agents, ours, *floors, *(f"{ours / floor:.2f}×" for floor in floors)


def watching(page_url, done):
    """Asks for the running experiment's page as an open tab does, but four times as often."""
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    while not done.wait(0.5):
        with suppress(urllib.error.HTTPError):
            direct.open(f"{page_url}experiment?name={NAMES[-1]}").read()


def page_rows(data):
    url, page_url, turns = str(data / "agent.url"), (data / "page.url").read_text().strip(), []
    for _ in range(7):
        unwatched, done = round_ms(url, 8, experiments=40), threading.Event()
        threading.Thread(target=watching, args=(page_url, done)).start()
        turns.append((unwatched, round_ms(url, 8, experiments=40)))
        done.set()
    unwatched, watched = np.median(turns, axis=0).tolist()
    yield unwatched, watched, f"{watched / unwatched:.2f}×"


def figures():
    with brigand_server() as (data, _):
        header = ["Agents", "brigand", "Bare barrier", "Bare, on a stream", "÷ barrier", "÷ stream"]
        table("ms for a stage-2 round", header, rows(str(data / "agent.url")))
        table("ms for a round of 8 agents, with a live page open", ["Closed", "Open", "Ratio"], page_rows(data))
