"""Access to the original and the warped plate within a patch."""

from __future__ import annotations

import math

import cv2
import numpy as np

from gswap_core.image.planar import PlacedImage, compute_cell_centers, to_interleaved, to_planar
from gswap_core.image.roi import Roi
from gswap_core.plate import Frame
from gswap_core.simd.jit import inline_function, jit_kernel
from gswap_core.simd.math import dot
from gswap_core.simd.vector import concat_components, load_vector, store_vector

# Parameter a of the Keys cubic kernel (its slope at distance 1), as in OpenCV. It is sharper than Catmull-Rom's -0.5.
_CUBIC_COEFFICIENT = np.float32(-0.75)
_CUBIC_RADIUS = 2
MIN_DISPLACEMENT = 0.02
"""Displacement threshold, in pixels. Pixels with a smaller displacement are left unmodified."""


class WarpedPlate:
    """A region of the plate and its displacement field.

    All ROIs are in frame coordinates and must lie within the constructor's `roi`.
    """

    def __init__(self, frame: Frame, roi: Roi, displacement_field: np.ndarray, face_roi: Roi) -> None:
        """Read the plate pixels that `face_roi` and the warp require.

        `displacement_field` [2, h, w] spans `roi` and holds the offset from each warped pixel to its source pixel.
        """
        self._roi, size, magnitudes = roi, roi.size, np.abs(displacement_field).max(0)
        self._displacements = cv2.resize(to_interleaved(displacement_field), size)
        self.displaced_mask = cv2.resize(magnitudes, size) > MIN_DISPLACEMENT
        """Boolean mask over `roi` of the pixels whose displacement exceeds `MIN_DISPLACEMENT`."""
        required_roi = (
            Roi.from_union([face_roi, Roi.from_mask(self.displaced_mask).to_global(roi)])
            if self.displaced_mask.any()
            else face_roi
        )
        self._source_roi = required_roi.pad(math.ceil(magnitudes.max()) + _CUBIC_RADIUS)
        self._plate = frame.read_region(*self._source_roi.origin, *self._source_roi.size)

    def get_unwarped_region(self, roi: Roi) -> np.ndarray:
        """Return the original plate within `roi`, shape [h, w, 3]. `roi` must lie within `face_roi`."""
        return self._plate[roi.to_local(self._source_roi)]

    def warp_region(self, roi: Roi, mask: np.ndarray | None = None) -> np.ndarray:
        """Return the warped plate within `roi`, shape [h, w, 3], with 0 where `mask` [h, w] is false."""
        mask = np.ones(roi.shape, bool) if mask is None else np.ascontiguousarray(mask)
        plate_origin, displacement_origin = (
            roi.to_local(outer_roi).origin for outer_roi in (self._source_roi, self._roi)
        )
        return _warp_bicubic_kernel(self._plate, plate_origin, self._displacements, displacement_origin, mask)

    def get_source_coordinates(self, roi: Roi, step: float = 1.0) -> np.ndarray:
        """Return the source coordinates in the frame of about every `step`-th pixel of `roi`, shape [2, h, w]."""
        width, height = (max(round(side / step), 1) for side in roi.size)
        displacements = cv2.resize(self._displacements[roi.to_local(self._roi)], (width, height))
        return compute_cell_centers(roi, height, width) + to_planar(displacements)

    def warp_overlay(self, overlay: PlacedImage, roi: Roi) -> np.ndarray:
        """Return `overlay` within `roi`, warped by the plate's displacement field, shape [h, w, C]."""
        # Sample at the overlay's resolution and then upscale, which is much faster than sampling every pixel.
        sampled = overlay.sample_points(self.get_source_coordinates(roi, max(overlay.pixel_size, 1)))
        return np.atleast_3d(cv2.resize(to_interleaved(sampled), roi.size))


@jit_kernel
def _warp_bicubic_kernel(
    plate: np.ndarray,
    plate_origin: tuple[int, int],
    displacements: np.ndarray,
    displacement_origin: tuple[int, int],
    mask: np.ndarray,
) -> np.ndarray:
    """Resample `plate` bicubically at the displaced positions of the pixels where `mask` is true.

    A row of the 4x4 footprint has 12 values, one per SIMD lane. The vertical pass filters them as two overlapping
    vectors: the first 8 values and the last 8.
    """
    result, column_sums = np.zeros((*mask.shape, 3), np.float32), np.empty((1, 12), np.float32)
    plate_rows = plate.reshape(len(plate), -1)
    for y in range(len(mask)):
        for x in range(mask.shape[1]):
            if not mask[y, x]:
                continue
            i, j = np.uint64(displacement_origin[1] + y), np.uint64(displacement_origin[0] + x)
            column, x_weights = _compute_cubic_taps(plate_origin[0] + x, displacements[i, j, 0], plate.shape[1])
            row, y_weights = _compute_cubic_taps(plate_origin[1] + y, displacements[i, j, 1], plate.shape[0])
            for offset in (0, 4):
                store_vector(
                    column_sums,
                    0,
                    offset,
                    dot(load_vector(plate_rows, row, 3 * column + offset, 4), concat_components(y_weights)),
                )
            for channel in range(3):
                outer_sum = x_weights[0] * column_sums[0, channel] + x_weights[3] * column_sums[0, 9 + channel]
                result[y, x, channel] = outer_sum + (
                    x_weights[1] * column_sums[0, 3 + channel] + x_weights[2] * column_sums[0, 6 + channel]
                )
    return result


@inline_function
def _compute_cubic_taps(pixel: int, displacement: np.float32, length: int) -> tuple[int, tuple[np.float32, ...]]:
    """Return the index of the first of 4 cubic taps, clamped so that all are in [0, `length`), and their weights."""
    integer_part = np.floor(displacement)
    first_tap, fraction = pixel + int(integer_part) - 1, displacement - integer_part
    complement = np.float32(1) - fraction
    weights = (
        _CUBIC_COEFFICIENT * fraction * complement * complement,
        _compute_inner_tap_weight(fraction),
        _compute_inner_tap_weight(complement),
        _CUBIC_COEFFICIENT * complement * fraction * fraction,
    )
    return min(max(first_tap, 0), length - 4), weights


@inline_function
def _compute_inner_tap_weight(distance: np.float32) -> np.float32:
    return (
        (_CUBIC_COEFFICIENT + np.float32(2)) * distance - (_CUBIC_COEFFICIENT + np.float32(3))
    ) * distance * distance + np.float32(1)
