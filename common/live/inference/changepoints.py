"""Bayesian online change-point detection (Adams and MacKay, 2007), for each arm, with rates of change that are learned.

An arm has a few hypotheses, each "its last change was then, of this kind", with the belief that follows from the
rewards since. Whenever the arm is pulled, one more is born for each kind of change, and the least likely are dropped.
"""

import math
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


KINDS = np.arange(len(ChangeKind), dtype=float)[:, None]
# The kind of a hypothesis that is no longer in doubt.
SETTLED = -1
# Pairs of hypotheses that are compared at once. Larger arrays come fresh from the system, which is slow.
MOST_COMPARISONS = 16_000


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
    """The rows of a table of (hypotheses, arms). The first hypothesis of each arm is its likeliest."""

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
    table = np.zeros((len(Hypotheses._fields), kept, arms))
    rows = Hypotheses(*table)
    rows.chance[0], rows.kind[:] = 1, SETTLED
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
        spread = math.sqrt(say @ (link - centre) ** 2 / say.sum())
        return cls(centre, math.hypot(spread, HazardConstants.LEAST_SPREAD * step), step)


def hazards(counts: Array, arms: Array) -> Array:
    """These arms' rates of each kind: a Gamma posterior around the rate of all arms, itself one around the prior.

    `counts` has every arm's expected number of changes so far, and its exposure to them.
    """
    prior = HazardConstants.PRIOR / counts.shape[2] ** HazardConstants.SHARED
    (all_changes, all_exposure), (changes, exposure) = counts.sum(axis=2), counts.take(arms, axis=2)
    between = (HazardConstants.PRIOR_CHANGES / prior + all_exposure) / (HazardConstants.PRIOR_CHANGES + all_changes)
    return np.asarray((1 + changes) / (between[:, None] + exposure))


def add_newborn(
    table: Array, expected: Array, scale: Scale, noise: Array, population: Population, level: float
) -> None:
    """Fill the table's last places with a hypothesis for each kind, of which `expected` changes are to be expected."""
    top, new = Hypotheses(*table[:, 0]), Hypotheses(*table[:, -len(KINDS) :])
    link, width = scale.link(top.mean), 1 / np.sqrt(top.worth * scale.information(top.mean, noise) + 1e-300)
    own, moved = link - level, top.seen_at - level

    centres, widths = np.empty((2, *expected.shape))
    centres[:], widths[:] = population.centre, HazardConstants.REDRAWN * population.spread
    for kind, centre, known, added in (
        (ChangeKind.NUDGED, link, width, HazardConstants.NUDGED * population.spread),
        (ChangeKind.BACK, top.before + level, top.before_width, 0.1 * population.spread),
        (ChangeKind.LEFT_BEHIND, link + moved, width, HazardConstants.BEHIND * moved),
    ):
        centres[kind], widths[kind] = centre, np.sqrt(known * known + added * added)
    new.mean[:], new.worth[:] = scale.belief(centres, widths, noise)
    new.mean[ChangeKind.ANYTHING], new.worth[ChangeKind.ANYTHING] = scale.vague(top.mean)

    new.chance[:] = expected
    table[0] /= 1 + expected.sum(axis=0)
    new.m2[:], new.seen_at[:], new.kind[:] = noise * np.maximum(new.worth - 1, 0), level, KINDS
    # A hypothesis with few rewards of its own may be no more than a blurred first sight of the same change. And an
    # arm that has fallen a long way may always go back to where it fell from, however it shifts meanwhile.
    new.before[:], new.before_width[:] = own, width
    if top.before_width.any():
        fallen = scale.sign * (top.before - own) > HazardConstants.FALL * population.step
        passing = (top.before_width > 0) & ((top.worth < HazardConstants.ESTABLISHED) | fallen)
        np.copyto(table[-2:, -len(KINDS) :], table[-2:, :1], where=passing & (KINDS != ChangeKind.BACK))


def pruned(table: Array, kept: int, scale: Scale, noise: Array) -> Array:
    """Keep the hypotheses that are likely or unlike the likelier ones. The others leave their chance to the most like.

    By chance alone, near copies of the first would crowd out the long shots from which a change is noticed.
    """
    _, size, count = table.shape
    if count > (most := MOST_COMPARISONS // size**2):
        blocks = (slice(start, start + most) for start in range(0, count, most))
        return np.concatenate([pruned(table[..., block], kept, scale, noise[block]) for block in blocks], axis=2)
    arms, flat = np.arange(count), table.reshape(len(table), -1)
    order = (-table[0]).argsort(axis=0) * count + arms
    chance, mean, worth = flat[:3].take(order, axis=1)
    link, precision = scale.link(mean), worth * scale.information(mean, noise) + 1e-100

    likelier, other = _pairs(size)
    novelty = np.full((size * size, count), np.inf)
    novelty[likelier * size + other] = _divergence(link[likelier], precision[likelier], link[other], precision[other])
    novelty = novelty.reshape(size, size, count).min(axis=0)
    value = np.where(chance > 0, np.log1p(novelty) * chance**HazardConstants.LONG_SHOTS, -1)
    ranked = (-value).argsort(axis=0, kind="stable")
    keeping, dropped = np.sort(ranked[:kept], axis=0) * count + arms, ranked[kept:] * count + arms

    apart = _divergence(
        link.take(keeping), precision.take(keeping), *(row.take(dropped)[:, None] for row in (link, precision))
    )
    heirs = apart.argmin(axis=1) * count + arms
    table = flat.take(order.take(keeping), axis=1)
    table[0] += np.bincount(heirs.ravel(), chance.take(dropped).ravel(), kept * count).reshape(kept, count)
    return np.asarray(table)


def _divergence(centre: Array, precision: Array, other_centre: Array, other_precision: Array) -> Array:
    """Twice the symmetric Kullback-Leibler divergence of two normal beliefs."""
    ratio = precision / other_precision
    return np.asarray(np.square(centre - other_centre) * (precision + other_precision) + ratio + 1 / ratio - 2)


@cache
def _pairs(size: int) -> tuple[Array, ...]:
    return np.triu_indices(size, 1)
