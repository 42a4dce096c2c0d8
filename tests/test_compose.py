"""docker-compose.yml on a real engine, in a copy of the checkout that belongs to another user than root."""

import json
import os
import re
import runpy
import secrets
import shutil
import ssl
import subprocess
import sys
import time
import urllib.request
from http.cookiejar import CookieJar
from pathlib import Path

import pytest
from conftest import INTERFACES, eventually, free_port
from stand_in_image import ROOT, stand_in_image

import brigand


def works(*command):
    return shutil.which(command[0]) and subprocess.run(command, capture_output=True).returncode == 0


pytestmark = [
    INTERFACES,
    pytest.mark.slow,
    pytest.mark.skipif(not works("docker", "info"), reason="there is no Docker engine"),
]

USER = os.getuid() or 1234
# Calls wait for the file `go`, and each agent says when it has made its first.
REWARDS = """
import functools, pathlib, time

say_once = functools.cache(print)

def score(arm, pull):
    say_once("pulling")
    while not pathlib.Path("go").exists():
        time.sleep(0.05)
    return float(pull.columns["rate"])
"""
STALLS = """
import itertools, pathlib, time

calls = itertools.count()

def score(arm, pull):
    time.sleep(0.005)
    if next(calls) == 37 and not pathlib.Path("mended").exists():
        print("stalled")
        time.sleep(600)
    print("paid for", arm, pull.case["id"])
    return 0.5
"""
HALVING = re.search(r'title="halving.py"\n(.*?)```', (ROOT / "docs/algorithms.md").read_text(), re.DOTALL)[1]


def docker(*arguments):
    return subprocess.run(["docker", *arguments], capture_output=True, text=True, check=True).stdout


