"""The coordinator of live traffic: it counts each numbered delta and each token once, and shares what they show.

Invariant: the model holds, for each registration, just the deltas up to its `number`; and one reward for each bit that
is set in the deduplicator. All three are stored in the same commit.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from brigand.common.errors import BrigandError, ConflictError, InputError, StaleError
from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.deduplication import PAGE_BITS, SWEEP_EVERY_S, PageKey, RewardDeduplicator
from brigand.common.live.terms import check_agrees, fleet_facts, new_arms
from brigand.common.live.tokens import REWARD_FIELDS, observed
from brigand.common.live.view_diffs import ViewHistory, revision_of
from brigand.common.results import AgentRow, Result
from brigand.common.results_builder import Estimates
from brigand.common.spec.definition import check_arms, check_min_share
from brigand.common.spec.tables.text import normalize_name
from brigand.common.stats.evidence import Array, Evidence
from brigand.proto.control_pb2 import ArmsChange
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import Delta, RegisterRequest, Revisions, SigningKey, Terms, View
from brigand.proto.stored_live_pb2 import LiveAgent, LiveState
from brigand.server.coordinators.base import Coordinator, Records

# A registration is forgotten after this long in silence, or when there are too many and it has been silent longest.
SILENCE_S = 7 * 86_400
# An agent that has synced within this long counts as connected.
CONNECTED_S = 10
HEALTH = {True: "alive", False: "silent"}
MOST_REGISTRATIONS = 50_000
MOST_TOKEN_KEYS, LONGEST_TOKEN_KEY = 100, 32
# Agents get a new view of the evidence once it has grown by this share, or the last view is this old. With very
# many arms a view takes long to make, so it is kept for a second for each so many of them.
VIEW_GROWTH, VIEW_AGE_S, ARMS_PER_SECOND = 0.01, 0.5, 50_000
REFUSALS = frozenset({"duplicate", "expired", "invalid", "dropped"})
# Agents' clocks follow the server's, so a decision from further in the future than this was never made.
CLOCK_SLACK_S = 86_400


class LiveCoordinator(Coordinator):
    SERVES = "serves live traffic through brigand.Agent"
    CREATED_BY = "for live traffic, create an experiment with --algorithm pooled and no --agents, --horizon or --budget"

    def __init__(self, definition: Definition, records: Records, now: float) -> None:
        super().__init__(definition, records)
        self.live = LiveState.FromString(records.get("live", b""))
        if not records and not definition.request:  # An Agent is creating it.
            self.live.from_agents.extend(range(len(definition.arms)))
            self.changed.add("live")
        agents = {key.removeprefix("agent/"): value for key, value in records.items() if key.startswith("agent/")}
        self.agents = {int(agent): LiveAgent.FromString(record) for agent, record in agents.items()}
        self._deduplicator = RewardDeduplicator(self.settings.reward_window, self.live.forgotten_until)
        self._deduplicator.restore(records)
        self._changed_pages: set[PageKey] = set()
        self.live_model, self._views = ContextualModel(definition, records=records), ViewHistory()
        self._swept_at = self._viewed_at = -math.inf
        self._server_keys: Sequence[SigningKey] = []
        self._restate()
        self.tick(now)

    def _record(self, key: str) -> bytes | None:
        if key == "live":
            return self.live.SerializeToString()
        agent = self.agents.get(int(key.removeprefix("agent/")))
        return agent.SerializeToString() if agent else None

    def take_changes(self) -> dict[str, bytes | None]:
        pages, self._changed_pages = self._deduplicator.records(self._changed_pages), set()
        changes = super().take_changes() | {key: record or None for key, record in pages.items()}
        return {**changes, **self.live_model.take_changes()}

    def _restate(self) -> None:
        """Work out what follows from the definition and the admin's changes."""
        live, winner = self.live, self.live.winner if self.live.HasField("winner") else None
        self.live_model.adopt(self.definition, live.retired, winner)
        self.terms = Terms(
            definition=self.definition, retired=live.retired, winner=winner, from_agents=live.from_agents
        )
        self.terms.token_keys.extend([*self._server_keys, *(SigningKey(secret=key) for key in live.token_keys)])
        self._terms_revision = revision_of(self.terms.SerializeToString())
        self._view: View | None = None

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
        alive, own = self.agents_alive(now), self.live_model.facts(now, details=details)
        facts.notes.extend(own.pop("notes"))
        facts |= fleet_facts(self.terms, self.live.refused, sum(alive)) | own
        facts |= {"messages": self.live.syncs, "bytes": self.live.bytes}
        if details:
            facts |= {"round_table": [], "eliminated": []}
            facts["agent_table"] = [
                AgentRow(agent=number, label=agent.label, health=HEALTH[heard], pulls=agent.decisions, arms=[])
                for number, (agent, heard) in enumerate(zip(self.agents.values(), alive, strict=True))
            ]

    def estimator(self) -> Callable[[], Estimates | None]:
        return self.live_model.estimator()

    def agents_alive(self, now: float) -> list[bool]:
        return [now - agent.seen < CONNECTED_S for agent in self.agents.values()]

    def comparable(self) -> Evidence:
        return self.live_model.comparable()

    def usable(self) -> Array:
        usable = np.ones(len(self.definition.arms), bool)
        usable[self.live.retired[:]] = False
        return usable

    def register(self, agent: int, request: RegisterRequest, now: float) -> None:
        check_agrees(self.definition, request.seed.settings)
        known, key = len(self.definition.arms), request.token_key
        if new := new_arms(self.definition, request.seed.arms):
            check_arms([*self.definition.arms, *new])
            self.definition.arms.extend(new)
            self.live.from_agents.extend(range(known, known + len(new)))
            self.changed.add("definition")
        # Every agent must accept the tokens of one that started before there was a join URL.
        if new_key := 0 < len(key) <= LONGEST_TOKEN_KEY and key not in self.live.token_keys:
            self.live.token_keys[:] = [key, *self.live.token_keys][:MOST_TOKEN_KEYS]
        if new or new_key:
            self.changed.add("live")
            self._restate()
        if len(self.agents) >= MOST_REGISTRATIONS:
            self._forget(sorted(self.agents, key=lambda known: self.agents[known].seen)[: MOST_REGISTRATIONS // 10])
        self.agents[agent] = LiveAgent(seen=now, label=request.label[:100])
        self.changed.add(f"agent/{agent}")

    def leave(self, agent: int) -> None:
        self._forget(self.agents.keys() & {agent})

    def _forget(self, agents: Iterable[int]) -> None:
        for agent in agents:
            del self.agents[agent]
            self.changed.add(f"agent/{agent}")

    def count(self, deltas: Sequence[tuple[int, Delta]], now: float) -> list[BrigandError | None]:
        """Take each agent's delta, unless it is a repeat. Returns the faults. A delta with one changes nothing."""
        if len({agent for agent, _ in deltas}) == len(deltas):
            try:
                self._count_all(deltas, now)
            except (InputError, StaleError) as fault:
                if len(deltas) == 1:
                    return [fault]
            else:
                return [None] * len(deltas)
        half = len(deltas) // 2
        return self.count(deltas[:half], now) + self.count(deltas[half:], now)

    def _count_all(self, deltas: Sequence[tuple[int, Delta]], now: float) -> None:
        """All or none. No agent comes twice."""
        if not all(agent in self.agents for agent, _ in deltas):
            raise StaleError("the server does not know this registration")
        new = {agent: delta for agent, delta in deltas if delta.number > self.agents[agent].number}
        refusals = [refusal for delta in new.values() if delta.refused for refusal in delta.refused.items()]
        if not all(reason in REFUSALS and count < 2**40 for reason, count in refusals):
            raise InputError("the delta was refused: its refusals have an unknown reason or impossible count")
        if tallies := {agent: tally for agent, delta in new.items() if (tally := delta.tally)}:
            for agent, decisions in zip(tallies, self.live_model.add_deltas(tallies, now), strict=True):
                self.agents[agent].decisions += decisions
        for reason, count in refusals:
            self.live.refused[reason] += count
        if new:
            self.live.syncs += len(new)
            self.live.bytes += sum(delta.ByteSize() for delta in new.values())
            self.changed.add("live")
        for agent, delta in deltas:
            known = self.agents[agent]
            if agent in new or now // SWEEP_EVERY_S != known.seen // SWEEP_EVERY_S:
                self.changed.add(f"agent/{agent}")
            known.number, known.seen = max(known.number, delta.number), now

    def redeem(self, rows: Iterable[bytes], now: float, sender: int = 0) -> None:
        """Take rewards by token: the first for each decision."""
        counted, pages, refused = [], self._changed_pages, self.live.refused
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
        self.changed.add("live")
        try:
            self.live_model.add(self.live_model.tally(observed(counted, arms)), now, sender)
        except InputError:
            refused["invalid"] += len(counted)

    def view(self, known: Revisions, server_keys: Sequence[SigningKey], now: float, view: View, agent: int = 0) -> None:
        """Fill `view` with what an agent that has the `known` revisions lacks."""
        if server_keys is not self._server_keys:
            self._server_keys = server_keys
            self._restate()
        model, views, cached = self.live_model, self._views, self._view
        aged = abs(now - self._viewed_at) >= max(VIEW_AGE_S, len(model.names) / ARMS_PER_SECOND)
        if not cached or model.news >= VIEW_GROWTH or (model.news and aged):
            views.publish(model.view(now))
            revisions, self._viewed_at = Revisions(terms=self._terms_revision, model=views.revision), now
            self._view = cached = View(revisions=revisions, only_successes=model.only_successes())
        view.CopyFrom(cached)
        view.now, view.lacks_update, view.alone = now, model.news > 0, len(self.agents) == 1
        if means := model.machines.means_of(agent):
            view.machine_means.extend(means)
        if known.terms != self._terms_revision:
            view.terms.CopyFrom(self.terms)
        if view.HasField("terms") or known.model != views.revision:
            view.patch.CopyFrom(views.patch_since(known.model))

    def tick(self, now: float) -> None:
        self.live_model.tick(now)
        if abs(now - self._swept_at) < SWEEP_EVERY_S:
            return
        self._swept_at = now
        self._forget([agent for agent, known in self.agents.items() if now - known.seen > SILENCE_S])
        if forgotten := self._deduplicator.expire(now):
            self._changed_pages.update(forgotten)
            self.live.forgotten_until = self._deduplicator.forgotten_until
            self.changed.add("live")

    def arm_named(self, name: str) -> int:
        """In any Unicode form."""
        forms = list(map(normalize_name, self.definition.arms))
        exact = name in self.definition.arms or normalize_name(name) not in forms
        return super().arm_named(name) if exact else forms.index(normalize_name(name))

    def change_arms(self, change: ArmsChange) -> None:
        names = [*self.definition.arms, *new_arms(self.definition, change.add)]
        check_arms(names)
        number_of = {form(name): number for form in (normalize_name, str) for number, name in enumerate(names)}
        added, leaving = (
            {number_of[name] if name in number_of else self.arm_named(name) for name in listed}
            for listed in (change.add, change.retire)
        )
        retired = set(self.live.retired) - added | leaving
        if len(retired) == len(names):
            raise ConflictError("that would retire every arm; add another first, or use `brigand stop`")
        if self.live.HasField("winner") and self.live.winner in retired:
            raise ConflictError("that would retire the winner; name another first with `brigand stop --winner`")
        min_share = change.min_share if change.HasField("min_share") else self.settings.min_share
        if change.add or change.HasField("min_share"):
            check_min_share(min_share, len(names) - len(retired))

        self.definition.arms.extend(names[len(self.definition.arms) :])
        self.settings.min_share = min_share
        if change.resume:
            self.live.ClearField("winner")
        self.live.retired[:] = sorted(retired)
        self.live.from_agents[:] = [arm for arm in self.live.from_agents if arm not in added]
        self.changed.update(("definition", "live"))
        self._restate()

    def stop(self, winner: str | None, now: float) -> None:
        if winner is None and self.live.HasField("winner"):
            return
        arm = self.live_model.winner_now(now) if winner is None else self.arm_named(winner)
        if arm is None:
            raise ConflictError(f"{self.definition.name} has no clear winner yet; name one with --winner")
        if arm in self.live.retired:
            raise ConflictError(f"{winner!r} is retired; bring it back first with `brigand arms add`")
        self.live.winner = arm
        self.changed.add("live")
        self._restate()
