"""A user's elimination rule, held to what the protocol needs of it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from brigand.common.algorithms.elimination.rules import Rule, Standing
from brigand.common.errors import InputError
from brigand.common.plugins import one_line
from brigand.common.stats.evidence import Array

# A rule that still asks for no pulls in a phase this late may never ask again.
LAST_IDLE_PHASE = 100


class CheckedRule(Rule):
    def __init__(self, rule: Rule) -> None:
        super().__init__(rule.agents, rule.arms, rule.horizon)
        self._rule = rule
        self.trial_per_pull, self.trial_per_phase = rule.trial_per_pull, rule.trial_per_phase
        self.plays_unfinished_phase = rule.plays_unfinished_phase

    def quota(self, phase: int, pulls: Array) -> Array:
        quota = np.ceil(np.clip(self._asked(self._rule.quota, len(pulls), phase, pulls), 0, 1e18))
        return np.asarray(quota if quota.any() or phase <= LAST_IDLE_PHASE else np.maximum(pulls, 1))

    def samples(self, standing: Standing, rng: np.random.Generator) -> Array:
        return self._asked(self._rule.samples, len(standing.pulls), standing, rng)

    def margins(self, standing: Standing, theta: float) -> Array:
        return self._asked(self._rule.margins, len(standing.pulls), standing, theta)

    def _asked(self, method: Callable[..., Any], arms: int, *arguments: Any) -> Array:
        name = f"{type(self._rule).__name__}.{method.__name__}"
        try:
            values = np.broadcast_to(np.asarray(method(*arguments), float), arms)
        except Exception as error:
            raise InputError(f"{name} failed to give a number, or one for each arm: {one_line(error)}") from error
        if np.isnan(values).any():
            raise InputError(f"{name} must give a number, or one for each arm, not None or NaN")
        return values
