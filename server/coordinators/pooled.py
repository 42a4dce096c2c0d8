"""The coordinator of the pooled algorithm in rounds: it pools all counts, and orders each agent's next pulls."""

import numpy as np

from brigand.common.algorithms.thompson import apportion, thompson_allocation
from brigand.common.stats.evidence import Array
from brigand.proto.rounds_pb2 import Directive, Report
from brigand.proto.stored_pb2 import RoundRecord
from brigand.server.coordinators.rounds import RoundsCoordinator

ROUNDS = 100


class PooledCoordinator(RoundsCoordinator):
    def _decide(self, reports: dict[int, Report], record: RoundRecord, rng: np.random.Generator) -> None:
        arms = np.flatnonzero(self.usable())
        record.kind, record.phase, record.arms_left = "pooled", self.run.round, len(arms)
        if self.run.stopping or not len(arms):
            self._end("stopped")
        else:
            self._plan(arms, rng)

    def _plan(self, arms: Array, rng: np.random.Generator) -> None:
        """Order the next pulls among these arms, or end."""
        if self.run.current.clock >= self.settings.horizon:
            self._end("horizon")
        else:
            priors = self.priors.given(self.totals)
            shares = thompson_allocation(self.model, self.totals[arms], None if priors is None else priors[arms])
            self._order(arms, shares, self._next_steps() * len(self.roster), rng)

    def _next_steps(self) -> int:
        """Exchanges are spaced geometrically: early evidence changes the shares most."""
        clock, horizon = self.run.current.clock, self.settings.horizon
        # Until there has been about a pull for each arm, there is little to react to.
        head_start = max(len(self.totals) / self.settings.agents, 1)
        growth = ((horizon + head_start) / (clock + head_start)) ** (1 / max(ROUNDS - 1 - self.run.round, 1))
        return min(max(round((clock + head_start) * (growth - 1)), 1), horizon - clock)

    def _order(self, arms: Array, shares: Array, total: int, rng: np.random.Generator) -> None:
        """Cut the pulls, laid end to end, into a stretch for each member. Each then has few arms to report."""
        self._direct(Directive(task=Directive.FILL_ORDER, clock=self.run.current.clock))
        ends, members = apportion(shares, total, rng).cumsum(), self._seating(rng)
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
