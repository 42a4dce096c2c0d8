"""What a live agent has yet to get onto the server's disk, in bounded memory."""

from collections import Counter, deque
from itertools import islice

import numpy as np

from brigand.common.live.timeline import RECENT_BUCKETS, Tally
from brigand.common.live.tokens import TokenPayload
from brigand.common.stats.evidence import Array
from brigand.proto.live_pb2 import Claims, Delta

MOST_QUEUED_CLAIMS = 100_000
CLAIMS_PER_CALL = 10_000


class Outbox:
    """One numbered delta is in flight, unchanged until it is acknowledged. Newer evidence merges behind it."""

    def __init__(self, refused: Counter[str]) -> None:
        self.in_flight: Delta | None = None
        self._number = 0
        self._tallies: dict[int, Tally] = {}
        # All rewards that changed nothing, by reason, and how many of them the server has been told of.
        self._refused, self._told = refused, Counter[str]()
        # Rewards by token, each with its time. They travel singly, since only the server can tell which came first.
        self.claims: deque[tuple[TokenPayload, float, float]] = deque()

    @property
    def tallies(self) -> dict[int, Tally]:
        """Those behind the delta in flight, by tick."""
        return self._tallies

    def add(self, tick: int, tally: Tally) -> None:
        earlier = self._tallies.get(tick)
        self._tallies[tick] = earlier.padded(len(tally.decisions)) + tally if earlier else tally
        if len(self._tallies) > RECENT_BUCKETS + 1:
            oldest, next_oldest = sorted(self._tallies)[:2]
            self.add(next_oldest, self._tallies.pop(oldest).padded(len(tally.decisions)))

    def discard(self) -> None:
        """Forget the evidence, since the experiment that it was for is gone."""
        self.in_flight, self._tallies = None, {}

    def next_delta(self, keys: Array, listed: Array) -> Delta:
        """The delta in flight, else a new one. Evidence about arms that the server has not `listed` is dropped."""
        if self.in_flight is not None:
            return self.in_flight
        delta = Delta()
        for tick, tally in self._tallies.items():
            counts = np.maximum(tally.decisions, tally.rewards.pulls)
            known = listed[: len(counts)]
            if dropped := int(tally.rewards.pulls[~known].sum()):
                self._refused["dropped"] += dropped
            arms = np.flatnonzero(known & (counts > 0))
            delta.buckets.add(tick=tick, arms=keys[arms].tobytes(), table=tally[arms].packed())
        delta.refused.update(self._refused - self._told)
        self._tallies, self._told = {}, self._refused.copy()
        if delta.buckets or delta.refused:
            delta.number = self._number = self._number + 1
            self.in_flight = delta
        return delta

    def rewards_in_flight(self) -> int:
        buckets = self.in_flight.buckets if self.in_flight else []
        return int(sum(np.frombuffer(bucket.table).reshape(4, -1)[1].sum() for bucket in buckets))

    def unsent_rewards(self) -> int:
        waiting = sum(tally.rewards.pulls.sum() for tally in self._tallies.values())
        return self.rewards_in_flight() + int(waiting) + len(self.claims)

    def oldest_claims(self, most: int) -> list[tuple[TokenPayload, float, float]]:
        return list(islice(self.claims, min(most, CLAIMS_PER_CALL)))


def by_experiment(claims: list[tuple[TokenPayload, float, float]]) -> list[Claims]:
    calls: dict[str, Claims] = {}
    for (experiment, _, uid, issuer, serial, arm, decided), rewarded, reward in claims:
        call = calls.get(experiment) or calls.setdefault(experiment, Claims(experiment=experiment))
        call.claims.add(
            uid=uid, issuer=issuer, serial=serial, arm=arm, decided=decided, rewarded=rewarded, reward=reward
        )
    return list(calls.values())
