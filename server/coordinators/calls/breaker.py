"""The circuit breaker: when calls fail, is an arm at fault, an agent, one case for one arm, or everything at once?

    closed → open     when TRIP different calls in a row have failed. Only probes are then leased, ever more rarely.
    open → closed     when a call works that was leased since it opened.

Invariant: a failure is a strike only if it has a witness, a call that has worked since the last strike. An arm's
witness ran on the agent where it failed, and an agent's was of the arm that failed on it. Nothing works in an outage,
so however long that lasts, it gives nobody more than a strike or two. Time is passed in, and order is that of serials.
"""

import math
import re
from collections import Counter, deque
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple


class BreakerConstants:
    # With one call in four failing at random, this many in a row come once in 90,000, and cost only one probe.
    TRIP = 8
    # The pause between probes is half the outage so far, within these bounds: 20 probes in 45 s, and 45 in 5 minutes.
    SHORTEST_PAUSE_S, LONGEST_PAUSE_S = 0.02, 10.0
    # An outage is waited out for this long for each of the retries: an hour by default.
    OUTAGE_S_PER_RETRY = 450
    # So is a service that has never answered, in case it is starting, though its address may be wrong: a minute.
    UNREACHABLE_S_PER_RETRY = 7.5
    # With this many strikes an arm or agent is a suspect, and gets only probes, one at a time.
    SUSPECT = 2
    # One that has worked before gets this many times the retries, with pauses up to this long: about 13 s in all.
    PATIENCE_FACTOR, LONGEST_RETRY_PAUSE_S = 4, 0.5
    # An arm is taken to be unable to do a case once so many failures would come by chance less often than this.
    BAD_LUCK = 1e-4
    # If nothing has ever worked, the function is taken to be broken once this many arms, or all, have failed.
    ARMS_TRIED = 30


# Until a call has worked, only its cause tells an outage from a broken function. A cause reads "Type: message".
_MISTAKE = re.compile(r"(?!\w+(:|$))|(Key|Index|Type|Name|Attribute|Import|ModuleNotFound|FileNotFound|Assertion)Error")
_BUSY = re.compile(r"\b(429|50[234]|529)\b|rate.?limit|too.?many.?requests|overloaded|unavailable|throttl", re.I)
_UNREACHABLE = re.compile(r"connect|time.?out|timed out|name resolution|unreachable|server.?error", re.I)


def patience_for(cause: str) -> float:
    """How long to wait, for each of the retries, for a function that has never worked and fails so."""
    if _MISTAKE.match(cause):
        return 0
    if _BUSY.search(cause):
        return BreakerConstants.OUTAGE_S_PER_RETRY
    return BreakerConstants.UNREACHABLE_S_PER_RETRY if _UNREACHABLE.search(cause) else 0


class Call(NamedTuple):
    serial: int
    rank: int
    arm: int
    case: int  # -1 without cases.


@dataclass
class FailureCount:
    count: int = 0
    # Only a call with this serial or a later one can be the next strike, or its witness.
    since: int = 0
    not_before: float = 0.0


class FailureTracker:
    """Arms, or agents."""

    def __init__(self, retries: int) -> None:
        self._retries = retries
        self.strikes: dict[int, FailureCount] = {}
        # For each that has worked, the latest serial at which it did.
        self.worked_at: dict[int, int] = {}

    def __contains__(self, who: int) -> bool:
        return who in self.strikes and self.strikes[who].count >= BreakerConstants.SUSPECT

    def __iter__(self) -> Iterator[int]:
        return (who for who in self.strikes if who in self)

    def due(self, now: float) -> list[int]:
        return [who for who in self if self.strikes[who].not_before <= now]

    def worked(self, who: int, serial: int) -> None:
        self.worked_at[who] = max(serial, self.worked_at.get(who, 0))
        self.strikes.pop(who, None)

    def failed(self, who: int, serial: int, witness: int, next_serial: int, now: float) -> bool:
        """`witness` is the latest serial that could be one. True if the retries have run out."""
        strikes, proven = self.strikes.setdefault(who, FailureCount()), who in self.worked_at
        if strikes.count and min(serial, witness) < strikes.since:
            return False
        strikes.count, strikes.since = strikes.count + 1, next_serial
        if proven:
            strikes.not_before = now + min(0.005 * 2 ** min(strikes.count, 10), BreakerConstants.LONGEST_RETRY_PAUSE_S)
        # The first strike needs no witness, so it is never the last.
        return strikes.count > max(self._retries * (BreakerConstants.PATIENCE_FACTOR if proven else 1), 1)


class Verdict(NamedTuple):
    arm_broken: bool
    agent_broken: bool
    case_given_up: bool


