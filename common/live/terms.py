"""A live experiment's terms: how what an Agent is given in code meets them, and what a result says of them."""

from collections.abc import Iterable, Mapping
from typing import Any

from brigand.common.errors import ConflictError
from brigand.common.results import percentiles
from brigand.common.spec.tables.text import normalize_name
from brigand.proto.experiment_pb2 import Definition, Settings
from brigand.proto.live_pb2 import Terms


def check_agrees(definition: Definition, wanted: Settings) -> None:
    """An Agent that says how rewards are meant must say what the experiment does."""
    said = {field.name: value for field, value in wanted.ListFields()}
    for option in ("reward", "goal", "reward_range", "reward_window", "control"):
        held = getattr(definition.settings, option)
        if option in said and normalize_name(str(said[option])) != normalize_name(str(held)):
            raise ConflictError(
                f"{definition.name} has {option} {held or 'unset'}, not {said[option]}; "
                "leave the option out, or use another name"
            )


def new_arms(definition: Definition, names: Iterable[str]) -> list[str]:
    """Those that it does not have in any Unicode form."""
    known = set(definition.arms)
    unknown = {normalize_name(name): name for name in names if name not in known}
    if unknown:
        known = set(map(normalize_name, known))
    return [name for normal, name in unknown.items() if normal not in known]


def with_arms(terms: Terms, names: Iterable[str]) -> Terms:
    """The terms once an Agent's list has been added, which are the same object if it brings nothing new."""
    if not (new := new_arms(terms.definition, names)):
        return terms
    extended, known = Terms(), len(terms.definition.arms)
    extended.CopyFrom(terms)
    extended.definition.arms.extend(new)
    extended.from_agents.extend(range(known, known + len(new)))
    return extended


def fleet_facts(terms: Terms, refused: Mapping[str, int], agents: int) -> dict[str, Any]:
    """The result's keys that do not come from the model, as they are before any sync."""
    names = terms.definition.arms
    return {
        "agents": agents,
        "rounds": 0,
        "messages": 0,
        "bytes": 0,
        "latency_ms": percentiles([]),
        "wait_ms": percentiles([]),
        "winner": names[terms.winner] if terms.HasField("winner") else None,
        "retired": [names[arm] for arm in terms.retired],
        "refused": dict(refused),
    }
