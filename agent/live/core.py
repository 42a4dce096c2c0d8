"""A live agent's state machine: decks to draw from, rewards on their way to the learner, and an outbox.

No socket, thread or clock. Only `cards`, `cards_among` and `rewards` may be touched without the caller's lock.
"""

from collections import Counter
from collections.abc import Iterator

import numpy as np

from brigand.agent.live.batches import SLOTS_PER_TICK, DecisionBatch, PresampledDecision
from brigand.agent.live.learner import Learner
from brigand.agent.live.outbox import MOST_QUEUED_CLAIMS, Outbox
from brigand.common.errors import UnavailableError
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.timeline import TICK_S, Tally
from brigand.common.live.tokens import TokenPayload
from brigand.common.stats.evidence import Array, Evidence
from brigand.common.stats.packing import unpack_evidence
from brigand.proto.live_pb2 import Delta, View

# The chances are worked out again after this share more decisions, but not more often than once per so many arms.
REFRESH_GROWTH = 0.1
ARMS_PER_DECISION = 8
# Large enough that fewer than one `choose` in a thousand has to draw a deck.
USUAL_DECK, LARGEST_DECK = 2_048, 32_768
FIRST_AMONG_DECK = 16
MOST_AMONG_DECKS = 1_024
MOST_BUFFERED = 100_000

Among = tuple[str, ...] | None
NO_CARDS: Iterator[PresampledDecision] = iter(())


