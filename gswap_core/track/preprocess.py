"""Preprocessing: tracks the face through the plate, then crops and mattes the head."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch

from gswap_core import progress
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.matting import load_matting_model
from gswap_core.plate import Plate
from gswap_core.track.clustering import FaceClusters, cluster_tracklets
from gswap_core.track.detection import compute_face_box, compute_face_roi
from gswap_core.track.face_tracker import track_faces
from gswap_core.track.gaps import find_untracked_frames, interpolate_gaps
from gswap_core.track.tracks import LandmarkTrack, smooth_within_segments

MESH_CROP_SIZE = 384
# Side lengths of the square crops, in face heights (forehead to chin).
MESH_CROP_SCALE, HEAD_CROP_SCALE = 1.8, 2.2
# A displacement between consecutive frames above this fraction of the face height starts a new segment.
SEGMENT_BREAK_DISTANCE = 0.35


def track_face(plate: Plate, face_numbers: Sequence[int] = ()) -> LandmarkTrack:
    """Track the person with the 1-based `face_numbers`, or the only person if `face_numbers` is empty."""
    return build_landmark_track(cluster_tracklets(plate.path, track_faces(plate)), face_numbers)


def build_landmark_track(clusters: FaceClusters, face_numbers: Sequence[int]) -> LandmarkTrack:
    """Return the landmark track of the person selected by `face_numbers`, with short gaps interpolated."""
    performer = clusters.select_performer(face_numbers)
    interpolated_landmarks = interpolate_gaps(clusters, performer)
    landmarks_by_frame = dict(sorted((performer.landmarks | interpolated_landmarks).items()))
    frame_numbers, landmarks = np.array(list(landmarks_by_frame)), np.stack(list(landmarks_by_frame.values()))
    untracked_frames = find_untracked_frames(clusters, performer, landmarks_by_frame)
    return replace(
        landmarks_to_track(frame_numbers, landmarks, clusters.face_tracks.plate_size, clusters.face_tracks.cuts),
        interpolated_frames=torch.tensor(sorted(interpolated_landmarks), dtype=torch.int64),
        untracked_frames=torch.tensor(untracked_frames, dtype=torch.int64),
    )


def landmarks_to_track(
    frame_numbers: np.ndarray, landmarks: np.ndarray, plate_size: tuple[int, int], cuts: Sequence[int] = ()
) -> LandmarkTrack:
    """Return a `LandmarkTrack` for `landmarks` [T, 478, 3], with segment IDs and smoothed crop boxes."""
    face_boxes = [compute_face_box(frame_landmarks, 1) for frame_landmarks in landmarks]
    squares = np.array([(box.x, box.y, box.side) for box in face_boxes])
    displacements = np.linalg.norm(np.diff(squares, axis=0), axis=1) / squares[1:, 2]
    is_discontinuous = (displacements > SEGMENT_BREAK_DISTANCE) | (np.diff(frame_numbers) > 1)
    segment_ids = np.concatenate([[0], np.cumsum(is_discontinuous | np.isin(frame_numbers[1:], cuts))])
    squares = smooth_within_segments(squares, segment_ids, 2)
    sides = squares[:, 2:] * HEAD_CROP_SCALE
    crop_boxes = torch.tensor(np.hstack([squares[:, :2] - sides / 2, sides]), dtype=torch.float32)
    return LandmarkTrack(
        torch.from_numpy(frame_numbers),
        torch.from_numpy(landmarks),
        crop_boxes,
        torch.from_numpy(segment_ids),
        plate_size,
    )


def compute_crop_size(landmark_track: LandmarkTrack, max_size: int) -> int:
    """Return the crop resolution in pixels: the size of the largest crop box, limited to `max_size`.

    Crop boxes smaller than 256 pixels are upsampled to 256, which the matting networks require.
    """
    return min(max_size, max(256, 16 * round(float(landmark_track.crop_boxes[:, 2].max()) / 16)))


def extract_head_crops(
    plate: Plate, landmark_track: LandmarkTrack, size: int, rvm_path: Path | None
) -> Iterator[np.ndarray]:
    """Yield the entries of `HeadCrops.crops`, one frame at a time."""
    index_by_frame_number = {
        frame_number: frame_index for frame_index, frame_number in enumerate(landmark_track.frame_numbers.tolist())
    }
    with load_matting_model(rvm_path) as matting_model:
        for frame in progress.report_progress(plate.read_frames(), "Matting", len(plate.frame_numbers)):
            if (frame_index := index_by_frame_number.get(frame.frame_number)) is not None:
                left, top, side = landmark_track.crop_boxes[frame_index].tolist()
                crop = frame.sample_square(left, top, side, size)
                # The matting networks are trained on upright people, so the crop is rotated in 90-degree steps.
                roll = compute_face_roi(landmark_track.landmarks[frame_index].numpy()).roll
                rotation_quadrant = round(roll / (math.pi / 2))
                matte = np.rot90(matting_model(np.rot90(linear_to_srgb8(crop), rotation_quadrant)), -rotation_quadrant)
                yield np.dstack([crop, matte]).astype(np.float16)
