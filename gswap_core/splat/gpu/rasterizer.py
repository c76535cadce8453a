"""The GPU rasterizer: projection, tile binning and blending kernels combined into one autograd function."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton import cdiv

from gswap_core.geometry.cameras import Cameras
from gswap_core.splat.gpu.blending import blend_tiles_backward, blend_tiles_forward
from gswap_core.splat.gpu.jit import count_programs, to_contiguous_float32
from gswap_core.splat.gpu.projection import (
    MOMENT_COUNT,
    SPLAT2D_COLUMN_COUNT,
    project_gaussians_backward,
    project_gaussians_forward,
)
from gswap_core.splat.gpu.tiles import STRIPS_PER_PROGRAM, TILE_SIZE, WORD_BITS, build_tile_bitmask_kernel

_FORWARD_LAUNCH_OPTIONS = {"chunk_size": 16, "num_warps": 2}
_BACKWARD_LAUNCH_OPTIONS = {"chunk_size": 16, "num_warps": 2}


class Rasterize(torch.autograd.Function):
    """The autograd function for `rasterize_splats` on a GPU."""

    @staticmethod
    def forward(ctx: Any, camera: Cameras, means2d_offsets: Tensor | None, *splats: Tensor) -> Tensor:
        pixel_from_world = camera.pixel_from_world.to(splats[0].device)
        *projection_inputs, colors = to_contiguous_float32(*splats[:4], pixel_from_world, splats[4])
        (gaussian_count, channel_count), image_size = colors.shape, (int(camera.width), int(camera.height))
        depths, splats2d, radii = (
            colors.new_empty(gaussian_count, column_count) for column_count in (1, SPLAT2D_COLUMN_COUNT.value, 2)
        )
        project_gaussians_forward[count_programs(gaussian_count),](
            gaussian_count, *image_size, *projection_inputs, depths, splats2d, radii
        )

        depth_order, word_count = depths[:, 0].argsort(stable=True), cdiv(gaussian_count, WORD_BITS.value)
        tile_grid = cdiv(image_size[0], TILE_SIZE.value), cdiv(image_size[1], TILE_SIZE.value)
        tile_bitmask = colors.new_empty(sum(tile_grid), word_count, dtype=torch.int32)
        build_tile_bitmask_kernel[word_count, cdiv(len(tile_bitmask), STRIPS_PER_PROGRAM.value)](
            gaussian_count, tile_grid[0], len(tile_bitmask), depth_order, splats2d, radii, tile_bitmask
        )

        image = colors.new_empty(*image_size[::-1], channel_count + 1)
        blend_tiles_forward[tile_grid](
            *image_size,
            word_count,
            tile_bitmask,
            depth_order,
            splats2d,
            colors,
            image,
            channel_count,
            **_FORWARD_LAUNCH_OPTIONS,
        )
        ctx.save_for_backward(*projection_inputs, depths, tile_bitmask, depth_order, splats2d, colors, image)
        ctx.size, ctx.tile_grid = image_size, tile_grid
        return image

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_image: Tensor) -> tuple[Tensor | None, ...]:
        *projection_inputs, tile_bitmask, depth_order, splats2d, colors, image = ctx.saved_tensors
        gaussian_count, channel_count = colors.shape
        gradient_sums = colors.new_zeros(gaussian_count, MOMENT_COUNT.value + channel_count)
        gradients = colors.new_zeros(13 * gaussian_count)
        blend_inputs = tile_bitmask.shape[1], tile_bitmask, depth_order, splats2d, colors, image
        blend_tiles_backward[ctx.tile_grid](
            *ctx.size,
            *blend_inputs,
            *to_contiguous_float32(d_image),
            gradient_sums,
            channel_count,
            **_BACKWARD_LAUNCH_OPTIONS,
        )
        project_gaussians_backward[count_programs(gaussian_count),](
            gaussian_count, *ctx.size, gradient_sums.shape[1], *projection_inputs, gradient_sums, gradients
        )

        d_means, d_quats, d_scales, d_opacities, d_means2d = gradients.split(
            [component_count * gaussian_count for component_count in (3, 4, 3, 1, 2)]
        )
        d_means2d_offsets = d_means2d.view(gaussian_count, 2) if ctx.needs_input_grad[1] else None
        d_geometry = (
            d_means.view(gaussian_count, 3),
            d_quats.view(gaussian_count, 4),
            d_scales.view(gaussian_count, 3),
            d_opacities,
        )
        return None, d_means2d_offsets, *d_geometry, gradient_sums[:, MOMENT_COUNT.value :]
