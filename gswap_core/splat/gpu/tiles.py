"""Tile binning with bitmasks: the depth-sorted set of Gaussians that intersect each tile.

Per-tile lists would have data-dependent lengths, which the host cannot read without synchronizing. Instead, each strip
(a column or a row of tiles) has one bit per Gaussian, in depth order. A tile's Gaussians are the bitwise AND of its
column's and its row's bitmasks.
"""

from __future__ import annotations

import triton.language as tl

from gswap_core.splat.gpu.jit import Block, Pointer, inline_function, jit_kernel
from gswap_core.splat.gpu.projection import SPLAT2D_COLUMN_COUNT

TILE_SIZE, WORD_BITS = tl.constexpr(8), tl.constexpr(32)
# The number of tile columns or rows that one program fills, and the number of bitmask words in one scan.
STRIPS_PER_PROGRAM, WORDS_PER_SCAN = tl.constexpr(64), tl.constexpr(128)


@jit_kernel
def build_tile_bitmask_kernel(
    gaussian_count: int,
    tile_column_count: int,
    strip_count: int,
    depth_order: Pointer,
    splats2d: Pointer,
    radii: Pointer,
    tile_bitmask: Pointer,
) -> None:
    """Fill one word of `tile_bitmask` [strips, words] for each of this program's strips.

    The strips are the tile columns, followed by the tile rows.
    """
    word_index, bit_index = tl.program_id(0), tl.arange(0, WORD_BITS)[None, :]
    strip_index = tl.program_id(1) * STRIPS_PER_PROGRAM + tl.arange(0, STRIPS_PER_PROGRAM)
    is_row, mask = (strip_index >= tile_column_count)[:, None], word_index * WORD_BITS + bit_index < gaussian_count
    gaussian_id = tl.load(depth_order + word_index * WORD_BITS + bit_index, mask, 0)
    mean2d_pointers = splats2d + SPLAT2D_COLUMN_COUNT * gaussian_id
    mean2d = tl.where(is_row, tl.load(mean2d_pointers + 1, mask, 0.0), tl.load(mean2d_pointers, mask, 0.0))
    radius = tl.where(
        is_row, tl.load(radii + 2 * gaussian_id + 1, mask, -1.0), tl.load(radii + 2 * gaussian_id, mask, -1.0)
    )
    strip_center = (tl.where(is_row, strip_index[:, None] - tile_column_count, strip_index[:, None]) + 0.5) * TILE_SIZE
    intersects = (radius >= 0) & (tl.abs(mean2d - strip_center) <= radius + (TILE_SIZE - 1) / 2)
    tl.store(
        tile_bitmask + strip_index * tl.num_programs(0) + word_index,
        tl.sum(intersects.to(tl.int32) << bit_index, 1),
        strip_index < strip_count,
    )


@inline_function
def _count_set_bits(bits: Block) -> Block:
    pairs = bits - ((bits >> 1) & 0x55555555)
    nibbles = (pairs & 0x33333333) + ((pairs >> 2) & 0x33333333)
    return ((((nibbles + (nibbles >> 4)) & 0x0F0F0F0F) * 0x01010101) >> 24).to(tl.int32)


@inline_function
def _load_tile_bits(tile_bitmask: Pointer, word_count: int, word_index: Block) -> Block:
    """Load the bitmask words at `word_index` for the tile whose column and row are program IDs 0 and 1."""
    column, row = tl.program_id(0), tl.num_programs(0) + tl.program_id(1)
    mask = word_index < word_count
    column_bits = tl.load(tile_bitmask + column * word_count + word_index, mask, 0)
    row_bits = tl.load(tile_bitmask + row * word_count + word_index, mask, 0)
    return (column_bits & row_bits).to(tl.uint32, bitcast=True)


@inline_function
def scan_tile_bitmask(tile_bitmask: Pointer, word_count: int, first_word: int) -> tuple[Block, Block]:
    """Return the cumulative and total counts of this tile's Gaussians in `WORDS_PER_SCAN` words from `first_word`."""
    counts = _count_set_bits(_load_tile_bits(tile_bitmask, word_count, first_word + tl.arange(0, WORDS_PER_SCAN)))
    return tl.cumsum(counts), tl.sum(counts)


@inline_function
def select_depth_ranks(
    tile_bitmask: Pointer, word_count: int, first_word: int, prefix_counts: Block, isect_indices: Block
) -> Block:
    """Return the depth ranks of the Gaussians at `isect_indices` among those that `scan_tile_bitmask` counted."""
    # Packing lets one reduction return both the number of words to skip and their count of set bits.
    packed = prefix_counts * (2 * WORDS_PER_SCAN) + tl.arange(1, WORDS_PER_SCAN + 1)
    packed_prefix = tl.max(tl.where(prefix_counts[None, :] <= isect_indices[:, None], packed[None, :], 0), 1)
    word_index = first_word + packed_prefix % (2 * WORDS_PER_SCAN)
    isect_indices = isect_indices - packed_prefix // (2 * WORDS_PER_SCAN)
    bits, depth_rank = _load_tile_bits(tile_bitmask, word_count, word_index), word_index * WORD_BITS
    for level in tl.static_range(5):
        half_width = 16 >> level
        lower_count = _count_set_bits(bits & ((1 << half_width) - 1))
        is_in_upper_half = isect_indices >= lower_count
        bits = tl.where(is_in_upper_half, bits >> half_width, bits)
        isect_indices -= tl.where(is_in_upper_half, lower_count, 0)
        depth_rank += tl.where(is_in_upper_half, half_width, 0)
    return depth_rank
