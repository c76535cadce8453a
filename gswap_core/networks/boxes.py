"""Rotated rectangles, used as network input regions and as detection results."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True, eq=False)
class RotatedBox:
    center: np.ndarray
    """Center in pixels, shape [2]."""
    size: np.ndarray
    """Width and height in pixels, shape [2]."""
    roll: float = 0.0
    """Clockwise rotation in radians."""

    @classmethod
    def from_points(cls, points: np.ndarray, roll: float = 0.0) -> RotatedBox:
        """Return the smallest box with rotation `roll` that contains `points` [N, 2 or more]."""
        local_points = points[:, :2] @ _angle_to_rotation_matrix(roll)
        minimum, maximum = local_points.min(0), local_points.max(0)
        return cls(_angle_to_rotation_matrix(roll) @ (minimum + maximum) / 2, maximum - minimum, roll)

    @classmethod
    def from_image(cls, image: np.ndarray) -> RotatedBox:
        """Return the axis-aligned box that covers all of `image`."""
        size = np.array(image.shape[1::-1], float)
        return cls(size / 2, size)

    def to_square(self, scale: float = 1.0, upward_offset: float = 0.0) -> RotatedBox:
        """Return a square whose side is `scale` times this box's longer side.

        Its center is translated along the box's local up axis by `upward_offset` times the box's height.
        """
        center = self.center - _angle_to_rotation_matrix(self.roll)[:, 1] * upward_offset * self.size[1]
        return RotatedBox(center, np.full(2, scale * self.size.max()), self.roll)

    def compute_image_from_grid(self, grid_size: int) -> np.ndarray:
        """Return the affine transform [2, 3] to the image from a `grid_size` by `grid_size` grid over the box."""
        edge_vectors = _angle_to_rotation_matrix(self.roll) * self.size
        return np.column_stack([edge_vectors / grid_size, self.center - edge_vectors.sum(1) / 2])

    def grid_to_image(self, points: np.ndarray, grid_size: int) -> np.ndarray:
        """Transform `points` [..., 2 or 3] from grid to image coordinates. Depth is scaled like the width."""
        affine = self.compute_image_from_grid(grid_size)
        image_points = points[..., :2] @ affine[:, :2].T + affine[:, 2]
        return np.concatenate([image_points, points[..., 2:] * self.size[0] / grid_size], -1).astype(np.float32)

    def compute_iou(self, centers: np.ndarray, sizes: np.ndarray) -> np.ndarray:
        """Return the intersection over union [...] with the boxes `centers` and `sizes` [..., 2], ignoring roll."""
        minimum = np.maximum(self.center - self.size / 2, centers - sizes / 2)
        maximum = np.minimum(self.center + self.size / 2, centers + sizes / 2)
        intersection = (maximum - minimum).clip(0).prod(-1)
        return intersection / (self.size.prod() + sizes.prod(-1) - intersection)


def compute_segment_angle(start: np.ndarray, end: np.ndarray) -> float:
    """Return the angle of the segment from `start` to `end`, in radians clockwise from the image's x axis."""
    return math.atan2(end[1] - start[1], end[0] - start[0])


def _angle_to_rotation_matrix(roll: float) -> np.ndarray:
    """Return the 2D rotation matrix whose columns are the right and down axes of a box with rotation `roll`."""
    return np.array([[math.cos(roll), -math.sin(roll)], [math.sin(roll), math.cos(roll)]])
