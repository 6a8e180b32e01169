"""Expected failures. Each holds its cause and its remedy, and only the CLI and the service print them."""


class OpprofdError(Exception):
    """Something could not be done."""

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause} ({self.remedy})" if self.remedy else self.cause


class UsageError(OpprofdError):
    """A flag, setting or config value is wrong."""


class NotFoundError(OpprofdError):
    """The process, attachment or file is not there."""


class DeniedError(OpprofdError):
    """The kernel or the daemon's policy forbids it."""


class UnauthenticatedError(OpprofdError):
    """The daemon does not know the caller."""


class LimitError(OpprofdError):
    """A stated limit has been reached."""


class UnreachableError(OpprofdError):
    """The daemon does not answer."""


class OutdatedError(OpprofdError):
    """The daemon is of a release that cannot do this."""


STATUS_NAMES: dict[type[OpprofdError], str] = {
    UsageError: "INVALID_ARGUMENT",
    NotFoundError: "NOT_FOUND",
    DeniedError: "PERMISSION_DENIED",
    UnauthenticatedError: "UNAUTHENTICATED",
    LimitError: "RESOURCE_EXHAUSTED",
    UnreachableError: "UNAVAILABLE",
    OpprofdError: "FAILED_PRECONDITION",
}
"""The gRPC status in which each kind travels."""

REMEDY_KEY = "opprofd-remedy-bin"
"""The trailing metadata in which the remedy travels."""
