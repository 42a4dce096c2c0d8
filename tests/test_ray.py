"""`--ray` on a real cluster of two nodes, both on loopback."""

import importlib.util
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from types import SimpleNamespace

import pytest
from conftest import cli, cli_json, eventually, free_port

import brigand

# One process runs them all, so that there is one cluster.
pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("ray")]
needs_ray = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="the extra brigand[ray] is not installed")

# Not 127.0.0.1, which Ray would replace with this machine's outward address.
NODES = HEAD, _ = "127.0.0.2", "127.0.0.3"
REPEATABLE = ("pulls", "regret", "rounds", "messages", "best_arm")
RULE = """
import brigand

class Hasty(brigand.Rule):
    def margins(self, standing, theta):
        return super().margins(standing, theta) / 4
"""
REWARDS = """
import json, os, pathlib
import ray
from helper import RATES

def score(arm):
    place = {"node": ray.get_runtime_context().get_node_id(), "module": __file__}
    pathlib.Path(pathlib.Path("where.txt").read_text(), str(os.getpid())).write_text(json.dumps(place))
    return RATES[arm]

def crash(arm):
    os._exit(1)
"""
# A caller with a connection of its own, which outlives the run: only `brigand` can have ended the actors.
CONNECTED_CALLER = """
import sys, time, brigand, ray

ray.init(sys.argv[1])
rates = {"a": 0.1, "b": 0.9}
print(brigand.run(arms=list(rates), reward_fn=lambda arm: rates[arm], agents=2, horizon=50, ray="auto").best_arm)
while "ALIVE" in (states := [actor["State"] for actor in ray._private.state.actors().values()]):
    time.sleep(0.1)
print(*set(states))
"""


@pytest.fixture(scope="module")
def cluster():
    with ExitStack() as stack:
        # Short, since Ray's socket paths are made from it.
        home = Path(tempfile.mkdtemp(prefix="ray"))
        stack.callback(shutil.rmtree, home, ignore_errors=True)
        # Without this file Ray asks the clouds' metadata services where it runs, even with usage statistics off.
        (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("HOME", str(home))
        patch.setenv("RAY_TMPDIR", str(home))
        patch.setenv("RAY_USAGE_STATS_ENABLED", "0")
        patch.setenv("RAY_AUTH_MODE", "token")
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex())
        patch.setenv("no_proxy", ",".join(["127.0.0.1", *NODES]))

        def start_node(number, *arguments):
            log, first_port = home / f"node-{number}.log", 2_000 + 1_000 * number
            command = [sys.executable, "-u", "-m", "ray.scripts.scripts", "start", "--block", "--num-cpus=1"]
            command += [
                f"--node-ip-address={NODES[number]}",
                "--object-store-memory=100000000",
                "--dashboard-agent-listen-port=0",
            ]
            # Ray's own range for workers overlaps that of `free_port`.
            command += [f"--min-worker-port={first_port}", f"--max-worker-port={first_port + 999}", *arguments]
            with log.open("w") as output:
                node = subprocess.Popen(command, cwd=home, stdout=output, stderr=output)
            stack.callback(node.wait)
            stack.callback(node.terminate)
            eventually(lambda: "Ray runtime started" in log.read_text() or node.poll() is not None, 120)
            assert node.poll() is None, log.read_text()

        port, client_port = free_port(), free_port()
        start_node(0, "--head", f"--port={port}", f"--ray-client-server-port={client_port}", "--include-dashboard=no")
        start_node(1, f"--address={HEAD}:{port}")
        yield SimpleNamespace(address=f"{HEAD}:{port}", client=f"ray://{HEAD}:{client_port}")


