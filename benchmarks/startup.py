"""What a command costs before it does any work."""

import subprocess
import sys
from statistics import median

import brigand
from benchmarks.harness import BRIGAND, brigand_server, peak_mb, seconds, table

DEMO_PROCESSES = 5
LIVE_AGENT = """
import sys, brigand
with brigand.Agent("live", map(str, range(1000)), sys.argv[1]) as agent:
    for step in range(100_000):
        agent.reward(agent.choose(), step % 2)
"""


def timed(*commands):
    """The median time until all have ended, when started together."""

    def together():
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        processes = [subprocess.Popen(command, **quiet) for command in commands]
        assert {started.wait() for started in processes} == {0}

    return median(seconds(together) for _ in range(7))


def rows():
    demo, floor = timed([*BRIGAND, "run"]), timed(*[[sys.executable, "-c", "import numpy, grpc"]] * DEMO_PROCESSES)
    yield "`brigand run`", f"{demo:.2f} s", f"**{demo / floor:.2f}×** five Pythons that import NumPy and grpc"
    yield "`brigand --help`", f"{timed([*BRIGAND, '--help']):.2f} s", ""
    with brigand_server() as (data, _), brigand.Client(data / "agent.url") as client:
        client.create("demo", agents=1)
        yield (
            "Peak memory of `brigand agent`",
            f"{peak_mb([*BRIGAND, 'agent', 'demo', '--server', data / 'agent.url']):.0f} MB",
            "",
        )
        live = peak_mb([sys.executable, "-c", LIVE_AGENT, data / "agent.url"])
        yield "Peak memory of a process with an `Agent`, 1,000 arms", f"{live:.0f} MB", ""


def figures():
    table("Starting", ["What", "Measured", "Against"], rows())
