"""Tells objects of each fork of this process, without keeping them alive."""

import os
import threading
import weakref
from functools import partial
from typing import Protocol


class Forkable(Protocol):
    def _before_fork(self) -> None: ...

    def _after_fork(self, *, in_child: bool) -> None: ...


_watching: weakref.WeakSet[Forkable] = weakref.WeakSet()
_told: list[Forkable] = []
_forking = threading.Lock()


def watch(watcher: Forkable) -> None:
    with _forking:
        _watching.add(watcher)


def _before() -> None:
    _forking.acquire()
    _told[:] = _watching
    for watcher in _told:
        watcher._before_fork()


def _after(*, in_child: bool) -> None:
    while _told:
        _told.pop()._after_fork(in_child=in_child)
    _forking.release()


os.register_at_fork(
    before=_before, after_in_parent=partial(_after, in_child=False), after_in_child=partial(_after, in_child=True)
)
