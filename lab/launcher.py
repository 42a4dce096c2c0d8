"""`brigand.run`: a real server and M agent processes, for as long as the experiment takes."""

import itertools
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import TYPE_CHECKING, Any, Protocol

import numpy as np

from brigand.agent.worker import Worker
from brigand.common.client import Client
from brigand.common.defining import tables_of
from brigand.common.errors import ExperimentError, InputError
from brigand.common.results import Result
from brigand.common.spec import BASELINES, Spec, SpecFile
from brigand.lab import sweep
from brigand.lab.crew import Crew
from brigand.lab.home import home
from brigand.lab.sites import site_for
from brigand.proto.experiment_pb2 import Definition

if TYPE_CHECKING:
    from brigand.server.serving import Server


class Observer(Protocol):
    """Told how a run is going."""

    def serving(self, server: "Server") -> None: ...

    def starting(self, definition: Definition, number: int, of: int) -> None: ...

    def news(self, news: Result) -> None: ...


def run(spec: SpecFile = None, *, observer: Observer | None = None, **options: Any) -> Any:
    """The Result; means over runs if `runs` is above 1; or a list of either if any option is a list.

    `spec` is a spec file's path, and keywords override it. `reward_fn` may be a function, or its name.
    """
    specs, listed = sweep.combinations(spec, options)
    tables = tables_of(specs[0])
    if tables[0].means is None and not specs[0].reward_fn:
        raise InputError(f"{specs[0].arms} has no means to simulate rewards from: add a mean column, or --reward-fn")
    if baseline := next((chosen.algorithm for chosen in specs if chosen.algorithm in BASELINES), None):
        raise InputError(f"{baseline} is a baseline, which only `brigand simulate` plays")
    series, runs = [sweep.definitions(chosen, tables) for chosen in specs], specs[0].runs or 1
    results = []
    with ExitStack() as stack:
        site, launcher = stack.enter_context(site_for(specs[0])), None
        for chosen, tasks in zip(specs, series, strict=True):
            with closing(site.crew(tasks[0].settings.agents)) as crew:
                # The server is loaded and started only now, while the first agents load.
                if launcher is None:
                    server = stack.enter_context(_local_server(site.host, observer, chosen.family))
                    client = stack.enter_context(Client(server.admin_url))
                    launcher = _Launcher(server, client, observer, len(specs) * runs * len(tables))
                played = [launcher.play_series(crew, chosen, sweep.seeded(tasks, number)) for number in range(runs)]
            results.append(sweep.over_runs(played) if listed or runs > 1 else played[0])
    return results if listed else results[0]


@contextmanager
def _local_server(host: str, observer: Observer | None, family: str | None) -> Iterator["Server"]:
    from brigand.server.serving import Server

    # Without an observer, nobody would learn the pages' address.
    priors, pages = home() if family else None, "127.0.0.1:0" if observer else False
    with (
        tempfile.TemporaryDirectory(prefix="brigand-") as data,
        Server(data, listen=f"{host}:0", priors=priors, pages=pages) as server,
    ):
        yield server


class _Launcher:
    def __init__(self, server: "Server", client: Client, observer: Observer | None, experiments: int) -> None:
        self._client, self._observer, self._experiments = client, observer, experiments
        self._agent_url = server.agent_url
        self._numbers = itertools.count(1)
        if observer:
            observer.serving(server)

    def play_series(self, crew: Crew, spec: Spec, tasks: list[Definition]) -> Result:
        return sweep.in_series([self._play(crew, spec, task) for task in tasks])

    def _play(self, crew: Crew, spec: Spec, definition: Definition) -> Result:
        name, number = definition.name, next(self._numbers)
        if self._experiments > 1:
            definition.name = f"{number} {name}"[:100].strip()
        if self._observer:
            self._observer.starting(definition, number, self._experiments)
        self._client.submit(definition)
        crew.assign(
            Worker(definition.name, self._agent_url, spec.reward_fn, spec.concurrency, spec.delay_ms, spec.rule)
        )

        def watch(news: Result) -> None:
            if self._observer:
                self._observer.news(news)
            if not news.over:
                crew.check()

        result = self._client.wait(definition.name, watch, details=True)
        if result.failure:
            raise ExperimentError(result.failure)
        result |= {"name": name, "delay_ms": spec.delay_ms}
        if result.regret is not None:
            survivors = ~np.isin(definition.arms[:], result.eliminated)
            result |= sweep.judged(definition, result.best_arm, survivors)
            result["curve"] = [[0, 0.0]] + [[row["steps"] * result.agents, row["regret"]] for row in result.round_table]
        return result
