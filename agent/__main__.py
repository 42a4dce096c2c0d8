"""An agent process as `brigand run` starts it. Its work comes on standard input, so no secret is on its command line.

Both ends of that pipe belong to one user on one machine, which is why a pickle is safe there.
"""

import os
import pickle
import queue
import signal
import sys
import threading

from brigand.agent.worker import Worker
from brigand.common.errors import BrigandError


def main() -> None:
    # Standard output carries the error to the launcher, so what a reward function prints goes to standard error.
    errors = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    sys.stdout = sys.stderr
    orders: queue.SimpleQueue[bytes] = queue.SimpleQueue()
    threading.Thread(target=_read_orders, args=(orders,), daemon=True).start()
    try:
        while True:
            worker: Worker = pickle.loads(orders.get())
            worker.run()
    except BrigandError as error:
        with errors:
            pickle.dump(error, errors)
        os._exit(1)


def _read_orders(orders: queue.SimpleQueue[bytes]) -> None:
    """The pipe closes however the launcher ends. Then this process goes, with whatever a reward function started."""
    pipe = os.fdopen(os.dup(0), "rb")
    try:
        sys.path[:] = pickle.load(pipe)
        while True:
            orders.put(pickle.load(pipe))
    finally:
        os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    main()
