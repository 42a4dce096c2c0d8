"""Whether a report could be true. It is looked at before anything changes, so a bad one harms nobody else."""

import math

from brigand.common.algorithms.checked_rule import LAST_IDLE_PHASE
from brigand.common.errors import InputError
from brigand.common.stats.packing import checked_rows
from brigand.proto.experiment_pb2 import Counts
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import Member
from brigand.server.coordinators.rounds import RoundsCoordinator


def submit_checked(coordinator: RoundsCoordinator, report: Report, now: float) -> None:
    """Take a report from the wire. A repeat changes nothing."""
    if coordinator.is_due(report) and (member := coordinator.roster.get(report.member)):
        _check(coordinator, member, report)
        coordinator.submit(report, now)


def _check(coordinator: RoundsCoordinator, member: Member, report: Report) -> None:
    run, arms = coordinator.run, len(coordinator.totals)
    task = run.current.task if report.round > member.joined_round else Directive.DONE
    # The built-in rules' phases grow geometrically, but a user's may be one pull long.
    last_phase = LAST_IDLE_PHASE + (report.clock + 1 if coordinator.settings.rule else 0)
    _require(member.reply.clock <= report.clock <= coordinator.settings.horizon, "its clock is outside the horizon")
    _require(max([report.arm, *report.dropped, *report.given_up]) < arms, "it names an unknown arm")
    _require(
        report.held <= arms and report.phase <= last_phase, "it holds more arms, or is in a later phase, than can be"
    )
    _require(len(set(report.dropped)) == len(report.dropped), "it drops an arm twice")
    _require(report.failed_calls < 2**40, "it has more failed calls than can be")
    _require(0 <= report.latency_ms < math.inf and 0 <= report.regret < math.inf, "its latency or regret cannot be")
    if task == Directive.SAMPLE:
        _require(not report.HasField("counts") and not report.dropped, "it hands in counts where a sample was due")
        limit = 1 if coordinator.settings.reward == "bounded" else 1e200
        low = 0 if coordinator.settings.reward == "bounded" else -limit
        _require(low <= report.sample <= limit and 0 <= report.noise < math.inf, "its sample is not a possible score")
        _require(not report.HasField("sample") or coordinator.holds(member, report.arm), "it samples another's arm")
        return
    _require(not report.HasField("sample"), "it has a sample where counts were due")
    steps = report.clock - member.handed_in_at
    _require(_pulls(coordinator, report.counts) <= steps, "it has more pulls than steps")
    _require(_pulls(coordinator, report.trials) <= steps, "it has more trials than steps")


def _pulls(coordinator: RoundsCoordinator, counts: Counts) -> float:
    arms = counts.arms[:]
    if not arms and not counts.table:
        return 0
    _require(len(set(arms)) == len(arms), "it counts an arm twice")
    _require(max(arms, default=0) < len(coordinator.totals), "it counts an unknown arm")
    return float(checked_rows(counts.table, 3, len(arms), coordinator.model)[0].sum())


def _require(holds: bool, fault: str) -> None:
    if not holds:
        raise InputError(f"the report was refused: {fault}")
