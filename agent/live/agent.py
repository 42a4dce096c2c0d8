"""`brigand.Agent`: decisions for live traffic. Its hot paths take no lock and make no call; the rest is the core's."""

import functools
import logging
import os
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from dataclasses import dataclass
from math import isfinite, ldexp
from time import monotonic, time
from typing import TYPE_CHECKING, Any, Literal, Self, TypeVar, cast

from brigand.agent.live.batches import DRAW_FIELDS, NONE_LEFT, PresampledDecision
from brigand.agent.live.decision import Decision
from brigand.agent.live.process import HAS_GIL, UNFORKED
from brigand.agent.live.sampler import Among
from brigand.agent.live.session import Session
from brigand.agent.live.session_factory import SessionFactory
from brigand.agent.live.sync.closing import CLOSING_S
from brigand.common.errors import BrigandError, InputError
from brigand.common.live.tokens import experiment_of
from brigand.common.results import ONLY_SUCCESSES, Result
from brigand.common.rpc.urls import ServerUrl
from brigand.common.stats.reward_models import Gaussian

if TYPE_CHECKING:
    from brigand.agent.live.decision_log import LogTarget

logger = logging.getLogger(__name__)

FIRST_CONTACT_S = 1.0
# Rewards by token are sent early each time that so many more are waiting, which is as many as fit in a call.
TOKEN_REWARDS_PER_SYNC = 15_000
_ANY_NUMBER = Gaussian(minimize=False)

HotPath = TypeVar("HotPath", bound=Callable[..., Any])


def _hot_path(method: HotPath) -> HotPath:
    """It counts on the GIL to make each step atomic, so where there is none it takes the lock."""
    if HAS_GIL:
        return method

    @functools.wraps(method)
    def locked(self: "Agent", *arguments: Any, **options: Any) -> Any:
        with self._core.lock:
            return method(self, *arguments, **options)

    return cast(HotPath, locked)


@dataclass(frozen=True)
class AgentStatus:
    connected: bool
    # Seconds since the server last answered; infinite if it never has.
    stale_s: float
    # Rewards that are not yet on the server's disk.
    unsent: int
    arms: list[Any]
    winner: Any
    # Rewards that changed nothing, by reason: duplicate, expired, invalid or dropped.
    refused: dict[str, int]
    # What is wrong, in words; and the error, if it is that syncing fails.
    problem: str | None
    error: BrigandError | None
    # Records that the decision log has had to drop.
    log_dropped: int


