"""When a reward function keeps failing: is the arm at fault, or the agent that tried it?"""

from collections.abc import Mapping

from brigand.common.stats.packing import unpack_rows
from brigand.proto.rounds_pb2 import Report
from brigand.proto.stored_pb2 import Failures as Stored

# An arm is set aside once this many agents, or all, have given it up with no success in between.
WITNESSES = 3


class Failures:
    """One agent's word is not enough, since its key may have expired or its disk filled: the arm goes to others."""

    def __init__(self, stored: bytes) -> None:
        self._stored = Stored.FromString(stored)

    def packed(self) -> bytes:
        return self._stored.SerializeToString()

    @property
    def set_aside(self) -> Mapping[int, str]:
        """With the cause of each."""
        return self._stored.set_aside

    @property
    def suspects(self) -> list[int]:
        """Arms that were given up, have not worked since, and are not yet set aside."""
        return [arm for arm in self._stored.complaints if arm not in self.set_aside]

    def weigh(self, reports: Mapping[int, Report]) -> dict[int, str]:
        """Take a round's reports by rank. Returns the ranks that fail where others work, each with the cause."""
        complaints = self._stored.complaints
        for rank, report in reports.items():
            for arm, cause in report.given_up.items():
                complaints[arm].causes[rank] = cause[:500]
        at_fault = self._acquit(reports)
        for arm in list(complaints):
            if [complaints[arm].causes.pop(rank) for rank in at_fault if rank in complaints[arm].causes]:
                self._stored.set_aside.pop(arm, None)
            if not complaints[arm].causes:
                del complaints[arm]
        # If nothing works for anybody, there is no other agent to ask.
        nothing_works = all(report.barren for report in reports.values())
        needed = 1 if nothing_works else min(WITNESSES, len(reports) - len(at_fault))
        self.convict([arm for arm in self.suspects if len(complaints[arm].causes) >= needed])
        return at_fault

    def _acquit(self, reports: Mapping[int, Report]) -> dict[int, str]:
        """Clear the suspects that have worked for another agent, and blame those for whom nothing does."""
        complaints, suspects = self._stored.complaints, set(self.suspects)
        at_fault: dict[int, str] = {}
        for rank, report in reports.items():
            for arm, pulls in zip(report.counts.arms, unpack_rows(report.counts.table, 3)[0], strict=True):
                if pulls and arm in suspects and rank not in (causes := complaints[arm].causes):
                    at_fault |= {by: why for by, why in causes.items() if by in reports and reports[by].barren}
                    suspects.remove(arm)
                    del complaints[arm]
        return at_fault

    def convict(self, arms: list[int]) -> None:
        for arm in arms:
            causes = self._stored.complaints[arm].causes
            self._stored.set_aside[arm] = causes[max(causes)]
