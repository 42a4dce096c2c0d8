"""How a call says who makes it, and how an error crosses the wire, whichever client library carries them."""

from brigand.common import errors
from brigand.common.rpc.urls import JoinUrl, ServerUrl, resolve

PROTOCOL_HEADER, PROTOCOL = "brigand-protocol", "2"
# A trailer that tells a server's own UNAVAILABLE, such as for a full disk, from the network's.
FROM_SERVER = ("brigand-refused", "1")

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


def error_of(status: int, details: str, url: JoinUrl, server: ServerUrl, *, from_server: bool) -> errors.BrigandError:
    """`url` is what `server` resolved to when the call's connection was made."""
    if status == UNAVAILABLE and not from_server:
        return unreachable(url.address, "the connection failed")
    if status in (DEADLINE_EXCEEDED, CANCELLED):
        return unreachable(url.address, "it did not answer in time")
    if status == UNAUTHENTICATED and resolve(server) != url:
        return unreachable(url.address, "its secret has just been replaced")
    return error_for(status, details)


def error_for(status: int, details: str) -> errors.BrigandError:
    return _ERROR_OF_STATUS.get(status, errors.UnavailableError)(details)


def unreachable(address: str, why: str | Exception, what: str = "the server") -> errors.UnavailableError:
    said = getattr(why, "strerror", None) or str(why)
    return errors.UnavailableError(f"cannot reach {what} at {address}: {said[:1].lower()}{said[1:]}")
