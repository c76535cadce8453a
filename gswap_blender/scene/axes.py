"""Conversions between the core's axes (+Y up, OpenCV cameras) and Blender's (+Z up, cameras facing -Z)."""

from __future__ import annotations

import numpy as np

BLENDER_FROM_CORE = np.array([[1.0, 0, 0, 0], [0, 0, -1, 0], [0, 1, 0, 0], [0, 0, 0, 1]])
# This matrix is equal to its inverse.
OPENCV_FROM_CAMERA = np.diag([1.0, -1, -1, 1])
# Roll, then pitch, then yaw. With this order, gimbal lock occurs only at a pitch of 90 degrees.
EULER_ORDER = "ZXY"


def to_blender_axes(vectors: np.ndarray) -> np.ndarray:
    """Convert `vectors`, shape [..., 3], from the core's axes to Blender's."""
    return vectors @ BLENDER_FROM_CORE[:3, :3].T
