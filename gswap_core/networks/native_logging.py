"""Suppression of the log messages that LiteRT writes at startup."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

_STDERR_DESCRIPTOR = 2


@contextmanager
def suppress_native_logs() -> Iterator[None]:
    """Redirect the standard error descriptor to the null device for the duration of the context.

    This affects the whole process, so keep the block short. LiteRT writes to the descriptor from C++, and its
    interpreter has no log level setting.
    """
    sys.stderr.flush()
    saved_descriptor = os.dup(_STDERR_DESCRIPTOR)
    try:
        with Path(os.devnull).open("wb") as null_device:
            os.dup2(null_device.fileno(), _STDERR_DESCRIPTOR)
            yield
    finally:
        sys.stderr.flush()
        os.dup2(saved_descriptor, _STDERR_DESCRIPTOR)
        os.close(saved_descriptor)
