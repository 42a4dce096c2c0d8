"""The statistics of live traffic, the same at both ends. It has no clock, lock or socket."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from brigand.common.errors import InputError
from brigand.common.live import CLEAR_WINNER
from brigand.common.live import records as formats
from brigand.common.live.facts import Snapshot
from brigand.common.live.history import History
from brigand.common.live.inference.allocation import Allocation
from brigand.common.live.inference.delays import Delays, silent_reward
from brigand.common.live.inference.scales import Scale, scale_for
from brigand.common.live.inference.tracker import Tracker
from brigand.common.live.observations import Observations, Policy, arm_keys
from brigand.common.live.pacing import Pacing
from brigand.common.live.tally import Tally, stretch_of
from brigand.common.live.tallying import decode_tally, describe_offer, encode_tally, tally_of
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import unpack_counts
from brigand.common.stats.priors import Priors
from brigand.common.stats.reward_models import Bounded, reward_model
from brigand.proto.experiment_pb2 import Definition

CONTROL_SHARE = 0.05
# History from an arms table is worth at most this many pulls of an arm, and is out of date with this chance.
MOST_HISTORY, STALE_HISTORY = 10_000, 0.3
# The whole model is stored this often, or less for very many arms. In between, a journal holds what has come since.
SNAPSHOT_S, ARMS_PER_SECOND = 60.0, 200
# A decision from further in the future than this is taken to have been made now.
CLOCK_SLACK_S = 60.0
SNAPSHOT, JOURNAL = "model", "model/journal"


class LiveModel:
    """Arms are kept in slots, in the order in which this process heard of them, which may not be the server's.

    Invariant: each tally that was added is in `_history`, and in just one of `_fresh`, `_waiting` and the tracker.
    """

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
        self._slot_of_half_key: dict[int, int] = {}
        self._uid: int | None = None
        self._now = 0.0
        self.adopt(definition, retired, winner)
        self._restore(records)

    def adopt(self, definition: Definition, retired: Sequence[int] = (), winner: int | None = None) -> None:
        """Follow these arms and settings from now on."""
        new = [name for name in definition.arms if name not in self._slot_of_name]
        slots, keys = range(len(self.names), len(self.names) + len(new)), arm_keys(new)
        self._slot_of_name.update(zip(new, slots, strict=True))
        self.slot_of_key.update(zip(keys.tolist(), slots, strict=True))
        self._slot_of_half_key.update(zip(keys.astype("<u4").tolist(), slots, strict=True))
        self.names = np.concatenate([self.names, np.array(new, object)])
        self.keys = np.concatenate([self.keys, keys])

        # The slot of each of the definition's arms, and the numbers of those that get traffic.
        self._slots = np.array([self._slot_of_name[name] for name in definition.arms], np.int64)
        self._active = np.delete(np.arange(len(self._slots)), list(retired))
        self._arm_of_name = {definition.arms[arm]: arm for arm in self._active.tolist()}
        self.definition, self.reward_model, self.winner = definition, reward_model(definition.settings), winner
        self._priors, self._window = Priors(definition), definition.settings.reward_window
        if self._uid != definition.uid:
            self._start()
        self._uid, self.news = definition.uid, math.inf
        self._widen()

    def _start(self) -> None:
        self._history, self._pacing = History(), Pacing(self._window)
        # The sums of the history that the view stands for, if there has been one.
        self._viewed: Array | None = None
        self._fresh, self._waiting, self._unstored = list[Tally](), list[Tally](), Tally.EMPTY
        self._journal, self._stored_at, self._obsolete = Tally.EMPTY, -math.inf, list[str]()
        self._last_shares = np.zeros(0)
        self._restart(scale_for(self.reward_model, 0))

    def _restart(self, scale: Scale) -> None:
        self._tracker = Tracker(scale, self._window)
        self._widen()
        if self.definition.history.arms:
            arms, history = unpack_counts(self.definition.history)
            kept = np.minimum(MOST_HISTORY / np.maximum(history.pulls, 1), 1)
            history = Evidence(*(row * kept for row in history.rows)).grouped(self._slots[arms], len(self.names))
            self._tracker.settled.start_from(history, STALE_HISTORY)

    def _widen(self) -> None:
        settings = self.definition.settings
        self._tracker.control = self._slot_of_name.get(settings.control, -1) if settings.HasField("control") else -1
        self._tracker.widen(len(self.names))
        self._allocation: Allocation | None = None

    @property
    def arms(self) -> list[str]:
        return list(self._arm_of_name)

    def tally(self, observations: Observations) -> Tally:
        return tally_of(observations, self._slot_of_half_key, self._window)

    def encode(self, tally: Tally) -> tuple[bytes, int]:
        """A delta, and the number of rewards left out of it because the definition does not list their arms."""
        if len(self._slots) < len(self.names):
            slots = np.arange(len(self.names))
            listed = tally.renumbered(np.where(np.isin(slots, self._slots), slots, -1))
            return encode_tally(listed, self.keys), tally.rewards - listed.rewards
        return encode_tally(tally, self.keys), 0

    def decode(self, data: bytes) -> Tally:
        """A delta from outside, if it could be true."""
        return decode_tally(data, self.slot_of_key, self.reward_model)

    def add(self, tally: Tally, now: float) -> None:
        self._now = now
        if len(tally):
            if tally.cells.time.max() > now + CLOCK_SLACK_S:
                tally = tally.merged(np.minimum(tally.cells.time, now))
            before = self._history.sums
            self._history.add(tally)
            self.news += (self._history.sums - before)[:2].max() / max(before[0], 1)
            self._fresh.append(tally)
            if self._stored_at > -math.inf:
                self._unstored += tally

    def refresh(self, now: float) -> bool:
        """Look at what was added, and learn from it if it is much or surprising. True if policies are outdated."""
        fresh, self._fresh, pacing = Tally.joined(self._fresh), [], self._pacing
        calm = not pacing.alarm
        due = pacing.review(fresh, self._tracker.beliefs, now)
        if calm and pacing.alarm:
            # A change is taken to be at the start of a step, so one begins where the surprise does.
            self._waiting = [Tally.joined(self._waiting), fresh]
        elif self._waiting:
            self._waiting[-1] += fresh
        else:
            self._waiting = [fresh]
        if due:
            self._learn(now)
        return self._allocation is None

    @property
    def review_decisions(self) -> int:
        return self._pacing.review_decisions

    @property
    def review_s(self) -> float:
        return self._pacing.review_s

    def _learn(self, now: float) -> None:
        parts, history = [*self._waiting, Tally.joined(self._fresh)], self._history
        self._waiting, self._fresh, self._now = [], [], now
        scale = scale_for(self.reward_model, max(history.high, -history.low, 0))
        if scale.unit != self._tracker.settled.scale.unit and history.low <= history.high:
            self._restart(scale)
            parts = [history.tally]
        if self._window:
            self._tracker.advance(Tally.joined(parts), now, history.tally if self._viewed is None else None)
            self._allocation = None
        else:
            for part in filter(len, parts if self._pacing.alarmed else [Tally.joined(parts)]):
                self._tracker.advance(part, now, None)
                self._allocation = None
        self._pacing.ran(now)

    def _allocated(self) -> Allocation:
        if self._allocation is None:
            self._allocation = Allocation(self._tracker.beliefs, self._priors, self._slots, self._active)
            shares, self._last_shares = self._last_shares, self._allocation.shares
            self._pacing.stirred(np.abs(shares - self._last_shares).sum() / 2 if len(shares) == len(self._slots) else 1)
        return self._allocation

    def policy(self, among: Iterable[str] | None, context: Mapping[str, Any] | None = None) -> Policy:
        """The context is for a subclass to use."""
        arms, allocation = self._active if among is None else self._eligible(among), self._allocated()
        restricted = len(arms) < len(self._active)
        if self.winner is not None:
            slots = self._slots[[self.winner if self.winner in arms else arms[allocation.means[arms].argmax()]]]
            shares = np.ones(1)
        else:
            slots, shares = self._slots[arms], allocation.among(arms) if restricted else allocation.shares[arms]
            if self.definition.settings.min_share or self._tracker.control >= 0:
                floors = self.floors(slots)
                shares = floors + max(1 - floors.sum(), 0) * shares
        return Policy(slots, shares, describe_offer(self.keys[slots], shares) if restricted else b"")

    def floors(self, slots: Array) -> Array:
        """The least share of each of these arms, if only they may be chosen."""
        floors = np.full(len(slots), min(self.definition.settings.min_share, 1 / len(slots)))
        floors[slots == self._tracker.control] = max(floors[0], min(CONTROL_SHARE, 1 - floors[1:].sum()))
        return floors

    def _eligible(self, among: Iterable[str]) -> Array:
        arms = {*map(self._arm_of_name.get, among)} - {None}
        if not arms:
            raise InputError(f"among must list at least one arm of {self.definition.name} that is not retired")
        return np.sort(np.fromiter(arms, np.int64, len(arms)))

    def view(self, now: float) -> bytes:
        """What an agent needs in order to decide, and to go on learning by itself."""
        self._learn(now)
        self.news, history, delays = 0.0, self._history, self._tracker.delays
        masses = delays.masses if delays else np.zeros((0, 0))
        masses = masses if len(masses) <= formats.VIEWED_ARMS else masses.mean(axis=0, keepdims=True)
        head = np.array([history.low, history.high, *history.sums])
        return formats.pack_arrays([head, masses, *formats.beliefs_arrays(self._tracker.beliefs, whole=False)])

    def take_view(self, view: bytes, now: float) -> None:
        """The fleet's beliefs replace all that was added so far."""
        head, masses, *arrays = formats.unpack_arrays(view)
        (low, high), self._viewed = head[:2].tolist(), head[2:]
        self._history, self._fresh, self._waiting = History(Tally(Tally.EMPTY.table, low, high)), [], []
        scale = scale_for(self.reward_model, max(high, -low, 0))
        tracker = self._tracker = Tracker(scale, self._window)
        tracker.beliefs = tracker.settled = formats.beliefs_from(arrays, scale, self._slots, len(self.names))
        if self._window:
            by_slot = np.tile(masses.mean(axis=0), (len(self.names), 1))
            by_slot[self._slots[: len(masses)]] = masses
            tracker.delays = Delays(self._window, by_slot, low, high)
        self._widen()
        self._pacing.ran(now)

    def tick(self, now: float) -> None:
        """Let time pass, which is news while a reward window is open."""
        self._now = now
        if len(self._tracker.open):
            self.news += 1e-9

    def records(self) -> dict[str, bytes]:
        self._learn(self._now)
        tracker, history = self._tracker, self._history.tally
        head = np.array([self._now, history.low, history.high])
        arrays = [head, self.keys.view("<f8"), history.table, tracker.open.table, tracker.settled_lift]
        arrays += [tracker.settled.changes, *formats.beliefs_arrays(tracker.settled, whole=True)]
        return {SNAPSHOT: formats.pack_arrays(arrays)}

    def take_changes(self) -> dict[str, bytes | None]:
        """The records to store, None meaning to delete."""
        stored = self._stored_at > -math.inf
        if not self._obsolete and not (self._unstored if stored else self._history.sums.any()):
            return {}
        added, self._unstored = self._unstored, Tally.EMPTY
        if abs(self._now - self._stored_at) < max(SNAPSHOT_S, len(self.names) / ARMS_PER_SECOND):
            journal = Tally.joined([self._journal, added])
            self._journal = journal.merged(stretch_of(journal.cells.time, self._now, 1, 2.0 if self._window else 64.0))
            return {JOURNAL: encode_tally(self._journal, self.keys)}
        obsolete, self._obsolete, self._journal, self._stored_at = self._obsolete, [], Tally.EMPTY, self._now
        return {**dict.fromkeys([*obsolete, JOURNAL]), **self.records()}

    def _restore(self, records: Mapping[str, bytes]) -> None:
        if SNAPSHOT in records:
            head, keys, history, still_open, lift, changes, *arrays = formats.unpack_arrays(records[SNAPSHOT])
            self._now, low, high = head.tolist()
            slots = np.array([self.slot_of_key[key] for key in keys.view("<u8").tolist()], np.int64)
            self._history, self._stored_at = History(Tally(history, low, high).renumbered(slots)), self._now
            scale, tracker = scale_for(self.reward_model, max(high, -low, 0)), self._tracker
            tracker.beliefs = tracker.settled = formats.beliefs_from(arrays, scale, slots, len(self.names))
            changes[:, 0] = slots[changes[:, 0].astype(np.int64)]
            tracker.settled.changes, tracker.open = changes, Tally(still_open, low, high).renumbered(slots)
            if lift.size and tracker.control >= 0:
                tracker.settled_lift[..., slots] = lift
                tracker.lift = tracker.settled_lift
            self._journal = decode_tally(records.get(JOURNAL, b""), self.slot_of_key, self.reward_model)
            self.add(self._journal, max(self._now, self._journal.cells.time.max(initial=0)))
            self._unstored = Tally.EMPTY
        elif obsolete := formats.format_1_keys(records):
            archive, past, recent = formats.read_format_1(records, self._window)
            self._tracker.settled.start_from(archive.padded(len(self.names)), 0)
            self._tracker.settled.decisions = float(archive.pulls.sum())
            self._history, self._obsolete = History(past), obsolete
            self.add(recent, recent.cells.time.max(initial=0))

    @property
    def totals(self) -> Evidence:
        """The rewards, and under a reward window a 0 for each decision that has none."""
        decisions, rewards = self._history.tally.by_arm(len(self.names))
        silent = np.maximum(decisions - rewards.pulls, 0) * bool(self._window)
        return (rewards + Evidence(silent, 0 * silent, 0 * silent))[self._slots]

    @property
    def decisions(self) -> Array:
        return np.asarray(self._history.tally.by_arm(len(self.names))[0][self._slots])

    @property
    def silence(self) -> float:
        """What a decision that gets no reward counts as, under a reward window."""
        return silent_reward(self.reward_model, self._window, self._history.low, self._history.high)

    @property
    def _sums(self) -> Array:
        return self._history.sums if self._viewed is None else self._history.sums + self._viewed

    @property
    def pulls(self) -> int:
        return int(self._sums[:2].max() if self._window else self._sums[1])

    @property
    def rewards(self) -> int:
        return int(self._sums[1])

    def only_successes(self) -> bool:
        """Whether it looks as if only clicks are reported though there is no window, so every arm seems perfect."""
        decisions, rewards, _ = self._sums.tolist()
        suspect = not self._window and isinstance(self.reward_model, Bounded) and rewards >= 3
        return suspect and decisions >= 1.1 * rewards + 10 and self._history.low == self.reward_model.high

    def comparable(self) -> Evidence:
        """What each arm is now, as the evidence that would show it."""
        self._learn(self._now)
        scale, evidence = self._tracker.beliefs.scale, self._allocated().evidence
        return (
            Evidence(evidence.pulls, evidence.total * scale.unit, evidence.m2 * scale.unit**2)
            if scale.linear
            else evidence
        )

    def facts(self, now: float, *, details: bool = False) -> dict[str, Any]:
        """The result's keys for live traffic: decisions, shares, changes, lift and notes."""
        return self._snapshot(now).facts(details=details)

    def estimator(self) -> Callable[[], Estimates | None]:
        """Copies what the estimates are made from, and returns the slow rest, which is safe on any thread."""
        return self._snapshot(self._now).estimates

    def _snapshot(self, now: float) -> Snapshot:
        self._learn(now)
        tracker, policy, shares = self._tracker, LiveModel.policy(self, None), np.zeros(len(self.names))
        shares[policy.slots] = policy.probabilities
        return Snapshot(
            names=self.names,
            slots=self._slots,
            active=self._active,
            beliefs=tracker.beliefs.copy(),
            allocation=self._allocated(),
            shares=shares,
            history=self._history.tally,
            delays=tracker.delays,
            silence=self.silence,
            lift=tracker.lift,
            control=tracker.control,
            only_successes=self.only_successes(),
        )

    def gauges(self, most: int) -> tuple[list[tuple[str, float, float]], float]:
        """The name, share and mean of the arms with the most traffic; and the time of the last change, or 0."""
        policy, beliefs = LiveModel.policy(self, None), self._tracker.beliefs
        shares, scale = np.bincount(policy.slots, policy.probabilities, len(self.names)), beliefs.scale
        slots = self._slots[self._active]
        slots = slots[np.argsort(-shares[slots], kind="stable")[:most]]
        means = np.where(beliefs.pulled, scale.origin + scale.unit * beliefs.present.mean, np.nan)
        rows = zip(self.names[slots], shares[slots].tolist(), means[slots].tolist(), strict=True)
        return list(rows), float(beliefs.changes[-1, 1]) if len(beliefs.changes) else 0.0

    def winner_now(self, now: float) -> int | None:
        """The arm that `stop` may take if it is given none: a clear winner."""
        found = self._snapshot(now).estimates()
        return found.leader if found and found.p_best[found.leader] >= CLEAR_WINNER else None
