"""Leases calls to agents and takes their outcomes, with the circuit breaker deciding what may be tried."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from brigand.common.errors import InputError
from brigand.common.stats.evidence import Array
from brigand.common.stats.reward_models import RewardModel
from brigand.proto.search_pb2 import LeaseRequest, Leases
from brigand.server.coordinators.calls.breaker import Call, CircuitBreaker
from brigand.server.coordinators.calls.call_sources import CallSource, Lease
from brigand.server.coordinators.calls.log import CALL, GIVEN_UP, PROBE, REUSE, ROW

# An agent that has just had a probe leaves the next to others for this long.
TURN_S = 0.3
# How soon an agent asks again if it has no news: while some call is held back, and otherwise.
SHORT_PAUSE_S, IDLE_PAUSE_S = 0.02, 0.25


@dataclass
class Outcomes:
    """What one request has settled."""

    rows: Array
    # By position in `rows`.
    causes: dict[int, str] = field(default_factory=dict)
    broken_arms: dict[int, str] = field(default_factory=dict)
    # If the agent itself is at fault, the cause.
    broken_agent: str = ""


class Dispatcher:
    """Invariants: no serial is used twice; and a pair of an arm and a case is in the supply, leased to one agent,
    waiting for a retry, or done.
    """

    def __init__(self, retries: int, next_serial: int, usable: Callable[[], Array], rng: np.random.Generator) -> None:
        self.breaker, self.next_serial = CircuitBreaker(retries), next_serial
        self._usable, self._rng = usable, rng
        # By rank and then serial.
        self.leases: dict[int, dict[int, Lease]] = {}
        # The pairs that wait for a retry, as cases by arm.
        self.retries: dict[int, list[int]] = {}
        self._probes: dict[int, Call] = {}
        self._last_prober = -1

    @property
    def outstanding(self) -> int:
        return sum(map(len, self.leases.values()))

    def restore(self, rank: int, stored: Leases) -> None:
        self.leases[rank] = dict(zip(stored.serials, map(Lease, stored.arms, stored.cases, stored.kinds), strict=True))

    def packed(self, rank: int, first_serial: int = 0) -> Leases:
        held = [(serial, *lease) for serial, lease in self.leases.get(rank, {}).items() if serial >= first_serial]
        return Leases(**dict(zip(("serials", "arms", "cases", "kinds"), zip(*held, strict=True), strict=False)))

    def check(self, rank: int, request: LeaseRequest, model: RewardModel, arms: int) -> None:
        """Raise InputError for a request that could not be true."""
        rewards, seconds, held = np.array(request.rewards[:]), np.array(request.seconds[:]), self.leases.get(rank, {})
        failed = [held.get(serial) for serial in compress(request.serials, np.isnan(rewards).tolist())]
        faults = {
            "each call needs a serial, a reward and seconds": not len(request.serials) == len(rewards) == len(seconds),
            "a call took an impossible time": not ((seconds >= 0) & (seconds < np.inf)).all(),
            "a reward is outside the range": ((rewards < model.low) | (rewards > model.high)).any(),
            "it names an unknown arm": max(request.arms, default=0) >= arms,
            "a reward that was given to it cannot fail": any(lease and lease.kind == REUSE for lease in failed),
        }
        for fault, applies in faults.items():
            if applies:
                raise InputError(f"the request was refused: {fault}")

    def settle(self, rank: int, request: LeaseRequest, supply: CallSource, now: float) -> Outcomes:
        """Outcomes that are not of this agent's leases are repeats, and change nothing."""
        held, outcomes = self.leases.get(rank, {}), Outcomes(np.zeros(0, ROW))
        rows: list[tuple[float, ...]] = []
        for serial, reward, seconds in zip(request.serials[:], request.rewards[:], request.seconds[:], strict=True):
            if (lease := held.pop(serial, None)) is None:
                continue
            self._probes.pop(serial, None)
            call, kind = Call(serial, rank, lease.arm, lease.case), lease.kind
            if math.isnan(reward):
                outcomes.causes[len(rows)] = cause = request.failures[serial].cause[:500] or "no cause was given"
                kind = GIVEN_UP if self._failed(call, cause, outcomes, supply, now) else kind
            elif kind != REUSE:
                self.breaker.worked(call)
            rows.append((serial, lease.arm, lease.case, rank, kind, reward, seconds))
        outcomes.rows = np.array(rows, ROW)
        self.give_back(rank, request.returned[:], supply)
        return outcomes

    def _failed(self, call: Call, cause: str, outcomes: Outcomes, supply: CallSource, now: float) -> bool:
        witnesses_left = call.case < 0 or bool(len(self._controls(supply)))
        verdict = self.breaker.failed(call, cause, self.next_serial, now, witnesses_left=witnesses_left)
        if verdict.arm_broken:
            outcomes.broken_arms[call.arm] = cause
        if verdict.agent_broken:
            outcomes.broken_agent = cause
        if call.case >= 0 and not verdict.case_given_up:
            self.retries.setdefault(call.arm, []).append(call.case)
        return verdict.case_given_up

    def give_back(self, rank: int, serials: list[int], supply: CallSource) -> None:
        held = self.leases.get(rank, {})
        for serial in reversed(serials):
            if (lease := held.pop(serial, None)) is None:
                continue
            self._probes.pop(serial, None)
            if (lease.arm, lease.case) in self.breaker.pairs:
                self.retries.setdefault(lease.arm, []).append(lease.case)
            else:
                supply.give_back(lease)

    def forget_arm(self, arm: int) -> None:
        self.retries.pop(arm, None)
        self.breaker.arms.strikes.pop(arm, None)

    def grant(
        self, rank: int, room: int, asked: list[int], supply: CallSource, set_aside: Iterable[int], now: float
    ) -> None:
        breaker, held = self.breaker, self.leases.setdefault(rank, {})
        if breaker.is_open:
            return self._add(rank, self._outage_probe(rank, supply, now)[:room])
        if rank in breaker.agents:
            return self._add(rank, self._agent_probe(rank, supply, now)[:room])
        first = self.next_serial
        for lease in self._second_tries(rank, supply, now) if breaker.arms.strikes or self.retries else ():
            self._add(rank, [lease])
            if self.next_serial - first >= room:
                return None
        barred = {*breaker.arms, *set_aside}
        self._add(rank, supply.take(rank, room - (self.next_serial - first), asked, barred))
        if not held and not self._probes and self._awaits_witness(now):
            self._add(rank, self._control(supply) or self._last_resort(supply))
        return None

    def pause(self, now: float, *, wants_calls: bool) -> float:
        breaker = self.breaker
        if breaker.is_open:
            return min(max(breaker.next_probe_at - now, SHORT_PAUSE_S), IDLE_PAUSE_S)
        return SHORT_PAUSE_S if wants_calls or self.retries or [*breaker.arms, *breaker.agents] else IDLE_PAUSE_S

    def _add(self, rank: int, leases: list[Lease]) -> None:
        for serial, lease in enumerate(leases, self.next_serial):
            self.leases[rank][serial] = lease
            if lease.kind == PROBE:
                self._probes[serial] = Call(serial, rank, lease.arm, lease.case)
        self.next_serial += len(leases)

    def _second_tries(self, rank: int, supply: CallSource, now: float) -> Iterator[Lease]:
        """The suspect arms and failed pairs for which this agent has a witness."""
        breaker, probed = self.breaker, {call.arm for call in self._probes.values()}
        for arm in breaker.arms.due(now):
            if arm not in probed and breaker.has_witness(rank, breaker.arms.strikes[arm]):
                yield from self._probe_of(arm, supply)
        for arm, cases in list(self.retries.items()):
            for case in [] if arm in breaker.arms else list(cases):
                if breaker.has_witness(rank, breaker.pairs[arm, case]):
                    yield Lease(arm, self._retry(arm, case), CALL)

    def _retry(self, arm: int, case: int) -> int:
        self.retries[arm].remove(case)
        if not self.retries[arm]:
            del self.retries[arm]
        return case

    def _probe_of(self, arm: int, supply: CallSource) -> list[Lease]:
        if (case := supply.fresh(arm)) is None and arm in self.retries:
            case = self._retry(arm, self.retries[arm][0])
        if case is None:
            self.breaker.arms.strikes.pop(arm, None)  # It has no call left to fail.
            return []
        return [Lease(arm, case, PROBE)]

    def _awaits_witness(self, now: float) -> bool:
        breaker = self.breaker
        if breaker.arms.due(now) or any(arm not in breaker.arms for arm in self.retries):
            return True
        latest = breaker.last_success.serial if breaker.last_success else -1
        return any(breaker.agents.strikes[rank].since > latest for rank in breaker.agents.due(now))

    def _controls(self, supply: CallSource) -> Array:
        """The arms whose next call should work if any does."""
        able = self._usable() & supply.has_fresh()
        able[list(self.breaker.arms)] = False
        return np.flatnonzero(able)

    def _control(self, supply: CallSource) -> list[Lease]:
        """Half the time the arm that last worked, and otherwise any, in case that one has broken since."""
        arms, last = self._controls(supply), self.breaker.last_success
        if not len(arms):
            return []
        if last and last.arm in arms and self._rng.random() < 0.5:
            return self._probe_of(last.arm, supply)
        untried = arms[~np.isin(arms, list(self.breaker.arms.strikes))]
        return self._probe_of(int(self._rng.choice(untried if len(untried) else arms)), supply)

    def _last_resort(self, supply: CallSource) -> list[Lease]:
        arms = [arm for arm in {*self.breaker.arms.strikes, *self.retries} if self._usable()[arm]]
        return self._probe_of(int(self._rng.choice(arms)), supply) if arms else []

    def _outage_probe(self, rank: int, supply: CallSource, now: float) -> list[Lease]:
        breaker = self.breaker
        if not breaker.waits:
            due = not self.leases[rank]
        else:
            due = now >= breaker.next_probe_at + (TURN_S if rank == self._last_prober and len(self.leases) > 1 else 0)
        if not due:
            return []
        self._last_prober = rank
        breaker.probed(now)
        return self._control(supply) or self._last_resort(supply)

    def _agent_probe(self, rank: int, supply: CallSource, now: float) -> list[Lease]:
        """A call of the arm that has last worked elsewhere; or of any, if there is no other agent."""
        strikes, last = self.breaker.agents.strikes[rank], self.breaker.last_success
        if self.leases[rank] or strikes.not_before > now:
            return []
        if last and last.serial >= strikes.since and (probe := self._probe_of(last.arm, supply)):
            return probe
        alone = all(other in self.breaker.agents for other in self.leases)
        return (self._control(supply) or self._last_resort(supply)) if alone else []
