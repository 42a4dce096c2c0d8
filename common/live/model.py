"""The statistics of live traffic, the same at both ends. It has no clock, lock or socket."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from brigand.common.live import CLEAR_WINNER
from brigand.common.live import records as formats
from brigand.common.live.history import History
from brigand.common.live.inference.allocation import Allocation
from brigand.common.live.inference.delays import silent_reward
from brigand.common.live.inference.machines import MachineOffsets, as_on_average
from brigand.common.live.inference.pacing import Pacing
from brigand.common.live.inference.scales import Scale, scale_for
from brigand.common.live.inference.tracker import ChangeTracker
from brigand.common.live.observations import ArmSlots, Observations, Policy
from brigand.common.live.report_snapshot import ReportSnapshot
from brigand.common.live.tally import Tally
from brigand.common.live.tallying import decode_tallies, decode_tally, describe_offer, encode_tally, tally_of
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import unpack_counts
from brigand.common.stats.priors import ExperimentPrior
from brigand.common.stats.reward_models import Bounded, reward_model
from brigand.proto.experiment_pb2 import Definition

CONTROL_SHARE = 0.05
# History from an arms table is worth at most this many pulls of an arm, and is out of date with this chance.
MOST_HISTORY, STALE_HISTORY = 10_000, 0.3
# A decision from further in the future than this is taken to have been made now.
CLOCK_SLACK_S = 60.0


class LiveModel(ArmSlots):
    """Invariant: each tally added is in `_history`, and in one of `machines`, `_fresh`, `_waiting` and the tracker."""

    def __init__(
        self,
        definition: Definition,
        retired: Sequence[int] = (),
        winner: int | None = None,
        records: Mapping[str, bytes] = {},
    ) -> None:
        super().__init__()
        self._uid: int | None = None
        self._now = 0.0
        # Whether other Agents choose among arms that this one was not given, so that its decisions are restricted.
        self.lacks_arms = False
        self.adopt(definition, retired, winner)
        self._restore(records)

    def adopt(self, definition: Definition, retired: Sequence[int] = (), winner: int | None = None) -> None:
        """Follow these arms and settings from now on."""
        self._place(definition.arms, retired)
        self.definition, self.reward_model, self.winner = definition, reward_model(definition.settings), winner
        self._priors, self._window = ExperimentPrior(definition), definition.settings.reward_window
        if self._uid != definition.uid:
            self._start()
        self._uid, self.news = definition.uid, math.inf
        self._widen()

    def _start(self) -> None:
        self._history, self._pacing = History(), Pacing(self._window)
        # The sums of the history that the view stands for, if there has been one.
        self._viewed: Array | None = None
        self._fresh, self._waiting, self._journal = list[Tally](), list[Tally](), formats.Journal()
        self._last_shares = np.zeros(0)
        # The server compares machines, and tells an Agent its mean reward and the fleet's if they differ.
        self.machines, self.machine_means = MachineOffsets(), list[float]()
        self._restart(self._scale())

    def _scale(self) -> Scale:
        return scale_for(self.reward_model, self._window, self._history.low, self._history.high)

    def _restart(self, scale: Scale) -> None:
        self._tracker = ChangeTracker(scale, self._window)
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
        self._outdated = True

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

    def add_deltas(self, deltas: Mapping[int, bytes], now: float) -> list[int]:
        """Add each sender's or, if one could not be true, none. Returns the decisions in each."""
        tally, delta_of_cell = decode_tallies([*deltas.values()], self.slot_of_key, self.reward_model)
        self.add(tally, now, np.fromiter(deltas, np.uint64)[delta_of_cell] if len(deltas) > 1 else next(iter(deltas)))
        return list(map(int, np.bincount(delta_of_cell, tally.cells.decisions * tally.raw, len(deltas)).tolist()))

    def add(self, tally: Tally, now: float, senders: Array | int | None = None) -> None:
        """The server names the Agent that sent the tally, or each of its cells."""
        self._now = now
        if not len(tally):
            return
        if tally.table[0].max() > now + CLOCK_SLACK_S:
            tally = replace(tally, table=np.vstack([np.minimum(tally.cells.time, now), tally.table[1:]]))
        summed = tally.merged(tally.cells.time) if isinstance(senders, np.ndarray) else tally
        self.news += max(summed.sums[:2]) / max(self._history.sums[0], 1)
        self._history.add(summed)
        self._journal.add(summed)
        # Under a reward window all machines' traffic of one time is learned from together, so none can mislead.
        if senders is not None and not self._window:
            self.machines.add(tally, senders)
        elif means := self.machine_means:
            self._fresh.append(as_on_average(summed, means[0], means[1], self.reward_model))
        else:
            self._fresh.append(summed)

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
        outdated, self._outdated = self._outdated, False
        return outdated

    @property
    def review_decisions(self) -> int:
        return self._pacing.review_decisions

    @property
    def review_s(self) -> float:
        return self._pacing.review_s

    def _learn(self, now: float) -> None:
        self._fresh.append(self.machines.take(now, self.reward_model))
        # What was looked at is calm, up to where a surprise began.
        cut = 1 if self._pacing.alarmed else len(self._waiting)
        calm, rest = Tally.joined(self._waiting[:cut]), Tally.joined([*self._waiting[cut:], *self._fresh])
        self._waiting, self._fresh, self._now = [], [], now
        history, changed_at = self._history, self._tracker.settled.changed_at
        if (scale := self._scale()).unit != self._tracker.settled.scale.unit:
            self._restart(scale)
            calm, rest = Tally.EMPTY, history.tally
        if self._window:
            self._tracker.advance(Tally.joined([calm, rest]), now, history.tally if self._viewed is None else None)
        else:
            for part in filter(len, (calm, rest)):
                self._tracker.advance(part, now, None, calm=part is calm)
        if self._window or len(calm) or len(rest):
            self._allocation, self._outdated = None, True
        if self._tracker.settled.changed_at != changed_at:
            self._journal.outdate()
        self._pacing.ran(now)

    def _allocated(self) -> Allocation:
        if self._allocation is None:
            self._allocation = Allocation(self._tracker.beliefs, self._priors, self._slots, self._active, self.extremes)
            shares, self._last_shares = self._last_shares, self._allocation.shares
            self._pacing.stirred(np.abs(shares - self._last_shares).sum() / 2 if len(shares) == len(self._slots) else 1)
        return self._allocation

    def policy(self, among: Iterable[str] | None, context: Mapping[str, Any] | None = None) -> Policy:
        """The context is for a subclass to use."""
        arms = self._active if among is None else self._eligible(among, self.definition.name)
        allocation, restricted = self._allocated(), len(arms) < len(self._active)
        if self.winner is not None:
            slots = self._slots[[self.winner if self.winner in arms else arms[allocation.means[arms].argmax()]]]
            shares = np.ones(1)
        else:
            slots, shares = self._slots[arms], allocation.among(arms) if restricted else allocation.shares[arms]
            if self.definition.settings.min_share or self._tracker.control >= 0:
                floors = self.floors(slots)
                shares = floors + max(1 - floors.sum(), 0) * shares
        return Policy(slots, shares, describe_offer(self.keys[slots], shares) if restricted or self.lacks_arms else b"")

    def eligible_slots(self, among: Iterable[str] | None = None) -> Array:
        return np.asarray(self._slots[self._active if among is None else self._eligible(among, self.definition.name)])

    def floors(self, slots: Array) -> Array:
        """The least share of each of these arms, if only they may be chosen."""
        floors = np.full(len(slots), min(self.definition.settings.min_share, 1 / len(slots)))
        floors[slots == self._tracker.control] = max(floors[0], min(CONTROL_SHARE, 1 - floors[1:].sum()))
        return floors

    def view(self, now: float) -> bytes:
        """What an agent needs in order to decide, and to go on learning by itself."""
        self._learn(now)
        self.news = 0.0
        return formats.pack_view(self._tracker, self._history)

    def take_view(self, view: bytes, now: float) -> None:
        """The fleet's beliefs replace all that was added so far."""
        self._tracker, self._history, self._viewed = formats.unpack_view(
            view, self.reward_model, self._window, self._slots, len(self.names)
        )
        self._fresh, self._waiting = [], []
        self._widen()
        self._pacing.ran(now)

    def tick(self, now: float) -> None:
        """Let time pass, which is news while a reward window is open."""
        self._now = now
        if len(self._tracker.open):
            self.news += 1e-9

    def records(self) -> dict[str, bytes]:
        self._learn(self._now)
        return {formats.SNAPSHOT: formats.pack_snapshot(self._tracker, self._history.tally, self.keys, self._now)}

    def take_changes(self) -> dict[str, bytes | None]:
        """The records to store, None meaning to delete."""
        return self._journal.take_changes(lambda: LiveModel.records(self), self.keys, self._now)

    def _restore(self, records: Mapping[str, bytes]) -> None:
        if formats.SNAPSHOT in records:
            self._history, self._now = formats.unpack_snapshot(
                records[formats.SNAPSHOT], self._tracker, self.slot_of_key
            )
            since = decode_tally(records.get(formats.JOURNAL, b""), self.slot_of_key, self.reward_model)
            stored_at = self._now
            self.add(since, max(stored_at, since.cells.time.max(initial=0)))
            self._journal = formats.Journal(since, stored_at)
        elif obsolete := formats.format_1_keys(records):
            archive, past, recent = formats.read_format_1(records, self._window)
            self._tracker.settled.start_from(archive.padded(len(self.names)), 0)
            self._tracker.settled.decisions = float(archive.pulls.sum())
            self._history, self._journal = History(past), formats.Journal(obsolete=obsolete)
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
    def extremes(self) -> tuple[float, float]:
        """The least and the greatest outcome so far, silence included; zeros if there has been none."""
        outcomes = [self._history.low, self._history.high] if self._history.low <= self._history.high else []
        outcomes += [self.silence] if self._window else []
        return min(outcomes, default=0.0), max(outcomes, default=0.0)

    def rewards_to_come(self) -> Array:
        """By slot: the rewards that may still come under a reward window, over those that have."""
        delays = self._tracker.delays
        if not delays or len(delays.masses) != len(self.names):
            return np.zeros(len(self.names))
        decisions, rewards = self._history.tally.by_arm(len(self.names))
        expected = decisions * (delays.masses.sum(axis=1) + delays.to_come)
        return np.asarray(np.maximum(expected - rewards.pulls, 0) / (rewards.pulls + 1))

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

    def _snapshot(self, now: float) -> ReportSnapshot:
        self._learn(now)
        tracker, policy, shares = self._tracker, LiveModel.policy(self, None), np.zeros(len(self.names))
        shares[policy.slots] = policy.probabilities
        return ReportSnapshot(
            names=self.names,
            slots=self._slots,
            active=self._active,
            beliefs=tracker.beliefs.copy(),
            allocation=self._allocated(),
            shares=shares,
            history=self._history.tally,
            delays=tracker.delays,
            silence=self.silence,
            extremes=self.extremes,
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
        means = np.where(beliefs.present.pulled, scale.origin + scale.unit * beliefs.present.mean, np.nan)
        rows = zip(self.names[slots], shares[slots].tolist(), means[slots].tolist(), strict=True)
        return list(rows), float(beliefs.changes[-1, 1]) if len(beliefs.changes) else 0.0

    def winner_now(self, now: float) -> int | None:
        """The arm that `stop` may take if it is given none: a clear winner."""
        found = self._snapshot(now).estimates()
        return found.leader if found and found.p_best[found.leader] >= CLEAR_WINNER else None
