"""Agent processes on this machine, which never outlive whoever started them."""

import os
import pickle
import signal
import subprocess
import sys
from contextlib import suppress
from typing import Protocol

import cloudpickle

from brigand.agent.worker import Worker
from brigand.common.errors import BrigandError, ExperimentError, InputError


class Crew(Protocol):
    """M places where a Worker can run."""

    def assign(self, worker: Worker) -> None:
        """Have every place run it, once done with any earlier one."""

    def check(self) -> None:
        """Raise if the experiment cannot end, since no agent is left or the user's code cannot be run."""

    def close(self) -> None: ...


class LocalCrew:
    def __init__(self, agents: int) -> None:
        # An agent's arrays are small, and a pool of threads for them only slows its start.
        environment = {"OPENBLAS_NUM_THREADS": "1"} | dict(os.environ)
        command = [sys.executable, "-P", "-m", "brigand.agent"]
        self._processes: list[subprocess.Popen[bytes]] = []
        self._last_error: BrigandError | None = None
        try:
            for _ in range(agents):
                # In a session of its own, Ctrl-C reaches only the launcher, which then ends the whole group.
                pipe = subprocess.PIPE
                process = subprocess.Popen(command, stdin=pipe, stdout=pipe, env=environment, start_new_session=True)
                self._processes.append(process)
            self._send([os.path.abspath(entry) for entry in sys.path])  # noqa: PTH100 - "" must become the folder.
        except OSError as error:
            self.close()
            raise InputError(f"cannot start {agents} agent processes here: {error.strerror}") from None

    def assign(self, worker: Worker) -> None:
        try:
            self._send(cloudpickle.dumps(worker))
        except (pickle.PicklingError, TypeError) as error:
            raise InputError(
                f"cannot copy the reward function to agents ({error}); give it as module:function"
            ) from None

    def _send(self, order: object) -> None:
        pickled = pickle.dumps(order)
        for process in self._processes:
            assert process.stdin
            with suppress(BrokenPipeError):
                process.stdin.write(pickled)
                process.stdin.flush()

    def check(self) -> None:
        for process in [process for process in self._processes if process.poll() is not None]:
            self._processes.remove(process)
            said = _end(process)
            ended = ExperimentError(f"the agents died; the last with status {process.returncode}")
            self._last_error = pickle.loads(said) if said else ended
            if isinstance(self._last_error, InputError):
                raise self._last_error
        if self._last_error and not self._processes:
            raise self._last_error

    def close(self) -> None:
        for process in self._processes:
            _kill(process)
        for process in self._processes:
            _end(process)


def _kill(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _end(process: subprocess.Popen[bytes]) -> bytes:
    """Returns what it wrote."""
    _kill(process)
    return process.communicate()[0]
