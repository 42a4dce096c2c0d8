"""The last syncs of Agents that are closing. However many they are, they wait for the server only once."""

import time
import warnings
from collections.abc import Callable
from functools import partial

from brigand.agent.live.process import in_uwsgi_master
from brigand.agent.live.sync.link import SyncScheduler

CLOSING_S = 5.0
# What has not reached the server this long after closing began is saved, lest the process be killed while it waits.
SAVE_AFTER_S = 1.0
LEAVE_S = 1.0


def deliver(links: list[SyncScheduler], timeout: float) -> None:
    """Get what they hold onto the server's disk in time, or else onto the local one."""
    started = time.monotonic()

    def wait(link: SyncScheduler, failed: Callable[[SyncScheduler], object], until_s: float) -> bool:
        wanted, patient = asked[link], not link.thread.given_up or timeout > CLOSING_S
        left = started + min(until_s, timeout) - time.monotonic()
        link.wait(lambda: link.flushed >= wanted or failed(link), left if patient else 0)
        return link.flushed >= wanted

    asked = {link: link.ask() for link in links}
    late = [link for link in links if not wait(link, _has_problem, SAVE_AFTER_S)]
    saved = {link: (link.unsent_rewards(), link.save_outbox()) for link in late}
    asked = {link: link.ask() for link in late}
    for link, (rewards, fate) in saved.items():
        # One with nothing of its own to send waits only while the server is taking what others have left.
        if wait(link, SyncScheduler.lasting_problem if fate else _is_idle, timeout):
            continue
        if rewards:
            why = link.problem or "the server did not answer"
            warnings.warn(f"{link.name}: {rewards} rewards were not sent: {why}; {fate}", stacklevel=6)
        waited_in_full = timeout >= CLOSING_S and time.monotonic() >= started + (timeout if fate else SAVE_AFTER_S)
        link.thread.given_up |= waited_in_full and (bool(fate) or link is late[-1])


def _has_problem(link: SyncScheduler) -> bool:
    return link.problem is not None


def _is_idle(link: SyncScheduler) -> bool:
    return not (link.connected and link.delivering)


def leave(links: list[SyncScheduler]) -> None:
    until = time.monotonic() + LEAVE_S
    for link in links:
        link.leave()
    for link in links:
        link.wait(partial(_is_gone, link), until - time.monotonic())
    for link in links if in_uwsgi_master() else ():
        link.thread.wait_until_idle(until - time.monotonic())


def _is_gone(link: SyncScheduler) -> bool:
    return link not in link.thread.clients or link.thread.given_up
