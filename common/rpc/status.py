"""How a call says who makes it, and how an error crosses the wire, whichever client library carries them."""

from dataclasses import dataclass
from http import HTTPStatus

from brigand.common import errors
from brigand.common.rpc.urls import JoinUrl, ServerUrl, resolve

PROTOCOL_HEADER, PROTOCOL = "brigand-protocol", "2"
# A trailer that tells a server's own UNAVAILABLE, such as for a full disk, from the network's.
FROM_SERVER = ("brigand-refused", "1")
# Percent-encoding may triple it, and gRPC refuses trailers past 8 KiB.
MOST_DETAILS_BYTES = 2_000

# gRPC's status codes.
CANCELLED, DEADLINE_EXCEEDED, RESOURCE_EXHAUSTED, UNAVAILABLE, UNAUTHENTICATED = 1, 4, 8, 14, 16
STATUS_OF_ERROR: dict[type[errors.BrigandError], int] = {
    errors.InputError: 3,  # INVALID_ARGUMENT
    errors.NotFoundError: 5,  # NOT_FOUND
    errors.AccessError: 7,  # PERMISSION_DENIED
    errors.ConflictError: 9,  # FAILED_PRECONDITION
    errors.StaleError: 10,  # ABORTED
    errors.VersionError: 12,  # UNIMPLEMENTED
    errors.UnavailableError: UNAVAILABLE,
}
_ERROR_OF_STATUS = {status: error for error, status in STATUS_OF_ERROR.items()} | {
    UNAUTHENTICATED: errors.AccessError,
    RESOURCE_EXHAUSTED: errors.InputError,
}


def metadata_for(url: JoinUrl) -> tuple[tuple[str, str], ...]:
    return ("authorization", f"Bearer {url.secret}"), (PROTOCOL_HEADER, PROTOCOL)


@dataclass(frozen=True)
class CallStatus:
    """How a call ended."""

    code: int
    details: str
    from_server: bool
    http_status: int = HTTPStatus.OK

    def error(self, url: JoinUrl, server: ServerUrl) -> errors.BrigandError:
        """`url` is what `server` resolved to when the call's connection was made."""
        if self.http_status != HTTPStatus.OK:
            return unreachable(url.address, f"a proxy on the way answered with HTTP status {self.http_status}")
        if self.code == UNAVAILABLE and not self.from_server:
            return unreachable(url.address, "the connection failed")
        if self.code in (DEADLINE_EXCEEDED, CANCELLED):
            return unreachable(url.address, "it did not answer in time")
        if self.code == UNAUTHENTICATED and resolve(server) != url:
            return unreachable(url.address, "its secret has just been replaced")
        return error_for(self.code, self.details)


def error_for(code: int, details: str) -> errors.BrigandError:
    return _ERROR_OF_STATUS.get(code, errors.UnavailableError)(details)


def needs_new_connection(error: errors.BrigandError) -> bool:
    return isinstance(error, errors.UnavailableError | errors.AccessError)


def details_of(error: errors.BrigandError) -> str:
    """Its message, without the middle if it would not fit in a trailer. The cause comes first, and the fix last."""
    text, half = str(error).encode(errors="replace"), MOST_DETAILS_BYTES // 2
    return (text if len(text) <= MOST_DETAILS_BYTES else text[:half] + b"..." + text[-half:]).decode(errors="ignore")


def unreachable(address: str, why: str | Exception, what: str = "the server") -> errors.UnavailableError:
    said = getattr(why, "strerror", None) or str(why)
    return errors.UnavailableError(f"cannot reach {what} at {address}: {said[:1].lower()}{said[1:]}")
