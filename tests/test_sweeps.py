"""Sweeps: which combinations are played, what they are called, their figures, and how to repeat them."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from conftest import cli, cli_json
from reading_reports import chart_titles, page, rows, save_spec, specs
from scipy.stats import binomtest

import brigand
from brigand import write_report
from brigand.report.sweeps.summary import Sweep

SMALL = {"arms": {"a": 0.2, "b": 0.4, "c": 0.6}, "agents": 2, "horizon": 300, "runs": 2, "seed": 1}
SVG = "{http://www.w3.org/2000/svg}"


def labels(results):
    sweep = Sweep(results)
    return sweep.labels(sweep.varied)


def test_a_sweep_leads_with_what_was_varied_and_saves_each_figure():
    lists = "--algorithm", "central,elimination,independent", "--agents", "2,16"
    results = cli_json("simulate", *lists, "--horizon", 100, "--runs", 3, "--out", "out")

    titles = chart_titles("out")
    assert titles == [
        *(f"{figure} against agents" for figure in ("Regret", "Rounds", "Bytes")),
        *(f"Regret against {cost}" for cost in ("rounds", "bytes", "messages")),
        *(f"Regret over time, with {agents} agents" for agents in (2, 16)),
    ]
    assert [len(list(Path("out/figures").glob(kind))) for kind in ("*.svg", "*.csv")] == [len(titles)] * 2
    plotted = [
        [row["series"], *map(float, [*row.values()][1:])] for row in rows("out/figures/regret-against-agents.csv")
    ]
    assert plotted == [[each.algorithm, each.agents, each.regret, *each.regret_interval] for each in results]
    runs = rows("out/runs.csv")
    assert len(runs) == 18
    assert sum(float(run["regret"]) for run in runs[:3]) / 3 == pytest.approx(results[0].regret)
    assert [again.regret for again in brigand.simulate(save_spec("out"))] == [result.regret for result in results]

    def legend(name):
        groups = ElementTree.parse(f"out/figures/{name}.svg").findall(f".//{SVG}g[@fill]")
        return {group.find(f"{SVG}text").text: group.get("fill") for group in groups}

    # The central sampler has no bytes, and the others keep their colours without it.
    assert legend("regret-against-bytes").items() < legend("regret-against-rounds").items()
    assert "agents, M (log scale)" in Path("out/figures/regret-against-agents.svg").read_text()


def test_the_terminal_leads_with_what_was_varied():
    header, *_, note = cli("simulate", "--horizon", "50,80", "--runs", 1).stdout.splitlines()
    assert header.split()[:2] == ["horizon", "regret"]
    assert note.startswith("With elimination, 4 agents. Means over 1 run,")


def test_a_rule_takes_the_place_of_elimination_alone():
    Path("lax.py").write_text(
        "import brigand\nclass Lax(brigand.Rule):\n    def margins(self, *_):\n        return 9\n"
    )
    options = SMALL | {"algorithm": "elimination,paper,demab", "horizon": 30_000}
    ruled, plain = brigand.simulate(rule="lax:Lax", **options), brigand.simulate(**options)
    assert labels(ruled) == ["lax:Lax", "paper", "demab"]
    assert [mine.regret == theirs.regret for mine, theirs in zip(ruled, plain, strict=True)] == [False, True, True]
    with pytest.raises(brigand.InputError, match="takes the place of elimination"):
        brigand.simulate(rule="lax:Lax", algorithm="paper,demab")


def test_a_class_in_a_script_stands_in_a_list_however_long_the_sweep_takes():
    Path("study.py").write_text(
        """import brigand, brigand.lab.backends
class First(brigand.Algorithm):
    def agent_step(self, agent, message): agent.pull([0])
    def coordinator_step(self, fleet, reports): fleet.finish(0)
if __name__ == "__main__":
    brigand.lab.backends.WORTH_SHARING_S = 0
    results = brigand.simulate(arms={"a": 0.25, "b": 0.5}, algorithm=[First, "paper"], horizon=10, runs=3)
    brigand.write_report(results, "out")
