"""An experiment whose agents may make real calls: the barrier's coordinator, with the log and the leases added."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from brigand.common import limits
from brigand.common.errors import ConflictError, StaleError
from brigand.common.results import Result
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.machine_effects import AdjustedEvidence
from brigand.common.stats.random_streams import COORDINATOR, random_stream
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.search_pb2 import CallsState, LeaseReply, LeaseRequest, Leases, Tracebacks
from brigand.proto.stored_pb2 import Failures, Member
from brigand.server.coordinators.base import Records
from brigand.server.coordinators.calls.breaker import Call
from brigand.server.coordinators.calls.call_sources import CallSource, UnclaimedRewards, unclaimed
from brigand.server.coordinators.calls.dispatcher import Dispatcher, Outcomes
from brigand.server.coordinators.calls.failure_rates import FailureRates
from brigand.server.coordinators.calls.log import PROBE, REUSE, CallLog
from brigand.server.coordinators.rounds import RoundsCoordinator

# A shorter outage is not worth a word. Agents that are still to come get this long to show that the function works.
NOTICE_AFTER_S, LATECOMERS_S = 2.0, 5.0
MOST_TRACEBACKS, LONGEST_TRACEBACK, MOST_NOTICES = 20, 4_000, 100
MOST_LEASES = 20 * limits.MAX_CONCURRENCY


class CallsCoordinator(RoundsCoordinator):
    """Invariant: a lease is stored before its agent hears of it, and an outcome before its slot takes another call.

    The breaker's strikes are not stored, so a restart of the server forgives them.
    """

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        self.log, self.calls = CallLog(records), CallsState.FromString(records.get("calls/state", b""))
        self.tracebacks = Tracebacks.FromString(records.get("calls/tracebacks", b"")).tracebacks
        self._failures = Failures.FromString(records.get("failures", b""))
        self._bank: UnclaimedRewards | None = None
        # With the number of rows, and of arms set aside, that they are for.
        self._rates: tuple[tuple[int, int], FailureRates] | None = None
        self._notices: list[str] = []
        self._outage_since: float | None = None
        self._failed_here, self._first_failure_at = 0, math.inf
        super().__init__(definition, records, now)
        rng = random_stream(self.settings.seed, COORDINATOR, 2**32 + self.calls.next_serial)
        self.dispatcher = Dispatcher(self.settings.retries, self.calls.next_serial, self.usable, rng)
        for member in self.roster:
            if stored := records.get(f"calls/leases/{member.rank}"):
                self.dispatcher.restore(member.rank, Leases.FromString(stored))
        # The breaker is told of each arm's last success, which is all that it needs of the past.
        rows = self.log.rows[self.log.rewarded(self.calls.first_row)[::-1]]
        for row in rows[np.unique(rows["arm"], return_index=True)[1]].tolist():
            self.dispatcher.breaker.worked(Call(row[0], row[3], row[1], row[2]))

    @property
    def set_aside(self) -> dict[int, str]:
        return dict(sorted(self._failures.set_aside.items()))

    @property
    def stored_totals(self) -> Evidence:
        """What was handed in at the barrier."""
        return self._totals

    @property
    def spent(self) -> int:
        """Format 1 stored only the sums of its calls."""
        return max(self.log.calls, self.pulls + self.run.failed_calls)

    def extremes(self) -> tuple[float, float]:
        """The ends of the range or, if there is none, the least and the most that a call has given. Some call has."""
        if self.settings.reward != "gaussian":
            return self.model.low, self.model.high
        return float(np.nanmin(self.log.rows["reward"])), float(np.nanmax(self.log.rows["reward"]))

    def worst_reward(self) -> float:
        return self.extremes()[self.model.minimize]

    def failure_rates(self) -> FailureRates | None:
        """None with cases, where a call that failed is made again; and unless some have failed, and some worked."""
        if not 0 < len(self.log.causes) < self.log.calls or self.definition.cases.names:
            return None
        key = len(self.log), len(self._failures.set_aside)
        if self._rates is None or self._rates[0] != key:
            self._rates = key, FailureRates(self.log.rows, self.usable(), self.worst_reward())
        return self._rates[1]

    def _with_failures(self, evidence: Evidence) -> Evidence:
        rates = self.failure_rates()
        return rates.counted(evidence) if rates and rates.differ else evidence

    def comparison(self) -> AdjustedEvidence:
        compared = super().comparison()
        return replace(compared, evidence=self._with_failures(compared.evidence)) if self.log.causes else compared

    def usable(self) -> Array:
        usable = np.ones(len(self.definition.arms), bool)
        usable[list(self._failures.set_aside)] = False
        return usable

    @property
    def supply(self) -> CallSource:
        return self.bank

    @property
    def bank(self) -> UnclaimedRewards:
        if self._bank is None:
            leased = [
                each.case for held in self.dispatcher.leases.values() for each in held.values() if each.kind == REUSE
            ]
            first, seated = self.calls.first_row, {member.rank for member in self.roster if not self.over}
            recent = self.log.rows[first:]
            replaying = seated.union(range(self.run.next_rank, self.settings.agents)) if first else set()
            replaying -= set(recent["rank"][recent["kind"] != REUSE].tolist())
            free = unclaimed(self.log, first, seated, self._handed_in, leased)
            self._bank = UnclaimedRewards(self.log, len(self.definition.arms), free, replaying)
        return self._bank

    def _handed_in(self, ranks: Array, arms: Array) -> Array:
        cells = self.by_agent
        known = dict(zip((cells.ranks << 32 | cells.arms).tolist(), cells.evidence.pulls.tolist(), strict=True))
        return np.array([known.get(cell, 0) for cell in (ranks << 32 | arms).tolist()])

    def _unhanded(self) -> Evidence | None:
        """The rewards that no agent is left to hand in. They were paid for, so the result counts them."""
        return self.bank.evidence() if len(self.log) and (self.over or not len(self.roster)) else None

    def comparable(self) -> Evidence:
        handed_in, unhanded = super().comparison().evidence, self._unhanded()
        return self._with_failures(handed_in if unhanded is None else handed_in + unhanded)

    def lease(self, request: LeaseRequest, now: float) -> LeaseReply:
        """A repeat of the last request changes nothing, and gets the same leases."""
        member = self.roster.get(request.member)
        if member is None and not self.run.ending:
            fate = self._sent_away(request.member)
            raise ConflictError(fate) if fate else StaleError("this agent was given up for lost; it must join again")
        reply = LeaseReply()
        if member is not None and self._takes_leases:
            self.dispatcher.check(member.rank, request, self.model, len(self.definition.arms))
            self._serve(member, request, reply, now)
        elif not self.run.ending:
            raise ConflictError(f"the agents of {self.definition.name} run without --reward-fn")
        reply.over, reply.failure = bool(self.run.ending), self.run.failure
        return reply

    @property
    def _takes_leases(self) -> bool:
        return self.run.real

    def _serve(self, member: Member, request: LeaseRequest, reply: LeaseReply, now: float) -> None:
        rank, dispatcher, supply = member.rank, self.dispatcher, self.supply
        held = dispatcher.leases.setdefault(rank, {})
        before = len(held), dispatcher.next_serial
        outcomes = dispatcher.settle(rank, request, supply, now)
        self._store(outcomes, request, now)
        if outcomes.broken_agent and len(self.roster) > 1 and not self.run.ending:
            self._lose(member, f"its reward function fails where others' works: {outcomes.broken_agent}")
            self.run.lost[-1].id = request.member
            raise ConflictError(self.run.lost[-1].fate)
        repeated = max(held, default=-1) >= request.next_serial
        if request.leaving and not self.run.ending:
            self._lose(member, "it left")
        elif not (repeated or self.run.ending or self.run.stopping or self._is_hopeless(rank)):
            room = min(request.room, MOST_LEASES - len(held), self._calls_left())
            if room > 0:
                dispatcher.grant(rank, room, request.arms[:], supply, self._failures.set_aside, now)
        self.tick(now)

        reply.leases.CopyFrom(leases := dispatcher.packed(rank, request.next_serial))
        for serial in leases.serials if REUSE in leases.kinds else ():
            if held[serial].kind == REUSE:
                reply.known[serial] = self.log.rows["reward"][held[serial].case]
        reply.set_aside.extend(self._failures.set_aside.keys() & set(request.arms) if self._failures.set_aside else ())
        reply.pause_s = dispatcher.pause(now, wants_calls=bool(request.arms))
        reply.outage = "" if self._outage_since is None else self.run.last_failure
        if (len(held), dispatcher.next_serial) != before:
            self.calls.messages += 2
            self.calls.bytes += request.ByteSize() + reply.ByteSize()
            self.changed |= {"calls/state", f"calls/leases/{rank}"}

    def _calls_left(self) -> int:
        return MOST_LEASES

    def _store(self, outcomes: Outcomes, request: LeaseRequest, now: float) -> None:
        if not len(rows := outcomes.rows):
            return
        first = len(self.log)
        self.changed.update(self.log.append(rows, outcomes.causes))
        if self._bank:
            self._bank.deposit((first + np.flatnonzero((rows["kind"] == PROBE) & ~np.isnan(rows["reward"]))).tolist())
        for row, cause in outcomes.causes.items():
            self.run.failed_calls, self.run.last_failure = self.run.failed_calls + 1, cause
            self._failed_here, self._first_failure_at = self._failed_here + 1, min(self._first_failure_at, now)
            self.changed.add("run")
            told = request.failures[int(rows["serial"][row])].traceback
            if (
                told.text
                and len(self.tracebacks) < MOST_TRACEBACKS
                and all(told.kind[:500] != each.kind for each in self.tracebacks)
            ):
                self.tracebacks.add(kind=told.kind[:500], text=told.text[:LONGEST_TRACEBACK])
                self._notices.append(self.tracebacks[-1].text)
                self.changed.add("calls/tracebacks")
        for arm, cause in outcomes.broken_arms.items():
            self._put_aside(arm, cause)

    def _put_aside(self, arm: int, cause: str) -> None:
        if arm not in self._failures.set_aside:
            self._failures.set_aside[arm] = cause
            self._notices.append(f"{self.definition.arms[arm]} is set aside, since its calls keep failing: {cause}")
            self.changed.add("failures")
        self.dispatcher.forget_arm(arm)

    def _is_hopeless(self, rank: int) -> bool:
        """Whether the function has never worked, and has been tried enough, on this agent too."""
        breaker = self.dispatcher.breaker
        return rank in breaker.agents.strikes and breaker.never_works(int(self.usable().sum()), self._failed_here)

    def tick(self, now: float) -> None:
        self.roster.miss_beats(now)
        super().tick(now)
        if self.run.ending or not self._failed_here:
            return
        for arm in self._failures.set_aside.keys() & {*self.dispatcher.breaker.arms.strikes, *self.dispatcher.retries}:
            self.dispatcher.forget_arm(arm)  # Its last calls have ended since it was set aside.
        self._follow_outage(now)
        present = [member.rank for member in self.roster if self.roster.is_present(member)]
        all_came = self.run.next_rank >= self.settings.agents or now - self._first_failure_at > LATECOMERS_S
        hopeless = present and all_came and all(map(self._is_hopeless, present)) and not self.dispatcher.outstanding
        if hopeless or len(self._failures.set_aside) == len(self.definition.arms):
            self.run.failure = f"the reward function failed on every arm: {self.run.last_failure}"
            self._end("failed")

    def _follow_outage(self, now: float) -> None:
        breaker, cause = self.dispatcher.breaker, self.run.last_failure
        if breaker.opened_at is None:
            if self._outage_since is not None:
                self._notices.append(f"Calls work again, after {now - self._outage_since:.1f} s.")
            self._outage_since = None
        elif self._outage_since is None and breaker.waits and now - breaker.opened_at > NOTICE_AFTER_S:
            self._outage_since = breaker.opened_at
            self._notices.append(
                f"Every call fails, so the fleet is paused after {self.spent:,} calls, and probes now and then "
                f"until the outage is over: {cause}"
            )
        elif self._outage_since is not None and breaker.has_waited_enough(now) and self.roster.anyone_present:
            self.run.failure = f"every call has failed for {now - breaker.opened_at:,.0f} s: {cause}"
            self._end("failed")

    def _lose(self, member: Member, fate: str) -> None:
        rank, dispatcher = member.rank, self.dispatcher
        if rank in dispatcher.leases:
            dispatcher.give_back(rank, list(dispatcher.leases[rank]), self.supply)
            del dispatcher.leases[rank]
            self.changed.add(f"calls/leases/{rank}")
        dispatcher.breaker.agents.strikes.pop(rank, None)
        self._bank = None
        super()._lose(member, fate)

    def _end(self, ending: str) -> None:
        rows = self.log.rows
        worked = np.bincount(rows["arm"][self.log.rewarded()], minlength=len(self.definition.arms))
        for row, cause in self.log.causes.items():
            arm = int(rows["arm"][row])
            if arm in self.dispatcher.breaker.arms and not (worked[arm] or self.totals.pulls[arm]):
                self._put_aside(arm, cause)
        self._bank = None
        super()._end(ending)

    def progress(self, after_round: int) -> dict[str, Any]:
        del self._notices[:-MOST_NOTICES]
        return super().progress(after_round) | {"notices": self._notices[:], "spent": self.spent}

    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        super().add_facts(facts, now, details=details)
        names = self.definition.arms[:]
        facts |= {"spent": self.spent, "set_aside": {names[arm]: cause for arm, cause in self.set_aside.items()}}
        if (unhanded := self._unhanded()) is not None:
            totals = self.totals + unhanded
            facts["pulls"] = dict(zip(names, totals.pulls.astype(np.int64).tolist(), strict=True))
            facts |= {"rewards": dict(zip(names, totals.total.tolist(), strict=True)), "pulls_unreported": 0}
        if self.real:
            failures = np.bincount(self.log.rows["arm"][list(self.log.causes)], minlength=len(names))
            if (rates := self.failure_rates()) and rates.differ:
                worst = f"{self.worst_reward():g}"
                facts.notes.append(
                    f"Some arms fail more than others, so a failure counts as the worst reward, {worst}."
                )
            facts["failures"] = {name: count for name, count in zip(names, failures.tolist(), strict=True) if count}
            facts["tracebacks"] = [each.text for each in self.tracebacks]
            facts["paused"] = self._outage_since is not None and not self.over
            if facts.paused:
                facts.notes.append("Every call fails, so the fleet is paused. It probes now and then, and will go on.")

    def _record(self, key: str) -> bytes | None:
        match key.split("/"):
            case "calls", "page", number:
                return self.log.page(int(number))
            case "calls", "leases", rank:
                return self.dispatcher.packed(int(rank)).SerializeToString() or None
            case "calls", "state":
                self.calls.next_serial = self.dispatcher.next_serial
                self.calls.rewarded = self.log.calls - len(self.log.causes)
                return self.calls.SerializeToString()
            case "calls", "tracebacks":
                return Tracebacks(tracebacks=self.tracebacks).SerializeToString()
            case ["failures"]:
                return self._failures.SerializeToString()
        return super()._record(key)
