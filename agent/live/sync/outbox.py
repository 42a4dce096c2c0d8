"""Delivery to the server, once, of what a live agent has seen. A state machine with no socket, thread or clock.

Call `update`, send what it gives, and pass the answer to `acknowledge`; or, if none comes, call `update` again.

Invariants:
1. Only the first delta is ever sent, and it keeps its number and content until it is answered. The server counts a
   number once under each registration, so repeating it is harmless.
2. A delta that may have been counted under one registration is never sent under another: it is dropped, and counted as
   dropped. It may have been unless its only attempt was answered.
3. A token reward stays until it is answered. The server counts one reward for each decision, so it may be repeated.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from brigand.common.errors import BrigandError, InputError, NotFoundError, StaleError
from brigand.common.rpc.status import error_for
from brigand.proto.live_pb2 import Answer, Update
from brigand.proto.stored_live_pb2 import OutboxState, UnverifiedReward

TOKEN_REWARDS_PER_GROUP, TOKEN_BYTES_PER_UPDATE = 1_000, 2**20

# As AgentCore.verify.
Judge = Callable[[UnverifiedReward], tuple[str, bytes] | None]


class Outbox:
    """`refused` counts, by reason, the rewards that it has to give up."""

    def __init__(self, state: OutboxState, refused: Counter[str]) -> None:
        self.state, self._refused = state, refused

    @property
    def registered(self) -> bool:
        return self.state.HasField("registration")

    @property
    def empty(self) -> bool:
        return not (self.state.deltas or self.state.token_rewards or self.state.unverified)

    def rewards(self) -> int:
        by_token = sum(len(group.rows) for group in self.state.token_rewards)
        return by_token + sum(delta.rewards for delta in self.state.deltas)

    def add_delta(self, tally: bytes, rewards: int, refused: Counter[str]) -> None:
        self.state.last_number += 1
        self.state.deltas.add(number=self.state.last_number, tally=tally, rewards=rewards, refused=refused)

    def add_token_rewards(self, rows_by_experiment: Mapping[str, list[bytes]]) -> None:
        for experiment, rows in rows_by_experiment.items():
            for start in range(0, len(rows), TOKEN_REWARDS_PER_GROUP):
                self.state.token_rewards.add(experiment=experiment, rows=rows[start : start + TOKEN_REWARDS_PER_GROUP])

    def verify(self, judge: Judge) -> None:
        """Call once the server's keys have come, since the unverified rewards were reported."""
        rows = defaultdict(list)
        for experiment, row in filter(None, map(judge, self.state.unverified)):
            rows[experiment].append(row)
        del self.state.unverified[:]
        self.add_token_rewards(rows)

    def update(self) -> Update:
        state = self.state
        update = Update(registration=state.registration) if self.registered else Update(register=state.register)
        if self.registered and state.deltas:
            update.delta.CopyFrom(state.deltas[0])
            state.attempts += 1
        room = TOKEN_BYTES_PER_UPDATE
        for group in state.token_rewards:
            update.token_rewards.append(group)
            if (room := room - group.ByteSize()) <= 0:
                break
        return update

    def acknowledge(self, update: Update, answer: Answer) -> BrigandError | None:
        """Take the answer to the latest update. Returns its error, unless registering again is the cure."""
        state, error = self.state, error_for(answer.status, answer.error) if answer.status else None
        del state.token_rewards[: len(update.token_rewards)]
        self._refused += Counter(invalid=answer.undeliverable)
        if answer.HasField("registration"):
            if state.experiment not in (0, answer.registration.experiment):
                del state.deltas[:]  # The experiment that they were about is gone.
            state.registration.CopyFrom(answer.registration)
            # An experiment that is deleted must not come back by being seeded again.
            state.experiment, state.register.create = answer.registration.experiment, False
        elif self.registered and isinstance(error, StaleError | NotFoundError):
            if state.attempts > 1:
                self._remove_delta(counted=False)
            state.attempts = 0
            state.ClearField("registration")
            return None
        elif update.HasField("delta") and (error is None or isinstance(error, InputError)):
            self._remove_delta(counted=error is None)
        return error

    def farewell(self) -> Update | None:
        """The last update, if the server should be told that nothing more will come under this registration."""
        if not self.registered or self.state.deltas:
            return None
        update = Update(registration=self.state.registration, leave=True)
        self.state.ClearField("registration")
        return update

    def _remove_delta(self, *, counted: bool) -> None:
        delta, self.state.attempts = self.state.deltas.pop(0), 0
        if not counted:
            self._refused += Counter(dropped=delta.rewards)
