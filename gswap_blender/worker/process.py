"""A wrapper for a subprocess that emits JSON-lines events and exits when its stdin is closed."""

from __future__ import annotations

import json
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..errors import UserError

# Exceeds the core's three-second timeout for removing its temporary files.
_EXIT_TIMEOUT_SECONDS = 4


@dataclass(frozen=True)
class Command:
    title: str
    arguments: list[str]
    environment: Mapping[str, str]


class WorkerProcess:
    """A running command whose stdout and stderr are redirected to temporary files.

    Unlike pipes, files do not block the writer when they are not read, so no reader thread is required.
    """

    def __init__(self, command: Command) -> None:
        self.command = command
        self._temporary_directory = tempfile.TemporaryDirectory(prefix="gswap-", ignore_cleanup_errors=True)
        event_path = Path(self._temporary_directory.name, "events")
        self._log_path = Path(self._temporary_directory.name, "log")
        with event_path.open("wb") as stdout, self._log_path.open("wb") as stderr:
            try:
                self._child = subprocess.Popen(
                    command.arguments,
                    stdin=subprocess.PIPE,
                    stdout=stdout,
                    stderr=stderr,
                    env=command.environment,
                    creationflags=getattr(subprocess, "CREATE_NO_WINDOW", 0),
                )
            except OSError as error:
                self._temporary_directory.cleanup()
                raise UserError(f"{command.arguments[0]} cannot be executed: {error.strerror}") from error
        self._event_file, self._partial_line = event_path.open("rb"), b""

    @property
    def exit_code(self) -> int | None:
        return self._child.poll()

    def read_events(self) -> Iterator[dict[str, Any]]:
        *lines, self._partial_line = (self._partial_line + self._event_file.read()).split(b"\n")
        for line in lines:
            # Skip lines that are not events: third-party libraries also write to stdout.
            if line.startswith(b'{"event"'):
                with suppress(ValueError):
                    yield json.loads(line)

    def read_log(self) -> str:
        return self._log_path.read_text("utf-8", "replace").strip()

    def close(self) -> None:
        """Close the subprocess's stdin, kill it if it does not exit within the timeout, and remove its output files."""
        assert self._child.stdin
        self._child.stdin.close()
        try:
            self._child.wait(_EXIT_TIMEOUT_SECONDS)
        except subprocess.TimeoutExpired:
            self._child.kill()
            self._child.wait()
        self._event_file.close()
        self._temporary_directory.cleanup()
