"""Anti-aliased cubic resampling with replicated edges, as one sparse matrix for each axis."""

from __future__ import annotations

from typing import NamedTuple

import cv2
import numpy as np
from scipy.sparse import csr_array


class FilterTaps(NamedTuple):
    span: slice
    """Range of source pixels that the filter reads."""
    weights: csr_array
    """Sparse filter weights, shape [sample count, length of `span`]."""


def compute_filter_taps(start: float, step: float, sample_count: int, axis_length: int) -> FilterTaps:
    """Compute the Catmull-Rom weights for `sample_count` cells of `step` pixels each, beginning at `start`.

    Source indices are clamped to an axis of `axis_length` pixels.
    """
    filter_scale = max(step, 1.0)
    centers = start + (np.arange(sample_count)[:, None] + 0.5) * step - 0.5
    tap_positions = np.ceil(centers - 2 * filter_scale) + np.arange(int(4 * filter_scale) + 1)
    distance = np.minimum(np.abs(tap_positions - centers) / filter_scale, 2)
    weights = np.where(distance < 1, (1.5 * distance - 2.5) * distance**2 + 1, (1 - distance) * (distance - 2) ** 2 / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    source_indices = tap_positions.clip(0, axis_length - 1).astype(np.int32).ravel()
    first_index = int(source_indices.min())
    row_starts = np.arange(sample_count + 1) * tap_positions.shape[1]
    matrix = csr_array((weights.astype(np.float32).ravel(), source_indices - first_index, row_starts))
    return FilterTaps(slice(first_index, int(source_indices.max()) + 1), matrix)


def resample_image(image: np.ndarray, row_taps: FilterTaps, column_taps: FilterTaps) -> np.ndarray:
    """Resample `image`, float32 [h, w, 3], which must cover exactly the spans of `row_taps` and `column_taps`."""
    # Clamp the result to the input range: the cubic filter overshoots at edges, which can produce negative values.
    min_value, max_value = image.min(), image.max()
    for axis_taps in (row_taps, column_taps):
        image = cv2.transpose((axis_taps.weights @ image.reshape(len(image), -1)).reshape(-1, *image.shape[1:]))
    return image.clip(min_value, max_value, out=image)
