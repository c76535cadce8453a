"""MediaPipe's face detectors and 478-point face mesh."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Self

import numpy as np

from gswap_core.networks.boxes import RotatedBox, compute_segment_angle
from gswap_core.networks.bundled_weights import read_weights
from gswap_core.networks.detector import FACE_DETECTOR_SPEC, SingleShotDetector
from gswap_core.networks.face_mesh import FaceMesh
from gswap_core.networks.roi_tracker import RoiTracker

# Size of the mesh network's input ROI relative to the face size.
ROI_SCALE = 1.5
_OUTER_EYE_CORNERS = [33, 263]
_FULL_RANGE_MIN_CONFIDENCE = 0.6
# This threshold is low because a crop is already known to contain a face.
_CROP_MIN_CONFIDENCE = 0.3


@dataclass(frozen=True)
class SquareRoi:
    """A rotated square region of an image, in pixels."""

    x: float
    """The x coordinate of the center."""
    y: float
    side: float
    roll: float = 0.0
    """Clockwise rotation in radians. `left` and `top` ignore it."""

    @property
    def left(self) -> float:
        return self.x - self.side / 2

    @property
    def top(self) -> float:
        return self.y - self.side / 2


class Landmarker:
    """A face detector and landmark predictor for uint8 sRGB images. It must be used as a context manager."""

    def __enter__(self) -> Self:
        self._full_range_detector = SingleShotDetector(
            read_weights("face_detection_full_range_sparse"), FACE_DETECTOR_SPEC
        )
        self._short_range_detector = SingleShotDetector(read_weights("face_detection_short_range"), FACE_DETECTOR_SPEC)
        self._mesh = FaceMesh()
        self._tracker = RoiTracker(self._detect_rois, self._mesh, _landmarks_to_roi, max_count=1)
        return self

    def __exit__(self, *_: object) -> None:
        del self._full_range_detector, self._short_range_detector, self._mesh, self._tracker

    def detect_faces(self, image: np.ndarray, use_short_range: bool = True) -> list[SquareRoi]:
        """Return all detected faces in `image`, sorted by decreasing size.

        With `use_short_range`, the short-range detector runs if the full-range detector finds no face, as in close-ups.
        """
        boxes = self._full_range_detector(image, _FULL_RANGE_MIN_CONFIDENCE)
        if not boxes and use_short_range:
            boxes = self._short_range_detector(image)
        squares = [SquareRoi(float(box.center[0]), float(box.center[1]), float(box.size[0]), box.roll) for box in boxes]
        return sorted(squares, key=lambda square: -square.side)

    def track_landmarks(self, crop: np.ndarray) -> np.ndarray | None:
        """Predict the landmarks in a square `crop`, using the ROI of the previous call's landmarks.

        Return x, y and depth in pixels, shape [478, 3], or None if there is no face.
        """
        return next(iter(self._tracker(crop)), None)

    def predict_landmarks(self, crop: np.ndarray, roi: SquareRoi) -> np.ndarray | None:
        """Predict the landmarks of the face in `roi`, in the format of `track_landmarks`.

        `roi` should have a margin of a quarter of the face size on every side.
        """
        return self._mesh(crop, RotatedBox(np.array([roi.x, roi.y]), np.full(2, roi.side), roi.roll))

    def refine_landmarks(self, crop: np.ndarray) -> np.ndarray | None:
        """Run `track_landmarks` four times on `crop`, so that the ROI converges on a face that was not tracked yet."""
        return [self.track_landmarks(crop) for _ in range(4)][-1]

    def _detect_rois(self, crop: np.ndarray) -> list[RotatedBox]:
        return [face.to_square(ROI_SCALE) for face in self._short_range_detector(crop, _CROP_MIN_CONFIDENCE)]


def _landmarks_to_roi(landmarks: np.ndarray) -> RotatedBox:
    bounding_box = RotatedBox.from_points(landmarks)
    roll = compute_segment_angle(*landmarks[_OUTER_EYE_CORNERS])
    return RotatedBox(bounding_box.center, bounding_box.size, roll).to_square(ROI_SCALE)
