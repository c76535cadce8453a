"""The fused L1 and SSIM loss (equation 2) and its gradient, in one top-to-bottom pass over the image.

Each SIMD lane processes one pixel of a scanline. Three pipeline stages run `SSIM_RADIUS` scanlines apart: convert a
scanline to sRGB, compute SSIM for the windows that it completes, and gather the gradient of the scanline whose windows
are all computed. The stages share ring buffers of a few scanlines, which fit in the CPU cache. The buffers' zero
margins provide the window's padding.

Regions where both images are equal, such as the background around a head, have zero loss and gradient and are skipped.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.simd.color import linear_to_srgb
from gswap_core.simd.jit import (
    allocate_float32,
    inline_function,
    jit_kernel,
    run_in_parallel,
    scale_gradient,
    to_float32_array,
    to_gatherable_array,
)
from gswap_core.simd.math import dot
from gswap_core.simd.vector import (
    LANE_COUNT,
    RowIndices,
    Vector,
    broadcast_row,
    concat_components,
    gather_rows,
    get_lane_indices,
    is_any_lane_set,
    load_vector,
    make_row_indices,
    make_zeros,
    scatter_rows,
    slice_components,
    store_lane_sums,
    store_vector,
    sum_components,
    where,
)
from gswap_core.splat.constants import SSIM_C1, SSIM_C2, SSIM_RADIUS, SSIM_WINDOW

_TAP_COUNT = 2 * SSIM_RADIUS + 1
_WINDOW = np.array(SSIM_WINDOW, np.float32)
# The horizontal padding and the cache line size, in float32 elements.
_PADDING = _CACHE_LINE_SIZE = 16
# Each scanline in a ring buffer holds three RGB quantities, one plane per channel.
_PLANE_COUNT = 9
_MIN_BAND_HEIGHT = 64
_SENTINEL_COLUMN = 2**30


class PhotometricLoss(torch.autograd.Function):
    """The autograd function for `photometric_loss` on the CPU. The forward pass also computes the gradient."""

    @staticmethod
    def forward(
        ctx: Any, rendered: Tensor, target: Tensor, background: Tensor, weights: Tensor, ssim_weight: float
    ) -> Tensor:
        height, width = weights.shape
        images = to_float32_array(rendered).reshape(-1, 4), to_gatherable_array(target).reshape(-1, 4)
        inputs = *images, to_float32_array(background).reshape(1, 3), to_gatherable_array(weights).reshape(-1), width
        scanline_losses, gradient = allocate_float32(height), allocate_float32(height, width, 4)
        outputs = scanline_losses, gradient.reshape(-1, 4)
        if ssim_weight:
            spans = np.empty((height, 2), np.int64)
            run_in_parallel(_find_difference_spans_kernel, height, _MIN_BAND_HEIGHT, *images, width, spans)
            # Bands overlap by one SSIM window at each end, so `band_height` gives about one band per thread.
            band_height = max(_MIN_BAND_HEIGHT, height // torch.get_num_threads())
            run_in_parallel(
                _compute_l1_ssim_loss_kernel, height, band_height, *inputs, float(ssim_weight), spans, *outputs
            )
        else:
            run_in_parallel(_compute_l1_loss_kernel, height, _MIN_BAND_HEIGHT, *inputs, *outputs)
        ctx.gradient = gradient
        return torch.tensor(scanline_losses.sum())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return scale_gradient(ctx.gradient, d_loss), None, None, None, None


@inline_function
def _get_ring_offset(scanline: int) -> int:
    """Return the index of the first plane of `scanline` in a ring buffer."""
    return scanline % _TAP_COUNT * _PLANE_COUNT


@inline_function
def _allocate_planes(plane_count: int, width: int) -> np.ndarray:
    """Allocate `plane_count` zeroed planes of `width` elements plus padding.

    Each plane is aligned to a cache line. The stride is an odd number of cache lines, to avoid cache set conflicts.
    """
    stride = ((width + 2 * _PADDING + _CACHE_LINE_SIZE - 1) // _CACHE_LINE_SIZE | 1) * _CACHE_LINE_SIZE
    memory = np.zeros(plane_count * stride + _CACHE_LINE_SIZE, np.float32)
    start = -np.int64(memory.ctypes.data) // 4 % _CACHE_LINE_SIZE
    return memory[start : start + plane_count * stride].reshape(plane_count, stride)


@inline_function
def _blur_horizontally(planes: np.ndarray, x: int, zero_vector: Vector) -> Vector:
    blurred = zero_vector
    for tap in range(_TAP_COUNT):
        blurred += _WINDOW[tap] * load_vector(planes, 0, _PADDING + x + tap - SSIM_RADIUS, zero_vector)
    return blurred


@inline_function
def _load_srgb(image: np.ndarray, pixel_indices: RowIndices, background: Vector) -> tuple[Vector, Vector]:
    pixel = gather_rows(image, pixel_indices, 0, 4)
    return linear_to_srgb(slice_components(pixel, 0, 3) + (1 - slice_components(pixel, 3, 1)) * background)


@inline_function
def _compute_ssim(blurred: Vector) -> tuple[Vector, Vector]:
    """Compute SSIM from `blurred`, the local means of a, b, aa + bb and ab.

    Also return its derivatives with respect to the local means of a, aa + bb and ab.
    """
    mean_a = slice_components(blurred, 0, 3)
    mean_b = slice_components(blurred, 3, 3)
    squares = slice_components(blurred, 6, 3)
    products = slice_components(blurred, 9, 3)
    mean_squares, mean_product = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    luminance_numerator, luminance_denominator = 2 * mean_product + SSIM_C1, mean_squares + SSIM_C1
    structure_numerator = 2 * (products - mean_product) + SSIM_C2
    structure_denominator = squares - mean_squares + SSIM_C2
    inverse_denominator = 1 / (luminance_denominator * structure_denominator)
    ssim = luminance_numerator * structure_numerator * inverse_denominator
    numerator_difference = structure_numerator - luminance_numerator
    denominator_difference = structure_denominator - luminance_denominator
    mean_derivative = 2 * inverse_denominator * (mean_b * numerator_difference - mean_a * ssim * denominator_difference)
    squares_derivative = -ssim * inverse_denominator * luminance_denominator
    products_derivative = 2 * luminance_numerator * inverse_denominator
    return ssim, concat_components((mean_derivative, squares_derivative, products_derivative))


@inline_function
def _has_pixel_difference(rendered: np.ndarray, target: np.ndarray, pixel_indices: RowIndices) -> bool:
    difference = abs(gather_rows(rendered, pixel_indices, 0, 4) - gather_rows(target, pixel_indices, 0, 4))
    return is_any_lane_set(sum_components(where(difference <= 0, 0.0, 1.0)) > 0)


@inline_function
def _compute_l1_gradient(a: Vector, b: Vector, weight: Vector) -> Vector:
    return where(a > b, weight, where(a < b, -weight, 0))


@inline_function
def _store_gradient(gradient: np.ndarray, pixel_indices: RowIndices, d_linear: Vector, background: Vector) -> None:
    scatter_rows(gradient, pixel_indices, concat_components((d_linear, -dot(d_linear, background))))


@jit_kernel
def _compute_l1_loss_kernel(
    start: int,
    stop: int,
    rendered: np.ndarray,
    target: np.ndarray,
    background_rgb: np.ndarray,
    weights: np.ndarray,
    width: int,
    scanline_losses: np.ndarray,
    gradient: np.ndarray,
) -> None:
    """Compute the L1 loss and its gradient for the scanlines from `start` to `stop`, without SSIM windows."""
    background, normalization = broadcast_row(background_rgb, 0, 3), 1 / (3 * len(weights))
    for scanline in range(start, stop):
        loss = make_zeros(1)
        for x in range(0, width, LANE_COUNT):
            pixel_indices, d_linear = make_row_indices(scanline * width + x, (scanline + 1) * width), make_zeros(3)
            if _has_pixel_difference(rendered, target, pixel_indices):
                weight = where(
                    get_lane_indices() < width - x, normalization * gather_rows(weights, pixel_indices, 0, 1), 0
                )
                a, srgb_derivative = _load_srgb(rendered, pixel_indices, background)
                b, _ = _load_srgb(target, pixel_indices, background)
                loss += weight * sum_components(abs(a - b))
                d_linear = srgb_derivative * _compute_l1_gradient(a, b, weight)
            _store_gradient(gradient, pixel_indices, d_linear, background)
        store_lane_sums(scanline_losses, scanline, loss)


@jit_kernel
def _find_difference_spans_kernel(
    start: int, stop: int, rendered: np.ndarray, target: np.ndarray, width: int, spans: np.ndarray
) -> None:
    """Store in `spans` the x of each scanline's first and last 8-pixel block in which the images differ.

    A scanline without differences gets the empty span (`_SENTINEL_COLUMN`, `-_SENTINEL_COLUMN`).
    """
    for scanline in range(start, stop):
        scanline_start, scanline_end = scanline * width, (scanline + 1) * width
        left, right = 0, (width - 1) // LANE_COUNT * LANE_COUNT
        while left <= right and not _has_pixel_difference(
            rendered, target, make_row_indices(scanline_start + left, scanline_end)
        ):
            left += LANE_COUNT
        while left < right and not _has_pixel_difference(
            rendered, target, make_row_indices(scanline_start + right, scanline_end)
        ):
            right -= LANE_COUNT
        spans[scanline, 0], spans[scanline, 1] = (
            (left, right) if left <= right else (_SENTINEL_COLUMN, -_SENTINEL_COLUMN)
        )


@inline_function
def _get_active_columns(spans: np.ndarray, scanline: int, radius_count: int, width: int) -> range:
    """Return the x of the 8-pixel blocks of `scanline` within `radius_count` SSIM radii of a difference."""
    left, right = _SENTINEL_COLUMN, -_SENTINEL_COLUMN
    for neighbor_scanline in range(
        max(0, scanline - radius_count * SSIM_RADIUS), min(len(spans), scanline + radius_count * SSIM_RADIUS + 1)
    ):
        left, right = min(left, spans[neighbor_scanline, 0]), max(right, spans[neighbor_scanline, 1])
    return range(
        max(0, left - radius_count * LANE_COUNT), min(width, right + (radius_count + 1) * LANE_COUNT), LANE_COUNT
    )


@jit_kernel
def _compute_l1_ssim_loss_kernel(
    start: int,
    stop: int,
    rendered: np.ndarray,
    target: np.ndarray,
    background_rgb: np.ndarray,
    weights: np.ndarray,
    width: int,
    ssim_weight: float,
    spans: np.ndarray,
    scanline_losses: np.ndarray,
    gradient: np.ndarray,
) -> None:
    height, normalization = len(scanline_losses), 1 / (3 * len(weights))
    background = broadcast_row(background_rgb, 0, 3)
    # Ring buffer of the sRGB values a (`rendered`) and b (`target`), and the derivative d a / d linear.
    srgb_planes = _allocate_planes(_TAP_COUNT * _PLANE_COUNT, width)
    # Ring buffer of the loss's gradient with respect to each window's means of a, aa + bb and ab.
    d_local_means = _allocate_planes(_TAP_COUNT * _PLANE_COUNT, width)
    vertical_blur = _allocate_planes(12, width)

    for input_scanline in range(start - 2 * SSIM_RADIUS, stop + 2 * SSIM_RADIUS):
        scanline = input_scanline
        for x in _get_active_columns(spans, scanline, 2, width):
            values = make_zeros(_PLANE_COUNT)
            if 0 <= scanline < height:
                pixel_indices = make_row_indices(scanline * width + x, (scanline + 1) * width)
                a, srgb_derivative = _load_srgb(rendered, pixel_indices, background)
                b, _ = _load_srgb(target, pixel_indices, background)
                values = where(get_lane_indices() < width - x, concat_components((a, b, srgb_derivative)), 0)
            store_vector(srgb_planes, _get_ring_offset(scanline), _PADDING + x, values)

        scanline = input_scanline - SSIM_RADIUS
        d_local_means[_get_ring_offset(scanline) : _get_ring_offset(scanline) + _PLANE_COUNT] = 0
        if max(0, start - SSIM_RADIUS) <= scanline < height:
            for x in _get_active_columns(spans, scanline, 2, width):
                local_means = make_zeros(12)
                for tap in range(_TAP_COUNT):
                    srgb_pair = load_vector(
                        srgb_planes, _get_ring_offset(scanline + tap - SSIM_RADIUS), _PADDING + x, 6
                    )
                    a, b = slice_components(srgb_pair, 0, 3), slice_components(srgb_pair, 3, 3)
                    local_means += _WINDOW[tap] * concat_components((a, b, a * a + b * b, a * b))
                store_vector(vertical_blur, 0, _PADDING + x, local_means)
            loss = make_zeros(1)
            for x in _get_active_columns(spans, scanline, 1, width):
                pixel_indices = make_row_indices(scanline * width + x, (scanline + 1) * width)
                weight = where(
                    get_lane_indices() < width - x, normalization * gather_rows(weights, pixel_indices, 0, 1), 0
                )
                ssim, ssim_derivatives = _compute_ssim(_blur_horizontally(vertical_blur, x, make_zeros(12)))
                srgb_pair = load_vector(srgb_planes, _get_ring_offset(scanline), _PADDING + x, 6)
                l1_error = abs(slice_components(srgb_pair, 0, 3) - slice_components(srgb_pair, 3, 3))
                loss += weight * sum_components((1 - ssim_weight) * l1_error + ssim_weight * (1 - ssim))
                store_vector(
                    d_local_means, _get_ring_offset(scanline), _PADDING + x, -ssim_weight * weight * ssim_derivatives
                )
            if start <= scanline < stop:
                store_lane_sums(scanline_losses, scanline, loss)

        scanline = input_scanline - 2 * SSIM_RADIUS
        if scanline >= start:
            gradient[scanline * width : (scanline + 1) * width], vertical_blur[:_PLANE_COUNT] = 0, 0
            for x in _get_active_columns(spans, scanline, 2, width):
                d_vertical_blur = make_zeros(_PLANE_COUNT)
                for tap in range(_TAP_COUNT):
                    d_vertical_blur += _WINDOW[tap] * load_vector(
                        d_local_means, _get_ring_offset(scanline + tap - SSIM_RADIUS), _PADDING + x, _PLANE_COUNT
                    )
                store_vector(vertical_blur, 0, _PADDING + x, d_vertical_blur)
            for x in _get_active_columns(spans, scanline, 2, width):
                pixel_indices = make_row_indices(scanline * width + x, (scanline + 1) * width)
                values = load_vector(srgb_planes, _get_ring_offset(scanline), _PADDING + x, _PLANE_COUNT)
                a = slice_components(values, 0, 3)
                b = slice_components(values, 3, 3)
                srgb_derivative = slice_components(values, 6, 3)
                d_blurred = _blur_horizontally(vertical_blur, x, make_zeros(_PLANE_COUNT))
                d_error = (1 - ssim_weight) * normalization * gather_rows(weights, pixel_indices, 0, 1)
                d_a = (
                    slice_components(d_blurred, 0, 3)
                    + 2 * a * slice_components(d_blurred, 3, 3)
                    + b * slice_components(d_blurred, 6, 3)
                )
                _store_gradient(
                    gradient, pixel_indices, srgb_derivative * (d_a + _compute_l1_gradient(a, b, d_error)), background
                )
