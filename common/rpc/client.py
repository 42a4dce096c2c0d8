"""`brigand.Client`: creating, watching and steering a server's experiments."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Self

from brigand.common.errors import InputError, NotFoundError, UnavailableError
from brigand.common.results import Result
from brigand.common.rpc import methods
from brigand.common.rpc.connection import Connection, persistently
from brigand.common.rpc.families_client import Families
from brigand.common.rpc.search_methods import resume, stored_calls
from brigand.common.rpc.urls import ServerUrl, server_or_default
from brigand.proto import control_pb2 as control
from brigand.proto.experiment_pb2 import Definition

# `create` may be started before the server is.
CREATE_PATIENCE_S = 60

# Told the experiment's `state`, how many agents are `awaited`, and its new `rounds`.
Watcher = Callable[[Result], None]


class Client:
    """`server` is a join URL or a file that holds one; by default, BRIGAND_SERVER."""

    def __init__(self, server: ServerUrl | None = None) -> None:
        self.connection = Connection(server_or_default(server))
        self.families = Families(self.connection)

    def create(self, name: str, spec: str | os.PathLike[str] | None = None, **options: Any) -> None:
        """`spec` is a spec file's path. `algorithm="pooled"` with no agents, horizon or budget is for live traffic."""
        # Imported here since the other methods, and the commands made of them, start sooner without.
        from brigand.common.spec.definition import check_name, define
        from brigand.common.spec.tables.from_spec import tables_of
        from brigand.common.spec.validation import gather_options, spec_for_server

        check_name(name)
        chosen = spec_for_server(*gather_options(spec, options))
        table, *more = tables_of(chosen)
        if more:
            raise InputError(f"{chosen.arms} has {len(more) + 1} tasks; create one experiment for each, or use `run`")
        definition = define(name, chosen, table)
        if chosen.cases is not None and not definition.cases.rows:
            raise InputError("cases for a server must be what JSON can hold, within 64 MiB; or use `run`")
        if not (chosen.resume and resume(self.connection, definition, for_s=CREATE_PATIENCE_S)):
            self.submit(definition)

    def submit(self, definition: Definition) -> None:
        persistently(partial(self.connection.call, methods.CREATE, definition), for_s=CREATE_PATIENCE_S)

    def status(self, name: str, *, details: bool = False) -> Result:
        """With `details`, also the tables of rounds and agents."""
        request = control.StatusRequest(experiment=name, details=details)
        return Result(json.loads(self.connection.call(methods.STATUS, request).text))

    def calls(self, name: str) -> dict[str, list[Any]]:
        """Its real calls, as the columns of calls.csv. Empty if it has made none."""
        return stored_calls(self.connection, name)

    def wait(self, name: str, watcher: Watcher | None = None, *, details: bool = False) -> Result:
        """The result, once the experiment is over. Waits for the server and the experiment to come, too."""
        request, told = control.WatchRequest(experiment=name), list[str]()
        despite: tuple[type[UnavailableError | NotFoundError], ...] = (UnavailableError, NotFoundError)
        while True:
            reply = persistently(partial(self.connection.call, methods.WATCH, request), despite=despite)
            news, despite = Result(json.loads(reply.text)), (UnavailableError,)
            request.after_round += len(news.rounds)
            # The server repeats its latest notices each time.
            news["notices"], told = (
                [each for each in news.get("notices", ()) if each not in told],
                news.get("notices", ()),
            )
            if watcher:
                watcher(news)
            if news.over:
                return persistently(partial(self.status, name, details=details))

    def series(self, name: str) -> Iterator[str]:
        """This name, and then that of each experiment which follows it, for as long as each finishes."""
        while name:
            yield name
            try:
                watch = partial(self.connection.call, methods.WATCH, control.WatchRequest(experiment=name))
                news = json.loads(persistently(watch, for_s=CREATE_PATIENCE_S).text)
            except (NotFoundError, UnavailableError):
                return
            name = news["followed_by"] if news["state"] == "finished" else ""

    def experiments(self) -> list[Result]:
        """Each one's name, algorithm, state, and numbers of arms and pulls."""
        found: list[Result] = []
        while page := self.connection.call(
            methods.LIST, control.ListRequest(after=found[-1].name if found else "")
        ).entries:
            found += [
                Result(name=e.name, algorithm=e.algorithm, state=e.state, arms=e.arms, pulls=e.pulls) for e in page
            ]
        return found

    def stop(self, name: str, winner: str | None = None) -> None:
        """End all pulls, or send all live traffic to the winner: by default the best arm, if one clearly is."""
        self.connection.call(methods.STOP, control.StopRequest(experiment=name, winner=winner))

    def resume(self, name: str) -> None:
        """Undo `stop` on live traffic."""
        self.connection.call(methods.CHANGE_ARMS, control.ArmsChange(experiment=name, resume=True))

    def delete(self, name: str) -> None:
        self.connection.call(methods.DELETE, control.DeleteRequest(experiment=name))

    def change_arms(
        self, name: str, *, add: Iterable[str] = (), retire: Iterable[str] = (), min_share: float | None = None
    ) -> None:
        if isinstance(add, str) or isinstance(retire, str):
            raise InputError("add and retire take lists of names")
        change = control.ArmsChange(experiment=name, add=add, retire=retire, min_share=min_share)
        self.connection.call(methods.CHANGE_ARMS, change)

    def close(self) -> None:
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
