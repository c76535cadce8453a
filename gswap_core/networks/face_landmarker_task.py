"""MediaPipe's Face Landmarker task: a zip of a detector, a mesh network, a blendshape network and a canonical face.

Its mesh network differs from the one used for tracking.
"""

from __future__ import annotations

import io
import math
import zipfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np
import roma
import torch
from google.protobuf.empty_pb2 import Empty
from google.protobuf.unknown_fields import UnknownFieldSet
from torch import Tensor

from gswap_core.errors import UserError
from gswap_core.networks.boxes import RotatedBox
from gswap_core.networks.detector import FACE_DETECTOR_SPEC, SingleShotDetector
from gswap_core.networks.landmarker import ROI_SCALE
from gswap_core.networks.litert import LiteRtNetwork

# The camera field of view that the task assumes for every image.
_FIELD_OF_VIEW = math.radians(63)
# Input landmarks of the blendshape network: face contour, brows, eyes, irises, lips and nose ridge.
# fmt: off
_BLENDSHAPE_INPUT_LANDMARKS = [
    0, 1, 4, 5, 6, 7, 8, 10, 13, 14, 17, 21, 33, 37, 39, 40, 46, 52, 53, 54, 55, 58, 61, 63, 65, 66, 67, 70, 78, 80, 81,
    82, 84, 87, 88, 91, 93, 95, 103, 105, 107, 109, 127, 132, 133, 136, 144, 145, 146, 148, 149, 150, 152, 153, 154,
    155, 157, 158, 159, 160, 161, 162, 163, 168, 172, 173, 176, 178, 181, 185, 191, 195, 197, 234, 246, 249, 251, 263,
    267, 269, 270, 276, 282, 283, 284, 285, 288, 291, 293, 295, 296, 297, 300, 308, 310, 311, 312, 314, 317, 318, 321,
    323, 324, 332, 334, 336, 338, 356, 361, 362, 365, 373, 374, 375, 377, 378, 379, 380, 381, 382, 384, 385, 386, 387,
    388, 389, 390, 397, 398, 400, 402, 405, 409, 415, 454, 466, *range(468, 478),
]
# fmt: on


class FaceLandmarkerTask:
    """A predictor of head rotation and blendshape scores, loaded from a MediaPipe `.task` file."""

    def __init__(self, path: Path) -> None:
        content = path.read_bytes()
        try:
            with zipfile.ZipFile(io.BytesIO(content)) as archive:
                self._detector = SingleShotDetector(archive.read("face_detector.tflite"), FACE_DETECTOR_SPEC)
                self._mesh_network = LiteRtNetwork(archive.read("face_landmarks_detector.tflite"))
                self._blendshape_network = LiteRtNetwork(archive.read("face_blendshapes.tflite"))
                self._canonical_vertices, self._procrustes_weights = _parse_canonical_face(
                    archive.read("geometry_pipeline_metadata_landmarks.binarypb")
                )
            # Run the networks once, so that incompatible ones fail at load time instead of partway through a video.
            blank_image = np.zeros((8, 8, 3), np.uint8)
            self._detector(blank_image)
            landmarks, _ = self._predict_landmarks(blank_image, RotatedBox.from_image(blank_image))
            self._estimate_pose_and_blendshapes(landmarks, len(blank_image))
        except Exception as error:  # zipfile, LiteRT and protobuf errors share no narrower base class.
            raise UserError(f"{path}: not a MediaPipe Face Landmarker task with blendshapes") from error

    def predict_pose_and_blendshapes(self, crop: np.ndarray) -> tuple[Tensor, Tensor] | None:
        """Return the head rotation [3, 3] and 52 blendshape scores for a square uint8 sRGB `crop`.

        Return None if no face is detected.
        """
        if not (faces := self._detector(crop)):
            return None
        roi = RotatedBox(faces[0].center, faces[0].size * ROI_SCALE, faces[0].roll)
        landmarks, has_face = self._predict_landmarks(crop, roi)
        return self._estimate_pose_and_blendshapes(landmarks, len(crop)) if has_face else None

    def _predict_landmarks(self, crop: np.ndarray, roi: RotatedBox) -> tuple[np.ndarray, bool]:
        landmarks, face_logit, *_ = self._mesh_network.run_on_roi(crop, roi)
        return roi.grid_to_image(landmarks.reshape(-1, 3), self._mesh_network.input_size), face_logit.item() > 0

    def _estimate_pose_and_blendshapes(self, landmarks: np.ndarray, crop_size: int) -> tuple[Tensor, Tensor]:
        (scores,) = self._blendshape_network(landmarks[_BLENDSHAPE_INPUT_LANDMARKS, :2])
        normalized_landmarks = torch.from_numpy(landmarks[: len(self._canonical_vertices)] / crop_size)
        return self._estimate_rotation(normalized_landmarks), torch.from_numpy(scores.ravel())

    def _estimate_rotation(self, landmarks: Tensor) -> Tensor:
        """Estimate the rotation that aligns the canonical face with `landmarks`, after unprojecting them.

        `landmarks` are normalized by the crop size.
        """
        # Convert to coordinates on an image plane at distance 1, with y up and depth increasing away from the camera.
        x, y, z = (landmarks * 2 * math.tan(_FIELD_OF_VIEW / 2)).T
        x, y = x - math.tan(_FIELD_OF_VIEW / 2), math.tan(_FIELD_OF_VIEW / 2) - y
        depth = z - z.mean() + 1
        camera_points = torch.stack([x * depth, y * depth, -depth], 1)
        return roma.rigid_points_registration(self._canonical_vertices, camera_points, self._procrustes_weights)[0]


def _parse_canonical_face(metadata: bytes) -> tuple[Tensor, Tensor]:
    """Parse the canonical vertices [468, 3] and their Procrustes weights from a GeometryPipelineMetadata message."""
    fields = _parse_protobuf_fields(metadata)
    (mesh,), weighted_landmarks = fields[1], fields[2]
    # Each vertex is five floats: the position, then the texture coordinates.
    vertices = _bits_to_floats(_parse_protobuf_fields(mesh)[3]).reshape(-1, 5)[:, :3]
    weights = torch.zeros(len(vertices))
    for landmark in map(_parse_protobuf_fields, weighted_landmarks):
        weights[landmark[1]] = _bits_to_floats(landmark[2])
    return vertices, weights


def _parse_protobuf_fields(message: bytes) -> dict[int, list[Any]]:
    """Parse a protobuf `message` without its schema and return its values by field number."""
    fields = defaultdict(list)
    for field in UnknownFieldSet(Empty.FromString(message)):
        fields[field.field_number].append(field.data)
    return fields


def _bits_to_floats(bits: list[int]) -> Tensor:
    return torch.from_numpy(np.array(bits, np.uint32).view(np.float32))
