"""Agents on this machine, which never outlive whoever started them."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import Protocol

from brigand.agent.rounds import copying, forwarded_logs
from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError

# How long the last of what agents logged may take to arrive, if something that they started keeps a connection open.
LAST_WORDS_S = 1.0


class WorkerPool(Protocol):
    """M places where a Worker can run."""

    def assign(self, worker: Worker) -> None:
        """Have every place run it, once done with any earlier one."""

    def check(self) -> None:
        """Raise if the experiment cannot end, since no agent is left or the user's code cannot be run."""

    def close(self) -> None: ...


class LocalWorkerPool:
    """Processes; or, for a function that cannot be copied to them, as one that holds a client, threads of this one."""

    def __init__(self, agents: int) -> None:
        self._agents: list[Connection] = []
        self._errors: list[BrigandError] = []
        self._threads: list[threading.Thread] = []
        self._dismissed = threading.Event()
        with ExitStack() as ours, ExitStack() as theirs:
            try:
                ends = []
                for _ in range(agents):
                    our_end, their_end = Pipe()
                    self._agents.append(ours.enter_context(our_end))
                    ends.append(theirs.enter_context(their_end).fileno())
                self._process = ours.enter_context(_start(ends))
            except OSError as error:
                raise InputError(f"cannot start {agents} agent processes here: {error.strerror}") from None
            self._listener = threading.Thread(target=self._listen, name="brigand-agents", daemon=True)
            self._listener.start()
            ours.callback(self._listener.join, LAST_WORDS_S)
            ours.callback(self._kill)
            self._resources = ours.pop_all()
        self._send([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100 - "" must become the folder.

    def assign(self, worker: Worker) -> None:
        try:
            packed = copying.pack(worker)
        except Exception:  # Each class refuses to be pickled in its own way.
            self._threads = [threading.Thread(target=self._run_here, args=(worker,), daemon=True) for _ in self._agents]
            for thread in self._threads:
                thread.start()
        else:
            self._send((packed, forwarded_logs.levels()))

    def _run_here(self, worker: Worker) -> None:
        try:
            worker.run(self._dismissed)
        except BrigandError as error:
            self._errors.append(error)

    def _send(self, order: object) -> None:
        for agent in self._agents:
            with suppress(ConnectionError):
                agent.send(order)

    def _listen(self) -> None:
        living = set(self._agents)
        with suppress(OSError):  # The pool has been closed.
            while living:
                for agent in living.intersection(wait(list(living))):
                    try:
                        message = agent.recv()
                    except (EOFError, ConnectionError):
                        living.remove(agent)
                        continue
                    if isinstance(message, BrigandError):
                        self._errors.append(message)
                    else:
                        forwarded_logs.deliver(message)

    def check(self) -> None:
        if (status := self._process.poll()) is not None:
            self._listener.join(LAST_WORDS_S)
        for error in self._errors:
            if isinstance(error, InputError) or 0 < len(self._threads) <= len(self._errors):
                raise error
        if status is not None:
            raise (
                self._errors[-1] if self._errors else ExperimentError(f"the agents died; the last with status {status}")
            )

    def close(self) -> None:
        for thread in self._threads:
            thread.join(LAST_WORDS_S / len(self._threads))
        self._dismissed.set()
        self._resources.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _start(ends: list[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "brigand.agent", *map(str, ends)],
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        pass_fds=ends,
        # The agents already share the cores, and a process with a pool of threads is not safe to fork.
        env=dict(os.environ, OPENBLAS_NUM_THREADS="1"),
        # In a session of their own, Ctrl-C reaches only the launcher, which then ends them all.
        start_new_session=True,
    )
