"""The pooled algorithm in rounds: the coordinator pools all counts, and orders each agent's next pulls."""

import numpy as np

from brigand.common.algorithms.batch_allocation import batch_allocation
from brigand.common.algorithms.interface import AgentView, Algorithm, Fleet
from brigand.common.stats.evidence import Array
from brigand.common.stats.random_streams import apportion
from brigand.proto.algorithms_pb2 import Order

# By default it talks (M·T)^0.4 times, within these bounds: 21 times in 2,000 pulls, and 100 times from 100,000 on.
FEWEST_ROUNDS, MOST_ROUNDS = 20, 100


class Pooled(Algorithm):
    message_type = Order

    def agent_step(self, agent: AgentView, message: Order | None) -> None:
        if message is not None and message.arms:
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
            return
        steps, priors = self._next_steps(fleet), self.priors.given(fleet.evidence)
        batch, left = steps * len(fleet.ranks), (self.horizon - fleet.clock - steps) * len(fleet.ranks)
        shares = batch_allocation(self.model, fleet.evidence[arms], priors and priors[arms], batch, left, fleet.rng)
        self._order(fleet, arms, shares, batch)

    def _next_steps(self, fleet: Fleet) -> int:
        """Exchanges are spaced geometrically: early evidence changes the shares most."""
        clock, horizon = fleet.clock, self.horizon
        rounds = self.settings.rounds or min(max(round((self.agents * horizon) ** 0.4), FEWEST_ROUNDS), MOST_ROUNDS)
        # Until there has been about a pull for each arm, there is little to react to.
        head_start = max(self.arms / self.agents, 1)
        growth = ((horizon + head_start) / (clock + head_start)) ** (1 / max(rounds - 1 - fleet.round, 1))
        return min(max(round((clock + head_start) * (growth - 1)), 1), horizon - clock)

    def _order(self, fleet: Fleet, arms: Array, shares: Array, total: int) -> None:
        """Every agent gets a part of the most pulled arm, which measures the machines against each other.

        The other arms' pulls are laid end to end and cut into a stretch for each, so that it has few arms to report.
        """
        counts, ranks = apportion(shares, total, fleet.rng), fleet.rng.permutation(fleet.ranks).tolist()
        fleet.spent += total
        top, seats = counts.argmax(), np.arange(len(ranks))
        loads, parts = ((pulls + seats) // len(ranks) for pulls in (total, counts[top]))
        counts[top] = 0
        ends, seat_ends = counts.cumsum(), (loads - parts).cumsum()
        marks = np.sort(np.concatenate([[0], ends, seat_ends]))
        lengths = marks[1:] - marks[:-1]
        cuts = marks[1:][lengths > 0]
        piece_arms, piece_pulls = arms[ends.searchsorted(cuts)].tolist(), lengths[lengths > 0].tolist()
        first = 0
        for rank, part, last in zip(ranks, parts.tolist(), cuts.searchsorted(seat_ends, "right").tolist(), strict=True):
            order, first = Order(arms=piece_arms[first:last], pulls=piece_pulls[first:last]), last
            if part:
                order.arms.append(arms[top])
                order.pulls.append(part)
            fleet.send(order, to=rank)
