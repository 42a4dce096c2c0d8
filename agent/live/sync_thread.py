"""The one thread, and the one connection, through which all of a process's Agents talk to a server."""

import logging
import os
import threading
import time
from typing import ClassVar

from brigand.agent.live.core import AgentCore
from brigand.agent.live.sync import SyncState
from brigand.common.errors import BrigandError, FlushTimeoutError, UnavailableError
from brigand.common.rpc.h2_connection import H2Connection
from brigand.common.rpc.live_methods import SYNC
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.live_pb2 import Answer, RegisterRequest, SyncRequest, Update

log = logging.getLogger(__name__)

LONGEST_PAUSE_S, SHORTEST_PAUSE_S, SHORTEST_RETRY_S = 1.0, 0.02, 0.2
# While the fleet's evidence is young, sync each time that it has grown by this share.
SYNC_GROWTH = 0.1
FORK_WAIT_S, LEAVE_WAIT_S = 0.2, 2.0


class Link:
    """One Agent's place on the thread. Invariant: flushed <= tried <= begun, as numbers of its SyncState's updates."""

    def __init__(self, server: ServerUrl, core: AgentCore, register: RegisterRequest) -> None:
        self.core, self.sync = core, SyncState(core, register)
        self.problem: BrigandError | None = None
        self.heard_at: float | None = None
        self.due_at = self.pause = self._earliest = 0.0
        self._tried = self._flushed = 0
        self._growth = (0.0, 0.0)
        self.leaving = False
        self.thread = SyncThread.join(server, self)

    def hurry(self) -> None:
        if self.due_at > self._earliest:
            with self.thread.progress:
                self.due_at = self._earliest
                self.thread.progress.notify_all()

    def first_contact(self, timeout: float) -> None:
        """Wait for the first attempt, and raise its error unless that is an outage."""
        with self.thread.progress:
            self.thread.progress.wait_for(lambda: self._tried, timeout)
        if error := self._lasting_problem():
            raise error

    def _lasting_problem(self) -> BrigandError | None:
        return None if isinstance(self.problem, UnavailableError) else self.problem

    def flush(self, timeout: float | None) -> None:
        with self.core.lock:
            wanted = self.sync.begun + 1
        self.hurry()
        with self.thread.progress:
            self.thread.progress.wait_for(
                lambda: self._flushed >= wanted or (self._tried >= wanted and self._lasting_problem()),
                timeout and min(timeout, threading.TIMEOUT_MAX),
            )
        if self._flushed < wanted:
            why = self.problem or "the server did not answer"
            raise self._lasting_problem() or FlushTimeoutError(f"not flushed in {timeout:g} s, but kept: {why}")

    def close(self) -> None:
        with self.thread.progress:
            self.leaving, self.due_at = True, 0
            self.thread.progress.notify_all()
            self.thread.progress.wait_for(lambda: self.problem or self not in self.thread.links, LEAVE_WAIT_S)

    def update(self) -> Update:
        self.due_at = float("inf")
        with self.core.lock:
            return self.sync.update(time.time())

    def receive(self, answer: Answer | BrigandError) -> None:
        with self.core.lock:
            problem = answer if isinstance(answer, BrigandError) else self.sync.receive(answer, time.time())
            seen = self.core.model.pulls
        now = time.monotonic()
        if problem and str(problem) != str(self.problem) and not self.leaving:
            log.warning("%s: %s", self.core.name, problem)
        (then, seen_then), self._growth = self._growth, (now, seen)
        self.pause = LONGEST_PAUSE_S
        if not problem and self.sync.flushed < self.sync.begun:
            self.pause = 0
        elif not problem and seen > seen_then:
            self.pause = min(max(SYNC_GROWTH * seen * (now - then) / (seen - seen_then), SHORTEST_PAUSE_S), self.pause)
        with self.thread.progress:
            self.problem, self.heard_at = problem, self.heard_at if problem else now
            self._tried, self._flushed = self.sync.begun, self.sync.flushed
            self._earliest = now + SHORTEST_RETRY_S if problem else 0
            self.due_at = max(min(self.due_at, now + self.pause), self._earliest)
            self.thread.progress.notify_all()


class SyncThread:
    """It lasts as long as it has links. `progress` guards them and their times, and is never held during a call."""

    _by_server: ClassVar[dict[str, "SyncThread"]] = {}

    def __init__(self, server: ServerUrl) -> None:
        self._connection, self._calling = H2Connection(server), threading.Lock()
        self.progress, self.links = threading.Condition(), set[Link]()
        self._started = self._ended = self._held = False

    @classmethod
    def join(cls, server: ServerUrl, link: Link) -> "SyncThread":
        while True:
            link.thread = thread = cls._by_server.setdefault(os.fspath(server), cls(server))
            with thread.progress:
                if thread._ended:
                    continue
                thread.links.add(link)
                thread.progress.notify_all()
                if not thread._started:
                    thread._started = True
                    threading.Thread(target=thread._run, args=[server], name="brigand-sync", daemon=True).start()
                return thread

    @classmethod
    def before_fork(cls) -> None:
        """Pause all calls, lest the child inherit a lock of the TLS library. One that takes longer is only waiting."""
        for thread in list(cls._by_server.values()):
            thread._held = thread._calling.acquire(timeout=FORK_WAIT_S)

    @classmethod
    def after_fork(cls, *, in_child: bool) -> None:
        if in_child:
            cls._by_server = {}
        for thread in list(cls._by_server.values()):
            if thread._held:
                thread._held = False
                thread._calling.release()

    def _run(self, server: ServerUrl) -> None:
        while links := self._due(server):
            self._exchange(links)
        self._connection.close()

    def _due(self, server: ServerUrl) -> list[Link]:
        """Wait until a link is due. Those that soon will be go with it, so that they come to share their calls."""
        with self.progress:
            while self.links:
                now = time.monotonic()
                if (wait := min(link.due_at for link in self.links) - now) <= 0:
                    return [link for link in self.links if link.due_at <= now + link.pause / 2]
                self.progress.wait(wait)
            self._ended = True
            del self._by_server[os.fspath(server)]
            return []

    def _exchange(self, links: list[Link]) -> None:
        leaving = [link for link in links if link.leaving]
        staying = [link for link in links if link not in leaving]
        updates = [link.update() for link in staying]
        updates += [last for link in leaving if not link.problem and (last := link.sync.farewell())]
        answers: list[Answer | BrigandError] = []
        try:
            if updates:
                with self._calling:
                    answers += self._connection.call(SYNC, SyncRequest(updates=updates)).answers
        except BrigandError as error:
            answers = [error] * len(updates)
        for link, answer in zip(staying, answers, strict=False):
            link.receive(answer)
        with self.progress:
            self.links.difference_update(leaving)
            self.progress.notify_all()
