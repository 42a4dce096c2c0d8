"""The chance that each arm is the best, and what follows from it, by quadrature over independent posteriors.

With Fₐ each arm's CDF and F = Π Fₐ that of the maximum, P(a is best) = ∫ F d(ln Fₐ), and E[max − θₐ] = ∫ (Fₐ − F) dθ.
"""

import numpy as np
from scipy.special import ndtr, ndtri

from brigand.common.stats.evidence import Array
from brigand.common.stats.posteriors import Posterior

# An arm this many deviations below what another surely reaches cannot win.
HOPELESS = 6.0
_AROUND = np.array([-4.5, -3, -1.5, 0, 1.5, 3])
_BEYOND = np.linspace(0, 1, 8)


class _Maximum:
    """The distribution of the largest score, on a grid placed where it changes."""

    def __init__(self, posterior: Posterior, points: int) -> None:
        centre, width = posterior.location_scale()
        # The arm that surely reaches highest. The maximum is hardly ever below where its belief begins.
        anchor = self.anchor = (centre - 4.5 * width).argmax()
        reach = ((centre + HOPELESS * width).max() - centre[anchor]) / width[anchor]
        coarse = centre[anchor] + width[anchor] * np.concatenate([_AROUND, 4.5 * (reach / 4.5) ** _BEYOND])

        # Arms with equal beliefs, as most are early on, are computed once.
        self.arms = np.flatnonzero(posterior.normal_scores(coarse[:1])[0] < HOPELESS)
        first, self.kinds, self.twins = distinct(posterior[self.arms].parameters)
        contenders = posterior[self.arms[first]]

        log_below = _log_below(contenders, coarse)
        reached = ndtri(np.minimum(np.maximum(np.exp(log_below @ self.twins), 1e-300), 1 - 1e-16))
        fine = np.interp(np.arange(points) * (7.5 / points) - 3.5, reached, coarse)
        grid = np.concatenate([coarse, fine])
        order = grid.argsort()
        self.grid = grid[order]
        self.log_below = np.concatenate([log_below, _log_below(contenders, fine)])[order]
        self.below = np.exp(self.log_below @ self.twins)


def distinct(parameters: tuple[Array, ...]) -> tuple[Array, Array, Array]:
    """One arm of each kind, each arm's kind, and the number of arms of each kind."""
    order = np.lexsort(parameters)
    ordered = np.array(parameters)[:, order]
    starts = np.concatenate([[True], (ordered[:, 1:] != ordered[:, :-1]).any(axis=0)])
    kinds = np.empty_like(order)
    kinds[order] = starts.cumsum() - 1
    return order[starts], kinds, np.bincount(kinds).astype(float)


def _log_below(posterior: Posterior, points: Array) -> Array:
    return np.asarray(np.log(ndtr(posterior.normal_scores(points)) + 1e-300))


def chances_of_best(posterior: Posterior, points: int = 16) -> Array:
    """P(each arm has the largest score). 16 points give it within 0.015, and 128 within 0.01."""
    maximum = _Maximum(posterior, points)
    # The chance that the maximum falls in a cell is shared out by how fast each arm's log-CDF rises there.
    rise = np.maximum(maximum.log_below[1:] - maximum.log_below[:-1], 0)
    mass = np.maximum(maximum.below[1:] - maximum.below[:-1], 0)
    shares = (mass / (rise @ maximum.twins + 1e-300)) @ rise
    chances = np.zeros(len(posterior.mean))
    chances[maximum.arms] = shares[maximum.kinds] + 1e-300
    return np.asarray(chances / chances.sum())


def expected_losses(posterior: Posterior) -> Array:
    """E[the best score - each arm's score]: what settling on that arm is expected to lose on a pull."""
    maximum = _Maximum(posterior, 128)
    # Measuring from the anchor's mean stays accurate when the loss is far smaller than the scores.
    anchor = posterior[np.array([maximum.anchor])]
    excess = np.maximum(np.exp(_log_below(anchor, maximum.grid)[:, 0]) - maximum.below, 0)
    return np.asarray(np.maximum(anchor.mean - posterior.mean + np.trapezoid(excess, anchor.to_score(maximum.grid)), 0))


def chance_within(posterior: Posterior, arm: int, tolerance: float) -> float:
    """P(no other arm's score exceeds this arm's by more than `tolerance`) = ∫ Π F_rival(θ + tolerance) dF_arm(θ)."""
    own, rivals = posterior[np.array([arm])], posterior[np.arange(len(posterior.mean)) != arm]
    centre, width = own.location_scale()
    edges = centre + width * np.linspace(-5, 5, 121)
    mass = np.diff(np.exp(_log_below(own, edges)[:, 0]))
    raised = own.to_axis(own.to_score((edges[1:] + edges[:-1]) / 2) + tolerance)
    rivals = rivals[rivals.normal_scores(raised[:1])[0] < HOPELESS]
    return float(mass @ np.exp(_log_below(rivals, raised).sum(axis=1)) / mass.sum())
