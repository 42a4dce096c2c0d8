"""Requests a second through the gateway, beside handlers on the same HTTP stack; and what a decision log costs.

It needs wrk and redis-server. `python -m benchmarks.gateway KIND REDIS_PORT` serves one of the other handlers.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

import numpy as np
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from benchmarks import peers
from benchmarks.decisions import agent_us, peer_us
from benchmarks.harness import BRIGAND, brigand_server, fresh_arms, process, redis_server, table
from brigand import Agent
from brigand.common.rpc.urls import resolve
from brigand.gateway.serving import http_server, listening

CHOOSE, FLAG = "/v1/experiments/routes/choose", "/ofrep/v1/evaluate/flags/routes"
PEERS = "empty", "redis", "bare"
ARMS, TURNS, SECONDS = 10, 3, 1
# For wrk. Each request takes the next line of a file as its body, so that no reward is a repeat.
SCRIPT = """
wrk.method = "POST"
wrk.headers["Authorization"] = "Bearer {secret}"
local requests, at = {{}}, 0
function init() for body in io.lines("{bodies}") do requests[#requests + 1] = wrk.format(nil, nil, nil, body) end end
function request() at = at % #requests + 1; return requests[at] end
"""


def serve_peer(kind, redis_port):
    import redis

    bandit = peers.RedisEachTime(ARMS, redis.Redis("127.0.0.1", int(redis_port)))

    async def empty(_):
        return Response(b"{}", media_type="application/json")

    async def with_redis(_):
        # The blocking client, which is quicker than the asynchronous one when Redis is on the same machine.
        return Response(json.dumps({"arm": int(bandit.choose())}), media_type="application/json")

    async def bare(scope, receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"2")]})
        await send({"type": "http.response.body", "body": b"{}"})

    route = Route("/v1/experiments/{name:path}/choose", empty if kind == "empty" else with_redis, methods=["POST"])
    listener = listening("127.0.0.1:0")
    print(f"Serving at http://127.0.0.1:{listener.getsockname()[1]}.", flush=True)
    http_server(bare if kind == "bare" else Starlette(routes=[route])).run([listener])


def rate(url, secret, bodies):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "bodies").write_text("".join(json.dumps(body) + "\n" for body in bodies))
        Path(folder, "post.lua").write_text(SCRIPT.format(secret=secret, bodies=Path(folder, "bodies")))
        command = ["wrk", "-t1", "-c16", f"-d{SECONDS}s", "-s", Path(folder, "post.lua"), url]
        said = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in said, said
    return float(re.search(r"Requests/sec: +([\d.]+)", said)[1])


def requests_a_second(data):
    url, secret = data / "agent.url", resolve(data / "agent.url").secret
    with ExitStack() as stack:
        agent = stack.enter_context(Agent("routes", fresh_arms(ARMS), url))
        redis_port = stack.enter_context(redis_server()).connection_pool.connection_kwargs["port"]
        commands = [[sys.executable, "-m", "benchmarks.gateway", kind, redis_port] for kind in PEERS]
        commands.append([*BRIGAND, "gateway", "--server", url, "--listen", "127.0.0.1:0"])
        started = [stack.enter_context(process(command)) for command in commands]
        empty, redis, bare, ours = (each.stdout.readline().split()[2][:-1] for each in started)
        loads = {
            "An empty Starlette handler": (empty + CHOOSE, lambda: [{}]),
            "That handler, choosing from counts in Redis": (redis + CHOOSE, lambda: [{}]),
            "An empty ASGI app, with no framework": (bare + CHOOSE, lambda: [{}]),
            "choose": (ours + CHOOSE, lambda: [{}]),
            "choose, with a context": (ours + CHOOSE, lambda: [{"context": {"page": f"p{n}"}} for n in range(20)]),
            "OpenFeature, 10,000 visitors": (
                ours + FLAG,
                lambda: [{"context": {"targetingKey": f"v{n}"}} for n in range(10_000)],
            ),
            "reward": (
                ours + "/v1/reward",
                lambda: [{"token": agent.choose().token, "reward": n % 2} for n in range(60_000 * SECONDS)],
            ),
        }
        turns = [[rate(address, secret, bodies()) for address, bodies in loads.values()] for _ in range(TURNS)]
    rates = np.median(turns, axis=0).tolist()
    rows = [(name, each, each / rates[0]) for name, each in zip(loads, rates, strict=True)]
    table("Requests a second, one process, 16 connections", ["Call", "Requests", "÷ the empty handler"], rows)


def cost_of_a_log(data):
    rows = []
    for count in (10, 100, 1000):
        rates, log = fresh_arms(count), data / f"{count}.jsonl"
        decisions = min(300_000, 2 * 10**7 // count)
        logged = agent_us(data / "agent.url", rates, count=decisions, log=log)
        with log.open("rb") as lines:
            dropped = 3 * 2 * decisions - sum(1 for _ in lines)
        peer = peer_us(peers.NumpyLoop(count), rates)
        rows.append((count, logged, peer, peer / logged, dropped))
        log.unlink()
    header = ["Arms", "With a log", "NumPy loop, with none", "Ratio", "Records dropped"]
    table("Microseconds for a decision and its reward", header, rows)


def figures():
    with brigand_server() as (data, _):
        requests_a_second(data)
        cost_of_a_log(data)


if __name__ == "__main__":
    serve_peer(*sys.argv[1:])
