"""MediaPipe's single-shot face and palm detectors (BlazeFace, Bazarevsky et al. 2019)."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from gswap_core.networks.boxes import RotatedBox, compute_segment_angle
from gswap_core.networks.litert import LiteRtNetwork

# Maps a network's total anchor count to the (grid size, anchors per cell) of each of its feature grids.
_ANCHOR_GRIDS = {896: ((16, 2), (8, 6)), 2016: ((24, 2), (12, 6)), 2304: ((48, 1),)}
# Detections whose intersection over union exceeds this threshold are merged.
_NMS_IOU_THRESHOLD = 0.3


@dataclass(frozen=True)
class DetectorSpec:
    """The input range and keypoint conventions of a detector."""

    black_value: float
    """Input value that represents black."""
    roll_keypoints: tuple[int, int]
    """Indices of the two keypoints whose connecting line defines the roll."""
    upright_angle: float
    """Angle of the line between `roll_keypoints` at zero roll, in radians."""


# The roll axis runs from the right eye to the left eye for faces, and from the wrist to the middle finger for palms.
FACE_DETECTOR_SPEC = DetectorSpec(black_value=-1.0, roll_keypoints=(0, 1), upright_angle=0.0)
PALM_DETECTOR_SPEC = DetectorSpec(black_value=0.0, roll_keypoints=(0, 2), upright_angle=-math.pi / 2)


class SingleShotDetector:
    """An anchor-based detector, loaded from the TFLite file `content`."""

    def __init__(self, content: bytes, spec: DetectorSpec) -> None:
        self._network, self._spec = LiteRtNetwork(content), spec
        grids = _ANCHOR_GRIDS[self._network.output_shapes[0][1]]
        self._anchors = np.concatenate(
            [_compute_cell_centers(grid_size).repeat(anchors_per_cell, 0) for grid_size, anchors_per_cell in grids]
        )
        self._anchors *= self._network.input_size

    def __call__(self, image: np.ndarray, min_confidence: float = 0.5) -> list[RotatedBox]:
        """Return the detections in a uint8 RGB `image`, sorted by decreasing confidence."""
        roi, input_size = RotatedBox.from_image(image).to_square(), self._network.input_size
        offsets, logits = self._network.run_on_roi(image, roi, self._spec.black_value, replicate_border=False)
        # Each anchor's output is the center offset, the size and then the keypoint offsets.
        offsets, logits = offsets.reshape(len(self._anchors), -1, 2), logits.ravel()
        anchor_indices = np.flatnonzero(logits >= math.log(min_confidence / (1 - min_confidence)))
        anchor_indices = anchor_indices[(offsets[anchor_indices, 1] > 0).all(1)]
        anchor_indices = anchor_indices[np.argsort(-logits[anchor_indices], kind="stable")]
        grid_points = offsets[anchor_indices] + self._anchors[anchor_indices, None]
        detections = roi.grid_to_image(grid_points, input_size).astype(float)
        detections[:, 1] = offsets[anchor_indices, 1] * roi.size / input_size
        scores = 1 / (1 + np.exp(-logits[anchor_indices]))
        return [self._detection_to_box(merged) for merged in _apply_weighted_nms(detections, scores)]

    def _detection_to_box(self, detection: np.ndarray) -> RotatedBox:
        center, size, *keypoints = detection
        start, end = self._spec.roll_keypoints
        roll = compute_segment_angle(keypoints[start], keypoints[end]) - self._spec.upright_angle
        return RotatedBox(center, size, roll)


def _compute_cell_centers(grid_size: int) -> np.ndarray:
    """Return the (x, y) cell centers in [0, 1] in row-major order, shape [grid_size², 2]."""
    return (np.indices((grid_size, grid_size))[::-1].reshape(2, -1).T + 0.5) / grid_size


def _apply_weighted_nms(detections: np.ndarray, scores: np.ndarray) -> list[np.ndarray]:
    """Apply weighted non-maximum suppression to `detections`, which are sorted by decreasing score.

    The top detection and all that overlap it are averaged, weighted by `scores`; this repeats for the remainder.
    """
    merged = []
    while len(detections):
        centers, sizes = detections[:, 0], detections[:, 1]
        is_duplicate = RotatedBox(centers[0], sizes[0]).compute_iou(centers, sizes) > _NMS_IOU_THRESHOLD
        is_duplicate[0] = True
        merged.append(np.average(detections[is_duplicate], 0, scores[is_duplicate]))
        detections, scores = detections[~is_duplicate], scores[~is_duplicate]
    return merged
