"""What the page of a sweep shows: its combinations of options compared, and a row for each run."""

from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from operator import itemgetter
from typing import Any

from brigand.common.results import Result
from brigand.report.charts import Chart, Point, Series, chart, series
from brigand.report.pages import render
from brigand.report.view import Section
from brigand.report.wording import amount, counted

MOST_CURVE_CHARTS = 6
MOST_RUNS = 1_000
_BANDS = "Means over runs. A band holds the middle 80% of them."
# The options that a sweep can vary: what each is called on an axis, and in a legend.
OPTIONS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "algorithm": ("algorithm", str),
    "agents": ("agents", lambda agents: counted(agents, "agent")),
    "horizon": ("horizon", "horizon {:,}".format),
    "budget": ("budget", "budget {:,}".format),
    "delay_ms": ("delay in ms", "{:g} ms delay".format),
}
_MEASURES: dict[tuple[str, str], Callable[[Result], float | None]] = {
    ("Regret", "regret"): lambda result: result.regret,
    ("Rounds", "rounds"): lambda result: result.rounds,
    ("Latency", "p50 in ms"): lambda result: result.get("latency_ms", {}).get("p50"),
}


def options_of(result: Result) -> dict[str, Any]:
    return {key: result.get(key, result.spec.get(key)) for key in OPTIONS}


def sweep_page(results: list[Result]) -> str:
    values = {key: list(dict.fromkeys(options_of(result)[key] for result in results)) for key in OPTIONS}
    if values["horizon"] == values["budget"]:
        del values["horizon"]  # It only followed the budget.
    lists = {key: taken for key, taken in values.items() if len(taken) > 1}
    varied, first = list(lists), results[0]
    spec = first.spec | {key: taken[0] for key, taken in values.items() if taken[0]} | lists
    spec = {key: value for key, value in spec.items() if key in values or key not in OPTIONS}
    runs = ((_label(result, varied or ["algorithm"]), run) for result in results for run in result.run_table)
    return render(
        "sweep.html",
        results=results,
        headline=_headline(results, varied),
        comparisons=Section("Regret", _BANDS, [_against_communication(results, varied), *_curves(results, varied)]),
        trends=Section(
            "Scaling", "", [each for key in varied if key != "algorithm" for each in _trends(results, varied, key)]
        ),
        runs=list(islice(runs, MOST_RUNS)),
        spec=spec | {"seed": first.seed, "runs": first.runs},
    )


def _label(result: Result, keys: Iterable[str]) -> str:
    return ", ".join(OPTIONS[key][1](options_of(result)[key]) for key in keys)


def _grouped(results: list[Result], keys: list[str]) -> dict[str, list[Result]]:
    groups: dict[str, list[Result]] = {}
    for result in results:
        groups.setdefault(_label(result, keys), []).append(result)
    return groups


def _headline(results: list[Result], varied: list[str]) -> str:
    if results[0].regret is None:
        winners = [run["best_arm"] for result in results for run in result.run_table]
        winner = max(dict.fromkeys(winners), key=winners.count)
        return f"{winner or 'No arm'} was named best in {winners.count(winner):,} of {len(winners):,} runs."
    if not varied:
        return f"The mean regret is {amount(results[0].regret)}, for {amount(results[0].messages)} messages."
    least, *_, most = (
        f"{amount(result.regret)} ({_label(result, varied)})" for result in sorted(results, key=itemgetter("regret"))
    )
    return f"The mean regret ranges from {least} to {most}."


def _against_communication(results: list[Result], varied: list[str]) -> Chart | None:
    lines = [
        series(algorithm, sorted((result.messages, result.regret) for result in group if result.regret is not None))
        for algorithm, group in _grouped(results, ["algorithm"]).items()
    ]
    return chart("Regret against communication", "messages", "regret", lines, log="xy") if varied else None


def _curves(results: list[Result], varied: list[str]) -> Iterator[Chart | None]:
    """Algorithms are compared with all else equal: a chart for each combination of the other options."""
    compared = ["algorithm"] if "algorithm" in varied or not varied else varied
    groups = _grouped(results, [key for key in varied if key not in compared])
    for setting, group in islice(groups.items(), MOST_CURVE_CHARTS):
        lines = [Series(_label(result, compared), _banded(result.get("curve", []))) for result in group]
        title = f"Regret over time, with {setting}" if setting else "Regret over time"
        yield chart(title, "pulls by the fleet", "regret", lines)


def _banded(curve: list[dict[str, float]]) -> list[Point]:
    return [Point(row["pulls"], row["regret"], (row["low"], row["high"])) for row in curve]


def _trends(results: list[Result], varied: list[str], key: str) -> Iterator[Chart | None]:
    ordered = sorted(results, key=lambda result: options_of(result)[key])
    groups, axis = _grouped(ordered, [other for other in varied if other != key]), OPTIONS[key][0]
    for (name, unit), measure in _MEASURES.items():
        lines = [
            series(label, ((options_of(result)[key], measure(result)) for result in group))
            for label, group in groups.items()
        ]
        yield chart(f"{name} against {axis}", axis, unit, lines, log="xy")
