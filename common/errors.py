"""Every error that brigand raises. Each message is one line that names the cause and, where there is one, the fix."""


class BrigandError(Exception):
    """The base of every error that brigand raises."""


class InputError(BrigandError, ValueError):
    """A file, an option, a reward or a message is wrong. Nothing was changed."""


class ConflictError(BrigandError):
    """The request is well formed, but contradicts what the server holds."""


class NotFoundError(BrigandError):
    """No such experiment or family."""


class StaleError(BrigandError):
    """The sender's membership or round is not the coordinator's; it must join afresh."""


class AccessError(BrigandError):
    """The secret or the certificate is wrong, or the secret does not allow the call."""


class VersionError(BrigandError):
    """The other side, or the stored data, comes from an incompatible release."""


class UnavailableError(BrigandError):
    """The server cannot be reached or cannot store. The same call may succeed later."""


class FlushTimeoutError(UnavailableError, TimeoutError):
    """The server did not acknowledge in time. The data is kept and will be sent again."""


class ExperimentError(BrigandError):
    """The experiment could not go on, as when every arm's reward function fails."""
