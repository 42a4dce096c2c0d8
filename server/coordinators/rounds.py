"""The barrier behind every algorithm played in rounds: members join, report, wait, or are lost."""

from collections.abc import Hashable
from typing import Any

import numpy as np

from brigand.common.algorithms.payloads import decode, encode
from brigand.common.algorithms.registry import blamed, make_algorithm
from brigand.common.errors import ConflictError, InputError, StaleError
from brigand.common.results import Result
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.machine_effects import AdjustedEvidence, EvidenceByAgent
from brigand.common.stats.packing import joined_counts, pack_rows, unpack_evidence
from brigand.common.stats.priors import ExperimentPrior
from brigand.proto.experiment_pb2 import Counts, Definition
from brigand.proto.families_pb2 import Prior
from brigand.proto.rounds_pb2 import Directive, JoinRequest, Report, Welcome
from brigand.proto.stored_pb2 import Member, RoundRecord, Run
from brigand.server.coordinators import format_1
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.roster import Roster
from brigand.server.coordinators.rounds_step import take_step
from brigand.server.coordinators.rounds_summary import add_rounds_facts, round_table


def counts_in(report: Report) -> Counts:
    return report.arm_counts if report.HasField("arm_counts") else report.counts


class RoundsCoordinator(Coordinator):
    """A round closes once every member has reported. Reports are not stored until then: members repeat them.

        waiting ⇄ running → stopping → stopped; any of them → finished or failed, which are final

    Invariants:
    - A member's last report is for the open round or the one before, and `member.reply` answers the latter.
    - The totals are the sum of the counts in closed rounds, each taken once. A lost member is never seated again.
    - handed_in_at ≤ a member's clock ≤ horizon, and `run.current.clock` never falls.
    - A step's outcome follows from the stored records, the reports and the seed, so a restart repeats it.
    """

    SERVES = "is played in rounds by `brigand agent`"
    CREATED_BY = "for `brigand agent`, create an experiment with --agents, --horizon or --budget"

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        super().__init__(definition, records)
        self.run = Run.FromString(records.get("run", b""))
        self._totals = unpack_evidence(records.get("totals", b"")).padded(len(definition.arms))
        self.by_agent = EvidenceByAgent(len(self._totals), records.get("by agent") or format_1.by_agent(self._totals))
        self._comparison: AdjustedEvidence | None = None
        self.history = [RoundRecord.FromString(records[f"round/{number}"]) for number in range(self.run.round)]
        self.roster = Roster(self.run, self.settings.lease, now)
        self._reports: dict[int, tuple[Report, float]] = {}
        self._last_join = now
        self._start_algorithm(records["algorithm"] if "algorithm" in records else format_1.upgrade(self.run, records))

    def _start_algorithm(self, saved: bytes) -> None:
        self.algorithm, self._saved = make_algorithm(self.definition), saved
        self.algorithm.load(saved)

    @property
    def state(self) -> str:
        run = self.run
        if run.ending:
            return run.ending if run.ending in ("stopped", "failed") else "finished"
        if run.stopping:
            return "stopping"
        return "waiting" if self.awaited or not self.roster.anyone_present else "running"

    @property
    def stored_state(self) -> str:
        return "waiting" if self.state == "running" else self.state

    @property
    def real(self) -> bool:
        return self.run.real or not self.definition.means

    @property
    def seats(self) -> int:
        return self.settings.agents

    @property
    def awaited(self) -> int:
        """The agents that the first round still waits to see join."""
        run = self.run
        waits = not (run.round or run.never_came or run.stopping)
        return max(self.settings.agents - run.next_rank, 0) if waits else 0

    @property
    def totals(self) -> Evidence:
        return self._totals

    @property
    def milestone(self) -> Hashable:
        return self.run.round, self.run.ending, self.run.stopping, self.run.agents_lost

    @property
    def busy(self) -> bool:
        return not self.run.ending and (self.roster.anyone_present or self.run.stopping or bool(self._reports))

    def comparable(self) -> Evidence:
        return self.comparison().evidence

    def comparison(self) -> AdjustedEvidence:
        self._comparison = self._comparison or self.by_agent.compared(self._totals)
        return self._comparison

    def usable(self) -> Array:
        return np.ones(len(self.totals), bool)

    def eliminated(self) -> Array:
        return self.algorithm.eliminated()

    def last_sent(self, member: Member) -> Any:
        return decode(member.reply.payload, self.algorithm.message_type)

    @property
    def rounds_played(self) -> int:
        return len(self.history)

    def progress(self, after_round: int) -> dict[str, Any]:
        return {"awaited": self.awaited, "rounds": round_table(self, after_round)}

    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        add_rounds_facts(facts, self, details)

    def agents_alive(self, now: float) -> list[bool]:
        return [] if self.over else [*map(self.roster.is_present, self.roster)]

    def join(self, request: JoinRequest, now: float) -> Welcome:
        if self.run.ending:
            return Welcome(admission=Welcome.ENDED)
        member = self.roster.seated_by(request) or self._admit(request, now)
        if member is None:
            return Welcome(admission=Welcome.STAND_BY)
        welcome = Welcome(definition=self.definition, rank=member.rank, round=member.joined_round)
        welcome.member, welcome.clock = member.id, member.handed_in_at
        return welcome

    def _admit(self, request: JoinRequest, now: float) -> Member | None:
        name = self.definition.name
        if not request.request:
            raise InputError("a request to join needs a random number that is not 0")
        if not request.real and not self.definition.means:
            raise ConflictError(f"{name} has no means to simulate rewards from: give the agent --reward-fn")
        if self.run.next_rank and request.real != self.run.real:
            raise ConflictError(f"the agents of {name} run {'with' if self.run.real else 'without'} --reward-fn")
        if former := self.roster.get(request.replaces):
            self._lose(former, "it lost its place, and joined again")
        if len(self.roster) >= self.seats and (overdue := self.roster.overdue(now)):
            self._lose(overdue[0], "it fell silent, and a waiting agent took its seat")
        if len(self.roster) >= self.seats or self.run.stopping:
            return None
        if request.real and not self.real and self.priors.from_family:
            prior, note = self.definition.prior, "The prior is flat: the family's was for simulated rewards."
            prior.CopyFrom(Prior(note=note, epoch=prior.epoch, asked_at=prior.asked_at))
            self.priors = ExperimentPrior(self.definition)
            self._start_algorithm(self._saved)
            self.changed.add("definition")
        self.run.real, self._last_join = request.real, now
        self.changed.add("run")
        return self.roster.seat(request, now)

    def is_due(self, report: Report) -> bool:
        """Whether this is a member's report for the open round, rather than a repeat of its last."""
        if self.run.ending:
            return False
        member = self.roster.get(report.member)
        if member is None:
            fate = self._sent_away(report.member)
            raise ConflictError(fate) if fate else StaleError("this agent was given up for lost; it must join again")
        if not max(self.run.round - 1, member.joined_round) <= report.round <= self.run.round:
            raise StaleError(f"the report is for round {report.round}, but the open round is {self.run.round}")
        return report.round == self.run.round

    def _sent_away(self, member_id: int) -> str:
        return next((lost.fate for lost in self.run.lost if lost.id == member_id), "")

    def has_answer(self, report: Report) -> bool:
        return bool(self.run.ending) or report.round < self.run.round or self.roster.get(report.member) is None

    def submit(self, report: Report, now: float) -> None:
        """Take a report that is due and has passed the checks."""
        self._reports.setdefault(report.member, (report, now))
        self._close_if_complete(now)

    def answer(self, report: Report) -> Directive:
        """For a report that `has_answer`. Raises if its sender has been lost."""
        self.is_due(report)
        member = self.roster.get(report.member)
        return member.reply if member else self.run.current

    def tick(self, now: float) -> None:
        run = self.run
        if run.ending:
            return
        # With nobody alive there is nobody to give arms to, and the fault is as likely the server's.
        if self.roster.anyone_present or run.stopping:
            for member in self.roster.overdue(now):
                self._lose(member, f"it was silent for over {self.settings.lease:g} s")
        if self.awaited and len(self.roster) and now - self._last_join > self.settings.patience:
            run.never_came = self.awaited
            self.changed.add("run")
        if run.stopping and not len(self.roster):
            self._end("stopped")
        self._close_if_complete(now)

    def stop(self, winner: str | None, now: float) -> None:
        if winner is not None:
            self.run.winner = self.arm_named(winner)
        self.run.stopping = True
        self.changed.add("run")
        self.tick(now)

    def _lose(self, member: Member, fate: str) -> None:
        self._reports.pop(member.id, None)
        self.run.unsettled.append(member.handed_in_at)
        self.roster.unseat(member, fate)
        self.changed.add("run")

    def _close_if_complete(self, now: float) -> None:
        if not self._reports or len(self._reports) < len(self.roster) or self.awaited:
            return
        run, arrivals = self.run, self._reports
        members = list(self.roster)
        reports = {member.rank: arrivals[member.id][0] for member in members}
        self._reports = {}
        self._pool(members, reports)
        record = RoundRecord(phase=run.round, ranks=reports, clock=run.current.clock)
        try:
            with blamed(self.settings.algorithm):
                self._step(reports, record)
        except InputError as fault:  # Of the user's code. Every agent must hear of it, not only the last to report.
            run.failure = str(fault)
            self._end("failed")

        for member, report in zip(members, reports.values(), strict=True):
            member.reply.wait_ms = 1000 * (now - arrivals[member.id][1])
            record.wait_ms.append(member.reply.wait_ms)
            if report.HasField("latency_ms"):
                record.latency_ms.append(report.latency_ms)
            size = report.ByteSize()
            record.bytes += size + member.reply.ByteSize()
            record.largest_report = max(record.largest_report, size)
        if not self.real:
            record.regret = run.lost_regret + sum(member.regret for member in members)
        self.history.append(record)
        self.changed |= {"run", "algorithm", f"round/{run.round}"}
        run.round += 1

    def _step(self, reports: dict[int, Report], record: RoundRecord) -> None:
        """Take the algorithm's step, and leave each member's answer in its `reply`."""
        run, algorithm, fleet = self.run, self.algorithm, take_step(self, reports, record)
        run.spent, self._saved = fleet.spent, algorithm.save()
        if fleet.ending:
            self._end(fleet.ending)
        elif fleet.finishing or run.stopping or fleet.clock >= algorithm.horizon:
            until = fleet.clock if run.stopping or (self.real and algorithm.spares_real_pulls) else algorithm.horizon
            self._direct(Directive(task=Directive.FINISH, clock=until, leader=fleet.leader))
        else:
            self._direct(Directive(task=Directive.STEP, clock=fleet.clock, leader=fleet.leader))
            encoded = {rank: encode(message) for rank, message in fleet.messages.items()}
            for member in self.roster:
                member.reply.payload = encoded.get(member.rank, encoded.get(None, b""))

    def _pool(self, members: list[Member], reports: dict[int, Report]) -> None:
        run = self.run
        run.current.clock = max(run.current.clock, *(report.clock for report in reports.values()))
        run.pulls_unreported += sum(run.current.clock - handed_in_at for handed_in_at in run.unsettled)
        del run.unsettled[:]
        handed_in = [counts_in(report) for report in reports.values()]
        arms, evidence = joined_counts(handed_in)
        seats = np.arange(len(members)).repeat([len(counts.arms) for counts in handed_in])
        pulls = np.bincount(seats, evidence.pulls, len(members)).astype(np.int64).tolist()
        for member, report, count in zip(members, reports.values(), pulls, strict=True):
            member.regret, member.pulls = report.regret, member.pulls + count
            member.handed_in_at = report.clock if report.HasField("counts") else member.handed_in_at + count
        if len(arms):
            self.by_agent.add(np.array(list(reports))[seats], arms, evidence)
            self.totals[:], self._comparison = self.totals + evidence.grouped(arms, len(self.totals)), None
            self.changed |= {"totals", "by agent"}

    def _direct(self, directive: Directive) -> None:
        self.run.current.CopyFrom(directive)
        for member in self.roster:
            member.reply.CopyFrom(directive)

    def _end(self, ending: str) -> None:
        run = self.run
        if not self.usable().any() or (run.failed_calls and not self.pulls):
            ending, run.failure = "failed", f"the reward function failed on every arm: {run.last_failure}"
        run.ending = ending
        self._direct(Directive(task=Directive.DONE, clock=run.current.clock, failure=run.failure))
        self.changed.add("run")

    def _record(self, key: str) -> bytes | None:
        match key.partition("/"):
            case "round", _, number:
                return self.history[int(number)].SerializeToString()
            case "totals", _, _:
                return pack_rows(self.totals.rows)
            case "by agent", _, _:
                return self.by_agent.packed()
            case "algorithm", _, _:
                return self._saved
        return self.run.SerializeToString()
