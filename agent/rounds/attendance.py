"""The stream that an agent keeps open while it has a seat: it shows that the agent lives, and says when to stop.

It runs on grpcio, whose own threads answer the server's pings even while a reward function holds the GIL.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import grpc

from brigand.common.errors import BrigandError, UnavailableError
from brigand.common.rpc import status
from brigand.common.rpc.channels import open_channel
from brigand.common.rpc.methods import ATTEND
from brigand.common.rpc.urls import ServerUrl, resolve
from brigand.proto.rounds_pb2 import Notice, Seat

PAUSE_S = 0.3


@contextmanager
def attending(server: ServerUrl, seat: Seat, stop: Callable[[], None]) -> Iterator[None]:
    """Calls `stop`, from another thread, once pulls are of no more use."""
    attendance = _Attendance(server, seat, stop)
    threading.Thread(target=attendance.run, name="brigand-attend", daemon=True).start()
    try:
        yield
    finally:
        attendance.end()


class _Attendance:
    def __init__(self, server: ServerUrl, seat: Seat, stop: Callable[[], None]) -> None:
        self._server, self._seat, self._stop = server, seat, stop
        self._channel: grpc.Channel | None = None
        self._over = threading.Event()

    def run(self) -> None:
        while not self._over.is_set():
            try:
                with suppress(UnavailableError, ValueError):  # The latter if the channel has just been closed.
                    self._listen()
            except BrigandError:
                self._stop()
                return
            self._over.wait(PAUSE_S)

    def end(self) -> None:
        self._over.set()
        if self._channel:
            self._channel.close()

    def _listen(self) -> None:
        url = resolve(self._server)
        self._channel = channel = open_channel(url)
        with channel:
            if self._over.is_set():
                return
            attend = channel.unary_stream(ATTEND.path, Seat.SerializeToString, Notice.FromString)
            try:
                for notice in attend(self._seat, metadata=status.metadata_for(url)):
                    if notice.stop:
                        self._stop()
            except grpc.RpcError as failure:
                if any(each.key == status.FROM_SERVER[0] for each in failure.trailing_metadata() or ()):
                    ending = status.CallStatus(failure.code().value[0], "", from_server=True)
                    raise ending.error(url, self._server) from None
