"""`brigand.Agent`: decisions for live traffic. It gives the core a clock and a link, and survives forks."""

import math
import os
import secrets
import socket
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, time
from typing import Any, Literal, Self

import numpy as np

from brigand.agent.live import forks
from brigand.agent.live.batches import NONE_LEFT
from brigand.agent.live.core import AgentCore
from brigand.agent.live.decision import Decision
from brigand.agent.live.sync_thread import Link
from brigand.common.errors import BrigandError, InputError, UnavailableError
from brigand.common.results import ONLY_SUCCESSES
from brigand.common.rpc.urls import ServerUrl, resolve, token_key
from brigand.common.spec.definition import check, check_name
from brigand.common.spec.options import ExperimentOptions
from brigand.common.spec.settings import complete_settings, given_settings
from brigand.common.spec.validation import validated
from brigand.common.stats.reward_models import Gaussian
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import RegisterRequest, Terms

FIRST_CONTACT_S = 1.0
CLOSING_FLUSH_S = 5.0
# Rewards by token are sent early each time that so many more are waiting.
TOKEN_REWARDS_PER_SYNC = 10_000
_ANY_NUMBER = Gaussian(minimize=False)


@dataclass(frozen=True)
class AgentStatus:
    connected: bool
    # Seconds since the server last answered; infinite if it never has.
    stale_s: float
    # Rewards that are not yet on the server's disk.
    unsent: int
    arms: list[str]
    winner: str | None
    # Rewards that changed nothing, by reason: duplicate, expired, invalid or dropped.
    refused: dict[str, int]
    problem: str | None


