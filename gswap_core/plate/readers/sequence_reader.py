"""Reader for a plate stored as a sequence of numbered image files."""

from __future__ import annotations

from collections.abc import Iterator
from fractions import Fraction
from functools import partial
from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.plate.base import Plate
from gswap_core.plate.frame import Frame
from gswap_core.plate.image_file import ImageFile
from gswap_core.plate.metadata import get_frame_rate, get_timecode
from gswap_core.plate.readers.image_reader import READABLE_FORMATS, open_image_file, read_raster
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.plate.validation import check_frame_count, check_input_file, select_frame_range, wrap_io_errors
from gswap_core.utils.thread_pool import OrderedThreadPool

_DEFAULT_FRAME_RATE = Fraction(24)


class SequencePlate(Plate):
    def __init__(self, path: Path, requested_range: tuple[int, int] | None, color_space_override: str | None) -> None:
        with wrap_io_errors(path, "cannot be read"):
            self._files_by_frame_number = _find_frame_files(path)
        check_frame_count(path, len(self._files_by_frame_number))
        available_frame_numbers = range(min(self._files_by_frame_number), max(self._files_by_frame_number) + 1)
        frame_numbers = select_frame_range(path, available_frame_numbers, requested_range)
        for frame_number in frame_numbers:
            if frame_number not in self._files_by_frame_number:
                raise UserError(f"{path}: frame {frame_number} is missing from the sequence")
        first_file = open_image_file(self._files_by_frame_number[frame_numbers[0]])
        self.is_float, self.code_points = first_file.is_float, first_file.code_points
        self._first_timecode = get_timecode(first_file.spec)
        color_space = first_file.resolve_color_space(color_space_override)
        frame_rate = get_frame_rate(first_file.spec) or _DEFAULT_FRAME_RATE
        super().__init__(
            path,
            first_file.geometry,
            color_space,
            frame_rate,
            frame_numbers,
            available_frame_numbers,
            list(self._files_by_frame_number.values()),
        )
        for frame_number in frame_numbers:
            self._open_frame_file(frame_number)

    def read_frames(self) -> Iterator[Frame]:
        with OrderedThreadPool[Frame]() as thread_pool:
            for frame_number in self.frame_numbers:
                yield from thread_pool.submit_task(partial(self._read_frame, frame_number))
            yield from thread_pool.drain_results()

    def _read_frame(self, frame_number: int) -> Frame:
        image_file = self._open_frame_file(frame_number)
        return Frame(frame_number, read_raster(image_file), self.geometry, self.color_space, image_file)

    def _list_files_in_range(self) -> list[Path]:
        return [self._files_by_frame_number[frame_number] for frame_number in self.frame_numbers]

    def _open_frame_file(self, frame_number: int) -> ImageFile:
        image_file = open_image_file(self._files_by_frame_number[frame_number])
        size, expected_size = (
            f"{geometry.stored_width}x{geometry.stored_height}" for geometry in (image_file.geometry, self.geometry)
        )
        if size != expected_size:
            raise UserError(f"{image_file.path}: the size is {size}; expected {expected_size}, as in the first frame")
        if image_file.is_float != self.is_float:
            raise UserError(f"{image_file.path}: the sequence mixes float and integer images")
        return image_file


def _find_frame_files(path: Path) -> dict[int, Path]:
    """Return the sequence's file paths by frame number. An image with no number in its name is a single frame 0."""
    if path.is_dir():
        path = _find_unique_sequence(path)
    pattern = None if path.exists() else SequencePattern.from_placeholder(path)
    if pattern is None:
        check_input_file(path)
        pattern = SequencePattern.from_frame_path(path)
    if pattern is None:
        return {0: path}
    files_by_frame_number: dict[int, Path] = {}
    for frame_number, file in pattern.list_existing_frames():
        if (first_file := files_by_frame_number.setdefault(frame_number, file)) != file:
            raise UserError(f"{file}: duplicate frame number {frame_number}, also used by {first_file.name}")
    if not files_by_frame_number:
        raise UserError(f"{path}: no frames match this pattern")
    return files_by_frame_number


def _find_unique_sequence(directory: Path) -> Path:
    """Return the path of one frame of the only sequence in `directory`.

    Unnumbered images, such as a slate, are considered only if there is no sequence.
    """
    image_paths = sorted(
        file for file in directory.iterdir() if file.suffix.lower() in READABLE_FORMATS and file.name[0] != "."
    )
    sequences = {
        (pattern.prefix, pattern.suffix): file
        for file in image_paths
        if (pattern := SequencePattern.from_frame_path(file))
    }
    candidates = list(sequences.values()) or image_paths
    if not candidates:
        raise UserError(f"{directory}: the directory contains no EXR, DPX, TIFF, PNG or JPEG frames")
    if len(candidates) > 1:
        example_names = f"{candidates[0].name} and {candidates[1].name}"
        raise UserError(
            f"{directory}: contains multiple sequences, such as {example_names}; pass the path of one frame"
        )
    return candidates[0]
