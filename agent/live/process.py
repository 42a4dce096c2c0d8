"""The forks and the end of this process, however they come about."""

import mmap
import os
import signal
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import current_process, parent_process
from multiprocessing.util import Finalize, is_exiting, register_after_fork
from typing import Any

HAS_GIL: bool = getattr(sys, "_is_gil_enabled", lambda: True)()
_LAST_THREAD = "brigand-exit"
_MADV_WIPEONFORK = 18
# The longest that SIGTERM's handler waits, since the code that it interrupted may hold a lock that is needed.
_HANDLER_WAIT_S = 3.0
# A main thread that has not begun to handle SIGTERM after this long has missed it.
_MISSED_S = 1.0

# A server written in C, such as uWSGI, forks without telling Python. On Linux the kernel then clears this byte, which
# is a tenth as costly to look at as the process's id.
UNFORKED = mmap.mmap(-1, 1, flags=mmap.MAP_PRIVATE)
UNFORKED[0] = 1
if sys.platform == "linux":
    with suppress(OSError):
        UNFORKED.madvise(_MADV_WIPEONFORK)


class ProcessHooks:
    """`after_fork` is told whether it is in the child, and whether `before_fork` was called.

    `at_exit` runs at a normal exit, and `at_signal` before SIGTERM ends a process that has no handler for it.
    """

    def __init__(
        self,
        before_fork: Callable[[], None],
        after_fork: Callable[[bool, bool], None],
        at_exit: Callable[[], None],
        at_signal: Callable[[], None],
    ) -> None:
        self._after_fork, self._at_exit, self._at_signal = after_fork, at_exit, at_signal
        self._pid = os.getpid()
        self._finalizer: Finalize[None] | None = None
        self._raise_signal: Callable[[int], None] | None = None
        self._wakeup_fd: int | None = None
        os.register_at_fork(
            before=before_fork, after_in_parent=lambda: after_fork(False, True), after_in_child=self._in_child
        )
        # A child of multiprocessing clears its finalizers once it has imported the main module.
        register_after_fork(self, ProcessHooks._finalize_again)

    def _in_child(self, announced: bool = True) -> None:
        if self._wakeup_fd is not None:
            _replace_wakeup_fd(self._wakeup_fd, -1)  # Or this process's signals would pass for its parent's.
            self._wakeup_fd = None
        self._after_fork(True, announced)
        self._pid, self._finalizer, UNFORKED[0] = os.getpid(), None, 1

    def notice_fork(self) -> None:
        """Call when `UNFORKED` is clear, and now and then for systems that do not clear it."""
        if self._pid != os.getpid():
            with _noticing:
                if self._pid != os.getpid():
                    self._in_child(announced=False)

    def watch_end(self) -> None:
        """Call in each process that has something to do at its end."""
        current = threading.current_thread()
        if is_exiting() and not current.daemon and current is not threading.main_thread():
            self._after_threads()  # The finalizers have run already.
        if not (self._finalizer and self._finalizer.still_active()):
            # Unlike atexit, this also runs in the children of multiprocessing.
            self._finalizer = Finalize(None, self._after_threads, exitpriority=100)
        if "uwsgi" not in sys.modules and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            with suppress(ValueError):  # Only the main thread may.
                signal.signal(signal.SIGTERM, self._on_sigterm)
        if _is_child() and self._wakeup_fd is None and signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            self._watch_for_missed_sigterm()
        if "uvicorn" in sys.modules and not self._raise_signal:
            # Once it has shut down, uvicorn puts back the handler that it found, whatever was set since, and raises the
            # signal again. No other step between the last request and the end of the process can be hooked.
            self._raise_signal, signal.raise_signal = signal.raise_signal, self._before_raising

    def _finalize_again(self) -> None:
        if self._finalizer:
            self.watch_end()

    def _after_threads(self) -> None:
        """Those children run their finalizers before they wait for their threads, which may still be deciding."""

        def busy() -> list[threading.Thread]:
            return [thread for thread in threading.enumerate() if not thread.daemon and thread.name != _LAST_THREAD]

        def outlast() -> None:
            while threads := [thread for thread in busy() if thread.is_alive()]:
                threads[0].join()
            self._at_exit()

        if set(busy()) <= {threading.main_thread()}:
            self._at_exit()
        else:
            threading.Thread(target=outlast, name=_LAST_THREAD, daemon=False).start()

    def _on_sigterm(self, *_: object) -> None:
        def end() -> None:
            try:
                self._at_signal()
            finally:
                if fatal:
                    os.kill(os.getpid(), signal.SIGTERM)

        # If a later handler has passed the signal on, ending the process is its business.
        if fatal := signal.getsignal(signal.SIGTERM) == self._on_sigterm:
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
        thread = threading.Thread(target=end, name=_LAST_THREAD)
        thread.start()
        thread.join(_HANDLER_WAIT_S)

    def _watch_for_missed_sigterm(self) -> None:
        """Python misses a signal that comes just as the main thread blocks, and a Pool waits for its workers' end."""

        def watch() -> None:
            while numbers := reading.recv(64):
                if signal.SIGTERM in numbers:
                    time.sleep(_MISSED_S)
                    if signal.getsignal(signal.SIGTERM) == self._on_sigterm:
                        try:
                            self._at_signal()
                        finally:
                            os._exit(128 + signal.SIGTERM)

        reading, writing = socket.socketpair()
        writing.setblocking(False)
        if _replace_wakeup_fd(-1, writing.fileno()):
            self._wakeup_fd = writing.detach()
            threading.Thread(target=watch, name="brigand-sigterm", daemon=True).start()
        else:
            reading.close()
            writing.close()

    def _before_raising(self, number: int) -> None:
        assert self._raise_signal
        if signal.getsignal(number) in (signal.SIG_DFL, self._on_sigterm):
            self._at_exit()
        self._raise_signal(number)


_noticing = threading.Lock()


def _is_child() -> bool:
    """Of multiprocessing. One that was spawned has no parent yet while it imports the main module."""
    return bool(parent_process() or getattr(current_process(), "_inheriting", False))


def _replace_wakeup_fd(old: int, new: int) -> bool:
    """Unless it is another, such as asyncio's, or this is not the main thread."""
    with suppress(ValueError):
        if (found := signal.set_wakeup_fd(new)) == old:
            return True
        signal.set_wakeup_fd(found)
    return False


def in_uwsgi_master() -> bool:
    """It forks without taking the GIL, so a thread of ours that held it then would hang the worker."""
    uwsgi: Any = sys.modules.get("uwsgi")
    return hasattr(uwsgi, "masterpid") and uwsgi.worker_id() == 0 and uwsgi.masterpid() in (0, os.getpid())


def after_uwsgi_fork(hook: Callable[[], None]) -> None:
    uwsgi: Any = sys.modules["uwsgi"]
    earlier = getattr(uwsgi, "post_fork_hook", lambda: None)
    uwsgi.post_fork_hook = lambda: (hook(), earlier())  # type: ignore[func-returns-value]
