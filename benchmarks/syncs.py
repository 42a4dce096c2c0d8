"""Syncs a second from 1,000 agents, each on its own connection with one delta in flight, beside an empty handler."""

import asyncio
import itertools
import time
from pathlib import Path

import grpc
import numpy as np

import brigand
from benchmarks.harness import brigand_server, fresh_arms, process, table
from benchmarks.rounds import BARE
from brigand.common.live.timeline import TICK_S, arm_keys
from brigand.common.rpc import channels, methods, status
from brigand.common.rpc.urls import resolve
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import Delta, RegisterRequest, Registration, View

AGENTS, SECONDS = 1000, 8


def cpu_s(server):
    fields = Path(f"/proc/{server.pid}/stat").read_text().rpartition(")")[2].split()
    return (int(fields[11]) + int(fields[12])) / 100


async def rate(server, agents):
    """Calls a second, and the server's CPU µs for each. Each agent is a function that makes one call."""
    await asyncio.gather(*(call() for call in agents))
    done, used, until = itertools.count(), cpu_s(server), time.perf_counter() + SECONDS

    async def keep_calling(call):
        while time.perf_counter() < until:
            await call()
            next(done)

    await asyncio.gather(*map(keep_calling, agents))
    calls = next(done)
    return calls / (time.perf_counter() - until + SECONDS), 1e6 * (cpu_s(server) - used) / calls


def empty_call(link):
    call = link.unary_unary("/bare/empty")
    return lambda: call(bytes(300), wait_for_ready=True)


def empty_turn(link):
    stream = link.stream_stream("/bare/empty-stream")(wait_for_ready=True)

    async def turn():
        await stream.write(bytes(300))
        await stream.read()

    return turn


async def empty_handler(agent):
    with process([*BARE, "server", 1]) as server:
        address = f"127.0.0.1:{server.stdout.readline().strip()}"
        links = [grpc.aio.insecure_channel(address, channels.CLIENT_OPTIONS) for _ in range(AGENTS)]
        measured = await rate(server, list(map(agent, links)))
        await asyncio.gather(*(link.close() for link in links))
        return measured


async def syncing_agent(link, metadata, names):
    """Each delta has 200 decisions and rewards on five arms, as a second of a settled experiment does."""
    request = RegisterRequest(seed=Definition(name="syncs")).SerializeToString()
    known = await link.unary_unary(methods.REGISTER.path, None, Registration.FromString)(request, metadata=metadata)
    delta = Delta(experiment=known.experiment, agent=known.agent)
    rows = np.repeat([40.0, 40, 10, 7.5], 5)
    delta.buckets.add(tick=int(time.time() // TICK_S), arms=arm_keys(names[:5]).tobytes(), table=rows.tobytes())
    stream = link.stream_stream(methods.SYNC.path, Delta.SerializeToString, View.FromString)(metadata=metadata)

    async def sync():
        delta.number += 1
        await stream.write(delta)
        view = await stream.read()
        delta.terms_revision, delta.evidence_revision = view.terms_revision, view.evidence_revision

    return sync


async def real_handler(arms):
    with brigand_server() as (data, server), brigand.Client(data / "agent.url") as client:
        names, url = list(fresh_arms(arms)), resolve(data / "agent.url")
        client.create("syncs", arms=names, algorithm="pooled")
        credentials, options = channels.channel_arguments(url)
        links = [grpc.aio.secure_channel(url.address, credentials, options) for _ in range(AGENTS)]
        measured = await rate(server, [await syncing_agent(link, status.metadata_for(url), names) for link in links])
        await asyncio.gather(*(link.close() for link in links))
        return measured


async def rows():
    floors = [(await empty_handler(agent))[0] for agent in (empty_call, empty_turn)]
    measured = [(arms, *await real_handler(arms)) for arms in (10, 1000)]
    return [(arms, ours, cpu, *floors, *(f"{ours / floor:.2f}×" for floor in floors)) for arms, ours, cpu in measured]


def figures():
    header = ["Arms", "brigand", "Server's CPU µs each", "Empty handler", "Empty, on a stream", "÷ handler", "÷ stream"]
    table("Syncs a second, 1,000 agents", header, asyncio.run(rows()))
