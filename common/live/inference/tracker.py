"""Feeds tallies to the filter in order of time.

Under a reward window, a decision's outcome is not final until the window has closed. So there are two sets of
beliefs: `settled`, from what is final, and `beliefs`, which is worked out from it and the open cells again each time.
"""

import numpy as np

from brigand.common.live.inference.beliefs import ArmState, Beliefs
from brigand.common.live.inference.comparison import TrafficBatch
from brigand.common.live.inference.delays import TRANSIT_S, Delays, silent_reward
from brigand.common.live.inference.lift import lift_sums, no_sums
from brigand.common.live.inference.scales import Scale
from brigand.common.live.inference.update import observe
from brigand.common.live.tally import FIRST_DELAY, STRETCHES_PER_OCTAVE, TICK_S, UNRESTRICTED, Tally, stretch_of
from brigand.common.stats.evidence import Array


class StrataConstants:
    PER_OCTAVE = 4
    # An open window is cut into about this many cells for all arms together, and within these numbers of strata.
    CELLS, FEWEST, MOST = 16_384, 16, 1024
    # Strata are taken together until a step has this many decisions.
    LEAST_STEP = 100
    # A backlog's rewards may come after its decisions, so nothing is final for this long after one, or a restart.
    GRACE_S = 60.0


class ChangeTracker:
    def __init__(self, scale: Scale, window: float) -> None:
        self.window, self.control = window, -1
        self.beliefs = self.settled = Beliefs(scale)
        self.lift = self.settled_lift = no_sums(0)
        # What is not yet in `settled`.
        self.open = Tally.EMPTY
        self.delays: Delays | None = None
        self._grace_began: float | None = None

    def widen(self, arms: int) -> None:
        self.settled.widen(arms)
        self.beliefs.widen(arms)
        self.lift, self.settled_lift = (
            np.concatenate([sums, no_sums(arms - sums.shape[-1])], axis=-1) if self.control >= 0 else no_sums(0)
            for sums in (self.lift, self.settled_lift)
        )

    def advance(self, tally: Tally, now: float, history: Tally | None, *, calm: bool = False) -> None:
        """Learn from more traffic. The delays are fitted to `history`, or left as they are if it is None.

        Only traffic that is known to be `calm` is taken in long steps, since a change within a step is blurred.
        """
        tally = tally[tally.cells.rival > FIRST_DELAY]
        if not self.window:
            # What an arm did before its last change says nothing of it now, however late the news comes.
            changed = ArmState(*self.settled.state).changed[tally.cells.arm.astype(np.int64)]
            tally = tally[
                (tally.cells.pulls > 0)
                & ((changed == 0) | (changed > now) | (tally.cells.time >= changed - 30 * TICK_S))
            ]
            for part in [self._stratified(tally, now)] if calm else _by_stretch(tally, now):
                self.lift = self.settled_lift = self._feed(self.settled, self.settled_lift, part, now)
            return
        closed = now - self.window - TRANSIT_S
        backlog = self.delays is None or tally.cells.time.min(initial=now) < closed - StrataConstants.GRACE_S
        if self._grace_began is None:
            self._grace_began = now if backlog else None
        elif abs(now - self._grace_began) > StrataConstants.GRACE_S:
            self._grace_began = None
        self.open = self._stratified(Tally.joined([self.open, tally]), now)
        if history is not None:
            self.delays = Delays.fitted(self.window, history, self.open, len(self.settled), now)
        assert self.delays
        low, high = min(self.delays.low, self.open.low), max(self.delays.high, self.open.high)
        ripe = self.delays.ripened(self.open, silent_reward(self.settled.scale.model, self.window, low, high), now)
        final = (self.open.cells.time < closed - self._widest(np.inf) / 2) & (self._grace_began is None)
        self.settled_lift = self._feed(self.settled, self.settled_lift, ripe[final], now)
        self.open, self.beliefs = self.open[~final], self.settled.copy()
        self.lift = self._feed(self.beliefs, self.settled_lift, ripe[~final], now)

    def _widest(self, arms: float) -> float:
        strata = np.clip(StrataConstants.CELLS / arms, StrataConstants.FEWEST, StrataConstants.MOST)
        return float(2 ** np.ceil(np.log2(max(self.window / strata, TICK_S))))

    def _stratified(self, tally: Tally, now: float) -> Tally:
        times = tally.cells.time
        if not self.window:
            return tally.merged(stretch_of(times, now, StrataConstants.PER_OCTAVE, finest=64.0))
        # Pairs compare arms at the same moment already, and need the time only for their age.
        widest = np.where(tally.cells.rival == UNRESTRICTED, self._widest(len(self.settled)), self._widest(np.inf))
        return tally.merged(stretch_of(np.minimum(times, now + TICK_S), now, StrataConstants.PER_OCTAVE, widest=widest))

    def _feed(self, beliefs: Beliefs, lift: Array, ripe: Tally, now: float) -> Array:
        """A step for each doubling of age. Returns the lift's sums with theirs added."""
        if not len(ripe):
            return lift
        cells, start = ripe.cells, 0
        ends = []
        if cells.time[0] != cells.time[-1]:
            ends = (np.flatnonzero(np.diff(stretch_of(cells.time, now, 1 if self.window else 2))) + 1).tolist()
        trials = np.concatenate([[0], (cells.pulls * ripe.raw).cumsum()]) if ends else None
        for end in [*ends, len(ripe)]:
            if trials is not None and end < len(ripe) and trials[end] - trials[start] < StrataConstants.LEAST_STEP:
                continue
            step = TrafficBatch(Tally(ripe.table[:, start:end]), beliefs.scale, ArmState(*beliefs.state).traffic)
            observe(beliefs, step)
            if self.control >= 0 and step.rewards.pulls.any():
                lift = lift + lift_sums(step, self.control)
            start = end
        return lift


def _by_stretch(tally: Tally, now: float) -> list[Tally]:
    """In order of time, as finely as a backlog is kept."""
    tally = tally.merged(stretch_of(tally.cells.time, now, STRETCHES_PER_OCTAVE))
    return [Tally(table) for table in np.hsplit(tally.table, np.flatnonzero(np.diff(tally.cells.time)) + 1)]
