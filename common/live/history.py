"""The exact counts of a live experiment, by stretches of time that grow with age, so that their number does not."""

import numpy as np

from brigand.common.live.tally import TICK_S, UNRESTRICTED, Tally, stretch_of

# Only the arms with the most traffic have their counts kept by time.
TIMED_ARMS, STRETCHES_PER_OCTAVE, MOST_STRETCHES = 32, 12, 256


class History:
    def __init__(self, tally: Tally = Tally.EMPTY) -> None:
        self._tally, self._fresh = tally, list[Tally]()
        self._room = tally.limit
        self.low, self.high = tally.low, tally.high
        self.sums = tally.sums

    def add(self, tally: Tally) -> None:
        self._fresh.append(tally)
        self.sums = self.sums + tally.sums
        self.low, self.high = min(self.low, tally.low), max(self.high, tally.high)
        self._room -= len(tally)
        if self._room < 0:
            self._merge()

    @property
    def tally(self) -> Tally:
        if self._fresh:
            self._merge()
        return self._tally

    def _merge(self) -> None:
        tally = Tally.joined([self._tally, *self._fresh])
        tally = tally[tally.cells.rival < 0]
        cells, timed = tally.cells, tally.raw
        cells.rival[timed] = UNRESTRICTED
        arms = cells.arm.astype(np.int64)
        if arms.max(initial=0) >= TIMED_ARMS:
            busiest = np.argsort(-np.bincount(arms, cells.decisions))[:TIMED_ARMS]
            timed = timed & np.isin(arms, busiest)
        timed = timed & (cells.time != 0)
        times = np.zeros(len(tally))
        if timed.any():
            first, last = cells.time[timed].min(), cells.time[timed].max()
            finest = 2 ** np.ceil(np.log2(max((last - first) / MOST_STRETCHES, TICK_S)))
            times[timed] = stretch_of(cells.time[timed], last, STRETCHES_PER_OCTAVE, finest)
        self._tally, self._fresh = tally.merged(times), []
        self._room = self._tally.limit
