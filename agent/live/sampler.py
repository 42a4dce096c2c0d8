"""From the model's policies to decisions: which are drawn ahead, and when the model is asked again."""

import math
import random
from collections.abc import Hashable
from typing import Any

import numpy as np

from brigand.agent.live.arm_values import ArmValues
from brigand.agent.live.batches import DecisionPool, PolicySampler, PresampledDecision
from brigand.common.live.model import LiveModel

# A batch costs as much as about this many single draws, so a policy gets one only once it has had as many.
SMALLEST_BATCH = 32
MAX_BATCHES, MAX_POLICIES = 1_024, 4_096
# From so many arms a review takes milliseconds, which is too long for a `choose` to wait.
MANY_ARMS = 1_000
# The most decisions between reviews. Collecting the rewards of the second holds the GIL for a third of a millisecond.
BUDGET, MANY_ARMS_BUDGET = 32_768, 8_192

Among = tuple[Any, ...] | None


class Sampler(DecisionPool):
    """Its policies may be used until `expires`, or until `_until_review` more decisions have been taken.

    A key stands for an `among` and a context; None, the plain key, for neither. Each key of `batches` is in `policies`.
    `is_due` and `draw_late` may be called without the caller's lock.
    """

    def __init__(self, model: LiveModel, arms: ArmValues, rng: np.random.Generator) -> None:
        super().__init__()
        self._model, self._arms = model, arms
        self._rng, self._uniform = rng, random.Random(rng.bytes(32)).random
        self.policies: dict[Hashable, PolicySampler] = {}
        self.expires = 0.0
        self._until_review = 0
        self._met: set[int] = set()
        # The decisions that `draw_late` has made since the last review.
        self.late = 0

    @property
    def has_many_arms(self) -> bool:
        return len(self._model.names) >= MANY_ARMS

    def is_due(self, key: Hashable, now: float) -> bool:
        """Whether a review should come before the next decision for this key."""
        batch = self.batches.get(key)
        return now >= self.expires or self._until_review <= (batch.size if batch and batch.spent else 0)

    def review(self, now: float) -> bool:
        """Have the model learn from what was collected. If that outdates the policies, replace them and return True.

        The old ones stay in use until the next plain batch is ready.
        """
        outdated = self._model.refresh(now) or not self.expires
        policies, budget = {} if outdated else self.policies, self._model.review_decisions
        budget = min(budget, MANY_ARMS_BUDGET if self.has_many_arms else BUDGET)
        last, plain = self.batches.get(None), None
        if budget >= SMALLEST_BATCH and (self.has_many_arms or (last and last.taken)):
            policies[None] = policies.get(None) or self._policy(None, None)
            plain = policies[None].batch(budget, self._rng)
        for key, batch in list(self.batches.items()):
            if outdated or key is None or batch.spent:
                self._retire(key)
        self.policies, self._until_review, self.late, self.batch_time = policies, budget, 0, now
        if plain:
            self.open(None, plain)
        self.expires = max(now + self._model.review_s, math.nextafter(now, math.inf))
        return outdated

    def withdraw(self) -> None:
        """Take all policies out of use, until the next review."""
        self.expires, self.policies = 0, {}
        for key in list(self.batches):
            self.close(key)

    def draw(self, key: Hashable, among: Among, context: Any, now: float) -> PresampledDecision:
        if self.batches and (batch := self.batches.get(key)):
            if drawn := next(batch.decisions, None):
                return drawn
            self._retire(key)
        if (policy := self.policies.get(key)) is None:
            policy = self._policy(among, context)
            if key is None or self._has_met(key):
                if len(self.policies) >= MAX_POLICIES:
                    self.policies = {key: self.policies[key] for key in self.batches}
                self.policies[key] = policy
        if self._until_review >= SMALLEST_BATCH and (key is None or policy.taken >= SMALLEST_BATCH):
            return self._start_batch(key, policy)
        drawn = policy.draw(self._uniform())
        self.drawn.extend((drawn[2], now))
        self._until_review -= 1
        return drawn

    def draw_late(self, key: Hashable, now: float) -> PresampledDecision | None:
        """One more decision from the key's policy, if it has one, while another thread is using the model."""
        if (policy := self.policies.get(key)) is None:
            return None
        drawn = policy.draw(self._uniform())
        self.drawn.extend((drawn[2], now))
        self.late += 1
        return drawn

    def _policy(self, among: Among, context: Any) -> PolicySampler:
        policy = self._model.policy(among and self._arms.names(among), context)
        return PolicySampler(policy, self._arms.by_slot, self._model.keys)

    def _has_met(self, key: Hashable) -> bool:
        """Whether it was asked for lately. Many lists and contexts never come again, and are not worth keeping."""
        if (hashed := hash(key)) in self._met:
            return True
        if len(self._met) >= 2 * MAX_POLICIES:
            self._met.clear()
        self._met.add(hashed)
        return False

    def _start_batch(self, key: Hashable, policy: PolicySampler) -> PresampledDecision:
        """The plain batch lasts until the review. Others share that budget, so they grow as they are used."""
        size = self._until_review if key is None else min(4 * policy.taken, self._until_review)
        if len(self.batches) >= MAX_BATCHES:
            self._retire(next(iter(self.batches)))
        batch = policy.batch(size, self._rng)
        drawn = next(batch.decisions)  # Before other threads can take them all.
        self.open(key, batch)
        return drawn

    def _retire(self, key: Hashable) -> None:
        taken = self.close(key).taken
        self.policies[key].taken += taken
        self._until_review -= taken
