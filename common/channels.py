"""Both ends of a connection: gRPC's options, set in one place, and how errors cross the wire."""

import hashlib
import os
import socket
import ssl
from pathlib import Path

import grpc

from brigand.common import errors
from brigand.common.limits import MAX_MESSAGE_BYTES
from brigand.common.urls import JoinUrl

# gRPC's core would otherwise write each failed handshake to standard error.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")

PROTOCOL_HEADER, PROTOCOL = "brigand-protocol", "1"
# The name in a server's own certificate, which is recognized by fingerprint wherever it runs.
CERTIFICATE_NAME = "brigand"
CONNECT_TIMEOUT_S = 4.0

_BOTH_ENDS = [
    ("grpc.max_receive_message_length", MAX_MESSAGE_BYTES),
    # Pings are the heartbeat. gRPC's own threads answer them, even while a reward function holds the GIL.
    ("grpc.keepalive_time_ms", 3_000),
    ("grpc.keepalive_timeout_ms", 5_000),
    # Without this too, a frozen peer takes a minute to notice.
    ("grpc.http2.ping_timeout_ms", 5_000),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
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

STATUS_OF_ERROR: dict[type[errors.BrigandError], grpc.StatusCode] = {
    errors.InputError: grpc.StatusCode.INVALID_ARGUMENT,
    errors.ConflictError: grpc.StatusCode.FAILED_PRECONDITION,
    errors.NotFoundError: grpc.StatusCode.NOT_FOUND,
    errors.StaleError: grpc.StatusCode.ABORTED,
    errors.AccessError: grpc.StatusCode.PERMISSION_DENIED,
    errors.VersionError: grpc.StatusCode.UNIMPLEMENTED,
    errors.UnavailableError: grpc.StatusCode.UNAVAILABLE,
}
_ERROR_OF_STATUS = {status: error for error, status in STATUS_OF_ERROR.items()} | {
    grpc.StatusCode.UNAUTHENTICATED: errors.AccessError,
    grpc.StatusCode.RESOURCE_EXHAUSTED: errors.InputError,
}
# Marks an UNAVAILABLE that the server itself gave, such as for a full disk, rather than the network.
FROM_SERVER = ("brigand-refused", "1")


def error_of(failure: grpc.RpcError, url: JoinUrl) -> errors.BrigandError:
    status, details = failure.code(), failure.details() or ""
    if status == grpc.StatusCode.UNAVAILABLE and not _from_server(failure):
        return unreachable(url, "the connection failed")
    if status in (grpc.StatusCode.DEADLINE_EXCEEDED, grpc.StatusCode.CANCELLED):
        return unreachable(url, "it did not answer in time")
    return _ERROR_OF_STATUS.get(status, errors.UnavailableError)(details)


def _from_server(failure: grpc.RpcError) -> bool:
    return any(entry.key == FROM_SERVER[0] for entry in failure.trailing_metadata() or ())


def unreachable(url: JoinUrl, why: str) -> errors.UnavailableError:
    return errors.UnavailableError(f"cannot reach the server at {url.address}: {why}")


def fingerprint_of(certificate_pem: str) -> str:
    return hashlib.sha256(ssl.PEM_cert_to_DER_cert(certificate_pem)).hexdigest()


def trusted_certificate(url: JoinUrl) -> bytes:
    """The server's own certificate if the URL pins it, else the roots that vouch for it.

    gRPC reports a wrong certificate as an outage, so it is looked at here first, before the secret is sent.
    """
    try:
        if url.fingerprint:
            certificate = ssl.get_server_certificate(url.host_and_port, timeout=CONNECT_TIMEOUT_S)
            if fingerprint_of(certificate) != url.fingerprint:
                raise errors.AccessError(
                    f"the certificate at {url.address} does not match the join URL's fingerprint, so the secret was "
                    "not sent; it is another server, or its data folder is new"
                )
            return certificate.encode()
        roots = ssl.get_default_verify_paths().cafile
        context = ssl.create_default_context()
        with (
            socket.create_connection(url.host_and_port, CONNECT_TIMEOUT_S) as connection,
            context.wrap_socket(connection, server_hostname=url.host_and_port[0]),
        ):
            return Path(roots).read_bytes() if roots else b""
    except ssl.SSLCertVerificationError as error:
        raise errors.AccessError(
            f"the certificate at {url.address} is not trusted ({error.verify_message}); "
            "if a private authority signed it, name its file in SSL_CERT_FILE"
        ) from None
    except OSError as error:
        raise unreachable(url, (error.strerror or str(error)).lower()) from None


def open_channel(url: JoinUrl) -> grpc.Channel:
    if not url.secret:
        return grpc.insecure_channel(url.address, CLIENT_OPTIONS)
    credentials = grpc.ssl_channel_credentials(trusted_certificate(url) or None)
    pinned = [("grpc.ssl_target_name_override", CERTIFICATE_NAME)] if url.fingerprint else []
    return grpc.secure_channel(url.address, credentials, [*CLIENT_OPTIONS, *pinned])


def metadata_for(url: JoinUrl) -> tuple[tuple[str, str], ...]:
    return ("authorization", f"Bearer {url.secret}"), (PROTOCOL_HEADER, PROTOCOL)
