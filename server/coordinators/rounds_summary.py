"""What a result says of an experiment played in rounds."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from brigand.common.results import AgentRow, Result, RoundRow, percentiles
from brigand.proto.stored_pb2 import RoundRecord

if TYPE_CHECKING:
    from brigand.server.coordinators.rounds import RoundsCoordinator


def round_table(coordinator: RoundsCoordinator, first: int) -> list[RoundRow]:
    """A round's latencies arrive with the next round's reports, so the last round has none."""
    history, rows = coordinator.history, []
    for number, record in enumerate(history[first:], first):
        theta = float(coordinator.model.to_reward(np.array(record.theta))) if record.HasField("theta") else None
        latency = percentiles(history[number + 1].latency_ms if number + 1 < len(history) else [])
        wait = percentiles(record.wait_ms)
        rows.append(
            RoundRow(
                round=number + 1,
                kind=record.kind,
                phase=record.phase,
                theta=theta,
                arms_left=record.arms_left,
                fewest_held=min(record.held, default=None),
                most_held=max(record.held, default=None),
                steps=record.clock,
                regret=record.regret if record.HasField("regret") else None,
                messages=2 * len(record.ranks),
                bytes=record.bytes,
                largest_report=record.largest_report,
                slowest_agent=min(zip(record.wait_ms, record.ranks, strict=True))[1],
                latency_ms_p50=latency["p50"],
                latency_ms_p99=latency["p99"],
                wait_ms_p50=wait["p50"],
                wait_ms_p99=wait["p99"],
            )
        )
    return rows


def member_table(coordinator: RoundsCoordinator) -> list[AgentRow]:
    """`arms` are those dealt to the agent, some of which it may have dropped; in the end, all last dealt to it."""
    run, names = coordinator.run, coordinator.definition.arms
    last_sent = {member.rank: coordinator.last_sent(member) for member in coordinator.roster}
    assigned = coordinator.algorithm.assigned(last_sent, over=bool(run.ending))
    rows = [AgentRow(agent=lost.rank, label=lost.label, health="lost", pulls=lost.pulls, arms=[]) for lost in run.lost]
    for member in coordinator.roster:
        health = "done" if run.ending else "alive" if coordinator.roster.is_present(member) else "silent"
        arms = [names[arm] for arm in assigned.get(member.rank, ())]
        rows.append(AgentRow(agent=member.rank, label=member.label, health=health, pulls=member.pulls, arms=arms))
    return sorted(rows, key=lambda row: row["agent"])


def traffic(history: list[RoundRecord]) -> dict[str, int]:
    messages = 2 * sum(len(record.ranks) for record in history)
    return {"rounds": len(history), "messages": messages, "bytes": sum(record.bytes for record in history)}


def add_rounds_facts(facts: Result, coordinator: RoundsCoordinator, details: bool) -> None:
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
        "set_aside": {},
        "agents_awaited": coordinator.awaited,
        "agents_lost": run.agents_lost,
        "pulls_unreported": run.pulls_unreported,
    }
    if history and facts.regret is not None and (not run.ending or run.agents_lost):
        # Agents tell their regret in every round, even those in which they keep their counts.
        facts["regret"] = history[-1].regret
    if coordinator.awaited and not run.ending:
        facts.notes.append(
            f"Waiting for {coordinator.awaited} more of {facts.agents} agents; those that have joined go on "
            f"{coordinator.settings.patience:g} s after the last did."
        )
    if run.failed_calls and not run.failure:
        facts.notes.append(f"Some calls failed, the last with {run.last_failure}")
    if run.never_came:
        facts.notes.append(f"It began without {run.never_came} of its {facts.agents} agents.")
    facts.notes.extend(f"Agent {lost.rank} ({lost.label}) was lost: {lost.fate}." for lost in run.lost[-10:])
    if details:
        facts["round_table"] = round_table(coordinator, 0)
        facts["agent_table"] = member_table(coordinator)
        facts["eliminated"] = [names[arm] for arm in np.flatnonzero(coordinator.eliminated()).tolist()]
