"""The coordinator of the paper's protocol: reallocation, θ* in each phase, rebalancing, and shared arms."""

import math

import numpy as np

from brigand.common.algorithms.elimination_step import EliminationStep
from brigand.common.stats.evidence import Array
from brigand.common.stats.packing import numbers, pack_counts, pack_rows, pooled_counts, unpack_evidence
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import Field, Member, RoundRecord
from brigand.server.coordinators.base import Records
from brigand.server.coordinators.rounds import RoundsCoordinator

SHARED, ELIMINATED = -1, -2
# Arms move when the busiest agent holds more than this many times an even load.
UNEVEN = 1.5


class EliminationCoordinator(RoundsCoordinator):
    """In a max-sample round agents judge their own arms. In every other they hand in counts, and it judges and deals.

    It learns which arms an agent dropped only at a hand-in, so a lost agent's arms all return, with the counts last
    handed in, and are not judged again before they have been played.
    """

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        super().__init__(definition, records, now)
        self._step = EliminationStep(definition)
        self._rule = self._step.rule
        field = Field.FromString(records.get("field", b""))
        arms = len(definition.arms)
        self.holders, self.dealt = (
            np.frombuffer(ranks, "<i4").copy() if ranks else np.full(arms, SHARED, "<i4")
            for ranks in (field.holders, field.dealt)
        )
        self._trials = unpack_evidence(field.trials).padded(arms)

    @property
    def burn_in_steps(self) -> int:
        return self.settings.horizon // (self.settings.agents * len(self.totals))

    def holds(self, member: Member, arm: int) -> bool:
        return bool(self.holders[arm] == member.rank)

    def eliminated(self) -> Array:
        return np.asarray(self.holders == ELIMINATED)

    def last_holders(self) -> Array:
        return self.dealt if self.run.ending else self.holders

    def _decide(self, reports: dict[int, Report], record: RoundRecord, rng: np.random.Generator) -> None:
        task = self.run.current.task
        for rank, report in reports.items():
            if given_up := [arm for arm in report.given_up if self.holders[arm] == rank]:
                self.holders[given_up] = SHARED
                self.changed.add("field")
        if task == Directive.SAMPLE:
            record.kind = "max-sample"
            self._broadcast_maximum(reports, record)
            return
        if self.run.round == 0:
            record.kind = "reallocation"
            self._unite_survivors(reports, record)
        else:
            record.kind = {Directive.HAND_IN: "rebalance", Directive.FILL_ORDER: "shared"}.get(task, "final")
            self._judge(reports, record, rng)
        self.changed.add("field")
        alive = self._alive()
        record.arms_left = len(alive)
        if task == Directive.FINISH or not len(alive):
            self._end("stopped" if self.run.stopping else "one arm left" if len(alive) == 1 else "horizon")
        else:
            unfinished = [report.phase for report in reports.values() if report.phase]
            self._deal(alive, min(unfinished, default=self.run.current.phase + 1), rng)

    def _broadcast_maximum(self, reports: dict[int, Report], record: RoundRecord) -> None:
        """Lines 14 to 16 of Algorithm 2."""
        current = self.run.current
        loads = [report.held for report in reports.values()]
        orphans = self._orphans(reports) if self.run.agents_lost or self.run.failed_calls else 0
        record.held.extend(loads)
        record.arms_left = sum(loads) + orphans
        following = Directive(phase=current.phase + 1, clock=current.clock, leader=current.leader)
        sampled = [report for report in reports.values() if report.HasField("sample")]
        if sampled and not self._out_of_time:
            best = max(sampled, key=lambda report: report.sample)
            record.theta = following.theta = best.sample
            following.leader, following.theta_noise = best.arm, best.noise

        if self._out_of_time:
            following.task = Directive.FINISH
        elif orphans or sum(loads) < max(len(loads), 2) or max(loads) > UNEVEN * math.ceil(sum(loads) / len(loads)):
            following.task = Directive.HAND_IN
        else:
            following.task = Directive.SAMPLE
        self._direct(following)

    @property
    def _out_of_time(self) -> bool:
        return self.run.stopping or self.run.current.clock >= self.settings.horizon

    def _orphans(self, reports: dict[int, Report]) -> int:
        return int(np.count_nonzero(self.usable() & ~np.isin(self.holders, [*reports, ELIMINATED])))

    def _unite_survivors(self, reports: dict[int, Report], record: RoundRecord) -> None:
        """An arm is out after the burn-in only if every agent dropped it."""
        arms = len(self.totals)
        record.held.extend(arms - len(report.dropped) for report in reports.values())
        dropped = numbers([arm for report in reports.values() for arm in report.dropped])
        self.holders[np.bincount(dropped, minlength=arms) == len(reports)] = ELIMINATED
        self._pool_trials(reports)

    def _judge(self, reports: dict[int, Report], record: RoundRecord, rng: np.random.Generator) -> None:
        """Do for a phase whose counts were handed in what agents do for themselves in any other."""
        for rank, report in reports.items():
            if report.dropped:
                dropped = numbers(report.dropped)
                self.holders[dropped[self.holders[dropped] == rank]] = ELIMINATED
        self._pool_trials(reports)
        if self.run.current.task == Directive.FINISH or self._out_of_time:
            return
        if self.run.current.task == Directive.FILL_ORDER:
            played = np.unique(numbers([arm for member in self.roster for arm in member.reply.order.arms]))
        else:
            played = np.flatnonzero(np.isin(self.holders, list(reports)))
        played = played[self.usable()[played] & (self.totals.pulls[played] > 0)]
        if self.failures.suspects:
            played = np.setdiff1d(played, self.failures.suspects)
        if len(played) < 2:
            return
        seen = self.totals[played]
        if self._rule.trial_per_phase:
            seen = self._trials[played] = self._trials[played] + self._step.trials(seen, rng)
        pulls_left = self.settings.agents * (self.settings.horizon - self.run.current.clock)
        noise = self.model.noise(self.totals)
        draw = self._step.draw(record.phase, played, seen, pulls_left=pulls_left, noise=noise, rng=rng)
        _, record.theta, theta_noise = draw.largest()
        self.holders[played[~draw.survivors(record.theta, theta_noise)]] = ELIMINATED

    def _pool_trials(self, reports: dict[int, Report]) -> None:
        if self._rule.trial_per_phase:
            arms, trials = pooled_counts([report.trials for report in reports.values()])
            self._trials[arms] = self._trials[arms] + trials

    def _alive(self) -> Array:
        """The arms still in. If the last of them failed, those that they had beaten come back."""
        usable = self.usable()
        # An arm that is set aside is not eliminated, since it comes back if its witnesses prove to be at fault.
        self.holders[~usable & (self.holders != ELIMINATED)] = SHARED
        if (self.holders[usable] == ELIMINATED).all():
            self.holders[usable] = SHARED
        return np.flatnonzero(usable & (self.holders != ELIMINATED))

    def _deal(self, alive: Array, phase: int, rng: np.random.Generator) -> None:
        """Deal the arms out like cards, best first, so that later eliminations thin every hand alike."""
        clock, known = self.run.current.clock, self.totals[alive]
        best_first = np.argsort(-self.model.posterior(known).mean, kind="stable")
        alive, known = alive[best_first], known[best_first]
        self.holders[alive] = SHARED
        if len(alive) == 1 or self._out_of_time:
            self._finish(alive[0], phase)
            return
        while not (quota := self._rule.quota(phase, known.pulls)).any():
            phase += 1
        members = self._seating(rng)
        task = Directive.FILL_ORDER if len(alive) < len(members) else Directive.SAMPLE
        self._direct(Directive(task=task, phase=phase, clock=clock, leader=alive[0]))
        if task == Directive.FILL_ORDER:
            self._share(alive, quota, members)
            return
        noise = self.model.noise(self.totals)
        for seat, member in enumerate(members):
            hand = slice(seat, None, len(members))
            self.holders[alive[hand]] = self.dealt[alive[hand]] = member.rank
            member.reply.deal.counts.CopyFrom(pack_counts(alive[hand], known[hand]))
            member.reply.deal.noise = noise
            if self._rule.trial_per_phase:
                member.reply.deal.trials.CopyFrom(pack_counts(alive[hand], self._trials[alive[hand]]))

    def _finish(self, leader: int, phase: int) -> None:
        """The talking is over. Simulated agents spend what is left of the horizon on the leader."""
        until = self.run.current.clock if self.run.stopping or self.real else self.settings.horizon
        self._direct(Directive(task=Directive.FINISH, phase=phase, clock=until, leader=leader))

    def _share(self, alive: Array, quota: Array, members: list[Member]) -> None:
        """With fewer arms than agents, each agent plays part of one arm's phase."""
        steps = self.settings.horizon - self.run.current.clock
        # Every arm gets one agent, and the others go where most is to do.
        spare = np.round(quota.cumsum() / quota.sum() * (len(members) - len(alive)))
        sharers = 1 + np.diff(spare, prepend=0).astype(int)
        parts = np.ceil(quota / sharers)
        if parts.max() > steps and not (self._rule.plays_unfinished_phase or self.real):
            self._finish(alive[0], self.run.current.phase)
            return
        orders = zip(alive.repeat(sharers).tolist(), np.minimum(parts, steps).repeat(sharers).tolist(), strict=True)
        for member, (arm, pulls) in zip(members, orders, strict=True):
            member.reply.order.arms.append(arm)
            member.reply.order.pulls.append(int(pulls))

    def _record(self, key: str) -> bytes | None:
        if key != "field":
            return super()._record(key)
        trials = pack_rows(self._trials.rows) if self._rule.trial_per_phase else b""
        return Field(holders=self.holders.tobytes(), trials=trials, dealt=self.dealt.tobytes()).SerializeToString()
