"""Agent processes on this machine, which never outlive whoever started them."""

import os
import pickle
import selectors
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from typing import Protocol

import cloudpickle

from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError


class WorkerPool(Protocol):
    """M places where a Worker can run."""

    def assign(self, worker: Worker) -> None:
        """Have every place run it, once done with any earlier one."""

    def check(self) -> None:
        """Raise if the experiment cannot end, since no agent is left or the user's code cannot be run."""

    def close(self) -> None: ...


class LocalWorkerPool:
    def __init__(self, agents: int) -> None:
        self._orders: list[int] = []
        self._last_error: BrigandError | None = None
        with ExitStack() as ours, ExitStack() as theirs:
            try:
                readers = []
                for _ in range(agents):
                    reader, writer = os.pipe()
                    theirs.callback(os.close, reader)
                    ours.callback(os.close, writer)
                    readers.append(reader)
                    self._orders.append(writer)
                self._process = ours.enter_context(_start(readers))
            except OSError as error:
                raise InputError(f"cannot start {agents} agent processes here: {error.strerror}") from None
            ours.callback(self._kill)
            self._resources = ours.pop_all()
        self._send([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100 - "" must become the folder.

    def assign(self, worker: Worker) -> None:
        try:
            self._send(cloudpickle.dumps(worker))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"cannot copy the reward function to agents ({error}); give it as module:function"
            ) from None

    def _send(self, order: object) -> None:
        pickled = pickle.dumps(order)
        for pipe in self._orders:
            with suppress(BrokenPipeError), open(pipe, "wb", closefd=False) as writer:
                writer.write(pickled)

    def check(self) -> None:
        status, errors = self._process.poll(), self._process.stdout
        assert errors
        with suppress(EOFError), selectors.DefaultSelector() as pending:
            pending.register(errors, selectors.EVENT_READ)
            while pending.select(0):
                self._last_error = pickle.load(errors)
                if isinstance(self._last_error, InputError):
                    raise self._last_error
        if status is not None:
            raise self._last_error or ExperimentError(f"the agents died; the last with status {status}")

    def close(self) -> None:
        self._resources.close()

    def _kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)


def _start(pipes: list[int]) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", "brigand.agent", *map(str, pipes)],
        bufsize=0,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        pass_fds=pipes,
        # The agents already share the cores, and a process with a pool of threads is not safe to fork.
        env=dict(os.environ, OPENBLAS_NUM_THREADS="1"),
        # In a session of their own, Ctrl-C reaches only the launcher, which then ends them all.
        start_new_session=True,
    )
