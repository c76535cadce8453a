"""The CPU rasterizer: projection, tile binning and blending kernels combined into one autograd function."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.geometry.cameras import Cameras
from gswap_core.simd.jit import allocate_float32, run_in_parallel, scatter_add_rows, to_float32_array
from gswap_core.splat.cpu.blending import blend_tiles_backward, blend_tiles_forward
from gswap_core.splat.cpu.projection import (
    MOMENT_COUNT,
    SPLAT2D_COLUMN_COUNT,
    pack_camera,
    project_gaussians_backward,
    project_gaussians_forward,
)
from gswap_core.splat.cpu.tiles import intersect_tiles

_GAUSSIAN_CHUNK_SIZE = 4096
_TILE_CHUNK_SIZE = 8


class Rasterize(torch.autograd.Function):
    """The autograd function for `rasterize_splats` on the CPU."""

    @staticmethod
    def forward(ctx: Any, camera: Cameras, means2d_offsets: Tensor | None, *splats: Tensor) -> Tensor:
        *geometry, colors = splats
        gaussian_count, channel_count = colors.shape
        width, height = int(camera.width), int(camera.height)
        projection_inputs = (*map(to_float32_array, geometry), pack_camera(camera))
        splats2d, boxes = allocate_float32(gaussian_count, SPLAT2D_COLUMN_COUNT), allocate_float32(gaussian_count, 4)
        run_in_parallel(
            project_gaussians_forward, gaussian_count, _GAUSSIAN_CHUNK_SIZE, *projection_inputs, splats2d, boxes
        )

        flatten_ids, isect_offsets = intersect_tiles(splats2d, boxes, width, height)
        row_ranges = np.empty((len(flatten_ids), 2), np.uint8)
        blended_counts = np.empty(len(isect_offsets) - 1, np.int64)
        tile_lists = isect_offsets, flatten_ids, row_ranges, blended_counts
        blend_inputs = (0,) * channel_count, width, height, splats2d, to_float32_array(colors), *tile_lists
        pixels = allocate_float32(height, width, channel_count + 1)
        run_in_parallel(
            blend_tiles_forward,
            len(blended_counts),
            _TILE_CHUNK_SIZE,
            *blend_inputs,
            pixels.reshape(-1, channel_count + 1),
        )

        image = torch.from_numpy(pixels)
        # The saved arrays share memory with these tensors. Saving the tensors lets autograd detect in-place changes.
        ctx.save_for_backward(image, *splats)
        ctx.saved_arrays = projection_inputs, boxes, blend_inputs, blended_counts
        return image

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor | None, ...]:
        image, *_, colors = ctx.saved_tensors
        projection_inputs, boxes, blend_inputs, blended_counts = ctx.saved_arrays
        gaussian_count, channel_count = colors.shape

        tile_end_offsets = blended_counts.cumsum()
        gradient_sums = allocate_float32(tile_end_offsets[-1], MOMENT_COUNT + channel_count)
        gaussian_ids = np.empty(tile_end_offsets[-1], np.uint32)
        pixels = [to_float32_array(tensor).reshape(-1, channel_count + 1) for tensor in (image, d_image)]
        run_in_parallel(
            blend_tiles_backward,
            len(tile_end_offsets),
            _TILE_CHUNK_SIZE,
            *blend_inputs,
            *pixels,
            tile_end_offsets - blended_counts,
            gradient_sums,
            gaussian_ids,
        )
        gradient_sums = scatter_add_rows(gradient_sums, gaussian_ids, gaussian_count)

        gradients = [allocate_float32(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (2,))]
        run_in_parallel(
            project_gaussians_backward,
            gaussian_count,
            _GAUSSIAN_CHUNK_SIZE,
            *projection_inputs,
            boxes,
            gradient_sums,
            *gradients,
        )
        *d_geometry, d_means2d = map(torch.from_numpy, gradients)
        d_colors = torch.from_numpy(gradient_sums)[:, MOMENT_COUNT:]
        return None, d_means2d if ctx.needs_input_grad[1] else None, *d_geometry, d_colors
