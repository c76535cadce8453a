"""Progress reporters for terminal output and for machine-readable JSON output."""

from __future__ import annotations

import json
import time
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn, TimeRemainingColumn

from gswap_core.cli.spelling import format_for_cli, format_reference
from gswap_core.messages import Message, Reference
from gswap_core.progress import Listener

_PROGRESS_INTERVAL_SECONDS = 0.25


class Reporter(Listener, ABC):
    """A progress listener that also reports the success or failure of the command."""

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        return

    @abstractmethod
    def report_error(self, text: str) -> None: ...

    def report_success(self) -> None:
        """Report that the command succeeded."""


class TerminalReporter(Reporter):
    """A reporter that writes progress bars and messages to standard error, and results to standard output."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
        columns = BarColumn(), MofNCompleteColumn(), TimeRemainingColumn(elapsed_when_finished=True)
        self._progress_display = Progress(
            TextColumn("{task.description:<24}", markup=False), *columns, console=self._console, redirect_stdout=False
        )
        self._task_id: TaskID | None = None

    def __exit__(self, *_: object) -> None:
        self._close_progress_bar()

    def progress(self, task: str, done: int, total: int) -> None:
        if done == 0 or self._task_id is None:
            self._close_progress_bar()
            self._task_id = self._progress_display.add_task(task, total=total)
            self._progress_display.start()
        self._progress_display.update(self._task_id, completed=done)
        if done >= total:
            self._close_progress_bar()

    def note(self, text: str) -> None:
        self._console.print(format_for_cli(text))

    def print_result(self, text: str) -> None:
        print(format_for_cli(text), flush=True)

    def report_error(self, text: str) -> None:
        self._console.print("gswap: " + " ".join(format_for_cli(text).splitlines()))

    def _close_progress_bar(self) -> None:
        if self._task_id is not None:
            self._progress_display.stop()
            self._progress_display.remove_task(self._task_id)
            self._task_id = None


class JsonLinesReporter(Reporter):
    """A reporter that writes one JSON object per line to standard output."""

    def __init__(self) -> None:
        self._task_start_time = self._last_progress_time = time.monotonic()

    def progress(self, task: str, done: int, total: int) -> None:
        now = time.monotonic()
        if done == 0:
            self._task_start_time = now
        if done in (0, total) or now - self._last_progress_time >= _PROGRESS_INTERVAL_SECONDS:
            remaining_seconds = round((now - self._task_start_time) * (total - done) / done, 1) if done else None
            self._emit_event("progress", task=task, done=done, total=total, seconds_left=remaining_seconds)
            self._last_progress_time = now

    def note(self, text: str) -> None:
        self._emit_message("note", text)

    def preview(self, path: Path) -> None:
        self._emit_event("preview", path=str(path.absolute()))

    def report_error(self, text: str) -> None:
        # The error being reported may be a broken pipe on standard output, in which case this write fails too.
        with suppress(OSError):
            self._emit_message("error", text)

    def report_success(self) -> None:
        self._emit_event("done")

    def _emit_message(self, event: str, text: str) -> None:
        """Emit `text`. If it has references, also emit its `parts`, so that the reader can use its own spelling."""
        parts = Message.from_parts([text]).parts
        json_parts = [
            part if isinstance(part, str) else {"kind": part.kind, "name": part.name, "text": format_reference(part)}
            for part in parts
        ]
        has_references = any(isinstance(part, Reference) for part in parts)
        self._emit_event(event, text=format_for_cli(text), **({"parts": json_parts} if has_references else {}))

    def _emit_event(self, event: str, **fields: object) -> None:
        print(json.dumps({"event": event, **fields}), flush=True)
