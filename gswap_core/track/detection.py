"""Face and landmark detection in a single frame."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from gswap_core.geometry import landmarks
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.landmarker import Landmarker, SquareRoi
from gswap_core.plate import Frame

DETECTION_SIZE = 960
# Input region of the face mesh network: its side as a multiple of the face size, and its resolution in pixels.
_REGION_SCALE, _REGION_SIZE_PX = 1.5, 256
# Crop side as a multiple of the region side. The margin lets the region move between iterations.
_CROP_SCALE = 1.3
# Iteration stops when the region moves by less than this fraction of its side.
_CONVERGENCE_THRESHOLD = 0.015


@dataclass(frozen=True)
class FaceDetection:
    """The landmarks of one face, and the crop in which they were detected."""

    landmarks: np.ndarray
    """Landmarks in frame pixels, shape [478, 3]."""
    crop: np.ndarray
    """The crop, as display RGB uint8."""
    crop_landmarks: np.ndarray
    """Landmarks in crop pixels, shape [478, 2]."""


def compute_face_box(face_landmarks: np.ndarray, scale: float) -> SquareRoi:
    """Return an axis-aligned square centered on the face, whose side is `scale` face heights (forehead to chin)."""
    x, y, _ = face_landmarks[landmarks.OVAL].mean(0).tolist()
    face_height = float(np.linalg.norm(face_landmarks[landmarks.FOREHEAD] - face_landmarks[landmarks.CHIN]))
    return SquareRoi(x, y, scale * face_height)


def compute_face_roi(face_landmarks: np.ndarray) -> SquareRoi:
    """Return the rotated square that the face mesh network takes as input for a face with `face_landmarks`."""
    # In profile the interocular axis is parallel to the view direction, so the roll also uses the vertical axis.
    interocular_vector = face_landmarks[landmarks.LEFT_EYE[0], :2] - face_landmarks[landmarks.RIGHT_EYE[0], :2]
    vertical_vector = face_landmarks[landmarks.CHIN, :2] - face_landmarks[landmarks.FOREHEAD, :2]
    roll = math.atan2(interocular_vector[1] - vertical_vector[0] / 2, interocular_vector[0] + vertical_vector[1] / 2)
    axes = np.array([[math.cos(roll), math.sin(roll)], [-math.sin(roll), math.cos(roll)]])
    aligned_landmarks = face_landmarks[:, :2] @ axes.T
    x, y = (aligned_landmarks.min(0) + aligned_landmarks.max(0)) / 2 @ axes
    return SquareRoi(float(x), float(y), _REGION_SCALE * float(np.ptp(aligned_landmarks, axis=0).max()), roll)


def compute_box_distance(first: SquareRoi, second: SquareRoi) -> float:
    """Return the distance in position and size between two regions, in units of the larger face's size."""
    size = max(first.side, second.side) / _REGION_SCALE
    return math.hypot(first.x - second.x, first.y - second.y, (first.side - second.side) / _REGION_SCALE) / size


def compute_landmark_box_distance(first_landmarks: np.ndarray, second_landmarks: np.ndarray) -> float:
    """Return `compute_box_distance` between the regions of two faces with the given landmarks."""
    return compute_box_distance(compute_face_roi(first_landmarks), compute_face_roi(second_landmarks))


def is_inverted_duplicate(first: SquareRoi, second: SquareRoi) -> bool:
    """Return whether `first` and `second` are nearby regions with approximately opposite roll.

    The networks can detect a false inverted face on the same eyes, with its mouth on the forehead.
    """
    return math.cos(first.roll - second.roll) < -0.5 and compute_box_distance(first, second) < 0.8


def is_nested_detection(region: SquareRoi, face: SquareRoi) -> bool:
    """Return whether `region` is a small detection inside `face`, such as a false face in a closed eye or a mouth."""
    is_inside = math.hypot(region.x - face.x, region.y - face.y) < 0.5 * face.side / _REGION_SCALE
    return is_inside and region.side < 0.4 * face.side


