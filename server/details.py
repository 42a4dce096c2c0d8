"""The tables of an experiment's rounds and agents."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from brigand.common.evidence import Array
from brigand.server.elimination import SHARED, EliminationCoordinator
from brigand.server.live import LiveCoordinator
from brigand.server.rounds import RoundsCoordinator


def percentiles(samples: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank."""
    ordered = sorted(samples)
    return {f"p{p}": round(ordered[math.ceil(len(ordered) * p / 100) - 1], 3) if ordered else None for p in (50, 99)}


def holders(coordinator: RoundsCoordinator) -> Array:
    """As `EliminationCoordinator.holders`. The pooled algorithm eliminates nothing, and all its arms are shared."""
    if isinstance(coordinator, EliminationCoordinator):
        return coordinator.holders
    return np.full(len(coordinator.totals), SHARED)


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
                "slowest_agent": min(zip(record.wait_ms, record.ranks, strict=True))[1],
            }
            | {f"latency_ms_{key}": value for key, value in latency.items()}
            | {f"wait_ms_{key}": value for key, value in percentiles(record.wait_ms).items()}
        )
    return rows


def _agent_row(number: int, label: str, health: str, pulls: int, arms: list[str]) -> dict[str, Any]:
    return {"agent": number, "label": label, "health": health, "pulls": pulls, "arms": arms}


def member_table(coordinator: RoundsCoordinator) -> list[dict[str, Any]]:
    """`arms` are those dealt to the agent, some of which it may have dropped; in the end, those that it held last."""
    run, names = coordinator.run, coordinator.definition.arms
    ranks = (
        coordinator.dealt if run.ending and isinstance(coordinator, EliminationCoordinator) else holders(coordinator)
    )
    hands: dict[int, list[str]] = {}
    for name, rank in zip(names, ranks.tolist(), strict=True):
        hands.setdefault(rank, []).append(name)
    rows = [_agent_row(lost.rank, lost.label, "lost", lost.pulls, []) for lost in run.lost]
    for member in coordinator.roster:
        health = "done" if run.ending else "alive" if coordinator.roster.is_present(member) else "silent"
        arms = hands.get(member.rank) or [names[arm] for arm in member.reply.order.arms]
        rows.append(_agent_row(member.rank, member.label, health, member.pulls, arms))
    return sorted(rows, key=lambda row: row["agent"])


def live_agent_table(coordinator: LiveCoordinator, connected: set[int]) -> list[dict[str, Any]]:
    return [
        _agent_row(number, known.label, "alive" if agent in connected else "silent", known.decisions, [])
        for number, (agent, known) in enumerate(coordinator.agents.items())
    ]
