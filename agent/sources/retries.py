"""How long to keep trying an arm whose calls fail: briefly if it seems broken, patiently if it seems an outage."""

from collections import Counter
from typing import NamedTuple

PATIENCE_FACTOR = 4
FIRST_PAUSE_S, LONGEST_PAUSE_S = 0.005, 0.5


class Attempt(NamedTuple):
    arm: int
    serial: int
    # The failures before it, of its arm and of all arms. Attempts that share these were made side by side, and count
    # as one, or concurrency would shorten the outage that can be waited out.
    streak: int
    drought: int
    pause: float


class Retries:
    def __init__(self, retries: int) -> None:
        self._retries = retries
        self._serial = self._drought = 0
        self._proven: set[int] = set()
        self._streaks: Counter[int] = Counter()
        # The arms that have begun to fail with no later call working, and the serial at which the first did.
        self._stricken: set[int] = set()
        self._stricken_at = 0

    def attempt(self, arm: int) -> Attempt:
        self._serial += 1
        streak = self._streaks[arm]
        failures = streak if arm in self._proven else self._drought if self._is_excused(arm) else 0
        pause = min(FIRST_PAUSE_S * 2 ** min(failures, 10), LONGEST_PAUSE_S) if failures > 1 else 0
        return Attempt(arm, self._serial, streak, self._drought, pause)

    def worked(self, attempt: Attempt) -> None:
        self._proven.add(attempt.arm)
        self._streaks.pop(attempt.arm, None)
        self._stricken.discard(attempt.arm)
        if attempt.serial > self._stricken_at:
            self._stricken.clear()
            self._drought = 0

    def run_out(self, attempt: Attempt) -> bool:
        """Count a failure. True if it was the arm's last."""
        arm, streak = attempt.arm, self._streaks[attempt.arm]
        if not streak:
            self._stricken_at = self._stricken_at if self._stricken else self._serial
            self._stricken.add(arm)
        if arm in self._stricken and attempt.drought >= self._drought:
            self._drought += 1
        counts = attempt.streak >= streak if arm in self._proven else not self._is_excused(arm)
        self._streaks[arm] = max(streak + counts, 1)
        if self._streaks[arm] <= self._retries * (PATIENCE_FACTOR if arm in self._proven else 1):
            return False
        del self._streaks[arm]
        return True

    def goes_last(self, arm: int) -> bool:
        """Whether other arms should be tried before its retry, to tell its fault from an outage."""
        return arm not in self._proven and bool(self._proven) and self._streaks[arm] == 1

    def goes_singly(self, arm: int) -> bool:
        """Whether it has failed so often that one call at a time is enough to see if it works again."""
        return self._streaks[arm] > 1 or self._is_excused(arm)

    def _is_excused(self, arm: int) -> bool:
        """In an outage, an arm that has had no chance to work is not to blame."""
        outage = bool(self._proven) and len(self._stricken) > 1 and self._drought <= PATIENCE_FACTOR * self._retries
        return outage and (arm in self._stricken or not self._streaks[arm])
