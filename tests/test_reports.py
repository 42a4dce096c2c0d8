"""Reports written to a folder: the page, its tables, and users' text in both."""

import html
import json
import re
import stat
from pathlib import Path

import pytest
from conftest import cli, cli_json, eventually
from hypothesis import example, given
from hypothesis import strategies as st
from reading_reports import chart_titles, page, rows, save_spec

import brigand
from brigand.common.spec.tables.arms import ArmsTable
from brigand.lab import simulator, sweep
from brigand.report.charts import chart, series
from brigand.report.folder import replace_report
from brigand.report.writer import write_report
from brigand.server.summary import summarizer

AWKWARD = ["<script>alert(1)</script>", "[bold]", "=cmd()", " @SUM(1)", 'a;=b,"c"']


def test_a_run_leaves_a_report_that_agrees_with_it_and_can_repeat_it():
    (result,) = cli_json("run", "--agents", 2, "--horizon", 5000, "--out", "new/out")

    assert f"The best arm is {result.best_arm}" in page("new/out")
    assert "The slowest was agent" in page("new/out")
    assert {"θ*, the fleet's largest sample", "Arms left", "Regret over time"} <= set(chart_titles("new/out"))
    assert not re.search(r"https?://|<script|src=", page("new/out"))
    assert {row["arm"]: int(row["pulls"]) for row in rows("new/out/arms.csv")} == result.pulls
    assert sum(int(row["bytes"]) for row in rows("new/out/rounds.csv")) == result.bytes
    assert [agent["pulls"] for agent in json.loads(Path("new/out/agents.json").read_text())] == [5000, 5000]
    end = rows("new/out/figures/regret-over-time.csv")[-1]
    assert [float(end["pulls by the fleet"]), float(end["regret"])] == pytest.approx([10_000, result.regret])
    assert brigand.simulate(save_spec("new/out"), runs=1).pulls == result.pulls


def test_the_recipe_names_the_table_and_the_function():
    Path("ab.csv").write_text("arm\na\nb\n")
    Path("judge.py").write_text("def score(arm):\n    return float(arm == 'b')\n")
    cli("run", "--arms", "ab.csv", "--reward-fn", "judge:score", "--agents", 1, "--horizon", 20, "--out", "out")
    assert cli_json("run", save_spec("out"))[0].best_arm == "b"

    write_report(brigand.run(arms="ab.csv", reward_fn=lambda arm: 0.5, agents=1, horizon=4), "out")
    assert "# Give the same reward_fn again." in page("out")


def test_after_a_lost_agent_the_regret_chart_ends_at_the_headers_figure(server, spawn):
    server.admin.create("e", algorithm="pooled", rounds=40, agents=2, horizon=10**6, lease=0.5, seed=1)
    agents = [spawn("agent", "e", "--server", server.agent_file, "--delay-ms", 25) for _ in range(2)]
    eventually(lambda: server.admin.status("e").rounds > 5)
    agents[0].kill()
    result = server.admin.wait("e", details=True)
    assert result.curve[-1]["regret"] == result.regret
    assert result.curve[-1]["pulls"] == pytest.approx(sum(result.pulls.values()) + result.pulls_unreported, rel=0.01)


def test_awkward_names_stay_text_in_the_page_the_terminal_and_a_spreadsheet(server):
    with brigand.Agent("<i>live</i>", arms=AWKWARD, server=server.url) as agent:
        for number in range(200):
            agent.reward(agent.choose(), number % 2)
        agent.flush()
    cli("report", "<i>live</i>", "--server", server.agent_file, "--out", "out", umask=0o022)

    assert "<script" not in page("out")
    assert "<i>live" not in page("out")
    assert all(name in html.unescape(page("out")) for name in AWKWARD)
    assert [row["arm"] for row in rows("out/arms.csv")] == [*AWKWARD[:2], "'=cmd()", "' @SUM(1)", AWKWARD[4]]
    assert [row["arm"] for row in json.loads(Path("out/arms.json").read_text())] == AWKWARD
    assert {stat.S_IMODE(path.stat().st_mode) for path in Path("out").rglob("*.*")} == {0o644}
    printed = cli("status", "<i>live</i>", "--server", server.agent_file).stdout
    assert all(name in printed for name in AWKWARD)


def test_an_agent_with_no_server_has_a_report():
    agent = brigand.Agent("alone", ["a", "b"])
    for number in range(50):
        agent.reward(agent.choose(), number % 2)
    write_report(agent.result(), "out")
    assert sum(int(row["decisions"]) for row in rows("out/arms.csv")) == 50
    assert "<h2>Agents" not in page("out")


def test_an_experiment_that_has_not_begun_has_a_report(server):
    server.admin.create("idle", agents=2)
    write_report(server.admin.status("idle", details=True), "out")
    assert "No rewards have been handed in." in page("out")
    assert Path("out/rounds.csv").read_text().startswith('"round","kind",')
    with pytest.raises(brigand.InputError, match="details=True"):
        write_report(server.admin.status("idle"), "out")


