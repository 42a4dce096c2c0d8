"""A search with no barrier: whichever agent has a free slot gets the next call that is worth making."""

from collections import deque
from collections.abc import Callable, Container, Sequence
from itertools import chain

import numpy as np

from brigand.common import limits
from brigand.common.algorithms.search.paired import CaseRewards, PairedFit
from brigand.common.algorithms.search.planner import ArmBudgets, Plan, Planner
from brigand.common.algorithms.search.schedule import CaseOrder, NoCases
from brigand.common.algorithms.search.stopping import SensitivityInputs
from brigand.common.results import Result
from brigand.common.results_builder import Estimates
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.random_streams import COORDINATOR, apportion, random_stream
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.rounds_pb2 import JoinRequest, Welcome
from brigand.proto.stored_pb2 import Member
from brigand.server.coordinators.base import Records
from brigand.server.coordinators.calls.call_sources import CallSource, Lease
from brigand.server.coordinators.calls.coordinator import CallsCoordinator
from brigand.server.coordinators.calls.facts import paired_estimates, paired_facts
from brigand.server.coordinators.calls.log import CALL, GIVEN_UP, ROW

# The arms of a step are leased in at most about this many turns.
TURNS = 2_000
_UNPLANNED = Plan(np.zeros(0))


class SearchCoordinator(CallsCoordinator):
    """On simulated rewards it plays rounds, as its base does. On real or recorded ones it is its own `CallSource`.

    Invariants: the calls stored and leased never exceed the budget; and it ends only with no call under way, since
    the slow ones may be the bad ones.
    """

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        self._queue: deque[tuple[int, int]] = deque()
        # The totals with the log's first so many rows; and the last fit and plan, each with the rows behind it.
        self._counted: tuple[int, Evidence] | None = None
        self._fitted: tuple[int, PairedFit] | None = None
        self._plan, self._planned_at = _UNPLANNED, -1
        self.planner = Planner(definition)
        super().__init__(definition, records, now)
        # Format 1 stored only the sums of its calls.
        self._earlier_pulls = int(self._totals.pulls.sum())
        self._rng = random_stream(self.settings.seed, COORDINATOR, 2**33 + self.calls.next_serial)
        # Not left until it is needed: while a request is settled, a call is for a moment neither leased nor stored.
        self._order = self._restored_order()

    def join(self, request: JoinRequest, now: float) -> Welcome:
        priors, welcome = self.priors, super().join(request, now)
        if self.priors is not priors:
            self.planner = Planner(self.definition)
        return welcome

    @property
    def _takes_leases(self) -> bool:
        return self.real or bool(self.definition.cases.names)

    @property
    def seats(self) -> int:
        return limits.MAX_AGENTS if self._takes_leases else self.settings.agents

    @property
    def awaited(self) -> int:
        return 0 if self._takes_leases else super().awaited

    @property
    def supply(self) -> CallSource:
        return self

    @property
    def totals(self) -> Evidence:
        if not len(self.log):
            return self._totals
        counted, totals = self._counted or (0, self._totals)
        if len(rows := self.log.rows[self.log.rewarded(counted)]):
            totals += Evidence.of_rewards(rows["arm"].astype(int), rows["reward"], len(totals))
        self._counted = len(self.log), totals
        return totals

    @property
    def pulls(self) -> int:
        return self._earlier_pulls + len(self.log) - len(self.log.causes) if len(self.log) else super().pulls

    def _unhanded(self) -> None:
        return None

    def fit(self) -> PairedFit | None:
        """None without cases. A case that an arm cannot do counts as the worst reward, or it could win by failing."""
        if not (cases := len(self.definition.cases.names)):
            return None
        if self._fitted is None or self._fitted[0] != len(self.log):
            rows, model, first = self.log.rows, self.model, self.calls.first_row
            counts = ~np.isnan(rewards := rows["reward"])
            if len(self.log.causes) and counts.any():
                rewards = np.where(counts, rewards, self.worst_reward())
                counts[first:] |= rows["kind"][first:] == GIVEN_UP
            results = CaseRewards(rows["arm"][counts].astype(int), rows["case"][counts], rewards[counts])
            self._fitted = len(self.log), PairedFit(model, results, len(self.definition.arms), cases, noisy=self.real)
        return self._fitted[1]

    def comparable(self) -> Evidence:
        if fit := self.fit():
            return Evidence(fit.raw.pulls, fit.raw.pulls * fit.means, fit.raw.m2)
        return self._with_failures(self.totals) if self._takes_leases else super().comparable()

    def ranking(self) -> Array:
        evidence = fit.evidence if (fit := self.fit()) else self.comparable()
        return self.planner.ranking(evidence, self.usable())

    def leader(self) -> int | None:
        return next(iter(self.ranking().tolist()), None)

    def estimator(self) -> Callable[[], Estimates | None]:
        if (fit := self.fit()) is None or (leader := self.leader()) is None:
            return super().estimator()
        planner, usable = self.planner, self.usable()
        return lambda: paired_estimates(planner, fit, usable, leader)

    def _restored_order(self) -> CaseOrder | NoCases:
        leased = np.array([each[:2] for held in self.dispatcher.leases.values() for each in held.values()], int)
        arms, cases = leased.reshape(-1, 2).T
        if (fit := self.fit()) is None:
            return NoCases(self.totals.pulls.astype(np.int64) + np.bincount(arms, minlength=len(self.totals)))
        done = fit.results
        return CaseOrder(self.definition, np.concatenate([done.arm, arms]), np.concatenate([done.case, cases]))

    def take(self, rank: int, room: int, asked: list[int], barred: Container[int]) -> list[Lease]:
        leases: list[Lease] = []
        # Calls that are leased ahead are chosen on old evidence, so the fleet may hold only about a step of them.
        step = self.planner.step_size(self.spent, len(self.definition.arms))
        slots = next(member.concurrency for member in self.roster if member.rank == rank)
        room, planned = min(room, slots + int(step / len(self.roster)) - len(self.dispatcher.leases[rank])), False
        while len(leases) < room:
            if not self._queue:
                if planned or not self._should_plan():
                    break
                self._enqueue(self._next_step(room - len(leases), leases))
                planned = True
                continue
            arm, count = self._queue.popleft()
            if count > (fits := room - len(leases)):
                self._queue.appendleft((arm, count - fits))
            if arm not in barred:
                leases += [Lease(arm, case, CALL) for case in self._order.take(arm, min(count, fits))]
        return leases

    def fresh(self, arm: int) -> int | None:
        return self._order.take_any(arm)

    def has_fresh(self) -> Array:
        return np.asarray(self._order.room > 0)

    def give_back(self, lease: Lease) -> None:
        self._order.give_back(lease.arm, lease.case)
        self._queue.appendleft((lease.arm, 1))
        self._plan = _UNPLANNED

    def _should_plan(self) -> bool:
        """A plan with nothing to do is not made again for each result that comes in."""
        news = len(self.log) - self._planned_at
        return self._plan.pulls is not None or news > (len(self.log) / 50 if self.dispatcher.outstanding else 0)

    def _next_step(self, least: int, granting: Sequence[Lease] = ()) -> Array:
        """Plan afresh, and give each arm's calls. `granting` are leases that the dispatcher has yet to note."""
        fit, order, usable, dispatcher = self.fit(), self._order, self.usable(), self.dispatcher
        if fit is None:
            # A failed call leaves no trace here, so those that were given are counted afresh.
            leased = [each.arm for held in (granting, *map(dict.values, dispatcher.leases.values())) for each in held]
            order.given = self.totals.pulls.astype(np.int64) + np.bincount(np.array(leased, int), minlength=len(usable))
        # The breaker alone tries suspects.
        room = order.room.copy()
        room[list(dispatcher.breaker.arms)] = 0
        left = self._calls_left() - len(granting)
        size = max(min(max(self.planner.step_size(self.spent, int(usable.sum())), least), left), 1)
        # A budget beyond every arm on every case would never be seen to run down.
        gone = self.spent + dispatcher.outstanding - self.calls.first_row
        standing = ArmBudgets(usable, order.given, room, gone / max(gone + min(left, order.room.sum()), 1))
        self._plan = self.planner.plan(
            fit.evidence if fit else self.comparable(), standing, size, fit, self._sensitivity(fit)
        )
        self._planned_at = len(self.log)
        if (wanted := self._plan.pulls) is None or left <= 0:
            return np.zeros(len(usable), np.int64)
        return apportion(wanted / wanted.sum(), min(max(round(wanted.sum()), 1), left), self._rng)

    def _sensitivity(self, fit: PairedFit | None) -> SensitivityInputs | None:
        if self.log.calls == len(self.log.causes):
            return None
        if fit:
            return SensitivityInputs(*self.extremes(), fit.rerun_evidence if fit.noisy else None)
        rates = self.failure_rates()
        return SensitivityInputs(*self.extremes(), rates.counted(self.totals) if rates and not rates.differ else None)

    def _enqueue(self, counts: Array) -> None:
        """Arms advance together, in random turns, so that neither an agent nor a step that is cut short favours any."""
        turn = counts.sum() // TURNS + 1
        arms = np.repeat(np.arange(len(counts)), turns := -(-counts // turn))
        done = np.arange(len(arms)) - np.repeat(turns.cumsum() - turns, turns)
        order = np.argsort((done + self._rng.random(len(arms))) / turns[arms])
        sizes = np.minimum(counts[arms] - done * turn, turn)
        self._queue.extend(zip(arms[order].tolist(), sizes[order].tolist(), strict=True))

    def replay(self, rewards_of: Callable[[Array, Array], Array]) -> None:
        """Play to the end with no agents, a step at a time, given a table's rewards by arms and cases."""
        while not self.run.ending:
            counts = self._next_step(1)
            taken = {arm: self._order.take(arm, int(counts[arm])) for arm in np.flatnonzero(counts).tolist()}
            arms = np.repeat(np.array(list(taken), int), [*map(len, taken.values())])
            cases, rows = np.fromiter(chain(*taken.values()), int), np.zeros(len(arms), ROW)
            rows["arm"], rows["case"], rows["reward"] = arms, cases, rewards_of(arms, cases)
            self.log.append(rows, {})
            self.tick(0)

    def _calls_left(self) -> int:
        settings = self.settings
        left = settings.agents * settings.horizon - self.pulls
        return (min(left, settings.budget - self.spent) if settings.budget else left) - self.dispatcher.outstanding

    def tick(self, now: float) -> None:
        super().tick(now)
        if self.run.ending or not self._takes_leases or self.dispatcher.outstanding:
            return
        if self.run.stopping:
            self._end("stopped")
        elif self._calls_left() <= 0:
            self._next_step(0)
            reason = "" if self.dispatcher.retries else self._reason()
            self._end(reason or ("budget" if 0 < self.settings.budget <= self.spent else "horizon"))
        elif self._planned_at == len(self.log) and not self.dispatcher.retries and (reason := self._reason()):
            breaker = self.dispatcher.breaker
            # A suspect that has worked before may still be the best, so the breaker has its say first.
            if not (breaker.is_open and self.has_fresh().any()) and not list(breaker.arms):
                self._end(reason)

    def _reason(self) -> str:
        """Why the last plan needs no more calls, if it needs none."""
        if self._plan.pulls is not None:
            return ""
        return "sure" if self._plan.sure else "cases" if self.definition.cases.names else ""

    def _lose(self, member: Member, fate: str) -> None:
        super()._lose(member, fate)
        if self._takes_leases:
            del self.run.unsettled[:]

    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        if self._takes_leases and len(self.log):
            made = np.bincount(self.log.rows["rank"][self.log.rewarded(self.calls.first_row)]).tolist()
            for member in (*self.roster, *self.run.lost):
                member.pulls = made[member.rank] if 0 <= member.rank < len(made) and made[member.rank] else member.pulls
        super().add_facts(facts, now, details=details)
        names, ranked = self.definition.arms, self.ranking()
        facts["top"] = [names[arm] for arm in ranked[: self.planner.top].tolist()]
        if self._takes_leases:
            facts |= {"messages": facts.messages + self.calls.messages, "bytes": facts.bytes + self.calls.bytes}
            facts["arms_left"] = int(self.usable().sum())
        met = int(self.totals.pulls[ranked[0]]) if self.real and self.run.ending == "sure" else 0
        if self.settings.reward == "gaussian" and met and met != len(self.definition.cases.names):
            facts.notes.append(
                f"An outcome rarer than 1 in {met // 3:,} may not have shown. --reward-range allows for any."
            )
        if (fit := self.fit()) and len(ranked):
            paired_facts(facts, self.definition, fit, ranked, self.log.rows[self.calls.first_row :], details=details)
