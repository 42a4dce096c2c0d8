import http.client
import os
import re
import sys
from collections import Counter
from contextlib import closing
from html import unescape
from pathlib import Path

import pytest
from conftest import cli, cli_json, free_port

ROOT = Path(__file__).parent.parent


@pytest.mark.parametrize("preload", [["--preload"], []], ids=["preloaded", "loaded by each worker"])
def test_the_web_app_counts_each_view_and_click_once(server, spawn, preload):
    port = free_port()
    gunicorn = spawn(
        *("--pythonpath", ROOT / "examples", "--bind", f"127.0.0.1:{port}", "--workers", 3, *preload),
        *("--max-requests", 150, "web_app:app"),
        command=[sys.executable, "-m", "gunicorn"],
        env=os.environ | {"BRIGAND_SERVER": str(server.agent_file), "HOME": str(Path.cwd())},
    )
    while "Listening" not in (line := gunicorn.stderr.readline()):
        assert line

    def get(path, cookie=""):
        with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
            connection.request("GET", path, headers={"Cookie": cookie})
            response = connection.getresponse()
            cookies = (text.partition(";")[0] for text in response.headers.get_all("Set-Cookie", []))
            return response.read().decode(), "; ".join(cookies)

    views, clicks = Counter(), 0
    for _ in range(100):
        page, cookie = get("/")
        headline = unescape(re.search('"/read">(.*)</a>', page)[1])
        views[headline] += 1
        assert get("/", cookie) == (page, "")
        if headline == "Stop overpaying":
            clicks += 1
            for _ in range(2):
                get("/read", f'g_state={{"i_l":0}}; odd; {cookie}')
    get("/read", "token=forged")
    gunicorn.terminate()
    gunicorn.wait()

    status = server.admin.status("headlines")
    assert (Counter(status.pulls), +Counter(status.rewards)) == (views, {"Stop overpaying": clicks})
    assert status.refused == {"duplicate": clicks, "invalid": 1}


def test_a_rule_of_ones_own_plays_in_run_and_simulate(monkeypatch):
    monkeypatch.chdir(ROOT)
    options = ["--agents", 2, "--seed", 1, "--runs", 1]
    rule = ["--rule", "examples.hoeffding:Hoeffding"]
    (real,), (simulated,) = (cli_json(command, *options, *rule) for command in ("run", "simulate"))
    assert (real.pulls, real.best_arm) == (simulated.pulls, "arm-24")
    assert real.regret > cli_json("simulate", *options)[0].regret


def test_a_server_and_its_agents_load_only_a_rule_on_their_own_command_lines(unstarted_server, monkeypatch):
    monkeypatch.chdir(ROOT)
    rule = ["--rule", "examples.hoeffding:Hoeffding"]
    server = ["--server", unstarted_server.start(*rule).agent_file]
    cli("create", "x", "--agents", 1, "--lease", 1, *rule, *server)
    assert "--rule examples.hoeffding:Hoeffding" in cli("agent", "x", *server, status=2).stderr
    cli("agent", "x", *rule, *server)
    assert unstarted_server.admin.status("x").state == "finished"


RULES = """
import brigand, numpy as np

class Capped(brigand.Rule):
    def quota(self, phase, pulls): return np.maximum(100 - pulls, 0)
    def margins(self, standing, theta): return 1

class Steady(Capped):
    def quota(self, phase, pulls): return 2

class Silent(brigand.Rule):
    def margins(self, standing, theta): pass
"""


@pytest.mark.parametrize("rule", ["rules:Capped", "rules:Steady"])
def test_a_rule_whose_phases_do_not_grow_reaches_the_horizon(rule):
    Path("rules.py").write_text(RULES)
    Path("arms.csv").write_text("arm,mean\na,0.4\nb,0.6\n")
    (result,) = cli_json("run", "--arms", "arms.csv", "--agents", 1, "--horizon", 1000, "--rule", rule)
    assert result.pulls == {"a": 500, "b": 500}


@pytest.mark.parametrize("command", ["run", "simulate"])
@pytest.mark.parametrize(("agents", "status"), [(1, 2), (8, 1)], ids=["judged by agents", "judged by the server"])
def test_a_rule_that_gives_no_number_is_named(command, agents, status):
    Path("rules.py").write_text(RULES)
    Path("arms.csv").write_text("arm,mean\na,0.4\nb,0.6\n")
    done = cli(
        command, "--arms", "arms.csv", "--agents", agents, "--horizon", 500, "--rule", "rules:Silent", status=status
    )
    assert "Silent.margins must give a number" in done.stderr
