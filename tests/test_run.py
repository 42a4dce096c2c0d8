"""`brigand run` and the commands for many machines, on real processes."""

import json
import os
import signal
import socket
import threading
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import pytest
from conftest import cli, cli_json, eventually

import brigand
from brigand.common.rpc.urls import resolve


def test_the_demo_shows_each_stage():
    done = cli("run", "--seed", 1)
    assert "burn-in" in done.stderr
    assert "reallocation" in done.stderr
    assert done.stderr.count("max-sample") >= 5
    assert float(done.stdout.removeprefix("The best arm is arm-24: mean ").split()[0]) == pytest.approx(0.9, abs=0.003)
    for figure in ("regret", "rounds", "messages", "bytes", "latency", "waiting"):
        assert figure in done.stdout


@pytest.mark.parametrize(
    "options",
    [
        ["--algorithm", "elimination"],
        ["--algorithm", "paper"],
        ["--algorithm", "paper-literal"],
        ["--algorithm", "pooled"],
        ["--arms", "times.csv", "--goal", "minimize"],
        ["--arms", "times.csv", "--goal", "minimize", "--algorithm", "pooled"],
    ],
    ids=" ".join,
)
def test_run_and_simulate_make_the_same_pulls(options):
    Path("times.csv").write_text("arm,mean,sd\n" + "".join(f"route-{n},{100 + n},20\n" for n in range(9)))
    options = [*options, "--agents", 3, "--horizon", 30_000, "--seed", 7]
    (real,), (simulated,) = cli_json("run", *options), cli_json("simulate", *options, "--runs", 1)
    assert sum(real.pulls.values()) == 3 * 30_000
    for key in ("pulls", "regret", "rounds", "messages", "bytes", "best_arm"):
        assert real[key] == simulated[key]


def test_run_takes_lists_and_runs():
    results = brigand.run(agents=[1, 2], horizon=2000, runs=2, seed=3)
    expected = brigand.simulate(agents=[1, 2], horizon=2000, runs=2, seed=3)
    assert [(result.agents, result.regret) for result in results] == [(e.agents, e.regret) for e in expected]


def test_the_fleet_commands_work_in_any_order(unstarted_server, spawn, monkeypatch):
    monkeypatch.setenv("BRIGAND_SERVER", str(unstarted_server.agent_file))
    waiting = spawn("status", "first", "--wait", "--json")
    agents = [spawn("agent", name) for name in ("first", "first", "second")]
    creating = spawn("create", "first", "--agents", 2, "--horizon", 5000, "--seed", 4)
    assert "waiting" in agents[0].stderr.readline()
    server = unstarted_server.start()
    cli("create", "second", "--agents", 1, "--algorithm", "pooled", "--horizon", 300)
    assert [process.wait() for process in (creating, *agents, waiting)] == [0] * 5

    expected = brigand.simulate(agents=2, horizon=5000, seed=4, runs=1)
    assert server.admin.status("first").pulls == expected.pulls
    assert '"state": "finished"' in waiting.stdout.read()
    assert [(entry.name, entry.pulls) for entry in cli_json("status")] == [("first", 10_000), ("second", 300)]
    assert "exists" in cli("create", "first", status=1).stderr
    assert "is over" in cli("agent", "first").stderr


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except OSError:
        return False


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_run_leaves_no_process_behind(spawn, ending, tmp_path):
    Path("arms.csv").write_text("arm\na\nb\n")
    Path("slow.py").write_text(
        "import os, subprocess\n"
        "def score(arm):\n"
        "    child = subprocess.Popen(['sleep', '600'])\n"
        "    open(f'{os.getpid()}-{child.pid}.pids', 'w').close()\n"
        "    child.wait()\n"
    )
    launcher = spawn(
        *("run", "--arms", "arms.csv", "--reward-fn", "slow:score", "--agents", 2),
        env=os.environ | {"TMPDIR": str(tmp_path)},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    eventually(lambda: len(list(Path().glob("*.pids"))) == 2)
    pids = [int(pid) for path in Path().glob("*.pids") for pid in path.stem.split("-")]
    assert not any("agent-" in Path(f"/proc/{pid}/cmdline").read_text() for pid in pids)
    launcher.send_signal(ending)
    assert launcher.wait() != 0
    eventually(lambda: not any(map(alive, pids)))
    assert "Traceback" not in launcher.stderr.read()


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM])
def test_a_run_that_is_cut_short_gives_what_was_paid_for(spawn, ending):
    Path("arms.csv").write_text("arm\na\nb\n")
    Path("stalls.py").write_text(
        "import itertools, time\n"
        "calls = itertools.count()\n"
        "def score(arm):\n"
        "    if next(calls) == 37:\n"
        "        open('stalled', 'w').close()\n"
        "        time.sleep(600)\n"
        "    return arm == 'b'\n"
    )
    launcher = spawn(
        *("run", "--arms", "arms.csv", "--reward-fn", "stalls:score", "--agents", 1, "--budget", 5000),
        *("--json", "--out", "out"),
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    )
    eventually(Path("stalled").exists)
    for _ in range(3):
        launcher.send_signal(ending)
        time.sleep(0.01)
    result = json.loads(launcher.communicate()[0])
    assert (launcher.returncode != 0, result["best_arm"], result["spent"]) == (True, "b", 37)
    assert Path("out/report.html").exists()
    assert len(Path("out/calls.csv").read_text().splitlines()) == 1 + 37


