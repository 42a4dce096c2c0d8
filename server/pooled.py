"""The coordinator of the pooled algorithm in rounds: it pools all counts, and orders each agent's next pulls."""

import math

import numpy as np

from brigand.common.allocation import apportion, earning_shares, searching_shares
from brigand.common.evidence import Array
from brigand.common.quadrature import chance_within
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import RoundRecord
from brigand.server.rounds import RoundsCoordinator

ROUNDS = 100
# A search's round adds at most this share to what it has spent, so that it overshoots a sure answer by no more.
SEARCH_GROWTH = 0.1
# Looking after every round, and arms closer than the prior expects, both make a sure answer come too soon.
DOUBT_DISCOUNT = 0.4


class PooledCoordinator(RoundsCoordinator):
    @property
    def searches(self) -> bool:
        return self.settings.HasField("budget") or self.settings.HasField("stop_at")

    def _decide(self, reports: dict[int, Report], record: RoundRecord, rng: np.random.Generator) -> None:
        arms = np.flatnonzero(self.usable())
        record.kind, record.phase, record.arms_left = "pooled", self.run.round, len(arms)
        if self.run.stopping or not len(arms):
            self._end("stopped")
        elif self.searches:
            self._search(arms, rng)
        elif self.run.current.clock >= self.settings.horizon:
            self._end("horizon")
        else:
            priors = self.priors.given(self.totals)
            shares = earning_shares(self.model, self.totals[arms], None if priors is None else priors[arms])
            self._order(arms, apportion(shares, self._next_steps() * len(self.roster), rng))

    def _next_steps(self) -> int:
        """Exchanges are spaced geometrically: early evidence changes the shares most."""
        clock, horizon = self.run.current.clock, self.settings.horizon
        # Until there has been about a pull for each arm, there is little to react to.
        head_start = max(len(self.totals) / self.settings.agents, 1)
        growth = ((horizon + head_start) / (clock + head_start)) ** (1 / max(ROUNDS - 1 - self.run.round, 1))
        return min(max(round((clock + head_start) * (growth - 1)), 1), horizon - clock)

    def _search(self, arms: Array, rng: np.random.Generator) -> None:
        settings, spent = self.settings, self.run.spent
        budget = settings.budget or settings.agents * settings.horizon
        room = (settings.horizon - self.run.current.clock) * len(self.roster)
        posterior = self.model.posterior(self.totals, self.priors.given(self.totals))[arms]
        untried = self.totals.pulls[arms] == 0
        if settings.HasField("stop_at") and not untried.any():
            sure = chance_within(posterior, int(posterior.mean.argmax()), settings.tolerance / self.model.unit)
            if 1 - sure <= DOUBT_DISCOUNT * (1 - settings.stop_at):
                self._end("sure")
                return
        if spent >= budget or room <= 0:
            self._end("budget" if spent >= budget else "horizon")
            return
        slots = sum(member.concurrency for member in self.roster)
        pulls = min(max(SEARCH_GROWTH * spent, len(arms)), budget / (ROUNDS - 20))
        pulls = min(slots * math.ceil(pulls / slots), budget - spent, room)
        shares = untried / untried.sum() if untried.sum() >= pulls else searching_shares(posterior)
        self._order(arms, apportion(shares, pulls, rng))

    def _order(self, arms: Array, pulls: Array) -> None:
        """Cut the pulls, laid end to end, into a stretch for each member. Each then has few arms to report."""
        self._direct(Directive(task=Directive.FILL_ORDER, clock=self.run.current.clock))
        ends = pulls.cumsum()
        total, members = int(ends[-1]), list(self.roster)
        self.run.spent += total
        seats = np.array([total * (seat + 1) // len(members) for seat in range(len(members))])
        cuts = np.union1d(ends, seats)
        cuts = cuts[cuts > 0]
        piece_arms, piece_pulls = arms[ends.searchsorted(cuts)].tolist(), np.diff(cuts, prepend=0).tolist()
        first = 0
        for member, last in zip(members, cuts.searchsorted(seats, side="right").tolist(), strict=True):
            member.reply.order.arms.extend(piece_arms[first:last])
            member.reply.order.pulls.extend(piece_pulls[first:last])
            first = last
