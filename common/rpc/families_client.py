"""Looking at, seeding and forgetting families, whether a server keeps them or a folder does."""

import os
import struct
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Protocol

from brigand.common import limits
from brigand.common.errors import InputError
from brigand.common.results import Result
from brigand.common.rpc import methods
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.proto.families_pb2 import Family, FamilyQuery, History, Task

if TYPE_CHECKING:
    from brigand.common.spec.tables.arms import ArmsTable
    from brigand.common.spec.tables.sources import Source

MAX_PULLS = 1000 * limits.MAX_HORIZON
# An import goes in calls of about this many rows, between which the service is free for experiments.
IMPORT_ROWS = 20_000


class PriorService(Protocol):
    def call(self, method: Method[Request, Reply], request: Request) -> Reply: ...


class Families:
    def __init__(self, service: PriorService) -> None:
        self._service = service

    def list(self) -> list[Result]:
        """Each one's name, kind of reward, and numbers of arms and tasks."""
        return [described(family) for family in self._service.call(methods.LIST_FAMILIES, FamilyQuery()).families]

    def show(self, name: str, *, simulated: bool | None = None) -> Result:
        """With `priors`: each arm's `mean`, `sd` and `worth` in pulls; and `new_arm`: the same for one never seen."""
        shown = self._service.call(methods.SHOW_FAMILY, FamilyQuery(family=_checked(name), simulated=simulated))
        prior, beliefs = shown.prior, []
        for mean, variance in zip(prior.means, prior.variances, strict=True):
            worth = prior.noise / variance if prior.noise else mean * (1 - mean) / variance - 1
            beliefs.append(Result(mean=mean, sd=variance**0.5, worth=worth))
        return Result(
            described(shown.family),
            prior_for="simulated" if shown.simulated else "real",
            priors=dict(zip(shown.arms, beliefs, strict=False)),
            new_arm=beliefs[-1] if beliefs else None,
        )

    def import_table(self, name: str, table: "Source", columns: Mapping[str, str] | str | None = None) -> Result:
        """From a file, a frame or a list of dicts. The numbers of tasks `added`, `replaced` and `unchanged`.

        A task is known by its name.
        """
        from brigand.common.spec.options import Spec
        from brigand.common.spec.tables.arms import read_arms
        from brigand.common.spec.validation import validated

        tables = read_arms(table, validated(Spec, {"columns": columns}).columns, needs_rates=False)
        origin = table if isinstance(table, str | os.PathLike) else "the table"
        if tables[0].task is None or tables[0].successes is None:
            missing = "successes=TITLE,trials=TITLE" if tables[0].successes is None else "task=TITLE"
            raise InputError(
                f"{origin}: a table of past experiments needs the columns task, arm, successes and trials; "
                f"add what is missing or, if it has another title, give that as --columns {missing}"
            )
        counts = Counter[str]()
        for history in _histories(_checked(name), [_task(past, origin) for past in tables]):
            receipt = self._service.call(methods.IMPORT, history)
            counts.update(added=receipt.added, replaced=receipt.replaced, unchanged=receipt.unchanged)
        return Result(name=name, **counts)

    def forget(self, name: str) -> None:
        """Experiments that began before this add nothing to the family afterwards."""
        self._service.call(methods.FORGET, FamilyQuery(family=_checked(name)))


def described(family: Family) -> Result:
    sources = {"real": family.real, "simulated": family.simulated, "imported": family.imported}
    return Result(name=family.name, reward=family.reward, tasks=sum(sources.values()), arms=family.arms, **sources)


def _checked(name: str) -> str:
    # Imported here, since a Client that never touches a family starts sooner without.
    from brigand.common.spec.definition import check_name

    check_name(name)
    return name


def _task(past: "ArmsTable", origin: str | os.PathLike[str]) -> Task:
    trials, successes = past.trials or [], past.successes or []
    if max(trials) > MAX_PULLS:
        raise InputError(f"{origin}: task {past.task!r} has more than the limit of {MAX_PULLS:,} trials of an arm")
    # As `pack_rows` would pack them, with no sums of squares. NumPy is slow on so few numbers.
    table = struct.pack(f"<{2 * len(trials)}d{8 * len(trials)}x", *trials, *successes)
    return Task(name=past.task or "", arms=past.names, table=table)


def _histories(family: str, tasks: list[Task]) -> Iterator[History]:
    history, rows = History(family=family), 0
    for task in tasks:
        if rows >= IMPORT_ROWS:
            yield history
            history, rows = History(family=family), 0
        history.tasks.append(task)
        rows += max(len(task.arms), task.ByteSize() // 100)  # So that long names make no call of over about 2 MB.
    yield history
