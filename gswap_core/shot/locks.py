"""A readers-writer lock for a shot directory: one writing job, or any number of read-only jobs.

Each job holds a separate lock file, which the operating system unlocks when the process exits or is killed.
"""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Literal

import filelock

from gswap_core.errors import ShotBusyError

LOCK_DIRECTORY = ".locks"
LockRole = Literal["writer", "reader", "delivery"]
_MUTEX_FILE = "gate"
_MUTEX_TIMEOUT_SECONDS = 60
_CONFLICTING_ROLES: dict[LockRole, tuple[LockRole, ...]] = {
    "writer": ("writer", "reader"),
    "reader": ("writer",),
    "delivery": (),
}


@contextmanager
def acquire_mutex(shot_directory: Path) -> Iterator[None]:
    """Hold the shot's mutex, for a short critical section on a file that read-only jobs share."""
    try:
        with filelock.FileLock(shot_directory / LOCK_DIRECTORY / _MUTEX_FILE, timeout=_MUTEX_TIMEOUT_SECONDS):
            yield
    except filelock.Timeout as error:
        raise ShotBusyError(f"{shot_directory}: another job has stalled on this shot") from error


@contextmanager
def acquire_lock(shot_directory: Path, role: LockRole) -> Iterator[str]:
    """Hold a lock for `role` and yield its token, which `list_lock_holders` includes until the block exits.

    Raise ShotBusyError if another job holds a lock with a conflicting role.
    """
    token = secrets.token_hex(6)
    lock_path = shot_directory / LOCK_DIRECTORY / f"{role}-{token}"
    with ExitStack() as stack:
        with acquire_mutex(shot_directory):
            if any(
                list_lock_holders(shot_directory, conflicting_role) for conflicting_role in _CONFLICTING_ROLES[role]
            ):
                raise ShotBusyError(f"{shot_directory}: another job is working on this shot")
            stack.callback(_remove_lock_file, lock_path)
            stack.enter_context(filelock.FileLock(lock_path))
        yield token


def list_lock_holders(shot_directory: Path, role: LockRole) -> set[str]:
    """Return the tokens of the held `role` locks, and remove stale lock files. Call this inside `acquire_mutex`."""
    tokens = set()
    for lock_path in (shot_directory / LOCK_DIRECTORY).glob(f"{role}-*"):
        try:
            with filelock.FileLock(lock_path, blocking=False):
                pass
        except filelock.Timeout:
            tokens.add(lock_path.name.removeprefix(f"{role}-"))
        else:
            _remove_lock_file(lock_path)
    return tokens


def remove_lock_directory(shot_directory: Path) -> None:
    """Remove the lock directory, unless it contains another job's lock file."""
    if [lock_path.name for lock_path in (shot_directory / LOCK_DIRECTORY).iterdir()] in ([], [_MUTEX_FILE]):
        _remove_lock_file(shot_directory / LOCK_DIRECTORY / _MUTEX_FILE)
        (shot_directory / LOCK_DIRECTORY).rmdir()


def _remove_lock_file(lock_path: Path) -> None:
    # On Windows, unlinking fails while another job is testing the lock. That job then removes the file.
    with suppress(OSError):
        lock_path.unlink()
