"""Learns how scores depend on the context: tables go in, and a posterior comes out. A score is better when higher."""

from dataclasses import replace

import numpy as np

from brigand.common.live.context.encoding import MAX_CONTEXT_ARMS
from brigand.common.live.context.learning.basis import Basis, most_columns
from brigand.common.live.context.learning.blas import one_blas_thread
from brigand.common.live.context.learning.changes import PERIODS_PER_WINDOW, Change
from brigand.common.live.context.learning.learner_state import CHANGE, LearnerState
from brigand.common.live.context.learning.policy import ContextPolicy
from brigand.common.live.context.learning.regression import Fit, VarianceComponents, fit
from brigand.common.live.context.learning.sums import Sums
from brigand.common.live.context.learning.track_record import HoldoutBatch, RecordConstants
from brigand.common.live.context.table import MOST_LABELS, RewardsByContext, merged
from brigand.common.live.tally import TICK_S
from brigand.common.stats.evidence import Array


class LearnerConstants:
    # Rows are taken in when the arms' outcomes have grown by this share on average. Half of it makes a twentieth fewer
    # errors, for twice the fits. They wait no longer than any of the other limits.
    GROWTH = 0.1
    MOST_WAITING_OUTCOMES, MOST_WAITING_ROWS, MOST_WAITING_TABLES, LONGEST_WAIT_S = 20_000, 8_192, 1_024, 3_600
    # Up to the second of these many outcomes all rows are kept, and the basis is made afresh whenever they double.
    FIRST_BASIS, LAST_BASIS = 16, 4_096
    SAMPLE_ROWS, CHANGES_KEPT, LABELLED_COUNT = 1_024, 50, 20
    # So many retired arms are still known, to be compared with and to be brought back.
    RETIRED_KEPT = 16
    # In outcomes. It lets a change that is too slow to be noticed come through in the end.
    HALF_LIFE = 5_000_000
    # When the level moves, each arm may have missed this share of the move: one with little traffic could not show it.
    LEVEL_DOUBT = 0.2
    # The context has all the say for this many outcomes an arm, which is while any policy would explore.
    TRIAL = 100


