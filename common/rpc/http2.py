"""gRPC calls on one HTTP/2 connection, made by the calling thread on a plain socket.

grpcio's client passes each message through three threads, lets a large one hold up the pings that keep its connection
open, and now and then hangs in a process that was forked after its parent used it.
"""

import os
import socket
import time
from contextlib import suppress
from typing import Any
from urllib.parse import unquote

import h2.config
import h2.connection
from h2 import events
from h2.settings import SettingCodes

from brigand.common.rpc import status, tls
from brigand.common.rpc.methods import Method
from brigand.common.rpc.urls import JoinUrl

# After this much silence the peer is pinged, and after as much again it is given up.
SILENCE_S = 4.0
# The most that is on its way in either direction. The server's pings queue behind it and must be answered in 5 s,
# so this allows links down to about 250 kbit/s.
WINDOW_BYTES = 2**17
# A gRPC message is a flag for compression, its length in four bytes, and then itself.
PREFIX_BYTES = 5


class Session:
    """One call at a time. After an exception it must be closed."""

    def __init__(self, url: JoinUrl) -> None:
        self.url, self.socket, self._pid = url, tls.connect(url), os.getpid()
        self.socket.settimeout(SILENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self._conversations: dict[Method[Any, Any], int] = {}
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES})
        self._http.increment_flow_control_window(WINDOW_BYTES)

    @property
    def inherited(self) -> bool:
        """Whether it came through a fork. The parent goes on using the socket, so a child may only close it."""
        return self._pid != os.getpid()

    def exchange(self, method: Method[Any, Any], message: bytes) -> bytes | status.CallStatus:
        """The reply, or how the call failed."""
        http, stream = self._http, self._conversations.pop(method, None) or self._open(method)
        unsent, body = memoryview(len(message).to_bytes(PREFIX_BYTES) + message), bytearray()
        trailers: dict[str, str] = {}
        allowance, progressed_at, ended = WINDOW_BYTES, time.monotonic(), False
        while time.monotonic() - progressed_at < method.deadline_s:
            while unsent and (room := min(http.local_flow_control_window(stream), 2**14, allowance)) > 0:
                http.send_data(stream, bytes(unsent[:room]), end_stream=len(unsent) <= room and not method.conversation)
                unsent, allowance, progressed_at = unsent[room:], allowance - room, time.monotonic()
                if not allowance:
                    http.ping(bytes(8))  # Its answer shows that all before it has arrived.
            for event in self._send_and_receive():
                if isinstance(event, events.PingAckReceived):
                    allowance = WINDOW_BYTES
                elif isinstance(event, events.ConnectionTerminated):
                    raise ConnectionResetError("the connection was closed")
                elif getattr(event, "stream_id", None) != stream:
                    continue
                elif isinstance(event, events.ResponseReceived | events.TrailersReceived):
                    trailers.update((str(name), str(value)) for name, value in event.headers)
                elif isinstance(event, events.DataReceived):
                    body += event.data
                    http.acknowledge_received_data(event.flow_controlled_length, stream)
                    progressed_at = time.monotonic()
                else:
                    ended |= isinstance(event, events.StreamEnded | events.StreamReset)
                if ended or trailers.get(":status", "200") != "200":
                    return ending if (ending := _status_in(trailers)).code else bytes(body[PREFIX_BYTES:])
            if method.conversation and len(body) == PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES]):
                self._conversations[method] = stream
                return bytes(body[PREFIX_BYTES:])
        raise TimeoutError("it did not answer in time")

    def interrupt(self) -> None:
        """From any thread: the call under way fails at once."""
        with suppress(OSError):
            socket.socket.shutdown(self.socket, socket.SHUT_RDWR)  # SSLSocket's own would first turn TLS off.

    def _open(self, method: Method[Any, Any]) -> int:
        url, stream = self.url, self._http.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "https" if url.secret else "http", ":path": method.path}
        headers |= {":authority": url.address, "content-type": "application/grpc", "te": "trailers"}
        self._http.send_headers(stream, [*headers.items(), *status.metadata_for(url)])
        return stream

    def _send_and_receive(self) -> list[events.Event]:
        self.socket.sendall(self._http.data_to_send())
        try:
            received = self.socket.recv(2**16)
        except TimeoutError:
            # A server pings by itself while a call waits for its disk, but a proxy does not pass that on.
            self._http.ping(bytes(8))
            self.socket.sendall(self._http.data_to_send())
            received = self.socket.recv(2**16)
        if not received:
            raise ConnectionResetError("the connection was closed")
        return self._http.receive_data(received)


def _status_in(trailers: dict[str, str]) -> status.CallStatus:
    return status.CallStatus(
        int(trailers.get("grpc-status", status.UNAVAILABLE)),
        unquote(trailers.get("grpc-message", "")),
        from_server=status.FROM_SERVER[0] in trailers,
        http_status=int(trailers.get(":status", 200)),
    )
