"""What a result says of the traffic itself: shares, changes, lift, and their course over time."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from brigand.common.live.inference.allocation import Allocation
from brigand.common.live.inference.beliefs import Beliefs
from brigand.common.live.inference.changepoints import Hypotheses
from brigand.common.live.inference.delays import Delays
from brigand.common.live.inference.estimates import estimates
from brigand.common.live.inference.lift import lifts
from brigand.common.live.tally import Tally
from brigand.common.results import ONLY_SUCCESSES
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array

# This many decisions may be waiting for their rewards without a note on it.
UNREWARDED_SLACK = 100
CHARTED_ARMS = 8
# A change in the middle of a step is seen as two. Those of one arm and direction within this time are listed as one.
ONE_CHANGE_S = 60.0


@dataclass(frozen=True)
class ReportSnapshot:
    """A copy of what the model knows, safe to read on any thread. Arms are by slot unless a method says otherwise."""

    names: Array
    slots: Array
    active: Array
    beliefs: Beliefs
    allocation: Allocation
    shares: Array
    history: Tally
    delays: Delays | None
    silence: float
    extremes: tuple[float, float]
    lift: Array
    control: int
    only_successes: bool

    def estimates(self) -> Estimates | None:
        """In the definition's order."""
        if self.only_successes:
            return None
        return estimates(self.beliefs, self.allocation, self.slots, self.active, self.extremes, *self._lateness())

    def _lateness(self) -> tuple[Array, Array]:
        _, pulls, total = self.history.sums
        if not self.delays or not pulls:
            return np.zeros(len(self.slots)), np.zeros(len(self.slots))
        gain = (total / pulls - self.silence) / self.beliefs.scale.unit
        return self.delays.to_come[self.slots] * gain, self.delays.variance[self.slots] * gain**2

    def facts(self, *, details: bool) -> dict[str, Any]:
        names = self.names[self.slots].tolist()
        decisions, rewards = self.history.by_arm(len(self.names))
        facts = {
            "decisions": dict(zip(names, decisions[self.slots].astype(np.int64).tolist(), strict=True)),
            "shares": dict(zip(names, self.shares[self.slots].tolist(), strict=True)),
            "changes": self._changes(),
            "notes": self._notes(int(decisions.sum()), int(rewards.pulls.sum())),
        }
        if self.control >= 0:
            facts |= self._lift(decisions if self.delays else rewards.pulls)
        if details:
            facts["history_table"] = self._history(decisions)
        return facts

    def _notes(self, decisions: int, rewards: int) -> list[str]:
        if self.only_successes:
            return [ONLY_SUCCESSES]
        if not self.delays and decisions > 2 * rewards + UNREWARDED_SLACK:
            return [
                f"Only {rewards:,} of {decisions:,} decisions have a reward, and the others are left out. "
                "If silence means 0, report it, or use a reward_window."
            ]
        if self.delays and (self.delays.to_come > 0.1 * self.delays.masses.sum(axis=1)).any():
            return ["Rewards are still coming in. The means count those so far, and the intervals allow for the rest."]
        return []

    def _changes(self) -> list[dict[str, Any]]:
        """The mean after an arm's latest change is its average since, which is better known by now than it was then."""
        scale, top = self.beliefs.scale, Hypotheses(*self.beliefs.hypotheses[:, 0])
        since = scale.shifted(top.mean, top.worth, top.seen_at - self.beliefs.state[1])[0]
        changes: list[dict[str, Any]] = []
        latest: dict[str, dict[str, Any]] = {}
        for slot, time, before, after in sorted(self.beliefs.changes.tolist(), key=lambda change: change[1]):
            arm, after = self.names[int(slot)], float(since[int(slot)]) if top.time[int(slot)] == time else after
            before, after = (scale.origin + scale.unit * mean for mean in (before, after))
            last = latest.get(arm)
            if last and time - last["time"] <= ONE_CHANGE_S and (after > before) == (last["after"] > last["before"]):
                last["after"] = after
            else:
                latest[arm] = {"arm": arm, "time": time, "before": before, "after": after}
                changes.append(latest[arm])
        return changes

    def _lift(self, pulls: Array) -> dict[str, Any]:
        def described(row: Array) -> dict[str, Any] | None:
            estimate, low, high = row.tolist()
            interval = None if math.isnan(low + high) else [low, high]
            return None if math.isnan(estimate) else {"estimate": estimate, "interval": interval}

        each, whole = lifts(self.lift, self.beliefs.scale, self.beliefs.present.noise, pulls, self.control)
        by_arm = {self.names[slot]: described(each[slot]) for slot in self.slots.tolist() if slot != self.control}
        return {"control": self.names[self.control], "lift": by_arm, "overall_lift": described(whole)}

    def _history(self, decisions: Array) -> list[dict[str, Any]]:
        """A row for each stretch of time and each of the arms with the most traffic."""
        cells = self.history[self.history.raw & (self.history.cells.time != 0)].cells
        times, stretch = np.unique(cells.time, return_inverse=True)
        charted = np.argsort(-decisions - decisions.sum() * self.shares, kind="stable")[:CHARTED_ARMS]
        made, pulls, total = np.zeros((3, len(times), len(charted)))
        for column, slot in enumerate(charted):
            for table, row in ((made, cells.decisions), (pulls, cells.pulls), (total, cells.total)):
                table[stretch[cells.arm == slot], column] = row[cells.arm == slot]
        if self.delays:
            total, pulls = total + np.maximum(made - pulls, 0) * self.silence, np.maximum(made, pulls)
        everyone = np.maximum(np.bincount(stretch, cells.decisions), 1)
        return [
            {
                "time": time,
                "arm": self.names[slot],
                "decisions": int(made[at, column]),
                "share": float(made[at, column] / everyone[at]),
                "pulls": int(pulls[at, column]),
                "mean": float(total[at, column] / pulls[at, column]) if pulls[at, column] else None,
            }
            for at, time in enumerate(times.tolist())
            for column, slot in enumerate(charted)
        ]
