"""A live agent's side of the conversation with the server. A state machine with no socket, thread or clock.

Call `update`, send what it gives, and pass the answer to `receive`; or, if none comes, call `update` again. The caller
holds the core's lock for each call, but not between them. Times are the machine's own.

Invariants:
1. flushed <= begun. All that was reported before update number `flushed` began is on the server's disk.
2. The outbox gets a new delta only when it has none, so its memory is bounded: newer evidence merges in the core.
3. After a view, the model holds the view and all of this agent's evidence that the view lacks.
"""

from collections import Counter

from brigand.agent.live.core import MAX_TOKEN_REWARDS, AgentCore
from brigand.agent.live.outbox import Outbox
from brigand.common.errors import BrigandError
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.tally import Tally
from brigand.proto.live_pb2 import Answer, RegisterRequest, Revisions, Update, View
from brigand.proto.stored_live_pb2 import OutboxState

TOKEN_REWARDS_PER_GROUP = 1_000
# Smaller differences between the clocks are the network's delay.
CLOCK_TOLERANCE_S = 1.0


class SyncState:
    def __init__(self, core: AgentCore, register: RegisterRequest) -> None:
        self._core, self.outbox = core, Outbox(OutboxState(register=register), core.refused)
        self.begun = self.flushed = 0
        self._known = Revisions()
        # The refusals that are in a delta already.
        self._told: Counter[str] = Counter()
        self._update, self._has_all = Update(), False

    def unsent_rewards(self) -> int:
        core = self._core
        return core.unsent.rewards + sum(map(len, core.token_rewards.values())) + self.outbox.rewards()

    def update(self, now: float) -> Update:
        core, outbox = self._core, self.outbox
        core.collect(now + core.clock_offset)
        self._pack_token_rewards()
        if fresh := outbox.registered and not outbox.state.deltas:
            self._pack_delta()
        self.begun += 1
        self._update = update = outbox.update()
        self._has_all = fresh and len(update.token_rewards) == len(outbox.state.token_rewards)
        update.known.CopyFrom(self._known)
        return update

    def _pack_token_rewards(self) -> None:
        core, groups = self._core, self.outbox.state.token_rewards
        for experiment, rows in core.token_rewards.items():
            for start in range(0, len(rows), TOKEN_REWARDS_PER_GROUP):
                groups.add(experiment=experiment, rows=rows[start : start + TOKEN_REWARDS_PER_GROUP])
        core.token_rewards.clear()
        core.learned_by_token = Tally.EMPTY

    def _pack_delta(self) -> None:
        core = self._core
        tally, unlisted = core.model.encode(core.unsent) if core.unsent else (b"", 0)
        core.refused += Counter(dropped=unlisted)
        if tally or core.refused != self._told:
            self.outbox.add_delta(tally, core.unsent.rewards - unlisted, core.refused - self._told)
        core.unsent, self._told = Tally.EMPTY, core.refused.copy()

    def receive(self, answer: Answer, now: float) -> BrigandError | None:
        """Take the answer to the latest update, and return its error."""
        self._core.token_room = min(
            self._core.token_room + sum(len(group.rows) for group in self._update.token_rewards), MAX_TOKEN_REWARDS
        )
        error = self.outbox.acknowledge(self._update, answer)
        if answer.HasField("view"):
            self._follow(answer.view, now)
        if self._has_all and not answer.status:
            self.flushed = self.begun
        return error

    def _follow(self, view: View, now: float) -> None:
        core = self._core
        if abs(view.now - now - core.clock_offset) > CLOCK_TOLERANCE_S:
            core.clock_offset, core.expires = view.now - now, 0
        now += core.clock_offset
        self._known, core.only_successes = view.revisions, view.only_successes
        if not view.model:
            return
        core.collect(now)
        if view.HasField("terms"):
            core.adopt(view.terms)
            core.key_ring.replace([*view.terms.token_keys, self.outbox.state.register.token_key])
        core.model.take_view(view.model, now)
        core.model.add(core.unsent + core.learned_by_token, now)
        core.deduplicator = RewardDeduplicator(core.window)  # The server remembers, so this need not grow.
        core.review_ahead(now)

    def farewell(self) -> Update | None:
        """The last update, if the server should be told that nothing more will come under this registration."""
        if not self.outbox.registered or self.outbox.state.deltas:
            return None
        update = Update(registration=self.outbox.state.registration, leave=True)
        self.outbox.state.ClearField("registration")
        return update
