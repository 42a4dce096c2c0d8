"""`brigand.run`: a real server and M agent processes, for as long as the experiment takes."""

import itertools
import logging
import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError
from brigand.common.results import Result
from brigand.common.rpc.client import CREATE_PATIENCE_S, Client
from brigand.common.rpc.search_methods import resume, stored_calls
from brigand.common.spec.arm_names import name_of
from brigand.common.spec.options import BASELINES, Spec, SpecFile
from brigand.common.spec.tables.cases import read_cases
from brigand.common.spec.tables.from_spec import tables_of
from brigand.common.spec.tables.sources import is_table
from brigand.lab import aggregation, sweep
from brigand.lab.backends import site_for
from brigand.lab.home import home
from brigand.lab.worker_pool import WorkerPool
from brigand.proto.experiment_pb2 import Definition

if TYPE_CHECKING:
    from brigand.server.serving import Server

log = logging.getLogger(__name__)

# How long a run that is cut short waits for its agents to hand in what they have.
HAND_IN_S = 2.0


class Observer(Protocol):
    """Told how a run is going."""

    def serving(self, server: "Server") -> None: ...

    def starting(self, definition: Definition, number: int, of: int) -> None: ...

    def news(self, news: Result) -> None: ...


def run(
    spec: SpecFile = None, *, observer: Observer | None = None, folder: str | Path | None = None, **options: Any
) -> Any:
    """The Result; means over runs if `runs` is above 1; or a list of either if any option is a list.

    `spec` is a spec file's path, and keywords override it. `reward_fn` may be a function, or its name. Its calls are
    kept in `folder`, or else among the user's data. An exception that cuts the run short, even KeyboardInterrupt, has
    the result so far, or None, as its attribute `result`.
    """
    options["arms"], arms = _named(options.get("arms"))
    specs, listed = sweep.combinations(spec, options)
    if specs[0].cases is not None:
        cases = read_cases(specs[0].cases)
        specs = [replace(each, cases=cases) for each in specs]
    tables, runs = tables_of(specs[0]), specs[0].runs or 1
    _check(specs, simulable=tables[0].means is not None, sweeps=listed or runs > 1)
    series = [sweep.definitions(chosen, tables) for chosen in specs]
    out = None if folder is None else Path(folder)
    launcher = _Launcher(observer, out, arms, len(specs) * runs * len(tables), sweeps=listed or runs > 1)
    try:
        with site_for(specs[0]) as site, launcher:
            for chosen, tasks in zip(specs, series, strict=True):
                with closing(site.worker_pool(tasks[0].settings.agents)) as worker_pool:
                    launcher.play_runs(site.host, worker_pool, chosen, tasks)
    except BaseException as error:
        vars(error)["result"] = launcher.outcome(listed=listed)
        raise
    return launcher.outcome(listed=listed)


def _named(arms: Any) -> tuple[Any, dict[str, Any]]:
    """The arms with names in place of numbers and Enum members; and those, by name, for the reward function."""
    if isinstance(arms, str | os.PathLike) or not isinstance(arms, Iterable) or is_table(arms):
        return arms, {}
    given = list(arms)
    names = [name_of(arm) for arm in given]
    values = {name: arm for name, arm in zip(names, given, strict=True) if type(arm) is not str}
    if isinstance(arms, Mapping) and len(set(names)) == len(names):
        return dict(zip(names, arms.values(), strict=True)), values
    return names, values


def _check(specs: Sequence[Spec], *, simulable: bool, sweeps: bool) -> None:
    first = specs[0]
    if not (first.reward_fn or first.server):
        if not simulable:
            raise InputError(f"{first.arms} has no means to simulate rewards from: add a mean column, or --reward-fn")
        if first.cases is not None or first.resume:
            raise InputError(f"{'resume is' if first.resume else 'cases are'} for real calls: give --reward-fn")
    if baseline := next((chosen.algorithm for chosen in specs if chosen.algorithm in BASELINES), None):
        raise InputError(f"{baseline} is a baseline, which only `brigand simulate` plays")
    if first.server and first.family and sweeps:
        raise InputError("each run of a sweep starts its family afresh, so on a server give no family, list or runs")


