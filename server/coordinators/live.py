"""The coordinator of live traffic: it counts each numbered delta and each token once, and shares what they show."""

import hashlib
from collections import defaultdict
from collections.abc import Iterable

import numpy as np

from brigand.common.errors import ConflictError, InputError, StaleError
from brigand.common.live.deduplication import PAGE_BITS, Page, RewardDeduplicator
from brigand.common.live.timeline import TICK_S, Tally, Timeline, arm_keys
from brigand.common.results import Result
from brigand.common.spec.definition import check_arms, check_min_share
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import checked_rows, pack_rows, unpack_evidence, unpack_rows
from brigand.proto.control_pb2 import ArmsChange
from brigand.proto.experiment_pb2 import Definition, Settings
from brigand.proto.live_pb2 import Bucket, Claim, Delta, Terms, View
from brigand.proto.stored_live_pb2 import ClaimPage, LiveAgent, LiveState
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.live_facts import CONNECTED_S, add_live_facts

# A registration is forgotten after this long in silence, or when there are too many and it has been silent longest.
SILENCE_S = 7 * 86_400
MOST_REGISTRATIONS = 50_000
SWEEP_EVERY_S = 600
MOST_TOKEN_KEYS, LONGEST_TOKEN_KEY = 100, 32
# Agents get a new view of the evidence once it has grown by this share, or the last view is this old.
VIEW_GROWTH = 0.01
VIEW_AGE_S = 2.0
REFUSALS = frozenset({"duplicate", "expired", "invalid", "dropped"})
# Agents' clocks follow the server's, so a decision from further in the future than this was never made.
CLOCK_SLACK_S = 86_400


def _revision(content: bytes) -> int:
    """Taken from the content, so that it means the same after a restart or a restore."""
    return int.from_bytes(hashlib.sha256(content).digest()[:8])


