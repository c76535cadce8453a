"""MediaPipe's palm detector and 21-point hand landmark network."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np

from gswap_core.networks.boxes import RotatedBox, compute_segment_angle
from gswap_core.networks.bundled_weights import read_weights
from gswap_core.networks.detector import PALM_DETECTOR_SPEC, SingleShotDetector
from gswap_core.networks.litert import LiteRtNetwork
from gswap_core.networks.roi_tracker import RoiTracker

WRIST = 0
# Joint indices of each finger from base to tip, starting with the thumb.
FINGERS = ((1, 2, 3, 4), (5, 6, 7, 8), (9, 10, 11, 12), (13, 14, 15, 16), (17, 18, 19, 20))
# This threshold is low because a hand in front of a face has low contrast and its palm is often out of frame.
_MIN_CONFIDENCE = 0.3
# The joints that finger flexion displaces least. They define the next frame's ROI.
_ROI_JOINTS = [WRIST, 1, 2, 3, 5, 6, 9, 10, 13, 14, 17, 18]
# Scale of the network's depth output relative to its x and y outputs.
_DEPTH_SCALE = 0.4


@contextmanager
def open_hand_tracker() -> Iterator[Callable[[np.ndarray], list[np.ndarray]]]:
    """Yield a function that maps a square uint8 sRGB image to the landmarks of up to two hands.

    Each hand has shape [21, 3]: x, y and depth in pixels. Its ROI is taken from the previous image.
    """
    detector = SingleShotDetector(read_weights("palm_detection_full"), PALM_DETECTOR_SPEC)
    network = LiteRtNetwork(read_weights("hand_landmark_full"))

    def detect_rois(image: np.ndarray) -> list[RotatedBox]:
        return [palm.to_square(scale=2.6, upward_offset=0.5) for palm in detector(image, _MIN_CONFIDENCE)]

    def predict_landmarks(image: np.ndarray, roi: RotatedBox) -> np.ndarray | None:
        joints, presence, *_ = network.run_on_roi(image, roi)
        hand = roi.grid_to_image(joints.reshape(-1, 3) / (1, 1, _DEPTH_SCALE), network.input_size)
        return hand if presence.item() > _MIN_CONFIDENCE else None

    yield RoiTracker(detect_rois, predict_landmarks, _landmarks_to_roi, max_count=2)


def _landmarks_to_roi(hand: np.ndarray) -> RotatedBox:
    index_base, middle_base, ring_base = (hand[finger[0]] for finger in FINGERS[1:4])
    roll = compute_segment_angle(hand[WRIST], (index_base + 2 * middle_base + ring_base) / 4) + math.pi / 2
    return RotatedBox.from_points(hand[_ROI_JOINTS], roll).to_square(scale=2.0, upward_offset=0.1)
