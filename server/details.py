"""The tables of an experiment's rounds and agents."""

import math
from collections.abc import Iterable
from typing import TypedDict

import numpy as np

from brigand.common.evidence import Array
from brigand.server.elimination import SHARED, EliminationCoordinator
from brigand.server.live import LiveCoordinator
from brigand.server.rounds import RoundsCoordinator


class RoundRow(TypedDict):
    round: int
    kind: str
    phase: int
    theta: float | None
    arms_left: int
    fewest_held: int | None
    most_held: int | None
    steps: int
    regret: float | None
    messages: int
    bytes: int
    largest_report: int
    slowest_agent: int
    latency_ms_p50: float | None
    latency_ms_p99: float | None
    wait_ms_p50: float | None
    wait_ms_p99: float | None


class AgentRow(TypedDict):
    agent: int
    label: str
    health: str
    pulls: int
    arms: list[str]


def percentiles(samples: Iterable[float]) -> dict[str, float | None]:
    """By nearest rank."""
    ordered = sorted(samples)
    return {f"p{p}": round(ordered[math.ceil(len(ordered) * p / 100) - 1], 3) if ordered else None for p in (50, 99)}


def holders(coordinator: RoundsCoordinator) -> Array:
    """As `EliminationCoordinator.holders`. The pooled algorithm eliminates nothing, and all its arms are shared."""
    if isinstance(coordinator, EliminationCoordinator):
        return coordinator.holders
    return np.full(len(coordinator.totals), SHARED)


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
    ranks = (
        coordinator.dealt if run.ending and isinstance(coordinator, EliminationCoordinator) else holders(coordinator)
    )
    hands: dict[int, list[str]] = {}
    for name, rank in zip(names, ranks.tolist(), strict=True):
        hands.setdefault(rank, []).append(name)
    rows = [AgentRow(agent=lost.rank, label=lost.label, health="lost", pulls=lost.pulls, arms=[]) for lost in run.lost]
    for member in coordinator.roster:
        health = "done" if run.ending else "alive" if coordinator.roster.is_present(member) else "silent"
        arms = hands.get(member.rank) or [names[arm] for arm in member.reply.order.arms]
        rows.append(AgentRow(agent=member.rank, label=member.label, health=health, pulls=member.pulls, arms=arms))
    return sorted(rows, key=lambda row: row["agent"])


def live_agent_table(coordinator: LiveCoordinator, connected: set[int]) -> list[AgentRow]:
    health = {True: "alive", False: "silent"}
    return [
        AgentRow(agent=number, label=known.label, health=health[agent in connected], pulls=known.decisions, arms=[])
        for number, (agent, known) in enumerate(coordinator.agents.items())
    ]
