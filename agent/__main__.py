"""The agent processes of `brigand run`: `python -m brigand.agent FD ...` forks one for each connection to the launcher.

Forking is far quicker than loading NumPy and gRPC M times, and is safe here since neither has started a thread yet.
Work comes by connection so that no secret is on a command line; both ends are one user's, so a pickle is safe too.
Errors and what is logged go back the same way.
"""

import os
import queue
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection
from typing import NoReturn

import numpy as np

from brigand.agent.rounds import copying, forwarded_logs
from brigand.common.errors import BrigandError, InputError
from brigand.common.plugins import one_line

Order = tuple[bytes, dict[str, int]]


def main() -> None:
    """Returns once every agent has failed, with the status of the last."""
    # Standard output is the launcher's own, so what a reward function prints goes to standard error.
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    ends = [int(end) for end in sys.argv[1:]]
    for place, end in enumerate(ends):
        if not os.fork():
            # An end must have one holder, or the launcher could wait for ever to write to an agent that has died.
            for other in ends[place + 1 :]:
                os.close(other)
            os.set_inheritable(end, False)
            _be_agent(Connection(end), place)
        os.close(end)
    statuses = [os.waitstatus_to_exitcode(os.wait()[1]) for _ in ends]
    sys.exit(statuses[-1] if statuses[-1] >= 0 else 128 - statuses[-1])


def _be_agent(launcher: Connection, place: int) -> NoReturn:
    np.random.seed()  # noqa: NPY002 - or reward functions would draw the same numbers on every agent.
    orders: queue.SimpleQueue[Order] = queue.SimpleQueue()
    threading.Thread(target=_read_orders, args=(launcher, orders), daemon=True).start()
    sending = threading.RLock()

    def send(message: object) -> None:
        with sending:
            launcher.send(message)

    try:
        while True:
            packed, levels = orders.get()
            try:
                worker = copying.unpack(packed, place)
            except Exception as error:
                raise InputError(f"cannot copy the reward function to agents ({one_line(error)})") from None
            worker.function()
            forwarded_logs.forward(send, levels)
            worker.run()
    except BrigandError as error:
        send(type(error)(str(error)))
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def _read_orders(launcher: Connection, orders: queue.SimpleQueue[Order]) -> None:
    """The connection closes however the launcher ends. Then all agents go, with whatever a reward function started."""
    try:
        sys.path[:] = launcher.recv()
        while True:
            orders.put(launcher.recv())
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
