"""A sweep's figures. Those of what was varied come first."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

from brigand.common.results import Result
from brigand.report.charts import Chart, Point, Series, chart
from brigand.report.sweeps.summary import Sweep
from brigand.report.view import Row, Section
from brigand.report.wording import is_search

MOST_PANELS = 6
UNEQUAL = 50
# The options that are numbers, and so can be an axis: its name in a title, and on the axis.
AXES = {
    "agents": ("agents", "agents, M"),
    "horizon": ("horizon", "horizon, T"),
    "budget": ("budget", "budget in calls"),
    "delay_ms": ("delay", "delay in ms"),
}
_BARS = "Means over runs. A bar is the mean's 95% confidence interval."

# A value and its interval; or None, where a result has no such figure.
Measure = Callable[[Result], tuple[float, Sequence[float] | None] | None]


def _regret(result: Result) -> tuple[float, Sequence[float] | None] | None:
    return None if result.regret is None else (result.regret, result.regret_interval)


def _found(result: Result) -> tuple[float, Sequence[float]] | None:
    """With the score interval of Wilson (1927): (p + z²/2n ± z·√(p(1-p)/n + z²/4n²)) / (1 + z²/n)."""
    if not is_search(result) or "best_found" not in result:
        return None
    share, slack = result.best_found, 1.96**2 / result.runs
    half = math.sqrt(slack * share * (1 - share) + slack**2 / 4)
    return share, [min(max((share + slack / 2 + side * half) / (1 + slack), 0), 1) for side in (-1, 1)]


def _plain(key: str) -> Measure:
    return lambda result: None if result.get(key) is None else (result[key], None)


def _latency(result: Result) -> tuple[float, None] | None:
    return (result.latency_ms["p50"], None) if "latency_ms" in result else None


def sections(sweep: Sweep) -> Iterator[Section]:
    numbers = [key for key in AXES if key in sweep.varied]
    by_task = [
        *_panels(sweep, "Regret by task", "task", "regret in the task", _task_points("")),
        *_panels(sweep, "Total regret by task", "tasks so far", "total regret", _task_points("total_")),
    ]
    yield Section("Regret by task", "Means over runs. A band is the mean's 95% confidence interval.", by_task)
    for key in numbers:
        yield Section(f"Against {AXES[key][0]}", _BARS, list(_against_option(sweep, key)))
    # A line runs through the values of one option, and there is a line for each combination of the others.
    along = "max_rounds" if "max_rounds" in sweep.varied else next(iter(numbers), "")
    yield Section(
        "Against communication", _BARS, [_against(sweep, cost, along) for cost in ("rounds", "bytes", "messages")]
    )
    if not any(by_task):
        curves = _panels(sweep, "Regret over time", "pulls by the fleet", "regret", _curve_points)
        yield Section("Over time", "Means over runs. A band holds the middle 80% of them.", list(curves))


def _lines(sweep: Sweep, along: str, x: Callable[[Row, Result], float | None], measure: Measure) -> list[Series]:
    lines: dict[str, list[Point]] = {}
    labels = sweep.labels([key for key in sweep.varied if key != along])
    for label, options, result in zip(labels, sweep.options, sweep.results, strict=True):
        points = lines.setdefault(label, [])
        if (across := x(options, result)) is not None and (up := measure(result)) is not None:
            points.append(Point(across, *up))
    return [Series(label, sorted(points, key=lambda point: point.x)) for label, points in lines.items()]


def _varies(lines: list[Series], axis: str) -> bool:
    return len({getattr(point, axis) for line in lines for point in line.points}) > 1


def _against_option(sweep: Sweep, key: str) -> Iterator[Chart | None]:
    name, axis = AXES[key]
    measures: list[tuple[str, str, Measure]] = [
        ("Best arm found", "share of runs", _found),
        ("Regret", "regret", _regret),
        ("Rounds", "rounds", _plain("rounds")),
        ("Bytes", "bytes", _plain("bytes")),
        ("Latency", "median latency in ms", _latency),
    ]
    for title, unit, measure in measures:
        lines, share = _lines(sweep, key, lambda options, _: options.get(key), measure), measure is _found
        # The answers are drawn even where the option made no difference to them; the costs only where it did.
        if measure in (_found, _regret) or _varies(lines, "y"):
            log = "x" if share else "xy"
            if drawn := chart(f"{title} against {name}", axis, unit, lines, log=log, bars=True, percent=share):
                drawn.x.tick_at([point.x for line in lines for point in line.points])
                yield drawn


def _against(sweep: Sweep, cost: str, along: str) -> Chart | None:
    lines = _lines(sweep, along, lambda _, result: result.get(cost), _regret)
    return chart(f"Regret against {cost}", cost, "regret", lines, log="xy", bars=True) if _varies(lines, "x") else None


def _panels(
    sweep: Sweep, title: str, x: str, y: str, points: Callable[[Result], list[Point]]
) -> Iterator[Chart | None]:
    """Algorithms and methods are compared with all else equal: a chart for each combination of the numbers."""
    numbers = [key for key in sweep.varied if key in AXES]
    compared = [key for key in sweep.varied if key not in numbers] or numbers
    settings = sweep.labels([key for key in numbers if key not in compared])
    panels: dict[str, list[Series]] = {}
    for setting, label, result in zip(settings, sweep.labels(compared), sweep.results, strict=True):
        panels.setdefault(setting, []).append(Series(label, points(result)))
    for setting, lines in islice(panels.items(), MOST_PANELS):
        # On a linear scale, the worst of very unequal lines would press the others flat.
        peaks = [max(point.y for point in line.points) for line in lines if line.points]
        log = "xy" if peaks and max(peaks) > UNEQUAL * min(peaks) else ""
        yield chart(f"{title}, with {setting}" if setting else title, x, y, lines, log=log)


def _curve_points(result: Result) -> list[Point]:
    return [Point(row["pulls"], row["regret"], (row["low"], row["high"])) for row in result.get("curve", [])]


def _task_points(prefix: str) -> Callable[[Result], list[Point]]:
    def point(row: Row) -> Point:
        low, high = row[f"{prefix}low"], row[f"{prefix}high"]
        return Point(row["task"], row[f"{prefix}regret"], None if low is None else (low, high))

    return lambda result: [point(row) for row in result.get("task_table", [])]