class LiveCoordinator(Coordinator):
    SERVES = "serves live traffic through brigand.Agent"
    CREATED_BY = "for live traffic, create an experiment with --algorithm pooled and no --agents, --horizon or --budget"

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        super().__init__(definition, records)
        self.live = LiveState.FromString(records.get("live", b""))
        self.agents: dict[int, LiveAgent] = {}
        self._book = RewardDeduplicator(self.settings.reward_window)
        self._timeline = Timeline(self.model, self.settings.reward_window, len(definition.arms))
        for key, value in records.items():
            self._restore(key, value)
        # Pooling many deltas at once costs little more than pooling one, so they wait here until they are needed.
        self._unpooled: defaultdict[int, list[tuple[Array, Array]]] = defaultdict(list)
        self._news = 0.0
        self._swept_at = self._viewed_at = -np.inf
        self._view_pulls = 0.0
        self._view = View()
        self._restate()
        self.tick(now)

    def _restore(self, key: str, value: bytes) -> None:
        match key.split("/"):
            case "agent", agent:
                self.agents[int(agent)] = LiveAgent.FromString(value)
            case "bucket", bucket:
                self._timeline.buckets[int(bucket)] = Tally.of_rows(unpack_rows(value, 4))
            case "claims", issuer, number:
                page = ClaimPage.FromString(value)
                self._book.pages[int(issuer), int(number)] = Page(bytearray(page.bits), page.latest_decision)
            case ["past"]:
                self._timeline.past = Tally.of_rows(unpack_rows(value, 4))
            case ["archive"]:
                self._timeline.archive = unpack_evidence(value)

    def _record(self, key: str) -> bytes | None:
        match key.split("/"):
            case "agent", agent:
                return self.agents[int(agent)].SerializeToString() if int(agent) in self.agents else None
            case "bucket", bucket:
                tally = self.timeline.buckets.get(int(bucket))
                return tally.packed() if tally else None
            case "claims", issuer, number:
                page = self._book.pages.get((int(issuer), int(number)))
                stored = page and ClaimPage(bits=bytes(page.bits), latest_decision=page.latest_decision)
                return stored.SerializeToString() if stored else None
            case ["past"]:
                return self.timeline.past.packed()
            case ["archive"]:
                return pack_rows(self.timeline.archive.rows)
        return self.live.SerializeToString()

    def _restate(self) -> None:
        """Work out what follows from the definition and the admin's changes."""
        self._timeline.widen(len(self.definition.arms))
        keys = arm_keys(self.definition.arms)
        self._arm_of_key = dict(zip(keys.tolist(), range(len(keys)), strict=True))
        self._terms = Terms(definition=self.definition, retired=self.live.retired, token_keys=self.live.token_keys)
        if self.live.HasField("winner"):
            self._terms.winner = self.live.winner
        self._terms_revision = _revision(self._terms.SerializeToString())
        self._news, self._viewed_at = self._news + 1, -np.inf

    @property
    def timeline(self) -> Timeline:
        while self._unpooled:
            bucket, parts = self._unpooled.popitem()
            arms, rows = (np.concatenate(column, axis=-1) for column in zip(*parts, strict=True))
            self._timeline.add(bucket, Tally.of_rows(rows).grouped(arms, len(self._arm_of_key)))
        return self._timeline

    @property
    def state(self) -> str:
        return "stopped" if self.live.HasField("winner") else "running"

    @property
    def real(self) -> bool:
        return True

    @property
    def totals(self) -> Evidence:
        return self.timeline.outcomes(self.timeline.total())

    @property
    def pulls(self) -> int:
        return int(self.timeline.pulls())

    @property
    def evidence_version(self) -> int:
        # Under a reward window a click is news, though it adds no pull.
        return 0 if self.timeline.only_successes() else self.pulls + int(self.timeline.total().rewards.pulls.sum())

    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        add_live_facts(facts, self, now, details)

    def agents_alive(self, now: float) -> list[bool]:
        return [now - agent.seen < CONNECTED_S for agent in self.agents.values()]

    def comparable(self) -> Evidence:
        return self.timeline.comparable()

    def usable(self) -> Array:
        usable = np.ones(len(self._arm_of_key), bool)
        usable[self.live.retired[:]] = False
        return usable

    def check_agrees(self, wanted: Settings) -> None:
        """An agent that says how rewards are meant must say what the experiment does."""
        said = {field.name: value for field, value in wanted.ListFields()}
        for option in ("reward", "goal", "reward_range", "reward_window"):
            held = getattr(self.settings, option)
            if option in said and said[option] != held:
                raise ConflictError(
                    f"{self.definition.name} has {option} {held or 'unset'}, not {said[option]}; "
                    "leave the option out, or use another name"
                )

    def register(self, agent: int, label: str, now: float) -> None:
        if len(self.agents) >= MOST_REGISTRATIONS:
            self._forget(sorted(self.agents, key=lambda known: self.agents[known].seen)[: MOST_REGISTRATIONS // 10])
        self.agents[agent] = LiveAgent(seen=now, label=label[:100])
        self.changed.add(f"agent/{agent}")

    def honour(self, token_key: bytes) -> None:
        """Have every agent accept the tokens of one that started before there was a join URL."""
        if 0 < len(token_key) <= LONGEST_TOKEN_KEY and token_key not in self.live.token_keys:
            self.live.token_keys[:] = [token_key, *self.live.token_keys][:MOST_TOKEN_KEYS]
            self.changed.add("live")
            self._restate()

    def leave(self, agent: int) -> None:
        self._forget(self.agents.keys() & {agent})

    def _forget(self, agents: Iterable[int]) -> None:
        for agent in agents:
            del self.agents[agent]
            self.changed.add(f"agent/{agent}")

    def sync(self, delta: Delta, now: float) -> View:
        agent = self.agents.get(delta.agent)
        if agent is None:
            raise StaleError("the server does not know this registration")
        if delta.number > agent.number:
            self._count(delta, agent, now)
        elif now // SWEEP_EVERY_S != agent.seen // SWEEP_EVERY_S:
            self.changed.add(f"agent/{delta.agent}")
        agent.seen = now
        return self.view(delta, now)

    def _count(self, delta: Delta, agent: LiveAgent, now: float) -> None:
        checked = [self._checked(bucket) for bucket in delta.buckets]
        refused = dict(delta.refused) if delta.refused else {}
        if refused and not (refused.keys() <= REFUSALS and max(refused.values()) < 2**40):
            raise InputError("the delta was refused: it gives an unknown reason, or an impossible count, of refusals")
        for bucket, (arms, rows) in zip(delta.buckets, checked, strict=True):
            self._add(self._timeline.bucket_of(bucket.tick, now), arms, rows)
            agent.decisions += int(rows[0].sum())
        for reason, count in refused.items():
            self.live.refused[reason] += count
        agent.number = delta.number
        self.live.syncs += 1
        self.live.bytes += delta.ByteSize()
        self.changed.update(("live", f"agent/{delta.agent}"))

    def _checked(self, bucket: Bucket) -> tuple[Array, Array]:
        try:
            arms = np.array([self._arm_of_key[key] for key in memoryview(bucket.arms).cast("Q")], np.int64)
        except (KeyError, TypeError):
            raise InputError("the delta was refused: it counts an unknown arm") from None
        return arms, checked_rows(bucket.table, 4, len(arms), self.model)

    def _add(self, bucket: int, arms: Array, rows: Array) -> None:
        self._unpooled[bucket].append((arms, rows))
        self._news += max(rows[0].sum(), rows[1].sum())
        self.changed.add(f"bucket/{bucket}")

    def redeem(self, claims: Iterable[Claim], now: float) -> None:
        counted: defaultdict[int, list[tuple[int, float]]] = defaultdict(list)
        low, high, uids = self.model.low, self.model.high, (0, self.definition.uid)
        for claim in claims:
            arm, issuer, serial, decided = self._arm_of_key.get(claim.arm), claim.issuer, claim.serial, claim.decided
            possible = 0 <= decided <= now + CLOCK_SLACK_S and claim.rewarded >= 0 and low <= claim.reward <= high
            if arm is None or not possible or claim.uid not in uids:
                self.live.refused["invalid"] += 1
            elif refusal := self._book.refusal(issuer, serial, decided, claim.rewarded, now):
                self.live.refused[refusal] += 1
            else:
                counted[int(decided // TICK_S)].append((arm, claim.reward))
                self.changed.add(f"claims/{issuer}/{serial // PAGE_BITS}")
        for tick, pairs in counted.items():
            arms, rewards = np.array(pairs).T
            zeros = np.zeros(len(arms))
            rows = np.array([zeros, zeros + 1, rewards, zeros])
            self._add(self._timeline.bucket_of(tick, now), arms.astype(np.int64), rows)
        self.changed.add("live")

    def view(self, known: Delta, now: float) -> View:
        """What an agent that has the `known` revisions lacks."""
        if self._news and (self._news >= VIEW_GROWTH * self._view_pulls or now - self._viewed_at >= VIEW_AGE_S):
            evidence = self.comparable()
            self._news, self._viewed_at, self._view_pulls = 0, now, evidence.pulls.sum()
            self._view = View(evidence=pack_rows(evidence.rows), only_successes=self.timeline.only_successes())
            self._view.evidence_revision = _revision(self._view.evidence)
        cached = self._view
        view = View(now=now, terms_revision=self._terms_revision, evidence_revision=cached.evidence_revision)
        view.only_successes = cached.only_successes
        if known.terms_revision != self._terms_revision:
            view.terms.CopyFrom(self._terms)
        if known.evidence_revision != cached.evidence_revision:
            view.evidence = cached.evidence
        return view

    def tick(self, now: float) -> None:
        if now - self._swept_at < SWEEP_EVERY_S:
            return
        self._swept_at = now
        self._forget([agent for agent, known in self.agents.items() if now - known.seen > SILENCE_S])
        self.changed.update(f"claims/{issuer}/{number}" for issuer, number in self._book.expire(now))
        if archived := self.timeline.age(now):
            self.changed.update(("past", "archive"), (f"bucket/{bucket}" for bucket in archived))

    def change_arms(self, change: ArmsChange) -> None:
        names = list(dict.fromkeys([*self.definition.arms, *change.add]))
        check_arms(names)
        number_of = {name: number for number, name in enumerate(names)}
        leaving = {number_of[name] if name in number_of else self.arm_named(name) for name in change.retire}
        retired = set(self.live.retired) - {number_of[name] for name in change.add} | leaving
        if len(retired) == len(names):
            raise ConflictError("that would retire every arm; add another first, or use `brigand stop`")
        if self.live.HasField("winner") and self.live.winner in retired:
            raise ConflictError("that would retire the winner; name another first with `brigand stop --winner`")
        min_share = change.min_share if change.HasField("min_share") else self.settings.min_share
        check_min_share(min_share, len(names) - len(retired))

        self.timeline.widen(len(names))
        self.definition.arms.extend(names[len(self.definition.arms) :])
        self.settings.min_share = min_share
        self.live.retired[:] = sorted(retired)
        self.changed.update(("definition", "live"))
        self._restate()

    def stop(self, winner: str | None, now: float) -> None:
        if winner is None and self.live.HasField("winner"):
            return
        arm = self.leader() if winner is None else self.arm_named(winner)
        if arm is None or (winner is None and self.timeline.only_successes()):
            raise ConflictError(f"the rewards of {self.definition.name} name no winner; give one with --winner")
        if arm in self.live.retired:
            raise ConflictError(f"{winner!r} is retired; bring it back first with `brigand arms add`")
        self.live.winner = arm
        self.changed.add("live")
        self._restate()
