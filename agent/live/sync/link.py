"""One Agent's link to its server in one process: when it syncs, who waits for that, and what it keeps on disk."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from brigand.agent.live.core import MAX_TOKEN_REWARDS, AgentCore
from brigand.agent.live.local_state import LocalState
from brigand.agent.live.sync.state import SyncStateMachine
from brigand.agent.live.sync.thread import SyncThread
from brigand.common.errors import BrigandError, UnavailableError
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.live_pb2 import Answer, RegisterRequest, Update, View

log = logging.getLogger(__name__)

LONGEST_PAUSE_S, SHORTEST_PAUSE_S, SHORTEST_RETRY_S = 1.0, 0.02, 0.2
# While the fleet's evidence is young, sync each time that it has grown by this share. An Agent with nobody to
# teach or learn from waits for the second, and so still soon hears if another has come.
SYNC_GROWTH, LONE_SYNC_GROWTH = 0.1, 2.0
# The view is saved at once if the terms have changed, and otherwise this often.
SAVE_VIEW_S = 30.0
# In an outage the outbox is saved after this long, or this share of the outage so far, so that its files stay few. They
# may fill only so much of the folder, since the rest is for Agents that are closing.
SAVE_OUTBOX_S, SAVE_OUTBOX_SHARE, OUTAGE_ROOM = 3.0, 0.1, 0.5


class SyncScheduler:
    """Invariant: flushed <= tried <= sync.begun, as numbers of updates. Unlike `sync.flushed`, `flushed` waits for
    the outboxes that other Agents have left on the disk too.
    """

    def __init__(self, server: ServerUrl, core: AgentCore, register: RegisterRequest, state: LocalState) -> None:
        self._core, self._state, self.sync = core, state, SyncStateMachine(core, register)
        self.name, self.thread = core.name, SyncThread.to(server)
        self.problem: BrigandError | None = None
        # When the server last answered, on the monotonic clock and on the wall's.
        self.heard_at: float | None = None
        self.heard_on = self._saved_on = 0.0
        self.tried = self.flushed = 0
        self.due_at = self.slack_s = self._earliest = 0.0
        self._growth = (0.0, 0)
        # When the outage began; and the time, and the room for token rewards, at which the outbox is next saved.
        self._outage: tuple[float, float, float] | None = None
        self._settled = self._leaving = self._left = False

    @property
    def connected(self) -> bool:
        return bool(self.heard_at and not self.problem)

    @property
    def delivering(self) -> bool:
        """Whether there may be saved outboxes to deliver."""
        return not self._settled

    def attach(self) -> None:
        self._leaving, self.due_at = False, 0
        self.thread.add(self)

    def hurry(self) -> None:
        if self.due_at > self._earliest:
            with self.thread.progress:
                self.due_at = self._earliest
                self.thread.progress.notify_all()

    def has_learned(self) -> None:
        """Call, with the core's lock, when its policies have changed. Other Agents' should then change too."""
        if not self.sync.view.alone or self._core.model.pulls >= (1 + LONE_SYNC_GROWTH) * self._growth[1]:
            self.hurry()

    def ask(self) -> int:
        """Sync now. All that was reported so far is stored once `flushed` has reached the number returned."""
        with self._core.lock:
            wanted = self.sync.begun + 1
        self.hurry()
        return wanted

    def wait(self, done: Callable[[], object], timeout: float | None) -> bool:
        with self.thread.progress:
            return bool(self.thread.progress.wait_for(done, timeout and min(max(timeout, 0), threading.TIMEOUT_MAX)))

    def lasting_problem(self) -> BrigandError | None:
        return None if isinstance(self.problem, UnavailableError) else self.problem

    def leave(self) -> None:
        """Tell the server, if it is there, and then take no more turns."""
        self._leaving = True
        self.save_view()
        if self.problem or not self.heard_at:
            self.thread.remove(self)
        self.hurry()

    def save_view(self) -> None:
        with self._core.lock:
            view, heard_on = View(terms=self._core.terms, model=self.sync.view.model), self.heard_on
            view.terms.ClearField("token_keys")  # A token of another key is kept until the server has been asked.
            view.now = heard_on + self._core.clock_offset
        if view.model and heard_on > self._saved_on:
            self._saved_on = heard_on
            self._state.save_view(view, heard_on)

    def unsent_rewards(self, *, unverified: bool = True) -> int:
        with self._core.lock:
            self._core.collect(time.time() + self._core.clock_offset)
            held = self.sync.unsent_rewards() + unverified * self.sync.unverified_rewards()
            return held + self._state.saved_rewards()

    def save_outbox(self, room: float = 1.0) -> str | None:
        """Move what is not yet on the server's disk to the local one. Says what became of it, if there was any."""
        kept = f"they are kept in {self._state.folder} for the next Agent there"
        with self._core.lock:
            if (state := self.sync.hand_over(time.time())) is None:
                return kept if self._state.saved_rewards() else None
            try:
                self._state.save_outbox(state, room)
                return kept
            except OSError as error:
                self.sync.take_back(state)
                return f"nor could they be saved: {error}"

    def updates(self) -> list[Update]:
        core, self._left = self._core, self._leaving
        with core.lock:
            if self._left:
                return list(filter(None, [self.sync.outbox.farewell()]))
            own = self.sync.update(time.time())
        if self.problem or not own.HasField("registration"):
            self._settled = False
            return [own]
        saved, self._settled = self._state.updates(core.verify)
        return [own, *saved]

    def receive(self, answers: list[Answer] | BrigandError) -> None:
        if self._left:
            with self.thread.progress:
                self.due_at = 0
                if self._leaving:
                    self.thread.remove(self)
            return
        core, failed = self._core, isinstance(answers, BrigandError)
        refused = self._state.receive([] if isinstance(answers, BrigandError) else answers[1:])
        with core.lock:
            core.refused += refused
            problem = answers if isinstance(answers, BrigandError) else self.sync.receive(answers[0], time.time())
            seen, flushed = core.model.pulls, self.sync.flushed if self._settled and not failed else self.flushed
        if problem and str(problem) != str(self.problem) and not self._leaving:
            log.warning("%s: %s", core.name, problem)
        if not isinstance(answers, BrigandError) and answers[0].HasField("view"):
            self.heard_at, self.heard_on = time.monotonic(), time.time()
            if answers[0].view.HasField("terms") or abs(self.heard_on - self._saved_on) > SAVE_VIEW_S:
                self.save_view()
        now = time.monotonic()
        self._save_in_outage(problem, now)
        pause = LONGEST_PAUSE_S if problem else self._pause(seen, now)
        with self.thread.progress:
            self.problem, self.tried, self.flushed = problem, self.sync.begun, flushed
            self._earliest, self.slack_s = now + SHORTEST_RETRY_S if problem else 0, pause / 2
            self.due_at = max(min(self.due_at, now + pause), self._earliest)
            self.thread.progress.notify_all()

    def _save_in_outage(self, problem: BrigandError | None, now: float) -> None:
        """So that a process that is killed loses little, and token rewards do not run out of memory."""
        if not isinstance(problem, UnavailableError):
            self._outage = None
            return
        began, due, least_room = self._outage = self._outage or (now, now + SAVE_OUTBOX_S, MAX_TOKEN_REWARDS / 2)
        if now >= due or self._core.token_room < least_room:
            self.save_outbox(OUTAGE_ROOM)
            # A save that fails frees no room, and leaves one more delta in memory, so it must not come each time.
            pause = max(SAVE_OUTBOX_S, SAVE_OUTBOX_SHARE * (now - began))
            self._outage = began, now + pause, self._core.token_room / 2

    def _pause(self, seen: int, now: float) -> float:
        (then, seen_then), self._growth = self._growth, (now, seen)
        if self.sync.flushed < self.sync.begun or not self._settled:
            return 0 if self.sync.flushed < self.sync.begun else SHORTEST_PAUSE_S
        if seen <= seen_then or now <= then or self.sync.view.alone:
            return LONGEST_PAUSE_S
        rate = (seen - seen_then) / (now - then)
        return min(max(SYNC_GROWTH * seen / rate, SHORTEST_PAUSE_S), LONGEST_PAUSE_S)

    def resume(self, heard_on: float) -> float:
        """Start from the disk, if that is newer than what was heard at that time. Returns the later of the two."""
        core, saved_on = self._core, self._state.view_heard_at()
        if saved_on > heard_on and (view := self._state.load_view()):
            with suppress(BrigandError):
                self.sync.resume(view, saved_on, time.time())
                heard_on = saved_on
        for state in self._state.latest_outboxes():
            for delta in state.deltas if state.experiment in (0, core.issuer.uid) else ():
                with suppress(BrigandError):
                    core.model.add(core.model.decode(delta.tally), time.time() + core.clock_offset)
        return heard_on
