"""The log-opponent color space, in which frames are compared with the appearance model."""

from __future__ import annotations

import cv2
import numpy as np

# Offset added to display values before the logarithm, which limits the amplification of noise near black.
_LOG_OFFSET = 0.06
_OPPONENT_FROM_LOG_RGB = np.array([[0.3, 0.55, 0.15], [1, -1, 0], [0, 1, -1]], np.float32)
# Minimum standard deviation over frames of the log-opponent color of one point on the skin.
MIN_COLOR_STD = np.array([0.06, 0.018, 0.022], np.float32)


def srgb_to_log_opponent(srgb: np.ndarray) -> np.ndarray:
    """Convert display RGB to log brightness, red-green and green-blue channels. Shadows affect mainly the first."""
    return cv2.transform(np.log(srgb.clip(min=0) + _LOG_OFFSET), _OPPONENT_FROM_LOG_RGB)
