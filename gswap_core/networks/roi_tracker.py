"""Frame-to-frame ROI tracking of faces or hands. The detector runs only while fewer than `max_count` are tracked."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from gswap_core.networks.boxes import RotatedBox

# ROIs whose intersection over union exceeds this threshold are treated as the same object.
_DUPLICATE_IOU_THRESHOLD = 0.5


@dataclass
class RoiTracker:
    """A callable that maps each square image of a sequence to the landmarks [N, 3] of every object, in pixels."""

    detect_rois: Callable[[np.ndarray], list[RotatedBox]]
    """Function that returns the ROIs detected in an image, sorted by decreasing confidence."""
    predict_landmarks: Callable[[np.ndarray, RotatedBox], np.ndarray | None]
    landmarks_to_roi: Callable[[np.ndarray], RotatedBox]
    """Function that computes the next frame's ROI from the current landmarks."""
    max_count: int
    _previous_landmarks: list[np.ndarray] = field(default_factory=list, init=False)
    """Landmarks of the previous frame, normalized by the image size, which may vary between frames."""

    def __call__(self, image: np.ndarray) -> list[np.ndarray]:
        needs_detection = len(self._previous_landmarks) < self.max_count
        candidates = self.detect_rois(image)[: self.max_count] if needs_detection else []
        candidates += [self.landmarks_to_roi(landmarks * len(image)) for landmarks in self._previous_landmarks]
        rois: list[RotatedBox] = []
        for candidate in candidates:
            rois = [roi for roi in rois if candidate.compute_iou(roi.center, roi.size) <= _DUPLICATE_IOU_THRESHOLD]
            rois.append(candidate)
        predictions = [landmarks for roi in rois if (landmarks := self.predict_landmarks(image, roi)) is not None]
        self._previous_landmarks = [landmarks / len(image) for landmarks in predictions]
        return predictions
