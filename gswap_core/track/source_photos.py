"""Face detection in the source photos, and fitting of one head shape to all of them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import cv2
import numpy as np
import torch
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.head.model import HeadModel
from gswap_core.image.color import linear_to_srgb8
from gswap_core.networks.landmarker import Landmarker, SquareRoi
from gswap_core.networks.matting import load_matting_model
from gswap_core.track.detection import compute_face_box
from gswap_core.track.fit import create_static_camera, fit_shape
from gswap_core.track.jacobians import parameters_to_performance
from gswap_core.track.preprocess import HEAD_CROP_SCALE, MESH_CROP_SCALE, MESH_CROP_SIZE
from gswap_core.track.residuals import LandmarkTerm
from gswap_core.track.solver import Solver
from gswap_core.track.tracks import FittedSource

_DETECTION_SIZE, _MAX_CROP_SIZE, _MATTE_SIZE = 960, 1280, 512
_MIN_FACE_HEIGHT_PX = 40
# Focal length in crop widths. A typical portrait is shot from about 1.2 m, and the head crop spans about 0.4 m.
_FOCAL_RATIO = 3.0


@dataclass(frozen=True)
class SourceCrop:
    """The head crop of a source photo, before the head model is fitted."""

    image: Tensor
    """Head crop as linear RGB and the person matte, shape [S, S, 4], as in `FittedSource`."""
    landmarks: Tensor
    """Landmarks in crop pixels, shape [478, 3]."""


def crop_source_face(photo: np.ndarray, photo_path: Path, rvm_path: Path | None) -> SourceCrop:
    """Detect the face in `photo` and return its matted head crop.

    `photo` is linear RGB and must contain exactly one face. `photo_path` is used only in error messages.
    """
    with Landmarker() as landmarker:
        square, landmarks = _detect_single_face(landmarker, photo, photo_path), None
        for _ in range(2):
            crop = linear_to_srgb8(_crop_square(photo, square, MESH_CROP_SIZE, cv2.BORDER_REPLICATE))
            landmarks = landmarker.refine_landmarks(crop)
            if landmarks is None:
                raise UserError(f"{photo_path}: no face was found in this photo")
            landmarks = landmarks * (square.side / MESH_CROP_SIZE) + np.array([square.left, square.top, 0], np.float32)
            square = compute_face_box(landmarks, MESH_CROP_SCALE)
    assert landmarks is not None
    if (face_height := square.side / MESH_CROP_SCALE) < _MIN_FACE_HEIGHT_PX:
        raise UserError(
            f"{photo_path}: the face is {face_height:.0f} pixels tall; the minimum is {_MIN_FACE_HEIGHT_PX} pixels"
        )

    square = compute_face_box(landmarks, HEAD_CROP_SCALE)
    size = int(np.clip(square.side, _MATTE_SIZE, _MAX_CROP_SIZE))
    color = _crop_square(photo, square, size, cv2.BORDER_REPLICATE).clip(min=0)
    with load_matting_model(rvm_path) as matting_model:
        downscaled = linear_to_srgb8(_crop_square(photo, square, _MATTE_SIZE, cv2.BORDER_REPLICATE))
        # The matting network is recurrent, so its output converges after a few iterations on the same image.
        matte = cv2.resize([matting_model(downscaled) for _ in range(3)][-1], (size, size))
    matte = matte * _crop_square(np.ones_like(photo[..., 0]), square, size, cv2.BORDER_CONSTANT).clip(0, 1)
    landmarks = (landmarks - np.array([square.left, square.top, 0], np.float32)) * (size / square.side)
    return SourceCrop(torch.from_numpy(np.dstack([color, matte])), torch.from_numpy(landmarks))


def fit_source_heads(head: HeadModel, source_crops: Sequence[SourceCrop]) -> list[FittedSource]:
    """Fit `head` to all `source_crops`, with one shared shape and a pose and expression for each crop."""
    crop_sizes = [len(source_crop.image) for source_crop in source_crops]
    cameras = [create_static_camera(_FOCAL_RATIO * size, size, size) for size in crop_sizes]
    terms = [
        LandmarkTerm(head, camera, source_crop.landmarks[None])
        for source_crop, camera in zip(source_crops, cameras, strict=True)
    ]
    solver = Solver(head)
    shape_coefficients, parameters, _ = fit_shape(solver, [(term, torch.tensor([0])) for term in terms], step_count=15)
    neutral_vertices = solver.shape_space.compute_neutral_vertices(shape_coefficients)
    performance = parameters_to_performance(parameters)
    return [
        FittedSource(source_crop.image, source_crop.landmarks, camera, neutral_vertices, performance[[index]])
        for index, (source_crop, camera) in enumerate(zip(source_crops, cameras, strict=True))
    ]


def _detect_single_face(landmarker: Landmarker, photo: np.ndarray, photo_path: Path) -> SquareRoi:
    height, width, _ = photo.shape
    # The detectors fail on a face that fills the image, so the second attempt pads the image.
    for padding_factor in (1, 2):
        search_square = SquareRoi(width / 2, height / 2, padding_factor * max(height, width))
        image = linear_to_srgb8(_crop_square(photo, search_square, _DETECTION_SIZE, cv2.BORDER_CONSTANT))
        faces = landmarker.detect_faces(image)
        if len(faces) > 1:
            raise UserError(f"{photo_path}: the photo contains {len(faces)} faces; crop it to one face")
        if faces:
            scale, face = search_square.side / _DETECTION_SIZE, faces[0]
            return SquareRoi(
                search_square.left + face.x * scale,
                search_square.top + face.y * scale,
                face.side * scale * MESH_CROP_SCALE,
            )
    raise UserError(f"{photo_path}: no face was found in this photo")


def _crop_square(photo: np.ndarray, square: SquareRoi, size: int, border_mode: int) -> np.ndarray:
    """Return the region `square` of `photo`, resampled to shape [size, size, ...]."""
    scale, (height, width) = size / square.side, photo.shape[:2]
    downscaled_size = tuple(max(1, round(side * min(scale, 1))) for side in (width, height))
    scale_x, scale_y = scale * width / downscaled_size[0], scale * height / downscaled_size[1]
    # OpenCV places pixel centers at integer coordinates.
    translation_x, translation_y = (scale_x - 1) / 2 - square.left * scale, (scale_y - 1) / 2 - square.top * scale
    matrix = np.array([[scale_x, 0, translation_x], [0, scale_y, translation_y]])
    downscaled = cv2.resize(photo, downscaled_size, interpolation=cv2.INTER_AREA)
    return cv2.warpAffine(downscaled, matrix, (size, size), flags=cv2.INTER_CUBIC, borderMode=border_mode)
