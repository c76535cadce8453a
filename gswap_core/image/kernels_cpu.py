"""numba CPU kernels for [H, W, C] images, a layout on which the torch filters are several times slower."""

from __future__ import annotations

import math

import numba
import numpy as np

from gswap_core.utils.kernel_cache import make_kernel_decorator


@make_kernel_decorator(fastmath={"contract"})
def convolve_separable(taps: np.ndarray, image: np.ndarray) -> np.ndarray:
    """Convolve `image` [H, W, C] along both spatial axes with the symmetric kernel `taps`, using zero padding."""
    height, width, channel_count = image.shape
    radius, row_length = len(taps) // 2, width * channel_count
    rows, result = image.reshape(height, row_length), np.empty((height, row_length), image.dtype)
    padded_row = np.zeros(row_length + 2 * radius * channel_count, image.dtype)
    zero_row = np.zeros(row_length, image.dtype)
    vertical_sums = padded_row[radius * channel_count : radius * channel_count + row_length]
    for y in range(height):
        result_row, source_row, center_weight = result[y], rows[y], taps[radius]
        for index in range(row_length):
            vertical_sums[index] = center_weight * source_row[index]
        for offset in range(1, min(radius, max(y, height - 1 - y)) + 1):
            row_above = rows[y - offset] if offset <= y else zero_row
            row_below = rows[y + offset] if y + offset < height else zero_row
            _accumulate_symmetric_taps(vertical_sums, row_above, row_below, taps[radius + offset])
        for index in range(row_length):
            result_row[index] = center_weight * vertical_sums[index]
        for tap in range(radius):
            _accumulate_symmetric_taps(
                result_row,
                padded_row[tap * channel_count :],
                padded_row[(2 * radius - tap) * channel_count :],
                taps[tap],
            )
    return result.reshape(image.shape)


@make_kernel_decorator(fastmath={"contract"})
def convolve_gaussian(image: np.ndarray, sigma: float) -> np.ndarray:
    """Blur the float32 `image` with a Gaussian kernel truncated at 3 * `sigma` and renormalized at the borders."""
    height, width, channel_count = image.shape
    radius = min(int(3 * sigma), max(height, width))
    taps = np.empty(2 * radius + 1, np.float32)
    for tap in range(len(taps)):
        taps[tap] = math.exp(-0.5 * ((tap - radius) / max(sigma, 1e-6)) ** 2)
    taps /= taps.sum()
    result = convolve_separable(taps, image)
    # The total weight of the taps that fall outside a border, indexed by the pixel's distance from that border.
    outside_weights = np.zeros(max(height, width) + 1, np.float32)
    for distance in range(radius - 1, -1, -1):
        outside_weights[distance] = outside_weights[distance + 1] + taps[radius + distance + 1]
    rows, x_gains = result.reshape(height, -1), np.empty(width * channel_count, np.float32)
    for x in range(width):
        x_gains[x * channel_count : (x + 1) * channel_count] = 1 / (
            1 - outside_weights[x] - outside_weights[width - 1 - x]
        )
    for y in range(height):
        y_gain = np.float32(1 / (1 - outside_weights[y] - outside_weights[height - 1 - y]))
        interior_length = max(width - 2 * radius, 0) * channel_count if radius <= y < height - radius else 0
        interior_start = radius * channel_count if interior_length else 0
        for index in range(np.uint64(interior_start)):
            rows[y, index] *= x_gains[index]
        for index in range(np.uint64(interior_start + interior_length), np.uint64(width * channel_count)):
            rows[y, index] *= y_gain * x_gains[index]
    return result


@make_kernel_decorator(fastmath={"contract"})
def resize_bilinear(image: np.ndarray, height: int, width: int) -> np.ndarray:
    """Resize `image` [H, W, C] to `height` x `width` by bilinear interpolation, without anti-aliasing."""
    source_height, source_width, channel_count = image.shape
    rows, resized_rows = image.reshape(source_height, -1), np.empty((source_height, width * channel_count), image.dtype)
    left_indices, right_indices, fractions = _compute_resize_neighbors(source_width, width, channel_count, image)
    for y in range(source_height):
        for index in range(width * channel_count):
            left_value = rows[y, left_indices[index]]
            resized_rows[y, index] = left_value + fractions[index] * (rows[y, right_indices[index]] - left_value)
    result = np.empty((height, width * channel_count), image.dtype)
    top_indices, bottom_indices, fractions = _compute_resize_neighbors(source_height, height, 1, image)
    for y in range(height):
        result_row = result[y]
        top_row = resized_rows[top_indices[y]]
        bottom_row = resized_rows[bottom_indices[y]]
        fraction = fractions[y]
        for index in range(len(result_row)):
            result_row[index] = top_row[index] + fraction * (bottom_row[index] - top_row[index])
    return result.reshape(height, width, channel_count)


@numba.njit(inline="always")
def _accumulate_symmetric_taps(sums: np.ndarray, first_row: np.ndarray, second_row: np.ndarray, weight: float) -> None:
    for index in range(len(sums)):
        sums[index] += weight * (first_row[index] + second_row[index])


@numba.njit(inline="always")
def _compute_resize_neighbors(
    source_length: int, target_length: int, channel_count: int, dtype_reference: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the lower source indices, upper source indices and upper weights for resizing one axis.

    Each array has one entry per channel of each target pixel, `target_length` * `channel_count` in total.
    """
    lower_indices = np.empty(target_length * channel_count, np.uint32)
    upper_indices = np.empty(target_length * channel_count, np.uint32)
    fractions = np.empty(target_length * channel_count, dtype_reference.dtype)
    for pixel in range(target_length):
        position = max((pixel + 0.5) * source_length / target_length - 0.5, 0)
        for channel in range(channel_count):
            index = pixel * channel_count + channel
            lower_indices[index] = int(position) * channel_count + channel
            upper_indices[index] = min(int(position) + 1, source_length - 1) * channel_count + channel
            fractions[index] = position - int(position)
    return lower_indices, upper_indices, fractions


@make_kernel_decorator(fastmath={"contract"})
def sample_planes(planes: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Sample the float32 `planes` [C, H, W] bilinearly at the pixel `coordinates` [2, h, w], with edge clamping."""
    plane_count, height, width = planes.shape
    result = np.empty((plane_count, coordinates.shape[1], coordinates.shape[2]), np.float32)
    for y in range(coordinates.shape[1]):
        for x in range(coordinates.shape[2]):
            left, right, x_fraction = _find_sample_neighbors(coordinates[0, y, x], width)
            top, bottom, y_fraction = _find_sample_neighbors(coordinates[1, y, x], height)
            for plane in range(plane_count):
                upper, lower = planes[plane, top, left], planes[plane, bottom, left]
                upper += x_fraction * (planes[plane, top, right] - upper)
                lower += x_fraction * (planes[plane, bottom, right] - lower)
                result[plane, y, x] = upper + y_fraction * (lower - upper)
    return result


@numba.njit(inline="always")
def _find_sample_neighbors(coordinate: float, length: int) -> tuple[np.uint64, np.uint64, np.float32]:
    """Return the two pixel indices adjacent to `coordinate` on an axis of `length`, and the upper one's weight.

    A NaN `coordinate` maps to pixel 0.
    """
    position = np.float32(coordinate) - np.float32(0.5)
    position = min(position, np.float32(length - 1)) if position > 0 else np.float32(0)
    lower_index = int(position)
    return np.uint64(lower_index), np.uint64(min(lower_index + 1, length - 1)), position - np.float32(lower_index)
