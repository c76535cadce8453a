"""Termination of a job by another process. Each mechanism runs the same cleanup as Ctrl+C."""

from __future__ import annotations

import os
import signal
import threading
from pathlib import Path

from gswap_core.errors import ExitStatus

_STDIN_DESCRIPTOR = 0
_CLEANUP_TIMEOUT_SECONDS = 3


def install_signal_handlers() -> None:
    """Raise KeyboardInterrupt on the signals that farm managers send: SIGTERM, or Ctrl+Break on Windows."""
    for signal_number in (signal.SIGTERM, getattr(signal, "SIGBREAK", signal.SIGTERM)):
        signal.signal(signal_number, signal.default_int_handler)


def start_supervisor_watchdog() -> None:
    """Start a thread that terminates this process when standard input reaches end of file.

    Standard input closes when the supervising process exits for any reason.
    """
    # On Windows, importing numpy or scipy hangs while a read blocks on standard input, so the pipe is moved to another
    # descriptor.
    pipe_descriptor = os.dup(_STDIN_DESCRIPTOR)
    with Path(os.devnull).open("rb") as null_device:
        os.dup2(null_device.fileno(), _STDIN_DESCRIPTOR)
    threading.Thread(target=_terminate_on_eof, args=(pipe_descriptor,), daemon=True).start()


def _terminate_on_eof(pipe_descriptor: int) -> None:
    while os.read(pipe_descriptor, 1024):
        pass
    # Use SIGTERM, because a process that was started in the background ignores SIGINT.
    signal.raise_signal(signal.SIGTERM)
    threading.Event().wait(_CLEANUP_TIMEOUT_SECONDS)
    os._exit(ExitStatus.INTERRUPTED)
