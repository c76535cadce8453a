"""Transformation of Gaussians from triangle frames to world space (equation 1), and evaluation of their colors.

Each SIMD lane processes one Gaussian.
"""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.simd.color import srgb_to_linear
from gswap_core.simd.jit import (
    allocate_float32,
    inline_function,
    jit_kernel,
    run_in_parallel,
    scatter_add_rows,
    to_float32_array,
    to_index_array,
)
from gswap_core.simd.math import (
    compute_quat_gradient,
    conjugate_quat,
    cross,
    dot,
    exp,
    multiply_quats,
    normalize_vector,
    normalize_vector_backward,
    rotate_vector,
)
from gswap_core.simd.vector import (
    LANE_COUNT,
    RowIndices,
    Vector,
    broadcast_row,
    concat_components,
    gather_row_indices,
    gather_rows,
    make_row_indices,
    maximum,
    scatter_rows,
    slice_components,
    split_components,
    sum_components,
    where,
)
from gswap_core.splat.constants import SH_C0, SH_C1

_CHUNK_SIZE = 4096


class Bind(torch.autograd.Function):
    """The autograd function for `bind_splats` on the CPU."""

    @staticmethod
    def forward(
        ctx: Any,
        frames: Tensor,
        triangles: Tensor,
        means: Tensor,
        quats: Tensor,
        log_scales: Tensor,
        opacity_logits: Tensor,
        sh: Tensor,
        eye_in_head: Tensor,
        head_from_world: Tensor,
    ) -> tuple[Tensor, ...]:
        gaussian_count = len(means)
        ray_from_world = to_float32_array(head_from_world).copy()
        ray_from_world[:, 3] -= to_float32_array(eye_in_head)
        ctx.geometry_arrays = (
            to_float32_array(frames),
            to_index_array(triangles, len(frames)),
            to_float32_array(means),
            to_float32_array(quats),
        )
        ctx.shading = allocate_float32(gaussian_count, 6)
        appearance_inputs = (
            to_float32_array(log_scales),
            to_float32_array(opacity_logits),
            to_float32_array(sh).reshape(gaussian_count, 12),
            ray_from_world,
        )
        outputs = [allocate_float32(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (3,))]
        run_in_parallel(
            _bind_splats_forward,
            gaussian_count,
            _CHUNK_SIZE,
            *ctx.geometry_arrays,
            *appearance_inputs,
            ctx.shading,
            *outputs,
        )
        splats = tuple(map(torch.from_numpy, outputs))
        # The saved arrays share memory with the inputs. Saving the inputs lets autograd detect in-place changes.
        ctx.save_for_backward(splats[2], splats[3], frames, triangles, means, quats)
        return splats

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_splats: Tensor) -> tuple[Tensor | None, ...]:
        scales, opacities, frames, *_ = ctx.saved_tensors
        gaussian_count, needs_frame_gradient = len(scales), ctx.needs_input_grad[0]
        inputs = (
            *ctx.geometry_arrays,
            to_float32_array(scales),
            to_float32_array(opacities),
            ctx.shading,
            *map(to_float32_array, d_splats),
        )
        outputs = [allocate_float32(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (12,))]
        d_frames_per_gaussian = allocate_float32(gaussian_count if needs_frame_gradient else 0, 8)
        run_in_parallel(_bind_splats_backward, gaussian_count, _CHUNK_SIZE, *inputs, *outputs, d_frames_per_gaussian)
        *d_parameters, d_sh = map(torch.from_numpy, outputs)
        d_frames = None
        if needs_frame_gradient:
            d_frames = torch.from_numpy(scatter_add_rows(d_frames_per_gaussian, ctx.geometry_arrays[1], len(frames)))
        return d_frames, None, *d_parameters, d_sh.view(gaussian_count, 4, 3), None, None


@inline_function
def _gather_frame(frames: np.ndarray, triangles: np.ndarray, rows: RowIndices) -> tuple[Vector, Vector, Vector]:
    frame = gather_rows(frames, gather_row_indices(triangles, rows, 0), 0, 8)
    return slice_components(frame, 0, 3), slice_components(frame, 3, 4), slice_components(frame, 7, 1)


