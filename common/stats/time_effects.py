"""Pooling stretches of time in which all arms ran high or low together, without mistaking that for a difference."""

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.reward_models import Bounded, RewardModel

# A stretch's level is held toward the common one as if by this many events, which only matters where it has few.
ANCHOR = 1.0
NEWTON_STEPS = 12


def remove_time_effects(model: RewardModel, stretches: list[Evidence]) -> Evidence:
    """Evidence as if every pull had been made at the average level, and worth only what it says about comparisons."""
    table = Evidence(*(np.array(rows) for rows in zip(*(stretch.rows for stretch in stretches), strict=True)))
    pooled = _scaled(model, table) if isinstance(model, Bounded) else _shifted(table)
    # A stretch in which an arm had all the traffic says nothing about how it compares.
    pulls, arm_pulls = table.pulls, table.pulls.sum(axis=0)
    contested = (pulls * (1 - pulls / pulls.sum(axis=1, keepdims=True))).sum(axis=0)
    if_steady = arm_pulls * (1 - arm_pulls / arm_pulls.sum())
    kept = np.minimum((contested + 1) / (if_steady + 1), 1)
    return Evidence(*(row * kept for row in pooled.rows))


def _level_step(weights: Array, residuals: Array) -> Array:
    """The stretches' levels in a weighted least-squares fit of level + arm, with the arms solved out."""
    coupling = (weights / np.maximum(weights.sum(axis=0), 1e-300)) @ weights.T
    stiffness = np.diag(coupling.sum(axis=1) + ANCHOR) - coupling
    return np.asarray(np.linalg.solve(stiffness, residuals))


def _shifted(table: Evidence) -> Evidence:
    """For Gaussian rewards: mean = the arm's + the stretch's."""
    pulls, arms = table.pulls, table.pulls.shape[1]
    deviations = pulls * (table.means - table.total.sum(axis=0) / np.maximum(pulls.sum(axis=0), 1e-300))
    levels = _level_step(pulls, deviations.sum(axis=1))
    levels -= np.average(levels, weights=pulls.sum(axis=1))
    flat = Evidence(pulls.ravel(), (table.total - pulls * levels[:, None]).ravel(), table.m2.ravel())
    return flat.grouped(np.tile(np.arange(arms), len(levels)), arms)


def _scaled(model: Bounded, table: Evidence) -> Evidence:
    """For bounded rewards: the rate of the rarer outcome = the arm's × the stretch's, fitted as Poisson counts."""
    pulls, wins = table.pulls, model.successes(table)
    counts_losses = 2 * wins.sum() > pulls.sum()
    events = pulls - wins if counts_losses else wins
    arm_events, log_levels = events.sum(axis=0), np.zeros(len(pulls))
    for _ in range(NEWTON_STEPS):
        exposure = pulls * np.exp(log_levels)[:, None]
        expected = exposure * (arm_events / np.maximum(exposure.sum(axis=0), 1e-300))
        step = _level_step(expected, (events - expected).sum(axis=1) - ANCHOR * log_levels)
        log_levels += step / max(np.abs(step).max(), 1)
        if np.abs(step).max() < 1e-3:
            break
    exposure = np.exp(log_levels) @ pulls
    exposure = np.maximum(exposure * (pulls.sum() / exposure.sum()), arm_events)
    wins = exposure - arm_events if counts_losses else arm_events
    return Evidence(exposure, model.low * exposure + model.unit * wins, table.m2.sum(axis=0))
