"""How long to keep trying an arm whose calls fail: briefly if it seems broken, patiently if it seems an outage."""

from collections import Counter

OUTAGE_RETRY_FACTOR = 4
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 0.5


class Retries:
    """It is an outage from the failure of an arm that has worked until the next success."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._proven: set[int] = set()
        self._streaks: Counter[int] = Counter()
        self._outage = False

    def next_attempt(self, arm: int) -> tuple[int, float]:
        """Its number since the arm last worked, and the seconds to wait before it."""
        streak = self._streaks[arm]
        waits = streak > 1 and self._is_patient(arm)
        return streak + 1, min(FIRST_PAUSE_S * 2 ** min(streak, 10), LONGEST_PAUSE_S) if waits else 0

    def worked(self, arm: int) -> None:
        self._proven.add(arm)
        self._streaks.pop(arm, None)
        self._outage = False

    def run_out(self, arm: int, attempt: int) -> bool:
        """Count a failed attempt. True if it was the arm's last."""
        self._outage |= arm in self._proven
        patient = self._is_patient(arm)
        # Calls made side by side are one attempt, or concurrency would shorten the outage that can be waited out.
        if not patient or attempt > self._streaks[arm]:
            self._streaks[arm] += 1
        if self._streaks[arm] <= self._retries * (OUTAGE_RETRY_FACTOR if patient else 1):
            return False
        del self._streaks[arm]
        return True

    def _is_patient(self, arm: int) -> bool:
        return self._outage or arm in self._proven
