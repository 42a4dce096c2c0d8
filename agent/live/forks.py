"""Tells objects of each fork of this process, without keeping them alive, and of its end."""

import os
import threading
import weakref
from collections.abc import Callable
from functools import partial
from multiprocessing.util import Finalize, is_exiting
from typing import Protocol

from brigand.agent.live.sync_thread import SyncThread


class Forkable(Protocol):
    def _before_fork(self) -> None: ...

    def _after_fork(self, *, in_child: bool) -> None: ...


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()
_told: list[Forkable] = []
_forking = threading.Lock()
_LAST_THREAD = "brigand-exit"


def watch(watcher: Forkable) -> None:
    with _forking:
        _watching.add(watcher)


def at_exit(last: Callable[[], None]) -> "Finalize[None]":
    """Unlike atexit, this also runs in the children that multiprocessing forks."""
    current = threading.current_thread()
    if is_exiting() and not current.daemon and current is not threading.main_thread():
        _after_threads(last)  # The finalizers have run already.
    return Finalize(None, _after_threads, (last,), exitpriority=100)


def _after_threads(last: Callable[[], None]) -> None:
    """Those children run their finalizers before they wait for their threads, which may still be deciding."""

    def busy() -> list[threading.Thread]:
        return [thread for thread in threading.enumerate() if not thread.daemon and thread.name != _LAST_THREAD]

    def outlast() -> None:
        while threads := [thread for thread in busy() if thread.is_alive()]:
            threads[0].join()
        last()

    if set(busy()) <= {threading.main_thread()}:
        last()
    else:
        threading.Thread(target=outlast, name=_LAST_THREAD, daemon=False).start()


def _before() -> None:
    _forking.acquire()
    _told[:] = _watching
    for watcher in _told:
        watcher._before_fork()
    SyncThread.before_fork()


def _after(*, in_child: bool) -> None:
    SyncThread.after_fork(in_child=in_child)
    while _told:
        _told.pop()._after_fork(in_child=in_child)
    _forking.release()


os.register_at_fork(
    before=_before, after_in_parent=partial(_after, in_child=False), after_in_child=partial(_after, in_child=True)
)
