"""From the model's policies to decisions: which are drawn ahead, and when the model is asked again."""

import math
import random
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from brigand.agent.live.arm_values import ArmValues
from brigand.agent.live.batches import DecisionBatch, DecisionPool, PresampledDecision, UnbatchedSampler
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Observations, Policy

# A batch costs as much as about this many single draws, so a policy gets one only once it has had as many.
SMALLEST_BATCH = 32
# A plain batch is large enough that fewer than one `choose` in a thousand has to draw one. Each is four times the last.
PLAIN_BATCH, LARGEST_BATCH = 2_048, 32_768
MAX_BATCHES, MAX_POLICIES, MAX_UNCOLLECTED = 1_024, 4_096, 100_000
# From so many arms a review takes over a millisecond, so the sync thread does it before a `choose` would have to.
MANY_ARMS, AHEAD_S = 1_000, 1.2

Among = tuple[Any, ...] | None


class Sampler(DecisionPool):
    """Its policies may be used until `expires`, or until `_until_review` more decisions have been taken.

    Each `collect` is a function that passes what `observations` gives to the model.
    """

    def __init__(self, model: LiveModel, arms: ArmValues, rng: np.random.Generator) -> None:
        super().__init__()
        self._model, self._arms = model, arms
        self._rng, self._uniform = rng, random.Random(rng.bytes(32)).random
        self.expires = self._reviewed_at = 0.0
        self._until_review = self._lately_taken = 0
        self._met: set[int] = set()
        # Set whenever a decision has had to wait for new policies.
        self.has_news = False

    def observations(self, now: float) -> Observations | None:
        if (observations := self.take(self._reviewed_at, now)) and self._works_ahead:
            self._lately_taken += int(observations.decisions.counts.sum())
        return observations

    def draw(
        self, key: Hashable, among: Among, context: Any, now: float, collect: Callable[[float], None]
    ) -> PresampledDecision:
        """A decision for which no batch is ready. `key` stands for `among` and the context."""
        spent = None
        while self.batches and (batch := self.batches.get(key)):
            if batch.taken == batch.size:
                self._until_review -= self.close(key).size
                spent = batch
            elif now >= self.expires:
                self._review(now, collect)
            elif drawn := next(batch.decisions, None):
                return drawn
        if (now >= self.expires or self._until_review <= 0) and self._review(now, collect):
            known = None
        else:
            known = (self.singles.get(key) if self.singles else None) or spent
        if len(self.rewards) + len(self.drawn) >= MAX_UNCOLLECTED or len(self.closed) >= MAX_BATCHES:
            collect(now)
        policy = known.policy if known else self._model.policy(among and self._arms.names(among), context)
        if self._until_review >= SMALLEST_BATCH and (key is None or (known and known.taken >= SMALLEST_BATCH)):
            batch = self._batch(key, policy, 4 * spent.size if spent else 0)
            drawn = next(batch.decisions)  # Before other threads can take them all.
            self.open(key, batch)
            return drawn
        if not isinstance(known, UnbatchedSampler):
            known = UnbatchedSampler(policy)
            if context is None or self._has_met(key):
                if len(self.singles) >= MAX_POLICIES:
                    self.singles.clear()
                self.singles[key] = known
        drawn = known.draw(self._arms.by_slot, self._model.keys, self._uniform())
        self.drawn.append(drawn[2])
        self._until_review -= 1
        return drawn

    def _has_met(self, key: Hashable) -> bool:
        """Whether it was asked for lately. Most contexts with numbers never come again, and are not worth keeping."""
        if (hashed := hash(key)) in self._met:
            return True
        if len(self._met) >= 2 * MAX_POLICIES:
            self._met.clear()
        self._met.add(hashed)
        return False

    def _batch(self, key: Hashable, policy: Policy, wanted: int) -> DecisionBatch:
        if len(self.batches) >= MAX_BATCHES:
            self._until_review -= self.close(next(iter(self.batches))).taken
        wanted = max(wanted, PLAIN_BATCH if key is None else 4 * SMALLEST_BATCH)
        size = max(min(wanted, self._until_review, LARGEST_BATCH), 1)
        return DecisionBatch(policy, self._arms.by_slot, self._model.keys, size, self._rng)

    def _review(self, now: float, collect: Callable[[float], None]) -> bool:
        """Learn all there is. If that outdates the policies, withdraw them and return True."""
        collect(now)
        if outdated := self._model.refresh(now) or not self.expires:
            self.withdraw()
            self.has_news = True
        self._until_review = self._model.review_decisions
        self._restamp(now)
        return outdated

    def _restamp(self, now: float) -> None:
        self._reviewed_at, self.expires = now, max(now + self._model.review_s, math.nextafter(now, math.inf))

    @property
    def _works_ahead(self) -> bool:
        return len(self._model.names) >= MANY_ARMS

    def needs_review_soon(self, now: float) -> bool:
        last = self.batches.get(None)
        return bool(self._works_ahead and last and (now + AHEAD_S > self.expires or 2 * last.taken > last.size))

    def longest_pause(self, last_pause_s: float) -> float:
        """How long the next review ahead can wait, if decisions go on as they did in the last pause."""
        taken, self._lately_taken = self._lately_taken, 0
        return last_pause_s * self._until_review / (3 * taken) if taken and self._works_ahead else math.inf

    def review_ahead(self, now: float, collect: Callable[[float], None]) -> None:
        """Review, with the plain batch left in use until the next is drawn, so that no `choose` waits."""
        collect(now)
        outdated, last = self._model.refresh(now) or not self.expires, self.batches.get(None)
        self._until_review, batch = self._model.review_decisions, None
        if (last or self._works_ahead) and (outdated or not last or 2 * last.taken > last.size):
            batch = self._batch(None, self._model.policy(None), 4 * last.taken if last else 0)
        if outdated:
            self.withdraw()
        elif batch and last:
            self.close(None)
        if batch:
            self.open(None, batch)
        self._restamp(now)
