"""What sharing a prior across tasks gains, risks and costs."""

import csv
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

import brigand
from benchmarks import harness
from brigand.common.rpc import methods
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import pack_rows
from brigand.lab.simulation import play_in_family
from brigand.proto.families_pb2 import Delivery, History, PriorRequest, Task
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore

GAUSSIAN = {"sigma": 1, "sigma_0": 0.1, "sigma_q": 0.5, "tasks": 20, "agents": 1, "horizon": 200, "seed": 1}
GAUSSIAN |= {"algorithm": "central"}
METHODS = ["oracle", "ada-ts", "meta-ts", "none"]
SPREAD = np.linspace(0.1, 0.9, 10)

Row = Sequence[object]


def _mean(values: Any) -> str:
    return f"{np.mean(values):.0f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.0f}"


def _written(means: Array, folder: str) -> Path:
    """An arms table with a task for each row of means."""
    with (path := Path(folder, "tasks.csv")).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["task", "arm", "mean"])
        writer.writerows([task, arm, mean] for (task, arm), mean in np.ndenumerate(means))
    return path


def _interval(result: brigand.Result) -> str:
    return f"{result.regret:.0f} ± {result.regret_interval[1] - result.regret:.0f}"


def drawn() -> None:
    results = (brigand.simulate(**GAUSSIAN, arms=list("abcd")[:arms], method=METHODS) for arms in (2, 4))
    rows = ([len(each[0].pulls), *map(_interval, each)] for each in results)
    harness.table("Gaussian tasks, 3,000 runs: total regret, with its 95% interval", ["Arms", *METHODS], rows)


def _compared(name: str, table: Path, algorithm: str, horizon: int, runs: int) -> Row:
    options = {"arms": table, "algorithm": algorithm, "agents": 2, "horizon": horizon, "runs": runs, "seed": 1}
    alone, shared = brigand.simulate(**options), brigand.simulate(family="f", **options)
    regrets = f"{alone.regret:,.0f}", f"{shared.regret:,.0f}", f"{shared.regret / alone.regret:.2f}"
    return name, algorithm, f"{horizon:,}", runs, *regrets, f"{alone.best_lost:.2%}", f"{shared.best_lost:.2%}"


def real_series(scenarios: Path) -> None:
    header = [
        "Tasks",
        "Algorithm",
        "Horizon",
        "Runs",
        "Regret alone",
        "in a family",
        "Ratio",
        "Lost alone",
        "in a family",
    ]
    settings = [("pooled", 1_000, 2), ("elimination", 1_000, 2), ("elimination", 100_000, 1)]
    names = ("home-runs", "upworthy-1000")
    rows = (_compared(name, scenarios / f"{name}.csv", *setting) for name in names for setting in settings)
    harness.table("Series from real data, 2 agents", header, rows)


def misleading(runs: int = 100) -> None:
    """The 50 tasks are played once, and every run starts from the prior that they left."""

    def row(usual: Array, changed: Array, algorithm: str, agents: int, horizon: int) -> Row:
        def task(means: Array, seed: int) -> Any:
            spec = Spec(algorithm=algorithm, agents=agents, horizon=horizon, seed=seed, family="f")
            return define("task", spec, ArmsTable(list(map(str, range(len(means)))), means.tolist()))

        with closing(FamilyService(FamilyStore.in_memory())) as service:
            for seed in range(50):
                play_in_family(task(usual, seed), service)
            seeds = range(50, 50 + runs)
            misled = [play_in_family(task(changed, seed), service, teaches=False) for seed in seeds]
        options = {"algorithm": algorithm, "agents": agents, "horizon": horizon, "runs": runs, "seed": seeds[0]}
        alone = brigand.simulate(arms={str(arm): mean for arm, mean in enumerate(changed)}, **options)
        shares = (f"{np.mean([run[key] for run in misled]):.1%}" for key in ("best_lost", "best_found"))
        regrets = (_mean([run["regret"] for run in each]) for each in (alone.run_table, misled))
        return algorithm, agents, f"{horizon:,}", *regrets, *shares

    header = ["Algorithm", "Agents", "Horizon", "Regret alone", "misled", "Best lost", "Best found"]
    settings = [("elimination", 2, 1_000), ("elimination", 8, 100_000), ("paper", 2, 1_000), ("pooled", 2, 1_000)]
    rows = (row(SPREAD, SPREAD[[9, *range(1, 9), 0]], *setting) for setting in settings)
    harness.table(f"After 50 tasks the best and worst of 10 arms swap, {runs} runs", header, rows)
    rows = (row(np.array([0.04, 0.058]), np.array([0.12, 0.058]), name, 2, 5_000) for name in ("elimination", "pooled"))
    harness.table(f"After 50 tasks an arm at 4% rises to 12%, past one at 5.8%, {runs} runs", header, rows)


