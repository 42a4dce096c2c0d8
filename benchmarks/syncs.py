"""Syncs a second from 1,000 agents, each on its own connection with one delta in flight, beside an empty handler."""

import asyncio
import itertools
import random
import resource
import time
from contextlib import asynccontextmanager
from pathlib import Path

import grpc
import numpy as np

import brigand
from benchmarks.harness import brigand_server, fresh_arms, process, table
from benchmarks.rounds import BARE
from brigand.agent.live.sync.link import LONGEST_PAUSE_S
from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.observations import Decisions, Observations, Rewards
from brigand.common.rpc import channels, status
from brigand.common.rpc.live_methods import SYNC
from brigand.common.rpc.urls import resolve
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import Delta, RegisterRequest, SyncReply, SyncRequest, Update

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


def usual_tally(names):
    """200 decisions and rewards on five arms, as in a second of a settled experiment."""
    model = ContextualModel(define("syncs", Spec(live=True), ArmsTable(names[:5])))
    now, slots, ones = np.full(200, time.time()), np.arange(200) % 5, np.ones(200)
    drawn = now, slots, ones / 5, 0 * slots
    rewards = Rewards(*drawn, now, 1.0 * (np.arange(200) % 4 == 0))
    return model.encode(model.tally(Observations(Decisions(*drawn, ones), rewards)))[0]


async def syncing_process(link, metadata, tally, agents):
    """A function that syncs so many Agents once, and returns the size of the reply."""
    stream = link.stream_stream(SYNC.path, SyncRequest.SerializeToString, SyncReply.FromString)(metadata=metadata)
    await stream.write(SyncRequest(updates=[Update(register=RegisterRequest(seed=Definition(name="syncs")))] * agents))
    answers = (await stream.read()).answers
    request = SyncRequest(
        updates=[Update(registration=each.registration, delta=Delta(tally=tally)) for each in answers]
    )
    for update in request.updates:
        update.known.SetInParent()

    async def sync():
        for update in request.updates:
            update.delta.number += 1
        await stream.write(request)
        reply = await stream.read()
        for update, answer in zip(request.updates, reply.answers, strict=True):
            assert not answer.status, answer.error
            update.known.CopyFrom(answer.view.revisions)
        return reply.ByteSize()

    return sync


@asynccontextmanager
async def fleet(arms, processes, agents_each=1):
    with brigand_server() as (data, server), brigand.Client(data / "agent.url") as client:
        names, url = list(fresh_arms(arms)), resolve(data / "agent.url")
        client.create("syncs", arms=names, algorithm="pooled")
        tally, metadata = usual_tally(names), status.metadata_for(url)
        credentials, options = channels.channel_arguments(url)
        links, syncs = [grpc.aio.secure_channel(url.address, credentials, options) for _ in range(processes)], []
        for start in range(0, processes, 100):
            some = links[start : start + 100]
            syncs += await asyncio.gather(*(syncing_process(link, metadata, tally, agents_each) for link in some))
        yield server, syncs
        await asyncio.gather(*(link.close() for link in links))


async def real_handler(arms):
    async with fleet(arms, AGENTS) as (server, syncs):
        return await rate(server, syncs)


async def large_fleet(arms, processes, agents_each):
    """Each process syncs, and then pauses for a second, as an Agent does."""
    periods, sizes = [], []

    async def keep_syncing(sync):
        await asyncio.sleep(random.random())
        await sync()
        await sync()
        heard_at = time.perf_counter()
        # A fleet that is slow to join still gets one period each.
        until = max(ends_at, heard_at + LONGEST_PAUSE_S)
        while time.perf_counter() < until:
            await asyncio.sleep(LONGEST_PAUSE_S)
            sizes.append(await sync() / agents_each)
            periods.append(time.perf_counter() - heard_at)
            heard_at += periods[-1]

    async with fleet(arms, processes, agents_each) as (_, syncs):
        ends_at = time.perf_counter() + 2 * SECONDS
        await asyncio.gather(*map(keep_syncing, syncs))
    return arms, processes * agents_each, processes, *np.percentile(periods, [50, 99]), float(np.mean(sizes))


async def rows():
    floors = [(await empty_handler(agent))[0] for agent in (empty_call, empty_turn)]
    measured = [(arms, *await real_handler(arms)) for arms in (10, 1000)]
    return [(arms, ours, cpu, *floors, *(f"{ours / floor:.2f}×" for floor in floors)) for arms, ours, cpu in measured]


def figures():
    header = ["Arms", "brigand", "Server's CPU µs each", "Empty handler", "Empty, on a stream", "÷ handler", "÷ stream"]
    table("Syncs a second, 1,000 agents", header, asyncio.run(rows()))
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    header = ["Arms", "Agents", "Connections", "Seconds between views", "99th percentile", "Bytes in a view"]
    sizes = [(10, 10_000, 1), (10_000, 1_000, 10)]
    table("A large fleet", header, [asyncio.run(large_fleet(*size)) for size in sizes])
