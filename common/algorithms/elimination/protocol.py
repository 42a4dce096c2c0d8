"""Who plays which arms in an elimination: reallocation, θ* in each phase, rebalancing, and shared arms."""

import math
from abc import abstractmethod

import numpy as np

from brigand.common.algorithms.interface import Algorithm, Fleet
from brigand.common.errors import InputError
from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import numbers
from brigand.proto.algorithms_pb2 import EliminationDirective, EliminationReport
from brigand.proto.rounds_pb2 import Report
from brigand.proto.stored_pb2 import EliminationState

SHARED, ELIMINATED = -1, -2
# Arms move when the busiest agent holds more than this many times an even load.
UNEVEN = 1.5

Reports = dict[int, EliminationReport]
Task = EliminationDirective.Task


class EliminationProtocol(Algorithm):
    """In a max-sample round agents judge their own arms. In every other they hand in; the coordinator judges and deals.

        BURN_IN, HAND_IN, FILL_ORDER → SAMPLE       with at least as many arms left as agents
                                     → FILL_ORDER   with fewer
                                     → finish       with one, or at the horizon
        SAMPLE → SAMPLE, or HAND_IN once loads are uneven or an arm has lost its holder; or finish at the horizon

    Invariants: some usable arm is not eliminated. In SAMPLE every such arm has a holder, and only its holder drops it.
    Drops are told at a hand-in, so a lost agent's arms all return, and are played again before they are judged.
    """

    report_type, message_type = EliminationReport, EliminationDirective
    spares_real_pulls = True

    def load(self, saved: bytes) -> None:
        self.stored = EliminationState.FromString(saved)
        self.holders, self._dealt = (
            np.frombuffer(ranks, "<i4").copy() if ranks else np.full(self.arms, SHARED, "<i4")
            for ranks in (self.stored.holders, self.stored.dealt)
        )

    def save(self) -> bytes:
        self.stored.holders, self.stored.dealt = self.holders.tobytes(), self._dealt.tobytes()
        return self.stored.SerializeToString()

    def eliminated(self) -> Array:
        return np.asarray(self.holders == ELIMINATED)

    def assigned(self, last_sent: dict[int, EliminationDirective], *, over: bool) -> dict[int, list[int]]:
        hands: dict[int, list[int]] = {}
        for arm, rank in enumerate((self._dealt if over else self.holders).tolist()):
            hands.setdefault(rank, []).append(arm)
        return {rank: hands.get(rank) or sent.order.arms[:] for rank, sent in last_sent.items()}

    def check(self, report: EliminationReport, envelope: Report, rank: int, *, answers_step: bool) -> None:
        low, high = (0, 1) if self.settings.reward == "bounded" else (-1e200, 1e200)
        sampled, due = report.HasField("sample"), answers_step and self.stored.task == Task.SAMPLE
        if max([report.arm, *report.dropped]) >= self.arms or report.held > self.arms:
            raise InputError("it names an unknown arm, or holds more arms than there are")
        if len(set(report.dropped)) < len(report.dropped):
            raise InputError("it drops an arm twice")
        if (envelope.HasField("counts") or report.dropped) if due else sampled:
            raise InputError("it has counts where a sample was due, or a sample where counts were")
        if not (low <= report.sample <= high and 0 <= report.noise + report.variance < math.inf):
            raise InputError("its sample is not a possible score")
        if sampled and self.holders[report.arm] != rank:
            raise InputError("it samples another's arm")

    def coordinator_step(self, fleet: Fleet, reports: Reports) -> None:
        task = self.stored.task
        self._note_drops(fleet, reports)
        if task == Task.SAMPLE:
            fleet.record.kind = "max-sample"
            self._broadcast_maximum(fleet, reports)
            return
        if task == Task.BURN_IN:
            fleet.record.kind = "reallocation"
            self._unite_survivors(fleet, reports)
        else:
            fleet.record.kind = "rebalance" if task == Task.HAND_IN else "shared"
            if not self._out_of_time(fleet):
                self._judge(fleet)
        if not len(alive := self._alive(fleet)):
            fleet.end("stopped" if fleet.stopping else "horizon")
            return
        alive = self._best_first(fleet, alive)
        self.holders[alive], fleet.leader = SHARED, int(alive[0])
        phase = min((report.phase for report in reports.values() if report.phase), default=self.stored.phase + 1)
        if len(alive) == 1 or self._out_of_time(fleet):
            self.stored.phase = phase
            fleet.finish(fleet.leader)
        else:
            self._allocate(fleet, alive, phase)

    def coordinator_finish(self, fleet: Fleet, reports: Reports) -> None:
        self._note_drops(fleet, reports)
        arms_left = len(self._alive(fleet))
        fleet.end("stopped" if fleet.stopping else "one arm left" if arms_left == 1 else "horizon")

    def _note_drops(self, fleet: Fleet, reports: Reports) -> None:
        """Note the arms that their holders have dropped."""
        fleet.record.phase = self.stored.phase
        for rank, report in reports.items():
            if report.dropped:
                dropped = numbers(report.dropped)
                self.holders[dropped[self.holders[dropped] == rank]] = ELIMINATED

    def _out_of_time(self, fleet: Fleet) -> bool:
        return fleet.stopping or fleet.clock >= self.horizon

    def _broadcast_maximum(self, fleet: Fleet, reports: Reports) -> None:
        """Lines 14 and 15 of Algorithm 2."""
        loads = [report.held for report in reports.values()]
        absent = set(self.holders.tolist()) - {*reports, ELIMINATED}
        orphans = int(np.count_nonzero(fleet.usable & np.isin(self.holders, list(absent)))) if absent else 0
        fleet.record.held.extend(loads)
        fleet.record.arms_left = sum(loads) + orphans
        self.stored.phase += 1
        if self._out_of_time(fleet):
            fleet.finish(fleet.leader or 0)
            return
        few, uneven = sum(loads) < max(len(loads), 2), max(loads) > UNEVEN * math.ceil(sum(loads) / len(loads))
        # The arms that it had beaten may have to come back.
        lost_leader = not fleet.usable[fleet.leader or 0]
        self.stored.task = Task.HAND_IN if orphans or few or uneven or lost_leader else Task.SAMPLE
        self._send_theta(
            fleet, [each for each in reports.values() if each.HasField("sample") and fleet.usable[each.arm]]
        )

    def _alive(self, fleet: Fleet) -> Array:
        """The arms still in. If the last of them failed, those that they had beaten come back."""
        usable = fleet.usable
        # An arm that is set aside has not been beaten, so it does not count as eliminated.
        self.holders[~usable & (self.holders != ELIMINATED)] = SHARED
        if (self.holders[usable] == ELIMINATED).all():
            self.holders[usable] = SHARED
        alive = np.flatnonzero(usable & (self.holders != ELIMINATED))
        fleet.record.arms_left = len(alive)
        return alive

    def _directive(self) -> EliminationDirective:
        return EliminationDirective(task=self.stored.task, phase=self.stored.phase)

    def _deal(self, fleet: Fleet, alive: Array) -> dict[int, Array]:
        """By rank. Arms are dealt out like cards, best first, so that later eliminations thin every hand alike."""
        hands = {rank: alive[seat :: len(fleet.ranks)] for seat, rank in enumerate(fleet.ranks)}
        for rank, hand in hands.items():
            self.holders[hand] = self._dealt[hand] = rank
        return hands

    @staticmethod
    def _sharers(quota: Array, agents: int) -> Array:
        """How many agents share each arm: one, and the others go where most is to do."""
        spare = np.round(quota.cumsum() / quota.sum() * (agents - len(quota)))
        return np.asarray(1 + np.diff(spare, prepend=0).astype(int))

    @abstractmethod
    def _unite_survivors(self, fleet: Fleet, reports: Reports) -> None:
        """Eliminate the arms that did not survive the burn-in."""

    @abstractmethod
    def _send_theta(self, fleet: Fleet, sampled: list[EliminationReport]) -> None:
        """Send θ* with the next directive, and name the leader."""

    @abstractmethod
    def _judge(self, fleet: Fleet) -> None:
        """Do for a phase whose counts were handed in what agents do for themselves in any other."""

    @abstractmethod
    def _best_first(self, fleet: Fleet, alive: Array) -> Array: ...

    @abstractmethod
    def _allocate(self, fleet: Fleet, alive: Array, phase: int) -> None:
        """Deal or share these arms, for this phase or the first after it that has pulls to make; or finish."""
