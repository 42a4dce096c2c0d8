"""Connecting to a server and making sure that it is the one in the join URL, before the secret is sent."""

import hashlib
import socket
import ssl

from brigand.common.errors import AccessError
from brigand.common.rpc.status import unreachable
from brigand.common.rpc.urls import JoinUrl

# The name in a server's own certificate, which is recognized by fingerprint wherever it runs.
CERTIFICATE_NAME = "brigand"
CONNECT_TIMEOUT_S = 4.0


def fingerprint_of(certificate_der: bytes) -> str:
    return hashlib.sha256(certificate_der).hexdigest()


def _peer_certificate(connection: socket.socket) -> bytes:
    assert isinstance(connection, ssl.SSLSocket)
    return connection.getpeercert(binary_form=True) or b""


def roots_of(connection: socket.socket) -> str:
    """As PEM: the certificate that passed, and the authorities loaded to check it, from SSL_CERT_DIR too."""
    assert isinstance(connection, ssl.SSLSocket)
    trusted = [_peer_certificate(connection), *connection.context.get_ca_certs(binary_form=True)]
    return "".join(map(ssl.DER_cert_to_PEM_cert, trusted))


def connect(url: JoinUrl) -> socket.socket:
    """A connection to a server whose certificate has the URL's fingerprint or, if it has none, its host name."""
    try:
        connection = socket.create_connection(url.host_and_port, CONNECT_TIMEOUT_S)
        if url.secret:
            connection = _context(url).wrap_socket(connection, server_hostname=url.host_and_port[0])
    except ssl.SSLCertVerificationError as error:
        fix = (
            "start the server with --advertise and a host that it names"
            if "mismatch" in error.verify_message
            else "if a private authority signed it, name its file in SSL_CERT_FILE, or its folder in SSL_CERT_DIR"
        )
        raise AccessError(f"the certificate at {url.address} is not trusted ({error.verify_message}); {fix}") from None
    except (OSError, UnicodeError) as error:
        raise unreachable(url.address, error) from None
    if url.fingerprint and fingerprint_of(_peer_certificate(connection)) != url.fingerprint:
        connection.close()
        raise AccessError(
            f"the certificate at {url.address} does not match the join URL's fingerprint, so the secret was not sent; "
            "it is another server, or its data folder is new"
        )
    return connection


def _context(url: JoinUrl) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.set_alpn_protocols(["h2"])
    if url.fingerprint:
        # The handshake still proves that the server holds the key of the certificate, which is then compared whole.
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_default_certs()
    return context
