"""The gateway's Agents: one for each live experiment that a caller has named. It knows nothing of HTTP."""

import asyncio
import hashlib
from collections import OrderedDict
from pathlib import Path
from time import monotonic
from typing import Any

from brigand.agent.live.agent import Agent, AgentStatus
from brigand.agent.live.decision import Decision
from brigand.agent.live.local_state import experiments_with_outboxes
from brigand.agent.live.sync.closing import CLOSING_S
from brigand.common.errors import (
    BrigandError,
    ConflictError,
    InputError,
    NotFoundError,
    UnavailableError,
)
from brigand.common.live.tokens import experiment_of
from brigand.common.rpc.urls import ServerUrl

MAX_EXPERIMENTS = 1_000
MAX_VISITORS = 200_000
# How long a name that the server refused is refused without asking again.
REFUSAL_KEPT_S = 1.0
BAD_TOKEN = "that is not a token of this server; send the whole token that came with the decision"


class AgentPool:
    """To be used on one event loop."""

    def __init__(self, server: ServerUrl, *, log: Path | None, state: Path | None) -> None:
        self._server, self._log, self._state = server, log, state
        self._agents: dict[str, Agent] = {}
        # Attempts to make an Agent, under way or lately refused, so that many requests make one call.
        self._attempts: dict[str, asyncio.Task[BrigandError | None]] = {}
        # The last token of each experiment and visitor, by their digest, the most recently seen last.
        self._tokens: OrderedDict[bytes, str] = OrderedDict()
        # As of the last review.
        self.statuses: dict[str, AgentStatus] = {}

    async def agent(self, name: str) -> Agent:
        """Raises NotFoundError unless the server has, or may have, a live experiment of that name."""
        while name not in self._agents:
            if name not in self._attempts:
                if len(self._agents) + len(self._attempts) >= MAX_EXPERIMENTS:
                    raise UnavailableError(f"a gateway serves at most {MAX_EXPERIMENTS:,} experiments; start another")
                self._attempts[name] = asyncio.create_task(self._connect(name))
            if refusal := await asyncio.shield(self._attempts[name]):
                raise type(refusal)(str(refusal))
        return self._agents[name]

    def deliver_saved(self) -> None:
        """Start an Agent for each experiment that has saved rewards, since nobody may ask for it again."""
        for name in experiments_with_outboxes(self._state, self._server)[:MAX_EXPERIMENTS]:
            self._attempts[name] = asyncio.create_task(self._connect(name))

    async def _connect(self, name: str) -> BrigandError | None:
        try:
            # With no arms, it can create nothing.
            self._agents[name] = await asyncio.to_thread(
                Agent, name, None, self._server, log=self._log, state=self._state
            )
        except BrigandError as error:
            asyncio.get_running_loop().call_later(REFUSAL_KEPT_S, self._attempts.pop, name)
            if isinstance(error, NotFoundError | ConflictError | InputError):
                fix = "`brigand create NAME --algorithm pooled --arms a,b,c` makes one"
                return NotFoundError(f"there is no live experiment {name!r:.120}; {fix}")
            return UnavailableError(f"the gateway cannot use its server: {error}")
        del self._attempts[name]
        return None

    async def choose_for(self, name: str, visitor: str, **options: Any) -> Decision:
        """The decision that this visitor last had here, if it is still open, or else a new one."""
        agent = await self.agent(name)
        key = hashlib.blake2b(f"{name}\n{visitor}".encode(), digest_size=16).digest()
        options["previous"] = options["previous"] or self._tokens.get(key)
        decision = agent.choose(**options)
        self._tokens[key] = decision.token
        self._tokens.move_to_end(key)
        if len(self._tokens) > MAX_VISITORS:
            self._tokens.popitem(last=False)
        return decision

    async def reward(self, token: str, value: float) -> str | None:
        """Why the reward changed nothing, if it is "duplicate" or "expired"."""
        if (name := experiment_of(token)) is None:
            raise InputError(BAD_TOKEN)
        agent = await self.agent(name)
        try:
            refusal = agent.redeem(token, value)
            if refusal == "invalid":
                raise InputError(BAD_TOKEN)
        except InputError:
            if agent.status().arms:
                raise
            raise UnavailableError("the server, which alone can judge this reward, is away; send it again") from None
        if refusal == "dropped":
            raise UnavailableError("too many rewards are waiting for the server; send this one again later")
        return refusal

    async def review(self) -> None:
        """Let go of Agents whose experiment turned out not to exist, or no longer does."""
        self.statuses = {name: agent.status() for name, agent in self._agents.items()}
        gone = [
            name for name, status in self.statuses.items() if isinstance(status.error, NotFoundError | ConflictError)
        ]
        await _close([self._agents.pop(name) for name in gone])

    async def close(self) -> None:
        await asyncio.gather(*self._attempts.values())
        await _close(list(self._agents.values()))


async def _close(agents: list[Agent]) -> None:
    """Within one deadline for all, since each would wait as long for a server that is away."""
    deadline = monotonic() + CLOSING_S
    await asyncio.gather(*(asyncio.to_thread(lambda a=a: a.close(max(deadline - monotonic(), 0.1))) for a in agents))
