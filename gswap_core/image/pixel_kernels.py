"""Compiled per-pixel kernels for reading, blending and writing frames."""

from __future__ import annotations

import numpy as np

from gswap_core.simd import color
from gswap_core.simd.jit import inline_function, jit_kernel
from gswap_core.simd.vector import LANE_COUNT, load_vector, store_vector

# The curve kernel processes this many vectors per iteration to hide the latency of dependent instructions.
_VECTORS_PER_BLOCK = 4
_BLOCK_SIZE = _VECTORS_PER_BLOCK * LANE_COUNT


def srgb_to_linear(srgb: np.ndarray) -> np.ndarray:
    """Decode finite sRGB values to float32 linear values; the compiled equivalent of the function in `image.color`."""
    return _apply_srgb_curve(srgb, decode=True)


def linear_to_srgb(linear: np.ndarray) -> np.ndarray:
    """Encode finite linear values as float32 sRGB; the compiled equivalent of the function in `image.color`."""
    return _apply_srgb_curve(linear, decode=False)


def _apply_srgb_curve(values: np.ndarray, decode: bool) -> np.ndarray:
    flat = np.ascontiguousarray(values, np.float32).reshape(-1)
    result, aligned_length = np.empty_like(flat), len(flat) // _BLOCK_SIZE * _BLOCK_SIZE
    tail = np.zeros(_BLOCK_SIZE, np.float32)
    tail[: len(flat) - aligned_length] = flat[aligned_length:]
    for source, target in ((flat[:aligned_length], result[:aligned_length]), (tail, tail)):
        _apply_srgb_curve_kernel(source.reshape(-1, LANE_COUNT), target.reshape(-1, LANE_COUNT), decode)
    result[aligned_length:] = tail[: len(flat) - aligned_length]
    return result.reshape(values.shape)


@jit_kernel
def _apply_srgb_curve_kernel(source: np.ndarray, target: np.ndarray, decode: bool) -> None:
    for row in range(0, len(source), _VECTORS_PER_BLOCK):
        values = load_vector(source, row, 0, _VECTORS_PER_BLOCK)
        store_vector(target, row, 0, color.srgb_to_linear(values)[0] if decode else color.linear_to_srgb(values)[0])


@jit_kernel
def copy_clamped_kernel(
    target: np.ndarray, source: np.ndarray, matte: np.ndarray, min_value: float, max_value: float
) -> bool:
    """Copy `source` [h, w, 3] to `target` where `matte` [h, w] is above 0, clamped to `min_value`..`max_value`.

    Return False if `matte` or a copied pixel contains NaN.
    """
    has_nan = False
    for y in range(len(matte)):
        for x in range(matte.shape[1]):
            if not matte[y, x] <= 0:
                for channel in range(3):
                    has_nan |= np.isnan(source[y, x, channel]) | np.isnan(matte[y, x])
                    target[y, x, channel] = min(max(source[y, x, channel], min_value), max_value)
    return not has_nan


@jit_kernel
def blend_layer_kernel(background: np.ndarray, foreground: np.ndarray, matte: np.ndarray, left: int, top: int) -> None:
    """Blend `foreground` [h, w, 3] by `matte` [h, w] into `background` [H, W, 3] in place, at (`left`, `top`)."""
    for y in range(max(-top, 0), min(len(matte), len(background) - top)):
        for x in range(max(-left, 0), min(matte.shape[1], background.shape[1] - left)):
            source_y, source_x = np.uint64(y), np.uint64(x)
            target_y, target_x = np.uint64(top + y), np.uint64(left + x)
            alpha = matte[source_y, source_x]
            if alpha > 0:
                for channel in range(3):
                    weighted_background = background[target_y, target_x, channel] * (np.float32(1) - alpha)
                    background[target_y, target_x, channel] = (
                        foreground[source_y, source_x, channel] * alpha + weighted_background
                    )


@jit_kernel
def paste_yuv_kernel(
    planes: tuple[np.ndarray, ...],
    chroma_block_size: tuple[int, int],
    max_value: int,
    yuv: np.ndarray,
    mask: np.ndarray,
    left: int,
    top: int,
) -> None:
    """Quantize the pixels of `yuv` [h, w, 3] that `mask` [h, w] selects, and write them to the Y, Cb and Cr `planes`.

    Each chroma sample is interpolated toward the new color by the fraction of masked pixels in its chroma block.
    """
    luma_plane, cb_plane, cr_plane = planes
    block_height, block_width = chroma_block_size
    height, width = mask.shape
    for row in range(top // block_height, -(-(top + height) // block_height)):
        for column in range(left // block_width, -(-(left + width) // block_width)):
            masked_count, cb_sum, cr_sum = 0, 0.0, 0.0
            for y in range(max(row * block_height - top, 0), min((row + 1) * block_height - top, height)):
                for x in range(max(column * block_width - left, 0), min((column + 1) * block_width - left, width)):
                    i, j = np.uint64(y), np.uint64(x)
                    if mask[i, j]:
                        luma_plane[np.uint64(top + y), np.uint64(left + x)] = _quantize_value(yuv[i, j, 0], max_value)
                        masked_count, cb_sum, cr_sum = masked_count + 1, cb_sum + yuv[i, j, 1], cr_sum + yuv[i, j, 2]
            if masked_count:
                unmasked_count = block_height * block_width - masked_count
                pixel_weight = 1 / (block_height * block_width)
                cb_plane[row, column] = _quantize_value(
                    (cb_sum + unmasked_count * cb_plane[row, column]) * pixel_weight, max_value
                )
                cr_plane[row, column] = _quantize_value(
                    (cr_sum + unmasked_count * cr_plane[row, column]) * pixel_weight, max_value
                )


@inline_function
def _quantize_value(value: float, max_value: int) -> int:
    return min(max(int(np.rint(value)), 0), max_value)
