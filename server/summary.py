"""An experiment's result so far."""

from collections.abc import Callable, Iterator

import numpy as np

from brigand.common.results import ONLY_SUCCESSES, Result, RoundRow, regret_curve
from brigand.common.results_builder import VERSION as VERSION
from brigand.common.results_builder import build_result
from brigand.common.stats.regret import gaps
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator


def summarizer(coordinator: Coordinator, now: float, *, details: bool = False) -> Callable[[], Result]:
    """Copies what the result is made from, and returns the slow rest of the work, which is safe on any thread."""
    definition, state = Definition(), coordinator.state
    definition.CopyFrom(coordinator.definition)
    totals, estimate = coordinator.totals[np.arange(len(definition.arms))], coordinator.estimator()
    facts = Result(notes=[], agents=definition.settings.agents)
    facts["regret"] = None if coordinator.real else float(totals.pulls @ gaps(definition))
    coordinator.add_facts(facts, now, details=details)
    if "round_table" in facts and facts.regret is not None:
        facts["curve"] = regret_curve(_by_round(facts.round_table))
    return lambda: build_result(definition, state, totals, None if ONLY_SUCCESSES in facts.notes else estimate(), facts)


def _by_round(rounds: list[RoundRow]) -> Iterator[tuple[float, float]]:
    """The fleet's pulls and regret so far. An agent makes two messages in each round until it is lost."""
    pulls, steps = 0, 0
    yield 0, 0
    for row in rounds:
        pulls, steps = pulls + (row["steps"] - steps) * row["messages"] // 2, row["steps"]
        yield pulls, row["regret"] or 0
