"""Front-to-back alpha blending and its backward pass. Each program processes one tile's Gaussians in chunks.

Blocks have shape [Gaussians, pixels]. The backward pass recomputes the forward pass.
"""

from __future__ import annotations

import triton.language as tl

from gswap_core.splat import constants
from gswap_core.splat.gpu.jit import Block, Pointer, inline_function, jit_kernel
from gswap_core.splat.gpu.projection import MOMENT_COUNT, SPLAT2D_COLUMN_COUNT
from gswap_core.splat.gpu.tiles import TILE_SIZE, WORDS_PER_SCAN, scan_tile_bitmask, select_depth_ranks
from gswap_core.splat.gpu.vector_math import load_vec3

_MIN_ALPHA, _MAX_ALPHA = tl.constexpr(constants.MIN_ALPHA), tl.constexpr(constants.MAX_ALPHA)
_MIN_TRANSMITTANCE = tl.constexpr(constants.MIN_TRANSMITTANCE)


@inline_function
def _get_tile_pixels(width: int, height: int) -> tuple[Block, Block, Block]:
    x = tl.program_id(0) * TILE_SIZE + tl.arange(0, TILE_SIZE * TILE_SIZE) % TILE_SIZE
    y = tl.program_id(1) * TILE_SIZE + tl.arange(0, TILE_SIZE * TILE_SIZE) // TILE_SIZE
    return x, y, (x < width) & (y < height)


@inline_function
def _compute_alphas(splat2d: Pointer, mask: Block, x: Block, y: Block) -> tuple[Block, Block, Block]:
    """Return each Gaussian's alpha at the pixels (`x`, `y`), and the pixels' offsets from its 2D mean."""
    mean_x, mean_y, x_coefficient = load_vec3(splat2d[:, None], mask[:, None])
    y_coefficient, shear, log2_opacity = load_vec3(splat2d[:, None] + 3, mask[:, None])
    dx, dy = (x + 0.5)[None, :] - mean_x, (y + 0.5)[None, :] - mean_y
    sheared_dy = dy - shear * dx
    alpha = tl.minimum(
        tl.exp2(log2_opacity + x_coefficient * dx * dx + y_coefficient * sheared_dy * sheared_dy), _MAX_ALPHA
    )
    return tl.where(mask[:, None] & (alpha >= _MIN_ALPHA), alpha, 0.0), dx, dy


@inline_function
def _compute_blend_weights(alpha: Block, transmittance: Block) -> tuple[Block, Block, Block]:
    """Return each Gaussian's blend weight and alpha / (1 - alpha), and the transmittance after the chunk.

    The first two are zero in saturated pixels.
    """
    next_transmittance = transmittance[None, :] * tl.cumprod(1 - alpha, 0)
    alpha_odds = tl.where(next_transmittance > _MIN_TRANSMITTANCE, alpha / (1 - alpha), 0.0)
    return alpha_odds * next_transmittance, alpha_odds, tl.min(next_transmittance, 0)


@inline_function
def _load_color_channel(
    colors: Pointer, gaussian_id: Block, mask: Block, channel: tl.constexpr, channel_count: tl.constexpr
) -> Block:
    """Load one color `channel` of each Gaussian. The index `channel_count` is alpha, for which the value is 1."""
    return (
        tl.load(colors + channel_count * gaussian_id + channel, mask, 0.0)[:, None] if channel < channel_count else 1.0
    )


@jit_kernel
def blend_tiles_forward(
    width: int,
    height: int,
    word_count: int,
    tile_bitmask: Pointer,
    depth_order: Pointer,
    splats2d: Pointer,
    colors: Pointer,
    image: Pointer,
    channel_count: tl.constexpr,
    chunk_size: tl.constexpr,
) -> None:
    """Blend the Gaussians of this program's tile into `image` [H, W, C + 1]."""
    x, y, is_in_image = _get_tile_pixels(width, height)
    transmittance, first_word = is_in_image.to(tl.float32), 0
    pixel = (tl.zeros_like(transmittance),) * (channel_count + 1)
    while (first_word < word_count) & (tl.max(transmittance) > _MIN_TRANSMITTANCE):
        prefix_counts, isect_count = scan_tile_bitmask(tile_bitmask, word_count, first_word)
        for chunk_start in range(0, isect_count, chunk_size):
            isect_indices = chunk_start + tl.arange(0, chunk_size)
            mask = isect_indices < isect_count
            depth_ranks = select_depth_ranks(tile_bitmask, word_count, first_word, prefix_counts, isect_indices)
            gaussian_id = tl.load(depth_order + depth_ranks, mask, 0).to(tl.int32)
            alpha, _, _ = _compute_alphas(splats2d + SPLAT2D_COLUMN_COUNT * gaussian_id, mask, x, y)
            weight, _, transmittance = _compute_blend_weights(alpha, transmittance)
            blended: tl.tuple = ()
            for channel in tl.static_range(channel_count + 1):
                blended += (
                    pixel[channel]
                    + tl.sum(weight * _load_color_channel(colors, gaussian_id, mask, channel, channel_count), 0),
                )
            pixel = blended
        first_word += WORDS_PER_SCAN
    for channel in tl.static_range(channel_count + 1):
        tl.store(image + (channel_count + 1) * (y * width + x) + channel, pixel[channel], is_in_image)


