"""Every algorithm played in rounds, by name. A definition alone can never make a process load code."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from brigand.common import plugins
from brigand.common.algorithms.dpe2 import Dpe2
from brigand.common.algorithms.elimination.by_rule import RuleElimination
from brigand.common.algorithms.elimination.likelihood_ratio import LikelihoodRatioElimination
from brigand.common.algorithms.elimination.rules import Demab, PaperLiteral, Rule
from brigand.common.algorithms.interface import Algorithm
from brigand.common.algorithms.pooled import Pooled
from brigand.common.errors import BrigandError, InputError
from brigand.proto.experiment_pb2 import Definition, Settings


def is_search(settings: Settings) -> bool:
    return bool(settings.budget or settings.stop_at)


def _pooled(definition: Definition) -> Algorithm:
    if not is_search(definition.settings):
        return Pooled(definition)
    # Imported here since it needs SciPy, which is slow to import and which other agents do without.
    from brigand.common.algorithms.search import SimulatedSearch

    return SimulatedSearch(definition)


_ALGORITHMS: dict[str, Callable[[Definition], Algorithm]] = {
    "elimination": LikelihoodRatioElimination,
    "paper": partial(RuleElimination, Rule),
    "paper-literal": partial(RuleElimination, PaperLiteral),
    "demab": partial(RuleElimination, Demab),
    "pooled": _pooled,
    "dpe2": Dpe2,
}
_RULES: dict[str, Callable[[Definition], Algorithm]] = {}


def allow_rule(name: str) -> None:
    """Let experiments in this process use the rule `module:Class`."""
    _RULES[name] = partial(RuleElimination, _subclass(name, Rule))


def allow_algorithm(name: str | None) -> None:
    """Let experiments in this process use the algorithm `module:Class`. Any other name needs no leave."""
    if name and ":" in name:
        _ALGORITHMS[name] = _subclass(name, Algorithm)


def _subclass(name: str, base: type) -> type:
    found = plugins.load(name)
    if not (isinstance(found, type) and issubclass(found, base)):
        raise InputError(f"{name} must be a subclass of brigand.{base.__name__}")
    if inspect.isabstract(found):
        raise InputError(f"{name} must define {' and '.join(sorted(vars(found)['__abstractmethods__']))}")
    return found


def make_algorithm(definition: Definition) -> Algorithm:
    settings = definition.settings
    option, name = ("rule", settings.rule) if settings.rule else ("algorithm", settings.algorithm)
    make = (_RULES if settings.rule else _ALGORITHMS).get(name)
    if make is None:
        raise InputError(f"{definition.name} has its own {option}: give the server and agents --{option} {name}")
    with blamed(name):
        return make(definition)


@contextmanager
def blamed(name: str) -> Iterator[None]:
    """Turns a fault in an algorithm into one line, with the last place in the user's code that it passed."""
    try:
        yield
    except BrigandError:
        raise
    except Exception as error:
        module = name.rpartition(":")[0].removesuffix(".py").replace("/", ".").rpartition(".")[2]
        own = [frame for frame in traceback.extract_tb(error.__traceback__) if Path(frame.filename).stem == module]
        place = f" at {Path(own[-1].filename).name}, line {own[-1].lineno}" if own else ""
        raise InputError(f"{name} failed{place}: {plugins.one_line(error)}") from error
