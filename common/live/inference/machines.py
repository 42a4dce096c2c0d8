"""Agents whose rewards are higher or lower on every arm, as in another region.

The server hears from one Agent at a time, so their differences would look like changes of the arms. Each one's rewards
are therefore learned from as they would have been on the average machine. Only machines that are at work together are
compared, so what moves them all is left for the filter to see.
"""

import itertools
import math

import numpy as np

from brigand.common.limits import MAX_ARMS
from brigand.common.live.tally import Cells, Tally
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.machine_effects import EvidenceByAgent
from brigand.common.stats.reward_models import Bounded, RewardModel

# Offsets are averaged over about this long. With 10 s, a region that fails and recovers shows as 15 changes and not 3.
# A machine is forgotten after this long in silence.
MEMORY_S, SILENT_S = 4.0, 10.0
# A rate is taken to be no nearer than this to an end of the range.
EDGE = 1e-6


def as_on_average(tally: Tally, own: Array | float, fleet: float, model: RewardModel) -> Tally:
    """Rewards of a machine whose mean is `own`, as they would be where it is `fleet`.

    Unbounded rewards are shifted. With rates p and f for those means, successes are weighted by (1 − p)/(1 − f) and
    failures by p/f, which keeps the odds ratio between any two arms and what the pulls tell of it.
    """
    cells = Cells(*(table := tally.table.copy()))
    if isinstance(model, Bounded):
        p, f = (np.clip((mean - model.low) / model.unit, EDGE, 1 - EDGE) for mean in (own, fleet))
        successes = (cells.total - model.low * cells.pulls) / model.unit
        successes, failures = successes * (1 - p) / (1 - f), (cells.pulls - successes) * p / f
        cells.pulls[:] = successes + failures
        cells.total[:] = model.low * cells.pulls + model.unit * successes
    else:
        cells.total[:] -= cells.pulls * (own - fleet)
    return Tally(table, tally.low, tally.high, tally.limit)


class MachineOffsets:
    """A machine is known by the number of its Agent's registration, and has a rank while it is heard from."""

    def __init__(self) -> None:
        self._tallies, self._senders = list[Tally](), list[Array]()
        self._recent, self._at = EvidenceByAgent(MAX_ARMS), -math.inf
        self._ranks, self._heard_at, self._next_rank = dict[int, int](), dict[int, float](), itertools.count()
        # The fleet's mean reward and, unless machines seem alike, each rank's.
        self._fleet, self._own = 0.0, dict[int, float]()

    def add(self, tally: Tally, senders: Array | int) -> None:
        """`senders` is each cell's machine."""
        self._tallies.append(tally)
        self._senders.append(np.full(len(tally), senders, np.uint64))

    def means_of(self, machine: int) -> tuple[float, float] | None:
        """Its mean reward and the fleet's, if they differ."""
        own = self._own.get(self._ranks.get(machine, -1))
        return None if own is None else (own, self._fleet)

    def take(self, now: float, model: RewardModel) -> Tally:
        """What was added since the last call, as on the average machine."""
        if not self._tallies:
            return Tally.EMPTY
        tally, (senders, places) = (
            Tally.joined(self._tallies),
            np.unique(np.concatenate(self._senders), return_inverse=True),
        )
        self._tallies, self._senders = [], []
        ranks = self._ranks_of(senders.tolist(), now)
        self._note(tally, np.array(ranks)[places], now)
        self._compare()
        if not self._own:
            return tally
        own = np.array([self._own.get(rank, self._fleet) for rank in ranks])
        return as_on_average(tally, own[places], self._fleet, model)

    def _ranks_of(self, senders: list[int], now: float) -> list[int]:
        """Those that have fallen silent are forgotten."""
        self._heard_at |= dict.fromkeys(senders, now)
        if silent := [machine for machine, at in self._heard_at.items() if abs(now - at) > SILENT_S]:
            self._recent.forget([self._ranks.pop(machine) for machine in silent])
            self._heard_at = {machine: at for machine, at in self._heard_at.items() if abs(now - at) <= SILENT_S}
        self._ranks.update(zip(set(senders) - self._ranks.keys(), self._next_rank, strict=False))
        return [self._ranks[sender] for sender in senders]

    def _note(self, tally: Tally, ranks: Array, now: float) -> None:
        # The older part of a backlog says nothing of how machines compare now.
        counted = tally.raw & (tally.cells.time > tally.cells.time.max() - SILENT_S)
        cells = tally[counted].cells
        keys, groups = np.unique(ranks[counted] * MAX_ARMS + cells.arm.astype(np.int64), return_inverse=True)
        self._recent.fade(math.exp(-abs(now - self._at) / MEMORY_S))
        self._recent.add(
            *np.divmod(keys, MAX_ARMS), Evidence(cells.pulls, cells.total, cells.scatter**2).grouped(groups, len(keys))
        )
        self._at = now

    def _compare(self) -> None:
        recent, self._own = self._recent, {}
        if len(self._ranks) < 2 or not len(recent.arms):
            return
        totals = recent.evidence.grouped(recent.arms, recent.arms.max() + 1)
        if offsets := recent.compared(totals).offsets:
            self._fleet = float(totals.total.sum() / totals.pulls.sum())
            centre = np.average([*offsets.values()], weights=recent.pulls_by_rank())
            self._own = {rank: float(self._fleet + offset - centre) for rank, offset in offsets.items()}