class Project:
    def __init__(self, folder):
        self.folder, self.name, self.port = folder, f"brigand-test-{secrets.token_hex(4)}", free_port()
        self.results = folder / "results"
        self._command = ["docker", "compose"] if works("docker", "compose", "version") else ["docker-compose"]
        # Not the whole environment, where SEED or GOAL may mean something else.
        kept = {key: value for key, value in os.environ.items() if re.fullmatch("PATH|HOME|DOCKER_.*", key)}
        # Only Linux's own files can make an image; elsewhere the official one is pulled.
        base = stand_in_image() if sys.platform == "linux" else ""
        self._environment = kept | {"BRIGAND_BASE": base, "PAGE_PORT": str(self.port)}

    def __call__(self, *arguments, status=0, **variables):
        """What Compose printed."""
        done = subprocess.run(
            [*self._command, "--project-name", self.name, "--ansi", "never", *arguments],
            cwd=self.folder,
            env=self._environment | {key: str(value) for key, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=250,
        )
        assert done.returncode == status, done.stdout
        assert "Traceback" not in done.stdout, done.stdout
        return done.stdout

    def containers(self, service):
        labels = (
            f"--filter=label=com.docker.compose.{each}" for each in (f"project={self.name}", f"service={service}")
        )
        return docker("ps", "--all", "--quiet", *labels).split()

    def on_server(self, *command):
        [server] = self.containers("server")
        return docker("exec", "--env=BRIGAND_SERVER=/data/admin.url", server, *command)

    def status(self, name):
        return brigand.Result(json.loads(self.on_server("brigand", "status", name, "--json")))

    def give(self, name, text):
        """A file that only the user may read, unless it is code, which agents must."""
        path = self.folder / name
        path.write_text(text)
        path.chmod(0o644 if path.suffix == ".py" else 0o600)
        os.chown(path, USER, -1)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    folder = tmp_path_factory.mktemp("compose") / "checkout"
    unwanted = shutil.ignore_patterns(".venv*", ".git", ".env", "*cache*", "build", "results", "*.override.yml")
    shutil.copytree(ROOT, folder, symlinks=True, ignore=unwanted)
    folder.chmod(0o755)
    os.chown(folder, USER, -1)
    project = Project(folder)
    try:
        # The others then come from the cache, rather than each being built at once.
        project("build", "server")
        yield project
    finally:
        project("--profile", "priors", "--profile", "live", "down", "--volumes")
        # Not by `down --rmi`, which can leave an image that has several names.
        for image in docker("images", "--format={{.Repository}}", f"{project.name}*").split():
            docker("rmi", image)


@pytest.fixture
def compose(project):
    yield project
    project("--profile", "priors", "--profile", "live", "stop")


def test_up_plays_the_demo_and_returns_and_a_second_up_plays_another(compose):
    for _ in range(2):
        printed = compose("up")
        assert "400,000; elimination, 4 agents" in printed
        assert f"https://127.0.0.1:{compose.port}" in printed
    reports = list(compose.results.glob("2*/*.html"))
    assert len(reports) == 2
    assert {path.stat().st_uid for path in (compose.results, *compose.results.rglob("*"))} == {USER}


def test_a_server_left_running_is_private_and_takes_the_next_experiment(compose):
    compose("up", "--detach", AGENTS=2, EXPERIMENT="first", KEEP_SERVER=1)
    assert docker("wait", *compose.containers("experiment"), *compose.containers("agent")).split() == ["0"] * 3
    [before] = json.loads(docker("inspect", *compose.containers("server")))
    assert before["State"]["Health"]["Status"] == "healthy"
    assert [port["HostIp"] for ports in before["HostConfig"]["PortBindings"].values() for port in ports] == [
        "127.0.0.1"
    ]
    assert compose.on_server("id", "-u").strip() == "10001"

    link = (compose.results / "page.url").read_text().strip()
    assert "first" in page_at(link, certificate=compose.on_server("cat", "/data/certificate.pem"))
    agent_url, admin_url = compose.on_server("cat", "/data/agent.url", "/data/admin.url").split()
    assert agent_url.startswith("brigand://agent-")
    logs = compose("logs")
    for secret in re.findall(r"[\w-]{30,}", " ".join((link, agent_url, admin_url))):
        assert secret not in logs
    seen = compose("run", "--rm", "--no-deps", "-T", "--entrypoint", "ls", "agent", "-A", "/data", "/join")
    assert seen.partition("/data:")[2].split()[:3] == ["/join:", "agent.url", "experiment"]

    options = {"EXPERIMENT": "second", "BUDGET": 3000, "SEED": 5, "DELAY_MS": 5, "KEEP_SERVER": 1}
    compose("up", "--detach", "--scale", "agent=3", **options)
    assert docker("wait", *compose.containers("experiment")).strip() == "0"
    second = compose.status("second")
    assert second.pulls == brigand.simulate(agents=3, budget=3000, seed=5, runs=1).pulls
    assert second.latency_ms["p50"] >= 10
    [after] = json.loads(docker("inspect", *compose.containers("server")))
    assert after["State"]["StartedAt"] == before["State"]["StartedAt"]


def page_at(link, certificate):
    trust = ssl.create_default_context(cadata=certificate)
    trust.check_hostname = False
    web = urllib.request
    browser = web.build_opener(
        web.ProxyHandler({}), web.HTTPSHandler(context=trust), web.HTTPCookieProcessor(CookieJar())
    )
    with browser.open(link) as page:
        return page.read().decode()


def test_sixteen_agents_play_a_table_from_outside_the_checkout(compose):
    compose.give("../mine.csv", "arm,mean\nplain,0.2\nfancy,0.8\n")
    printed = compose("up", AGENTS=16, ARMS="../mine.csv", HORIZON=1000, ALGORITHM="paper")
    assert "16,000; paper, 16 agents" in printed
    assert "fancy" in printed


def test_a_bad_table_gets_its_one_line_and_everything_ends(compose):
    compose.give("bad.csv", "arm,mean\ntwin,0.2\ntwin,0.8\n")
    printed = compose("up", AGENTS=2, ARMS="bad.csv")
    [line] = [line for line in printed.splitlines() if "brigand: " in line and "experiment" in line]
    assert "brigand: bad.csv" in line
    assert "twin" in line
    assert docker("wait", *compose.containers("experiment")).strip() == "2"


def test_a_script_learns_that_the_reward_function_cannot_be_loaded(compose):
    compose.give("names.csv", "arm\na\nb\n")
    options = {"AGENTS": 2, "ARMS": "names.csv", "REWARD_FN": "absent:score"}
    assert "cannot load absent:score" in compose("up", "--exit-code-from", "experiment", status=1, **options)


def test_an_agent_that_is_cut_off_for_thirty_seconds_joins_again(compose):
    compose.give("rates.csv", "arm,rate\n" + "".join(f"arm-{n},0.{n}\n" for n in range(1, 10)))
    compose.give("rewards.py", REWARDS)
    options = {"ARMS": "rates.csv", "REWARD_FN": "rewards:score", "CONCURRENCY": 2, "HORIZON": 2000}
    compose("up", "--detach", AGENTS=3, EXPERIMENT="cut", KEEP_SERVER=1, **options)
    eventually(lambda: compose("logs", "agent").count("pulling") >= 3)
    network, agent = f"{compose.name}_default", compose.containers("agent")[0]

    docker("network", "disconnect", network, agent)
    time.sleep(30)
    eventually(lambda: compose.status("cut").agents_lost)
    docker("network", "connect", "--alias=agent", network, agent)
    eventually(lambda: compose("logs", "agent").count("joined cut") == 4)
    compose.give("go", "")

    assert docker("wait", *compose.containers("experiment"), agent).split() == ["0", "0"]
    result = compose.status("cut")
    assert (result.state, result.best_arm, result.agents_lost, result.regret) == ("finished", "arm-9", 1, None)


def test_an_interrupted_search_leaves_its_result_and_goes_on_only_if_asked(compose):
    compose.give("names.csv", "arm\na\nb\n")
    compose.give("cases.jsonl", "".join(f'{{"id": "case-{number}"}}\n' for number in range(100)))
    compose.give("stalls.py", STALLS)
    options = {"ARMS": "names.csv", "CASES": "cases.jsonl", "REWARD_FN": "stalls:score", "BUDGET": 60}
    compose("up", "--detach", AGENTS=1, EXPERIMENT="halted", **options)
    eventually(lambda: "stalled" in compose("logs", "agent"))
    compose("stop")
    [summary] = json.loads((compose.results / "halted/summary.json").read_text())
    assert (summary["state"], summary["spent"]) == ("stopped", 37)
    assert "has been an experiment halted" in compose("up", AGENTS=1, EXPERIMENT="halted")

    compose.give("mended", "")
    assert compose("up", AGENTS=1, EXPERIMENT="halted", RESUME=1, **options).count("paid for") == 60 - 37
    assert len((compose.results / "halted/calls.csv").read_text().splitlines()) == 1 + 60


def test_an_algorithm_of_the_users_own(compose):
    compose.give("halving.py", HALVING)
    compose("up", AGENTS=2, ALGORITHM="halving:Halving", SEED=1, EXPERIMENT="halving")
    [summary] = json.loads((compose.results / "halving/summary.json").read_text())
    assert (summary["algorithm"], summary["state"], summary["spent"]) == ("halving:Halving", "finished", 200_000)


def test_the_profile_keeps_families_in_a_container_of_their_own(compose):
    compose("--profile", "priors", "up", "--detach", AGENTS=2, FAMILY="apart", HORIZON=1000, KEEP_SERVER=1)
    assert docker("wait", *compose.containers("experiment")).strip() == "0"
    [priors] = compose.containers("priors")
    eventually(lambda: "apart" in docker("exec", priors, "brigand", "family", "list", "--server", "/data/admin.url"))


def test_a_spec_file_gives_a_series_of_tasks_and_its_agents(compose):
    compose.give("weeks.csv", "task,arm,mean\n1,a,0.2\n1,b,0.4\n2,a,0.3\n2,b,0.6\n3,a,0.1\n3,b,0.3\n")
    compose.give("weeks.toml", "arms = 'weeks.csv'\nagents = 2\nhorizon = 500\nseed = 3\n")
    (compose.folder / "weeks.toml").chmod(0o644)
    assert "set AGENTS=2" in compose("up", AGENTS=1, SPEC="weeks.toml")
    compose("up", AGENTS=3, SPEC="weeks.toml", EXPERIMENT="weeks")
    [summary] = json.loads((compose.results / "weeks/summary.json").read_text())
    simulated = brigand.simulate(compose.folder / "weeks.toml", runs=1)
    assert (summary["tasks"], summary["regret"]) == (3, simulated.regret)


def test_the_live_profile_serves_demo_traffic_and_the_hosts_own_calls(compose):
    port = free_port()
    compose("--profile", "live", "up", "--detach", "traffic", GATEWAY_PORT=port)
    eventually(lambda: "Sending" in compose("--profile", "live", "logs", "traffic"))
    eventually(lambda: sum(compose.status("demo").pulls.values()) > 50)
    secret = re.search("//(.*)@", compose.on_server("cat", "/data/agent.url"))[1]
    address = f"http://127.0.0.1:{port}/v1/experiments/demo/choose"
    request = urllib.request.Request(address, b"{}", {"Authorization": f"Bearer {secret}"})
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as answer:
        assert json.load(answer)["arm"] in compose.status("demo").pulls
    link = compose.on_server("cat", "/data/page.url").strip()
    assert "demo" in page_at(link, certificate=compose.on_server("cat", "/data/certificate.pem"))


def test_a_containers_command_that_is_ended_as_it_starts_has_not_failed(monkeypatch):
    """The server is, if the prior service appears just after it."""
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent))
    command = runpy.run_path(str(ROOT / "deploy/compose.py"))["_brigand"]
    assert command("server", until=lambda: True, options={"data": "data", "listen": "127.0.0.1:0"}) == 0
    assert command("server", until=lambda: False, options={"no_such_option": 1}) == 2
