"""The live model for visitors who differ: a LiveModel that also learns from contexts, and blends the two policies.

Every reward goes to both. While the context has not shown that it tells anything, the probabilities are exactly the
plain model's; and until the first context, calls are only passed on.
"""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from brigand.common.errors import InputError
from brigand.common.live import CLEAR_WINNER
from brigand.common.live.context.encoding import MAX_CONTEXT_ARMS, Encoder, Entries, Labels, eligible_entries, pack
from brigand.common.live.context.learning.learner import ContextLearner
from brigand.common.live.context.learning.policy import ContextPolicy
from brigand.common.live.context.segments import RewardUncertainty
from brigand.common.live.context.summary import Summary
from brigand.common.live.context.table import decode_table
from brigand.common.live.context.tallying import (
    checked_rows,
    framed,
    join_bytes,
    joined_tally,
    split_bytes,
    split_observations,
    split_tally,
)
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Observations, Policy
from brigand.common.live.tally import TICK_S, Tally
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.proto.experiment_pb2 import Definition

MOST_OFFERS = 4_096
# A plain model that has no say is refreshed at one review in so many, which bounds what it holds.
RESTING_REVIEWS = 64


class PolicyBlend(NamedTuple):
    """All of a policy that depends only on the eligible arms: probability = fixed + free · odds / Σ odds."""

    slots: list[int]
    # The same arms, as the learner numbers them.
    arms: list[int]
    fixed: list[float]
    free: float
    conditions: bytes
    entries: Entries


