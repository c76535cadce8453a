"""The worker task, which runs one command in a subprocess so that a crash affects only that shot."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import IO, Any
from weakref import WeakSet

from gswap_core.errors import ExitStatus
from gswap_core.messages import Message, Reference

# Dask sets these environment variables to 1 in its workers, which would leave most CPU cores idle.
THREAD_COUNT_VARIABLES = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# The subprocess of a killed worker holds its shot lock for a few more seconds, so a busy status is retried.
_MAX_BUSY_ATTEMPTS, _RETRY_DELAY_SECONDS = 4, 3
_stdin_pipes: WeakSet[IO[bytes]] = WeakSet()


@dataclass(frozen=True)
class CommandResult:
    status: int
    messages: Sequence[str]
    error: str = ""


def run_command(command: Sequence[str], thread_variables: Mapping[str, str]) -> CommandResult:
    """Run the `gswap` `command` in a subprocess, retrying while its shot is busy.

    `thread_variables` replaces all `THREAD_COUNT_VARIABLES` in the inherited environment.
    """
    environment = {name: value for name, value in os.environ.items() if name not in THREAD_COUNT_VARIABLES} | dict(
        thread_variables
    )
    for _ in range(_MAX_BUSY_ATTEMPTS - 1):
        if (result := _run_subprocess(command, environment)).status != ExitStatus.BUSY:
            return result
        time.sleep(_RETRY_DELAY_SECONDS)
    return _run_subprocess(command, environment)


def stop_commands() -> None:
    """Stop all commands that this process started, by closing their stdin pipes.

    Dask cannot interrupt a running task, and would otherwise wait for the commands to finish.
    """
    for pipe in list(_stdin_pipes):
        pipe.close()


def _run_subprocess(command: Sequence[str], environment: Mapping[str, str]) -> CommandResult:
    arguments, events = [sys.executable, "-P", "-m", "gswap_core", *command, "--supervised"], []
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile() as stderr_file:
        with subprocess.Popen(arguments, stdin=pipe, stdout=pipe, stderr=stderr_file, env=environment) as process:
            assert process.stdin and process.stdout
            _stdin_pipes.add(process.stdin)
            for line in process.stdout:
                # Ignore lines that are not JSON events, since a library may also print to stdout.
                with suppress(ValueError, KeyError, TypeError):
                    event = json.loads(line)
                    events.append((event["event"], _parse_message(event)))
            # Wait inside the block, because leaving it closes stdin, which stops a `--supervised` command.
            status = process.wait()
        stderr_file.seek(0)
        last_stderr_line = stderr_file.read().decode(errors="replace").strip().rpartition("\n")[2]
    messages = [text for event_type, text in events if event_type == "note"]
    if status in (ExitStatus.DONE, ExitStatus.MISSED_FRAMES):
        return CommandResult(status, messages)
    crash_message = f"`gswap {command[0]}` exited with status {status}. {last_stderr_line}".strip()
    return CommandResult(
        status, messages, next((text for event_type, text in events if event_type == "error"), crash_message)
    )


def _parse_message(event: Mapping[str, Any]) -> Message:
    """Return the text of a `note` or `error` event, with its references."""
    parts = event.get("parts", [event["text"]])
    return Message.from_parts(
        part if isinstance(part, str) else Reference(part["kind"], part["name"]) for part in parts
    )
