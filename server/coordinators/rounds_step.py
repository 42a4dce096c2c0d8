"""An algorithm's step on the coordinator: what it is shown, and what it may not do."""

from __future__ import annotations

from typing import TYPE_CHECKING

from brigand.common.algorithms.interface import Fleet
from brigand.common.algorithms.payloads import decode
from brigand.common.stats.random_streams import COORDINATOR, random_stream
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import RoundRecord

if TYPE_CHECKING:
    from brigand.server.coordinators.rounds import RoundsCoordinator

# An algorithm that only talks for so long would never end.
IDLE_ROUNDS = 1_000


def take_step(coordinator: RoundsCoordinator, reports: dict[int, Report], record: RoundRecord) -> Fleet:
    """Returns the fleet, with what the algorithm decided."""
    run, algorithm, history = coordinator.run, coordinator.algorithm, coordinator.history
    members = {member.rank: member for member in coordinator.roster}
    fleet = Fleet(
        round=run.round,
        clock=run.current.clock,
        ranks=list(members),
        totals=coordinator.totals,
        compare=coordinator.comparison,
        usable=coordinator.usable(),
        slots=sum(member.concurrency for member in members.values()),
        spent=run.spent,
        real=coordinator.real,
        stopping=run.stopping,
        rng=random_stream(coordinator.settings.seed, COORDINATOR, run.round),
        record=record,
        last_sent=lambda rank: coordinator.last_sent(members[rank]),
        leader=run.current.leader if run.current.HasField("leader") else None,
    )
    finishing = run.current.task == Directive.FINISH
    record.kind, record.arms_left = "final" if finishing else "exchange", int(fleet.usable.sum())
    payloads = {rank: decode(report.payload, algorithm.report_type) for rank, report in reports.items()}
    (algorithm.coordinator_finish if finishing else algorithm.coordinator_step)(fleet, payloads)
    if not (fleet.leader is None or 0 <= fleet.leader < algorithm.arms):
        raise ValueError(f"the leader must be an arm's number, not {fleet.leader}")
    if len(history) >= IDLE_ROUNDS and history[-IDLE_ROUNDS].clock == fleet.clock:
        raise ValueError(f"no agent has pulled an arm in {IDLE_ROUNDS:,} rounds")
    return fleet
