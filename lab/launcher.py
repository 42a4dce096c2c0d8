"""`brigand.run`: a real server and M agent processes, for as long as the experiment takes."""

import itertools
import logging
import os
import tempfile
import time
from contextlib import ExitStack, closing, suppress
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError
from brigand.common.results import Result
from brigand.common.rpc.client import Client
from brigand.common.spec.options import BASELINES, Spec, SpecFile
from brigand.common.spec.tables.from_spec import tables_of
from brigand.lab import sweep
from brigand.lab.home import home
from brigand.lab.sites import site_for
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


def run(spec: SpecFile = None, *, observer: Observer | None = None, **options: Any) -> Any:
    """The Result; means over runs if `runs` is above 1; or a list of either if any option is a list.

    `spec` is a spec file's path, and keywords override it. `reward_fn` may be a function, or its name. An exception
    that cuts the run short, even KeyboardInterrupt, has the result so far, or None, as its attribute `result`.
    """
    specs, listed = sweep.combinations(spec, options)
    tables = tables_of(specs[0])
    if tables[0].means is None and not (specs[0].reward_fn or specs[0].server):
        raise InputError(f"{specs[0].arms} has no means to simulate rewards from: add a mean column, or --reward-fn")
    if baseline := next((chosen.algorithm for chosen in specs if chosen.algorithm in BASELINES), None):
        raise InputError(f"{baseline} is a baseline, which only `brigand simulate` plays")
    series, runs = [sweep.definitions(chosen, tables) for chosen in specs], specs[0].runs or 1
    launcher = _Launcher(observer, len(specs) * runs * len(tables), sweeps=listed or runs > 1)
    if specs[0].server and specs[0].family and (listed or runs > 1):
        raise InputError("each run of a sweep starts its family afresh, so on a server give no family, list or runs")
    try:
        with site_for(specs[0]) as site, launcher:
            for chosen, tasks in zip(specs, series, strict=True):
                with closing(site.worker_pool(tasks[0].settings.agents)) as worker_pool:
                    launcher.play_runs(site.host, worker_pool, chosen, tasks)
    except BaseException as error:
        vars(error)["result"] = launcher.outcome(listed=listed)
        raise
    return launcher.outcome(listed=listed)


class _Launcher(ExitStack):
    def __init__(self, observer: Observer | None, experiments: int, *, sweeps: bool) -> None:
        super().__init__()
        self._observer, self._experiments, self._sweeps = observer, experiments, sweeps
        self._numbers = itertools.count(1)
        # The finished runs of each combination of options, and the tasks so far of the run under way.
        self._finished: list[list[Result]] = []
        self._tasks: list[Result] = []

    def outcome(self, *, listed: bool) -> Result | list[Result] | None:
        results = [sweep.over_runs(runs) if self._sweeps else runs[0] for runs in self._finished if runs]
        if results:
            return results if listed else results[0]
        tasks = [task for task in self._tasks if any(task.pulls.values())]
        if not tasks:
            return None
        series = sweep.in_series(tasks)
        # Its last task may have finished, but the series has not.
        return Result(series, state="stopped", ending="stopped") if series.state == "finished" else series

    def play_runs(self, host: str, worker_pool: WorkerPool, spec: Spec, tasks: list[Definition]) -> None:
        # The server is loaded and started only now, while the first agents load.
        if not self._finished and spec.server:
            self._client, self._agent_url = self.enter_context(Client(spec.server)), ""
        elif not self._finished:
            self._serve(host, stores_family=bool(spec.family) and not self._sweeps)
        self._finished.append([])
        for number in range(spec.runs or 1):
            self._tasks = []
            for task in sweep.seeded(tasks, number):
                self._play(worker_pool, spec, task)
            self._finished[-1].append(sweep.in_series(self._tasks))
            if spec.family and self._sweeps:
                # Runs that learned from each other could not be compared.
                self._client.families.forget(spec.family)

    def _serve(self, host: str, *, stores_family: bool) -> None:
        from brigand.server.serving import Server

        priors = home() if stores_family else None
        if priors and os.environ.get("BRIGAND_SERVER"):
            log.warning("run keeps its families in %s, but `brigand family` shows those of BRIGAND_SERVER", priors)
        data = self.enter_context(tempfile.TemporaryDirectory(prefix="brigand-"))
        # Without an observer, nobody would learn the pages' address.
        pages = "127.0.0.1:0" if self._observer else False
        server = self.enter_context(Server(data, listen=f"{host}:0", priors=priors, pages=pages))
        self._client, self._agent_url = self.enter_context(Client(server.admin_url)), server.agent_url
        if self._observer:
            self._observer.serving(server)

    def _play(self, worker_pool: WorkerPool, spec: Spec, definition: Definition) -> None:
        number = next(self._numbers)
        name = spec.name if definition.name == "run" else definition.name
        definition.name = spec.name if number == 1 else f"{spec.name} ({number})"
        definition.followed_by = f"{spec.name} ({number + 1})" if number < self._experiments else ""
        if self._observer:
            self._observer.starting(definition, number, self._experiments)
        self._client.submit(definition)
        worker_pool.assign(
            Worker(definition.name, self._agent_url, spec.reward_fn, spec.concurrency, spec.delay_ms, spec.rule)
        )

        def watch(news: Result) -> None:
            if self._observer:
                self._observer.news(news)
            if not news.over:
                worker_pool.check()

        def keep(result: Result) -> None:
            self._tasks.append(_with_regret(definition, Result(result, name=name, delay_ms=spec.delay_ms)))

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
        result |= sweep.judged(definition, result.best_arm, ~np.isin(definition.arms[:], result.eliminated))
    return result
