"""Ten times the arms, agents, tasks and experiments, through each command and page: the ratios of time and memory."""

import asyncio
import os
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from unittest import mock

import grpc
import numpy as np

import brigand
from benchmarks.harness import BRIGAND, brigand_server, peak_mb, seconds, table
from brigand.agent.rounds.agent import RoundsAgent
from brigand.agent.sources.base import SimulatedSource
from brigand.common.rpc import channels, methods, status
from brigand.common.rpc.urls import resolve
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Seat


def command(*words):
    """Its seconds and its peak MB."""
    started = time.perf_counter()
    memory = peak_mb([*BRIGAND, *map(str, words)])
    return time.perf_counter() - started, memory


def server_mb(server):
    return int(Path(f"/proc/{server.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) / 1024


def page(data, server, path):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    url = (data / "page.url").read_text().strip()
    direct.open(url + "metrics").read()  # The first visit loads the web libraries.
    return seconds(lambda: direct.open(url + path).read()), server_mb(server)


def write_table(folder, arms, tasks=0):
    wins = np.random.default_rng().integers(100, 600, (max(tasks, 1), arms))
    rows = (f"arm-{arm},{won},1000" + f",task-{task}" * bool(tasks) for (task, arm), won in np.ndenumerate(wins))
    path = Path(folder, "arms.csv")
    path.write_text("\n".join(["arm,successes,trials" + ",task" * bool(tasks), *rows]))
    return path


def by_arms(folder, arms):
    options = ["--arms", write_table(folder, arms), "--horizon", 10**7, "--seed", 1]
    yield "`simulate`", command("simulate", *options, "--runs", 1)
    yield "`simulate`, pooled", command("simulate", *options, "--runs", 1, "--algorithm", "pooled")
    yield "`run --out`", command("run", *options, "--out", Path(folder, "report"))
    with brigand_server() as (data, server):
        at = "--server", data / "admin.url"
        yield "`create`", command("create", "x", *options, "--agents", 1, *at)
        yield "`agent`", command("agent", "x", *at)
        yield "`status NAME`", command("status", "x", *at)
        yield "`report`", command("report", "x", "--out", Path(folder, "report"), *at)
        yield "its page", page(data, server, "experiment?name=x")

        def serve_traffic():
            with brigand.Agent("live", map(str, range(arms)), data / "agent.url") as agent:
                for step in range(100_000):
                    agent.reward(agent.choose(), step % 3 == 0)

        yield "an `Agent`", (seconds(serve_traffic), server_mb(server))
        yield "`arms add`", command("arms", "add", "live", "new", *at)
        yield "`stop`", command("stop", "live", *at)
        yield "`delete`", command("delete", "x", *at)


async def play_fleet(url, agents):
    """Real policies, each on a connection of its own. Two cores cannot hold so many processes."""
    credentials, options = channels.channel_arguments(url)
    connecting = asyncio.Semaphore(50)

    async def play(number):
        def bound(kind, method):
            call = getattr(link, kind)(method.path, method.request.SerializeToString, method.reply.FromString)
            return partial(call, metadata=status.metadata_for(url))

        async with grpc.aio.secure_channel(url.address, credentials, options) as link:
            async with connecting:
                welcome = await bound("unary_unary", methods.JOIN)(JoinRequest(experiment="x", request=number + 1))
                seat = Seat(experiment=welcome.definition.uid, member=welcome.member)
                await (attendance := bound("unary_stream", methods.ATTEND)(seat)).read()
            policy = RoundsAgent(welcome, SimulatedSource(welcome.definition, welcome.rank))
            exchange = bound("stream_stream", methods.EXCHANGE)()
            await exchange.write(policy.open())
            while (directive := await exchange.read()).task != Directive.DONE:
                await exchange.write(policy.follow(directive))
            attendance.cancel()

    await asyncio.gather(*map(play, range(agents)))


def by_agents(folder, agents):
    yield "`simulate`", command("simulate", "--agents", agents, "--runs", 1, "--seed", 1)
    yield "`simulate`, pooled", command("simulate", "--agents", agents, "--runs", 1, "--algorithm", "pooled")
    yield "`run`, with a tenth as many", command("run", "--agents", agents // 10, "--seed", 1)
    with brigand_server() as (data, server), brigand.Client(data / "admin.url") as client:
        client.create("x", agents=agents, seed=1)

        def play():
            asyncio.run(play_fleet(resolve(data / "agent.url"), agents))
            assert sum(client.wait("x").pulls.values()) == agents * 100_000

        yield "the server, for agents on one event loop", (seconds(play), server_mb(server))
        yield "`report`", command("report", "x", "--out", Path(folder, "report"), "--server", data / "admin.url")
        yield "its page", page(data, server, "experiment?name=x")


def by_tasks(folder, tasks):
    options = ["--arms", write_table(folder, 8, tasks), "--horizon", 1000, "--agents", 2, "--family", "f"]
    yield "`simulate`", command("simulate", *options, "--runs", 1)
    yield "`run`", command("run", *options)
    yield "`family import`, of 100 times as many", command("family", "import", "g", write_table(folder, 8, 100 * tasks))
    yield "`family show`", command("family", "show", "g")


def by_experiments(folder, experiments):
    with brigand_server() as (data, server), brigand.Client(data / "admin.url") as client:

        def create_all():
            with ThreadPoolExecutor(16) as pool:
                list(pool.map(lambda number: client.create(f"x-{number}", arms=["a", "b"]), range(experiments)))

        yield "creating them", (seconds(create_all), server_mb(server))
        yield "`status`", command("status", "--server", data / "admin.url")
        yield "`status NAME`", command("status", "x-1", "--server", data / "admin.url")
        yield "the list page", page(data, server, "")
        yield "`backup`", command("backup", "--data", data, Path(folder, "copy"))


def measured(steps, size):
    with tempfile.TemporaryDirectory() as folder, mock.patch.dict(os.environ, BRIGAND_HOME=folder):
        return dict(steps(folder, size))


def rows():
    for steps, size in ((by_arms, 10_000), (by_agents, 200), (by_tasks, 50), (by_experiments, 10_000)):
        small, large = measured(steps, size), measured(steps, 10 * size)
        for label, (took, memory) in large.items():
            what = f"{10 * size:,} {steps.__name__.removeprefix('by_')}"
            yield what, label, took, f"{took / small[label][0]:.1f}×", memory, f"{memory / small[label][1]:.1f}×"


def figures():
    table("Against a tenth of the size", ["Size", "Through", "Seconds", "Ratio", "Peak MB", "Ratio"], rows())