class AgentCore:
    def __init__(self, learner: Learner, rng: np.random.Generator, *, connected: bool) -> None:
        self.learner, self._rng = learner, rng
        self.refused: Counter[str] = Counter()
        self.outbox = Outbox(self.refused) if connected else None
        self.cards = NO_CARDS
        self.cards_among: dict[Among, Iterator[PresampledDecision]] = {}
        # The decks may be used until then, which is the end of their tick.
        self.expires = 0.0
        # A cell, then a reward, and so on.
        self.rewards: list[float] = []
        # The same for rewards by token, which are learned from here but sent singly.
        self._claimed: list[float] = []
        self._book = RewardDeduplicator(learner.definition.settings.reward_window)
        self._decks: dict[Among, DecisionBatch] = {}
        self._closed: list[DecisionBatch] = []
        self._until_refresh = 0
        self._revisions = Delta()

    def forked(self, rng: np.random.Generator) -> "AgentCore":
        """For a child process: all that was learned, and nothing that the parent will send."""
        child = AgentCore(self.learner, rng, connected=self.outbox is not None)
        child._book = self._book
        return child

    def refill(self, among: Among, now: float) -> bool:
        """Make sure that there is a card to take. True if the chances were worked out again for it."""
        if not len(self.learner.names):
            raise UnavailableError("the server has not been reached yet, so no arms are known; give the Agent arms=")
        spent = self._decks.get(among)
        if spent and spent.taken < spent.size and now < self.expires:
            return False
        if spent:
            self._close(among)
        elif len(self._decks) >= MOST_AMONG_DECKS:
            self._close(next(iter(self._decks)))
        due = now >= self.expires or self._until_refresh <= 0
        if due:
            self._withdraw(now)
        slots, shares = (spent.slots, spent.shares) if spent and not due else self.learner.shares(among)
        self._deal(among, slots, shares, 4 * spent.size if spent else 0, now)
        return due

    def _deal(self, among: Among, slots: Array, shares: Array, wanted: int, now: float) -> None:
        wanted = max(wanted, USUAL_DECK if among is None else FIRST_AMONG_DECK)
        size = max(min(wanted, self._until_refresh, LARGEST_DECK), 1)
        deck = self._decks[among] = DecisionBatch(self.learner.names, slots, shares, size, now, self._rng)
        if among is None:
            self.cards = deck.cards
        else:
            self.cards_among[among] = deck.cards

    def _close(self, among: Among) -> None:
        deck = self._decks.pop(among)
        self.cards_among.pop(among, None)
        deck.close()
        self._until_refresh -= deck.taken
        self._closed.append(deck)
        if len(self._closed) >= MOST_AMONG_DECKS or len(self.rewards) >= MOST_BUFFERED:
            self.collect((deck.tick + 1) * TICK_S - 1)

    def _withdraw(self, now: float) -> None:
        """Take all decks out of play, and learn all there is, so that the next have fresh chances."""
        for among in list(self._decks):
            self._close(among)
        self.collect(now)
        if now >= self.expires:
            self._book.expire(now)
        self.expires = (now // TICK_S + 1) * TICK_S
        learner = self.learner
        self._until_refresh = int(max(REFRESH_GROWTH * learner.seen, len(learner.names) / ARMS_PER_DECISION, 1))

    def collect(self, now: float) -> None:
        """Move the decisions and rewards made so far to the learner and the outbox."""
        arms = len(self.learner.names)
        tallies = _tallies(self.rewards, arms)
        for deck in (*self._closed, *self._decks.values()):
            if len(taken := deck.newly_taken()):
                tally = tallies.get(deck.tick) or tallies.setdefault(deck.tick, Tally.empty(arms))
                tally.decisions += np.bincount(taken, minlength=arms)
        self._closed = []
        for tick, tally in tallies.items():
            self.learner.add(tick, tally, now)
            if self.outbox:
                self.outbox.add(tick, tally)
        for tick, tally in _tallies(self._claimed, arms).items():
            self.learner.add(tick, tally, now)

    def claim(self, ticket: TokenPayload, reward: float, now: float) -> None:
        """Reward a decision that other processes may know of too."""
        definition = self.learner.definition
        if ticket.spent:
            return self.refuse("duplicate")
        if ticket.experiment == definition.name:
            if refusal := self._book.refusal(ticket.issuer, ticket.serial, ticket.decided, now, now):
                return self.refuse(refusal)
            self._learn_from(ticket, reward)
            if len(self._claimed) >= MOST_BUFFERED:
                self.collect(now)
        elif self.outbox is None:
            return self.refuse("invalid")
        if self.outbox and len(self.outbox.claims) >= MOST_QUEUED_CLAIMS:
            self.refuse("dropped")
        elif self.outbox:
            self.outbox.claims.append((ticket, now, reward))
        return None

    def _learn_from(self, ticket: TokenPayload, reward: float) -> None:
        slot = self.learner.slot_of_key.get(ticket.arm)
        if slot is not None and ticket.uid in (0, self.learner.definition.uid):
            self._claimed += (ticket.decided // TICK_S * SLOTS_PER_TICK + slot, reward)

    def refuse(self, reason: str, count: int = 1) -> None:
        if count:
            self.refused[reason] += count

    def next_delta(self, now: float) -> Delta:
        assert self.outbox
        self.collect(now)
        delta = self.outbox.next_delta(self.learner.keys, self.learner.listed)
        delta.MergeFrom(self._revisions)
        return delta

    def take_view(self, view: View, now: float) -> None:
        """Follow the server, which has everything but what is behind the delta in flight, and the claims."""
        assert self.outbox
        self._revisions = Delta(terms_revision=view.terms_revision, evidence_revision=view.evidence_revision)
        if not view.HasField("terms") and not view.evidence:
            return
        self.collect(now)
        if view.HasField("terms"):
            self.learner.adopt(view.terms)
        if view.evidence:
            self.learner.take_view(unpack_evidence(view.evidence), now)
            self._book = RewardDeduplicator(self.learner.definition.settings.reward_window)
            for tick, tally in self.outbox.tallies.items():
                self.learner.add(tick, tally, now)
            # Under a window those decisions count as 0, so without their clicks the busiest arm would look the worst.
            for ticket, _, reward in self.outbox.claims:
                if ticket.experiment == self.learner.definition.name:
                    self._learn_from(ticket, reward)
            self.collect(now)
        # The old deck stays in play while the new chances are worked out, so that no `choose` waits for them.
        in_play = self._decks.get(None)
        fresh = self.learner.shares(None) if in_play else None
        self._withdraw(now)
        if in_play and fresh:
            self._deal(None, *fresh, 2 * in_play.taken, now)


def _tallies(buffer: list[float], arms: int) -> dict[int, Tally]:
    """Empty a buffer, to which other threads may be appending, into a tally for each tick."""
    if not buffer:
        return {}
    taken = buffer[:]
    del buffer[: len(taken)]
    cells, rewards = np.fromiter(taken, float, len(taken)).reshape(-1, 2).T
    ticks, slots = np.divmod(cells.astype(np.int64), SLOTS_PER_TICK)
    tallies = {}
    for tick in {int(ticks[0])} if ticks.min() == ticks.max() else set(ticks.tolist()):
        chosen = ticks == tick
        tallies[tick] = Tally(np.zeros(arms), Evidence.of_rewards(slots[chosen], rewards[chosen], arms))
    return tallies
