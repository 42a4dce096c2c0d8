"""The statistics of live traffic, the same at both ends. It has no clock, lock or socket."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from brigand.common.algorithms.thompson import thompson_allocation
from brigand.common.errors import InputError
from brigand.common.live import timeline
from brigand.common.live.observations import Observations, Policy, arm_keys
from brigand.common.live.tally import Tally
from brigand.common.live.timeline import TICK_S, Timeline
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import checked_rows, pack_rows, unpack_evidence, unpack_rows
from brigand.common.stats.priors import Priors
from brigand.common.stats.reward_models import ArmPriors, reward_model
from brigand.proto.experiment_pb2 import Definition

# The chances are worked out again after this share more decisions, but not more often than once per so many arms.
REFRESH_GROWTH = 0.1
ARMS_PER_DECISION = 8


class LiveModel:
    """Arms are kept in slots, in the order in which this process heard of them, which may not be the server's."""

    def __init__(
        self,
        definition: Definition,
        retired: Sequence[int] = (),
        winner: int | None = None,
        records: Mapping[str, bytes] = {},
    ) -> None:
        self.names, self.keys = np.empty(0, object), arm_keys([])
        self.slot_of_key: dict[int, int] = {}
        self._slot_of_name: dict[str, int] = {}
        self._uid: int | None = None
        self._changed: set[str] = set()
        self.review_decisions, self.review_s, self.news = 1, 0.0, math.inf
        self.adopt(definition, retired, winner)
        for key, value in records.items():
            if key.startswith("bucket/"):
                self._timeline.buckets[int(key[7:])] = timeline.Tally.of_rows(unpack_rows(value, 4))
            elif key == "past":
                self._timeline.past = timeline.Tally.of_rows(unpack_rows(value, 4))
            elif key == "archive":
                self._timeline.archive = unpack_evidence(value)
        self._timeline.widen(len(self.names))
        self._seen = float(self.decisions.sum())

    def adopt(self, definition: Definition, retired: Sequence[int] = (), winner: int | None = None) -> None:
        """Follow these arms and settings from now on."""
        new = [name for name in definition.arms if name not in self._slot_of_name]
        slots, keys = range(len(self.names), len(self.names) + len(new)), arm_keys(new)
        self._slot_of_name.update(zip(new, slots, strict=True))
        self.slot_of_key.update(zip(keys.tolist(), slots, strict=True))
        self.names = np.concatenate([self.names, np.array(new, object)])
        self.keys = np.concatenate([self.keys, keys])

        self._slots = np.array([self._slot_of_name[name] for name in definition.arms], np.int64)
        self._active = np.delete(np.arange(len(self._slots)), list(retired))
        self._arm_of_name = {definition.arms[arm]: arm for arm in self._active.tolist()}
        self.definition, self.reward_model, self.winner = definition, reward_model(definition.settings), winner
        self._priors = Priors(definition)
        if self._uid != definition.uid:
            self._start(0)
        self._timeline.widen(len(self.names))
        self._uid, self.news = definition.uid, math.inf
        self._beliefs: tuple[Evidence, ArmPriors | None] | None = None

    def _start(self, now: float) -> None:
        self._timeline = Timeline(self.reward_model, self.definition.settings.reward_window, len(self.names))
        self._first_tick, self._seen = int(now // TICK_S), 0.0

    @property
    def arms(self) -> list[str]:
        return list(self._arm_of_name)

    def tally(self, observations: Observations) -> Tally:
        made, rewards, arms = observations.decisions, observations.rewards, len(self.names)
        made_in, rewarded_in = made.decided // TICK_S, rewards.decided // TICK_S
        ticks = {}
        for tick in np.union1d(made_in, rewarded_in).tolist():
            counts = np.bincount(made.slots, made.counts * (made_in == tick), arms).astype(float)
            chosen = rewarded_in == tick
            evidence = Evidence.of_rewards(rewards.slots[chosen], rewards.values[chosen], arms)
            if counts.any() or chosen.any():
                ticks[int(tick)] = timeline.Tally(counts, evidence)
        return Tally(ticks)

    def add(self, tally: Tally, now: float) -> None:
        for tick, counts in tally.ticks.items():
            self.tick(now)
            # A reward for an older decision joins the fleet's view, which holds that decision.
            bucket = self._timeline.bucket_of(max(tick, self._first_tick), now)
            self._timeline.add(bucket, counts.padded(len(self.names)))
            self._changed.add(f"bucket/{bucket}")
            self.news += max(counts.decisions.sum(), counts.rewards.pulls.sum()) / max(self._seen, 1)
            self._seen += counts.decisions.sum()
            self._beliefs = None

    def encode(self, tally: Tally) -> tuple[bytes, int]:
        """A delta, and the number of rewards left out of it because the definition does not list their arms."""
        parts, dropped = [], 0
        for tick, counts in tally.ticks.items():
            listed = np.isin(np.arange(len(counts.decisions)), self._slots)
            dropped += int(counts.rewards.pulls[~listed].sum())
            arms = np.flatnonzero(listed & (counts.decisions + counts.rewards.pulls > 0))
            rows = [np.full(len(arms), float(tick)), self.keys[arms].view("<f8"), counts.decisions[arms]]
            parts.append(np.array([*rows, *counts.rewards[arms].rows]).T.tobytes())
        return b"".join(parts), dropped

    def decode(self, data: bytes) -> Tally:
        """A delta from outside, if it could be true."""
        try:
            table = np.frombuffer(data, "<f8").reshape(-1, 6).T
            arms = np.array([self.slot_of_key[key] for key in table[1].view("<u8").tolist()], np.int64)
            ticks = {int(tick): table[0] == tick for tick in np.unique(table[0])}
        except (KeyError, ValueError, OverflowError):
            raise InputError("the delta was refused: it is malformed, or counts an unknown arm") from None
        rows = checked_rows(table[2:].tobytes(), 4, len(arms), self.reward_model)
        size = len(self.names)
        return Tally({tick: timeline.Tally.of_rows(rows[:, at]).grouped(arms[at], size) for tick, at in ticks.items()})

    def refresh(self, now: float) -> bool:
        """Learn from what was added. True if the policies given before are outdated."""
        self.review_decisions = int(max(REFRESH_GROWTH * self._seen, len(self.names) / ARMS_PER_DECISION, 1))
        self.review_s = (now // TICK_S + 1) * TICK_S - now
        return True

    def policy(self, among: Iterable[str] | None, context: Mapping[str, Any] | None = None) -> Policy:
        arms = self._active if among is None else self._eligible(among)
        if self._beliefs is None:
            evidence = self.comparable()
            self._beliefs = evidence, self._priors.given(evidence)
        evidence, priors = self._beliefs
        if self.winner is not None:
            means = self.reward_model.posterior(evidence, priors).mean
            best = self.winner if self.winner in arms else arms[means[arms].argmax()]
            return Policy(self._slots[[best]], np.ones(1))
        if len(arms) < len(evidence):
            evidence, priors = evidence[arms], None if priors is None else priors[arms]
        least, shares = self.definition.settings.min_share, thompson_allocation(self.reward_model, evidence, priors)
        return Policy(self._slots[arms], least + max(1 - least * len(arms), 0) * shares)

    def _eligible(self, among: Iterable[str]) -> Array:
        arms = sorted({self._arm_of_name[name] for name in among if name in self._arm_of_name})
        if not arms:
            raise InputError(f"among must list at least one arm of {self.definition.name} that is not retired")
        return np.array(arms)

    def view(self, now: float) -> bytes:
        self.news = 0.0
        return pack_rows(self.comparable().rows)

    def take_view(self, view: bytes, now: float) -> None:
        """The fleet's evidence replaces all that was added so far."""
        rewards = Evidence.empty(len(self.names))
        rewards[self._slots] = unpack_evidence(view)
        self._start(now)
        self.add(Tally({self._first_tick: timeline.Tally(rewards.pulls, rewards)}), now)

    def tick(self, now: float) -> None:
        if archived := self._timeline.age(now):
            self._changed.update(("past", "archive"), (f"bucket/{bucket}" for bucket in archived))

    def records(self) -> dict[str, bytes]:
        buckets = {f"bucket/{bucket}": counts.packed() for bucket, counts in self._timeline.buckets.items()}
        return buckets | {"past": self._timeline.past.packed(), "archive": pack_rows(self._timeline.archive.rows)}

    def take_changes(self) -> dict[str, bytes | None]:
        changed, self._changed = self._changed, set()
        records = self.records() if changed else {}
        return {key: records.get(key) for key in changed}

    @property
    def totals(self) -> Evidence:
        return self._timeline.outcomes(self._timeline.total())[self._slots]

    @property
    def decisions(self) -> Array:
        return np.asarray(self._timeline.total().decisions[self._slots])

    @property
    def pulls(self) -> int:
        return int(self._timeline.pulls())

    @property
    def rewards(self) -> int:
        return int(self._timeline.total().rewards.pulls.sum())

    def only_successes(self) -> bool:
        return self._timeline.only_successes()

    def comparable(self) -> Evidence:
        return self._timeline.comparable()[self._slots]

    def winner_now(self, now: float) -> int | None:
        """The arm that `stop` may take if it is given none."""
        evidence = self.comparable()
        means = self.reward_model.posterior(evidence, self._priors.given(evidence)).mean
        pulled = self._active[evidence.pulls[self._active] > 0]
        return int(pulled[means[pulled].argmax()]) if len(pulled) and not self.only_successes() else None