def cost(sizes: Sequence[int] = (100, 100_000), calls: int = 500) -> None:
    """The sizes take turns, so that whatever else the machine does falls on all alike."""
    rng, arms = np.random.default_rng(0), list("abcdefgh")

    def task(name: str, version: int = 0) -> Task:
        pulls = np.full(len(arms), 500.0)
        table = pack_rows([pulls, rng.binomial(500, rng.beta(20, 180, len(arms))), 0 * pulls])
        return Task(name=name, version=version, arms=arms, table=table)

    def timed(service: FamilyService, method: methods.Method[Any, Any], request: Any) -> float:
        started = time.perf_counter()
        service.call(method, request)
        return 1000 * (time.perf_counter() - started)

    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        services = [FamilyService(FamilyStore.in_folder(Path(folder))) for folder in (small, large)]
        for service, size in zip(services, sizes, strict=True):
            for first in range(0, size, 100):
                service.call(methods.IMPORT, History(family="f", tasks=[task(str(first + n)) for n in range(100)]))
        times = np.zeros((calls, len(sizes), 3))
        for call, place in np.ndindex(calls, len(sizes)):
            given = [Delivery(family="f", reward="bounded", task=task(str(call), version)) for version in (1, 2)]
            asking = timed(services[place], methods.ASK, PriorRequest(family="f", reward="bounded", arms=arms))
            times[call, place] = asking, *(timed(services[place], methods.GIVE, delivery) for delivery in given)
        for service in services:
            service.close()
    medians = np.median(times, axis=0)
    rows = [[f"{size:,}", *(f"{ms:.3f}" for ms in row)] for size, row in zip(sizes, medians, strict=True)]
    rows.append(["ratio", *(f"{ratio:.2f}" for ratio in medians[1] / medians[0])])
    harness.table("Median ms a call, 8 arms, on disk", ["Tasks", "Serve a prior", "Add a task", "Replace a task"], rows)


def bulk(tasks: int = 50_000, series: int = 200) -> None:
    """Whole commands, start-up included."""
    rng = np.random.default_rng(0)
    rates = expit(rng.normal(-2, 0.5, (tasks, 1)) + np.linspace(0, 0.35, 8) + rng.normal(0, 0.1, (tasks, 8)))

    def timed(*arguments: object) -> str:
        started, command = time.perf_counter(), [sys.executable, "-m", "brigand", *map(str, arguments)]
        subprocess.run(command, check=True, capture_output=True, env=os.environ | {"BRIGAND_HOME": folder})
        return f"{time.perf_counter() - started:.1f}"

    with tempfile.TemporaryDirectory() as folder:
        lines = (f"{task},{arm},{wins},500\n" for (task, arm), wins in np.ndenumerate(rng.binomial(500, rates)))
        (past := Path(folder, "past.csv")).write_text("task,arm,successes,trials\n" + "".join(lines))
        rows = [(f"import {tasks:,} tasks", timed("family", "import", "f", past))]
        options = (
            "--arms",
            _written(rates[:series], folder),
            *["--family", "f", "--agents", "2", "--horizon", "1000", "--runs", "2"],
        )
        for algorithm in "pooled", "elimination":
            rows.append(
                (
                    f"simulate 2 runs of {series} tasks, {algorithm}",
                    timed("simulate", *options, "--algorithm", algorithm),
                )
            )
    harness.table("Seconds a command, with 8 arms", ["Command", "Seconds"], rows)


def figures(scenarios: Path | None) -> None:
    drawn()
    misleading()
    cost()
    bulk()
    if scenarios:
        real_series(scenarios)