@pytest.fixture
def places(tmp_path, monkeypatch):
    """Puts the user's files in the working directory. Each agent that calls `score` leaves a note in this folder."""
    places, project = tmp_path / "places", tmp_path / "project"
    places.mkdir()
    project.mkdir()
    monkeypatch.chdir(project)
    Path("arms.csv").write_text("arm\na\nb\nc\nd\n")
    Path("helper.py").write_text("RATES = {'a': 0.1, 'b': 0.3, 'c': 0.9, 'd': 0.5}")
    Path("rewards.py").write_text(REWARDS)
    Path("rules.py").write_text(RULE)
    Path("where.txt").write_text(str(places))
    return places


@needs_ray
@pytest.mark.parametrize("command", [("run",), ("simulate", "--runs", 5, "--algorithm", "elimination,paper")])
def test_results_equal_the_local_ones_with_the_users_rule(cluster, places, command):
    options = (*command, "--agents", 3, "--horizon", 20_000, "--seed", 7, "--rule", "rules:Hasty")
    there, here = cli_json(*options, "--ray", cluster.address), cli_json(*options)
    assert here
    for remote, local in zip(there, here, strict=True):
        assert [remote[key] for key in REPEATABLE] == [local[key] for key in REPEATABLE]


@needs_ray
@pytest.mark.parametrize("way_in", ["address", "client"])
def test_a_reward_function_is_shipped_to_both_nodes_and_no_agent_stays(cluster, places, way_in):
    options = ("--arms", "arms.csv", "--reward-fn", "rewards:score", "--horizon", 200, "--seed", 1)
    [result] = cli_json("run", *options, "--ray", getattr(cluster, way_in))
    assert result.best_arm == "c"
    notes = {int(note.name): json.loads(note.read_text()) for note in places.iterdir()}
    assert len(notes) == 4
    assert sorted(Counter(note["node"] for note in notes.values()).values()) == [2, 2]
    assert not any(Path(note["module"]).is_relative_to(Path.cwd()) for note in notes.values())
    eventually(lambda: not any(map(is_alive, notes)))


@needs_ray
def test_what_a_function_prints_and_logs_goes_to_standard_error(cluster, places):
    Path("chatty.py").write_text(
        "import logging, os, time\n"
        "print('imported')\n"
        "def score(arm, pull):\n"
        "    os.write(1, b'chatter\\n')\n"
        "    print('chatter', flush=True)\n"
        "    logging.warning('judged %s', pull.case['arm'])\n"
        "    time.sleep(0.3)\n"
        "    return 1\n"
    )
    options = ("--arms", "a,b", "--cases", "arms.csv", "--reward-fn", "chatty:score", "--agents", 1, "--json")
    done = cli("run", *options, "--ray", cluster.address)
    assert json.loads(done.stdout)["spent"] == done.stderr.count("brigand: judged") == 8


def is_alive(process):
    try:
        os.kill(process, 0)
    except ProcessLookupError:
        return False
    return True


@needs_ray
def test_a_connected_caller_keeps_its_connection_and_no_actor(cluster):
    command = [sys.executable, "-c", CONNECTED_CALLER, cluster.address]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert done.stdout.split() == ["b", "DEAD"], done.stderr


@needs_ray
@pytest.mark.parametrize(
    ("function", "status", "said"),
    [("rewards:absent", 2, "cannot load rewards:absent"), ("rewards:crash", 1, "the work failed on Ray")],
)
def test_agents_that_cannot_work_end_the_run(cluster, places, function, status, said):
    options = ("--arms", "arms.csv", "--reward-fn", function, "--agents", 2, "--ray", cluster.address)
    assert said in cli("run", *options, status=status).stderr


@needs_ray
@pytest.mark.parametrize("scheme", ["", "ray://"])
def test_an_unreachable_cluster_is_named(scheme):
    address = f"{scheme}127.0.0.1:{free_port()}"
    said = cli("simulate", "--ray", address, status=1).stderr
    assert said == f"brigand: cannot reach the Ray cluster at {address}: connection refused\n"


def test_without_the_extra_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(brigand.InputError, match=r"brigand\[ray\]"):
        brigand.simulate(ray="auto")