class ContextualModel(LiveModel):
    def __init__(
        self,
        definition: Definition,
        retired: Sequence[int] = (),
        winner: int | None = None,
        records: Mapping[str, bytes] = {},
    ) -> None:
        self._encoder, self._context_uid = Encoder(), definition.uid
        self._learner: ContextLearner | None = None
        # The revision in the store, and how many waiting tables are there with it.
        self._context_stored = -1, 0
        self._context_reviews = 0
        self._summarized: tuple[object, Summary] | None = None
        super().__init__(definition, retired, winner, records)
        if snapshot := records.get("context"):
            learner, waiting = self._load(snapshot), 0
            while table := records.get(f"context/{waiting}"):
                learner.add(decode_table(table), learner.known.updated)
                waiting += 1
            self._context_stored = 0, waiting

    def adopt(self, definition: Definition, retired: Sequence[int] = (), winner: int | None = None) -> None:
        super().adopt(definition, retired, winner)
        if self._context_uid != definition.uid:
            self._context_uid, self._learner = definition.uid, None
        self._sign, self._reward_window = -1 if self.reward_model.minimize else 1, definition.settings.reward_window
        self._arms_changed = True
        self._offers: dict[tuple[str, ...] | None, PolicyBlend] = {}
        # What the policies that were last given rest on: nothing but the plain model if it is empty.
        self._decided_by: tuple[object, ...] = (None,)
        self._context_policy: ContextPolicy | None = None
        self._weight, self._summarized = 0.0, None

    def _load(self, snapshot: bytes) -> ContextLearner:
        self._learner = ContextLearner(self._reward_window, snapshot)
        self._arms_changed = True
        return self._learner

    def _current_learner(self) -> ContextLearner:
        learner = self._learner or self._load(b"")
        if self._arms_changed:
            names = set(self.definition.arms)
            listed = self.keys[[name in names for name in self.names]]
            learner.set_arms(self.keys[self.eligible_slots()[:MAX_CONTEXT_ARMS]], listed)
            self._arms_changed = False
        if self._reward_window:
            learner.silence = self._sign * self.silence
        return learner

    def tally(self, observations: Observations) -> Tally:
        if not any(observations.conditions):
            return super().tally(observations)
        labels: Labels = self._encoder.labels(self._learner.unlabelled()) if self._learner else {}
        plain, rows = split_observations(observations, self.keys, self._sign, self._reward_window, labels)
        return joined_tally(super().tally(plain), rows)

    def add(self, tally: Tally, now: float, senders: Array | int | None = None) -> None:
        plain, rows = split_tally(tally)
        super().add(plain, now, senders)
        if rows:
            self._current_learner().add(rows, now)

    def encode(self, tally: Tally) -> tuple[bytes, int]:
        plain, rows = split_tally(tally)
        data, unlisted = super().encode(plain)
        return join_bytes(rows.encode() if rows else b"", data) if data else b"", unlisted

    def decode(self, data: bytes) -> Tally:
        rows, plain = split_bytes(data)
        tally = super().decode(plain)
        return joined_tally(tally, checked_rows(rows, tally, self.reward_model, self._reward_window)) if rows else tally

    def add_deltas(self, deltas: Mapping[int, bytes], now: float) -> list[int]:
        if all(split_bytes(delta) == (b"", delta) for delta in deltas.values()):
            return super().add_deltas(deltas, now)
        tallies = list(map(self.decode, deltas.values()))
        for sender, tally in zip(deltas, tallies, strict=True):
            self.add(tally, now, sender)
        return [tally.decisions for tally in tallies]

    def refresh(self, now: float) -> bool:
        self._context_reviews += 1
        resting = self._plain_rests() and self._context_reviews % RESTING_REVIEWS
        outdated = not resting and super().refresh(now)
        if self._learner is None:
            if outdated := outdated or bool(self._decided_by):
                self._offers, self._weight, self._decided_by = {}, 0.0, ()
            return outdated
        learner = self._current_learner()
        learner.refresh(now)
        self._weight = learner.weight if self.winner is None else 0.0
        decided_by = (learner, learner.revision, learner.probes.tobytes()) if self._weight else ()
        outdated = decided_by != self._decided_by or (outdated and self._weight < 1)
        if outdated:
            if not self._decided_by or decided_by[:2] != self._decided_by[:2]:
                self._context_policy = learner.policy(self._tail(learner)) if self._weight else None
            self._offers, self._decided_by = {}, decided_by
        return outdated

    @property
    def review_decisions(self) -> int:
        own = self._learner.review_decisions if self._learner else sys.maxsize
        return own if self._plain_rests() else min(own, super().review_decisions)

    @property
    def review_s(self) -> float:
        return TICK_S if self._plain_rests() else super().review_s

    def _plain_rests(self) -> bool:
        """Whether the plain model has no say for good. Under a window it must still keep time."""
        return bool(self._weight and self._learner and self._learner.known.record.settled and not self._reward_window)

    def policy(self, among: Iterable[str] | None, context: Mapping[str, Any] | None = None) -> Policy:
        """With a context, the slots and probabilities are lists."""
        if context is None:
            return self._plain_policy(among)
        entries = self._encoder.entries(context)
        key = None if among is None else tuple(among)
        slots, arms, fixed, free, conditions, eligible = self._offers.get(key) or self._offer(key)
        entries += eligible
        if free and self._context_policy:
            odds = self._context_policy.odds(entries, arms)
            free /= sum(odds)
            fixed = [least + free * each for least, each in zip(fixed, odds)]  # noqa: B905
        return Policy(slots, fixed, conditions + pack(entries))  # type: ignore[arg-type]

    def _plain_policy(self, among: Iterable[str] | None) -> Policy:
        if self._weight:
            # The plain model is misled by who was sent where, so this is a visitor of whom nothing is known.
            slots, probabilities, conditions = self.policy(among, {})
            return Policy(np.array(slots), np.array(probabilities), conditions)
        slots, probabilities, conditions = super().policy(among)
        return Policy(slots, probabilities, framed(conditions, context=False))

    def _offer(self, among: tuple[str, ...] | None) -> PolicyBlend:
        if (count := len(self.arms)) > MAX_CONTEXT_ARMS:
            raise InputError(f"a context can be used with {MAX_CONTEXT_ARMS} arms, not {count:,}; retire some")
        if self._plain_rests():
            slots = self.eligible_slots(among)
            fixed, conditions = np.ones(len(slots)), b""
        else:
            slots, fixed, conditions = super().policy(among)
        keys, free, arms = self.keys[slots], 0.0, []
        if self._weight and self._learner and len(slots) > 1:
            numbers = self._learner.numbers_of(keys)
            floors = self.floors(slots)
            floors = floors + (1 - floors.sum()) * self._learner.probes[numbers]
            fixed = (1 - self._weight) * fixed + self._weight * floors
            free, arms = self._weight * max(1 - float(floors.sum()), 0), numbers.tolist()
        if len(self._offers) >= MOST_OFFERS:
            self._offers = {}
        eligible = eligible_entries(keys.tolist()) if len(slots) < count or self.lacks_arms else []
        offer = PolicyBlend(slots.tolist(), arms, fixed.tolist(), free, framed(conditions, context=True), eligible)
        self._offers[among] = offer
        return offer

    def view(self, now: float) -> bytes:
        """What changes seldom comes first."""
        own = b""
        if self._learner:
            learner = self._current_learner()
            learner.refresh(now)
            own = join_bytes(learner.snapshot(), learner.known.detector.encode())
        return join_bytes(own, super().view(now))

    def take_view(self, view: bytes, now: float) -> None:
        own, plain = split_bytes(view)
        super().take_view(plain, now)
        if not own:
            self._learner = None
            return
        snapshot, detector = split_bytes(own)
        learner = self._learner
        if learner is None or not learner.is_at(snapshot):
            learner = self._load(snapshot)
        learner.rewind(detector)

    def records(self) -> dict[str, bytes]:
        if self._learner is None:
            return super().records()
        waiting = {f"context/{number}": table.encode() for number, table in enumerate(self._learner.waiting)}
        return super().records() | {"context": self._learner.snapshot()} | waiting

    def take_changes(self) -> dict[str, bytes | None]:
        changes, learner = super().take_changes(), self._learner
        if learner is None:
            return changes
        revision, kept = self._context_stored
        if revision != learner.revision:
            changes |= {f"context/{number}": None for number in range(kept)}
            changes["context"], kept = learner.snapshot(), 0
        self._context_stored = learner.revision, len(learner.waiting)
        return changes | {f"context/{n}": learner.waiting[n].encode() for n in range(kept, len(learner.waiting))}

    def _summary(self, now: float | None = None) -> Summary | None:
        """None until contexts have had rewards."""
        if self._learner is None:
            return None
        learner = self._current_learner()
        if now is not None:
            learner.refresh(now)
        if not learner.known.basis_outcomes or not len(learner.known.sample) or self.only_successes():
            return None
        labels = self._encoder.labels(learner.unlabelled()) | learner.labels
        key = learner, learner.revision, labels
        if self._summarized is None or self._summarized[0] != key:
            arms = [self.names[self.slot_of_key[key]] for key in learner.known.arms.tolist()]
            self._summarized = key, Summary(learner, labels, self.definition, arms, self._uncertainty(learner))
        return self._summarized[1]

    def _uncertainty(self, learner: ContextLearner) -> RewardUncertainty:
        slots, (least, greatest) = [self.slot_of_key[key] for key in learner.known.arms.tolist()], self.extremes
        return RewardUncertainty(
            prize=greatest - least,
            tail=self._tail(learner),
            to_come=self.rewards_to_come()[slots],
            levelled=not self._reward_window,
            bounded=self.definition.settings.reward == "bounded",
        )

    def _tail(self, learner: ContextLearner) -> float:
        """How much further the worst score lies from the mean than the best does, if rewards have no bounds."""
        if self.definition.settings.reward == "bounded":
            return 0.0
        return max(float(2 * (learner.known.silence + learner.known.sums.mean) - self._sign * sum(self.extremes)), 0.0)

    def facts(self, now: float, *, details: bool = False) -> dict[str, Any]:
        facts = super().facts(now, details=details)
        if summary := self._summary(now):
            facts |= summary.facts(facts, self._floors())
        return facts

    def _floors(self) -> Array | None:
        """The least shares of the arms in play, or None if the winner gets all."""
        return self.floors(self.eligible_slots()[:MAX_CONTEXT_ARMS]) if self.winner is None else None

    def estimator(self) -> Callable[[], Estimates | None]:
        summary = self._summary()
        return summary.estimates if summary and summary.informative else super().estimator()

    def comparable(self) -> Evidence:
        summary = self._summary()
        return summary.comparable() if summary and summary.informative else super().comparable()

    def gauges(self, most: int) -> tuple[list[tuple[str, float, float]], float]:
        summary = self._summary()
        if not summary or not summary.informative:
            return super().gauges(most)
        shares = summary.shares({arm: share for arm, share, _ in super().gauges(len(self.names))[0]}, self._floors())
        means = dict(zip(self.definition.arms, summary.estimates().means.tolist(), strict=True))
        rows = [(arm, shares[arm], means[arm]) for arm in sorted(shares, key=lambda arm: -shares[arm])[:most]]
        return rows, max((each["time"] for each in summary.changes), default=0.0)

    def winner_now(self, now: float) -> int | None:
        """There is none while the best arm depends on the visitor."""
        summary = self._summary(now)
        if not summary or not summary.informative:
            return super().winner_now(now)
        found = summary.estimates()
        return found.leader if found.p_best[found.leader] >= CLEAR_WINNER and not summary.context["features"] else None
