"""What the errors of a fit show, on a holdout of traffic that it has not seen.

The policy is fixed within a holdout, so what all arms' errors there have in common is the doing of the time of day and
not of any arm.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from brigand.common.live.context.learning.regression import Fit
from brigand.common.stats.evidence import Array


class RecordConstants:
    # The log Bayes factor has a floor, so that a feature which comes to matter is soon heard. At the top it stays: once
    # each visitor gets the best arm, the rewards no longer show what the others would have done.
    LEAST_EVIDENCE, SETTLED = -1.5, 15.0
    # After its trial the context has no say below the first of these, and all from the second.
    SOME_EVIDENCE, FULL_EVIDENCE = 0.5, 2.5
    HELD, MOST_ON_TRIAL = 4.0, 10.0
    # Each holdout keeps this share of the sums of those before.
    MEMORY = 0.8
    # The noise's slope leans on 0 with the say of this Σ level².
    LEVEL_SQUARES = 5.0
    # The level is taken to wander only so far as its squared errors are over this many times what chance gives.
    CHANCE = 3.0
    # One holdout scales the differences in level by at most this share.
    MOST_SCALING = 0.5


class HoldoutBatch(NamedTuple):
    """By row: the arm, the outcomes, Σ score, Σ score², the prediction, and `Fit.level` of the context."""

    arms: Array
    counts: Array
    totals: Array
    squares: Array
    predicted: Array
    levels: Array

    def only(self, rows: Array) -> "HoldoutBatch":
        return HoldoutBatch(*(column[rows] for column in self))

    def errors(self, predicted: Array) -> tuple[Array, Array]:
        """Each row's Σ error and Σ error²."""
        errors = self.totals - self.counts * predicted
        return errors, self.squares - predicted * (self.totals + errors)


@dataclass
class TrackRecord:
    # The log Bayes factor for the context's telling anything of the reward.
    evidence: float
    # Σ level · (error² / noise - 1), and Σ level².
    noise_trend: Array
    # For the common error's mean and its slope in the level: Σ its square beyond chance, in squared standard errors;
    # and Σ its precision.
    wander: Array

    @classmethod
    def empty(cls) -> Self:
        return cls(0.0, np.zeros(2), np.zeros((2, 2)))

    @property
    def settled(self) -> bool:
        return bool(self.evidence >= RecordConstants.SETTLED)

    @property
    def wander_variances(self) -> Array:
        """From one holdout to the next, of the common error's mean and slope, over the noise."""
        return np.asarray(np.maximum(self.wander[0], 0) / (self.wander[1] + 1e-9))

    def noisiness(self, fit: Fit) -> Array:
        """Weights v such that scores in context x are x · v times as noisy as usual.

        Clicks, revenue and latency vary more where they are higher, so the noise is taken to be linear in the level.
        """
        weights = fit.level * self.noise_trend[0] / (self.noise_trend[1] + RecordConstants.LEVEL_SQUARES)
        weights[0] += 1
        return np.asarray(weights)

    def weigh(self, holdout: HoldoutBatch, fit: Fit, variance: float, *, on_trial: bool) -> None:
        """Add the holdout's evidence that the context tells anything."""
        if self.settled:
            return
        evidence = self.evidence + _log_bayes_factor(holdout, fit.averages, variance)
        if on_trial:
            evidence = min(evidence, RecordConstants.MOST_ON_TRIAL)
        elif self.evidence > RecordConstants.SOME_EVIDENCE:
            # While each arm gets the visitors that suit it, its own average predicts as well as the context does. Its
            # mean over all visitors does not, but is easily beaten by chance, so it only holds the evidence up.
            held = self.evidence + _log_bayes_factor(holdout, fit.weights @ fit.usual, variance)
            evidence = max(evidence, min(held, RecordConstants.HELD))
        self.evidence = max(evidence, RecordConstants.LEAST_EVIDENCE)

    def add(self, holdout: HoldoutBatch, fit: Fit) -> Array:
        """Returns the weights by which all arms have moved together."""
        counts, levels, (errors, squares) = holdout.counts, holdout.levels, holdout.errors(holdout.predicted)
        if (count := counts.sum()) < 1:
            return np.zeros(len(fit.usual))
        noise = max(squares.sum() / count, fit.noise.min())
        self.noise_trend = RecordConstants.MEMORY * self.noise_trend + [
            levels @ (squares / noise - counts),
            levels**2 @ counts,
        ]

        # A swing in rates scales them, so it has a slope in the level as well as a mean.
        centre = levels @ counts / count
        terms = np.array([np.ones(len(levels)), levels - centre])
        spreads = terms**2 @ counts + 1e-9
        moves = terms @ errors / spreads
        # Over the noise, and by the errors' own squares where those say less (White, 1980).
        precisions = spreads / np.maximum(terms**2 @ squares / noise / spreads, 1)
        # A move counts for at most the noise, lest a backlog of rewards widen every interval for long.
        beyond_chance = np.minimum(moves**2 / noise, 1) * precisions - RecordConstants.CHANCE
        self.wander = RecordConstants.MEMORY * self.wander + [beyond_chance, precisions]
        mean, slope = moves * (1 - 1 / (1 + self.wander_variances * precisions))
        slope = np.clip(slope, *np.multiply([-1, 1], RecordConstants.MOST_SCALING * np.sqrt(noise)))
        moved = slope * fit.level
        moved[0] += mean - slope * centre
        return np.asarray(moved)


def _log_bayes_factor(holdout: HoldoutBatch, means: Array, variance: float) -> float:
    """Prequential (Dawid, 1984), of the regression against these means of the arms.

    The noise is taken to be the variance of all scores, or either's errors if larger: a run of successes does not show
    that there is none, and an outlier or an outage is no evidence.
    """
    squares = holdout.errors(holdout.predicted)[1], holdout.errors(means[holdout.arms])[1]
    counts, own, plain = (np.bincount(holdout.arms, each, len(means)) for each in (holdout.counts, *squares))
    return float(((plain - own) / np.maximum(np.maximum(own, plain) / np.maximum(counts, 1), variance)).sum() / 2)
