"""What is believed about every arm now. update.py moves it on by a step of traffic.

    link(mean of arm a) = the arm's own value + the level + its audience

The arm's own value changes now and then (changepoints.py), the level wanders (baseline.py), and an arm that only some
visitors may see has an audience that is better or worse than the average.
"""

import copy
from typing import NamedTuple

import numpy as np

from brigand.common.live.inference import changepoints
from brigand.common.live.inference.baseline import SharedBaseline
from brigand.common.live.inference.changepoints import KINDS, ChangeKind, HazardConstants, Hypotheses, Population
from brigand.common.live.inference.head_to_head import HeadToHead
from brigand.common.live.inference.scales import Scale
from brigand.common.stats.evidence import Array, Evidence

# Changes are looked for in arms that are worth this many pulls.
LEAST_WORTH = 8.0
# Up to this many arms, it is kept track of which were compared with which.
MOST_COUPLED = 256
# The variance of what an audience adds, in natural steps.
AUDIENCE = 1.0


class ArmState(NamedTuple):
    """What is kept for each arm beside its hypotheses."""

    # The decisions, and the level, when it was last pulled. Its hypotheses are as of then.
    pulled_at: Array
    level: Array
    # Its share of the recent decisions.
    traffic: Array
    # How far its visitors lie above the average on the link.
    audience: Array
    # The upsets when it was last pulled.
    upsets: Array
    # When it last changed, in seconds.
    changed: Array
    # Its last belief that was not in doubt: the centre on the link less the level, and the width there.
    settled: Array
    settled_width: Array


class CurrentEstimates(NamedTuple):
    """Each arm's likeliest hypothesis, at today's level."""

    mean: Array
    worth: Array
    m2: Array
    noise: Array
    step: float
    population: Population
    pulled: Array
    # Whether any arm is known well enough for a change in it to be noticed.
    watching: bool


