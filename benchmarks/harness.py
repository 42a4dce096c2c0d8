"""What the benchmarks share: servers in processes of their own, fresh inputs, and Markdown tables."""

import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np

BRIGAND = [sys.executable, "-m", "brigand"]


def table(title, header, rows):
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}")
    for row in rows:
        print(f"| {' | '.join(map(cell, row))} |", flush=True)


def cell(value):
    if isinstance(value, float):
        return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
    return f"{value:,}" if isinstance(value, int) else str(value)


def fresh_arms(count):
    """Rates that nothing was tuned to: they are drawn anew on each call."""
    return {f"arm-{number}": rate for number, rate in enumerate(np.random.default_rng().beta(2, 5, count).tolist())}


def seconds(work):
    started = time.perf_counter()
    work()
    return time.perf_counter() - started


def peak_mb(command):
    # A process inherits its parent's peak, so a small one stands in between.
    measure = (
        "import os, sys; _, status, used = os.wait4(os.spawnv(os.P_NOWAIT, sys.argv[1], sys.argv[1:]), 0);"
        "print(used.ru_maxrss); sys.exit(bool(status))"
    )
    done = subprocess.run([sys.executable, "-c", measure, *command], capture_output=True, text=True)
    assert not done.returncode, done.stderr
    return int(done.stdout.split()[-1]) / 1024


@contextmanager
def process(command, **options):
    started = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True, **options)
    try:
        yield started
    finally:
        started.kill()
        started.communicate()


@contextmanager
def brigand_server():
    """Yields its data folder and its process. TLS and storage are on, as they are by default."""
    with tempfile.TemporaryDirectory() as data:
        command = [*BRIGAND, "server", "--data", data, "--listen", "127.0.0.1:0"]
        with process(command, stderr=subprocess.DEVNULL) as server:
            server.stdout.readline()
            yield Path(data), server


@contextmanager
def redis_server():
    import redis

    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with process(["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", ""]) as server:
        while "Ready to accept" not in server.stdout.readline():
            assert server.poll() is None
        yield redis.Redis("127.0.0.1", port)