class Agent:
    """Chooses among arms by Thompson sampling, and learns together with every other Agent of the same name.

    `choose` and `reward` never wait for the network, and are safe from any thread and across forks. `arms` and the
    options create the experiment if the server has none of that name; after that, new arms are added to it.
    """

    def __init__(
        self,
        name: str,
        arms: Iterable[Any] | os.PathLike[str] | None = None,
        server: ServerUrl | None = None,
        *,
        reward: Literal["bounded", "gaussian"] | None = None,
        reward_range: tuple[float, float] | None = None,
        goal: Literal["maximize", "minimize"] | None = None,
        reward_window: float | None = None,
        min_share: float | None = None,
        control: Any = None,
        family: str | None = None,
        seed: int | None = None,
        state: str | os.PathLike[str] | None = None,
        log: "LogTarget | None" = None,
        clock: Callable[[], float] | None = None,
    ) -> None:
        said: dict[str, Any] = {
            "reward": reward,
            "reward_range": reward_range,
            "goal": goal,
            "reward_window": reward_window,
        }
        said |= {"min_share": min_share, "control": control, "family": family, "seed": seed}
        factory = SessionFactory(name, arms, said, state)
        self._clock = time if clock is None else _checked(clock, server)
        self._session: Session = factory.alone(self._clock, log) if server is None else factory.with_server(server, log)
        self._core, self._log = self._session.core, self._session.log
        self._warned, self._mistake = False, ""
        weakref.finalize(self, self._session.abandon).atexit = False
        self._session.open(CLOSING_S if arms is None else FIRST_CONTACT_S)

    @_hot_path
    def choose(
        self,
        among: Iterable[Any] | None = None,
        context: Mapping[str, Any] | None = None,
        previous: Decision | str | None = None,
    ) -> Decision:
        """Pick an arm, from those in `among` if given, for a visitor with this context.

        Arms in `among` that are retired or unknown are passed over. With the token of a `previous` decision, that
        decision is given again, for as long as it can be rewarded and its arm could be chosen.
        """
        decision, core, clock = Decision(), self._core, self._clock
        now = decision._decided = clock() + core.clock_offset
        if among is None and context is None and previous is None:
            key = listed = None
            drawn = next(core.sampler.plain, None) if now < core.sampler.expires and UNFORKED[0] else None
        else:
            if type(among) is str:
                raise InputError(f"among must be a list of arms, not the one string {among!r:.80}")
            listed = None if among is None else tuple(among)
            if previous and (earlier := self._recall(previous, listed, now)):
                return earlier
            try:
                key = listed if context is None else (listed, *context.items())
                batch = core.sampler.by_key.get(key, NONE_LEFT)
            except (AttributeError, TypeError):
                key, batch = (object(),), NONE_LEFT  # The model will say what is wrong with them.
            drawn = next(batch, None) if now < core.sampler.expires and UNFORKED[0] else None
        if drawn is None:
            drawn = self._draw(key, listed, context, now)
        decision.arm, decision.probability, decision._draw = drawn
        decision._issuer = decision._unrewarded = core.issuer
        if self._log is not None:
            serial = decision._serial = next(core.issuer.serials)
            arm = core.model.names[DRAW_FIELDS.unpack_from(decision._draw)[0]]
            self._log.decision(core.issuer.id, serial, now, arm, decision.probability, core.eligible(listed), context)
        return decision

    def _draw(self, key: Hashable, among: Among, context: Any, now: float) -> PresampledDecision:
        core, session = self._core, self._session
        if not (session.running and UNFORKED[0] and now < core.sampler.expires):
            session.begin()
        if session.reviewer and (drawn := session.reviewer.draw(key, among, context, now)):
            return drawn
        with core.lock:
            drawn = core.draw(key, among, context, now)
            if not core.has_news:
                return drawn
            core.has_news = False
            session.has_learned()
        self._warn_of_misuse()
        return drawn

    def _recall(self, previous: Decision | str, among: Among, now: float) -> Decision | None:
        self._session.begin()
        token = _token_of(previous)
        with self._core.lock:
            return self._core.recall(token, among, now)

    @_hot_path
    def reward(self, decision: Decision | str, reward: float) -> None:
        """Report how a decision turned out, by the decision itself or by its token. Only the first report counts.

        A reward that is not a number within the range raises InputError. A token that is forged, malformed or expired
        raises nothing, since it comes from outside: it is counted in `status().refused`.
        """
        core = self._core
        if type(decision) is Decision and decision._issuer is core.issuer and UNFORKED[0]:
            try:
                value = ldexp(reward, 0)  # As float(), but quicker, and it takes no text.
                if core.low <= value <= core.high and (
                    not core.window or self._clock() + core.clock_offset - decision._decided <= core.window
                ):
                    del decision._unrewarded  # Atomic, so it succeeds once however many threads try.
                    core.sampler.rewards.extend((decision._draw, decision._decided, value))
                    if self._log is not None:
                        now = self._clock() + core.clock_offset
                        self._log.reward(core.name, core.issuer.id, decision._serial, now, value)
                    return
            except (AttributeError, TypeError, ValueError, ArithmeticError):
                pass
        self.redeem(decision, reward)

    def redeem(self, token: Decision | str, reward: float) -> str | None:
        """As `reward`, but returns the reason if it is refused here: duplicate, expired, invalid or dropped."""
        core, session, clock = self._core, self._session, self._clock
        if not (session.running and UNFORKED[0]):
            session.begin()
        text, now = token if type(token) is str else _token_of(token), clock() + core.clock_offset
        if not (payload := core.key_ring.read(text, now)):
            return self._redeem_unverified(text, reward, now)
        # Only the server knows another experiment's range.
        value = (core.model.reward_model if payload[0] == core.name else _ANY_NUMBER).checked(reward)
        with core.lock:
            if reason := core.redeem(payload, value, now):
                return reason
        if not core.token_room % TOKEN_REWARDS_PER_SYNC and session.link:
            session.link.hurry()
        return None

    def _redeem_unverified(self, token: Any, reward: float, now: float) -> str | None:
        core, link, named = self._core, self._session.link, experiment_of(token)
        value = (core.model.reward_model if named in (None, core.name) else _ANY_NUMBER).checked(reward)
        if not self._mistake and core.arms.name(token):
            self._mistake = f"reward was given the arm {token!r:.80}; give it the decision from choose, or its token"
            logger.warning("%s: %s", core.name, self._mistake)
        with core.lock:
            # While the server answers, an unknown key is at most a second old, and a forgery is far likelier.
            return core.hold(token, value, now) or ("invalid" if link and link.connected else None)

    def flush(self, timeout: float | None = 30.0) -> None:
        """Return once all that was reported so far is on the server's disk or, with no server, in `state`.

        On FlushTimeoutError the data is kept.
        """
        self._session.begin()
        self._session.flush(timeout)
        self._warn_of_misuse()

    def result(self) -> Result:
        """What `brigand status --json` gives. With a server it flushes, and then asks the server."""
        return self._session.result()

    def status(self) -> AgentStatus:
        core, session = self._core, self._session
        if not session.closed:
            session.begin()
        with core.lock:
            core.collect(self._clock() + core.clock_offset)
            link, model, refused = session.link, core.model, core.refused.copy()
            connected, error = bool(link and link.connected and not session.closed), link.problem if link else None
            if link:
                refused["invalid"] += link.sync.unverified_rewards() * connected
            else:
                core.only_successes = model.only_successes()
            return AgentStatus(
                connected=connected,
                stale_s=monotonic() - link.heard_at if link and link.heard_at else float("inf"),
                unsent=link.unsent_rewards(unverified=not connected) if link else 0,
                arms=list(map(core.arms.value, core.active)),
                winner=None if model.winner is None else core.arms.value(model.definition.arms[model.winner]),
                refused=dict(+refused),
                problem=str(error or self._mistake or (ONLY_SUCCESSES if core.only_successes else "")) or None,
                error=error,
                log_dropped=self._log.dropped if self._log else 0,
            )

    def close(self, timeout: float = CLOSING_S) -> None:
        """Flush and disconnect, as also happens at exit. What cannot be sent in time is saved, with a warning."""
        self._session.close(timeout)
        self._warn_of_misuse()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        raise InputError("an Agent cannot be pickled; make one in each process, or let a forked process inherit it")

    def _warn_of_misuse(self) -> None:
        if self._core.only_successes and not self._warned:
            self._warned = True
            warnings.warn(f"{self._core.name}: {ONLY_SUCCESSES}", stacklevel=3)


def _checked(clock: Any, server: ServerUrl | None) -> Callable[[], float]:
    if server is not None:
        raise InputError("clock is for an Agent with no server, since one that has a server follows the server's")
    if not (callable(clock) and hasattr(seconds := clock(), "__float__") and isfinite(seconds)):
        raise InputError(f"clock must be a function that returns seconds, as time.time does, not {clock!r:.80}")
    return cast(Callable[[], float], clock)


def _token_of(given: object) -> Any:
    if isinstance(given, bytes):
        return given.decode("latin-1")
    return given.token if isinstance(given, Decision) else given
