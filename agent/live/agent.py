"""`brigand.Agent`: decisions for live traffic. It gives the core a clock, a lock and a link, and survives forks."""

import math
import os
import secrets
import socket
import threading
import warnings
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic, time
from typing import Any, Literal, Self

import numpy as np

from brigand.agent.live import forks
from brigand.agent.live.core import NO_CARDS, AgentCore, Among
from brigand.agent.live.decision import Decision, Issuer
from brigand.agent.live.learner import Learner
from brigand.agent.live.outbox import CLAIMS_PER_CALL
from brigand.agent.live.sync_thread import SyncThread
from brigand.common.errors import BrigandError, InputError, UnavailableError
from brigand.common.live.tokens import read_token
from brigand.common.results import ONLY_SUCCESSES
from brigand.common.rpc.urls import ServerUrl, resolve, token_key
from brigand.common.spec.definition import check, check_name
from brigand.common.spec.options import ExperimentOptions
from brigand.common.spec.settings import complete_settings, given_settings
from brigand.common.spec.validation import validated
from brigand.common.stats.reward_models import Gaussian
from brigand.proto.experiment_pb2 import Definition
from brigand.proto.live_pb2 import RegisterRequest, Terms, View

FIRST_CONTACT_S = 1.0
CLOSING_FLUSH_S = 5.0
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
        self._name, self._server = name, server
        self._seed_definition = Definition(name=name, arms=definition.arms, settings=given_settings(options))
        # Without a join URL it signs with a key of its own, which it gives to the server if one comes.
        self._own_key = secrets.token_bytes(24)
        self._token_keys = [self._own_key]
        if server is not None:
            with suppress(UnavailableError):
                self._token_keys, self._own_key = [token_key(resolve(server).secret)], b""
        # The server's clock less this machine's.
        self._clock_offset = 0.0
        self._closed = self._warned = self._only_successes = False
        # Agents that share a server must not share a stream, whatever their seeds; one that is alone may repeat itself.
        rng = np.random.default_rng(seed if server is None else None)
        self._begin(AgentCore(Learner(Terms(definition=definition)), rng, connected=server is not None))
        forks.watch(self)
        if link := self._linked():
            try:
                link.first_contact(FIRST_CONTACT_S if definition.arms else CLOSING_FLUSH_S)
            except BrigandError:
                self._closed = True
                link.close()
                raise

    def _begin(self, core: AgentCore) -> None:
        """Take up this process's own identity."""
        self._core, self._lock = core, threading.RLock()
        self._link: SyncThread | None = None
        self._issuer = Issuer(self._name, core.learner, self._token_keys)
        self._follow_terms()

    def _follow_terms(self) -> None:
        learner = self._core.learner
        self._low, self._high = learner.model.low, learner.model.high
        self._window = learner.definition.settings.reward_window

    def choose(self, among: Iterable[str] | None = None) -> Decision:
        """Pick an arm, from those in `among` if given. Names there that are retired or unknown are passed over."""
        decision, core = Decision(), self._core
        now = decision._decided = time() + self._clock_offset
        decision._issuer = decision._unrewarded = self._issuer
        if among is None:
            key, card = None, next(core.cards, None) if now < core.expires else None
        else:
            key = tuple(among)
            card = next(core.cards_among.get(key, NO_CARDS), None) if now < core.expires else None
        while card is None:
            if isinstance(among, str):
                raise InputError(f"among must be a list of names, not the one string {among!r:.80}")
            self._refill(key, now)
            card = next(core.cards if key is None else core.cards_among.get(key, NO_CARDS), None)
        decision.arm, decision.probability, decision._cell = card
        return decision

    def _refill(self, among: Among, now: float) -> None:
        link = self._linked()
        with self._lock:
            refreshed = self._core.refill(among, now)
            if refreshed and link:
                link.hurry()
            elif refreshed:
                self._only_successes = self._core.learner.only_successes()
        self._warn_of_misuse()

    def reward(self, decision: Decision | str, reward: float) -> None:
        """Report how a decision turned out, by the decision itself or by its token. Only the first report counts.

        A reward that is not a number within the range raises InputError. A token that is forged, malformed or expired
        raises nothing, since it comes from outside: it is counted in `status().refused`.
        """
        # This is the hot path: the usual case, with no lock and no call. Whatever else it may be is left to `_claim`.
        if type(decision) is Decision and decision._issuer is self._issuer:
            try:
                value = float(reward)
                if (
                    self._low <= value <= self._high
                    and value == reward
                    and (not self._window or time() + self._clock_offset - decision._decided <= self._window)
                ):
                    entry = decision._cell, value
                    del decision._unrewarded  # Atomic, so it succeeds once however many threads try.
                    self._core.rewards.extend(entry)
                    return
            except (AttributeError, TypeError, ValueError, ArithmeticError):
                pass
        self._claim(decision, reward)

    def _claim(self, decision: Decision | str, reward: float) -> None:
        link, core = self._linked(), self._core
        ticket = decision._ticket() if isinstance(decision, Decision) else read_token(decision, self._token_keys)
        # Only the server knows another experiment's range.
        foreign = ticket is not None and ticket.experiment != self._name
        reward = (_ANY_NUMBER if foreign else core.learner.model).checked(reward)
        with self._lock:
            if ticket is None:
                core.refuse("invalid")
            else:
                core.claim(ticket, reward, time() + self._clock_offset)
        if link and core.outbox and len(core.outbox.claims) == CLAIMS_PER_CALL:
            link.hurry()

    def flush(self, timeout: float | None = 30.0) -> None:
        """Return once all that was reported so far is on the server's disk. On FlushTimeoutError the data is kept."""
        if link := self._linked():
            link.flush(timeout)
        self._warn_of_misuse()

    def status(self) -> AgentStatus:
        link, core = self._link if self._closed else self._linked(), self._core
        with self._lock:
            core.collect(time() + self._clock_offset)
            if not link:
                self._only_successes = core.learner.only_successes()
            learner, heard_at, problem = core.learner, link and link.heard_at, link and link.problem
            return AgentStatus(
                connected=bool(heard_at and not problem and not self._closed),
                stale_s=monotonic() - heard_at if heard_at else math.inf,
                unsent=core.outbox.unsent_rewards() if core.outbox else 0,
                arms=learner.arms,
                winner=None if learner.winner is None else learner.definition.arms[learner.winner],
                refused=dict(core.refused),
                problem=str(problem) if problem else ONLY_SUCCESSES if self._only_successes else None,
            )

    def close(self, timeout: float = CLOSING_FLUSH_S) -> None:
        """Flush and disconnect, as also happens at a normal exit. Warns if rewards could not be sent in time."""
        if self._closed:
            return
        with self._lock:
            self._closed = True
            self._issuer = self._issuer.successor()
        if link := self._link:
            try:
                link.flush(timeout)
            except BrigandError as error:
                if unsent := self.status().unsent:
                    warnings.warn(f"{self._name}: {unsent} rewards were not sent: {error}", stacklevel=2)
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

    def _linked(self) -> SyncThread | None:
        """The link, started on first use in each process."""
        if self._closed:
            raise InputError(f"the Agent for {self._name} is closed")
        if self._link is None and self._server is not None:
            with self._lock:
                if self._link is None:
                    request = RegisterRequest(seed=self._seed_definition, label=f"{socket.gethostname()}:{os.getpid()}")
                    request.token_key = self._own_key
                    self._link = SyncThread(self._server, request, self._core, self._lock, self._take_view)
                    self._at_exit = forks.at_exit(self.close)
        return self._link

    def _take_view(self, view: View) -> None:
        # Small differences are the network's delay, not the clocks'.
        if abs(view.now - time() - self._clock_offset) > 1:
            self._clock_offset, self._core.expires = view.now - time(), 0
        self._token_keys[:] = dict.fromkeys([*view.token_keys, *view.terms.token_keys, *self._token_keys])
        if view.HasField("terms") and self._core.learner.definition.uid not in (0, view.terms.definition.uid):
            # The experiment has been deleted and created again, and decisions still open belong to the old one.
            self._issuer = self._issuer.successor()
        self._only_successes = view.only_successes
        self._core.take_view(view, time() + self._clock_offset)
        self._follow_terms()

    def _before_fork(self) -> None:
        self._lock.acquire()
        if self._link:
            self._link.hold_calls()

    def _after_fork(self, *, in_child: bool) -> None:
        # Decisions still open are now in two processes, so their rewards must go the way of tokens.
        self._issuer = self._issuer.successor()
        if in_child:
            self._begin(self._core.forked(np.random.default_rng()))
            return
        if self._link:
            self._link.allow_calls()
        self._lock.release()

    def _warn_of_misuse(self) -> None:
        if self._only_successes and not self._warned:
            self._warned = True
            warnings.warn(f"{self._name}: {ONLY_SUCCESSES}", stacklevel=3)


def _names(arms: Iterable[str] | None) -> list[str]:
    names = [] if arms is None else list(arms)
    if isinstance(arms, str) or not all(isinstance(name, str) for name in names):
        raise InputError(f"arms must be a list of names, each a string, not {arms!r:.80}")
    return names
