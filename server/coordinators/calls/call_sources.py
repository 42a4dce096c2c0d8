"""Where the next calls come from: a search's schedule or, in rounds, what agents ask for and what was paid for."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable
from typing import NamedTuple, Protocol

import numpy as np

from brigand.common.stats.evidence import Array, Evidence
from brigand.server.coordinators.calls.log import CALL, PROBE, REUSE, CallLog

NO_CASE = -1


class Lease(NamedTuple):
    arm: int
    case: int  # As in Leases.cases.
    kind: int


class CallSource(Protocol):
    def take(self, rank: int, room: int, asked: list[int], barred: Container[int]) -> list[Lease]:
        """At most `room` leases for an agent that has `asked` for these arms, with no call of a `barred` arm."""

    def fresh(self, arm: int) -> int | None:
        """Take a case for a probe of this arm, if one is left."""

    def has_fresh(self) -> Array:
        """By arm, whether one is."""

    def give_back(self, lease: Lease) -> None:
        """It was never made."""


class UnclaimedRewards:
    """The stored rewards that the algorithm has not been handed: of probes, of lost agents, and from before a resume.

    Invariant: a stored reward is in the bank, leased for reuse, or with one agent that has or will have handed it in.
    """

    def __init__(self, log: CallLog, arms: int, free: Iterable[int], replaying: set[int]) -> None:
        self._log, self._arms = log, arms
        # The agents that have made no new call since a resume. Their own rewards are kept for them, so that the
        # algorithm takes the course that it took before.
        self._replaying = replaying
        # By arm and then by the agent that made the call: rows of the log, oldest first.
        self._rows: defaultdict[int, dict[int, deque[int]]] = defaultdict(dict)
        self.deposit(free)

    def deposit(self, rows: Iterable[int]) -> None:
        numbers = list(rows)
        stored = self._log.rows[numbers]
        for number, arm, rank in zip(numbers, stored["arm"].tolist(), stored["rank"].tolist(), strict=True):
            self._rows[arm].setdefault(rank, deque()).append(number)

    def take(self, rank: int, room: int, asked: list[int], barred: Container[int]) -> list[Lease]:
        leases = []
        for arm in asked[:room]:
            if (row := self._withdraw(rank, arm)) is not None:
                leases.append(Lease(arm, row, REUSE))
            elif arm not in barred:
                leases.append(Lease(arm, NO_CASE, CALL))
                self._replaying.discard(rank)
        return leases

    def _withdraw(self, rank: int, arm: int) -> int | None:
        held = self._rows.get(arm, {})
        owner = rank if rank in held else next((other for other in held if other not in self._replaying), None)
        if owner is None:
            return None
        row = held[owner].popleft()
        if not held[owner]:
            del held[owner]
        return row

    def fresh(self, arm: int) -> int:
        return NO_CASE

    def has_fresh(self) -> Array:
        return np.ones(self._arms, bool)

    def give_back(self, lease: Lease) -> None:
        if lease.kind == REUSE:
            self.deposit([lease.case])

    def evidence(self) -> Evidence:
        stored = self._log.rows[[row for held in self._rows.values() for rows in held.values() for row in rows]]
        return Evidence.of_rewards(stored["arm"].astype(int), stored["reward"], self._arms)


def unclaimed(
    log: CallLog, first: int, seated: Collection[int], handed_in: Callable[[Array, Array], Array], leased: list[int]
) -> list[int]:
    """The rows that belong in the bank. A lost agent has handed in the first `handed_in(ranks, arms)` of its own."""
    rows = log.rows[first:]
    pulled = first + np.flatnonzero((rows["kind"] != PROBE) & ~np.isnan(rows["reward"]))
    cells = log.rows["rank"][pulled].astype(np.int64) << 32 | log.rows["arm"][pulled]
    order = cells.argsort(kind="stable")
    pulled, cells = pulled[order], cells[order]
    earlier = np.arange(len(cells)) - cells.searchsorted(cells)
    kept = pulled[np.isin(cells >> 32, list(seated)) | (earlier < handed_in(cells >> 32, cells & 0xFFFFFFFF))]
    sources = np.where(log.rows["kind"][kept] == REUSE, log.rows["case"][kept], kept)
    return list(np.setdiff1d(log.rewarded(), np.concatenate([sources, np.array(leased, int)])).tolist())
