"""An experiment's result so far."""

from collections.abc import Callable
from importlib.metadata import version
from typing import Any

import numpy as np

from brigand.common.definitions import gaps
from brigand.common.evidence import Array, Evidence
from brigand.common.posteriors import Posterior
from brigand.common.quadrature import chances_of_best, distinct, expected_losses
from brigand.common.results import ONLY_SUCCESSES, Result
from brigand.common.rewards import RewardModel
from brigand.common.spec import terms_of
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.stored_pb2 import RoundRecord
from brigand.server.coordinator import Coordinator
from brigand.server.details import holders, live_agent_table, member_table, percentiles, round_table
from brigand.server.elimination import ELIMINATED
from brigand.server.live import LiveCoordinator
from brigand.server.rounds import RoundsCoordinator

VERSION = version("brigand")
INTERVAL = (0.025, 0.975)
# A live agent that has synced within this long counts as connected.
CONNECTED_S = 10
# This many decisions may be waiting for their rewards without a note on it.
UNREWARDED_SLACK = 100


def identity(definition: Definition) -> dict[str, Any]:
    """What it takes to repeat an experiment, apart from its arms."""
    settings = definition.settings
    return {
        "name": definition.name,
        "algorithm": settings.algorithm,
        "agents": settings.agents,
        "horizon": settings.horizon or None,
        "seed": settings.seed,
        "spec": terms_of(settings).model_dump(mode="json", exclude_none=True),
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
    if isinstance(coordinator, RoundsCoordinator):
        _add_rounds_facts(facts, coordinator, details)
    elif isinstance(coordinator, LiveCoordinator):
        _add_live_facts(facts, coordinator, now, details)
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


def traffic(history: list[RoundRecord]) -> dict[str, int]:
    messages = 2 * sum(len(record.ranks) for record in history)
    return {"rounds": len(history), "messages": messages, "bytes": sum(record.bytes for record in history)}


def _add_rounds_facts(facts: Result, coordinator: RoundsCoordinator, details: bool) -> None:
    run, history, names = coordinator.run, coordinator.history, coordinator.definition.arms
    facts |= traffic(history) | {
        "latency_ms": percentiles(latency for record in history for latency in record.latency_ms),
        "wait_ms": percentiles(wait for record in history for wait in record.wait_ms),
        "ending": run.ending or None,
        "failure": run.failure or None,
        "winner": names[run.winner] if run.HasField("winner") else None,
        "spent": coordinator.pulls + run.failed_calls,
        "failed_calls": run.failed_calls,
        "arms_left": history[-1].arms_left if history else len(names),
        "set_aside": {names[arm]: cause for arm, cause in sorted(coordinator.failures.set_aside.items())},
        "agents_awaited": coordinator.awaited,
        "agents_lost": run.agents_lost,
        "pulls_unreported": run.pulls_unreported,
    }
    if history and facts.regret is not None and not run.ending:
        # In max-sample rounds agents keep their counts, but tell their regret.
        facts["regret"] = history[-1].regret
    if coordinator.awaited and not run.ending:
        facts.notes.append(
            f"Waiting for {coordinator.awaited} more of {facts.agents} agents; those that have joined go on "
            f"{coordinator.settings.patience:g} s after the last did."
        )
    if run.failed_calls and not run.failure:
        facts.notes.append(f"Failed calls are left out of the means. The last was {run.last_failure}")
    if run.never_came:
        facts.notes.append(f"It began without {run.never_came} of its {facts.agents} agents.")
    facts.notes.extend(f"Agent {lost.rank} ({lost.label}) was lost: {lost.fate}." for lost in run.lost[-10:])
    if details:
        facts["round_table"] = round_table(coordinator, 0)
        facts["agent_table"] = member_table(coordinator)
        facts["eliminated"] = [names[arm] for arm in np.flatnonzero(holders(coordinator) == ELIMINATED).tolist()]


def _add_live_facts(facts: Result, coordinator: LiveCoordinator, now: float, details: bool) -> None:
    live, names, timeline = coordinator.live, coordinator.definition.arms, coordinator.timeline
    connected = {agent for agent, known in coordinator.agents.items() if now - known.seen < CONNECTED_S}
    facts |= {
        "agents": len(connected),
        "rounds": 0,
        "messages": live.syncs,
        "bytes": live.bytes,
        "latency_ms": percentiles([]),
        "wait_ms": percentiles([]),
        "winner": names[live.winner] if live.HasField("winner") else None,
        "decisions": dict(zip(names, timeline.total().decisions.astype(np.int64).tolist(), strict=True)),
        "retired": [names[arm] for arm in live.retired],
        "refused": dict(live.refused),
    }
    if timeline.only_successes():
        facts.notes.append(ONLY_SUCCESSES)
    elif (decisions := sum(facts.decisions.values())) > 2 * coordinator.pulls + UNREWARDED_SLACK:
        facts.notes.append(
            f"Only {coordinator.pulls:,} of {decisions:,} decisions have a reward, and the others are left out. "
            "If silence means 0, report it, or use a reward_window."
        )
    if details:
        facts |= {"round_table": [], "eliminated": [], "agent_table": live_agent_table(coordinator, connected)}