@pytest.mark.parametrize("command", ["run", "simulate"])
def test_a_folder_that_cannot_be_written_is_refused_before_the_work(command):
    Path("taken").touch()
    done = cli(command, "--out", "taken", status=2)
    assert (done.stdout, done.stderr) == ("", "brigand: cannot write a report in taken: it is a file\n")


def test_a_series_of_tasks_lists_them():
    Path("tasks.csv").write_text("task,arm,mean\nmonday,a,0.2\nmonday,b,0.7\ntuesday,a,0.7\ntuesday,b,0.2\n")
    write_report(brigand.run(arms="tasks.csv", agents=1, horizon=500, seed=1), "out")
    assert [(task["name"], task["best_arm"]) for task in rows("out/tasks.csv")] == [("monday", "b"), ("tuesday", "a")]
    assert "tuesday" in page("out")
    assert sum(int(arm["pulls"]) for arm in rows("out/arms.csv")) == 500


def test_the_page_of_a_large_experiment_is_small_and_its_tables_are_whole():
    (spec,), _ = sweep.combinations(None, {"agents": 600, "horizon": 40, "seed": 1})
    table = ArmsTable([f"arm {number}" for number in range(20_000)], [n / 20_000 for n in range(20_000)])
    (definition,) = sweep.definitions(spec, [table])
    write_report(summarizer(simulator.play(definition), now=0, details=True)(), "out")
    assert len(page("out")) < 400_000
    assert (len(rows("out/arms.csv")), len(rows("out/agents.csv"))) == (20_000, 600)


@example([5e-324], "")
@example([1e20, 1e20 + 2**14], "")
@given(st.lists(st.floats(-1e100, 1e100), min_size=1, max_size=5), st.sampled_from(["", "y"]))
def test_any_values_fall_inside_their_chart(values, log):
    axis = chart("title", "x", "y", [series("", enumerate(values))], log=log).y
    assert all(0 <= axis.place(value) <= 100 for value in values)
    assert 2 <= len(axis.ticks) <= 8


def test_a_report_replaces_an_earlier_one_but_never_the_users_file():
    Path("arms.csv").write_text(table := "arm,mean,prompt\na,0.5,long\nb,0.4,other\n")
    assert "would replace your arms.csv" in cli("run", "--arms", "arms.csv", "--out", ".", status=2).stderr
    assert Path("arms.csv").read_text() == table

    write_report(brigand.run(agents=1, horizon=100), "out")
    sweep_results = brigand.simulate(horizon=100, runs=1)
    write_report(sweep_results, "out")
    assert {path.stem for path in Path("out").glob("*.csv")} == {"summary", "runs", "curves", "arms"}
    assert {path.name for path in Path("out/figures").iterdir()} == {"regret-over-time.svg", "regret-over-time.csv"}
    Path("out/runs.csv").write_text("with my remarks")
    with pytest.raises(brigand.InputError, match=r"your runs\.csv"):
        write_report(sweep_results, "out")
    assert Path("out/report.html").exists()


def test_a_figure_steps_aside_for_a_file_of_the_users():
    results = brigand.simulate(horizon=100, runs=1)
    write_report(results, "out")
    Path("out/figures/regret-over-time.svg").write_text("retouched")
    for _ in range(2):
        write_report(results, "out")
    assert Path("out/figures/regret-over-time.svg").read_text() == "retouched"
    assert len(rows("out/figures/regret-over-time-2.csv")) == len(results.curve)
    assert len(list(Path("out/figures").iterdir())) == 3


def test_calls_outlive_a_report_that_has_none():
    replace_report("out", [("calls", {".csv": "paid for"}), ("differing_cases", {".csv": "derived"})])
    replace_report("out", [("summary", {".csv": "of a replay"})])
    assert {path.name for path in Path("out").glob("*.csv")} == {"calls.csv", "summary.csv"}
    replace_report("out", [("calls", {".csv": "more"})])
    assert [path.read_text() for path in Path("out").glob("*.csv")] == ["more"]


def test_a_chart_of_live_traffic_has_dates_percentages_and_its_marks():
    day = 86_400 * 20_000
    points = [(day, 0.01), (day + 12 * 3_600, 0.035)]
    drawn = chart("t", "x", "y", [series("a", points)], time=True, percent=True, marks=[(day + 60, "in"), (0, "out")])
    assert drawn.x.ticks == {"04 Oct": 0, "03:00": 25, "06:00": 50, "09:00": 75, "12:00": 100}
    assert drawn.y.ticks["2%"] == drawn.y.place(0.02) == 50
    assert [text for _, text in drawn.marks] == ["in"]
