"""Selection of the plate reader for a path."""

from __future__ import annotations

from pathlib import Path

from gswap_core.plate.base import Plate
from gswap_core.plate.readers.image_reader import READABLE_FORMATS
from gswap_core.plate.readers.sequence_reader import SequencePlate
from gswap_core.plate.readers.video_reader import VideoPlate
from gswap_core.plate.validation import wrap_io_errors


def open_plate(path: Path, frames: tuple[int, int] | None = None, colorspace: str | None = None) -> Plate:
    """Open a video, or an image sequence specified by a `####` or `%04d` pattern, its directory or any one frame.

    `frames` is an inclusive range. Video frames are numbered from 0, and sequence frames by their file names.
    `colorspace` is an OpenColorIO name that overrides the files' color tags and the $OCIO file rules.
    """
    with wrap_io_errors(path, "cannot be read"):
        is_sequence = path.suffix.lower() in READABLE_FORMATS or path.is_dir()
    plate = (SequencePlate if is_sequence else VideoPlate)(path, frames, colorspace)
    plate.color_space_override = colorspace
    return plate