@jit_kernel
def blend_tiles_backward(
    width: int,
    height: int,
    word_count: int,
    tile_bitmask: Pointer,
    depth_order: Pointer,
    splats2d: Pointer,
    colors: Pointer,
    image: Pointer,
    d_image: Pointer,
    gradient_sums: Pointer,
    channel_count: tl.constexpr,
    chunk_size: tl.constexpr,
) -> None:
    """Add this tile's contribution to each Gaussian's row of `gradient_sums`.

    A row holds the `MOMENT_COUNT` moments for the projection's backward pass, then the color gradient.
    """
    x, y, is_in_image = _get_tile_pixels(width, height)
    transmittance, first_word = is_in_image.to(tl.float32), 0
    # The dot product of each pixel's gradient with the total contribution of the unprocessed Gaussians.
    suffix_dot = tl.zeros_like(transmittance)
    d_pixel: tl.tuple = ()
    for channel in tl.static_range(channel_count + 1):
        pixel_offset = (channel_count + 1) * (y * width + x) + channel
        d_pixel += (tl.load(d_image + pixel_offset, is_in_image, 0.0),)
        suffix_dot += d_pixel[channel] * tl.load(image + pixel_offset, is_in_image, 0.0)

    while (first_word < word_count) & (tl.max(transmittance) > _MIN_TRANSMITTANCE):
        prefix_counts, isect_count = scan_tile_bitmask(tile_bitmask, word_count, first_word)
        for chunk_start in range(0, isect_count, chunk_size):
            isect_indices = chunk_start + tl.arange(0, chunk_size)
            mask = isect_indices < isect_count
            depth_ranks = select_depth_ranks(tile_bitmask, word_count, first_word, prefix_counts, isect_indices)
            gaussian_id = tl.load(depth_order + depth_ranks, mask, 0).to(tl.int32)
            alpha, dx, dy = _compute_alphas(splats2d + SPLAT2D_COLUMN_COUNT * gaussian_id, mask, x, y)
            weight, alpha_odds, transmittance = _compute_blend_weights(alpha, transmittance)
            contribution_dot = tl.zeros_like(weight)
            for channel in tl.static_range(channel_count + 1):
                contribution_dot += d_pixel[channel][None, :] * _load_color_channel(
                    colors, gaussian_id, mask, channel, channel_count
                )
            contribution_dot *= weight
            # s is d loss / d ln(alpha). A higher alpha increases this Gaussian's contribution and attenuates the
            # Gaussians behind it.
            s = tl.where(
                alpha < _MAX_ALPHA,
                contribution_dot - (suffix_dot[None, :] - tl.cumsum(contribution_dot, 0)) * alpha_odds,
                0.0,
            )
            suffix_dot -= tl.sum(contribution_dot, 0)

            gradient_terms = s, s * dx, s * dy, s * dx * dx, s * dx * dy, s * dy * dy
            for channel in tl.static_range(channel_count):
                gradient_terms += (weight * d_pixel[channel][None, :],)  # type: ignore[assignment]
            for column in tl.static_range(MOMENT_COUNT + channel_count):
                term_sum = tl.sum(gradient_terms[column], 1)
                tl.atomic_add(
                    gradient_sums + (MOMENT_COUNT + channel_count) * gaussian_id + column,
                    term_sum,
                    mask & (term_sum != 0),
                    "relaxed",
                )
        first_word += WORDS_PER_SCAN
