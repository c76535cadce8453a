"""Lookup of a previously written comp, and alignment of its frame numbers with the plate's."""

from __future__ import annotations

from pathlib import Path

from gswap_core.errors import UserError
from gswap_core.messages import format_message
from gswap_core.plate import Plate, open_plate
from gswap_core.plate.sequence_pattern import SequencePattern
from gswap_core.shot import Shot


def find_last_comp(shot: Shot) -> tuple[Path, tuple[int, int] | None]:
    """Return the path of the shot's last comp and its frame range, which is None for an image sequence."""
    match shot.read_report().get("composite"):
        case {"out": str(out), "frames": [int(first_frame), int(last_frame)], "swapped": cache_key} if (
            cache_key == shot.get_cache_key("swapped")
        ):
            return Path(out), None if SequencePattern.from_placeholder(Path(out)) else (first_frame, last_frame)
    raise UserError(
        format_message("{}: this avatar has no comp yet; run {composite_shot()}, or set {result}", shot.directory)
    )


def align_result_frames(
    shot: Shot, result: Path, result_range: tuple[int, int] | None, frame_range: tuple[int, int] | None
) -> tuple[Plate, Plate, int]:
    """Open the plate and `result` over the same frames, and return both with the frame number offset.

    Adding the offset to a frame number of the result gives the plate's frame number. `result_range` is the range of
    plate frames that `result` contains, if known.
    """
    plate = shot.plate(result_range)
    # A comp has its plate's color space, unless it was written in a different file format.
    is_same_format = result.suffix.lower() == plate.files[0].suffix.lower()
    colorspace = (
        plate.color_space_override if is_same_format or (plate.is_video and result.suffix.lower() != ".exr") else None
    )
    comp = open_plate(result, None, colorspace)
    if (comp.width, comp.height) != (plate.width, plate.height):
        raise UserError(
            f"{result}: its size is {comp.width}x{comp.height}, but the plate is {plate.width}x{plate.height}"
        )
    frame_offset = 0
    if comp.is_video or result_range:
        # A video's frames are numbered from 0 whatever range it contains, and a single image has no frame number.
        candidate_ranges = [
            plate.frame_numbers,
            *([range(frame_range[0], frame_range[1] + 1)] if frame_range else []),
            plate.available_frame_numbers,
        ]
        if (
            plate_range := next(
                (plate_range for plate_range in candidate_ranges if len(plate_range) == len(comp.frame_numbers)), None
            )
        ) is None:
            raise UserError(
                format_message(
                    "{}: it has {} frames; set {frames} to the plate frames that they show",
                    result,
                    len(comp.frame_numbers),
                )
            )
        frame_offset = plate_range.start - comp.frame_numbers.start
    first_frame, last_frame = frame_range or (
        max(comp.frame_numbers[0] + frame_offset, plate.frame_numbers[0]),
        min(comp.frame_numbers[-1] + frame_offset, plate.frame_numbers[-1]),
    )
    if first_frame > last_frame and not frame_range:
        raise UserError(f"{result}: its frame range does not overlap the shot's")
    return (
        shot.plate((first_frame, last_frame)),
        open_plate(result, (first_frame - frame_offset, last_frame - frame_offset), colorspace),
        frame_offset,
    )
