"""A simulated search: on recorded results, or in rounds on true means."""

import numpy as np

from brigand.agent.sources.recorded import RecordedResults
from brigand.common.algorithms.search.planner import Planner
from brigand.common.results import Result, regret_curve
from brigand.common.stats.regret import gaps
from brigand.lab.simulator import Outcome, outcome_of
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.calls.search import SearchCoordinator

CURVE_POINTS = 50


def search_outcome(definition: Definition) -> Outcome:
    """Its facts have the `top`."""
    outcome = _replayed(definition) if definition.cases.names else outcome_of(definition)
    if "top" not in outcome.facts:
        ranked = Planner(definition).ranking(outcome.evidence, outcome.survivors).tolist()
        ranked = sorted(ranked, key=lambda arm: arm != outcome.leader)
        outcome.facts["top"] = [definition.arms[arm] for arm in ranked[: definition.settings.top or 1]]
    return outcome


def _replayed(definition: Definition) -> Outcome:
    coordinator = SearchCoordinator(definition, {}, now=0)
    coordinator.replay(RecordedResults(definition).rewards)
    regret = np.append(0, gaps(definition)[coordinator.log.rows["arm"]].cumsum())
    calls = np.unique(np.linspace(0, len(regret) - 1, CURVE_POINTS).astype(int))
    facts = Result(rounds=0, messages=0, bytes=0, ending=coordinator.run.ending)
    facts["curve"] = regret_curve(zip(calls.tolist(), regret[calls].tolist(), strict=True))
    ranked = coordinator.ranking().tolist()
    facts["top"] = [definition.arms[arm] for arm in ranked[: coordinator.planner.top]]
    return Outcome(coordinator.totals, ranked[0], coordinator.usable(), facts)
