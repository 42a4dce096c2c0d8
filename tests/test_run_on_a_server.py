"""`brigand run --server`, whose agents are started by the user."""

from pathlib import Path

from conftest import cli, cli_json

import brigand


def test_agents_follow_a_series_and_then_end(server, spawn):
    Path("weeks.csv").write_text("task,arm,mean\n1,a,0.2\n1,b,0.4\n2,a,0.3\n2,b,0.6\n")
    Path("weeks.toml").write_text("arms = 'weeks.csv'\nagents = [1, 2]\nhorizon = 500\nseed = 3\n")
    agents = [spawn("agent", "weeks", "weeks.toml", "--server", server.agent_file) for _ in range(2)]
    played = cli_json("run", "weeks.toml", "--server", server.admin_file, "--name", "weeks")
    assert [result.regret for result in played] == [result.regret for result in brigand.simulate("weeks.toml", runs=1)]
    assert [agent.wait(60) for agent in agents] == [0, 0]
    assert [entry.name for entry in server.admin.experiments()] == ["weeks", "weeks (2)", "weeks (3)", "weeks (4)"]


def test_a_sweep_cannot_forget_a_servers_family(server):
    assert "family" in cli("run", "--server", server.admin_file, "--family", "f", "--runs", 2, status=2).stderr
