"""Atomic file replacement, so that a partially written file never appears at its final path."""

from __future__ import annotations

import os
import secrets
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

TEMPORARY_PREFIX = ".partial-"
# On Windows, replacing an open file fails, and Blender's panels and virus scanners open files briefly.
_RETRY_DELAYS_SECONDS = (0.05, 0.2, 0.5, 1.0, 2.0) if sys.platform == "win32" else ()


@dataclass(frozen=True)
class WriteContext:
    """The identity and commit callback of the job that is writing files.

    The job can be killed at any time, so its temporary file names include `job_prefix` to identify stale files.
    """

    job_prefix: str = ""
    on_commit: Callable[[Mapping[Path, Path]], None] = lambda temporary_paths: None
    """Callback that receives the mapping from final path to temporary path just before the files are renamed."""


DEFAULT_WRITE_CONTEXT = WriteContext()


def make_temporary_path(path: Path, write_context: WriteContext, suffix: str = "") -> Path:
    """Return a unique hidden path in the directory of `path`, ending in `suffix`.

    The name omits the stem of `path`, which may already be at the file system's length limit.
    """
    return path.with_name(f"{TEMPORARY_PREFIX}{write_context.job_prefix}{secrets.token_hex(6)}{suffix}")


def commit_files(temporary_paths: Mapping[Path, Path], write_context: WriteContext = DEFAULT_WRITE_CONTEXT) -> None:
    """Flush each temporary file in `temporary_paths` and move it to its key, which is its final path."""
    for temporary_path in temporary_paths.values():
        with temporary_path.open("rb+") as file:
            os.fsync(file)
    write_context.on_commit(temporary_paths)
    for path, temporary_path in temporary_paths.items():
        _replace_with_retries(temporary_path, path)


def _replace_with_retries(temporary_path: Path, path: Path) -> Path:
    for delay_seconds in _RETRY_DELAYS_SECONDS:
        with suppress(PermissionError):
            return temporary_path.replace(path)
        time.sleep(delay_seconds)
    return temporary_path.replace(path)


@contextmanager
def write_atomically(path: Path, write_context: WriteContext = DEFAULT_WRITE_CONTEXT) -> Iterator[Path]:
    """Yield a temporary path with the directory and suffix of `path`, and rename it to `path` if the block succeeds."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = make_temporary_path(path, write_context, path.suffix)
    try:
        yield temporary_path
        commit_files({path: temporary_path}, write_context)
    except OSError as error:
        # A disk-full error has no file name, and the temporary name is meaningless to the user, so report `path`.
        if error.filename is None or Path(error.filename) == temporary_path:
            raise OSError(error.errno, error.strerror or f"cannot be written ({error})", str(path)) from error
        raise
    finally:
        temporary_path.unlink(missing_ok=True)
