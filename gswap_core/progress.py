"""Progress reporting for long-running jobs.

Steps call `report_progress` and `log_message`, and the caller installs a `Listener` with `listening`.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path


class Listener:
    """The receiver of progress events. This base class ignores them; subclass it to display progress."""

    def progress(self, task: str, done: int, total: int) -> None:
        """Report that `done` of `total` units of `task` are complete. The first call for each task has `done` = 0."""

    def note(self, text: str) -> None:
        """Display `text`, a one-line message for the user."""

    def print_result(self, text: str) -> None:
        """Display `text`, the requested output of a command, such as a table."""
        self.note(text)

    def preview(self, path: Path) -> None:
        """Report that an image of the current training state has been written to `path`."""


_NULL_LISTENER = Listener()
_listener: ContextVar[Listener] = ContextVar("listener", default=_NULL_LISTENER)


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    """Send all progress events inside the block to `listener`."""
    token = _listener.set(listener)
    try:
        yield
    finally:
        _listener.reset(token)


def update_progress(task: str, done: int, total: int) -> None:
    """Notify the active listener that `done` of `total` units of `task` are complete."""
    _listener.get().progress(task, done, total)


def log_message(text: str) -> None:
    """Send the one-line message `text` to the active listener."""
    _listener.get().note(text)


def print_result(text: str) -> None:
    """Send `text`, the requested output of a command, to the active listener."""
    _listener.get().print_result(text)


def report_preview_path(path: Path) -> None:
    _listener.get().preview(path)


def report_progress[T](items: Iterable[T], task: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, and report the progress of `task` after each one. `total` is required if `items` has no length."""
    if total is None:
        assert isinstance(items, Sized)
        total = len(items)
    update_progress(task, 0, total)
    for completed_count, item in enumerate(items, 1):
        yield item
        update_progress(task, completed_count, total)