class Beliefs:
    def __init__(self, scale: Scale) -> None:
        self.scale, self.level, self.decisions, self.changed_at = scale, SharedBaseline(), 0.0, 0.0
        # The share of the recent decisions that were among all arms.
        self.unrestricted = 0.0
        # The changes announced so far, each counted by its arm's share of the traffic.
        self.upsets = 0.0
        self.hypotheses = changepoints.blank_hypotheses(scale, 0, 1)
        self.state = np.zeros((len(ArmState._fields), 0))
        # The expected number of changes of each kind and arm so far, and the exposure to them.
        self.change_counts = np.zeros((2, len(KINDS), 0))
        # How much has been learned of each pair of arms from restricted decisions. Empty if there were none.
        self.pairs = np.zeros((0, 0))
        self.head_to_head = HeadToHead.empty()
        # A row for each change announced: the arm, the time, and the means before and after.
        self.changes = np.zeros((0, 4))
        self._present: CurrentEstimates | None = None

    def __len__(self) -> int:
        return int(self.state.shape[1])

    def copy(self) -> "Beliefs":
        other = copy.copy(self)
        vars(other).update({name: value.copy() for name, value in vars(self).items() if isinstance(value, np.ndarray)})
        other.level = SharedBaseline(self.level.value, self.level.filters.copy())
        other.head_to_head = self.head_to_head.copy()
        return other

    def widen(self, arms: int) -> None:
        """Add arms that were never pulled, up to this many."""
        known, kept = len(self), changepoints.kept_hypotheses(arms)
        if arms > known:
            table, kept = changepoints.blank_hypotheses(self.scale, arms, kept), min(kept, self.hypotheses.shape[1])
            table[:, :kept, :known] = self.hypotheses[:, :kept]
            self.hypotheses, self._present = table, None
            self.state = np.pad(self.state, ((0, 0), (0, arms - known)))
            self.change_counts = np.pad(self.change_counts, ((0, 0), (0, 0), (0, arms - known)))
            self.head_to_head.widen(arms)
            if len(self.pairs):
                self.pairs = np.pad(self.pairs, (0, arms - known)) if arms <= MOST_COUPLED else np.zeros((0, 0))

    def start_from(self, seen: Evidence, doubt: float) -> None:
        """Take evidence from before the first step, with this chance that each arm is not what it was then."""
        rows, (mean, worth) = Hypotheses(*self.hypotheses), self.scale.blank
        total = (seen.total - self.scale.origin * seen.pulls) / self.scale.unit
        rows.worth[0], rows.m2[0] = worth + seen.pulls, seen.m2 / self.scale.unit / self.scale.unit
        rows.mean[0] = (mean * worth + total) / np.maximum(worth + seen.pulls, 1e-300)
        self._present = None
        if doubt:
            odds = doubt / (1 - doubt) * np.outer([0.1, 0.5, 0.4, 0, 0, 0], seen.pulls > 0)
            table = self.with_newborn(np.arange(len(self)), odds)
            self.hypotheses = changepoints.pruned(table, len(rows.mean), self.scale, self.present.noise)

    @property
    def present(self) -> CurrentEstimates:
        if self._present is None:
            scale, top, state = self.scale, Hypotheses(*self.hypotheses[:, 0]), ArmState(*self.state)
            pulled = (top.worth > scale.blank[1]) | (state.pulled_at > 0)
            mean, worth = scale.shifted(top.mean, top.worth, (self.level.value - state.level) * pulled)
            noise, step = scale.noise(mean, worth, top.m2)
            population = Population.of(scale.link(mean), worth * scale.information(mean, noise), step)
            watching = bool(self.changed_at or worth.max() >= LEAST_WORTH)
            self._present = CurrentEstimates(mean, worth, top.m2.copy(), noise, step, population, pulled, watching)
        return self._present

    def invalidate(self) -> None:
        """To be called after any change to the arrays."""
        self._present = None

    def outlook(self, arms: Array) -> tuple[Array, Array, Array]:
        """All hypotheses about these arms, with those of a change since each was last pulled.

        Gives the chance of each, and its centre and width on the link, turned so that more is better.
        """
        expected, scale = self.exposure(arms) * changepoints.hazards(self.change_counts, arms), self.scale
        chance, mean, worth = self.with_newborn(arms, expected)[:3]
        precision = worth * scale.information(mean, self.present.noise[arms])
        return chance, scale.sign * scale.link(mean), 1 / np.sqrt(precision + 1e-300)

    def exposure(self, arms: Array) -> Array:
        """To each kind of change, since each of these arms was last pulled."""
        top, state = Hypotheses(*self.hypotheses[:, 0].take(arms, axis=1)), ArmState(*self.state.take(arms, axis=1))
        exposure, present = np.empty((len(KINDS), len(arms))), self.present
        exposure[:] = self.decisions - state.pulled_at
        exposure[ChangeKind.BACK] *= (top.before_width > 0) / (self.decisions - top.born + HazardConstants.SHORTEST)
        travel = np.abs(self.level.value - state.level) / present.population.spread
        exposure[ChangeKind.LEFT_BEHIND] = travel * (1 - state.traffic)
        exposure[ChangeKind.RESHUFFLED] = self.upsets - state.upsets
        return np.asarray(exposure * (present.pulled[arms] & present.watching))

    def with_newborn(self, arms: Array, expected: Array) -> Array:
        """These arms' hypotheses at the present level, and one more for each kind of change."""
        present, (rows, kept, _), level = self.present, self.hypotheses.shape, self.level.value
        table = np.zeros((rows, kept + len(KINDS), len(arms)))
        table[:, :kept] = old = self.hypotheses.take(arms, axis=2)
        moved = (level - self.state[1, arms]) * present.pulled[arms]
        table[1, :kept], table[2, :kept] = self.scale.shifted(old[1], old[2], moved)
        changepoints.add_newborn(table, expected, self.scale, present.noise[arms], present.population, level)
        return table

    def variance_against_busiest(self, arms: Array) -> Array:
        """Of each of these arms on the link, less the average of the others by their traffic."""
        present, scale, own = self.present, self.scale, np.arange(len(self))[:, None] == arms
        others = (ArmState(*self.state).traffic[:, None] + 1e-9) * ~own
        contrasts = own - others / (others.sum(axis=0) + 1e-300)
        joint = self.joint_precision(present.mean, present.worth, Hypotheses(*self.hypotheses).paired[0])
        noise = scale.slope(present.mean[arms]) / scale.information(present.mean[arms], present.noise[arms])
        return np.asarray((contrasts * np.linalg.solve(joint, contrasts)).sum(axis=0) * noise)

    def joint_precision(self, mean: Array, worth: Array, paired: Array) -> Array:
        """Of the arms' values on the link, for a noise of 1: what each shows alone, plus a graph's Laplacian.

        Arms that were only ever compared with each other are known against each other, and not against the rest.
        """
        precision = worth * self.scale.slope(mean)
        # What a pair showed before one of its arms changed no longer holds.
        kept = np.minimum(2 * precision * paired / (self.pairs.sum(axis=1) + 1e-300), 1)
        pairs = self.pairs * np.minimum.outer(kept, kept)
        return np.asarray(np.diag(precision * (1 - paired) + pairs.sum(axis=1) + 1e-3) - pairs)
