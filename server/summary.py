"""An experiment's result so far, and the tables of its rounds and agents."""

from collections.abc import Callable, Iterable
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
from brigand.server.elimination import ELIMINATED, EliminationCoordinator
from brigand.server.live import LiveCoordinator
from brigand.server.rounds import RoundsCoordinator

VERSION = version("brigand")
INTERVAL = (0.025, 0.975)
# A live agent that has synced within this long counts as connected.
CONNECTED_S = 10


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
    if ONLY_SUCCESSES in facts.notes:
        leader = None

    def summarize() -> Result:
        facts["pulls"] = dict(zip(names, totals.pulls.astype(np.int64).tolist(), strict=True))
        facts["rewards"] = dict(zip(names, totals.total.tolist(), strict=True))
        return Result(facts | _appraisal(names, model, evidence, posterior, usable, leader))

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


def percentiles(samples: Iterable[float]) -> dict[str, float | None]:
    values = np.fromiter(samples, float)
    return {f"p{rank}": round(float(np.percentile(values, rank)), 3) if len(values) else None for rank in (50, 99)}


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
        "set_aside": {names[arm]: cause for arm, cause in coordinator.set_aside.items()},
        "agents_awaited": coordinator.awaited,
        "agents_lost": run.agents_lost,
        "pulls_unreported": run.pulls_unreported,
    }
    if coordinator.awaited and not run.ending:
        facts.notes.append(
            f"Waiting for {coordinator.awaited} more of {facts.agents} agents; those that have joined go on "
            f"{coordinator.settings.patience:g} s after the last did."
        )
    if run.never_came:
        facts.notes.append(f"It began without {run.never_came} of its {facts.agents} agents.")
    facts.notes.extend(f"Agent {lost.rank} ({lost.label}) was lost: {lost.fate}." for lost in run.lost[-10:])
    if details:
        facts["round_table"] = round_table(coordinator, 0)
        facts["agent_table"] = _member_table(coordinator)
        facts["eliminated"] = [names[arm] for arm in np.flatnonzero(holders(coordinator) == ELIMINATED).tolist()]


def holders(coordinator: RoundsCoordinator) -> Array:
    """As `EliminationCoordinator.holders`. The pooled algorithm eliminates nothing, and all its arms are shared."""
    return (
        coordinator.holders if isinstance(coordinator, EliminationCoordinator) else np.full(len(coordinator.totals), -1)
    )


def round_table(coordinator: RoundsCoordinator, first: int) -> list[dict[str, Any]]:
    """A round's latencies arrive with the next round's reports, so the last round has none."""
    history, rows = coordinator.history, []
    for number, record in enumerate(history[first:], first):
        theta = float(coordinator.model.to_reward(np.array(record.theta))) if record.HasField("theta") else None
        latency = percentiles(history[number + 1].latency_ms if number + 1 < len(history) else [])
        rows.append(
            {
                "round": number + 1,
                "kind": record.kind,
                "phase": record.phase,
                "theta": theta,
                "arms_left": record.arms_left,
                "fewest_held": min(record.held, default=None),
                "most_held": max(record.held, default=None),
                "steps": record.clock,
                "regret": record.regret if record.HasField("regret") else None,
                "messages": 2 * len(record.ranks),
                "bytes": record.bytes,
                "largest_report": record.largest_report,
                "slowest_agent": record.ranks[int(np.argmin(record.wait_ms))],
            }
            | {f"latency_ms_{key}": value for key, value in latency.items()}
            | {f"wait_ms_{key}": value for key, value in percentiles(record.wait_ms).items()}
        )
    return rows


def _member_table(coordinator: RoundsCoordinator) -> list[dict[str, Any]]:
    """`arms` are those last dealt to the agent; in max-sample rounds it tells only how many of them it has kept."""
    run, names = coordinator.run, coordinator.definition.arms
    hands: dict[int, list[str]] = {}
    for name, holder in zip(names, holders(coordinator).tolist(), strict=True):
        hands.setdefault(holder, []).append(name)
    rows = []
    for member in coordinator.roster:
        health = "done" if run.ending else "alive" if coordinator.roster.is_present(member) else "silent"
        arms = hands.get(member.rank) or [names[arm] for arm in member.reply.order.arms]
        rows.append(
            {"agent": member.rank, "label": member.label, "health": health, "pulls": member.pulls, "arms": arms}
        )
    rows += [
        {"agent": gone.rank, "label": gone.label, "health": "lost", "pulls": gone.pulls, "arms": []}
        for gone in run.lost
    ]
    return sorted(rows, key=lambda row: row["agent"])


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
    if details:
        facts["round_table"], facts["eliminated"] = [], []
        facts["agent_table"] = [
            {"agent": number, "label": known.label, "pulls": known.decisions, "arms": []}
            | {"health": "alive" if agent in connected else "silent"}
            for number, (agent, known) in enumerate(coordinator.agents.items())
        ]
