"""A live agent's side of the conversation with the server. A state machine with no socket, thread or clock.

Call `update`, send what it gives, and pass the answer to `receive`; or, if none comes, call `update` again. The caller
holds the core's lock for each call, but not between them. Times are the machine's own.

Invariants:
1. flushed <= answered <= begun. All that was reported before update number `flushed` began is on the server's disk, or
   was handed over. Update number `answered` was the latest to bring a view, and so the server's token keys.
2. The outbox gets a new delta only when it has none, so its memory is bounded: newer evidence merges in the core.
3. After a view, the model holds the view and all of this agent's evidence that the view lacks.
"""

from collections import Counter

from brigand.agent.live.core import MAX_TOKEN_REWARDS, MAX_UNVERIFIED_CHARS, AgentCore
from brigand.agent.live.sync.outbox import Outbox
from brigand.common.errors import BrigandError
from brigand.common.live.deduplication import RewardDeduplicator
from brigand.common.live.tally import Tally
from brigand.common.live.terms import check_agrees, with_arms
from brigand.common.live.view_diffs import patched
from brigand.proto.live_pb2 import Answer, RegisterRequest, SigningKey, Update, View
from brigand.proto.stored_live_pb2 import OutboxState

# Smaller differences between the clocks are the network's delay.
CLOCK_TOLERANCE_S = 1.0


class SyncStateMachine:
    def __init__(self, core: AgentCore, register: RegisterRequest) -> None:
        self._core, self.outbox = core, Outbox(OutboxState(register=register), core.refused)
        self.begun = self.answered = self.flushed = 0
        # The latest view, whole.
        self.view = View()
        # The refusals that are in a delta already, and the evidence that is in the outbox.
        self._told: Counter[str] = Counter()
        self._in_outbox = Tally.EMPTY
        # The update under way, and what `flushed` will be once it is answered.
        self._update: Update | None = None
        self._would_flush = 0

    def unsent_rewards(self) -> int:
        core = self._core
        return core.unsent.rewards + sum(map(len, core.token_rewards.values())) + self.outbox.rewards()

    def unverified_rewards(self) -> int:
        return len(self._core.unverified) + len(self.outbox.state.unverified)

    def update(self, now: float) -> Update:
        outbox = self.outbox
        self._pack(now, delta=(fresh := outbox.registered and not outbox.state.deltas))
        self.begun += 1
        self._update = update = outbox.update()
        update.known.CopyFrom(self.view.revisions)
        self._would_flush = self.flushed
        if fresh and len(update.token_rewards) == len(outbox.state.token_rewards):
            self._would_flush = self.answered if outbox.state.unverified else self.begun
        return update

    def _pack(self, now: float, *, delta: bool) -> None:
        """Move token rewards from the core to the outbox and, with `delta`, all else."""
        core, outbox = self._core, self.outbox
        core.collect(now + core.clock_offset)
        outbox.add_token_rewards(core.token_rewards)
        outbox.state.unverified.extend(core.unverified)
        core.token_rewards.clear()
        if core.learned_by_token:
            self._in_outbox += core.learned_by_token
        core.unverified, core.learned_by_token = [], Tally.EMPTY
        if not (delta and (core.unsent or core.refused != self._told)):
            return
        tally, unlisted = core.model.encode(core.unsent) if core.unsent else (b"", 0)
        core.refused += Counter(dropped=unlisted)
        outbox.add_delta(tally, core.unsent.rewards - unlisted, core.refused - self._told)
        outbox.state.experiment = outbox.state.experiment or core.issuer.uid
        self._in_outbox += core.unsent
        core.unsent, self._told = Tally.EMPTY, core.refused.copy()

    def receive(self, answer: Answer, now: float) -> BrigandError | None:
        """Take the answer to the latest update, and return its error."""
        if self._update is None:
            return None
        error = self.outbox.acknowledge(self._update, answer)
        if answer.HasField("view"):
            self._follow(answer.view, now)
            self.answered = self.begun
        if answer.HasField("view") or error:  # After an error no better keys will come.
            self.outbox.verify(self._core.verify)
        if not self.outbox.state.deltas:
            self._in_outbox = Tally.EMPTY
        if not answer.status:
            self.flushed = self._would_flush
        self._count_room()
        return error

    def _count_room(self) -> None:
        core, state = self._core, self.outbox.state
        waiting = [*core.token_rewards.values(), *(group.rows for group in state.token_rewards)]
        core.token_room = MAX_TOKEN_REWARDS - sum(map(len, waiting))
        core.unverified_room = MAX_UNVERIFIED_CHARS - sum(
            len(each.token) for each in (*core.unverified, *state.unverified)
        )

    def _follow(self, view: View, now: float) -> None:
        core, whole = self._core, self.view
        if abs(view.now - now - core.clock_offset) > CLOCK_TOLERANCE_S:
            core.clock_offset, core.sampler.expires = view.now - now, 0
        now += core.clock_offset
        core.only_successes, whole.now, whole.alone = view.only_successes, view.now, view.alone
        core.model.machine_means = view.machine_means[:]
        if not view.HasField("patch"):
            return
        core.collect(now)
        uid = core.issuer.uid
        whole.model = patched(whole.model, view.patch)
        whole.revisions.CopyFrom(view.revisions)
        if view.HasField("terms"):
            core.adopt(view.terms)
        core.deduplicator = RewardDeduplicator(core.window)  # The server remembers, so this need not grow.
        if view.HasField("terms"):
            own_key = SigningKey(secret=self.outbox.state.register.token_key)
            core.key_ring.replace([*view.terms.token_keys, own_key], core.deduplicator.lifetime)
        core.model.take_view(whole.model, now)
        lacking = self._in_outbox if view.lacks_update and uid in (0, core.issuer.uid) else Tally.EMPTY
        for tally in filter(None, (lacking, core.unsent, core.learned_by_token)):
            core.model.add(tally, now)
        core.review(now)

    def resume(self, saved: View, heard_on: float, now: float) -> None:
        """Start from a view that an earlier Agent heard at that time, with this one's arms added."""
        core, seed = self._core, self.outbox.state.register.seed
        check_agrees(saved.terms.definition, seed.settings)
        core.clock_offset = saved.now - heard_on if abs(saved.now - heard_on) > CLOCK_TOLERANCE_S else 0
        core.adopt(saved.terms)
        core.model.take_view(saved.model, now + core.clock_offset)
        if (terms := with_arms(saved.terms, seed.arms)) is not saved.terms:
            core.adopt(terms)
        core.deduplicator = RewardDeduplicator(core.window)

    def holds_anything(self, now: float) -> bool:
        self._pack(now, delta=False)
        return bool(self._core.unsent or not self.outbox.empty)

    def hand_over(self, now: float) -> OutboxState | None:
        """All that is not yet on the server's disk, if any, for another to deliver. It starts again with nothing."""
        self._pack(now, delta=True)
        if self.outbox.empty:
            return None
        state = self.outbox.state
        self.outbox = Outbox(OutboxState(register=state.register), self._core.refused)
        self._update, self._in_outbox = None, Tally.EMPTY
        self._count_room()
        return state

    def take_back(self, state: OutboxState) -> None:
        """Undo `hand_over`, with the lock held ever since."""
        self.outbox = Outbox(state, self._core.refused)
        self._count_room()
