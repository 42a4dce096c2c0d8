"""What a result says of live traffic."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from brigand.common.live.terms import fleet_facts
from brigand.common.results import ONLY_SUCCESSES, AgentRow, Result

if TYPE_CHECKING:
    from brigand.server.coordinators.live import LiveCoordinator

# A live agent that has synced within this long counts as connected.
CONNECTED_S = 10
# This many decisions may be waiting for their rewards without a note on it.
UNREWARDED_SLACK = 100


def add_live_facts(facts: Result, coordinator: LiveCoordinator, now: float, details: bool) -> None:
    live, names, model = coordinator.live, coordinator.definition.arms, coordinator.live_model
    connected = {agent for agent, known in coordinator.agents.items() if now - known.seen < CONNECTED_S}
    facts |= fleet_facts(coordinator.terms, live.refused, len(connected)) | {
        "messages": live.syncs,
        "bytes": live.bytes,
    }
    facts["decisions"] = dict(zip(names, model.decisions.astype(np.int64).tolist(), strict=True))
    if model.only_successes():
        facts.notes.append(ONLY_SUCCESSES)
    elif (decisions := sum(facts.decisions.values())) > 2 * coordinator.pulls + UNREWARDED_SLACK:
        facts.notes.append(
            f"Only {coordinator.pulls:,} of {decisions:,} decisions have a reward, and the others are left out. "
            "If silence means 0, report it, or use a reward_window."
        )
    if details:
        facts |= {"round_table": [], "eliminated": [], "agent_table": live_agent_table(coordinator, connected)}


def live_agent_table(coordinator: LiveCoordinator, connected: set[int]) -> list[AgentRow]:
    health = {True: "alive", False: "silent"}
    return [
        AgentRow(agent=number, label=known.label, health=health[agent in connected], pulls=known.decisions, arms=[])
        for number, (agent, known) in enumerate(coordinator.agents.items())
    ]
