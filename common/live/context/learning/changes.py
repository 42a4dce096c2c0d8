"""Notices when an arm's scores leave what the regression predicts, by sums of its errors over several spans of time."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

import numpy as np

from brigand.common.live.context.learning.regression import Fit
from brigand.common.live.context.learning.sums import Sums
from brigand.common.stats.evidence import Array

# Under a reward window, time is counted in periods of about this share of it.
PERIODS_PER_WINDOW = 16


class DetectorConstants:
    # How many decisions each sum looks back.
    MEMORIES = 16.0 * 4 ** np.arange(7)
    # In standard errors. An arm at 99% that starts to fail every call gets there in 13 calls.
    THRESHOLD = 5.0
    # The other arms have moved with one if they have by this share of its change, and by two standard errors. A swing
    # scales rates, so it moves an arm less where its visitors' rates are low.
    AGREEMENT = 0.2
    # The correlation that is allowed for among the errors of the predictions themselves.
    CORRELATION = 0.5
    # Shares of traffic that look for a change: one spread over all arms, and one for each arm that has fallen. The
    # latter fades over so many decisions, and grows with the signs of a recovery.
    PROBES, FALLEN_PROBES, FALLEN_MEMORY, MOST_PROBES = 0.001, 0.002, 100_000, 0.1
    # A change is noticed as a mean over contexts, and over times before it too, so the truth may be well beyond it.
    # These times its square are the variances of the change in the arm's level, and in how it depends on the context.
    LEVEL_DRIFT, CONTEXT_DRIFT = 4.0, 2.0
    # A fall is believed with the say of this many outcomes, lest the arm be tried again as if it were new.
    FALL_OUTCOMES = 16


class Change(NamedTuple):
    arm: int
    size: float
    # Whether the other arms have stayed, have moved with it, or have had too little traffic to tell.
    whose: Literal["own", "all", "unknown"]


@dataclass
class Detector:
    # Count, Σ error, Σ error² and Σ the prediction's standard deviation, by arm and memory.
    errors: Array
    # Decisions since each arm fell; infinite if it never has.
    fallen_for: Array
    # Under a reward window: the errors of the periods that may still get rewards, by arm and age; the newest of these
    # periods; and for each arm, the last period that is left out because the arm changed in it or since.
    unripe: Array
    period: Array
    ignored_until: Array

    @classmethod
    def empty(cls, arms: int) -> Self:
        errors, unripe = (
            np.zeros((4, arms, len(DetectorConstants.MEMORIES))),
            np.zeros((4, arms, PERIODS_PER_WINDOW + 2)),
        )
        return cls(errors, np.full(arms, np.inf), unripe, np.zeros(1, np.int64), np.full(arms, -1))

    def taken(self, arms: Array) -> "Detector":
        """For these arms, of which -1 is a new one."""
        new = self.empty(1)
        errors, unripe = np.hstack([self.errors, new.errors]), np.hstack([self.unripe, new.unripe])
        fallen_for, ignored = np.append(self.fallen_for, np.inf), np.append(self.ignored_until, -1)
        return Detector(errors[:, arms], fallen_for[arms], unripe[:, arms], self.period, ignored[arms])

    def encode(self) -> bytes:
        by_arm = [*self.errors, *self.unripe, self.fallen_for, self.ignored_until]
        return np.append(self.period, np.column_stack(by_arm)).astype("<f8").tobytes()

    @classmethod
    def decode(cls, data: bytes) -> Self:
        numbers, split = np.frombuffer(data, "<f8"), 4 * len(DetectorConstants.MEMORIES)
        table = numbers[1:].reshape(-1, split + 4 * (PERIODS_PER_WINDOW + 2) + 2).copy()
        errors, unripe = (
            part.reshape(len(table), 4, -1).swapaxes(0, 1) for part in (table[:, :split], table[:, split:-2])
        )
        return cls(errors, table[:, -2], unripe, numbers[:1].astype(np.int64), table[:, -1].astype(np.int64))

    def add(self, arms: Array, errors: Array, periods: Array, now: int) -> None:
        """`errors` has the four sums for each row. `now` is the present period, or 0 with no reward window."""
        if not now:
            return self._add_ripe(np.array([np.bincount(arms, each, len(self.fallen_for)) for each in errors]))
        ages = self.unripe.shape[2]
        if passed := min(max(now - int(self.period[0]), 0), ages):
            self._add_ripe(self.unripe[:, :, -passed:].sum(axis=2))
            self.unripe = np.pad(self.unripe[:, :, :-passed], ((0, 0), (0, 0), (passed, 0)))
            self.period = np.array([now])
        cells = arms * ages + (now - periods.astype(np.int64)).clip(0, ages - 1)
        self.unripe += np.reshape([np.bincount(cells, each, self.unripe[0].size) for each in errors], self.unripe.shape)
        return None

    def _add_ripe(self, errors: Array) -> None:
        """A batch is taken to be spread evenly over its decisions."""
        if (count := errors[0].sum()) > 0:
            age = count / DetectorConstants.MEMORIES
            self.errors = self.errors * np.exp(-age) + errors[:, :, None] * (-np.expm1(-age) / age)
            self.fallen_for = self.fallen_for + count

    def scores(self, fit: Fit) -> Array:
        """By arm and memory, in standard errors. The errors' own squares count, so no one outlier scores over √2."""
        count, total, squares, doubt = self.errors
        noise = np.maximum(count * fit.noise[:, None], squares / 2)
        scores = total / np.sqrt(noise + DetectorConstants.CORRELATION * doubt**2 + 1e-300)
        if self.period[0]:
            # Rewards still to come make predictions too low, so a rise means something only after a fall.
            scores[np.isinf(self.fallen_for)[:, None] & (scores > 0)] = 0
        return np.asarray(scores)

    def change(self, scores: Array, fit: Fit) -> Change | None:
        # Rewards can come without their decisions.
        sizes = np.abs(scores) * (self.errors[0] >= 1)
        if sizes.max() < DetectorConstants.THRESHOLD:
            return None
        # The shortest memory that shows it is the least diluted by what came before.
        arm = int(sizes.max(axis=1).argmax())
        memory = (sizes[arm] >= DetectorConstants.THRESHOLD - 1).argmax()
        count, total, _, _ = self.errors[:, arm, memory]
        others, their_total, their_squares, _ = np.delete(self.errors[:, :, memory], arm, axis=1).sum(axis=1)
        size, agreement = float(total / count), their_total * np.sign(total)
        if agreement > max(DetectorConstants.AGREEMENT * others * abs(size), np.sqrt(2 * abs(their_squares))):
            return Change(arm, size, "all")
        return Change(
            arm, size, "own" if others * size**2 > DetectorConstants.THRESHOLD**2 * fit.noise[arm] else "unknown"
        )

    def follow(self, change: Change, fit: Fit, sums: Sums, groups: int) -> None:
        """Move the arm's sums to what `fit` predicted plus the change, and forget what the change puts in doubt."""
        arm, size, constant = change.arm, change.size, np.eye(1, sums.gram.shape[1])[0]
        level, context = (
            constant * size**2,
            (1 - constant) * DetectorConstants.CONTEXT_DRIFT * size**2 / max(groups - 1, 1),
        )
        # Arms that each fall in the contexts where they led look like a fall of all, so that too loosens the weights.
        doubted = [arm] if change.whose == "own" else list(range(len(fit.noise)))
        usual, mean = np.append(1, sums.gram[arm, 0, 1:] / max(sums.counts[arm], 1)), fit.averages[arm] + size
        if change.whose != "all":
            sums.shift(arm, constant * (mean - sums.moments[arm, 0] / max(sums.counts[arm], 1e-9)))
        for each in doubted:
            drift = 0 if change.whose == "all" else DetectorConstants.LEVEL_DRIFT if each == arm else 1
            sums.loosen(each, (context + drift * level) / fit.noise[each])
        self.errors[:, doubted] = self.unripe[:, doubted] = 0
        if self.period[0]:
            self.ignored_until[doubted] = self.period[0]
        if change.whose != "all" and size < 0:
            count = np.full(1, DetectorConstants.FALL_OUTCOMES)
            sums.add(arm, usual[None], count, count * mean, count * (mean**2 + fit.noise[arm]))
            self.fallen_for[arm] = 0
        elif change.whose != "all" and np.isfinite(self.fallen_for[arm]):
            # It has recovered, and what it did while it was down would only hold it back.
            sums.decay(0, arm)

    def probes(self, scores: Array) -> Array:
        """Each arm's least share. It moves by doubling, so that it is seldom a reason to draw decisions afresh."""
        # The odds of a recovery grow as exp(score² / 2).
        hope = np.floor(scores.max(axis=1).clip(0, DetectorConstants.THRESHOLD) ** 2 / 2 / np.log(2))
        fading = np.floor(np.log2(1 + self.fallen_for / DetectorConstants.FALLEN_MEMORY) / 2)
        fallen = DetectorConstants.FALLEN_PROBES * 2 ** (hope - fading)
        return np.asarray(
            DetectorConstants.PROBES / max(len(fallen), 1)
            + fallen / max(1, fallen.sum() / DetectorConstants.MOST_PROBES)
        )
