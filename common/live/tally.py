"""Observations summed by arm and tick, in bounded memory."""

from dataclasses import dataclass
from typing import ClassVar

from brigand.common.live import timeline


@dataclass(frozen=True)
class Tally:
    EMPTY: ClassVar["Tally"]

    ticks: dict[int, timeline.Tally]

    @property
    def decisions(self) -> int:
        return int(sum(counts.decisions.sum() for counts in self.ticks.values()))

    @property
    def rewards(self) -> int:
        return int(sum(counts.rewards.pulls.sum() for counts in self.ticks.values()))

    def __bool__(self) -> bool:
        return bool(self.ticks)

    def __add__(self, other: "Tally") -> "Tally":
        both = [*self.ticks.items(), *other.ticks.items()]
        oldest = min(sorted({tick for tick, _ in both})[-timeline.RECENT_BUCKETS - 1 :], default=0)
        arms = max((len(counts.decisions) for _, counts in both), default=0)
        ticks: dict[int, timeline.Tally] = {}
        for tick, counts in both:
            kept = max(tick, oldest)
            ticks[kept] = ticks[kept] + counts.padded(arms) if kept in ticks else counts.padded(arms)
        return Tally(ticks)


Tally.EMPTY = Tally({})
