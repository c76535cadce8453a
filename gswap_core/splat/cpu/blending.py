"""Front-to-back alpha blending and its backward pass. Each SIMD lane processes one pixel of a tile row.

Between vertically adjacent pixels, a Gaussian's value changes by a ratio, and that ratio changes by a constant factor.
With this recurrence, a Gaussian costs a few exponentials per tile and two multiplications per row. The forward pass
records each Gaussian's row range, and the backward pass iterates over the same ranges.

`channel_tuple` is any tuple with one element per color channel: kernels are specialized for each channel count.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from gswap_core.simd.jit import inline_function, jit_kernel
from gswap_core.simd.math import dot, exp2
from gswap_core.simd.vector import (
    LANE_COUNT,
    RowIndices,
    StackArray,
    Vector,
    allocate_stack_array,
    broadcast_row,
    concat_components,
    count_leading_zeros,
    count_trailing_zeros,
    floor,
    gather_row_indices,
    gather_rows,
    get_lane_indices,
    is_any_lane_set,
    ldexp,
    load_vector,
    make_row_indices,
    make_zeros,
    maximum,
    minimum,
    prefetch_row,
    prevent_unrolling,
    scatter_rows,
    slice_components,
    split_components,
    sqrt,
    store_lane_sums,
    where,
)
from gswap_core.splat.constants import MAX_ALPHA, MIN_ALPHA, MIN_TRANSMITTANCE
from gswap_core.splat.cpu.projection import LOG2_MIN_ALPHA, LOG2_OPACITY_COLUMN, SPLAT2D_COLUMN_COUNT
from gswap_core.splat.cpu.tiles import TILE_HEIGHT, TILE_WIDTH

# A set of tile rows is stored as a 64-bit mask.
_FULL_ROW_MASK = ~np.uint64(0)
# Seven pixels from the narrowest Gaussian, alpha can be 2^-190. Falloff values are multiplied by `_ALPHA_SCALE` to
# avoid float32 underflow.
_LOG2_ALPHA_SCALE = 80
_ALPHA_SCALE = 2.0**_LOG2_ALPHA_SCALE
_LOG2_MAX_UNCLAMPED_OPACITY = np.log2(0.995)
# Gaussians are initialized in batches of `_BATCH_SIZE`, one in each lane. A row of `batch_states` holds the falloff's
# values, ratios and factor, then two auxiliary values: the row range in the forward pass, and the first pixel's offset
# from the 2D mean in the backward pass.
_BATCH_SIZE = 32
_VECTORS_PER_BATCH = _BATCH_SIZE // LANE_COUNT
_RATIO_COLUMN = LANE_COUNT
_FACTOR_COLUMN = 2 * LANE_COUNT
_AUXILIARY_COLUMN = 2 * LANE_COUNT + 1
_STATE_COLUMN_COUNT = 3 * LANE_COUNT
_SHIFTED_COMPONENT_COUNT = LANE_COUNT - 1


@inline_function
def _get_tile_origin(tile_id: int, width: int) -> tuple[int, int]:
    row, column = divmod(tile_id, (width + TILE_WIDTH - 1) // TILE_WIDTH)
    return column * TILE_WIDTH, row * TILE_HEIGHT


@inline_function
def _get_pixel_indices(left: int, y: int, width: int) -> RowIndices:
    return make_row_indices(y * width + left, (y + 1) * width)


@inline_function
def _make_row_mask(start: Any, stop: Any) -> np.uint64:
    return (_FULL_ROW_MASK << np.uint64(start)) & (_FULL_ROW_MASK >> np.uint64(TILE_HEIGHT - stop))


@inline_function
def _compute_row_range(splat2d: Vector, left: int, top: int, active_row_mask: np.uint64) -> Vector:
    """Return the start and exclusive stop of the tile rows in which alpha reaches `MIN_ALPHA`.

    The range is clamped to the extent of `active_row_mask`. Each lane processes one Gaussian.
    """
    mean_x, mean_y, x_coefficient, y_coefficient, shear, log2_opacity, x_at_max_y, _ = split_components(splat2d)
    signs = concat_components((-1.0, 1.0))
    x = minimum(maximum(signs * x_at_max_y, left + 0.5 - mean_x), left + TILE_WIDTH - 0.5 - mean_x)
    y = (
        shear * x
        + signs * sqrt(maximum((LOG2_MIN_ALPHA - log2_opacity - x_coefficient * x * x) / y_coefficient, 0))
        + (mean_y - top)
    )
    return minimum(
        maximum(floor(y + 0.5), count_trailing_zeros(active_row_mask)),
        TILE_HEIGHT - count_leading_zeros(active_row_mask),
    )


@inline_function
def _expand_recurrence(value: Vector, ratio: Vector, factor: Vector) -> Vector:
    """Evaluate the falloff recurrence from left to right, and return one component for each tile column."""
    values = make_zeros(LANE_COUNT)
    for _ in range(LANE_COUNT):
        values = concat_components((slice_components(values, 1, _SHIFTED_COMPONENT_COUNT), value))
        value, ratio = value * ratio, ratio * factor
    return values


@inline_function
def _initialize_falloffs(splat2d: Vector, left: int, y: Vector) -> Vector:
    """Return each Gaussian's values along image row `y`, their ratios to the next row, and the ratios' factor.

    Each lane processes one Gaussian.
    """
    mean_x, mean_y, x_coefficient, y_coefficient, shear, log2_opacity, _, _ = split_components(splat2d)
    dx = left + 0.5 - mean_x
    sheared_dy = y + 0.5 - mean_y - shear * dx
    value = exp2(x_coefficient * dx * dx + y_coefficient * sheared_dy * sheared_dy + (log2_opacity + _LOG2_ALPHA_SCALE))
    horizontal_ratio = exp2(x_coefficient * (2 * dx + 1) - y_coefficient * shear * (2 * sheared_dy - shear))
    values = _expand_recurrence(value, horizontal_ratio, exp2(2 * (x_coefficient + y_coefficient * shear * shear)))
    vertical_ratios = _expand_recurrence(
        exp2(y_coefficient * (2 * sheared_dy + 1)), exp2(-2 * y_coefficient * shear), 1.0
    )
    return concat_components((values, vertical_ratios, exp2(2 * y_coefficient)))


@inline_function
def _load_falloff(batch_states: np.ndarray, batch_index: np.uint64) -> Vector:
    return concat_components(
        (
            load_vector(batch_states, batch_index, 0, 1),
            load_vector(batch_states, batch_index, _RATIO_COLUMN, 1),
            batch_states[batch_index, _FACTOR_COLUMN],
        )
    )


@inline_function
def _gather_splats2d(splats2d: np.ndarray, flatten_ids: np.ndarray, start: int, end: int) -> Vector:
    return gather_rows(
        splats2d, gather_row_indices(flatten_ids, make_row_indices(start, end), 0), 0, SPLAT2D_COLUMN_COUNT
    )


@inline_function
def _can_reach_max_alpha(splats2d: np.ndarray, gaussian_id: int) -> bool:
    """Return whether the alpha of `gaussian_id` may need clamping to `MAX_ALPHA`.

    Few Gaussians do, so the row loop has a second specialization without the clamp.
    """
    return splats2d[gaussian_id, LOG2_OPACITY_COLUMN] > _LOG2_MAX_UNCLAMPED_OPACITY


@inline_function
def _advance_falloff(falloff: Vector, should_clamp: bool) -> tuple[Vector, Vector]:
    """Return the current row's alpha and the `falloff` state for the next row."""
    value, ratio, factor = split_components(falloff)
    alpha = ldexp(minimum(value, MAX_ALPHA * _ALPHA_SCALE) if should_clamp else value, -_LOG2_ALPHA_SCALE)
    next_falloff = concat_components((value * ratio, ratio * factor, factor))
    return where(value >= MIN_ALPHA * _ALPHA_SCALE, alpha, 0), next_falloff