"""
    )
    subprocess.run([sys.executable, "study.py"], check=True, env=os.environ | {"LOKY_MAX_CPU_COUNT": "2"})
    assert next((row["algorithm"], row["regret"]) for row in rows("out/summary.csv")) == ("__main__:First", "10.0")
    assert cli_json("simulate", save_spec("out"))[0].regret == 10


def test_rounds_is_a_list_for_the_algorithms_that_take_it():
    results = brigand.simulate(algorithm="pooled,central", rounds="3,10", **SMALL)
    assert labels(results) == ["pooled, 3 rounds", "pooled, 10 rounds", "central"]
    assert [result.rounds for result in results] == [3, 10, 300]
    write_report(results, "out")
    points = rows("out/figures/regret-against-rounds.csv")
    assert [row["series"] for row in points] == ["pooled", "pooled", "central"]
    assert [again.regret for again in brigand.simulate(save_spec("out"))] == [result.regret for result in results]


def test_results_of_separate_commands_are_told_apart():
    Path("tasks.csv").write_text("task,arm,mean\n" + "".join(f"{task},a,0.3\n{task},b,0.5\n" for task in range(6)))
    options = SMALL | {"arms": "tasks.csv", "algorithm": "pooled", "horizon": 30}
    alone, shared = brigand.simulate(**options), brigand.simulate(family="f", **options)
    write_report([alone, shared], "out")
    assert f"from {shared.regret:.3g} (family f) to {alone.regret:.3g} (no family)." in page("out")
    assert [tomllib.loads(spec).get("family") for spec in specs("out")] == [None, "f"]

    assert labels([brigand.simulate(goal=goal, **SMALL) for goal in ("maximize", "minimize")])[1] == "goal minimize"
    assert labels([brigand.simulate(**SMALL | {"seed": seed}) for seed in (1, 5)]) == ["seed 1", "seed 5"]


def test_users_text_stays_text_in_a_figure():
    for name in "<b>&\x01.csv", "=1.csv":
        Path(name).write_text("arm,mean\na,0.1\nb,0.9\n")
    write_report([brigand.simulate(**SMALL | {"arms": name}) for name in ("<b>&\x01.csv", "=1.csv")], "out")
    texts = [text.text for text in ElementTree.parse("out/figures/regret-over-time.svg").iter(f"{SVG}text")]
    assert texts[-2:] == ["<b>&\\x01.csv", "=1.csv"]
    assert rows("out/figures/regret-over-time.csv")[-1]["series"] == "'=1.csv"


def test_a_sweep_of_budgets_leads_with_the_best_arm_found_and_can_be_repeated():
    results = brigand.simulate(budget=[200, 400], runs=2)
    write_report(results, "out")
    assert chart_titles("out")[0] == "Best arm found against budget"
    for result, row in zip(results, rows("out/figures/best-arm-found-against-budget.csv"), strict=True):
        interval = binomtest(round(2 * result.best_found), 2).proportion_ci(method="wilson")
        assert [float(row["low"]), float(row["high"])] == pytest.approx(interval, abs=1e-4)
    assert labels(results) == ["budget 200", "budget 400"]
    assert [again.regret for again in brigand.simulate(save_spec("out"))] == [result.regret for result in results]


def test_a_real_sweep_plots_latency_against_delay():
    write_report(brigand.run(arms={"a": 0.2, "b": 0.6}, agents=1, horizon=300, delay_ms=[0, 2]), "out")
    assert {"Regret against delay", "Latency against delay"} <= set(chart_titles("out"))
    assert [float(run["delay_ms"]) for run in rows("out/runs.csv")] == [0, 2]


def test_a_sweep_of_real_calls_lists_them_all():
    results = brigand.run(arms=["a", "b"], reward_fn=lambda arm: float(arm == "a"), agents=1, budget=[6, 9])
    write_report(results, "out")
    assert [row["options"] for row in rows("out/calls.csv")] == ["budget 6"] * 6 + ["budget 9"] * 9
