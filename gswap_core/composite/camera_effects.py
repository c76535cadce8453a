"""Camera effects that match the rendered face to the plate: sharpness, motion blur and grain.

In the kernels, each SIMD lane processes one pixel.
"""

from __future__ import annotations

import math
from functools import cache

import cv2
import numpy as np

from gswap_core.image.filters import apply_gaussian_blur
from gswap_core.image.pixel_kernels import linear_to_srgb
from gswap_core.image.planar import blur_planes, compute_planar_luminance, to_planar
from gswap_core.simd.jit import jit_kernel
from gswap_core.simd.vector import (
    LANE_COUNT,
    concat_components,
    gather_rows,
    make_row_indices,
    maximum,
    minimum,
    scatter_rows,
    slice_components,
    sqrt,
)

_GRAIN_SIGMA = 1.0
# Grain is processed in the square root of linear light, where sensor noise has about constant variance. This offset is
# added before the square root to limit the slope near black, like the toe of a display transfer function.
_TOE_OFFSET = 0.002
_NOISE_TILE_SIZE = 512


def adjust_sharpness(face: np.ndarray, softness: float, sigma: float) -> np.ndarray:
    """Return the premultiplied `face` [h, w, 4] blurred or sharpened according to `softness`.

    A positive `softness` blurs by `softness * sigma` pixels. A negative one is the amount of an unsharp mask of `sigma`
    pixels.
    """
    if softness >= 0:
        return apply_gaussian_blur(face, softness * sigma, backend="numba") if softness else face
    blurred = apply_gaussian_blur(face, sigma, backend="numba")
    _sharpen_kernel(face.reshape(-1, 4), blurred.reshape(-1, 4), -softness)
    return blurred


@jit_kernel
def _sharpen_kernel(face: np.ndarray, blurred: np.ndarray, amount: float) -> None:
    """Apply an alpha-normalized unsharp mask of strength `amount` to `face`, and write the result to `blurred`."""
    for start in range(0, len(face), LANE_COUNT):
        rows = make_row_indices(start, len(face))
        pixel, blurred_pixel = gather_rows(face, rows, 0, 4), gather_rows(blurred, rows, 0, 4)
        color, alpha = slice_components(pixel, 0, 3), slice_components(pixel, 3, 1)
        blurred_color = slice_components(blurred_pixel, 0, 3) * (
            alpha / maximum(slice_components(blurred_pixel, 3, 1), 1e-4)
        )
        scatter_rows(
            blurred, rows, concat_components((maximum(color + amount * (color - blurred_color), 0.6 * color), alpha))
        )


def measure_sharpness(image: np.ndarray, weights: np.ndarray, sigma: float) -> float:
    """Return the ratio of high- to low-frequency contrast in linear RGB or RGBA `image`, under `weights` [h, w]."""
    luminance = linear_to_srgb(compute_planar_luminance(to_planar(image)))
    blurred = blur_planes(luminance, sigma)
    high_band, low_band = (
        math.sqrt((np.square(band) * weights).sum())
        for band in (luminance - blurred, blurred - blur_planes(luminance, 3 * sigma))
    )
    return high_band / max(low_band, 1e-9)


def get_blur_radius(softness: float, sigma: float) -> int:
    """Return the radius of the filter that `adjust_sharpness` applies, in pixels."""
    return int(3 * sigma * (softness if softness >= 0 else 1))


def apply_motion_blur(image: np.ndarray, motion_vector: np.ndarray) -> np.ndarray:
    """Return `image` [h, w] or [h, w, C] blurred along `motion_vector` [2], its motion in pixels per exposure."""
    length = math.hypot(*motion_vector)
    if length < 0.5:
        return image
    radius = math.ceil(length / 2) + 1
    sample_offsets = np.linspace(-0.5, 0.5, 4 * radius) * motion_vector[:, None]
    x_weights, y_weights = (1 - np.abs(sample_offsets[..., None] - np.arange(-radius, radius + 1))).clip(min=0)
    return cv2.filter2D(image, -1, (y_weights.T @ x_weights / len(y_weights)).astype(np.float32))


def add_grain(face: np.ndarray, plate: np.ndarray, skin_mask: np.ndarray, seed: int) -> None:
    """Add the grain of `plate` [h, w, 3] to the contiguous `face` in place.

    The grain is the plate's high-pass residual, and its variance is measured within `skin_mask` [h, w]. Where the
    residual exceeds that level, it contains image detail and is replaced by noise selected by `seed`.
    """
    subsample = np.s_[::3, ::3]
    if not skin_mask[subsample].any():
        return
    sqrt_plate = cv2.absdiff(plate, np.full(4, -_TOE_OFFSET))
    grain = apply_gaussian_blur(cv2.sqrt(sqrt_plate, dst=sqrt_plate), _GRAIN_SIGMA, backend="numba")
    np.subtract(sqrt_plate, grain, out=grain)
    energy = blur_planes(cv2.transform(np.square(grain, out=sqrt_plate), np.full((1, 3), 1 / 3)), 1.5)
    grain_variance = float(np.median(energy[subsample][skin_mask[subsample]])) + 1e-12
    _add_grain_kernel(
        face.reshape(-1, 4),
        grain.reshape(-1, 3),
        energy.ravel(),
        _sample_noise(seed, *energy.shape).ravel(),
        grain_variance,
    )


def _sample_noise(seed: int, height: int, width: int) -> np.ndarray:
    """Return a crop of a periodic noise tile, at an offset selected by `seed`.

    Generating new noise for each frame would double the run time.
    """
    top, left = np.random.default_rng(abs(seed)).integers(_NOISE_TILE_SIZE, size=2).tolist()
    bottom_padding, right_padding = max(top + height - _NOISE_TILE_SIZE, 0), max(left + width - _NOISE_TILE_SIZE, 0)
    return cv2.copyMakeBorder(_generate_noise_tile(), 0, bottom_padding, 0, right_padding, cv2.BORDER_WRAP)[
        top : top + height, left : left + width
    ]


@cache
def _generate_noise_tile() -> np.ndarray:
    white_noise = np.random.default_rng(0).standard_normal((_NOISE_TILE_SIZE, _NOISE_TILE_SIZE), np.float32)
    noise = blur_planes(np.pad(white_noise, 8, "wrap"), 0.5)
    return (noise - blur_planes(noise, _GRAIN_SIGMA))[8:-8, 8:-8].copy()


@jit_kernel
def _add_grain_kernel(
    face: np.ndarray, grain: np.ndarray, energy: np.ndarray, noise: np.ndarray, grain_variance: float
) -> None:
    for start in range(0, len(face), LANE_COUNT):
        rows = make_row_indices(start, len(face))
        pixel = gather_rows(face, rows, 0, 4)
        alpha = slice_components(pixel, 3, 1)
        energy_ratio = minimum(1.5 * grain_variance / (gather_rows(energy, rows, 0, 1) + 1e-12), 1)
        grain_weight = energy_ratio * sqrt(energy_ratio)
        grain_offset = gather_rows(grain, rows, 0, 3) * grain_weight + gather_rows(noise, rows, 0, 1) * (
            2 * sqrt(grain_variance * (1 - grain_weight))
        )
        sqrt_color = maximum(
            sqrt(maximum(slice_components(pixel, 0, 3), 0) * (1 / maximum(alpha, 1e-4)) + _TOE_OFFSET) + grain_offset, 0
        )
        scatter_rows(face, rows, concat_components((maximum(sqrt_color * sqrt_color - _TOE_OFFSET, 0) * alpha, alpha)))
