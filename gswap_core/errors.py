"""User-facing exception types and command exit statuses."""

from enum import IntEnum


class ExitStatus(IntEnum):
    """The exit status of a command."""

    DONE = 0
    FAILED = 1
    USAGE = 2
    MISSED_FRAMES = 3
    BUSY = 75
    INTERRUPTED = 130


class UserError(Exception):
    """An error caused by invalid input or a broken installation. The one-line message names the file and the cause."""

    status = ExitStatus.FAILED

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.message = message
        """The text of the error. Unlike `str(error)`, it keeps the references of a `messages.Message`."""


class ShotBusyError(UserError):
    """An error raised when another job holds a lock on the shot. A retry may succeed."""

    status = ExitStatus.BUSY


def format_install_hint(extra: str) -> str:
    """Return the instruction for installing the optional dependency group `extra`.

    It installs from a local path, because the project is not on a package index and anyone could register its name
    there.
    """
    return f'run `pip install ".[{extra}]"` in GaussianSwap\'s source directory'
