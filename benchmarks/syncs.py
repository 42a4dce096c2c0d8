"""Syncs a second from 1,000 agents, each on its own connection with one delta in flight, beside an empty handler."""

import asyncio
import itertools
import time
from pathlib import Path

import grpc

import brigand
from benchmarks.harness import brigand_server, fresh_arms, process, table
from benchmarks.rounds import BARE
from brigand.common.rpc import channels, status
from brigand.common.rpc.live_methods import SYNC
from brigand.common.rpc.urls import resolve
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
    agent = brigand.Agent("syncs", names[:5])
    core = agent._core
    core.shares = True
    for number, decision in enumerate([agent.choose() for _ in range(200)]):
        agent.reward(decision, number % 4 == 0)
    core.collect(time.time())
    return core.model.encode(core.unsent)[0]


async def syncing_agent(link, metadata, tally):
    stream = link.stream_stream(SYNC.path, SyncRequest.SerializeToString, SyncReply.FromString)(metadata=metadata)
    await stream.write(SyncRequest(updates=[Update(register=RegisterRequest(seed=Definition(name="syncs")), known={})]))
    (answer,) = (await stream.read()).answers
    request = SyncRequest(updates=[Update(registration=answer.registration, delta=Delta(tally=tally), known={})])
    (update,) = request.updates

    async def sync():
        update.delta.number += 1
        await stream.write(request)
        update.known.CopyFrom((await stream.read()).answers[0].view.revisions)

    return sync


async def real_handler(arms):
    with brigand_server() as (data, server), brigand.Client(data / "agent.url") as client:
        names, url = list(fresh_arms(arms)), resolve(data / "agent.url")
        client.create("syncs", arms=names, algorithm="pooled")
        tally = usual_tally(names)
        credentials, options = channels.channel_arguments(url)
        links = [grpc.aio.secure_channel(url.address, credentials, options) for _ in range(AGENTS)]
        measured = await rate(server, [await syncing_agent(link, status.metadata_for(url), tally) for link in links])
        await asyncio.gather(*(link.close() for link in links))
        return measured


async def rows():
    floors = [(await empty_handler(agent))[0] for agent in (empty_call, empty_turn)]
    measured = [(arms, *await real_handler(arms)) for arms in (10, 1000)]
    return [(arms, ours, cpu, *floors, *(f"{ours / floor:.2f}×" for floor in floors)) for arms, ours, cpu in measured]


def figures():
    header = ["Arms", "brigand", "Server's CPU µs each", "Empty handler", "Empty, on a stream", "÷ handler", "÷ stream"]
    table("Syncs a second, 1,000 agents", header, asyncio.run(rows()))