class _Launcher(ExitStack):
    def __init__(
        self, observer: Observer | None, out: Path | None, arms: dict[str, Any], experiments: int, *, sweeps: bool
    ) -> None:
        super().__init__()
        self._observer, self._out, self._arms = observer, out, arms
        self._experiments, self._sweeps, self._numbers = experiments, sweeps, itertools.count(1)
        # The finished runs of each combination of options, and the tasks so far of the run under way.
        self._finished: list[list[Result]] = []
        self._tasks: list[Result] = []

    def outcome(self, *, listed: bool) -> Result | list[Result] | None:
        results = [_over_runs(runs) if self._sweeps else runs[0] for runs in self._finished if runs]
        if results:
            return results if listed else results[0]
        tasks = [task for task in self._tasks if any(task.pulls.values())]
        if not tasks:
            return None
        series = _in_series(tasks)
        # Its last task may have finished, but the series has not.
        return Result(series, state="stopped", ending="stopped") if series.state == "finished" else series

    def play_runs(self, host: str, worker_pool: WorkerPool, spec: sweep.Combination, tasks: list[Definition]) -> None:
        # The server is loaded and started only now, while the first agents load.
        if not self._finished and spec.server:
            self._client, self._agent_url = self.enter_context(Client(spec.server)), ""
            self._store_for(spec, tasks[0])
        elif not self._finished:
            self._serve(host, self._store_for(spec, tasks[0]), stores_family=bool(spec.family) and not self._sweeps)
        self._finished.append([])
        for number in range(spec.runs or 1):
            self._tasks = []
            for task in sweep.seeded(tasks, number):
                self._play(worker_pool, spec, task)
            self._finished[-1].append(_in_series(self._tasks))
            if spec.family and self._sweeps:
                # Runs that learned from each other could not be compared.
                self._client.families.forget(spec.family)

    def _store_for(self, spec: Spec, first: Definition) -> Path | None:
        """None unless this machine is to keep real calls."""
        if not (spec.reward_fn or (self._out and (spec.server or first.cases.names))):
            return None
        from brigand.lab import saved_runs

        if not spec.server and spec.reward_fn:
            return self.enter_context(saved_runs.store_for(spec, first, self._out))
        if not spec.resume and (spec.server or (self._out and saved_runs.kept_in(self._out))):
            saved_runs.refuse_to_replace(self._out)
        return None

    def _serve(self, host: str, store: Path | None, *, stores_family: bool) -> None:
        from brigand.server.serving import Server

        priors = home() if stores_family else None
        if priors and os.environ.get("BRIGAND_SERVER"):
            log.warning("run keeps its families in %s, but `brigand family` shows those of BRIGAND_SERVER", priors)
        data = self.enter_context(tempfile.TemporaryDirectory(prefix="brigand-"))
        # Without an observer, nobody would learn the pages' address.
        pages = "127.0.0.1:0" if self._observer else False
        server = self.enter_context(Server(data, listen=f"{host}:0", priors=priors, pages=pages, store=store))
        self._client, self._agent_url = self.enter_context(Client(server.admin_url)), server.agent_url
        if self._observer:
            self._observer.serving(server)

    def _play(self, worker_pool: WorkerPool, spec: sweep.Combination, definition: Definition) -> None:
        number = next(self._numbers)
        name = spec.name if definition.name == "run" else definition.name
        definition.name = spec.name if number == 1 else f"{spec.name} ({number})"
        definition.followed_by = f"{spec.name} ({number + 1})" if number < self._experiments else ""
        if self._observer:
            self._observer.starting(definition, number, self._experiments)
        if not (spec.resume and resume(self._client.connection, definition, for_s=CREATE_PATIENCE_S)):
            self._client.submit(definition)
        worker = Worker(definition.name, self._agent_url, spec.reward_fn, spec.concurrency, spec.delay_ms, spec.rule)
        worker_pool.assign(replace(worker, algorithm=spec.algorithm, arms=self._arms, cases=spec.cases, direct=True))

        def watch(news: Result) -> None:
            if self._observer:
                self._observer.news(news)
            for notice in () if self._observer else news.notices:
                log.warning("%s", notice)
            if not news.over:
                worker_pool.check()

        def keep(result: Result) -> None:
            result = Result(result, name=name, delay_ms=spec.delay_ms, **spec.facts())
            self._tasks.append(_with_regret(definition, result))
            # A command with no --out would only drop them.
            wanted = self._out or not self._observer
            if wanted and (calls := stored_calls(self._client.connection, definition.name)):
                result["call_table"] = calls

        try:
            result = self._client.wait(definition.name, watch, details=True)
        except BaseException:
            with suppress(BrigandError):
                keep(self._stopped(definition.name))
            raise
        keep(result)
        if result.failure:
            raise ExperimentError(result.failure)

    def _stopped(self, name: str) -> Result:
        deadline = time.monotonic() + HAND_IN_S
        with suppress(KeyboardInterrupt):
            self._client.stop(name)
            while self._client.status(name).state == "stopping" and time.monotonic() < deadline:
                time.sleep(0.05)
        return self._client.status(name, details=True)


def _with_regret(definition: Definition, result: Result) -> Result:
    """Adds what only the true means can tell."""
    if result.regret is not None:
        survivors = ~np.isin(definition.arms[:], result.eliminated)
        result |= aggregation.judged(definition, result.best_arm, survivors, result.get("top") or ())
    return result


def _in_series(tasks: list[Result]) -> Result:
    return _with_calls(aggregation.in_series(tasks), tasks, "task", "name") if tasks[1:] else tasks[0]


def _over_runs(runs: list[Result]) -> Result:
    return _with_calls(aggregation.over_runs(runs), runs, "seed", "seed")


def _with_calls(whole: Result, parts: list[Result], title: str, key: str) -> Result:
    """Adds the calls of all the parts, and a column of this title that has each part's `key`."""
    if called := [part for part in parts if "call_table" in part]:
        columns = {name: [cell for part in called for cell in part.call_table[name]] for name in called[0].call_table}
        whole["call_table"] = columns | {title: [part[key] for part in called for _ in part.call_table["arm"]]}
    return whole