@inline_function
def _compute_blend_weight(alpha: Vector, transmittance: Vector) -> tuple[Vector, Vector]:
    """Return a Gaussian's blend weight in each pixel and the transmittance behind it.

    A transmittance of `MIN_TRANSMITTANCE` marks a saturated pixel.
    """
    weight = alpha * transmittance
    next_transmittance = transmittance - weight
    return where(next_transmittance > MIN_TRANSMITTANCE, weight, 0), maximum(next_transmittance, MIN_TRANSMITTANCE)


@inline_function
def _reset_transmittances(left: int, width: int, transmittances: StackArray) -> None:
    for row in range(TILE_HEIGHT):
        transmittances[row] = where(get_lane_indices() < width - left, 1.0, MIN_TRANSMITTANCE)


@inline_function
def _blend_rows_forward(
    falloff: Vector,
    color: Vector,
    row: np.uint64,
    stop_row: np.uint64,
    tile_state: tuple[StackArray, StackArray],
    should_clamp: bool,
) -> None:
    transmittances, pixels = tile_state
    while row != stop_row:
        alpha, falloff = _advance_falloff(falloff, should_clamp)
        weight, transmittances[row] = _compute_blend_weight(alpha, transmittances[row])
        pixels[row] += weight * color
        row = prevent_unrolling(row + np.uint64(1))


