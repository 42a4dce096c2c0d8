"""The agent processes of `brigand run`: `python -m brigand.agent FD ...` forks one for each pipe of orders.

Forking is far quicker than loading NumPy and gRPC M times, and is safe here since neither has started a thread yet.
Work comes by pipe so that no secret is on a command line; both ends are one user's, so a pickle is safe too.
"""

import os
import pickle
import queue
import signal
import sys
import threading
import traceback
from typing import NoReturn

import numpy as np

from brigand.agent.rounds.worker import Worker
from brigand.common.errors import BrigandError


def main() -> None:
    """Returns once every agent has failed, with the status of the last."""
    # Standard output carries errors to the launcher, so what a reward function prints goes to standard error.
    errors = os.dup(1)
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    pipes = [int(pipe) for pipe in sys.argv[1:]]
    for place, pipe in enumerate(pipes):
        if not os.fork():
            # A pipe must have one reader, or the launcher could wait for ever to write to an agent that has died.
            for other in pipes[place + 1 :]:
                os.close(other)
            os.set_inheritable(pipe, False)
            _be_agent(pipe, errors)
        os.close(pipe)
    statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in pipes]
    sys.exit(statuses[-1] if statuses[-1] >= 0 else 128 - statuses[-1])


def _be_agent(pipe: int, errors: int) -> NoReturn:
    np.random.seed()  # noqa: NPY002 - or reward functions would draw the same numbers on every agent.
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_orders, args=(pipe, orders), daemon=True).start()
    try:
        while True:
            worker: Worker = pickle.loads(orders.get())
            worker.run()
    except BrigandError as error:
        # One short write, so that agents' errors do not mingle.
        os.write(errors, pickle.dumps(type(error)(str(error)[:900])))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _read_orders(pipe: int, orders: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes however the launcher ends. Then all agents go, with whatever a reward function started."""
    reader = os.fdopen(pipe, "rb")
    try:
        sys.path[:] = pickle.load(reader)
        while True:
            orders.put(pickle.load(reader))
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
