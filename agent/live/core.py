"""A live agent's deciding and learning. A state machine with no socket, thread or clock; the caller holds `lock`.

Invariant: each decision and reward is in exactly one of the sampler, `unsent`, `token_rewards`, `unverified`, and what
has been taken from the last three to be sent or saved.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np

from brigand.agent.live.arm_values import ArmValues
from brigand.agent.live.batches import PresampledDecision
from brigand.agent.live.decision import Decision, TokenIssuer
from brigand.agent.live.sampler import MAX_POLICIES, Among, Sampler
from brigand.common.errors import ConflictError, UnavailableError
from brigand.common.live.context.live_model import ContextualModel
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.tally import Tally
from brigand.common.live.tokens import HEADER, OUTCOME, PROBABILITY, KeyRing, TokenPayload, experiment_of, observed
from brigand.proto.live_pb2 import Terms
from brigand.proto.stored_live_pb2 import UnverifiedReward

MAX_UNCOLLECTED, MAX_TOKEN_REWARDS, MAX_UNVERIFIED_CHARS = 100_000, 100_000, 2**24


class AgentCore:
    def __init__(
        self, terms: Terms, arms: ArmValues, rng: np.random.Generator, records: Mapping[str, bytes] = {}
    ) -> None:
        definition = terms.definition
        self.name, self.arms, self.lock = definition.name, arms, threading.RLock()
        self.model, self.key_ring = ContextualModel(definition, records=records), KeyRing(self.name)
        self.deduplicator = RewardDeduplicator(definition.settings.reward_window)
        self.deduplicator.restore(records)
        # Whether what it sees goes to a server, and whether it goes there or to a folder.
        self.has_server = self.shares = False
        # With a log: called with the experiment, issuer, serial, time and value of each reward by token that is taken.
        self.log_reward: Callable[[str, int, int, float, float], None] | None = None
        # The server's clock less this machine's.
        self.clock_offset = 0.0
        self.only_successes = False
        # While it is stopped nothing is drawn ahead, so that the next `choose` has to ask.
        self.stopped = False
        # Set whenever a decision has had to wait for new policies.
        self.has_news = False
        self.restart(rng)
        self.adopt(terms)
        self.key_ring.replace(terms.token_keys, self.deduplicator.lifetime)

    def restart(self, rng: np.random.Generator) -> None:
        """Take up an identity of its own, as a forked child must: all that was learned, and nothing to send."""
        self.sampler = Sampler(self.model, self.arms, rng)
        self.renew_issuer()
        self.refused: Counter[str] = Counter()
        self.unsent = Tally.EMPTY
        # Rewards by token travel singly, since only the server can tell which came first. By experiment, as rows.
        self.token_rewards: defaultdict[str, list[bytes]] = defaultdict(list)
        self.unverified: list[UnverifiedReward] = []
        self.token_room, self.unverified_room = MAX_TOKEN_REWARDS, MAX_UNVERIFIED_CHARS
        # The token rewards that the model is yet to learn from, and the sum of those that it has.
        self._unlearned: list[bytes] = []
        self.learned_by_token = Tally.EMPTY

    def renew_issuer(self) -> None:
        """From now on, the decisions that are open can be rewarded only by their tokens."""
        self.issuer = TokenIssuer(self.name, self.model.definition.uid, self.key_ring, self.lock)
        self.issuer.numbered = self.log_reward is not None

    def adopt(self, terms: Terms) -> None:
        """Follow these arms and settings. All that came before must have been collected."""
        definition, model, replaced = terms.definition, self.model, self.issuer.uid not in (0, terms.definition.uid)
        self.sampler.withdraw()
        winner = terms.winner if terms.HasField("winner") else None
        unusable = sorted({*terms.retired, *self.arms.left_out(terms)})
        has_arms = len(unusable) < len(definition.arms)
        model.lacks_arms = len(unusable) > len(terms.retired)
        model.adopt(definition, unusable if has_arms else terms.retired, winner)
        self.arms.follow(model.names, definition.arms[:])
        self.active = dict.fromkeys(model.arms if has_arms else ())
        self._eligible: dict[Among, tuple[str, ...]] = {}
        self.low, self.high = model.reward_model.low, model.reward_model.high
        self.window, self.terms = definition.settings.reward_window, terms
        if replaced:
            # The experiment has been deleted and created again, and what is open or unsent belongs to the old one.
            self.renew_issuer()
            self.sampler.take(0)
            self.unsent = self.learned_by_token = Tally.EMPTY
        self.issuer.uid = definition.uid

    def draw(self, key: Hashable, among: Among, context: Any, now: float) -> PresampledDecision:
        """A decision for which no batch is ready. `key` stands for `among` and the context."""
        if not self.active:
            if not self.model.definition.arms:
                raise UnavailableError("no arms are known until the server has been reached; give the Agent arms=")
            raise ConflictError("all of this Agent's arms are retired; give it others, or `brigand arms add` one")
        sampler = self.sampler
        if sampler.is_due(key, now):
            self.collect(now)
            self.has_news |= sampler.review(now)
        elif sampler.uncollected >= MAX_UNCOLLECTED:
            self.collect(now)
        return sampler.draw(key, among, context, now)

    def review(self, now: float) -> bool:
        """Review between decisions. True if that brings new policies."""
        self.collect(now)
        return bool(self.active) and not self.stopped and self.sampler.review(now)

    def eligible(self, among: Among) -> tuple[str, ...]:
        """The names of the arms that a decision is drawn from."""
        if (names := self._eligible.get(among)) is None:
            if len(self._eligible) >= MAX_POLICIES:
                self._eligible = {}
            listed = self.active if among is None else dict.fromkeys(self.arms.names(among))
            names = self._eligible[among] = tuple(name for name in listed if name in self.active)
        return names

    def recall(self, token: Any, among: Among, now: float) -> Decision | None:
        """The decision of a token, if it can still be rewarded and its arm could still be chosen."""
        payload, model = self.key_ring.read(token, now), self.model
        if payload is None or payload[0] != self.name:
            return None
        _, _, uid, _, _, arm, decided = HEADER.unpack_from(payload[1])
        slot = model.slot_of_key.get(arm)
        if slot is None or uid not in (0, self.issuer.uid) or now - decided > self.deduplicator.lifetime:
            return None
        eligible = self.active if among is None else self.eligible(among)
        winner = None if model.winner is None else model.definition.arms[model.winner]
        if model.names[slot] not in eligible or (winner in eligible and winner != model.names[slot]):
            return None
        return Decision.of_token(token, self.arms.by_slot[slot], *PROBABILITY.unpack_from(payload[1], HEADER.size))

    def collect(self, now: float) -> None:
        """Move the decisions and rewards made so far to the model."""
        if observations := self.sampler.take(now):
            self.model.add(tally := self.model.tally(observations), now)
            if self.shares:
                self.unsent += tally
        if self._unlearned:
            self.deduplicator.expire(now)
            rows, self._unlearned = self._unlearned, []
            self.model.add(tally := self.model.tally(observed(rows, self.model.slot_of_key)), now)
            if self.shares:
                self.learned_by_token += tally

    def redeem(self, payload: TokenPayload, value: float, now: float) -> str | None:
        """Reward a decision that other processes may know of too. Returns the reason, if it is refused."""
        experiment, fields, conditions = payload
        _, spent, uid, issuer, serial, arm, decided = HEADER.unpack_from(fields)
        if spent:
            return self.refuse("duplicate")
        if self.token_room <= 0:  # Before its decision is marked as rewarded, so that it can be sent again.
            return self.refuse("dropped")
        row = fields + OUTCOME.pack(now, value) + conditions
        if experiment == self.name:
            if reason := self.deduplicator.refusal(issuer, serial, decided, now, now):
                return self.refuse(reason)
            if (uid == self.issuer.uid or not uid) and arm in self.model.slot_of_key:
                self._unlearned.append(row)
                if len(self._unlearned) >= MAX_UNCOLLECTED:
                    self.collect(now)
        elif not self.has_server:
            return self.refuse("invalid")
        if self.has_server:
            self.token_room -= 1
            self.token_rewards[experiment].append(row)
        if self.log_reward:
            self.log_reward(experiment, issuer, serial, now, value)
        return None

    def hold(self, token: Any, value: float, now: float) -> str | None:
        """Keep a reward whose token no known key has signed, until the server has said which keys there are."""
        if not (self.has_server and experiment_of(token) and len(token) <= self.unverified_room):
            return self.refuse("invalid")
        self.unverified_room -= len(token)
        self.unverified.append(UnverifiedReward(token=token, rewarded=now, value=value))
        return None

    def verify(self, reward: UnverifiedReward) -> tuple[str, bytes] | None:
        """Judge a reward that was held, by the keys that have come since. Returns its experiment and row, if good."""
        with self.lock:
            if payload := self.key_ring.read(reward.token, reward.rewarded):
                experiment, fields, conditions = payload
                _, spent, _, issuer, serial, _, _ = HEADER.unpack_from(fields)
                if not spent:
                    if self.log_reward:
                        self.log_reward(experiment, issuer, serial, reward.rewarded, reward.value)
                    return experiment, fields + OUTCOME.pack(reward.rewarded, reward.value) + conditions
            self.refuse("duplicate" if payload else "invalid")
            return None

    def refuse(self, reason: str) -> str:
        self.refused[reason] += 1
        return reason
