"""The coordinator of live traffic: it counts each numbered delta and each token once, and shares what they show.

Invariant: the model holds, for each registration, just the deltas up to its `number`; and one reward for each bit that
is set in the deduplicator. All three are stored in the same commit.
"""

import hashlib
import math
from collections.abc import Iterable, Sequence

import numpy as np

from brigand.common.errors import ConflictError, InputError, StaleError
from brigand.common.live.deduplication import PAGE_BITS, SWEEP_EVERY_S, Page, RewardDeduplicator
from brigand.common.live.model import LiveModel
from brigand.common.live.tokens import REWARD_FIELDS, observed
from brigand.common.results import Result
from brigand.common.spec.definition import check_arms, check_min_share
from brigand.common.stats.evidence import Array, Evidence
from brigand.proto.control_pb2 import ArmsChange
from brigand.proto.experiment_pb2 import Definition, Settings
from brigand.proto.live_pb2 import Delta, Revisions, Terms, View
from brigand.proto.stored_live_pb2 import LiveAgent, LiveState, RewardedPage
from brigand.server.coordinators.base import Coordinator, Records
from brigand.server.coordinators.live_facts import CONNECTED_S, add_live_facts

# A registration is forgotten after this long in silence, or when there are too many and it has been silent longest.
SILENCE_S = 7 * 86_400
MOST_REGISTRATIONS = 50_000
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
        self._deduplicator = RewardDeduplicator(self.settings.reward_window)
        self.live_model = LiveModel(definition, records=records)
        for key, value in records.items():
            self._restore(key, value)
        self._swept_at = self._viewed_at = -math.inf
        self._server_keys: Sequence[bytes] = []
        self._restate()
        self.tick(now)

    def _restore(self, key: str, value: bytes) -> None:
        match key.split("/"):
            case "agent", agent:
                self.agents[int(agent)] = LiveAgent.FromString(value)
            case "claims", issuer, number:
                page = RewardedPage.FromString(value)
                self._deduplicator.pages[int(issuer), int(number)] = Page(bytearray(page.bits), page.latest_decision)

    def _record(self, key: str) -> bytes | None:
        match key.split("/"):
            case "agent", agent:
                return self.agents[int(agent)].SerializeToString() if int(agent) in self.agents else None
            case "claims", issuer, number:
                page = self._deduplicator.pages.get((int(issuer), int(number)))
                stored = page and RewardedPage(bits=bytes(page.bits), latest_decision=page.latest_decision)
                return stored.SerializeToString() if stored else None
        return self.live.SerializeToString()

    def take_changes(self) -> dict[str, bytes | None]:
        return super().take_changes() | self.live_model.take_changes()

    def _restate(self) -> None:
        """Work out what follows from the definition and the admin's changes."""
        winner, keys = self.live.winner if self.live.HasField("winner") else None, self.live.token_keys
        self.live_model.adopt(self.definition, self.live.retired, winner)
        self._terms = Terms(definition=self.definition, retired=self.live.retired, winner=winner)
        self._terms.token_keys.extend([*self._server_keys, *keys])
        self._terms_revision, self._view = _revision(self._terms.SerializeToString()), View()

    @property
    def state(self) -> str:
        return "stopped" if self.live.HasField("winner") else "running"

    @property
    def real(self) -> bool:
        return True

    @property
    def totals(self) -> Evidence:
        return self.live_model.totals

    @property
    def pulls(self) -> int:
        return self.live_model.pulls

    @property
    def evidence_version(self) -> int:
        # Under a reward window a click is news, though it adds no pull.
        return 0 if self.live_model.only_successes() else self.pulls + self.live_model.rewards

    def add_facts(self, facts: Result, now: float, *, details: bool) -> None:
        add_live_facts(facts, self, now, details)

    def agents_alive(self, now: float) -> list[bool]:
        return [now - agent.seen < CONNECTED_S for agent in self.agents.values()]

    def comparable(self) -> Evidence:
        return self.live_model.comparable()

    def usable(self) -> Array:
        usable = np.ones(len(self.definition.arms), bool)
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

    def count(self, agent_id: int, delta: Delta, now: float) -> None:
        """Take a delta, unless it is a repeat. One that could not be true raises InputError and changes nothing."""
        agent = self.agents.get(agent_id)
        if agent is None:
            raise StaleError("the server does not know this registration")
        if delta.number > agent.number:
            if delta.refused and not (set(delta.refused) <= REFUSALS and max(delta.refused.values()) < 2**40):
                raise InputError("the delta was refused: its refusals have an unknown reason or impossible count")
            if delta.tally:
                self.live_model.add(tally := self.live_model.decode(delta.tally), now)
                agent.decisions += tally.decisions
            for reason, count in delta.refused.items():
                self.live.refused[reason] += count
            agent.number = delta.number
            self.live.syncs += 1
            self.live.bytes += delta.ByteSize()
            self.changed.update(("live", f"agent/{agent_id}"))
        elif now // SWEEP_EVERY_S != agent.seen // SWEEP_EVERY_S:
            self.changed.add(f"agent/{agent_id}")
        agent.seen = now

    def redeem(self, rows: Iterable[bytes], now: float) -> None:
        """Take rewards by token: the first for each decision."""
        counted, pages, refused = [], set(), self.live.refused
        low, high, uids, arms = self.model.low, self.model.high, (0, self.definition.uid), self.live_model.slot_of_key
        for row in rows:
            if len(row) < REWARD_FIELDS.size:
                refused["invalid"] += 1
                continue
            _, _, uid, issuer, serial, arm, decided, probability, rewarded, value = REWARD_FIELDS.unpack_from(row)
            timely = 0 <= decided <= now + CLOCK_SLACK_S and rewarded >= 0
            if not (timely and low <= value <= high and 0 < probability <= 1 and arm in arms and uid in uids):
                refused["invalid"] += 1
            elif reason := self._deduplicator.refusal(issuer, serial, decided, rewarded, now):
                refused[reason] += 1
            else:
                counted.append(row)
                pages.add((issuer, serial // PAGE_BITS))
        self.changed.update(["live"], (f"claims/{issuer}/{number}" for issuer, number in pages))
        try:
            self.live_model.add(self.live_model.tally(observed(counted, arms)), now)
        except InputError:
            refused["invalid"] += len(counted)

    def view(self, known: Revisions, server_keys: Sequence[bytes], now: float) -> View:
        """What an agent that has the `known` revisions lacks."""
        if server_keys != self._server_keys:
            self._server_keys = server_keys
            self._restate()
        model, cached = self.live_model, self._view
        if not cached.model or model.news >= VIEW_GROWTH or (model.news and abs(now - self._viewed_at) >= VIEW_AGE_S):
            self._view = cached = View(model=model.view(now), only_successes=model.only_successes())
            cached.revisions.terms, cached.revisions.model = self._terms_revision, _revision(cached.model)
            self._viewed_at = now
        view = View(now=now, revisions=cached.revisions, only_successes=cached.only_successes)
        if known.terms != self._terms_revision:
            view.terms.CopyFrom(self._terms)
        if known != cached.revisions:
            view.model = cached.model
        return view

    def tick(self, now: float) -> None:
        if abs(now - self._swept_at) < SWEEP_EVERY_S:
            return
        self._swept_at = now
        self._forget([agent for agent, known in self.agents.items() if now - known.seen > SILENCE_S])
        self.changed.update(f"claims/{issuer}/{number}" for issuer, number in self._deduplicator.expire(now))
        self.live_model.tick(now)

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

        self.definition.arms.extend(names[len(self.definition.arms) :])
        self.settings.min_share = min_share
        self.live.retired[:] = sorted(retired)
        self.changed.update(("definition", "live"))
        self._restate()

    def stop(self, winner: str | None, now: float) -> None:
        if winner is None and self.live.HasField("winner"):
            return
        arm = self.live_model.winner_now(now) if winner is None else self.arm_named(winner)
        if arm is None:
            raise ConflictError(f"the rewards of {self.definition.name} name no winner; give one with --winner")
        if arm in self.live.retired:
            raise ConflictError(f"{winner!r} is retired; bring it back first with `brigand arms add`")
        self.live.winner = arm
        self.changed.add("live")
        self._restate()