def test_a_run_that_fails_keeps_its_result_on_the_exception():
    rewards = iter([1] * 9)
    with pytest.raises(brigand.BrigandError, match="every call has failed for") as failure:
        brigand.run(arms=["a", "b"], reward_fn=lambda arm: next(rewards), agents=1, retries=0)
    assert sum(failure.value.result.pulls.values()) == 9


@pytest.fixture
def delayed_url(server):
    """The server's join URL, by way of a relay that holds every packet for 25 ms."""
    url, listener = resolve(server.url), socket.create_server(("127.0.0.1", 0))

    def pass_on(source, sink):
        def deliver(data, after):
            time.sleep(0.025)
            after and after.join()
            with suppress(OSError):
                sink.sendall(data)

        last = None
        with source, suppress(OSError):
            while data := source.recv(1 << 16):
                last = threading.Thread(target=deliver, args=(data, last), daemon=True)
                last.start()

    def relay():
        with suppress(OSError):
            while True:
                ends = listener.accept()[0], socket.create_connection(url.host_and_port)
                for source, sink in (ends, ends[::-1]):
                    source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=pass_on, args=(source, sink), daemon=True).start()

    threading.Thread(target=relay, daemon=True).start()
    yield replace(url, address=f"127.0.0.1:{listener.getsockname()[1]}").reveal()
    listener.close()


def test_a_slow_link_shows_as_latency(server, delayed_url, spawn):
    server.admin.create("far", agents=2, seed=1)
    for _ in range(2):
        spawn("agent", "far", "--server", delayed_url)
    result = server.admin.wait("far")
    # Below 100, a round is one trip there and back.
    assert 50 <= result.latency_ms["p50"] < 100
    assert result.wait_ms["p50"] < result.latency_ms["p50"]


def test_a_slow_agent_shows_as_waiting(server):
    server.admin.create("uneven", arms=["a", "b"], agents=2, horizon=10, algorithm="pooled")
    functions = [lambda arm: 1, lambda arm: time.sleep(0.3) or 1]
    for function in functions:
        threading.Thread(target=brigand.Worker("uneven", server.url, function).run, daemon=True).start()
    result = server.admin.wait("uneven", details=True)
    assert result.wait_ms["p99"] > 200 > result.latency_ms["p50"]
    assert len({row["slowest_agent"] for row in result.round_table[1:]}) == 1


def test_delay_ms_delays_each_direction():
    assert brigand.run(agents=2, horizon=2000, delay_ms=25).latency_ms["p50"] >= 50


def test_names_stay_text_in_the_terminal():
    Path("arms.csv").write_text('arm,mean\n[bold]x[/bold] :smile:,0.9\n"\x1b[31mred",0.2\n日本,0.1\n')
    printed = cli("run", "--arms", "arms.csv", "--agents", 1, "--horizon", 500).stdout
    assert "[bold]x[/bold] :smile:" in printed
    assert "\x1b" not in printed
    ascii_only = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert "\\u65e5" in cli("run", "--arms", "arms.csv", "--agents", 1, "--horizon", 500, env=ascii_only).stdout