@inline_function
def _blend_rows_backward(
    falloff: Vector,
    color: Vector,
    first_row: int,
    stop_row: int,
    tile_state: tuple[StackArray, StackArray, StackArray],
    should_clamp: bool,
) -> tuple[Vector, Vector]:
    """Backpropagate through one Gaussian's rows, from `first_row` to `stop_row`.

    Return the first-, second- and third-order cumulative sums of d loss / d ln(alpha) down each column, and the
    gradient of `color`.
    """
    transmittances, d_pixels, suffix_dots = tile_state
    first_order_sum = make_zeros(1)
    second_order_sum = make_zeros(1)
    third_order_sum = make_zeros(1)
    d_color = make_zeros(color)
    for row in range(first_row, stop_row):
        alpha, falloff = _advance_falloff(falloff, should_clamp)
        weight, next_transmittance = _compute_blend_weight(alpha, transmittances[row])
        transmittances[row] = next_transmittance
        d_weight = dot(d_pixels[row], concat_components((color, 1.0)))
        suffix_dot = suffix_dots[row] - weight * d_weight
        suffix_dots[row] = suffix_dot
        d_color += weight * slice_components(d_pixels[row], 0, color)
        # A higher alpha increases this Gaussian's contribution and attenuates the Gaussians behind it.
        unclamped_weight = where(alpha < MAX_ALPHA, weight, 0) if should_clamp else weight
        first_order_sum += unclamped_weight * (d_weight - suffix_dot / next_transmittance)
        second_order_sum += first_order_sum
        third_order_sum += second_order_sum
    return concat_components((first_order_sum, second_order_sum, third_order_sum)), d_color