class Agent:
    """Chooses among arms by Thompson sampling, and learns together with every other Agent of the same name.

    `choose` and `reward` never wait for the network, and are safe from any thread and across forks. `arms` and the
    options create the experiment if the server has none of that name; after that, the server's arms rule.
    """

    def __init__(
        self,
        name: str,
        arms: Iterable[str] | None = None,
        server: ServerUrl | None = None,
        *,
        reward: Literal["bounded", "gaussian"] | None = None,
        reward_range: tuple[float, float] | None = None,
        goal: Literal["maximize", "minimize"] | None = None,
        reward_window: float | None = None,
        min_share: float | None = None,
        family: str | None = None,
        seed: int | None = None,
    ) -> None:
        check_name(name)
        said = {"reward": reward, "reward_range": reward_range, "goal": goal, "reward_window": reward_window}
        options = validated(
            ExperimentOptions, said | {"min_share": min_share, "family": family, "seed": seed, "live": True}
        )
        definition = Definition(name=name, arms=_names(arms), settings=complete_settings(options, real=True))
        if arms is not None or server is None:
            check(definition)
        self._server, seed_definition = server, Definition(name=name, arms=definition.arms)
        seed_definition.settings.CopyFrom(given_settings(options))
        # Without a join URL it signs with a key of its own, which it gives to the server if one comes.
        key = own_key = secrets.token_bytes(24)
        if server is not None:
            with suppress(UnavailableError):
                key, own_key = token_key(resolve(server).secret), b""
        self._register = RegisterRequest(seed=seed_definition, token_key=own_key, create=bool(definition.arms))
        # Agents that share a server must not share a stream, whatever their seeds; one that is alone may repeat itself.
        rng = np.random.default_rng(seed if server is None else None)
        self._core = AgentCore(Terms(definition=definition, token_keys=[key]), rng, has_server=server is not None)
        self._link: Link | None = None
        self._closed = self._warned = False
        forks.watch(self)
        if link := self._linked():
            try:
                link.first_contact(FIRST_CONTACT_S if definition.arms else CLOSING_FLUSH_S)
            except BrigandError:
                self._closed = True
                link.close()
                raise

    def choose(self, among: Iterable[str] | None = None) -> Decision:
        """Pick an arm, from those in `among` if given. Names there that are retired or unknown are passed over."""
        decision, core = Decision(), self._core
        now = decision._decided = time() + core.clock_offset
        decision._issuer = decision._unrewarded = core.issuer
        if among is None:
            key, drawn = None, next(core.pool.plain, None) if now < core.expires else None
        else:
            key = tuple(among)
            drawn = next(core.pool.by_key.get(key, NONE_LEFT), None) if now < core.expires else None
        while drawn is None:
            if isinstance(among, str):
                raise InputError(f"among must be a list of names, not the one string {among!r:.80}")
            self._refill(key, now)
            drawn = next(core.pool.plain if key is None else core.pool.by_key.get(key, NONE_LEFT), None)
        decision.arm, decision.probability, decision._draw = drawn
        return decision

    def _refill(self, among: tuple[str, ...] | None, now: float) -> None:
        link, core = self._linked(), self._core
        with core.lock:
            refreshed = core.refill(among, among, now)
            if refreshed and not link:
                core.only_successes = core.model.only_successes()
        if refreshed and link:
            link.hurry()
        self._warn_of_misuse()

    def reward(self, decision: Decision | str, reward: float) -> None:
        """Report how a decision turned out, by the decision itself or by its token. Only the first report counts.

        A reward that is not a number within the range raises InputError. A token that is forged, malformed or expired
        raises nothing, since it comes from outside: it is counted in `status().refused`.
        """
        # This is the hot path: the usual case, with no lock and no call. Whatever else it may be goes by its token.
        core = self._core
        if type(decision) is Decision and decision._issuer is core.issuer:
            try:
                value = float(reward)
                if (
                    core.low <= value <= core.high
                    and value == reward
                    and (not core.window or time() + core.clock_offset - decision._decided <= core.window)
                ):
                    del decision._unrewarded  # Atomic, so it succeeds once however many threads try.
                    core.pool.rewards.extend((decision._draw, decision._decided, value))
                    return
            except (AttributeError, TypeError, ValueError, ArithmeticError):
                pass
        self._redeem(decision.token if isinstance(decision, Decision) else decision, reward)

    def _redeem(self, token: str, reward: float) -> None:
        link, core = self._linked(), self._core
        payload = core.key_ring.read(token)
        # Only the server knows another experiment's range.
        value = (_ANY_NUMBER if payload and payload[0] != core.name else core.model.reward_model).checked(reward)
        with core.lock:
            reason = core.redeem(payload, value, time() + core.clock_offset) if payload else core.refuse("invalid")
        if link and not reason and core.token_room % TOKEN_REWARDS_PER_SYNC == 0:
            link.hurry()

    def flush(self, timeout: float | None = 30.0) -> None:
        """Return once all that was reported so far is on the server's disk. On FlushTimeoutError the data is kept."""
        if link := self._linked():
            link.flush(timeout)
        self._warn_of_misuse()

    def status(self) -> AgentStatus:
        link, core, model = self._link if self._closed else self._linked(), self._core, self._core.model
        with core.lock:
            core.collect(time() + core.clock_offset)
            if not link:
                core.only_successes = model.only_successes()
            heard_at, problem = link and link.heard_at, link and link.problem
            return AgentStatus(
                connected=bool(heard_at and not problem and not self._closed),
                stale_s=monotonic() - heard_at if heard_at else math.inf,
                unsent=link.sync.unsent_rewards() if link else 0,
                arms=model.arms,
                winner=None if model.winner is None else model.definition.arms[model.winner],
                refused=dict(core.refused),
                problem=str(problem) if problem else ONLY_SUCCESSES if core.only_successes else None,
            )

    def close(self, timeout: float = CLOSING_FLUSH_S) -> None:
        """Flush and disconnect, as also happens at a normal exit. Warns if rewards could not be sent in time."""
        if self._closed:
            return
        with self._core.lock:
            self._closed = True
            self._core.renew_issuer()
        if link := self._link:
            try:
                link.flush(timeout)
            except BrigandError as error:
                if unsent := self.status().unsent:
                    warnings.warn(f"{self._core.name}: {unsent} rewards were not sent: {error}", stacklevel=2)
            link.close()
            self._at_exit.cancel()
        self._core.expires = 0
        self._warn_of_misuse()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("an Agent cannot be pickled; make one in each process, or let a forked process inherit it")

    def _linked(self) -> Link | None:
        """The link, started on first use in each process."""
        if self._closed:
            raise InputError(f"the Agent for {self._core.name} is closed")
        if self._link is None and self._server is not None:
            with self._core.lock:
                if self._link is None:
                    self._register.label = f"{socket.gethostname()}:{os.getpid()}"
                    self._register.create &= not self._core.issuer.uid
                    self._link = Link(self._server, self._core, self._register)
                    self._at_exit = forks.at_exit(self.close)
        return self._link

    def _before_fork(self) -> None:
        self._core.lock.acquire()

    def _after_fork(self, *, in_child: bool) -> None:
        # Decisions still open are now in two processes, so their rewards must go the way of tokens.
        self._core.issuer.forked = True
        self._core.renew_issuer()
        if in_child:
            self._core.restart(np.random.default_rng())
            self._link = None
        self._core.lock.release()

    def _warn_of_misuse(self) -> None:
        if self._core.only_successes and not self._warned:
            self._warned = True
            warnings.warn(f"{self._core.name}: {ONLY_SUCCESSES}", stacklevel=3)


def _names(arms: Iterable[str] | None) -> list[str]:
    names = [] if arms is None else list(arms)
    if isinstance(arms, str) or not all(isinstance(name, str) for name in names):
        raise InputError(f"arms must be a list of names, each a string, not {arms!r:.80}")
    return names
