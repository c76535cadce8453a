"""The abstract base class of plates."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gswap_core.plate import timecode
from gswap_core.plate.color.color_space import SRGB, ColorSpace
from gswap_core.plate.color.color_tags import SRGB_CODE_POINTS, CodePoints
from gswap_core.plate.frame import Frame
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.timeline import Timeline
from gswap_core.plate.validation import check_image_size, wrap_io_errors


class VideoTiming(NamedTuple):
    """Frame timestamps and audio range of a video output."""

    time_base: Fraction
    frame_boundaries: np.ndarray
    """Start time of each frame followed by the end time of the last frame, in units of `time_base`."""
    start_time: Fraction
    """Time in the source audio at which the output starts, in seconds."""
    end_time: Fraction | None


class Plate(ABC):
    """A range of frames in a video or an image sequence. It keeps no file open."""

    is_video = False
    is_float = False
    color_space_override: str | None = None
    """Color space name passed to `open_plate`, if any."""
    code_points = CodePoints()
    mastering_metadata = ""
    """HDR10 static metadata, in x265 parameter syntax."""
    audio_tracks: Sequence[tuple[Path, int]] = ()
    """File path and audio stream index of each audio track."""
    _first_timecode: str | None = None

    def __init__(
        self,
        path: Path,
        geometry: Geometry,
        color_space: ColorSpace,
        frame_rate: Fraction,
        frame_numbers: range,
        available_frame_numbers: range,
        files: list[Path],
    ) -> None:
        self.path = path
        self.geometry = geometry
        self.width, self.height = geometry.upright_size
        """Size of the upright image, in square pixels."""
        self.color_space = color_space
        self.frame_rate = frame_rate
        self.frame_numbers = frame_numbers
        self.available_frame_numbers = available_frame_numbers
        """Frame numbers of the whole clip."""
        self.files = files
        """Paths of all input files, including those outside the frame range."""
        check_image_size(path, self.width, self.height)

    @abstractmethod
    def read_frames(self) -> Iterator[Frame]:
        """Decode the frame range again on each call, keeping only a few frames in memory at a time."""

    def compute_fingerprint(self) -> str:
        """Return a hash of the frame range, color space and file contents, independent of file names and timestamps."""
        color_space_name = "" if self.color_space is SRGB else self.color_space.name
        digest = hashlib.sha256(f"{self.frame_numbers[0]}-{self.frame_numbers[-1]}{color_space_name}".encode())
        for file in self._list_files_in_range():
            with wrap_io_errors(file, "cannot be read"), file.open("rb") as stream:
                digest.update(hashlib.file_digest(stream, "sha256").digest())
        return digest.hexdigest()

    def get_timecode(self, frame_number: int) -> str | None:
        return self._first_timecode and timecode.advance_timecode(
            self._first_timecode, frame_number - self.frame_numbers.start, self.frame_rate
        )

    def get_timing(self) -> VideoTiming:
        timeline = Timeline.from_constant_rate(len(self.frame_numbers), self.frame_rate)
        return VideoTiming(
            timeline.time_base, timeline.frame_boundaries, Fraction(0), len(self.frame_numbers) / self.frame_rate
        )

    def get_output_code_points(self) -> CodePoints:
        """Return the color tags for a video output. Log color spaces have no code points, and remain untagged."""
        is_srgb = self.is_float or (self.color_space is SRGB and not self.is_video)
        return SRGB_CODE_POINTS if is_srgb else self.code_points

    def _list_files_in_range(self) -> list[Path]:
        return self.files
