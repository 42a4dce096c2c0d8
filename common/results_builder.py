"""The one place where a result is put together: for a server, a simulation, or an Agent with no server."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Self

import numpy as np

from brigand.common.results import Result
from brigand.common.spec.settings import options_in
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.posteriors import Posterior
from brigand.common.stats.quadrature import chances_of_best, distinct, expected_losses
from brigand.common.stats.regret import gaps
from brigand.common.stats.reward_models import RewardModel
from brigand.proto.experiment_pb2 import Definition

VERSION = version("brigand")


@dataclass(frozen=True)
class Estimates:
    """What a model says of each arm, in the rewards' units. A mean is NaN where nothing is known."""

    leader: int
    means: Array
    # A row of the two ends of a 95% interval for each arm.
    intervals: Array
    p_best: Array
    expected_loss: float

    @classmethod
    def from_posterior(
        cls, model: RewardModel, posterior: Posterior, pulled: Array, usable: Array, leader: int
    ) -> Self:
        """For independent beliefs. `pulled` marks the arms that have evidence, and `usable` those that may win."""
        first, kinds, _ = distinct(posterior.parameters)
        ends = [model.to_reward(posterior[first].quantile(end))[kinds] for end in (0.025, 0.975)]
        contenders, chances = np.flatnonzero(usable), np.zeros(len(usable))
        chances[contenders] = chances_of_best(posterior[contenders], points=128).round(12)
        loss = expected_losses(posterior[contenders])[contenders.searchsorted(leader)] * model.unit
        means = np.where(pulled, model.to_reward(posterior.mean), np.nan)
        return cls(leader, means, np.sort(ends, axis=0).T, chances, float(loss))


def build_result(
    definition: Definition, state: str, totals: Evidence, estimates: Estimates | None, facts: Mapping[str, Any]
) -> Result:
    """With no `estimates`, no winner is named. `facts` add keys or replace them, but their `notes` only add."""
    settings, names = definition.settings, definition.arms[:]
    result = Result(
        name=definition.name,
        algorithm=settings.algorithm,
        agents=settings.agents,
        horizon=settings.horizon or None,
        seed=settings.seed,
        spec=options_in(settings),
        version=VERSION,
        state=state,
        regret=float(totals.pulls @ gaps(definition)) if definition.means else None,
        pulls=dict(zip(names, totals.pulls.astype(np.int64).tolist(), strict=True)),
        rewards=dict(zip(names, totals.total.tolist(), strict=True)),
    )
    notes = [*filter(None, [definition.prior.note]), *facts.get("notes", ())]
    if estimates is None:
        result |= dict.fromkeys(("best_arm", "interval", "confidence", "expected_loss"))
        result |= dict.fromkeys(("means", "intervals", "p_best"), dict.fromkeys(names))
    else:
        result |= _by_arm(names, estimates)
        if settings.reward == "gaussian" and not totals.m2.any():
            notes.append("No arm's rewards have varied yet, so the intervals may be far too narrow.")
        if (untried := estimates.p_best[np.isnan(estimates.means)].sum()) > 0.05:
            notes.append(f"Arms with no reward yet could be anything, so {untried:.0%} of the chance is theirs.")
    result |= {**facts, "notes": notes}
    return result


def _by_arm(names: list[str], estimates: Estimates) -> dict[str, Any]:
    def where_known(values: Array) -> dict[str, Any]:
        rows = zip(names, values.tolist(), np.isnan(estimates.means).tolist(), strict=True)
        return {name: None if unknown else value for name, value, unknown in rows}

    return {
        "best_arm": names[estimates.leader],
        "interval": estimates.intervals[estimates.leader].tolist(),
        "confidence": float(estimates.p_best[estimates.leader]),
        "expected_loss": estimates.expected_loss,
        "means": where_known(estimates.means),
        "intervals": where_known(estimates.intervals),
        "p_best": dict(zip(names, estimates.p_best.tolist(), strict=True)),
    }
