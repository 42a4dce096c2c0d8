"""Bayesian online change-point detection (Adams and MacKay, 2007), for each arm, with rates of change that are learned.

An arm has a few hypotheses, each "its last change was then, of this kind", with the belief that follows from the
rewards since. Whenever the arm is pulled, one more is born for each kind of change, and the least likely are dropped.
"""

from enum import IntEnum
from functools import cache
from typing import NamedTuple

import numpy as np

from brigand.common.live.inference.scales import Scale
from brigand.common.stats.evidence import Array


class ChangeKind(IntEnum):
    ANYTHING = 0  # It broke, or became unlike any other arm.
    REDRAWN = 1  # It became like some other arm.
    NUDGED = 2  # It moved a little. A slow drift is a series of these.
    BACK = 3  # It returned to what it was before its last change.
    LEFT_BEHIND = 4  # What was taken for a move of all arms was not a move of this one.
    RESHUFFLED = 5  # It was redrawn when a busy arm changed.


KINDS = np.arange(len(ChangeKind))
# The kind of a hypothesis that is no longer in doubt.
SETTLED = -1


class HazardConstants:
    # The changes expected beforehand for each unit of exposure: a decision for the first three kinds, an
    # e-fold of the time since the last change for BACK, a move of the level by the arms' spread for LEFT_BEHIND, and a
    # change of the leader for RESHUFFLED. Those that are SHARED are divided among the arms; the rest are each arm's.
    # With LEFT_BEHIND at 0.15, arms on random walks cost 40% more, and steady ones about 5% less.
    PRIOR = np.array([7e-7, 2e-7, 3e-7, 0.3, 0.5, 0.02])
    SHARED = np.array([1, 1, 1, 0, 0, 0])
    # The prior is worth this many changes, so the rates fall as quiet time goes by, and rise where arms do change.
    PRIOR_CHANGES = 1.0
    # Decisions after which the counts of changes have faded by 1/e. It keeps the rates from falling for ever.
    MEMORY = 3e7
    # A change has lasted at least this many decisions, as far as the chance of its undoing goes.
    SHORTEST = 1000.0
    # A belief worth this many pulls is one that an arm may go back to.
    ESTABLISHED = 100.0
    # A fall by this many natural steps is not forgotten.
    FALL = 1.0
    # The widths of REDRAWN and NUDGED, as multiples of the arms' spread, and the least spread in natural steps.
    REDRAWN, NUDGED, LEAST_SPREAD = 1.5, 0.5, 0.2
    # The width of LEFT_BEHIND, as a multiple of the level's move: the arm may have moved about as far by itself.
    BEHIND = 0.7
    # In pruning, a hypothesis's chance counts to this power. By chance alone, 20 reshuffled arms cost twice as much.
    LONG_SHOTS = 0.25


class Hypotheses(NamedTuple):
    """The rows of a table of (arms, hypotheses). The first hypothesis of each arm is its likeliest."""

    chance: Array
    mean: Array
    worth: Array
    m2: Array
    # The average level at which its rewards were seen.
    seen_at: Array
    # The share of its worth that comes from restricted decisions.
    paired: Array
    kind: Array
    # When the change was, in seconds and in decisions.
    time: Array
    born: Array
    # The belief that it may go back to: the centre on the link less the level, and the width; 0 if there is none.
    before: Array
    before_width: Array


def kept_hypotheses(arms: int) -> int:
    return 10 if arms <= 128 else 4 if arms <= 4096 else 2


def blank_hypotheses(scale: Scale, arms: int, kept: int) -> Array:
    table = np.zeros((len(Hypotheses._fields), arms, kept))
    rows = Hypotheses(*table)
    rows.chance[:, 0], rows.kind[:] = 1, SETTLED
    rows.mean[:], rows.worth[:] = scale.blank
    return table


class Population(NamedTuple):
    """How the arms lie on the link."""

    centre: float
    spread: float
    # The natural size of a step along it.
    step: float

    @classmethod
    def of(cls, link: Array, precision: Array, step: float) -> "Population":
        # An arm counts fully once it is known to about a natural step.
        say = precision / (precision + 4 / step**2) + 1e-300
        centre = float(say @ link / say.sum())
        spread = np.sqrt(say @ (link - centre) ** 2 / say.sum())
        return cls(centre, float(np.hypot(spread, HazardConstants.LEAST_SPREAD * step)), step)


