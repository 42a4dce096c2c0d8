"""The decision log: a record of each decision and reward, written by a thread of its own so that nobody waits."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from pydantic_core import from_json, to_json

from brigand.common.errors import InputError

log = logging.getLogger(__name__)

Record = dict[str, Any]
LogTarget = str | os.PathLike[str] | Callable[[Record], object]

# What may wait for a slow disk or function. Past that, records are dropped and counted.
MAX_WAITING_BYTES = 128 * 2**20
BATCH_BYTES = 2**20
PAUSE_S = 0.25
# What Python takes to hold a line, beyond its text.
_LINE_OVERHEAD = 50
# Filling these in takes half as long as encoding a dict, and lets a list of arms be encoded once.
_DECISION = (
    b'{"type":"decision","experiment":%b,"id":"%x-%d","time":%b,"arm":%b,"probability":%b,"eligible":%b,"context":%b}\n'
)
_REWARD = b'{"type":"reward","experiment":%b,"id":"%x-%d","time":%b,"reward":%b}\n'


class DecisionLog:
    """Appends JSON Lines to a file, or calls a function with each record.

    Any number of processes may share one file: each write is whole lines, in append mode. The file is opened for each
    write, so it can be rotated by renaming it.
    """

    def __init__(self, target: LogTarget, experiment: str) -> None:
        self._experiment, self._name, self._closed = experiment, to_json(experiment), False
        self._eligible: tuple[tuple[str, ...], bytes] = ((), b"[]")
        self._function = target if callable(target) else None
        self._path = Path() if callable(target) else writable(target)
        self.after_fork()
        self._start()

    def after_fork(self) -> None:
        """In the child. What is waiting is the parent's to write."""
        self._waiting: deque[bytes] = deque()
        # One for each flush, set once the lines that were waiting before it have been written.
        self._flushes: deque[threading.Event] = deque()
        self._wake, self._lock = threading.Event(), threading.Lock()
        self._started = self._torn = False
        self.dropped = 0

    def decision(
        self,
        issuer: int,
        serial: int,
        time: float,
        arm: str,
        probability: float,
        eligible: tuple[str, ...],
        context: Mapping[str, Any] | None,
    ) -> None:
        try:
            listed, encoded = self._eligible
            if eligible is not listed:
                _, encoded = self._eligible = eligible, to_json(eligible)
            given = b"null" if context is None else to_json(dict(context), inf_nan_mode="null", fallback=_plain)
            choice = to_json(arm), to_json(probability), encoded, given
        except ValueError as error:
            return self._drop(1, f"a record cannot be written as JSON: {error}")
        return self._add(_DECISION % (self._name, issuer, serial, to_json(time), *choice))

    def reward(self, experiment: str, issuer: int, serial: int, time: float, value: float) -> None:
        """A token may be another experiment's."""
        name = self._name if experiment == self._experiment else to_json(experiment)
        self._add(_REWARD % (name, issuer, serial, to_json(time), to_json(value)))

    def _add(self, line: bytes) -> None:
        """Lines are made by the caller, since the thread could not keep up with a busy one while they share the GIL."""
        backlog = len(self._waiting) * (len(line) + _LINE_OVERHEAD)
        if backlog > MAX_WAITING_BYTES:
            return self._drop(1, "records come faster than they can be written")
        self._waiting.append(line)
        if not self._started:
            self._start()
        elif backlog > BATCH_BYTES and not self._wake.is_set():
            self._wake.set()
        return None

    def flush(self, timeout: float | None) -> None:
        """Wait until all records so far have been written or dropped."""
        if self._started and not self._closed:
            self._flushes.append(done := threading.Event())
            self._wake.set()
            done.wait(timeout and min(timeout, threading.TIMEOUT_MAX))

    def close(self) -> None:
        """Ends the thread once it has written what is waiting. To wait for that, flush first."""
        self._closed = True
        self._wake.set()

    def _start(self) -> None:
        with self._lock:
            if not self._started:
                self._started = True
                threading.Thread(target=self._run, name="brigand-log", daemon=True).start()

    def _run(self) -> None:
        while self._waiting or self._flushes or not self._closed:
            self._wake.wait(PAUSE_S)
            self._wake.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            lines = [self._waiting.popleft() for _ in range(len(self._waiting))]
            if self._function:
                self._call(self._function, lines)
            elif lines:
                self._append(lines)
            for done in flushes:
                done.set()

    def _call(self, function: Callable[[Record], object], lines: list[bytes]) -> None:
        for line in lines:
            try:
                function(from_json(line))
            except Exception as error:
                self._drop(1, f"the function raised {error!r:.200}")

    def _append(self, lines: list[bytes]) -> None:
        # A line that a full disk cut short must not take the next one with it.
        start = b"\n" if self._torn else b""
        text, written = start + b"".join(lines), 0
        try:
            with open(self._path, "ab", buffering=0, opener=_private) as file:
                while written < len(text):
                    written += file.write(memoryview(text)[written:])
        except OSError as error:
            self._drop(len(lines) - text.count(b"\n", len(start), written), f"{self._path}: {error.strerror}")
        if written:
            self._torn = text[written - 1 : written] != b"\n"

    def _drop(self, records: int, why: str) -> None:
        with self._lock:
            first, self.dropped = not self.dropped, self.dropped + records
        if first:
            log.warning("%s: the decision log is dropping records, and counts them: %s", self._experiment, why)


def writable(target: str | os.PathLike[str]) -> Path:
    """The log's path, tried now so that a wrong one shows at the start."""
    try:
        path = Path(target).absolute()
        if not path.is_fifo():  # Opening one would wait for its reader.
            open(path, "ab", opener=_private).close()
    except TypeError:
        raise InputError(f"log must be a path or a function, not {target!r:.80}") from None
    except OSError as error:
        raise InputError(f"cannot write the log {target}: {error.strerror}; check its folder and permissions") from None
    return path


def _private(path: str, flags: int) -> int:
    """Contexts describe people, so a new file is its owner's alone."""
    return os.open(path, flags, 0o600)


def _plain(value: Any) -> Any:
    """NumPy's scalars as numbers, and anything else as text."""
    return value.item() if hasattr(value, "item") else str(value)
