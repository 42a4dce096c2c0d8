"""The pooled algorithm in rounds: the coordinator pools all counts, and orders each agent's next pulls."""

import numpy as np

from brigand.common.algorithms.interface import AgentView, Algorithm, Fleet
from brigand.common.algorithms.thompson import apportion, thompson_allocation
from brigand.common.stats.evidence import Array
from brigand.proto.algorithms_pb2 import Order

ROUNDS = 100


class Pooled(Algorithm):
    message_type = Order

    def agent_step(self, agent: AgentView, message: Order | None) -> None:
        if message and message.arms:
            agent.pull(message.arms[:], message.pulls[:])
        agent.hand_in()

    def coordinator_step(self, fleet: Fleet, reports: dict[int, None]) -> None:
        fleet.record.kind, arms = "pooled", np.flatnonzero(fleet.usable)
        if fleet.stopping or not len(arms):
            fleet.end("stopped")
        else:
            self._plan(fleet, arms)

    def assigned(self, last_sent: dict[int, Order], *, over: bool) -> dict[int, list[int]]:
        return {rank: order.arms[:] for rank, order in last_sent.items()}

    def _plan(self, fleet: Fleet, arms: Array) -> None:
        """Order the next pulls among these arms, or end."""
        if fleet.clock >= self.horizon:
            fleet.end("horizon")
        else:
            priors = self.priors.given(fleet.evidence)
            shares = thompson_allocation(self.model, fleet.evidence[arms], None if priors is None else priors[arms])
            self._order(fleet, arms, shares, self._next_steps(fleet) * len(fleet.ranks))

    def _next_steps(self, fleet: Fleet) -> int:
        """Exchanges are spaced geometrically: early evidence changes the shares most."""
        clock, horizon = fleet.clock, self.horizon
        # Until there has been about a pull for each arm, there is little to react to.
        head_start = max(self.arms / self.agents, 1)
        growth = ((horizon + head_start) / (clock + head_start)) ** (1 / max(ROUNDS - 1 - fleet.round, 1))
        return min(max(round((clock + head_start) * (growth - 1)), 1), horizon - clock)

    def _order(self, fleet: Fleet, arms: Array, shares: Array, total: int) -> None:
        """Cut the pulls, laid end to end, into a stretch for each agent. Each then has few arms to report."""
        ends, ranks = apportion(shares, total, fleet.rng).cumsum(), fleet.ranks
        fleet.spent += total
        seats = np.array([total * (seat + 1) // len(ranks) for seat in range(len(ranks))])
        cuts = np.union1d(ends, seats)
        cuts = cuts[cuts > 0]
        piece_arms, piece_pulls = arms[ends.searchsorted(cuts)].tolist(), np.diff(cuts, prepend=0).tolist()
        first = 0
        for rank, last in zip(ranks, cuts.searchsorted(seats, side="right").tolist(), strict=True):
            fleet.send(Order(arms=piece_arms[first:last], pulls=piece_pulls[first:last]), to=rank)
            first = last