@jit_kernel
def _bind_splats_forward(
    start: int,
    stop: int,
    frames: np.ndarray,
    triangles: np.ndarray,
    means: np.ndarray,
    quats: np.ndarray,
    log_scales: np.ndarray,
    opacity_logits: np.ndarray,
    sh: np.ndarray,
    ray_from_world: np.ndarray,
    shading: np.ndarray,
    world_means: np.ndarray,
    world_quats: np.ndarray,
    scales: np.ndarray,
    opacities: np.ndarray,
    colors: np.ndarray,
) -> None:
    """Compute the world-space parameters and colors of the Gaussians from `start` to `stop`.

    `shading` receives the three degree-1 basis values and each color channel's derivative, for the backward pass.
    """
    ray_row_x, ray_row_y = broadcast_row(ray_from_world, 0, 4), broadcast_row(ray_from_world, 1, 4)
    ray_row_z = broadcast_row(ray_from_world, 2, 4)
    for first_row in range(start, stop, LANE_COUNT):
        rows = make_row_indices(first_row, stop)
        origin, frame_quat, size = _gather_frame(frames, triangles, rows)
        frame_rotation = normalize_vector(frame_quat)
        mean = origin + size * rotate_vector(frame_rotation, gather_rows(means, rows, 0, 3))
        scatter_rows(world_means, rows, mean)
        quat = normalize_vector(gather_rows(quats, rows, 0, 4))
        scatter_rows(world_quats, rows, multiply_quats(frame_rotation, quat))
        scatter_rows(scales, rows, size * exp(gather_rows(log_scales, rows, 0, 3)))
        scatter_rows(opacities, rows, 1 / (1 + exp(-gather_rows(opacity_logits, rows, 0, 1))))

        point = concat_components((mean, 1.0))
        sh_basis = SH_C1 * normalize_vector(
            concat_components((-dot(ray_row_y, point), dot(ray_row_z, point), -dot(ray_row_x, point)))
        )
        basis_y, basis_z, basis_x = split_components(sh_basis)
        sh_coefficients = gather_rows(sh, rows, 0, 12)
        srgb = 0.5 + SH_C0 * slice_components(sh_coefficients, 0, 3)
        srgb += (
            basis_y * slice_components(sh_coefficients, 3, 3)
            + basis_z * slice_components(sh_coefficients, 6, 3)
            + basis_x * slice_components(sh_coefficients, 9, 3)
        )
        color, color_derivative = srgb_to_linear(maximum(srgb, 0))
        scatter_rows(colors, rows, color)
        scatter_rows(shading, rows, concat_components((sh_basis, where(srgb >= 0, color_derivative, 0))))


@jit_kernel
def _bind_splats_backward(
    start: int,
    stop: int,
    frames: np.ndarray,
    triangles: np.ndarray,
    means: np.ndarray,
    quats: np.ndarray,
    scales: np.ndarray,
    opacities: np.ndarray,
    shading: np.ndarray,
    d_world_means: np.ndarray,
    d_world_quats: np.ndarray,
    d_scales: np.ndarray,
    d_opacities: np.ndarray,
    d_colors: np.ndarray,
    d_means: np.ndarray,
    d_quats: np.ndarray,
    d_log_scales: np.ndarray,
    d_opacity_logits: np.ndarray,
    d_sh: np.ndarray,
    d_frames_per_gaussian: np.ndarray,
) -> None:
    """Compute the parameter gradients of the Gaussians from `start` to `stop`.

    Unless it is empty, `d_frames_per_gaussian` receives each Gaussian's contribution to its frame's gradient.
    """
    for first_row in range(start, stop, LANE_COUNT):
        rows = make_row_indices(first_row, stop)
        _, frame_quat, size = _gather_frame(frames, triangles, rows)
        frame_rotation, quat = normalize_vector(frame_quat), gather_rows(quats, rows, 0, 4)
        d_world_mean, d_world_quat = gather_rows(d_world_means, rows, 0, 3), gather_rows(d_world_quats, rows, 0, 4)
        d_offset = rotate_vector(conjugate_quat(frame_rotation), d_world_mean)
        d_log_scale = gather_rows(d_scales, rows, 0, 3) * gather_rows(scales, rows, 0, 3)
        opacity = gather_rows(opacities, rows, 0, 1)
        scatter_rows(d_means, rows, size * d_offset)
        d_unit_quat = multiply_quats(conjugate_quat(frame_rotation), d_world_quat)
        scatter_rows(d_quats, rows, normalize_vector_backward(quat, d_unit_quat))
        scatter_rows(d_log_scales, rows, d_log_scale)
        scatter_rows(d_opacity_logits, rows, gather_rows(d_opacities, rows, 0, 1) * opacity * (1 - opacity))

        shading_row = gather_rows(shading, rows, 0, 6)
        basis_y, basis_z, basis_x = split_components(slice_components(shading_row, 0, 3))
        d_srgb = gather_rows(d_colors, rows, 0, 3) * slice_components(shading_row, 3, 3)
        scatter_rows(
            d_sh, rows, concat_components((SH_C0 * d_srgb, basis_y * d_srgb, basis_z * d_srgb, basis_x * d_srgb))
        )

        if len(d_frames_per_gaussian):
            mean = gather_rows(means, rows, 0, 3)
            d_through_quat = multiply_quats(d_world_quat, conjugate_quat(normalize_vector(quat)))
            d_through_mean = compute_quat_gradient(frame_rotation, size * cross(mean, d_offset))
            d_frame_quat = normalize_vector_backward(frame_quat, d_through_quat + d_through_mean)
            d_size = dot(mean, d_offset) + where(size > 0, sum_components(d_log_scale) / size, 0)
            scatter_rows(d_frames_per_gaussian, rows, concat_components((d_world_mean, d_frame_quat, d_size)))
