"""A spec whose options may be lists: every combination of them."""

import inspect
import itertools
import math
import re
import secrets
import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from brigand.common.algorithms.registry import allow_algorithm, allow_rule
from brigand.common.errors import InputError
from brigand.common.spec.definition import define
from brigand.common.spec.options import Spec, SpecFile, comma_separated
from brigand.common.spec.tables.arms import ArmsTable
from brigand.common.spec.validation import check_effects, gather_options, validated
from brigand.proto.experiment_pb2 import Definition

LISTABLE = ("algorithm", "agents", "horizon", "budget", "delay_ms", "rounds", "method", "rule")
# What `simulate` compares a family's methods with: knowing the true prior, and sharing nothing.
REFERENCE_METHODS = ("oracle", "none")
MOST_ARMS_REPEATED = 1_000
# 2,500 or 100,000, but not 200,400, which is far likelier to be a list.
_THOUSANDS = re.compile(r"\d{1,2}(,\d{3})+|\d{3},0\d\d(,\d{3})*")
MOST_COMBINATIONS = 1_000
# Runs of one sweep differ in the seed's low part, and tasks of one run in its high part.
TASK_SEED_STRIDE = 2**40


@dataclass(frozen=True)
class Combination(Spec):
    """One choice from each list."""

    # The method as it was named, which may be one of REFERENCE_METHODS.
    named_method: str | None = None
    # The options of the whole command, as a spec file would have them; None for one that no file could hold.
    given: dict[str, Any] = field(default_factory=dict)

    def facts(self) -> dict[str, Any]:
        """For its results: what the server was never told."""
        return {"options": self.given} | ({"method": self.named_method} if self.named_method else {})


def combinations(
    spec: SpecFile, keywords: Mapping[str, Any], *, simulated: bool = False
) -> tuple[list[Combination], bool]:
    """They share one seed. Also says whether any option was a list."""
    options, origins = gather_options(spec, keywords)
    options.setdefault("seed", secrets.randbelow(10**9))
    lists = _lists(options)
    methods = lists.get("method", [options.get("method")])
    if "tasks" in options or any(method in REFERENCE_METHODS for method in methods):
        if not simulated:
            raise InputError("tasks, and the methods oracle and none, are for `brigand simulate`")
        if "oracle" in methods and "tasks" not in options:
            raise InputError("the oracle knows the prior that tasks are drawn from, so it needs --tasks N")
    # Several methods, or drawn tasks, can only be about a family, and in a simulation its name is of no account.
    implied = {"family": "simulated"} if simulated and ("tasks" in options or methods[1:] or "none" in methods) else {}
    chosen: list[tuple[Spec, str | None]] = []
    for values in itertools.product(*lists.values()):
        choice = _applicable(implied | options | dict(zip(lists, values, strict=True)), lists.get("algorithm", []))
        method = choice.pop("method") if choice.get("method") in REFERENCE_METHODS else choice.get("method")
        chosen.append((validated(Spec, choice, origins), method))
    # An option that an algorithm does not take would only repeat it.
    chosen = list(
        {(*(getattr(each, key) for key in lists), method): (each, method) for each, method in chosen}.values()
    )
    if chosen[0][0].live:
        raise InputError("live traffic is served by brigand.Agent, and cannot be run or simulated")
    check_effects("simulate" if simulated else "run", options, origins)
    for rule in {each.rule for each, _ in chosen if each.rule}:
        allow_rule(rule)
    for algorithm in {each.algorithm for each, _ in chosen}:
        allow_algorithm(algorithm)
    given = _as_spec_file(options, lists, chosen)
    return [Combination(**vars(each), named_method=method, given=given) for each, method in chosen], bool(lists)


def _lists(options: Mapping[str, Any]) -> dict[str, list[Any]]:
    for key in ("horizon", "budget", "rounds"):
        if (
            isinstance(typed := options.get(key), str)
            and _THOUSANDS.fullmatch(typed)
            and (key != "rounds" or ",0" in typed)
        ):
            number, spaced = typed.replace(",", ""), typed.replace(",", ", ")
            raise InputError(f'{key} {typed} is ambiguous; write {number} for one number, or "{spaced}" for a list')
    lists = {
        key: list(comma_separated(value))
        for key in LISTABLE
        if isinstance(value := options.get(key), list | tuple | range) or (isinstance(value, str) and "," in value)
    }
    if not 0 < math.prod(map(len, lists.values())) <= MOST_COMBINATIONS:
        raise InputError(f"the lists must give 1 to {MOST_COMBINATIONS:,} combinations")
    return lists


def _applicable(choice: dict[str, Any], algorithms: list[Any]) -> dict[str, Any]:
    """Among several algorithms, a rule is for `elimination` alone and `rounds` for those that take it."""
    if algorithms[1:] and "rule" in choice:
        if "elimination" not in algorithms:
            raise InputError("among several algorithms a rule takes the place of elimination, so put that in the list")
        if choice["algorithm"] != "elimination":
            del choice["rule"]
    if "pooled" in algorithms and choice["algorithm"] != "pooled":
        choice.pop("rounds", None)
    return choice


def _as_spec_file(
    options: Mapping[str, Any], lists: Mapping[str, Any], chosen: list[tuple[Spec, str | None]]
) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for key in options:
        values = [method if key == "method" else getattr(spec, key) for spec, method in chosen]
        if key in lists:
            written = [_written(key, value) for value in dict.fromkeys(values) if value is not None]
            given[key] = None if None in written else written
        elif key not in ("ray", "server", "name", "resume"):
            given[key] = _written(key, next(value for value in values if value is not None))
    return given


def _written(key: str, value: Any) -> Any:
    if isinstance(value, Path) or (key == "cases" and isinstance(value, str)):
        return str(Path(value).absolute())
    if callable(value):
        name = f"{getattr(value, '__module__', '')}:{getattr(value, '__qualname__', '<')}"
        return None if inspect.ismethod(value) else _importable(name)
    if key in ("algorithm", "rule", "reward_fn"):
        return _importable(value)
    if key == "arms" and not (isinstance(value, list | dict) and len(value) <= MOST_ARMS_REPEATED):
        return None
    return None if key == "cases" else list(value) if isinstance(value, tuple) else value


def _importable(name: str) -> str | None:
    """`module:name` as another command would load it, if it could."""
    folder, mark, name = name.rpartition("/./")
    if name.startswith("__main__:"):
        script = getattr(sys.modules["__main__"], "__file__", "<notebook>")
        name = name.replace("__main__", Path(script).stem, 1)
    return None if "<" in name else f"{Path(folder).absolute() if mark else ''}{mark}{name}"


def definitions(spec: Spec, tables: list[ArmsTable]) -> list[Definition]:
    """One for each task, named for it."""
    return [define(table.task or "run", spec, table) for table in tables]


def seeded(tasks: list[Definition], run: int) -> list[Definition]:
    """Copies for one run. Run 0 of task 0 has the spec's own seed, so `--seed` repeats any single run."""
    copies = [Definition.FromString(task.SerializeToString()) for task in tasks]
    for number, copy in enumerate(copies):
        copy.settings.seed = (copy.settings.seed + run + number * TASK_SEED_STRIDE) % 2**63
    return copies
