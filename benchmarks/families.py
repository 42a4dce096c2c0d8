"""What sharing a prior across tasks gains, risks and costs.

python -m benchmarks.families [--scenarios FOLDER] [--only SECTION]
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import expit

import brigand
from benchmarks import harness
from brigand.common.algorithms.meta_ts import GaussianHierarchy
from brigand.common.rpc import methods
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import pack_rows
from brigand.common.stats.regret import gaps
from brigand.lab.simulator import play, play_in_family
from brigand.proto.families_pb2 import Delivery, History, PriorRequest, Task
from brigand.server.families.deliveries import request_for
from brigand.server.families.service import FamilyService
from brigand.server.families.store import FamilyStore

PAGE = GaussianHierarchy(sigma=1, sigma_0=0.1, sigma_q=0.5)
TASKS, STEPS = 20, 200
SPREAD = np.linspace(0.1, 0.9, 10)

Row = Sequence[object]


def _mean(values: Any) -> str:
    return f"{np.mean(values):.0f} ± {np.std(values, ddof=1) / len(values) ** 0.5:.0f}"


def _written(means: Array, folder: str, **columns: float) -> Path:
    """An arms table with a task for each row of means."""
    with (path := Path(folder, "tasks.csv")).open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["task", "arm", "mean", *columns])
        writer.writerows([task, arm, mean, *columns.values()] for (task, arm), mean in np.ndenumerate(means))
    return path


def _gaussian_tasks(arms: int, runs: int) -> tuple[Array, Array]:
    """γ for each run, and the means of its tasks. More runs begin with the same ones."""
    normals = np.random.default_rng(arms).standard_normal((runs, TASKS + 1, arms))
    gammas = PAGE.sigma_q * normals[:, 0]
    return gammas, gammas[:, None] + PAGE.sigma_0 * normals[:, 1:]


def _all_runs_at_once(gammas: Array, means: Array, learner: str) -> Array:
    """Each run's regret, from the product's closed forms on whole arrays of runs."""
    rng, runs = np.random.default_rng(0), np.arange(len(means))
    terms, regrets = np.zeros((2, *gammas.shape)), np.zeros(len(runs))
    for task in means.swapaxes(0, 1):
        meta = PAGE.meta_posterior(terms)
        priors = {"known prior": (gammas, 0), "Meta-TS": (meta.draw(rng), 0)}
        gamma, doubt = priors.get(learner, meta)
        pulls, totals = np.zeros((2, *task.shape))
        for _ in range(STEPS):
            arms = PAGE.posterior(gamma, pulls, totals, doubt).draw(rng).argmax(axis=1)
            pulls[runs, arms] += 1
            totals[runs, arms] += rng.normal(task[runs, arms], PAGE.sigma)
        regrets += (pulls * (task.max(axis=1, keepdims=True) - task)).sum(axis=1)
        if learner != "no sharing":
            terms += PAGE.term(pulls, totals)
    return regrets


def _by_class(means: Array, method: str, seed: int) -> float:
    learner = brigand.GaussianMetaTS(PAGE.sigma, PAGE.sigma_0, PAGE.sigma_q, *means.shape, seed=seed, method=method)
    rng, regret = np.random.default_rng([1, seed]), 0.0
    for i, task in enumerate(means):
        gaps = task.max() - task
        for t in range(STEPS):
            arm = learner.take_action(i, t)
            learner.receive_reward(i, t, arm, rng.normal(task[arm], PAGE.sigma), episode_finished=t == STEPS - 1)
            regret += gaps[arm]
    return regret


def _by_service(means: Array, seed: int) -> float:
    with tempfile.TemporaryDirectory() as folder:
        options = {"algorithm": "pooled", "agents": 1, "horizon": STEPS, "family": "f", "runs": 1, "seed": seed}
        return float(brigand.simulate(arms=_written(means, folder, sd=PAGE.sigma), **options).regret)


def closed_forms(runs: int = 3_000) -> None:
    learners = ("known prior", "AdaTS", "Meta-TS", "no sharing")
    rows = ([k, *(_mean(_all_runs_at_once(*_gaussian_tasks(k, runs), name)) for name in learners)] for k in (2, 4))
    harness.table(f"Gaussian tasks: total regret ± its standard error, {runs:,} runs", ["Arms", *learners], rows)


def service(runs: int = 100) -> None:
    def row(arms: int) -> Row:
        series = list(enumerate(_gaussian_tasks(arms, runs)[1]))
        ada, meta = ([_by_class(means, method, seed) for seed, means in series] for method in ("ada-ts", "meta-ts"))
        served = [_by_service(means, seed) for seed, means in series]
        return arms, _mean(ada), _mean(meta), _mean(served), f"{np.mean(served) / np.mean(meta):.2f}"

    header = ["Arms", "class, ada-ts", "class, meta-ts", "service, told nothing", "service / meta-ts"]
    harness.table(f"The classes and the service on the first {runs} of those runs", header, map(row, (2, 4)))


def _compared(name: str, table: Path, algorithm: str, horizon: int, runs: int) -> Row:
    options = {"arms": table, "algorithm": algorithm, "agents": 2, "horizon": horizon, "runs": runs, "seed": 1}
    alone, shared = brigand.simulate(**options), brigand.simulate(family="f", **options)
    regrets = f"{alone.regret:,.0f}", f"{shared.regret:,.0f}", f"{shared.regret / alone.regret:.2f}"
    return name, algorithm, f"{horizon:,}", runs, *regrets, f"{alone.best_lost:.2%}", f"{shared.best_lost:.2%}"


def _made_series() -> Iterator[tuple[str, Array]]:
    rng = np.random.default_rng(0)
    levels, deviations = rng.standard_normal((100, 1)), rng.standard_normal((100, 6))
    yield "rise and fall by a factor", expit(-2.5 + levels + np.linspace(-0.3, 0.3, 6) + 0.05 * deviations)
    yield "rise and fall by an amount", rng.uniform(0.15, 0.85, (100, 1)) + np.linspace(-0.05, 0.05, 6)
    yield "rise and fall, no arm favoured", expit(-2.5 + levels + 0.2 * deviations)


def _print_comparisons(title: str, tables: Iterable[tuple[str, Path]]) -> None:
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
    settings = [("pooled", 1_000, 1), ("elimination", 1_000, 4), ("elimination", 100_000, 2)]
    harness.table(title, header, (_compared(*table, *setting) for table in tables for setting in settings))


def made_series() -> None:
    with tempfile.TemporaryDirectory() as folder:
        tables = ((name, _written(means, folder)) for name, means in _made_series())
        _print_comparisons("100 tasks of 6 arms that move together, 2 agents", tables)


def real_series(scenarios: Path) -> None:
    tables = [(name, scenarios / f"{name}.csv") for name in ("home-runs", "upworthy-1000")]
    _print_comparisons("Series from real data, 2 agents", tables)


def misleading(runs: int = 100) -> None:
    """The 50 tasks are played once, and every run starts from the prior that they left."""

    def row(usual: Array, changed: Array, algorithm: str, agents: int, horizon: int) -> Row:
        def task(means: Array, seed: int) -> Any:
            spec = Spec(algorithm=algorithm, agents=agents, horizon=horizon, seed=seed, family="f")
            return define("task", spec, ArmsTable(list(map(str, range(len(means)))), means.tolist()))

        with closing(FamilyService(FamilyStore.in_memory())) as service:
            for seed in range(50):
                play_in_family(task(usual, seed), service)
            prior = service.call(methods.ASK, request_for(task(usual, 0)))
        alone, misled, lost = [], [], []
        for seed in range(50, 50 + runs):
            swapped = task(changed, seed)
            alone.append(play(swapped).totals.pulls @ gaps(swapped))
            swapped.prior.CopyFrom(prior)
            played = play(swapped)
            misled.append(played.totals.pulls @ gaps(swapped))
            lost.append((played.eliminated()[0], played.leader() == 0))
        return algorithm, agents, f"{horizon:,}", _mean(alone), _mean(misled), *(f"{x:.1%}" for x in np.mean(lost, 0))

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


SECTIONS = {section.__name__: section for section in (closed_forms, service, made_series, misleading, cost)}


def figures(scenarios: Path | None) -> None:
    for section in SECTIONS.values():
        section()
    if scenarios:
        real_series(scenarios)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scenarios", type=Path, help="a folder with home-runs.csv and upworthy-1000.csv")
    parser.add_argument("--only", choices=[*SECTIONS, "real_series"])
    options = parser.parse_args()
    if options.only == "real_series" and not options.scenarios:
        parser.error("real_series needs --scenarios")
    elif options.only == "real_series":
        real_series(options.scenarios)
    elif options.only:
        SECTIONS[options.only]()
    else:
        figures(options.scenarios)
