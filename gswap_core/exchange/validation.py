"""Validation of an imported track's reprojection against the face detected in the plate."""

from __future__ import annotations

import numpy as np
import torch

from gswap_core import progress
from gswap_core.errors import UserError
from gswap_core.exchange.data import ImportedTrack
from gswap_core.head.model import HeadModel
from gswap_core.head.performance import compute_posed_landmarks
from gswap_core.messages import format_message
from gswap_core.networks.landmarker import Landmarker
from gswap_core.plate import Frame, Plate
from gswap_core.track.detection import compute_face_box, compute_face_roi, detect_faces, detect_landmarks
from gswap_core.track.preprocess import landmarks_to_track
from gswap_core.track.tracks import HeadTrack, LandmarkTrack
from gswap_core.utils.frame_range import sample_indices

_SAMPLE_FRAME_COUNT = 16
# In units of face height. Correct tracks have errors of 0.01 to 0.03, since landmark definitions differ slightly
# between trackers.
_MAX_REPROJECTION_ERROR = 0.08


def project_landmark_track(head: HeadModel, track: HeadTrack) -> LandmarkTrack:
    """Project the landmarks of `track` into the image, in the landmarker's coordinate convention."""
    camera = track.camera
    landmarks = camera.project_points(compute_posed_landmarks(head, track.neutral_vertices, track.performance))
    mean_depth = landmarks[..., 2].mean(1, keepdim=True)
    landmarks[..., 2] = (landmarks[..., 2] + head.landmark_depth_bias - mean_depth) * camera.focal_px / mean_depth
    return landmarks_to_track(track.frame_numbers.numpy(), landmarks.numpy(), (camera.width, camera.height))


def validate_reprojection(imported_track: ImportedTrack, landmark_track: LandmarkTrack, plate: Plate) -> float | None:
    """Return the median reprojection error in units of face height, or None if no face was detected.

    Raise `UserError` if the error exceeds `_MAX_REPROJECTION_ERROR`.
    """
    frame_indices = torch.tensor(sample_indices(len(landmark_track.frame_numbers), _SAMPLE_FRAME_COUNT))
    frame_numbers = landmark_track.frame_numbers[frame_indices].tolist()
    expected_landmarks = dict(zip(frame_numbers, landmark_track.landmarks[frame_indices].numpy(), strict=True))
    with Landmarker() as landmarker:
        frames = progress.report_progress(plate.read_frames(), "Validating the track", len(plate.frame_numbers))
        frame_errors = [
            _measure_reprojection_error(landmarker, frame, plate.width, expected_landmarks[frame.frame_number])
            for frame in frames
            if frame.frame_number in expected_landmarks
        ]
    valid_errors = [error for error in frame_errors if error is not None]
    if not valid_errors:
        progress.log_message(f"No face was found in {plate.path.name}, so the track's reprojection was not validated.")
        return None
    error = float(np.median(valid_errors))
    if error > _MAX_REPROJECTION_ERROR:
        template = "{}: the reprojection error in {} is {:.0%} of the face height; check {plate}, {head}, {track_rate}"
        if imported_track.crop_format:
            template += ", {crop}"
        elif not imported_track.cameras:
            template += ", {camera}"
        raise UserError(format_message(template, imported_track.path, plate.path, error))
    progress.log_message(f"The track's reprojection error in the plate is {error:.1%} of the face height.")
    return error


def _measure_reprojection_error(
    landmarker: Landmarker, frame: Frame, width: int, expected_landmarks: np.ndarray
) -> float | None:
    """Return the error relative to the face at `expected_landmarks`, or else to the nearest detected face."""
    expected_roi = compute_face_roi(expected_landmarks)
    detected_rois = sorted(
        detect_faces(landmarker, frame, width),
        key=lambda detected_roi: np.hypot(detected_roi.x - expected_roi.x, detected_roi.y - expected_roi.y),
    )
    is_valid_roi = 0 < expected_roi.x < width and 16 < expected_roi.side < 8 * width
    for roi in [expected_roi][:is_valid_roi] + detected_rois[:1]:
        if detection := detect_landmarks(landmarker, frame, roi):
            errors_px = np.linalg.norm((detection.landmarks - expected_landmarks)[:, :2], axis=1)
            return float(np.median(errors_px)) / compute_face_box(detection.landmarks, 1).side
    return None
