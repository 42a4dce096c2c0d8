"""gRPC calls over a plain socket, for the live Agent.

grpcio cannot be used there. A process that is forked after its parent has used grpcio, even with every channel
closed, now and then inherits a held lock and hangs; and web servers fork.
"""

import socket
import time
from typing import Any
from urllib.parse import unquote

import h2.config
import h2.connection
from h2 import events
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from brigand.common.errors import BrigandError
from brigand.common.rpc import status, tls
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import JoinUrl, ServerUrl, resolve

# After this much silence the peer is pinged, and after as much again it is given up.
SILENCE_S = 4.0
# The most that is on its way in either direction. The server's pings queue behind it and must be answered in 5 s,
# so this allows links down to about 250 kbit/s.
WINDOW_BYTES = 2**17
# A gRPC message is a flag for compression, its length in four bytes, and then itself.
PREFIX_BYTES = 5


class _Session:
    """One HTTP/2 connection, with one call at a time."""

    def __init__(self, url: JoinUrl) -> None:
        self.url, self.socket = url, tls.connect(url)
        self.socket.settimeout(SILENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._http = h2.connection.H2Connection(h2.config.H2Configuration(header_encoding="utf-8"))
        self._conversations: dict[Method[Any, Any], int] = {}
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: WINDOW_BYTES})
        self._http.increment_flow_control_window(WINDOW_BYTES)

    def exchange(self, method: Method[Any, Any], message: bytes) -> tuple[dict[str, str], bytes]:
        """The headers and trailers, if the stream has ended, and the reply."""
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
                    return {"grpc-status": str(status.UNAVAILABLE)} | trailers, bytes(body[PREFIX_BYTES:])
            if method.conversation and len(body) == PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES]):
                self._conversations[method] = stream
                return {}, bytes(body[PREFIX_BYTES:])
        raise TimeoutError("it did not answer in time")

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


class H2Connection:
    """As `connection.Connection`, for one thread."""

    def __init__(self, server: ServerUrl) -> None:
        self._server = server
        self._session: _Session | None = None

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        """A connection that ends is not yet an outage: a proxy ends them at a reload, or after so many bytes."""
        outcome = self._attempt(method, request)
        if isinstance(outcome, BrigandError):
            outcome = self._attempt(method, request)
        if isinstance(outcome, BrigandError):
            raise outcome
        return outcome

    def _attempt(self, method: Method[Request, Reply], request: Request) -> Reply | BrigandError:
        """Returns an error that a new connection may not meet, and raises any other."""
        session = self._session = self._session or _Session(resolve(self._server))
        try:
            trailers, reply = session.exchange(method, request.SerializeToString())
        except (OSError, H2Error) as failure:
            self.close()
            if isinstance(failure, TimeoutError):
                raise status.unreachable(session.url.address, failure) from None
            return status.unreachable(session.url.address, failure)
        ending = status.CallStatus(
            int(trailers.get("grpc-status", 0)),
            unquote(trailers.get("grpc-message", "")),
            from_server=status.FROM_SERVER[0] in trailers,
            http_status=int(trailers.get(":status", 200)),
        )
        if not ending.code:
            return method.reply.FromString(reply)
        error = ending.error(session.url, self._server)
        if status.needs_new_connection(error):
            self.close()
            if not ending.from_server:
                return error
        raise error

    def close(self) -> None:
        if self._session:
            self._session.socket.close()
        self._session = None
