"""Tile binning: a depth-sorted list of the Gaussians that intersect each image tile."""

from __future__ import annotations

import numpy as np

from gswap_core.simd.jit import inline_function, jit_kernel, run_in_parallel
from gswap_core.simd.vector import LANE_COUNT, prefetch_row, prevent_unrolling
from gswap_core.splat.cpu.projection import DEPTH_COLUMN

TILE_WIDTH, TILE_HEIGHT = LANE_COUNT, 64
# Gaussians are binned in batches. Each batch writes a separate range of every tile list, so threads need no locks.
_BATCH_SIZE = 4096
_RADIX_BITS = 11
_PREFETCH_DISTANCE = 16


def intersect_tiles(splats2d: np.ndarray, boxes: np.ndarray, width: int, height: int) -> tuple[np.ndarray, np.ndarray]:
    """Bin the Gaussians into tiles, and return `flatten_ids` and `isect_offsets`.

    The Gaussians of tile t are `flatten_ids[isect_offsets[t] : isect_offsets[t + 1]]`, in ascending depth.
    """
    depth_order = _sort_by_depth_kernel(splats2d.view(np.uint32), boxes)
    batch_count = max(1, -(-len(depth_order) // _BATCH_SIZE))
    tile_spans = np.empty((len(depth_order), 4), np.uint16)
    write_offsets = np.zeros((batch_count, -(-height // TILE_HEIGHT) + 1, -(-width // TILE_WIDTH) + 1), np.int64)
    run_in_parallel(_count_intersections_kernel, batch_count, 1, depth_order, boxes, tile_spans, write_offsets)
    isect_offsets = _counts_to_offsets_kernel(write_offsets)
    flatten_ids = np.empty(isect_offsets[-1], np.uint32)
    run_in_parallel(_fill_tile_lists_kernel, batch_count, 1, depth_order, tile_spans, write_offsets, flatten_ids)
    return flatten_ids, isect_offsets


@jit_kernel
def _sort_by_depth_kernel(splat2d_bits: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Return the indices of the visible Gaussians in ascending depth, with ties ordered by index.

    This is a radix sort on the depths' bits, since positive floats have the same order as their bit patterns.
    """
    keys, visible_count = np.empty(len(splat2d_bits), np.uint64), 0
    for gaussian_id in range(len(splat2d_bits)):
        depth_bits = np.uint64(splat2d_bits[gaussian_id, DEPTH_COLUMN])
        keys[visible_count] = depth_bits << np.uint64(32) | np.uint64(gaussian_id)
        visible_count += boxes[gaussian_id, 2] >= 0
    keys, scratch_keys = keys[:visible_count], np.empty(visible_count, np.uint64)
    if visible_count == 0:
        return keys.astype(np.uint32)
    keys -= keys.min() >> np.uint64(32) << np.uint64(32)
    max_key, digit_mask = keys.max(), np.uint64(2**_RADIX_BITS - 1)
    for shift in np.arange(32, 64, _RADIX_BITS).astype(np.uint64):
        if max_key >> shift == 0:
            break
        bucket_offsets = np.zeros(2**_RADIX_BITS, np.uint32)
        for key in keys:
            bucket_offsets[key >> shift & digit_mask] += 1
        offset = 0
        for digit in range(len(bucket_offsets)):
            bucket_offsets[digit], offset = offset, offset + bucket_offsets[digit]
        for key in keys:
            scratch_keys[bucket_offsets[key >> shift & digit_mask]] = key
            bucket_offsets[key >> shift & digit_mask] += 1
        keys, scratch_keys = scratch_keys, keys
    return keys.astype(np.uint32)


@inline_function
def _compute_tile_span(boxes: np.ndarray, gaussian_id: int) -> tuple[np.uint16, np.uint16, np.uint16, np.uint16]:
    """Return the first tile column and row that the box of `gaussian_id` overlaps, then their exclusive stops."""
    left = int(boxes[gaussian_id, 0])
    top = int(boxes[gaussian_id, 1])
    right = int(boxes[gaussian_id, 2])
    bottom = int(boxes[gaussian_id, 3])
    return (
        np.uint16(left // TILE_WIDTH),
        np.uint16(top // TILE_HEIGHT),
        np.uint16(right // TILE_WIDTH + 1),
        np.uint16(bottom // TILE_HEIGHT + 1),
    )


@jit_kernel
def _count_intersections_kernel(
    start: int, stop: int, depth_order: np.ndarray, boxes: np.ndarray, tile_spans: np.ndarray, counts: np.ndarray
) -> None:
    """Count each batch's Gaussians in each tile, and store each Gaussian's range of tiles in `tile_spans`.

    The counts are the 2D prefix sum of a difference array, which avoids a mispredicted loop over each span.
    """
    for batch_index in range(start, stop):
        batch_counts = counts[batch_index]
        for depth_rank in range(batch_index * _BATCH_SIZE, min((batch_index + 1) * _BATCH_SIZE, len(depth_order))):
            left, top, right, bottom = _compute_tile_span(boxes, depth_order[depth_rank])
            tile_spans[depth_rank, 0], tile_spans[depth_rank, 1] = left, top
            tile_spans[depth_rank, 2], tile_spans[depth_rank, 3] = right, bottom
            prefetch_row(boxes, depth_order[min(depth_rank + _PREFETCH_DISTANCE, len(depth_order) - 1)])
            batch_counts[top, left] += 1
            batch_counts[top, right] -= 1
            batch_counts[bottom, left] -= 1
            batch_counts[bottom, right] += 1
        for row in range(batch_counts.shape[0]):
            running_sum = 0
            for column in range(batch_counts.shape[1]):
                running_sum += batch_counts[row, column]
                batch_counts[row, column] = running_sum + (batch_counts[row - 1, column] if row else 0)


@jit_kernel
def _counts_to_offsets_kernel(write_offsets: np.ndarray) -> np.ndarray:
    """Replace each count [batch, row, column] with its first index in `flatten_ids`, and return `isect_offsets`."""
    batch_count = write_offsets.shape[0]
    row_count = write_offsets.shape[1] - 1
    column_count = write_offsets.shape[2] - 1
    isect_offsets = np.zeros(row_count * column_count + 1, np.int64)
    offset = 0
    for tile_id in range(row_count * column_count):
        row, column = divmod(tile_id, column_count)
        for batch_index in range(batch_count):
            write_offsets[batch_index, row, column], offset = offset, offset + write_offsets[batch_index, row, column]
        isect_offsets[tile_id + 1] = offset
    return isect_offsets


@jit_kernel
def _fill_tile_lists_kernel(
    start: int,
    stop: int,
    depth_order: np.ndarray,
    tile_spans: np.ndarray,
    write_offsets: np.ndarray,
    flatten_ids: np.ndarray,
) -> None:
    for batch_index in range(start, stop):
        batch_offsets = write_offsets[batch_index]
        for depth_rank in range(batch_index * _BATCH_SIZE, min((batch_index + 1) * _BATCH_SIZE, len(depth_order))):
            for row in range(np.uint64(tile_spans[depth_rank, 1]), np.uint64(tile_spans[depth_rank, 3])):
                column = np.uint64(tile_spans[depth_rank, 0])
                while column != tile_spans[depth_rank, 2]:
                    flatten_ids[np.uint64(batch_offsets[row, column])] = depth_order[depth_rank]
                    batch_offsets[row, column] += 1
                    column = prevent_unrolling(column + np.uint64(1))
