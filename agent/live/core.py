"""A live agent's deciding and learning. A state machine with no socket, thread or clock; the caller holds `lock`.

Invariant: each decision and reward is in exactly one of the pool, `unsent`, `token_rewards`, and what `SyncState` has
taken from those two. With no server, it goes from the pool to the model alone.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable

import numpy as np

from brigand.agent.live.batches import DecisionBatch, DecisionPool
from brigand.agent.live.decision import Issuer
from brigand.common.errors import UnavailableError
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.model import LiveModel
from brigand.common.live.observations import Policy
from brigand.common.live.tally import Tally
from brigand.common.live.tokens import HEADER, OUTCOME, KeyRing, TokenPayload, observed
from brigand.proto.live_pb2 import Terms

# A plain batch is large enough that fewer than one `choose` in a thousand has to draw one. Each is four times the last.
PLAIN_BATCH, FIRST_KEYED_BATCH, LARGEST_BATCH = 2_048, 16, 32_768
MAX_BATCHES = 1_024
MAX_UNCOLLECTED = 100_000
MAX_TOKEN_REWARDS = 100_000


class AgentCore:
    def __init__(self, terms: Terms, rng: np.random.Generator, *, has_server: bool) -> None:
        self.name, self.has_server, self.lock = terms.definition.name, has_server, threading.RLock()
        self.model, self.key_ring = LiveModel(terms.definition), KeyRing(terms.token_keys)
        self.deduplicator = RewardDeduplicator(terms.definition.settings.reward_window)
        # The server's clock less this machine's.
        self.clock_offset = 0.0
        self.only_successes = False
        self.restart(rng)
        self.adopt(terms)

    def restart(self, rng: np.random.Generator) -> None:
        """Take up an identity of its own, as a forked child must: all that was learned, and nothing to send."""
        self._rng, self.pool = rng, DecisionPool()
        self.renew_issuer()
        # The pool's batches may be used until `expires`, or until `_until_review` more decisions have been taken.
        self.expires = self._reviewed_at = 0.0
        self._until_review = 0
        self.refused: Counter[str] = Counter()
        self.unsent = Tally.EMPTY
        # Rewards by token travel singly, since only the server can tell which came first. By experiment, as rows.
        self.token_rewards: defaultdict[str, list[bytes]] = defaultdict(list)
        self.token_room = MAX_TOKEN_REWARDS
        # Those of them that the model is yet to learn from, and the sum of those that it has.
        self._unlearned: list[bytes] = []
        self.learned_by_token = Tally.EMPTY

    def renew_issuer(self) -> None:
        """From now on, the decisions that are open can be rewarded only by their tokens."""
        self.issuer = Issuer(self.name, self.model.definition.uid, self.key_ring, self.lock)

    def adopt(self, terms: Terms) -> None:
        """Follow these arms and settings. All that came before must have been collected."""
        definition = terms.definition
        if self.issuer.uid not in (0, definition.uid):
            # The experiment has been deleted and created again, and what is open or unsent belongs to the old one.
            self.unsent = self.learned_by_token = Tally.EMPTY
            self.renew_issuer()
        self.issuer.uid, self.expires = definition.uid, 0
        self.model.adopt(definition, terms.retired, terms.winner if terms.HasField("winner") else None)
        self.low, self.high = self.model.reward_model.low, self.model.reward_model.high
        self.window = definition.settings.reward_window

    def refill(self, key: Hashable, among: Iterable[str] | None, now: float) -> bool:
        """Make sure that the pool has a decision under this key. True if the policies were worked out again for it."""
        if not len(self.model.names):
            raise UnavailableError("the server has not been reached yet, so no arms are known; give the Agent arms=")
        pool, last = self.pool, self.pool.batches.get(key)
        if last and last.taken < last.size and now < self.expires:
            return False
        if last or len(pool.batches) >= MAX_BATCHES:
            self._close(key if last else next(iter(pool.batches)))
        outdated = (now >= self.expires or self._until_review <= 0) and self._review(now)
        if len(pool.closed) >= MAX_BATCHES or len(pool.rewards) >= MAX_UNCOLLECTED:
            self.collect(now)
        self._open(
            key, last.policy if last and not outdated else self.model.policy(among), 4 * last.size if last else 0
        )
        return outdated

    def _open(self, key: Hashable, policy: Policy, wanted: int) -> None:
        wanted = max(wanted, PLAIN_BATCH if key is None else FIRST_KEYED_BATCH)
        size = max(min(wanted, self._until_review, LARGEST_BATCH), 1)
        self.pool.open(key, DecisionBatch(policy, self.model.names, self.model.keys, size, self._rng))

    def _close(self, key: Hashable) -> None:
        self._until_review -= self.pool.close(key).taken

    def _review(self, now: float) -> bool:
        """Learn all there is. If that outdates the policies, withdraw their batches and return True."""
        self.collect(now)
        if outdated := self.model.refresh(now):
            for key in list(self.pool.batches):
                self._close(key)
        self.deduplicator.expire(now)
        self._reviewed_at, self._until_review = now, self.model.review_decisions
        self.expires = now + self.model.review_s
        return outdated

    def review_ahead(self, now: float) -> None:
        """Review, and draw the next plain batch, so that no `choose` has to."""
        last = self.pool.batches.get(None)
        if self._review(now) and last:
            self._open(None, self.model.policy(None), 2 * last.taken)

    def collect(self, now: float) -> None:
        """Move the decisions and rewards made so far to the model."""
        if observations := self.pool.collect(self._reviewed_at, now):
            self.model.add(tally := self.model.tally(observations), now)
            if self.has_server:
                self.unsent += tally
        if self._unlearned:
            rows, self._unlearned = self._unlearned, []
            self.model.add(tally := self.model.tally(observed(rows, self.model.slot_of_key)), now)
            if self.has_server:
                self.learned_by_token += tally

    def redeem(self, payload: TokenPayload, value: float, now: float) -> str | None:
        """Reward a decision that other processes may know of too. Returns the reason, if it is refused."""
        experiment, fields, conditions = payload
        _, spent, uid, issuer, serial, arm, decided = HEADER.unpack_from(fields)
        row = fields + OUTCOME.pack(now, value) + conditions
        if spent:
            return self.refuse("duplicate")
        if experiment == self.name:
            if reason := self.deduplicator.refusal(issuer, serial, decided, now, now):
                return self.refuse(reason)
            if arm in self.model.slot_of_key and uid in (0, self.issuer.uid):
                self._unlearned.append(row)
                if len(self._unlearned) >= MAX_UNCOLLECTED:
                    self.collect(now)
        elif not self.has_server:
            return self.refuse("invalid")
        if self.has_server:
            if self.token_room <= 0:
                return self.refuse("dropped")
            self.token_room -= 1
            self.token_rewards[experiment].append(row)
        return None

    def refuse(self, reason: str) -> str:
        self.refused[reason] += 1
        return reason
