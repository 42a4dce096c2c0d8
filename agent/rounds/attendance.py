"""The stream that an agent keeps open while it has a seat: it shows that the agent lives, and says when to stop.

It runs on grpcio, whose own threads answer the server's pings even while a reward function holds the GIL.
"""

import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress

import grpc

from brigand.common.errors import BrigandError, UnavailableError
from brigand.common.rpc import status
from brigand.common.rpc.channels import open_channel
from brigand.common.rpc.methods import ATTEND
from brigand.common.rpc.urls import ServerUrl, resolve
from brigand.proto.rounds_pb2 import Notice, Seat

PAUSE_S = 0.3
# If the stream has not opened by then the server is away, and the agent's calls will wait for it too.
OPENING_S = 10.0


@contextmanager
def attending(server: ServerUrl, seat: Seat) -> Iterator[Future[None]]:
    """The future is done once pulls are of no more use."""
    attendance = _Attendance(server, seat)
    threading.Thread(target=attendance.run, name="brigand-attend", daemon=True).start()
    try:
        attendance.opened.wait(OPENING_S)  # Opening it needs the GIL, which the first pull may hold for minutes.
        yield attendance.stopped
    finally:
        attendance.end()


class _Attendance:
    def __init__(self, server: ServerUrl, seat: Seat) -> None:
        self._server, self._seat, self.stopped = server, seat, Future[None]()
        self._channel: grpc.Channel | None = None
        self.opened, self._over = threading.Event(), threading.Event()

    def run(self) -> None:
        while not self._over.is_set():
            try:
                with suppress(UnavailableError, ValueError):  # The latter if the channel has just been closed.
                    self._listen()
            except BrigandError:
                self._stop()
                self.opened.set()
                return
            self._over.wait(PAUSE_S)

    def _stop(self) -> None:
        if not self.stopped.done():
            self.stopped.set_result(None)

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
                    self.opened.set()
            except grpc.RpcError as failure:
                if any(each.key == status.FROM_SERVER[0] for each in failure.trailing_metadata() or ()):
                    ending = status.CallStatus(failure.code().value[0], "", from_server=True)
                    raise ending.error(url, self._server) from None
