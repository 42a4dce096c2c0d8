"""The prior service: the answer to each call. It knows nothing of SQL, sockets or experiments.

A family keeps every task's evidence, and a pool of sums for each model in use: one for real experiments and one for
simulated ones. Imported tasks feed both. A pool is made when it is first needed, from the tasks that are stored.
"""

import time
import unicodedata
from collections.abc import Callable, Container, Iterable, Sequence
from itertools import islice
from typing import Any

from brigand.common import limits
from brigand.common.errors import ConflictError, InputError, NotFoundError
from brigand.common.rpc import methods
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.spec.definition import check_name
from brigand.common.stats.random_streams import FAMILY, random_stream
from brigand.proto import families_pb2 as wire
from brigand.report.wording import counted
from brigand.server.families.accumulators import BATCH_ARMS, ModelAccumulator
from brigand.server.families.checks import check_delivery, check_request, check_tasks
from brigand.server.families.store import FamilyStore, arms_of

MAX_FAMILIES = 100_000
# Sets of explicit hyperparameters in one family. Each is updated by every task.
MAX_GIVEN_MODELS = 20
_SOURCES = {False: "real", True: "simulated"}


class FamilyService:
    """Called as a Connection to the service is."""

    def __init__(self, store: FamilyStore) -> None:
        self._store, self.close = store, store.close
        self._answers: dict[Method[Any, Any], Callable[[Any], Any]] = {
            methods.ASK: self._ask,
            methods.GIVE: self._give,
            methods.LIST_FAMILIES: lambda _: wire.FamilyListing(families=store.families()),
            methods.SHOW_FAMILY: self._show,
            methods.IMPORT: self._import,
            methods.FORGET: self._forget,
        }

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        with self._store.transaction():
            reply: Reply = self._answers[method](request)
        return reply

    def _ask(self, request: wire.PriorRequest) -> wire.Prior:
        check_request(request)
        name, given = request.family, wire.Hyperparameters()
        given.CopyFrom(request.hyperparameters)
        given.ClearField("method")
        self._ensure_family(name, request.reward)
        pool = self._pool(name, request.reward, _SOURCES[request.simulated], given.SerializeToString())
        draws = request.hyperparameters.method == "meta-ts"
        prior = pool.prior(
            _respelled(request.arms[:], self._spellings(name, request.arms, self._store.known_arms)),
            random_stream(request.seed, FAMILY, 0) if draws else None,
        )
        prior.epoch = self._store.forgotten(name)[0] + 1
        if pool.record.tasks:
            prior.note = f"The prior comes from {counted(pool.record.tasks, 'earlier task')} of the family {name}."
        else:
            prior.note = (
                f"The prior {'comes from the hyperparameters alone' if prior.means else 'is flat'}: "
                f"the family {name} has no {_SOURCES[request.simulated]} tasks to learn from yet."
            )
        return prior

    def _give(self, delivery: wire.Delivery) -> wire.Receipt:
        check_delivery(delivery)
        times, latest = self._store.forgotten(delivery.family)
        if times and (delivery.epoch <= times if delivery.epoch else time.time() - delivery.age <= latest):
            return wire.Receipt(unchanged=1)
        return self._add_tasks(delivery.family, delivery.reward, _SOURCES[delivery.simulated], [delivery.task])

    def _import(self, history: wire.History) -> wire.Receipt:
        check_name(history.family)
        check_tasks(history.tasks, "bounded")
        return self._add_tasks(history.family, "bounded", "imported", history.tasks)

    def _add_tasks(self, family: str, reward: str, source: str, sent: Sequence[wire.Task]) -> wire.Receipt:
        self._ensure_family(family, reward)
        # Made now, so that the first real experiment after a long import does not wait for it.
        self._pool(family, reward, "real" if source == "imported" else source)
        # Under its source's name, so that no delivery can replace an imported task.
        tasks = {f"{source}/{task.name}": task for task in sent}
        names = _respelled(list(tasks), self._spellings(family, tasks, self._store.tasks_named))
        arms = self._spellings(family, arms_of(sent), self._store.known_arms)
        stored, changed = self._store.tasks_named(family, names), []
        for name, each in zip(names, tasks.values(), strict=True):
            task = wire.Task(name=name, version=each.version, arms=_respelled(each.arms[:], arms), table=each.table)
            if name not in stored or (stored[name] != task and stored[name].version <= task.version):
                changed.append(task)
        replaced = {task.name: stored[task.name] for task in changed if task.name in stored}
        if changed:
            self._store.put_tasks(family, source, changed, len(changed) - len(replaced))
        for record in self._store.pools(family):
            if source in (record.source, "imported"):
                ModelAccumulator(self._store, record, reward).add(changed, replaced)
        return wire.Receipt(
            added=len(tasks) - len(stored), replaced=len(replaced), unchanged=len(stored) - len(replaced)
        )

    @staticmethod
    def _spellings(
        family: str, names: Iterable[str], held: Callable[[str, list[str]], Container[str]]
    ) -> dict[str, str]:
        """An accent may be part of its letter or follow it. For names that the family holds the other way: that way."""
        forms = {
            name: (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name))
            for name in names
            if not name.isascii()
        }
        found = held(family, list({form for each in forms.values() for form in each}))
        return {name: next((form for form in each if form in found), name) for name, each in forms.items()}

    def _ensure_family(self, family: str, reward: str) -> None:
        """Whoever names a family first settles its kind of reward."""
        for held in self._store.families(family):
            if held.reward == reward:
                return
            raise ConflictError(
                f"the family {family} has {held.reward} rewards, not {reward}; use another, or forget it"
            )
        if self._store.count() >= MAX_FAMILIES:
            raise InputError(f"the prior service holds its limit of {MAX_FAMILIES:,} families; forget some")
        self._store.create(family, reward)

    def _pool(self, family: str, reward: str, source: str, given: bytes = b"") -> ModelAccumulator:
        """A model that is new to the family is applied, once, to the tasks that it already has."""
        records = {record.hyperparameters: record for record in self._store.pools(family) if record.source == source}
        if given in records:
            return ModelAccumulator(self._store, records[given], reward)
        if given and len(records.keys() - {b""}) >= MAX_GIVEN_MODELS:
            raise InputError(
                f"{family} has its limit of {MAX_GIVEN_MODELS} sets of hyperparameters; use another family"
            )
        pool = ModelAccumulator(self._store, self._store.create_pool(family, source, given), reward)
        stored = self._store.tasks_for(family, source)
        while tasks := list(islice(stored, BATCH_ARMS)):
            pool.add(tasks, {})
        return pool

    def _family(self, name: str) -> wire.Family:
        if found := self._store.families(name):
            return found[0]
        raise NotFoundError(f"there is no family {name!r:.120}; `brigand family list` shows those there are")

    def _show(self, query: wire.FamilyQuery) -> wire.FamilyPrior:
        family = self._family(query.family)
        simulated = query.simulated if query.HasField("simulated") else bool(family.simulated and not family.real)
        pool = self._pool(family.name, family.reward, _SOURCES[simulated])
        arms = self._store.arms(pool.record.id, limits.MAX_ARMS)
        # No arm has an empty name, so the last stands for a newcomer.
        return wire.FamilyPrior(family=family, simulated=simulated, arms=arms, prior=pool.prior([*arms, ""]))

    def _forget(self, query: wire.FamilyQuery) -> wire.Receipt:
        self._store.forget(self._family(query.family).name, time.time())
        return wire.Receipt()


def _respelled(names: list[str], spellings: dict[str, str]) -> list[str]:
    """Left alone if the list itself has a name both ways, since it then means two things by them."""
    respelled = [spellings.get(name, name) for name in names] if spellings else names
    return respelled if respelled is names or len(set(respelled)) == len(names) else names
