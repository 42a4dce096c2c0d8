"""What the page of one experiment shows. However large the experiment, the page is bounded."""

from collections import Counter
from typing import Any

from brigand.common.results import Result
from brigand.report import wording
from brigand.report.charts import Chart, LinearAxis, Point, Series, chart, series
from brigand.report.rendering import render, toml

ARMS_SHOWN = 12
MOST_ROWS = 500


def experiment_page(result: Result, *, served: bool = False) -> str:
    arms = wording.leading_arms(result, ARMS_SHOWN)
    ends = [end for arm in arms for end in result.intervals[arm] or ()]
    # Agents in trouble come first, so that they are among those shown.
    agents = sorted(result.agent_table, key=lambda agent: agent["health"] not in ("lost", "silent"))
    spec = result.spec | ({"delay_ms": result.delay_ms} if result.get("delay_ms") else {})
    return render(
        "experiment.html",
        served=served,
        polls=served and (result.state in wording.UNFINISHED or result.spec.get("live")),
        result=result,
        arms=arms,
        fates=wording.fates(result),
        scale=LinearAxis("mean", ends) if ends else None,
        learning=[_all_arms(result), *_narrowing(result), _regret(result)],
        talking=_communication(result.round_table),
        slowest=_slowest(result),
        agents=agents[:MOST_ROWS],
        health=Counter(agent["health"] for agent in agents),
        tasks=result.get("task_table", [])[-MOST_ROWS:],
        spec=toml(spec | {"seed": result.seed}),
    )


def _all_arms(result: Result) -> Chart | None:
    pulled = [arm for arm, mean in result.means.items() if mean is not None]
    if len(pulled) <= ARMS_SHOWN:
        return None
    pulled.sort(key=result.means.get, reverse=result.spec["goal"] == "maximize")
    points = [Point(rank, result.means[arm], result.intervals[arm]) for rank, arm in enumerate(pulled, 1)]
    return chart(f"All {len(pulled):,} arms tried", "rank", "mean and 95% interval", [Series("", points)])


def _narrowing(result: Result) -> list[Chart | None]:
    rounds = [row for row in result.round_table if row["kind"] not in ("pooled", "final")]
    thetas = {row["phase"]: row["theta"] for row in rounds if row["theta"] is not None}
    counts = ({0: len(result.means)} if rounds else {}) | {row["phase"] or 1: row["arms_left"] for row in rounds}
    extreme = "largest" if result.spec["goal"] == "maximize" else "smallest"
    return [
        chart(f"θ*, the fleet's {extreme} sample", "phase", "θ*", [series("", thetas.items())]),
        chart("Arms left", "phase", "arms", [series("", counts.items())], log="y"),
    ]


def _regret(result: Result) -> Chart | None:
    if result.regret is None or not result.round_table:
        return None
    by_round = [(0, 0), *((row["steps"] * result.agents, row["regret"]) for row in result.round_table)]
    return chart("Regret over time", "pulls by the fleet", "regret", [series("", result.get("curve", by_round))])


def _communication(rounds: list[dict[str, Any]]) -> list[Chart | None]:
    def by_round(title: str, unit: str, **columns: str) -> Chart | None:
        lines = (series(label, ((row["round"], row[key]) for row in rounds)) for key, label in columns.items())
        return chart(title, "round", unit, lines, log="y")

    return [
        by_round("Traffic in each round", "count", bytes="bytes", messages="messages"),
        by_round("Latency, without the waiting", "ms", latency_ms_p50="p50", latency_ms_p99="p99"),
        by_round("Waiting for slower agents", "ms", wait_ms_p50="p50", wait_ms_p99="p99"),
    ]


def _slowest(result: Result) -> dict[str, Any] | None:
    """The agent that was most often the last to report."""
    if result.agents < 2 or not result.round_table:
        return None
    ((rank, rounds),) = Counter(row["slowest_agent"] for row in result.round_table).most_common(1)
    label = next((agent["label"] for agent in result.agent_table if agent["agent"] == rank), "")
    return {"agent": rank, "label": label, "rounds": rounds}
