"""Retiming of an imported track to the frames of a plate."""

from __future__ import annotations

import math
from fractions import Fraction

import numpy as np
import torch
from torch import Tensor

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.data import FrameNumbering, ImportedTrack
from gswap_core.messages import format_message
from gswap_core.plate import Plate

DEFAULT_TRACKER_FRAME_RATE = 25


def match_frames(track: ImportedTrack, plate: Plate) -> tuple[Tensor, Tensor]:
    """Return the frame numbers of `plate` that `track` covers [N], and the fractional track index of each."""
    timesteps, available_numbers = track.frame_numbers.numpy(), plate.available_frame_numbers
    plate_frame_count = len(available_numbers)
    if track.numbering is FrameNumbering.EXPLICIT:
        uses_plate_numbering = int(timesteps[0]) in available_numbers and int(timesteps[-1]) in available_numbers
        timesteps = timesteps - (available_numbers[0] if uses_plate_numbering else timesteps[0])
    frame_rate = _infer_track_frame_rate(track, int(timesteps[-1]) + 1, plate)
    stride = plate.frame_rate / frame_rate
    if (timesteps[-1] - 1) * stride >= plate_frame_count - (stride == 1):
        template = (
            "{}: at {:g} fps the track is longer than the {} frames of {}; "
            "use the plate that was tracked, or pass the track's frame rate as {track_rate}"
        )
        raise UserError(format_message(template, track.path, float(frame_rate), plate_frame_count, plate.path))
    if stride != 1:
        progress.log_message(
            f"The track is retimed from {float(frame_rate):g} fps to the plate's {float(plate.frame_rate):g} fps."
        )

    # FFmpeg's `fps` filter, which the trackers use, selects the last input frame that rounds to each output time.
    last_offsets = [math.ceil((timestep + Fraction(1, 2)) * stride) - 1 for timestep in timesteps.tolist()]
    source_frame_offsets = np.array(last_offsets).clip(max=plate_frame_count - 1)
    knots, knot_indices = np.unique(source_frame_offsets, return_index=True)
    frame_offsets = np.array(plate.frame_numbers) - available_numbers[0]
    # Frames are interpolated between consecutive timesteps and held at the plate's ends. Track gaps are not filled.
    next_indices = np.searchsorted(source_frame_offsets, frame_offsets)
    can_hold_end = plate_frame_count - source_frame_offsets[-1] <= math.ceil(1.5 * stride) and stride != 1
    can_interpolate = np.concatenate([[timesteps[0] == 0], np.diff(timesteps) == 1, [can_hold_end]])
    is_covered = np.isin(frame_offsets, knots) | can_interpolate[next_indices]
    if not is_covered.any():
        first, last = plate.frame_numbers[0], plate.frame_numbers[-1]
        raise UserError(f"{track.path}: the track covers none of frames {first}-{last} of {plate.path}")
    if not is_covered.all():
        progress.log_message(f"The track covers {is_covered.sum()} of the plate's {len(frame_offsets)} frames.")
    track_indices = np.interp(frame_offsets[is_covered], knots, knot_indices)
    frame_numbers = frame_offsets[is_covered] + available_numbers[0]
    return torch.from_numpy(frame_numbers).long(), torch.from_numpy(track_indices)


def _infer_track_frame_rate(track: ImportedTrack, track_frame_count: int, plate: Plate) -> Fraction:
    if track.frame_rate is not None:
        is_plate_rate = math.isclose(track.frame_rate, plate.frame_rate, rel_tol=1e-4)
        return plate.frame_rate if is_plate_rate else Fraction(track.frame_rate)
    plate_frame_count = len(plate.available_frame_numbers)
    if (
        track.numbering is FrameNumbering.EVERY_FRAME
        or track_frame_count == plate_frame_count
        or plate.frame_rate == DEFAULT_TRACKER_FRAME_RATE
    ):
        return plate.frame_rate
    if abs(track_frame_count - plate_frame_count * DEFAULT_TRACKER_FRAME_RATE / plate.frame_rate) <= 1:
        return Fraction(DEFAULT_TRACKER_FRAME_RATE)
    cause = (
        f"{track.path}: the track's {track_frame_count} frames do not match the {plate_frame_count} frames of "
        f"{plate.path} at the plate's {float(plate.frame_rate):g} fps or at {DEFAULT_TRACKER_FRAME_RATE} fps"
    )
    raise UserError(format_message("{}; pass the track's frame rate as {track_rate}", cause))
