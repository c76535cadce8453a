"""Parsing, formatting and uniform sampling of frame ranges."""

from __future__ import annotations

import re
from itertools import groupby
from numbers import Integral

from gswap_core.errors import UserError
from gswap_core.messages import Reference, format_message


def parse_frame_range(frames: str | tuple[int, int] | None, parameter_name: str = "frames") -> tuple[int, int] | None:
    """Return the first and last frame numbers of `frames`: "10-59", "10" or (10, 59). Return None for None.

    Any other value raises a `UserError` that names `parameter_name`. The order of the two numbers is not checked.
    """
    match frames:
        case None:
            return None
        case str() if range_match := re.fullmatch(r"\s*(\d{1,12})\s*(?:-\s*(\d{1,12})\s*)?", frames):
            return int(range_match[1]), int(range_match[2] or range_match[1])
        case (first, last) if _is_frame_number(first) and _is_frame_number(last):
            return int(first), int(last)
    parameter, example = Reference("parameter", parameter_name), "10-59" if isinstance(frames, str) else (10, 59)
    raise UserError(format_message("{} is {!r}, not a frame range such as {}", parameter, frames, example))


def _is_frame_number(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def format_frame_ranges(frame_numbers: list[int]) -> str:
    """Format ascending `frame_numbers` as comma-separated ranges, such as "1-3, 7"."""
    runs = (
        [frame_number for _, frame_number in run]
        for _, run in groupby(enumerate(frame_numbers), lambda pair: pair[1] - pair[0])
    )
    return ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)


def sample_indices(item_count: int, max_count: int) -> list[int]:
    """Return up to `max_count` evenly spaced indices from 0 to `item_count` - 1."""
    sample_count = min(item_count, max_count)
    return [round(index * (item_count - 1) / max(sample_count - 1, 1)) for index in range(sample_count)]
