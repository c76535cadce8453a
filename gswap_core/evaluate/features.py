"""Face feature extraction that reruns landmark detection, so the plate and the result are processed identically."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from gswap_core.evaluate.recognizer import FaceRecognizer
from gswap_core.head.model import HeadModel
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.face_landmarker_task import FaceLandmarkerTask
from gswap_core.networks.landmarker import Landmarker
from gswap_core.plate import Frame
from gswap_core.track.detection import compute_face_box
from gswap_core.track.fit import track_head
from gswap_core.track.preprocess import MESH_CROP_SCALE, MESH_CROP_SIZE
from gswap_core.track.tracks import HeadCrops, LandmarkTrack


@dataclass(frozen=True)
class FaceFeatures:
    landmarks: Tensor
    """Landmarks in plate pixels, shape [478, 3]."""
    embedding: Tensor
    pose_and_expression: tuple[Tensor, Tensor] | None
    """The head rotation [3, 3] and the expression coefficients, or None if no network predicts them."""


def extract_face_features(
    frames: Iterable[tuple[int, Frame]],
    landmark_track: LandmarkTrack,
    recognizer: FaceRecognizer,
    face_landmarker: FaceLandmarkerTask | None,
) -> dict[int, FaceFeatures]:
    """Return the face features of `frames`, keyed by plate frame number.

    Each face is searched for at the performer's position in `landmark_track`. Frames without a detected face are
    omitted.
    """
    frame_indices = {frame_number: index for index, frame_number in enumerate(landmark_track.frame_numbers.tolist())}
    faces: dict[int, FaceFeatures] = {}
    with Landmarker() as landmarker:
        for frame_number, frame in frames:
            if frame_number not in frame_indices:
                continue
            square = compute_face_box(landmark_track.landmarks[frame_indices[frame_number]].numpy(), MESH_CROP_SCALE)
            crop = frame.sample_square(square.left, square.top, square.side, MESH_CROP_SIZE)
            srgb_crop = linear_to_srgb8(crop)
            detected_landmarks = landmarker.track_landmarks(srgb_crop) if frame_number - 1 in faces else None
            if detected_landmarks is None and (detected_landmarks := landmarker.refine_landmarks(srgb_crop)) is None:
                continue
            pose_and_expression = face_landmarker.predict_pose_and_blendshapes(srgb_crop) if face_landmarker else None
            if pose_and_expression or not face_landmarker:
                crop_landmarks = torch.from_numpy(detected_landmarks)
                crop_origin = torch.tensor([square.left, square.top, 0])
                plate_landmarks = crop_landmarks * (square.side / MESH_CROP_SIZE) + crop_origin
                embedding = recognizer.compute_embedding(torch.from_numpy(crop), crop_landmarks)
                faces[frame_number] = FaceFeatures(plate_landmarks, embedding, pose_and_expression)
    return faces


def estimate_pose_and_expression(
    head: HeadModel, landmark_track: LandmarkTrack, focal_px: float, faces: dict[int, FaceFeatures]
) -> tuple[Tensor, Tensor]:
    """Return the head rotations [T, 3, 3] and the expression coefficients [T, E] of `faces`.

    Network predictions are used if present. Otherwise `head` is fitted to the landmarks, with a separate shape for each
    clip, as in the paper's metric.
    """
    if predictions := [face.pose_and_expression for face in faces.values() if face.pose_and_expression]:
        rotations, scores = zip(*predictions, strict=True)
        return torch.stack(rotations), torch.stack(scores)
    frame_numbers = torch.tensor(list(faces))
    frame_indices = torch.searchsorted(landmark_track.frame_numbers, frame_numbers)
    plate_landmarks = torch.stack([face.landmarks for face in faces.values()])
    segment_ids = landmark_track.segment_ids[frame_indices] + (frame_numbers - torch.arange(len(frame_numbers)))
    detected_track = LandmarkTrack(
        frame_numbers, plate_landmarks, landmark_track.crop_boxes[frame_indices], segment_ids, landmark_track.plate_size
    )
    empty_crops = np.empty((len(frame_indices), 0, 0, 4), np.float16)
    track = track_head(head, HeadCrops(detected_track, empty_crops), focal_px, photometric=False)
    world_from_head = head.compute_world_from_head(track.neutral_vertices, track.performance)
    return world_from_head[..., :3], track.performance.expression


@contextmanager
def open_face_landmarker(path: Path | None) -> Iterator[FaceLandmarkerTask | None]:
    yield None if path is None else FaceLandmarkerTask(path)