def detect_landmarks(
    landmarker: Landmarker, frame: Frame, region: SquareRoi, max_iterations: int = 4
) -> FaceDetection | None:
    """Detect the landmarks of the face near `region`, or return None if detection fails.

    Each of up to `max_iterations` iterations recenters the region on the previous landmarks.
    """
    side = region.side * _CROP_SCALE
    size, corner = round(_REGION_SIZE_PX * _CROP_SCALE), np.array([region.x - side / 2, region.y - side / 2, 0])
    crop = linear_to_srgb8(frame.sample_square(corner[0], corner[1], side, size))
    crop_roi, face_landmarks = SquareRoi(size / 2, size / 2, _REGION_SIZE_PX, region.roll), None
    for _ in range(max_iterations):
        if (face_landmarks := landmarker.predict_landmarks(crop, crop_roi)) is None:
            return None
        previous_roi, crop_roi = crop_roi, compute_face_roi(face_landmarks)
        if compute_box_distance(previous_roi, crop_roi) < _CONVERGENCE_THRESHOLD * _REGION_SCALE:
            break
    if face_landmarks is None or not 0.5 < crop_roi.side / _REGION_SIZE_PX < 1.6:
        return None
    return FaceDetection((face_landmarks * (side / size) + corner).astype(np.float32), crop, face_landmarks[:, :2])


def detect_faces(landmarker: Landmarker, frame: Frame, width: int, exhaustive: bool = False) -> list[SquareRoi]:
    """Return a region for each face in `frame`, whose width is `width` pixels.

    With `exhaustive`, smaller tiles and rotated images are searched too, for very small and rotated faces.
    """
    proxy = frame.make_proxy(DETECTION_SIZE)
    scale, regions = width / proxy.shape[1], list[SquareRoi]()
    for face in _detect_in_tiles(landmarker, proxy, exhaustive):
        region = SquareRoi(face.x * scale, face.y * scale, face.side * scale * _REGION_SCALE, face.roll)
        if all(compute_box_distance(region, other) > 0.6 for other in regions):
            regions.append(region)
    return regions


def _detect_in_tiles(landmarker: Landmarker, image: np.ndarray, exhaustive: bool) -> Iterator[SquareRoi]:
    """Yield the faces detected in the whole `image`, in overlapping tiles and, with `exhaustive`, in its rotations.

    The detector's input is 192 pixels wide, so small faces are detected only in the tiles.
    """
    yield from landmarker.detect_faces(image)
    height, width, _ = image.shape
    for division_count in (2, 4) if exhaustive else (2,):
        tile_size = max(height, width) // division_count
        if tile_size < 160:
            break
        for top in _compute_tile_offsets(height, tile_size):
            for left in _compute_tile_offsets(width, tile_size):
                tile = np.ascontiguousarray(image[top : top + tile_size, left : left + tile_size])
                for face in landmarker.detect_faces(tile, use_short_range=False):
                    if face.side < tile_size / 3:
                        yield replace(face, x=face.x + left, y=face.y + top)
    for rotation_quadrant in (1, 2, 3) if exhaustive else ():
        rotated_image = np.ascontiguousarray(np.rot90(image, rotation_quadrant))
        for face in landmarker.detect_faces(rotated_image):
            offset = complex(face.x - rotated_image.shape[1] / 2, face.y - len(rotated_image) / 2)
            offset *= 1j**rotation_quadrant
            roll = face.roll + rotation_quadrant * math.pi / 2
            yield SquareRoi(offset.real + width / 2, offset.imag + height / 2, face.side, roll)


def _compute_tile_offsets(length: int, tile_size: int) -> list[int]:
    max_offset = max(length - tile_size, 0)
    return np.linspace(0, max_offset, math.ceil(max_offset / (0.8 * tile_size)) + 1).round().astype(int).tolist()
