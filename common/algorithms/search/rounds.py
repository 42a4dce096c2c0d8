"""A search on simulated rewards. Their pulls take no time, so it is played in rounds, and repeats exactly."""

import math

import numpy as np

from brigand.common.algorithms.interface import Fleet
from brigand.common.algorithms.pooled import Pooled
from brigand.common.algorithms.search.planner import ArmBudgets, Planner
from brigand.common.stats.evidence import Array
from brigand.proto.experiment_pb2 import Definition


class SimulatedSearch(Pooled):
    def __init__(self, definition: Definition) -> None:
        super().__init__(definition)
        self._planner = Planner(definition)

    def _plan(self, fleet: Fleet, arms: Array) -> None:
        settings, planner, spent, evidence = self.settings, self._planner, fleet.spent, fleet.totals
        left = min(planner.budget - spent, (settings.horizon - fleet.clock) * len(fleet.ranks))
        size = planner.step_size(spent, len(arms))
        plan = planner.plan(evidence, ArmBudgets(fleet.usable, evidence.pulls, np.full(self.arms, np.inf)), size)
        if plan.pulls is None:
            fleet.end("sure")
        elif left <= 0:
            fleet.end("budget" if settings.budget and spent >= settings.budget else "horizon")
        else:
            pulls = min(fleet.slots * math.ceil(plan.pulls.sum() / fleet.slots), left)
            self._order(fleet, arms, plan.pulls[arms] / plan.pulls.sum(), pulls)
