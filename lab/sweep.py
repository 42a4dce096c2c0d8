"""A spec whose options may be lists: every combination of them, and the mean of each one's runs."""

import itertools
import math
import re
import secrets
from collections.abc import Mapping
from typing import Any

import numpy as np

from brigand.common.algorithms.registry import allow_rule
from brigand.common.errors import InputError
from brigand.common.results import Result, regret_curve
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec, SpecFile, comma_separated
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.spec.validation import gather_options, validated
from brigand.common.stats.regret import gaps
from brigand.proto.experiment_pb2 import Definition

LISTABLE = ("algorithm", "agents", "horizon", "budget", "delay_ms")
# 2,500 or 100,000, but not 200,400, which is far likelier to be a list.
_THOUSANDS = re.compile(r"\d{1,2}(,\d{3})+|\d{3},0\d\d(,\d{3})*")
MOST_COMBINATIONS = 1_000
# An arm whose mean is within this share of the range of the means from the best is as good as the best.
NEAR_BEST = 0.01
# Runs of one sweep differ in the seed's low part, and tasks of one run in its high part.
TASK_SEED_STRIDE = 2**40


def combinations(spec: SpecFile, keywords: Mapping[str, Any]) -> tuple[list[Spec], bool]:
    """The specs, which share one seed, and whether any option was a list."""
    options, origins = gather_options(spec, keywords)
    options.setdefault("seed", secrets.randbelow(10**9))
    for key in ("horizon", "budget"):
        if isinstance(typed := options.get(key), str) and _THOUSANDS.fullmatch(typed):
            number, spaced = typed.replace(",", ""), typed.replace(",", ", ")
            raise InputError(f'{key} {typed} is ambiguous; write {number} for one number, or "{spaced}" for a list')
    lists = {
        key: list(comma_separated(value))
        for key in LISTABLE
        if isinstance(value := options.get(key), list | tuple | range) or (isinstance(value, str) and "," in value)
    }
    if not 0 < math.prod(map(len, lists.values())) <= MOST_COMBINATIONS:
        raise InputError(f"the lists must give 1 to {MOST_COMBINATIONS:,} combinations")
    chosen = (dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values()))
    specs = [validated(Spec, options | choice, origins) for choice in chosen]
    if specs[0].live:
        raise InputError("live traffic is served by brigand.Agent, and cannot be run or simulated")
    if specs[0].rule:
        allow_rule(specs[0].rule)
    return specs, bool(lists)


def definitions(spec: Spec, tables: list[ArmsTable]) -> list[Definition]:
    """One for each task, named for it."""
    return [define(table.task or "run", spec, table) for table in tables]


def seeded(tasks: list[Definition], run: int) -> list[Definition]:
    """Copies for one run. Run 0 of task 0 has the spec's own seed, so `--seed` repeats any single run."""
    copies = [Definition.FromString(task.SerializeToString()) for task in tasks]
    for number, copy in enumerate(copies):
        copy.settings.seed = (copy.settings.seed + run + number * TASK_SEED_STRIDE) % 2**63
    return copies


def judged(definition: Definition, best_arm: str | None, survivors: np.ndarray[Any, Any]) -> dict[str, float]:
    """How an experiment did by its true means."""
    gap = gaps(definition)
    found = best_arm is not None and gap[definition.arms[:].index(best_arm)] == 0
    return {"best_found": float(found), "best_lost": float(not (survivors & (gap <= NEAR_BEST * gap.max())).any())}


SUMMED = ("regret", "rounds", "messages", "bytes", "spent", "failed_calls")
AVERAGED = ("best_found", "best_lost")


def in_series(results: list[Result]) -> Result:
    """The tasks of one run as one result: the last task's, with totals."""
    if len(results) == 1:
        return results[0]
    series = Result(results[-1], tasks=len(results), seed=results[0].seed)
    series |= {key: sum(task[key] for task in results) for key in SUMMED if series.get(key) is not None}
    series |= {key: float(np.mean([task[key] for task in results])) for key in AVERAGED if key in series}
    series["pulls"], series["last_pulls"] = _summed([task.pulls for task in results], 1), results[-1].pulls
    series["task_table"] = [{key: task[key] for key in ("name", "best_arm", "regret", "rounds")} for task in results]
    if series.regret is not None:
        totals = np.cumsum([(0, 0), *((sum(task.pulls.values()), task.regret) for task in results)], axis=0)
        series["curve"] = regret_curve(totals.tolist())
    return series


def _summed(counts: list[dict[str, float]], divisor: int) -> dict[str, float]:
    total: dict[str, float] = {}
    for count in counts:
        for name, value in count.items():
            total[name] = total.get(name, 0) + value
    return total if divisor == 1 else {name: value / divisor for name, value in total.items()}


def over_runs(runs: list[Result]) -> Result:
    """Means over runs, with a row for each in `run_table`, and the regret curve with its band in `curve`."""
    from scipy.special import stdtrit

    first, winners = runs[0], [run.best_arm for run in runs]
    mean = Result({key: first[key] for key in ("algorithm", "agents", "horizon", "seed", "spec", "version")})
    mean |= {key: first[key] for key in ("tasks", "delay_ms") if key in first}
    mean |= {"runs": len(runs), "regret": None, "regret_p95": None, "regret_interval": None}
    figures = [key for key in (*SUMMED, *AVERAGED) if first.get(key) is not None]
    mean |= {key: float(np.mean([run[key] for run in runs])) for key in figures}
    mean["best_arm"] = max(dict.fromkeys(winners), key=winners.count)
    mean["pulls"] = _summed([run.pulls for run in runs], len(runs))
    mean["endings"] = _summed([{run.ending: 1} for run in runs], len(runs))
    for timing in ("latency_ms", "wait_ms") if "latency_ms" in first else ():
        mean[timing] = {key: float(np.mean([run[timing][key] or 0 for run in runs])) for key in ("p50", "p99")}
    if first.regret is not None:
        regrets = np.array([run.regret for run in runs])
        mean["regret_p95"] = float(np.percentile(regrets, 95))
        if len(runs) > 1:
            half = float(stdtrit(len(runs) - 1, 0.975) * regrets.std(ddof=1) / len(runs) ** 0.5)
            mean["regret_interval"] = [mean.regret - half, mean.regret + half]
        mean["curve"] = _band([np.array([(row["pulls"], row["regret"]) for row in run.curve]) for run in runs])
    columns = ("seed", "best_arm", "ending", "latency_ms", "wait_ms", *figures)
    mean["run_table"] = [{key: run[key] for key in columns if key in run} for run in runs]
    return mean


def _band(curves: list[np.ndarray[Any, Any]]) -> list[dict[str, float]]:
    """The mean regret, and its 10th and 90th percentiles, at pulls spaced geometrically."""
    most = max(curve[-1, 0] for curve in curves)
    pulls = np.unique(np.geomspace(max(most / 1e4, 1), max(most, 1), 60).round())
    regrets = np.array([np.interp(pulls, *curve.T) for curve in curves])
    return regret_curve(np.array([pulls, regrets.mean(axis=0), *np.percentile(regrets, [10, 90], axis=0)]).T.tolist())
