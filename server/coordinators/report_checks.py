"""Whether a report could be true. It is looked at before anything changes, so a bad one harms nobody else."""

import math

from brigand.common.algorithms.payloads import decode
from brigand.common.errors import InputError
from brigand.common.stats.packing import checked_pulls
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import Member
from brigand.server.coordinators.rounds import RoundsCoordinator, counts_in


def submit_checked(coordinator: RoundsCoordinator, report: Report, now: float) -> None:
    """Take a report from the wire. A repeat changes nothing."""
    if coordinator.is_due(report) and (member := coordinator.roster.get(report.member)):
        try:
            _check(coordinator, member, report)
        except InputError as fault:
            raise InputError(f"the report was refused: {fault}") from None
        coordinator.submit(report, now)


def _check(coordinator: RoundsCoordinator, member: Member, report: Report) -> None:
    algorithm = coordinator.algorithm
    _require(member.reply.clock <= report.clock <= algorithm.horizon, "its clock is outside the horizon")
    _require(0 <= report.latency_ms < math.inf and 0 <= report.regret < math.inf, "its latency or regret cannot be")
    pulls = checked_pulls(counts_in(report), algorithm.arms, algorithm.model)
    _require(pulls <= report.clock - member.handed_in_at, "it has more pulls than steps")
    payload = decode(report.payload, algorithm.report_type)
    algorithm.check(payload, report, member.rank, answers_step=member.reply.task == Directive.STEP)


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InputError(fault)
