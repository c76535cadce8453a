"""The per-frame data of a passes output."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Passes:
    """Pass data of the face in a region of an upright frame. The `face` layer comes from the frame's pending layers."""

    left: int
    top: int
    matte: np.ndarray
    """Final matte of the new face, shape [h, w]."""
    holdout: np.ndarray
    """Holdout matte, shape [h, w]."""
    depth: np.ndarray
    """Depth along the camera axis in meters, 0 outside the head, shape [h, w]."""
    normals: np.ndarray
    """Normals in the upright camera's frame (x right, y up, z toward the camera), shape [h, w, 3]."""
    motion: np.ndarray
    """Displacements to the previous and the next frame in upright pixels (x right, y down), shape [h, w, 2, 2]."""
    unswapped: np.ndarray
    """Render of the performer's avatar as premultiplied RGBA working values, shape [h, w, 4]."""
    regions: Mapping[str, np.ndarray] = field(default_factory=dict)
    """Matte of each face region by name, each of shape [h, w]."""
