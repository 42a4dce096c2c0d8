"""Reviews on a thread of their own, for an Agent with so many arms that `choose` must not wait for one."""

import threading
import time
from collections.abc import Callable, Hashable
from contextlib import suppress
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
        self._running = threading.Lock()

    def draw(self, key: Hashable, among: Among, context: Any, now: float) -> PresampledDecision | None:
        """As `AgentCore.draw`, but from the key's last policy if that would wait. None if there is no such policy."""
        core, sampler = self._core, self._core.sampler
        if key not in sampler.policies or not sampler.has_many_arms:
            return None
        if sampler.is_due(key, now):
            if not self._start(key):
                return None
        elif core.lock.acquire(blocking=False):
            try:
                return core.draw(key, among, context, now)
            finally:
                core.lock.release()
        if sampler.late >= LATE_WITHOUT_PAUSE:
            time.sleep(PAUSE_S)
        return sampler.draw_late(key, now)

    def _start(self, key: Hashable) -> bool:
        """Whether a review is under way. A process that is ending starts no thread."""
        if not self._running.acquire(blocking=False):
            return True
        with suppress(RuntimeError):
            threading.Thread(target=self._review, args=(key,), name="brigand-review", daemon=True).start()
            return True
        self._running.release()
        return False

    def _review(self, key: Hashable) -> None:
        core = self._core
        try:
            with core.lock:
                if core.sampler.is_due(key, now := time.time() + core.clock_offset) and core.review(now):
                    self._has_learned()
        finally:
            self._running.release()
