"""The exception type for user-facing errors."""


class UserError(Exception):
    """An error with a one-line message, which operators report instead of a traceback."""
