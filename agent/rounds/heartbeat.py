"""Showing that an agent lives where a proxy answers the server's pings for it.

A thread beats. A reward function may hold the GIL for minutes, so an agent that has one also starts this module as a
process, which beats for as long as its parent is neither gone nor stopped.
"""

import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

from brigand.common.errors import BrigandError
from brigand.common.rpc.connection import Connection
from brigand.common.rpc.search_methods import HEARTBEAT
from brigand.common.rpc.urls import ServerUrl
from brigand.proto.rounds_pb2 import Seat

# As often as gRPC pings.
BEAT_S = 3.0


@contextmanager
def beating(server: ServerUrl, seat: Seat, *, may_hold_gil: bool) -> Iterator[None]:
    with ExitStack() as stack:
        if may_hold_gil:
            command = [sys.executable, "-P", "-m", __name__]
            process = stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, bufsize=0))
            stack.callback(process.kill)
            assert process.stdin
            with suppress(BrokenPipeError):  # By pipe, so that no secret is on a command line.
                process.stdin.write(pickle.dumps((server, seat.SerializeToString(), os.getpid())))
        # The server misses only beats that have begun, and the first pull may keep the thread from running.
        with suppress(BrigandError), closing(Connection(server)) as connection:
            connection.call(HEARTBEAT, seat)
        over = threading.Event()
        stack.callback(over.set)
        threading.Thread(
            target=_beat, args=(server, seat, over, lambda: True), name="brigand-beat", daemon=True
        ).start()
        yield


def _beat(server: ServerUrl, seat: Seat, over: threading.Event, lives: Callable[[], bool]) -> None:
    # A connection of its own, since a beat that times out drops the connection that it was on.
    connection = Connection(server)
    while not over.is_set():
        if lives():
            with suppress(BrigandError):
                connection.call(HEARTBEAT, seat)
        over.wait(BEAT_S)
    connection.close()


def main() -> None:
    server, seat, parent = pickle.load(sys.stdin.buffer)
    over = threading.Event()

    def parent_runs() -> bool:
        if os.getppid() != parent:
            over.set()
            return False
        with suppress(OSError):  # Without /proc, only a stop of the whole process group is noticed.
            return Path(f"/proc/{parent}/stat").read_text().rpartition(")")[2].split()[0] not in "Tt"
        return True

    _beat(server, Seat.FromString(seat), over, parent_runs)


if __name__ == "__main__":
    with suppress(KeyboardInterrupt, EOFError):
        main()
