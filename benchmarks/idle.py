"""Connections that carry no call for ten minutes, and then work. It takes that long, so it runs only when named."""

import threading
import time

import brigand
from benchmarks.harness import brigand_server, table

IDLE_S = 610


def figures():
    with brigand_server() as (data, _), brigand.Client(data / "agent.url") as client:
        client.create("idle", agents=2, patience=10 * IDLE_S)
        worker = brigand.Worker("idle", data / "agent.url")
        threading.Thread(target=worker.run, daemon=True).start()
        time.sleep(IDLE_S)
        awaited = client.status("idle").agents_awaited
        worker.run()
        result = client.wait("idle", details=True)
    row = awaited, result.round_table[0]["wait_ms_p99"] / 1000, result.state, result.agents_lost
    table("An agent and a client, idle", ["Agents awaited", "First report held for, s", "State", "Agents lost"], [row])