class CircuitBreaker:
    def __init__(self, retries: int) -> None:
        self._retries = retries
        self.arms, self.agents = FailureTracker(retries), FailureTracker(retries)
        # The pairs of an arm and a case that have failed, and are still to be done.
        self.pairs: dict[tuple[int, int], FailureCount] = {}
        # By arm, the calls that worked, and the strikes of pairs that worked in the end.
        self._successes: Counter[int] = Counter()
        self._passing_failures: Counter[int] = Counter()
        self.last_success: Call | None = None
        # The calls that have failed since then. Without cases each is different.
        self._failing: dict[tuple[int, int], Call] = {}
        self.opened_at: float | None = None
        self._opened_serial, self.next_probe_at = 0, 0.0
        # What `patience_for` made of the latest failures.
        self._patience = deque([0.0], BreakerConstants.TRIP)

    @property
    def is_open(self) -> bool:
        return self.opened_at is not None

    @property
    def waits(self) -> bool:
        """Whether, if every call fails, that is taken for an outage."""
        return bool(self.last_success or max(self._patience) * self._retries)

    def has_waited_enough(self, now: float) -> bool:
        patience = BreakerConstants.OUTAGE_S_PER_RETRY if self.last_success else max(self._patience)
        return self.opened_at is not None and now - self.opened_at > patience * self._retries

    def worked(self, call: Call) -> None:
        self.arms.worked(call.arm, call.serial)
        self.agents.worked(call.rank, call.serial)
        self._successes[call.arm] += 1
        if self.pairs and (strikes := self.pairs.pop((call.arm, call.case), None)):
            self._passing_failures[call.arm] += strikes.count
        if self.last_success is None or call.serial > self.last_success.serial:
            self.last_success = call
            if self._failing:
                self._failing = {key: failed for key, failed in self._failing.items() if failed.serial > call.serial}
        if call.serial >= self._opened_serial:
            self.opened_at = None

    def failed(self, call: Call, cause: str, next_serial: int, now: float, *, witnesses_left: bool) -> Verdict:
        """Once no call is left that could be a witness, a pair's failures count without."""
        self._patience.append(patience_for(cause))
        if self.last_success is None or call.serial > self.last_success.serial:
            self._failing[call.arm, call.case if call.case >= 0 else -1 - call.serial] = call
            if len(self._failing) >= BreakerConstants.TRIP and not self.is_open:
                self.opened_at, self._opened_serial, self.next_probe_at = now, next_serial, now
        on_agent, of_arm = self.agents.worked_at.get(call.rank, -1), self.arms.worked_at.get(call.arm, -1)
        # A case that is too hard for an arm says nothing more of the arm, or of the agent, each time it is tried.
        fresh = (call.arm, call.case) not in self.pairs or call.arm not in self.arms.worked_at
        return Verdict(
            fresh and self.arms.failed(call.arm, call.serial, on_agent, next_serial, now),
            fresh and self.agents.failed(call.rank, call.serial, of_arm, next_serial, now),
            call.case >= 0 and self._pair_failed(call, on_agent, next_serial, witnesses_left),
        )

    def _pair_failed(self, call: Call, witness: int, next_serial: int, witnesses_left: bool) -> bool:
        strikes = self.pairs.setdefault((call.arm, call.case), FailureCount())
        witnessed = witness >= strikes.since
        if witnessed or not witnesses_left or not strikes.count:
            strikes.count, strikes.since = strikes.count + 1, next_serial
        # Laplace's rule gives the chance that a call of this arm fails for no lasting reason.
        passing = self._passing_failures[call.arm]
        chance = (passing + 1) / (passing + self._successes[call.arm] + 2)
        enough = max(math.ceil(math.log(BreakerConstants.BAD_LUCK, chance)), 3) if witnessed else math.inf
        if strikes.count < min(enough, self._retries + 1):
            return False
        del self.pairs[call.arm, call.case]
        return True

    def has_witness(self, rank: int, strikes: FailureCount) -> bool:
        """Whether a failure on this agent, of an arm or pair with these strikes, would now count."""
        return self.agents.worked_at.get(rank, -1) >= strikes.since

    def probed(self, now: float) -> None:
        if self.waits and self.opened_at is not None:
            pause = max((now - self.opened_at) / 2, BreakerConstants.SHORTEST_PAUSE_S)
            self.next_probe_at = now + min(pause, BreakerConstants.LONGEST_PAUSE_S)

    def never_works(self, arms: int, failures: int) -> bool:
        """Given how many arms there are, and how many calls have failed."""
        tried = len(self.arms.strikes) >= min(arms, BreakerConstants.ARMS_TRIED)
        return not self.waits and tried and failures > self._retries * min(arms, 3)
