"""Reviews on a thread of their own, for an Agent with so many arms that `choose` must not wait for one."""

import threading
import time
from collections.abc import Callable, Hashable
from typing import Any

from brigand.agent.live.batches import PresampledDecision
from brigand.agent.live.core import AgentCore
from brigand.agent.live.sampler import Among

# A caller that never lets go of the GIL would starve the review. So once this many decisions have come from old
# policies, each further one first sleeps for so long. That also keeps such decisions to a few dozen for each review.
LATE_WITHOUT_PAUSE, PAUSE_S = 32, 0.0005


class BackgroundReviewer:
    """`has_learned` is called, with the core's lock, after each review that brings new policies."""

    def __init__(self, core: AgentCore, has_learned: Callable[[], None]) -> None:
        self._core, self._has_learned = core, has_learned
        # Not a lock, which Ctrl-C could leave held. If two callers each start one, the second finds nothing due.
        self._thread: threading.Thread | None = None

    def draw(self, key: Hashable, among: Among, context: Any, now: float) -> PresampledDecision | None:
        """As `AgentCore.draw`, but from the key's last policy if that would wait. None if there is no such policy."""
        core, sampler = self._core, self._core.sampler
        if key not in sampler.policies or not sampler.has_many_arms:
            return None
        if sampler.is_due(key, now):
            if not self._start(key):
                return None
        else:
            try:
                if core.lock.acquire(blocking=False):  # Ctrl-C may be raised as this returns.
                    return core.draw(key, among, context, now)
            finally:
                try:  # noqa: SIM105  Or within `suppress`.
                    core.lock.release()
                except RuntimeError:  # Another thread has it.
                    pass
        if sampler.late >= LATE_WITHOUT_PAUSE:
            time.sleep(PAUSE_S)
        return sampler.draw_late(key, now)

    def _start(self, key: Hashable) -> bool:
        """Whether a review is under way. A process that is ending starts no thread."""
        if not (self._thread and self._thread.is_alive()):
            thread = threading.Thread(target=self._review, args=(key,), name="brigand-review", daemon=True)
            try:
                thread.start()
            except RuntimeError:
                return False
            self._thread = thread
        return True

    def _review(self, key: Hashable) -> None:
        core = self._core
        with core.lock:
            if core.sampler.is_due(key, now := time.time() + core.clock_offset) and core.review(now):
                self._has_learned()
