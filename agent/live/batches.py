"""Decisions drawn ahead. Between refreshes Thompson sampling has fixed chances, so `choose` only takes a card."""

from collections.abc import Iterator
from operator import length_hint

import numpy as np

from brigand.common.live.timeline import TICK_S
from brigand.common.stats.evidence import Array

# A cell is a tick and an arm's slot in one float, so that recording a reward is appending two floats to a list.
SLOTS_PER_TICK = 2**24

# An arm's name, its chance and its cell.
PresampledDecision = tuple[str, float, float]


class DecisionBatch:
    """Any thread may take from `cards` without a lock, since `next` on a list's iterator is atomic."""

    def __init__(
        self, names: Array, slots: Array, shares: Array, size: int, now: float, rng: np.random.Generator
    ) -> None:
        self.slots, self.shares, self.size = slots, shares, size
        self.tick = int(now // TICK_S)
        counts = rng.multinomial(size, shares)
        drawn = np.flatnonzero(counts)
        self._drawn_slots = slots[drawn]
        cells = self._drawn_slots + float(self.tick * SLOTS_PER_TICK)
        faces = zip(names[self._drawn_slots].tolist(), shares[drawn].tolist(), cells.tolist(), strict=True)
        self._order = np.arange(len(drawn)).repeat(counts[drawn])
        rng.shuffle(self._order)
        self.cards: Iterator[PresampledDecision] = iter(np.fromiter(faces, object, len(drawn))[self._order].tolist())
        self._counted = 0

    def newly_taken(self) -> Array:
        """The slots of the cards taken since this was last asked."""
        counted, self._counted = self._counted, len(self._order) - length_hint(self.cards)
        return np.asarray(self._drawn_slots[self._order[counted : self._counted]])

    def close(self) -> None:
        """Withdraw the rest in one atomic step, so that no thread takes a card that goes uncounted."""
        self._order = self._order[: len(self._order) - len(list(self.cards))]

    @property
    def taken(self) -> int:
        return len(self._order) - length_hint(self.cards)
