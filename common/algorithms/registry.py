"""Every algorithm played in rounds, by name. A definition alone can never make a process load code."""

from collections.abc import Callable
from functools import partial

from brigand.common import plugins
from brigand.common.algorithms.elimination.by_rule import RuleElimination
from brigand.common.algorithms.elimination.rules import Demab, PaperLiteral, Rule, Tuned
from brigand.common.algorithms.interface import Algorithm
from brigand.common.errors import InputError
from brigand.proto.experiment_pb2 import Definition


def _pooled(definition: Definition) -> Algorithm:
    # Imported here since they need SciPy, which is slow to import and which agents that eliminate do without.
    from brigand.common.algorithms.pooled import Pooled
    from brigand.common.algorithms.search import Search

    return (Search if definition.settings.budget or definition.settings.stop_at else Pooled)(definition)


_ALGORITHMS: dict[str, Callable[[Definition], Algorithm]] = {
    "elimination": partial(RuleElimination, Tuned),
    "paper": partial(RuleElimination, Rule),
    "paper-literal": partial(RuleElimination, PaperLiteral),
    "demab": partial(RuleElimination, Demab),
    "pooled": _pooled,
}


def allow_rule(name: str) -> None:
    """Let experiments in this process use the rule `module:Class`."""
    rule = plugins.load(name)
    if not (isinstance(rule, type) and issubclass(rule, Rule)):
        raise InputError(f"{name} must be a subclass of brigand.Rule")
    _ALGORITHMS[name] = partial(RuleElimination, rule)


def make_algorithm(definition: Definition) -> Algorithm:
    settings = definition.settings
    make = _ALGORITHMS.get(settings.rule or settings.algorithm)
    if make is None:
        raise InputError(f"{definition.name} has a rule of its own: give the server and agents --rule {settings.rule}")
    return make(definition)
