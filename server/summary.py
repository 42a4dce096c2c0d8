"""An experiment's result so far."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from brigand.common.results import ONLY_SUCCESSES, Result
from brigand.common.spec.settings import options_in
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.quadrature import chances_of_best, distinct, expected_losses
from brigand.common.stats.regret import gaps
from brigand.common.stats.reward_models import RewardModel
from brigand.proto.experiment_pb2 import Definition
from brigand.server.coordinators.base import Coordinator

VERSION = version("brigand")
INTERVAL = (0.025, 0.975)


def identity(definition: Definition) -> dict[str, Any]:
    """What it takes to repeat an experiment, apart from its arms."""
    settings = definition.settings
    return {
        "name": definition.name,
        "algorithm": settings.algorithm,
        "agents": settings.agents,
        "horizon": settings.horizon or None,
        "seed": settings.seed,
        "spec": options_in(settings),
        "version": VERSION,
    }


def summarizer(coordinator: Coordinator, now: float, *, details: bool = False) -> Callable[[], Result]:
    """Copies what the result is made from, and returns the slow rest of the work, which is safe on any thread."""
    definition, model = coordinator.definition, coordinator.model
    names, usable, leader = definition.arms[:], coordinator.usable(), coordinator.leader()
    totals, evidence = (seen[np.arange(len(names))] for seen in (coordinator.totals, coordinator.comparable()))
    posterior = model.posterior(evidence, coordinator.priors.given(evidence))
    facts = Result(identity(definition), state=coordinator.state)
    facts["regret"] = None if coordinator.real else float(totals.pulls @ gaps(definition))
    facts["notes"] = [definition.prior.note] if definition.prior.note else []
    coordinator.add_facts(facts, now, details=details)
    if definition.settings.reward == "gaussian" and leader is not None and not totals.m2.any():
        facts.notes.append("No arm's rewards have varied yet, so the intervals may be far too narrow.")
    if ONLY_SUCCESSES in facts.notes:
        leader = None

    def summarize() -> Result:
        facts["pulls"] = dict(zip(names, totals.pulls.astype(np.int64).tolist(), strict=True))
        facts["rewards"] = dict(zip(names, totals.total.tolist(), strict=True))
        facts.update(_appraisal(names, model, evidence, posterior, usable, leader))
        untried = sum(chance or 0 for arm, chance in facts.p_best.items() if facts.means[arm] is None)
        if untried > 0.05:
            facts.notes.append(f"Arms with no reward yet could be anything, so {untried:.0%} of the chance is theirs.")
        return facts

    return summarize


def _appraisal(
    names: list[str], model: RewardModel, evidence: Evidence, posterior: Posterior, usable: Array, leader: int | None
) -> dict[str, Any]:
    """What the evidence says of each arm, in the rewards' units. An arm never pulled has no mean or interval."""
    if leader is None:
        unknown = dict.fromkeys(names)
        return dict.fromkeys(("best_arm", "interval", "confidence", "expected_loss")) | dict.fromkeys(
            ("means", "intervals", "p_best"), unknown
        )
    first, kinds, _ = distinct(posterior.parameters)
    intervals = np.sort([model.to_reward(posterior[first].quantile(end))[kinds] for end in INTERVAL], axis=0).T
    contenders = np.flatnonzero(usable)
    chances = np.zeros(len(names))
    chances[contenders] = chances_of_best(posterior[contenders], points=128).round(12)
    loss = expected_losses(posterior[contenders])[contenders.searchsorted(leader)] * model.unit

    def where_pulled(values: Array) -> dict[str, Any]:
        rows = zip(names, values.tolist(), (evidence.pulls > 0).tolist(), strict=True)
        return {name: value if pulled else None for name, value, pulled in rows}

    return {
        "best_arm": names[leader],
        "interval": intervals[leader].tolist(),
        "confidence": float(chances[leader]),
        "expected_loss": float(loss),
        "means": where_pulled(model.to_reward(posterior.mean)),
        "intervals": where_pulled(intervals),
        "p_best": dict(zip(names, chances.tolist(), strict=True)),
    }
