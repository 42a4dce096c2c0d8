"""gRPC's options for both ends of a connection, set in one place."""

import os

import grpc

from brigand.common.errors import BrigandError
from brigand.common.limits import MAX_MESSAGE_BYTES
from brigand.common.rpc import tls
from brigand.common.rpc.status import STATUS_OF_ERROR
from brigand.common.rpc.urls import JoinUrl

# gRPC's core would otherwise write each failed handshake to standard error.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings are the heartbeat. gRPC's own threads answer them, even while a reward function holds the GIL.
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    # Without this too, a frozen peer takes a minute to notice.
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # A fixed window. Probing for the best one costs a ping for about every second sync, and a tenth of a server's CPU.
    ("grpc.http2.bdp_probe", 0),
    ("grpc.http2.lookahead_bytes", 2**20),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    # By default a second server would silently share the port.
    ("grpc.so_reuseport", 0),
    # By default frequent pings are punished by hanging up.
    ("grpc.http2.max_ping_strikes", 0),
    # By default calls are cancelled once a thousand wait to be taken, as they do when a large fleet reports at once.
    ("grpc.server.max_pending_requests", 50_000),
    ("grpc.server.max_pending_requests_hard_limit", 100_000),
]
CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    # http_proxy is meant for the web, and gRPC would apply it even to loopback.
    ("grpc.enable_http_proxy", 0),
    # A client that fails makes a new channel, which must not inherit the old one's back-off.
    ("grpc.use_local_subchannel_pool", 1),
    # Callers repeat calls themselves.
    ("grpc.enable_retries", 0),
]


def channel_arguments(url: JoinUrl) -> tuple[grpc.ChannelCredentials, list[tuple[str, int | str]]]:
    """gRPC reports a wrong certificate as an outage, so it is checked first, as for the other transport.

    gRPC's roots are then what that check relied on, so both trust the same.
    """
    with tls.connect(url) as connection:
        credentials = grpc.ssl_channel_credentials(tls.roots_of(connection).encode())
    pinned = [("grpc.ssl_target_name_override", tls.CERTIFICATE_NAME)] if url.fingerprint else []
    return credentials, [*CLIENT_OPTIONS, *pinned]


def open_channel(url: JoinUrl) -> grpc.Channel:
    if url.secret:
        return grpc.secure_channel(url.address, *channel_arguments(url))
    return grpc.insecure_channel(url.address, CLIENT_OPTIONS)


_STATUS_CODES = {status.value[0]: status for status in grpc.StatusCode}


def status_of(error: BaseException) -> grpc.StatusCode:
    """The status with which a call that raised this ends."""
    if isinstance(error, BrigandError) and type(error) in STATUS_OF_ERROR:
        return _STATUS_CODES[STATUS_OF_ERROR[type(error)]]
    return grpc.StatusCode.INTERNAL if isinstance(error, Exception) else grpc.StatusCode.CANCELLED
