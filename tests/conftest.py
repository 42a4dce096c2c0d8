import json
import os
import socket
import subprocess
import sys
import time
from contextlib import suppress

import pytest
from hypothesis import settings

import brigand

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

BRIGAND = [sys.executable, "-m", "brigand"]
# Chromium drops its requests when a network interface comes or goes, as Docker's do, so their tests take turns.
INTERFACES = pytest.mark.xdist_group("interfaces")


@pytest.fixture(autouse=True)
def _own_folders(tmp_path, monkeypatch):
    """No test reads or changes the developer's server, families or working directory."""
    monkeypatch.delenv("BRIGAND_SERVER", raising=False)
    monkeypatch.setenv("BRIGAND_HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)


def cli(*arguments, status=0, **options):
    done = subprocess.run([*BRIGAND, *map(str, arguments)], capture_output=True, text=True, timeout=200, **options)
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def cli_json(*arguments):
    return [brigand.Result(json.loads(line)) for line in cli(*arguments, "--json").stdout.splitlines()]


def eventually(condition, seconds=60):
    """The first true value of `condition()`. The limit is generous: it is there to fail, not to time anything."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it never came true"
        time.sleep(0.02)
    return value


def free_port():
    """From below the range that outgoing connections use, and apart for each test process, so that it stays free."""
    while True:
        port = next(_PORTS)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port


# Ray Client takes ports from 23,000 up.
_PORTS = iter(range(10_000 + os.getpid() % 30 * 400, 23_000))


@pytest.fixture
def spawn():
    """Starts `brigand` processes, or any `command`, and ends them with the test."""
    processes = []

    def start(*arguments, command=BRIGAND, **options):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
        processes.append(subprocess.Popen([*command, *map(str, arguments)], **options))
        return processes[-1]

    yield start
    for process in processes:
        process.kill()
        process.wait()
        for pipe in filter(None, (process.stdin, process.stdout, process.stderr)):
            pipe.close()


class ServerProcess:
    """`brigand server` on a port of its own, which can be killed and started again."""

    def __init__(self, spawn, data):
        self._spawn, self.data, self.address = spawn, data, f"127.0.0.1:{free_port()}"
        self.agent_file, self.admin_file = data / "agent.url", data / "admin.url"
        self.log = data.with_suffix(".log")

    def start(self, *arguments, **options):
        with self.log.open("a") as log:
            self.process = self._spawn(
                "server", "--data", self.data, "--listen", self.address, *arguments, stderr=log, **options
            )
        assert "Serving" in self.process.stdout.readline(), self.log.read_text()
        self.url = self.agent_file.read_text().strip()
        self.admin = brigand.Client(self.admin_file)
        return self

    def kill(self):
        self.admin.close()
        self.process.kill()
        self.process.wait()


@pytest.fixture
def unstarted_server(spawn, tmp_path):
    server = ServerProcess(spawn, tmp_path / "data")
    yield server
    if hasattr(server, "admin"):
        server.admin.close()
        assert "Traceback" not in server.log.read_text()


@pytest.fixture
def server(unstarted_server):
    return unstarted_server.start()