def period_of(time: Array, window: float) -> Array:
    """Never 0 under a reward window, and always 0 without.

    A period is whole ticks, since a decision and its reward are dated alike only to the tick.
    """
    width = TICK_S * np.ceil(window / PERIODS_PER_WINDOW / TICK_S)
    return np.asarray(time // width + 1 if window else time * 0).astype(np.int64)


class ContextLearner:
    """Invariant: each row that was added is in `known` or in `waiting`, and `_fit`, if set, is that of `known`."""

    def __init__(self, window: float, snapshot: bytes = b"") -> None:
        self.known = known = LearnerState.decode(snapshot) if snapshot else LearnerState()
        self._window = window
        # What silence should count as. `known` takes it up when it next starts its sums afresh.
        self.silence = known.silence
        self.waiting: list[RewardsByContext] = []
        # Counts the changes to `known`, but for those to its detector's sums.
        self.revision = 0
        self._snapshot, self._snapshot_revision = snapshot, 0 if snapshot else -1
        # For each arm, how many outcomes are waiting.
        self._growth: Array
        self._unchecked: list[RewardsByContext] = []
        # With the spreads for the next.
        self._fit: tuple[Fit, VarianceComponents] | None = None
        self._forget_waiting()
        self.set_arms(known.arms, known.arms)

    def snapshot(self) -> bytes:
        """`known`, as it was when it last changed."""
        if self._snapshot_revision != self.revision:
            self._snapshot, self._snapshot_revision = self.known.encode(), self.revision
        return self._snapshot

    def is_at(self, snapshot: bytes) -> bool:
        return self._snapshot_revision == self.revision and self._snapshot == snapshot

    def set_arms(self, in_play: Array, listed: Array) -> None:
        """Choose among these arms, by key. In `known.arms` they are followed by the `listed` arms that retired last."""
        known, self.in_play = self.known, len(in_play)
        room = min(LearnerConstants.RETIRED_KEPT, MAX_CONTEXT_ARMS - len(in_play))
        arms = np.append(in_play, known.arms[np.isin(known.arms, np.setdiff1d(listed, in_play))][:room])
        if not np.array_equal(arms, known.arms):
            number_of = {key: number for number, key in enumerate(known.arms.tolist())}
            source = np.array([number_of.get(key, -1) for key in arms.tolist()], np.int64)
            known.sums = known.sums.taken(source, np.arange(len(known.basis.groups)))
            known.spreads = replace(known.spreads, noise=np.append(known.spreads.noise, 1.0)[source])
            known.arms, known.detector = arms, known.detector.taken(source)
            self._growth = np.append(self._growth, 0.0)[source]
            self._fit, self.revision = None, self.revision + 1
        self._order = arms.argsort()
        self.probes = known.detector.probes(np.zeros((len(arms), 1)))

    def rewind(self, detector: bytes) -> None:
        """Forget the waiting rows, and take up another process's detector for the same knowledge."""
        self._forget_waiting()
        self.known.detector = self.known.detector.decode(detector)
        if self.weight:
            self.probes = self.known.detector.probes(self.known.detector.scores(self.fit))

    def _forget_waiting(self) -> None:
        self.waiting, self._unchecked = [], []
        # Those that are known or waiting.
        self.labels = dict(self.known.sample.labels)
        self._growth, self._waiting_rows = np.zeros(len(self.known.arms)), 0

    @property
    def fit(self) -> Fit:
        return self._fitted()[0]

    def policy(self, tail: float) -> ContextPolicy:
        """For the arms in play."""
        return ContextPolicy(self.known.basis, self.fit, self.in_play, self.known.record.noisiness(self.fit), tail)

    def _fitted(self) -> tuple[Fit, VarianceComponents]:
        if self._fit is None:
            self._fit = fit(self.known.sums, self.known.basis.groups, self.known.spreads)
        return self._fit

    @property
    def _on_trial(self) -> bool:
        return self.known.outcomes < LearnerConstants.TRIAL * self.in_play

    @property
    def weight(self) -> float:
        """The context's say in a decision, from 0 to 1. The rest is the say of the model that knows no context."""
        known = self.known
        if not known.basis_outcomes or not known.sums.raw[:, 2].any():
            return 0.0
        if self._on_trial:
            return 1.0
        share = (known.record.evidence - RecordConstants.SOME_EVIDENCE) / (
            RecordConstants.FULL_EVIDENCE - RecordConstants.SOME_EVIDENCE
        )
        return min(max(share, 0.0), 1.0)

    @property
    def review_decisions(self) -> int:
        """After how many more decisions it may have something to learn."""
        return int(
            min(max(LearnerConstants.GROWTH / 2 * self.known.outcomes, 8), LearnerConstants.MOST_WAITING_ROWS / 2)
        )

    def add(self, table: RewardsByContext, now: float) -> None:
        labels = {key: text for key, text in table.labels.items() if key not in self.labels}
        if len(self.labels) < MOST_LABELS:
            self.labels |= labels
        if not len(table):
            self.waiting += [table] if labels and len(self.waiting) < LearnerConstants.MOST_WAITING_TABLES else []
            return
        self.waiting.append(table)
        self._unchecked.append(table)
        self._waiting_rows += len(table)
        arms, wanted = self._arms_of(table)
        news, total, _ = table.scores(self.known.silence)
        if self._window and (mean := self.known.sums.mean):
            # A late reward is as much news as the decisions that it takes to earn it.
            news = np.maximum(news, np.abs(total / mean))
        self._growth += np.bincount(arms, news * wanted, len(self._growth))
        if (
            self._waiting_rows >= LearnerConstants.MOST_WAITING_ROWS
            or len(self.waiting) >= LearnerConstants.MOST_WAITING_TABLES
        ):
            self.refresh(now, force=True)

    def refresh(self, now: float, *, force: bool = False) -> None:
        """Look for a change, and take in the waiting rows if there is one, or if they are enough to matter."""
        if not self._waiting_rows:
            return
        change = self._detect(merged(self._unchecked), now) if self._unchecked and self.weight else None
        self._unchecked, known = [], self.known
        if not (
            force
            or change
            or np.log1p(self._growth / (known.sums.counts + 10))[: self.in_play].mean() >= LearnerConstants.GROWTH
            or self._growth.sum() >= LearnerConstants.MOST_WAITING_OUTCOMES
            or now - known.updated >= LearnerConstants.LONGEST_WAIT_S
        ):
            return
        earlier, spreads = self._fitted()
        self._take_in(merged(self.waiting), steady=change is None or change.whose == "all")
        self._forget_waiting()
        if change:
            self._follow(change, earlier, now)
        known.spreads, known.updated = spreads, now
        self._fit, self.revision = None, self.revision + 1

    def unlabelled(self) -> list[int]:
        """The features and values that need their text. One that is rare, as an id or an address is, gets none."""
        ramps = self.known.basis.ramps
        common = ramps["usage"] * self.known.outcomes >= LearnerConstants.LABELLED_COUNT
        return list({*ramps["feature"].tolist(), *ramps["key"][common].tolist()} - self.known.sample.labels.keys())

    def numbers_of(self, keys: Array) -> Array:
        """Of the arms with these keys. An unknown key gets some other arm's."""
        return np.asarray(self._order[self.known.arms.searchsorted(keys, sorter=self._order) % len(self._order)])

    def _arms_of(self, table: RewardsByContext) -> tuple[Array, Array]:
        """Each row's arm, and whether the row is wanted: its arm is known, and has not changed since."""
        keys, rows = self.known.arms, table.rows
        arms = self.numbers_of(rows["arm"])
        return arms, (keys[arms] == rows["arm"]) & (rows["period"] > self.known.detector.ignored_until[arms])

    def _holdout(self, table: RewardsByContext, columns: Array) -> HoldoutBatch:
        (arms, wanted), contexts = self._arms_of(table), table.rows["context"]
        counts, totals, squares = np.array(table.scores(self.known.silence)) * wanted
        predicted, levels = (columns @ self.fit.weights.T)[contexts, arms], (columns @ self.fit.level)[contexts]
        return HoldoutBatch(arms, counts, totals, squares, predicted, levels)

    @one_blas_thread()
    def _detect(self, table: RewardsByContext, now: float) -> Change | None:
        detector, columns = self.known.detector, self.known.basis.columns(table)
        holdout, doubt = self._holdout(table, columns), np.zeros(len(table))
        for arm in set(holdout.arms.tolist()):
            rows = np.flatnonzero(holdout.arms == arm)
            spread = columns[table.rows["context"][rows]] @ self.fit.roots[arm].T
            doubt[rows] = np.sqrt(np.vecdot(spread, spread))
        errors = np.array([holdout.counts, *holdout.errors(holdout.predicted), holdout.counts * doubt])
        detector.add(holdout.arms, errors, table.rows["period"], int(period_of(np.array(now), self._window)))
        scores = detector.scores(self.fit)
        self.probes = detector.probes(scores)
        return detector.change(scores, self.fit)

    @one_blas_thread()
    def _follow(self, change: Change, earlier: Fit, now: float) -> None:
        known = self.known
        known.detector.follow(change, earlier, known.sums, len(np.unique(known.basis.groups)))
        self.probes = known.detector.probes(known.detector.scores(earlier))
        if change.whose == "all":
            return
        key, before = known.arms[change.arm], earlier.averages[change.arm]
        noticed = np.array([(key, now, before, before + change.size)], CHANGE)
        known.changes = np.append(known.changes, noticed)[-LearnerConstants.CHANGES_KEPT :]
        if known.basis_outcomes < LearnerConstants.LAST_BASIS:
            # A new basis would bring back what has just been forgotten. The rows stay, as visitors of no arm.
            rows = known.sample.rows.copy()
            rows["arm"][rows["arm"] == key] = 0
            known.sample = replace(known.sample, rows=rows)

    @one_blas_thread()
    def _take_in(self, table: RewardsByContext, *, steady: bool) -> None:
        known, columns = self.known, self.known.basis.columns(table)
        if known.basis_outcomes:
            holdout = self._holdout(table, columns)
            known.record.weigh(holdout, self.fit, known.sums.variance, on_trial=self._on_trial)
            # The errors for an arm that is hardly known are only ignorance.
            moved = known.record.add(holdout.only(known.sums.raw[holdout.arms, 0] >= LearnerConstants.TRIAL), self.fit)
            # Under a window, decisions and their rewards may come in different stretches, and in either order.
            if steady and not self._window and moved.any():
                self._move_level(moved)
        count, labels = float(table.rows["count"].sum()), known.sample.labels | table.labels
        known.outcomes += count
        if lacking := self._update_basis(table):
            table, columns = lacking, known.basis.columns(lacking)
        named = {*known.basis.ramps["feature"].tolist(), *known.basis.slots}
        known.sample = replace(known.sample, labels={key: text for key, text in labels.items() if key in named})

        known.sums.decay(0.5 ** (count / LearnerConstants.HALF_LIFE))
        arms, wanted = self._arms_of(table)
        contexts, scores = table.rows["context"], np.array(table.scores(known.silence))
        for arm in np.unique(arms[wanted]).tolist():
            rows = np.flatnonzero(wanted & (arms == arm))
            known.sums.add(arm, columns[contexts[rows]], *scores[:, rows])

    def _update_basis(self, table: RewardsByContext) -> RewardsByContext | None:
        """If the columns have changed, returns the rows that the sums now lack."""
        known, arms = self.known, len(self.known.arms)
        if known.silence != self.silence and known.sums.mean < 0:
            # Silence was given its value before the rewards' size was known, and has turned out to be no loss.
            known.basis_outcomes = 0
        if known.basis_outcomes < LearnerConstants.LAST_BASIS:
            known.sample = merged([known.sample, table])
            if known.outcomes < max(
                min(2 * known.basis_outcomes, LearnerConstants.LAST_BASIS), LearnerConstants.FIRST_BASIS
            ):
                known.sample = _some_of(known.sample, 4 * LearnerConstants.LAST_BASIS)
                return None
            table, known.basis_outcomes, known.silence = known.sample, known.outcomes, self.silence
            known.basis = Basis.of(_some_of(table, 2 * LearnerConstants.LAST_BASIS), most_columns(arms))
            known.sums = Sums.empty(arms, len(known.basis.groups))
            if known.outcomes >= LearnerConstants.LAST_BASIS:
                known.sample = _some_of(table, LearnerConstants.SAMPLE_ROWS)
            return table
        # A few rows join the sample, and many replace it.
        few = table.rows["count"].sum() < LearnerConstants.SAMPLE_ROWS
        known.sample = _some_of(merged([known.sample, table]) if few else table, LearnerConstants.SAMPLE_ROWS)
        known.basis, source = known.basis.extended(known.sample, float(table.rows["count"].sum()), most_columns(arms))
        if np.array_equal(source, np.arange(known.sums.gram.shape[1])):
            return None
        known.sums = known.sums.taken(np.arange(arms), source)
        return table

    def _move_level(self, moved: Array) -> None:
        """Bring what came before to the present level, so that arms are compared as if at the same time."""
        known, doubt = self.known, np.zeros(len(moved))
        doubt[0] = (LearnerConstants.LEVEL_DOUBT * moved @ self.fit.usual) ** 2
        for arm, noise in enumerate(self.fit.noise):
            known.sums.shift(arm, moved)
            known.sums.loosen(arm, doubt / noise)
        if known.basis_outcomes < LearnerConstants.LAST_BASIS:
            rows, by = (
                known.sample.rows.copy(),
                (known.basis.columns(known.sample) @ moved)[known.sample.rows["context"]],
            )
            counts, totals, _ = known.sample.scores(known.silence)
            rows["squares"] = np.maximum(rows["squares"] + by * (2 * totals + (by + 2 * known.silence) * counts), 0)
            rows["total"] += by * counts
            known.sample = replace(known.sample, rows=rows)


def _some_of(table: RewardsByContext, rows: int) -> RewardsByContext:
    """All rows of evenly spaced contexts, so that about this many are left."""
    if len(table) <= rows:
        return table
    kept = np.flatnonzero(table.rows["context"] * (rows / len(table)) % 1 < rows / len(table))
    return table.where(kept[-2 * rows :])
