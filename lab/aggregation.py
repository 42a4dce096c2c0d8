"""Results put together: the tasks of a series into one run, and runs into their means."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from brigand.common.results import Result, regret_curve
from brigand.common.stats.evidence import Array
from brigand.common.stats.regret import gaps
from brigand.proto.experiment_pb2 import Definition

# An arm whose mean is within this share of the range of the means from the best is as good as the best.
NEAR_BEST = 0.01
SUMMED = ("regret", "rounds", "messages", "bytes", "spent", "failed_calls")
AVERAGED = ("best_found", "best_lost", "top_found")
_SHARED = ("algorithm", "agents", "horizon", "seed", "spec", "version", "tasks", "delay_ms", "method", "options")


def judged(definition: Definition, best_arm: str | None, survivors: Array, top: Sequence[str] = ()) -> dict[str, float]:
    """How an experiment did by its true means."""
    gap, names = gaps(definition), definition.arms[:]
    found = best_arm is not None and gap[names.index(best_arm)] == 0
    marks = {"best_found": float(found), "best_lost": float(not (survivors & (gap <= NEAR_BEST * gap.max())).any())}
    if wanted := min(definition.settings.top, len(names)):
        marks["top_found"] = float((gap[np.isin(names, top)] <= np.sort(gap)[wanted - 1]).sum() / wanted)
    return marks


def in_series(results: list[Result]) -> Result:
    """The tasks of one run as one result: the last task's, with totals."""
    if len(results) == 1:
        return results[0]
    series = Result(results[-1], tasks=len(results), seed=results[0].seed, spec=results[0].spec)
    series |= {key: sum(task[key] for task in results) for key in SUMMED if series.get(key) is not None}
    series |= {key: float(np.mean([task[key] for task in results])) for key in AVERAGED if key in series}
    series["pulls"], series["last_pulls"] = _summed(task.pulls for task in results), results[-1].pulls
    series["task_table"] = [{key: task[key] for key in ("name", "best_arm", "regret", "rounds")} for task in results]
    if series.regret is not None:
        series |= by_task([sum(task.pulls.values()) for task in results], [task.regret for task in results])
    return series


def by_task(pulls: Sequence[float], regrets: Sequence[float]) -> dict[str, Any]:
    """The keys of a series that follow from each task's pulls and regret."""
    totals = np.cumsum([[0, *pulls], [0, *regrets]], axis=1)
    return {"tasks": len(pulls), "task_regret": list(regrets), "curve": regret_curve(totals.T.tolist())}


def _summed(counts: Iterable[dict[str, float]], divisor: int = 1) -> dict[str, float]:
    total: Counter[str] = Counter()
    for count in counts:
        total.update(count)
    return {name: value if divisor == 1 else value / divisor for name, value in total.items()}


def over_runs(runs: list[Result]) -> Result:
    """Means over runs, with a row for each in `run_table`, and the regret curve with its band in `curve`."""
    first = runs[0]
    mean = Result({key: first[key] for key in _SHARED if key in first})
    mean |= {"runs": len(runs), "regret": None, "regret_p95": None, "regret_interval": None}
    figures = [key for key in (*SUMMED, *AVERAGED) if first.get(key) is not None]
    mean |= {key: float(np.mean([run[key] for run in runs])) for key in figures}
    mean["best_arm"] = Counter(run.best_arm for run in runs).most_common(1)[0][0]
    if first.get("top"):
        mean["top"] = [arm for arm, _ in Counter(arm for run in runs for arm in run.top).most_common(len(first.top))]
    mean["pulls"] = _summed((run.pulls for run in runs), len(runs))
    mean["endings"] = _summed(({run.ending: 1} for run in runs), len(runs))
    for timing in ("latency_ms", "wait_ms") if "latency_ms" in first else ():
        mean[timing] = {key: float(np.mean([run[timing][key] or 0 for run in runs])) for key in ("p50", "p99")}
    if first.regret is not None:
        regrets = np.array([run.regret for run in runs])
        ((_, *interval),) = _with_intervals(regrets[:, None])
        mean |= {"regret_p95": float(np.percentile(regrets, 95)), "regret_interval": interval if runs[1:] else None}
        mean["curve"] = _band([np.array([(row["pulls"], row["regret"]) for row in run.curve]) for run in runs])
    if "task_regret" in first:
        mean["task_table"] = _task_table(np.array([run.task_regret for run in runs]))
        mean["task_regret"] = [task["regret"] for task in mean.task_table]
    columns = ("seed", "best_arm", "top", "ending", "latency_ms", "wait_ms", *figures)
    mean["run_table"] = [{key: run[key] for key in columns if key in run} for run in runs]
    return mean


def _with_intervals(values: Array) -> list[list[Any]]:
    """For each column: its mean, and the ends of Student's 95% interval, mean ± t·s/√n. One row gives no interval."""
    from scipy.special import stdtrit

    means, runs = values.mean(axis=0), len(values)
    if runs == 1:
        return [[mean, None, None] for mean in means.tolist()]
    half = stdtrit(runs - 1, 0.975) * values.std(axis=0, ddof=1) / runs**0.5
    return list(np.array([means, means - half, means + half]).T.tolist())


def _task_table(regrets: Array) -> list[dict[str, Any]]:
    """`regrets` has a row for each run."""
    columns = ("task", "regret", "low", "high", "total_regret", "total_low", "total_high")
    rows = enumerate(zip(_with_intervals(regrets), _with_intervals(regrets.cumsum(axis=1)), strict=True), 1)
    return [dict(zip(columns, (task, *own, *total), strict=True)) for task, (own, total) in rows]


def _band(curves: list[Array]) -> list[dict[str, float]]:
    """The mean regret, and its 10th and 90th percentiles, at pulls spaced geometrically."""
    most = max(curve[-1, 0] for curve in curves)
    pulls = np.unique(np.geomspace(max(most / 1e4, 1), max(most, 1), 60).round())
    regrets = np.array([np.interp(pulls, *curve.T) for curve in curves])
    return regret_curve(np.array([pulls, regrets.mean(axis=0), *np.percentile(regrets, [10, 90], axis=0)]).T.tolist())
