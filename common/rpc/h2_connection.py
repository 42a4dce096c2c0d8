"""gRPC calls over a plain socket, for the live Agent.

grpcio cannot be used there. A process that is forked after its parent has used grpcio, even with every channel
closed, now and then inherits a held lock and hangs; and web servers fork.
"""

import socket
from typing import Any
from urllib.parse import unquote

import h2.connection
from h2.config import H2Configuration
from h2.events import DataReceived, Event, ResponseReceived, StreamEnded, StreamReset, TrailersReceived
from h2.exceptions import H2Error
from h2.settings import SettingCodes

from brigand.common.errors import AccessError, UnavailableError
from brigand.common.limits import MAX_MESSAGE_BYTES
from brigand.common.rpc import status, tls
from brigand.common.rpc.methods import Method, Reply, Request
from brigand.common.rpc.urls import JoinUrl, ServerUrl, resolve

# A working server sends pings more often than this, even while a call waits for its disk.
SILENCE_S = 8.0
# A gRPC message is a flag for compression, its length in four bytes, and then itself.
PREFIX_BYTES = 5


class _Session:
    """One HTTP/2 connection, with one call at a time."""

    def __init__(self, url: JoinUrl) -> None:
        self.url, self.socket = url, tls.connect(url)
        self.socket.settimeout(SILENCE_S)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._http = h2.connection.H2Connection(H2Configuration(header_encoding="utf-8"))
        self._conversations: dict[Method[Any, Any], int] = {}
        self._http.initiate_connection()
        self._http.update_settings({SettingCodes.INITIAL_WINDOW_SIZE: MAX_MESSAGE_BYTES})
        self._http.increment_flow_control_window(MAX_MESSAGE_BYTES)

    def exchange(self, method: Method[Any, Any], message: bytes) -> tuple[dict[str, str], bytes]:
        """The trailers, if the stream has ended, and the reply."""
        http, stream = self._http, self._conversations.pop(method, None) or self._open(method)
        unsent, body = memoryview(len(message).to_bytes(PREFIX_BYTES) + message), bytearray()
        trailers: dict[str, str] = {}
        while True:
            while unsent and (room := min(http.local_flow_control_window(stream), http.max_outbound_frame_size)) > 0:
                http.send_data(stream, bytes(unsent[:room]), end_stream=len(unsent) <= room and not method.conversation)
                unsent = unsent[room:]
            for event in self._converse():
                if getattr(event, "stream_id", None) != stream:
                    continue
                if isinstance(event, ResponseReceived | TrailersReceived):
                    trailers.update((str(name), str(value)) for name, value in event.headers)
                elif isinstance(event, DataReceived):
                    body += event.data
                    http.acknowledge_received_data(event.flow_controlled_length, stream)
                elif isinstance(event, StreamEnded | StreamReset):
                    return {"grpc-status": str(status.UNAVAILABLE)} | trailers, bytes(body[PREFIX_BYTES:])
            if method.conversation and len(body) == PREFIX_BYTES + int.from_bytes(body[1:PREFIX_BYTES]):
                self._conversations[method] = stream
                return {}, bytes(body[PREFIX_BYTES:])

    def _open(self, method: Method[Any, Any]) -> int:
        url, stream = self.url, self._http.get_next_available_stream_id()
        headers = {":method": "POST", ":scheme": "https" if url.secret else "http", ":path": method.path}
        headers |= {":authority": url.address, "content-type": "application/grpc", "te": "trailers"}
        headers["grpc-timeout"] = f"{method.deadline_s:.0f}S"
        self._http.send_headers(stream, [*headers.items(), *status.metadata_for(url)])
        return stream

    def _converse(self) -> list[Event]:
        self.socket.sendall(self._http.data_to_send())
        if not (received := self.socket.recv(2**16)):
            raise ConnectionError("the connection was closed")
        return self._http.receive_data(received)


class H2Connection:
    """As `connection.Connection`, for one thread."""

    def __init__(self, server: ServerUrl) -> None:
        self._server = server
        self._session: _Session | None = None

    def call(self, method: Method[Request, Reply], request: Request) -> Reply:
        session = self._session = self._session or _Session(resolve(self._server))
        try:
            trailers, reply = session.exchange(method, request.SerializeToString())
        except (OSError, H2Error) as failure:
            self.close()
            raise status.unreachable(session.url.address, failure) from None
        code = int(trailers.get("grpc-status", 0))
        if not code:
            return method.reply.FromString(reply)
        details, from_server = unquote(trailers.get("grpc-message", "")), status.FROM_SERVER[0] in trailers
        error = status.error_of(code, details, session.url, self._server, from_server=from_server)
        if isinstance(error, UnavailableError | AccessError):
            self.close()
        raise error

    def close(self) -> None:
        if self._session:
            self._session.socket.close()
        self._session = None