@jit_kernel
def blend_tiles_forward(
    start: int,
    stop: int,
    channel_tuple: tuple[int, ...],
    width: int,
    height: int,
    splats2d: np.ndarray,
    colors: np.ndarray,
    isect_offsets: np.ndarray,
    flatten_ids: np.ndarray,
    row_ranges: np.ndarray,
    blended_counts: np.ndarray,
    image: np.ndarray,
) -> None:
    """Blend the tiles from `start` to `stop` into `image` [pixels, C + 1].

    Each tile's range of `flatten_ids` is compacted in place, so that it starts with the blended Gaussians.
    """
    zero_pixel = concat_components((make_zeros(channel_tuple), 0.0))
    transmittances, pixels = allocate_stack_array(TILE_HEIGHT, 1), allocate_stack_array(TILE_HEIGHT, zero_pixel)
    batch_splats2d = allocate_stack_array(_VECTORS_PER_BATCH, SPLAT2D_COLUMN_COUNT)
    batch_row_ranges = allocate_stack_array(_VECTORS_PER_BATCH, 2)
    batch_states = np.empty((_BATCH_SIZE, _STATE_COLUMN_COUNT), np.float32)
    for tile_id in range(start, stop):
        left, top = _get_tile_origin(tile_id, width)
        tile_height = min(TILE_HEIGHT, height - top)
        _reset_transmittances(left, width, transmittances)
        for row in range(TILE_HEIGHT):
            pixels[row] = zero_pixel

        active_row_mask = _make_row_mask(0, tile_height)
        output_index, end = np.uint64(isect_offsets[tile_id]), isect_offsets[tile_id + 1]
        for batch_start in range(isect_offsets[tile_id], end, _BATCH_SIZE):
            batch_size = min(_BATCH_SIZE, end - batch_start)
            # Two short loops let the processor overlap the long dependency chains of successive iterations.
            for batch_index in range(0, batch_size, LANE_COUNT):
                splat2d = _gather_splats2d(splats2d, flatten_ids, batch_start + batch_index, end)
                batch_splats2d[batch_index // LANE_COUNT] = splat2d
                batch_row_ranges[batch_index // LANE_COUNT] = _compute_row_range(splat2d, left, top, active_row_mask)
            for batch_index in range(0, batch_size, LANE_COUNT):
                splat2d = batch_splats2d[batch_index // LANE_COUNT]
                row_range = batch_row_ranges[batch_index // LANE_COUNT]
                falloffs = _initialize_falloffs(splat2d, left, top + slice_components(row_range, 0, 1))
                scatter_rows(
                    batch_states,
                    make_row_indices(batch_index, batch_index + LANE_COUNT),
                    concat_components((falloffs, row_range)),
                )

            for batch_index in range(np.uint64(batch_size)):
                prefetch_id = flatten_ids[np.uint64(min(batch_start + _BATCH_SIZE + batch_index, end - 1))]
                prefetch_row(splats2d, prefetch_id)
                prefetch_row(colors, prefetch_id)
                first_row = np.uint64(np.int32(batch_states[batch_index, _AUXILIARY_COLUMN]))
                stop_row = np.uint64(np.int32(batch_states[batch_index, _AUXILIARY_COLUMN + 1]))
                if first_row >= stop_row or not _make_row_mask(first_row, stop_row) & active_row_mask:
                    continue
                gaussian_id = flatten_ids[np.uint64(batch_start) + batch_index]
                flatten_ids[output_index] = gaussian_id
                row_ranges[output_index, 0] = first_row
                row_ranges[output_index, 1] = stop_row
                output_index += np.uint64(1)
                falloff = _load_falloff(batch_states, batch_index)
                color = concat_components((broadcast_row(colors, gaussian_id, channel_tuple), 1.0))
                if _can_reach_max_alpha(splats2d, gaussian_id):
                    _blend_rows_forward(falloff, color, first_row, stop_row, (transmittances, pixels), True)
                else:
                    _blend_rows_forward(falloff, color, first_row, stop_row, (transmittances, pixels), False)
            active_row_mask = np.uint64(0)
            for row in range(tile_height):
                active_row_mask |= np.uint64(is_any_lane_set(transmittances[row] > MIN_TRANSMITTANCE)) << np.uint64(row)
            if not active_row_mask:
                break
        blended_counts[tile_id] = output_index - isect_offsets[tile_id]

        for row in range(tile_height):
            scatter_rows(image, _get_pixel_indices(left, top + row, width), pixels[row])


@jit_kernel
def blend_tiles_backward(
    start: int,
    stop: int,
    channel_tuple: tuple[int, ...],
    width: int,
    height: int,
    splats2d: np.ndarray,
    colors: np.ndarray,
    isect_offsets: np.ndarray,
    flatten_ids: np.ndarray,
    row_ranges: np.ndarray,
    blended_counts: np.ndarray,
    image: np.ndarray,
    d_image: np.ndarray,
    tile_output_offsets: np.ndarray,
    gradient_sums: np.ndarray,
    gaussian_ids: np.ndarray,
) -> None:
    """Write one row of `gradient_sums` for each Gaussian blended in the tiles from `start` to `stop`.

    A row holds the `MOMENT_COUNT` moments for the projection's backward pass, then the color gradient.
    """
    zero_pixel = concat_components((make_zeros(channel_tuple), 0.0))
    transmittances, d_pixels = allocate_stack_array(TILE_HEIGHT, 1), allocate_stack_array(TILE_HEIGHT, zero_pixel)
    # The dot product of each pixel's gradient with the total contribution of the unprocessed Gaussians.
    suffix_dots = allocate_stack_array(TILE_HEIGHT, 1)
    batch_states = np.empty((_BATCH_SIZE, _STATE_COLUMN_COUNT), np.float32)
    first_rows = np.zeros((1, _BATCH_SIZE), np.float32)
    for tile_id in range(start, stop):
        if blended_counts[tile_id] == 0:
            continue
        left, top = _get_tile_origin(tile_id, width)
        _reset_transmittances(left, width, transmittances)
        for row in range(min(TILE_HEIGHT, height - top)):
            pixel_indices = _get_pixel_indices(left, top + row, width)
            d_pixels[row] = gather_rows(d_image, pixel_indices, 0, zero_pixel)
            suffix_dots[row] = dot(d_pixels[row], gather_rows(image, pixel_indices, 0, zero_pixel))

        end = isect_offsets[tile_id] + blended_counts[tile_id]
        output_index = np.uint64(tile_output_offsets[tile_id])
        for batch_start in range(isect_offsets[tile_id], end, _BATCH_SIZE):
            batch_size = min(_BATCH_SIZE, end - batch_start)
            for batch_index in range(np.uint64(batch_size)):
                first_rows[0, batch_index] = row_ranges[np.uint64(batch_start) + batch_index, 0]
            for batch_index in range(0, batch_size, LANE_COUNT):
                splat2d = _gather_splats2d(splats2d, flatten_ids, batch_start + batch_index, end)
                falloffs = _initialize_falloffs(splat2d, left, top + load_vector(first_rows, 0, batch_index, 1))
                origin_offset = concat_components((left + 0.5, top + 0.5)) - slice_components(splat2d, 0, 2)
                scatter_rows(
                    batch_states,
                    make_row_indices(batch_index, batch_index + LANE_COUNT),
                    concat_components((falloffs, origin_offset)),
                )

            for batch_index in range(np.uint64(batch_size)):
                prefetch_id = flatten_ids[np.uint64(min(batch_start + _BATCH_SIZE + batch_index, end - 1))]
                prefetch_row(splats2d, prefetch_id)
                prefetch_row(colors, prefetch_id)
                isect_index = np.uint64(batch_start) + batch_index
                first_row, stop_row = row_ranges[isect_index, 0], row_ranges[isect_index, 1]
                falloff = _load_falloff(batch_states, batch_index)
                color = broadcast_row(colors, flatten_ids[isect_index], channel_tuple)
                tile_state = transmittances, d_pixels, suffix_dots
                if _can_reach_max_alpha(splats2d, flatten_ids[isect_index]):
                    running_sums, d_color = _blend_rows_backward(falloff, color, first_row, stop_row, tile_state, True)
                else:
                    running_sums, d_color = _blend_rows_backward(falloff, color, first_row, stop_row, tile_state, False)
                dx = get_lane_indices() + batch_states[batch_index, _AUXILIARY_COLUMN]
                dy = batch_states[batch_index, _AUXILIARY_COLUMN + 1] + np.float32(stop_row)
                store_lane_sums(
                    gradient_sums, output_index, concat_components((_compute_moments(running_sums, dx, dy), d_color))
                )
                gaussian_ids[output_index] = flatten_ids[isect_index]
                output_index += np.uint64(1)


@inline_function
def _compute_moments(running_sums: Vector, dx: Vector, dy: Vector) -> Vector:
    """Compute each column's `MOMENT_COUNT` moments from its first-, second- and third-order `running_sums`.

    `dy` is the vertical offset from the 2D mean to the row after the last summed row.
    """
    s, second_order_sum, third_order_sum = split_components(running_sums)
    sy = dy * s - second_order_sum
    return concat_components(
        (s, s * dx, sy, s * dx * dx, sy * dx, dy * (sy - second_order_sum) + 2 * third_order_sum - second_order_sum)
    )
