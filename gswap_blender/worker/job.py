"""Jobs: sequences of subprocess commands, with Blender-side code between them."""

from __future__ import annotations

import sys
import time
from collections.abc import Generator
from pathlib import Path
from typing import Any

from ..errors import UserError
from .process import Command, WorkerProcess

JobPlan = Generator[Command | str]
"""A generator that yields commands and user-facing messages. After a command, it resumes only on success."""

# The labels of the fields and buttons that correspond to the parameters and commands of the core's API.
_UI_LABELS = {
    "parameter": {
        "background": "Background",
        "body": "Body",
        "camera": "Camera",
        "camera_id": "Camera ID",
        "colorspace": "Colour Space",
        "consent": "Consent",
        "crop": "Crop",
        "face": "Performer",
        "frames": "Only Some Frames",
        "head": "Head Model",
        "holdout": "Roto",
        "orbit": "Orbit",
        "output": "Output",
        "overwrite": "Overwrite",
        "plate": "Plate",
        "shot": "Folder",
        "sources": "New Face",
        "track_rate": "Track Rate",
        "whole_head": "Replace Whole Head",
    },
    "command": {
        "list_faces": "Find Faces",
        "track_shot": "Track",
        "train_avatar": "Train",
        "transfer_identity": "Swap",
    },
}


class Job:
    """Executes a `JobPlan`, and stores its progress, messages and error for the UI."""

    def __init__(self, title: str, plan: JobPlan) -> None:
        self.title = title
        self.task, self.progress_fraction = "Starting", 0.0
        self.seconds_left: float | None = None
        self.preview: Path | None = None
        self.messages: list[str] = []
        self.error = ""
        self.is_running, self.is_cancelled = True, False
        self._plan, self._has_succeeded = plan, False
        self._process: WorkerProcess | None = None

    @property
    def display_state(self) -> tuple[object, ...]:
        """Return a tuple that changes whenever the job's UI must be redrawn."""
        return self.is_running, self.title, self.task, self.progress_fraction, self.preview, len(self.messages)

    def poll_status(self, may_advance: bool = True) -> None:
        """Handle pending subprocess events without blocking. Resume the plan only if `may_advance` is True."""
        if not self.is_running:
            return
        try:
            if self._process:
                self._handle_events(self._process)
            if not self._process and may_advance:
                self._advance_plan()
        except (UserError, OSError) as error:
            self.error = str(error)
            self._stop_execution()
        except BaseException as error:
            self.error = f"{self.title} failed: {error!r}"
            self._stop_execution()
            raise

    def wait_until_finished(self) -> None:
        try:
            while self.is_running:
                time.sleep(0.05)
                self.poll_status()
        finally:
            self.cancel_execution()

    def cancel_execution(self) -> None:
        if self.is_running:
            self.is_cancelled = True
            self._stop_execution()

    def _handle_events(self, process: WorkerProcess) -> None:
        # Read the exit code before the events, so that events written just before the exit are not lost.
        exit_code = process.exit_code
        for event in process.read_events():
            match event["event"]:
                case "progress":
                    self.task, self.progress_fraction = event["task"], event["done"] / max(event["total"], 1)
                    self.seconds_left = event.get("seconds_left") or None
                case "note" if (text := _format_event_text(event)) not in self.messages:
                    self.messages.append(text)
                case "preview":
                    self.preview = Path(event["path"])
                case "error":
                    raise UserError(_format_event_text(event))
                case "done":
                    self._has_succeeded = True
        if exit_code is not None:
            # A successful command may exit with a nonzero code, to report unmodified frames to a render farm.
            if exit_code and not self._has_succeeded:
                raise UserError(_format_crash_message(process, exit_code))
            process.close()
            self._process = None

    def _advance_plan(self) -> None:
        for step in self._plan:
            if isinstance(step, Command):
                self.title, self.task, self.progress_fraction, self.seconds_left = step.title, "Starting", 0.0, None
                self._process, self._has_succeeded = WorkerProcess(step), False
                return
            self.messages.append(step)
        self._stop_execution()

    def _stop_execution(self) -> None:
        self.is_running = False
        if self._process:
            self._process.close()
            self._process = None
        self._plan.close()


def _format_event_text(event: dict[str, Any]) -> str:
    """Return the text of a `note` or `error` event, with the UI label of each parameter and command that has one."""
    return "".join(
        part if isinstance(part, str) else _UI_LABELS.get(part["kind"], {}).get(part["name"], part["text"])
        for part in event.get("parts", [event["text"]])
    )


def _format_crash_message(process: WorkerProcess, exit_code: int) -> str:
    log_text, command = process.read_log(), process.command
    print(log_text, file=sys.stderr)
    last_line = log_text.rpartition("\n")[2]
    if last_line.startswith("ModuleNotFoundError"):
        import_error = last_line.partition(": ")[2]
        return f"{command.arguments[0]}: a core dependency is missing ({import_error}). See GaussianSwap's preferences"
    if exit_code < 0:
        return f"{command.title} was terminated by signal {-exit_code}. The machine may have run out of memory"
    return f"{command.title} failed: {last_line or f'exit code {exit_code}'}"
