"""Validation of input limits and output paths, and conversion of library errors to `UserError` with the file name."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import av

from gswap_core.errors import UserError
from gswap_core.utils.atomic_write import TEMPORARY_PREFIX

MAX_SIDE_LENGTH = 20_000
MAX_PIXEL_COUNT = 160_000_000
MAX_VALUE_COUNT = 1_000_000_000
MAX_FRAME_COUNT = 1_000_000

WRITE_ERROR_MESSAGE = "cannot be written"


@contextmanager
def wrap_io_errors(path: Path, message: str) -> Iterator[None]:
    """Re-raise file system and FFmpeg errors as `UserError` with the text `path: message (cause)`."""
    try:
        yield
    except (OSError, av.FFmpegError) as error:
        cause = os.strerror(error.errno) if isinstance(error, OSError) and error.errno else error.strerror or error
        raise UserError(f"{path}: {message} ({cause})") from error


def check_input_file(path: Path) -> None:
    """Raise `UserError` unless `path` is a regular, non-empty file."""
    with wrap_io_errors(path, "cannot be read"):
        file_stat = path.stat()
        if not stat.S_ISREG(file_stat.st_mode):
            raise UserError(f"{path}: not a regular file")
        if file_stat.st_size == 0:
            raise UserError(f"{path}: the file is empty")


def read_file_tail(path: Path, byte_count: int) -> bytes:
    with path.open("rb") as file:
        file.seek(max(path.stat().st_size - byte_count, 0))
        return file.read()


def check_image_size(path: Path, width: int, height: int) -> None:
    """Raise `UserError` if `width` or `height` is below 1, or the size exceeds the side length or pixel count limit."""
    if min(width, height) < 1:
        raise UserError(f"{path}: the header is corrupt, or the image size exceeds the limit")
    if max(width, height) > MAX_SIDE_LENGTH or width * height > MAX_PIXEL_COUNT:
        limit = f"{MAX_SIDE_LENGTH} pixels per side and {MAX_PIXEL_COUNT // 10**6} megapixels"
        raise UserError(f"{path}: {width}x{height} exceeds the limit of {limit}")


def check_frame_count(path: Path, frame_count: int) -> None:
    if frame_count > MAX_FRAME_COUNT:
        raise UserError(f"{path}: the frame count exceeds the limit of {MAX_FRAME_COUNT:,} frames")


def select_frame_range(path: Path, available_frame_numbers: range, requested_range: tuple[int, int] | None) -> range:
    """Return the inclusive `requested_range` as a validated range, or all available frame numbers if it is None."""
    first, last = requested_range or (available_frame_numbers[0], available_frame_numbers[-1])
    if first > last:
        raise UserError(f"{path}: the frame range {first}-{last} ends before it starts")
    if first not in available_frame_numbers or last not in available_frame_numbers:
        available_range = f"{available_frame_numbers[0]}-{available_frame_numbers[-1]}"
        raise UserError(f"{path}: frames {first}-{last} are outside the clip, which has {available_range}")
    return range(first, last + 1)


def check_output_paths(output_paths: Sequence[Path], input_paths: Sequence[Path]) -> None:
    """Raise `UserError` if an output path is not writable or refers to the same file as one of `input_paths`.

    All `output_paths` must be in one directory.
    """
    with wrap_io_errors(output_paths[0], WRITE_ERROR_MESSAGE):
        inputs_by_id = {_get_file_id(file): file for file in input_paths if file.exists()}
        for output_path in output_paths:
            # Resolve the path first, since `new/../plate.mp4` refers to the plate once `new` is created.
            resolved_path = Path(os.path.realpath(output_path))
            if resolved_path.is_dir():
                raise UserError(f"{output_path}: is a directory")
            if resolved_path.exists() and (input_path := inputs_by_id.get(_get_file_id(resolved_path))):
                raise UserError(f"{output_path}: would overwrite the input {input_path}")
        # Only a test write detects every cause: permissions, a read-only drive, a file where a directory is expected,
        # or a file name that is too long.
        existing_ancestor = next(filter(os.path.lexists, Path(os.path.realpath(output_paths[0])).parents), None)
        if existing_ancestor is None:
            raise UserError(f"{output_paths[0]}: {WRITE_ERROR_MESSAGE} (no such drive)")
        with tempfile.TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=existing_ancestor) as probe_directory:
            Path(probe_directory, output_paths[-1].name).touch()


def _get_file_id(file: Path) -> tuple[int, int]:
    file_stat = file.stat()
    return file_stat.st_dev, file_stat.st_ino
