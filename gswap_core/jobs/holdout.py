"""Updates of a shot's holdouts: the artist's roto and the automatically detected occluders."""

from __future__ import annotations

import numpy as np

from gswap_core import progress
from gswap_core.jobs.report import record_step_metrics
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE
from gswap_core.occlusion.detector import detect_occluders
from gswap_core.plate import Holdout
from gswap_core.shot import Shot, hash_inputs
from gswap_core.utils.frame_range import format_frame_ranges

# Side length of the roto crops, in pixels. A coarse mask is sufficient to exclude regions from training.
_CROP_SIZE = 128


def update_holdout(shot: Shot, holdout: Holdout | None) -> None:
    """Set the shot's roto, which is excluded from training and kept in front of the face in later composites.

    A changed `holdout` invalidates the avatars.
    """

    def compute_holdout_crops() -> np.ndarray:
        assert holdout
        landmark_track, frame_numbers = shot.footage().landmark_track, holdout.frame_numbers
        crop_boxes = dict(zip(landmark_track.frame_numbers.tolist(), landmark_track.crop_boxes.tolist(), strict=True))
        mattes = progress.report_progress(
            zip(frame_numbers, holdout.read_mattes(), strict=True), "Reading the roto", len(frame_numbers)
        )
        tracked_mattes = (
            (matte, crop_boxes[frame_number]) for frame_number, matte in mattes if frame_number in crop_boxes
        )
        return np.stack(
            [matte.sample_square(left, top, side, _CROP_SIZE) > 0.02 for matte, (left, top, side) in tracked_mattes]
        )

    shot.set_holdout(holdout, compute_holdout_crops)


def update_auto_holdout(shot: Shot) -> None:
    """Compute or delete the occluder mattes, according to `auto_holdout` in the shot's manifest.

    A change invalidates the avatars.
    """
    cache_key = hash_inputs(shot.get_cache_key("track"), "occluders")
    if shot.manifest.auto_holdout and shot.is_up_to_date("occluders", cache_key):
        return
    shot.invalidate_occluders()
    if not shot.manifest.auto_holdout:
        return
    with record_step_metrics(shot, "occluders") as metrics:
        head_crops, track = shot.footage(), shot.track()
        shot.save_occluders(cache_key, len(head_crops), ANALYSIS_SIZE, detect_occluders(shot.head(), head_crops, track))
        mattes = shot.footage().occluders
        assert mattes is not None
        occluded_frames = [
            frame_number
            for frame_number, matte in zip(track.frame_numbers.tolist(), mattes, strict=True)
            if matte.any()
        ]
        metrics["frames"] = format_frame_ranges(occluded_frames)
    if occluded_frames:
        progress.log_message(
            f"An occluder in front of the head is held out in frames {format_frame_ranges(occluded_frames)}."
        )
