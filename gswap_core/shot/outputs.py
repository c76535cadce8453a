"""The log of output files that a shot has written, so that it overwrites only those files."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.messages import format_message
from gswap_core.shot import locks
from gswap_core.shot.layout import OUTPUT_LOG_FILE, RESERVED_FILES
from gswap_core.shot.manifest import hash_inputs
from gswap_core.utils.atomic_write import TEMPORARY_PREFIX, WriteContext


def validate_output_paths(shot_directory: Path, output_paths: Sequence[Path], overwrite: bool) -> None:
    """Raise UserError if any of `output_paths` must not be written.

    The shot's reserved files are always rejected. An existing file that this shot did not write is rejected unless
    `overwrite` is set.
    """
    cache_keys = _read_output_cache_keys(shot_directory)
    for path in output_paths:
        if path.name.lower() in RESERVED_FILES and path.parent.resolve() == shot_directory.resolve():
            raise UserError(f"{path}: this file name is reserved for the shot; choose another")
        if (
            not overwrite
            and os.path.lexists(resolved_path := path.parent.resolve() / path.name)
            and _compute_stat_hash(resolved_path) not in cache_keys
        ):
            raise UserError(
                format_message("{}: exists, and this shot did not write it; pass {overwrite} to replace it", path)
            )


def are_outputs_up_to_date(shot_directory: Path, output_paths: Sequence[Path], cache_key: str) -> bool:
    """Return whether this shot wrote all of `output_paths` with `cache_key`, and they are unmodified since."""
    cache_keys = _read_output_cache_keys(shot_directory)
    return all(path.exists() and cache_keys.get(_compute_stat_hash(path)) == cache_key for path in output_paths)


@contextmanager
def record_outputs(
    shot_directory: Path, output_paths: Sequence[Path], overwrite: bool, cache_key: str = ""
) -> Iterator[WriteContext]:
    """Validate `output_paths`, and yield the `WriteContext` with which they must be written.

    The context logs each file just before it is renamed to its final path.
    `cache_key` is the hash of the inputs and settings that produce the files.
    """
    validate_output_paths(shot_directory, output_paths, overwrite)
    expected_paths, shot_id = set(output_paths), hash_inputs(str(shot_directory.resolve()))[:8]

    def log_outputs(temporary_paths: Mapping[Path, Path]) -> None:
        matching_paths = {
            path: temporary_path for path, temporary_path in temporary_paths.items() if path in expected_paths
        }
        if matching_paths:
            # Each entry starts with a newline, because a full disk may have truncated the previous entry.
            lines = [
                f"\n{_compute_stat_hash(temporary_path, path.name)} {cache_key}"
                for path, temporary_path in matching_paths.items()
            ]
            with (
                locks.acquire_mutex(shot_directory),
                (shot_directory / OUTPUT_LOG_FILE).open("a", encoding="ascii") as log_file,
            ):
                log_file.writelines(lines)

    with locks.acquire_lock(shot_directory, "delivery") as token:
        _remove_stale_temporary_files(shot_directory, shot_id, {path.parent for path in output_paths})
        yield WriteContext(f"{shot_id}-{token}-", log_outputs)


def _remove_stale_temporary_files(shot_directory: Path, shot_id: str, directories: set[Path]) -> None:
    """Remove the temporary files that killed jobs of this shot left in `directories`."""
    temporary_paths = [path for directory in directories for path in directory.glob(f"{TEMPORARY_PREFIX}{shot_id}-*-*")]
    with locks.acquire_mutex(shot_directory):
        active_tokens = locks.list_lock_holders(shot_directory, "delivery")
    for path in temporary_paths:
        if path.name.split("-")[2] not in active_tokens:
            with suppress(OSError):
                shutil.rmtree(path) if path.is_dir() else path.unlink()


def _read_output_cache_keys(shot_directory: Path) -> dict[str, str]:
    log_path = shot_directory / OUTPUT_LOG_FILE
    lines = log_path.read_text("ascii", "replace").splitlines() if log_path.is_file() else []
    return {stat_hash: cache_key for stat_hash, _, cache_key in (line.partition(" ") for line in lines)}


def _compute_stat_hash(path: Path, name: str | None = None) -> str:
    """Hash the name, size and modification time of `path`. A given `name` replaces the file's current name.

    The hash is unchanged by a move to another directory, and changes if the file is modified or renamed.
    """
    file_stat = path.lstat()
    return hash_inputs(name or path.name, file_stat.st_size, file_stat.st_mtime_ns)[:24]