def hazards(changes: Array, exposure: Array) -> Array:
    """Each arm's rate of each kind: a Gamma posterior around the rate of all arms, itself one around the prior."""
    prior = HazardConstants.PRIOR / len(changes) ** HazardConstants.SHARED
    pooled = (HazardConstants.PRIOR_CHANGES + changes.sum(axis=0)) / (
        HazardConstants.PRIOR_CHANGES / prior + exposure.sum(axis=0)
    )
    return np.asarray((1 + changes) / (1 / pooled + exposure))


def with_newborn(
    table: Array, expected: Array, scale: Scale, noise: Array, population: Population, level: float
) -> Array:
    """The table with a hypothesis more for each kind, of which each arm is `expected` to have had that many changes."""
    top, new = Hypotheses(*table[:, :, 0]), np.empty((*table.shape[:2], len(ChangeKind)))
    rows, link = Hypotheses(*new), scale.link(top.mean)
    width = 1 / np.sqrt(top.worth * scale.information(top.mean, noise) + 1e-300)

    centres, widths = np.empty((2, len(link), len(ChangeKind)))
    centres[:], widths[:] = link[:, None], width[:, None]
    redrawn = [ChangeKind.REDRAWN, ChangeKind.RESHUFFLED]
    centres[:, redrawn], widths[:, redrawn] = population.centre, HazardConstants.REDRAWN * population.spread
    widths[:, ChangeKind.NUDGED] = np.hypot(width, HazardConstants.NUDGED * population.spread)
    centres[:, ChangeKind.BACK], widths[:, ChangeKind.BACK] = (
        top.before + level,
        np.hypot(top.before_width, 0.1 * population.spread),
    )
    centres[:, ChangeKind.LEFT_BEHIND] += top.seen_at - level
    widths[:, ChangeKind.LEFT_BEHIND] = np.hypot(width, HazardConstants.BEHIND * (top.seen_at - level))
    rows.mean[:], rows.worth[:] = scale.belief(centres, widths, noise[:, None])
    rows.mean[:, ChangeKind.ANYTHING], rows.worth[:, ChangeKind.ANYTHING] = scale.vague(top.mean)

    total = expected.sum(axis=1, keepdims=True)
    rows.chance[:] = expected / (1 + total)
    rows.m2[:], rows.seen_at[:], rows.kind[:] = noise[:, None] * np.maximum(rows.worth - 1, 0), level, KINDS
    # A hypothesis with few rewards of its own may be no more than a blurred first sight of the same change. And an
    # arm that has fallen a long way may always go back to where it fell from, however it shifts meanwhile.
    fallen = scale.sign * (top.before + level - link) > HazardConstants.FALL * population.step
    passing = (top.before_width > 0) & ((top.worth < HazardConstants.ESTABLISHED) | fallen)
    passing = passing[:, None] & (KINDS != ChangeKind.BACK)
    rows.before[:] = np.where(passing, top.before[:, None], (link - level)[:, None])
    rows.before_width[:] = np.where(passing, top.before_width[:, None], width[:, None])
    rows.time[:] = rows.born[:] = rows.paired[:] = 0
    both = np.concatenate([table, new], axis=2)
    both[0, :, : table.shape[2]] /= 1 + total
    return both


def pruned(table: Array, kept: int, scale: Scale, noise: Array) -> Array:
    """Keep the hypotheses that are likely or unlike the likelier ones. The others leave their chance to the most like.

    By chance alone, near copies of the first would crowd out the long shots from which a change is noticed.
    """
    arms = np.arange(table.shape[1])[:, None]
    table = table[:, arms, np.argsort(-table[0], axis=1)]
    rows = Hypotheses(*table)
    link, precision = scale.link(rows.mean), rows.worth * scale.information(rows.mean, noise[:, None]) + 1e-100
    # Twice the symmetric Kullback-Leibler divergence of each pair of normal beliefs.
    ratio = precision[:, :, None] / precision[:, None]
    apart = (
        np.square(link[:, :, None] - link[:, None]) * (precision[:, :, None] + precision[:, None])
        + ratio
        + 1 / ratio
        - 2
    )
    novelty = (apart + _not_likelier(table.shape[2])).min(axis=2)
    value = np.where(rows.chance > 0, np.log1p(novelty) * rows.chance**HazardConstants.LONG_SHOTS, -1)
    keeping = np.sort(np.argpartition(-value, kept - 1, axis=1)[:, :kept], axis=1)
    heirs = apart[arms, keeping].argmin(axis=1) + kept * arms
    chance = np.bincount(heirs.ravel(), rows.chance.ravel(), kept * len(arms)).reshape(-1, kept)
    table = table[:, arms, keeping]
    table[0] = chance
    return table


@cache
def _not_likelier(size: int) -> Array:
    return np.triu(np.full((size, size), np.inf))
