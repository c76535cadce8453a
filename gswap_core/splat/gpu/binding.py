"""Transformation of Gaussians from triangle frames to world space (equation 1), and evaluation of their colors.

Each block element is one Gaussian.
"""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.splat import constants
from gswap_core.splat.gpu import vector_math
from gswap_core.splat.gpu.color import srgb_to_linear
from gswap_core.splat.gpu.jit import (
    Block,
    Pointer,
    count_programs,
    get_program_rows,
    inline_function,
    jit_kernel,
    to_contiguous_float32,
)
from gswap_core.splat.gpu.vector_math import (
    Quat,
    Vec3,
    conjugate_quat,
    dot,
    load_quat,
    load_vec3,
    multiply_quats,
    normalize_quat,
    rotate_vector,
    scale_vector,
    store_quat,
    store_vec3,
)

_SH_C0, _SH_C1 = tl.constexpr(constants.SH_C0), tl.constexpr(constants.SH_C1)


class Bind(torch.autograd.Function):
    """The autograd function for `bind_splats` on a GPU."""

    @staticmethod
    def forward(ctx: Any, frames: Tensor, triangles: Tensor, *other_inputs: Tensor) -> tuple[Tensor, ...]:
        gaussian_count, binding_inputs = len(triangles), (*to_contiguous_float32(frames), triangles.contiguous())
        means, quats, *appearance_inputs = to_contiguous_float32(*other_inputs)
        *splats, shading = (means.new_empty(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (3,), (6,)))
        _bind_splats_forward[count_programs(gaussian_count),](
            gaussian_count, len(frames), *binding_inputs, means, quats, *appearance_inputs, *splats, shading
        )
        ctx.save_for_backward(*binding_inputs, means, quats, splats[2], splats[3], shading)
        return tuple(splats)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *d_splats: Tensor) -> tuple[Tensor | None, ...]:
        frames, triangles, *_ = inputs = *ctx.saved_tensors, *to_contiguous_float32(*d_splats)
        gaussian_count, d_frames = len(triangles), torch.zeros_like(frames) if ctx.needs_input_grad[0] else None
        gradients = [frames.new_empty(gaussian_count, *shape) for shape in ((3,), (4,), (3,), (), (4, 3))]
        _bind_splats_backward[count_programs(gaussian_count),](
            gaussian_count, len(frames), *inputs, *gradients, d_frames
        )
        return d_frames, None, *gradients, None, None


@inline_function
def _load_frame_offsets(triangles: Pointer, frame_count: int, mask: Block) -> Block:
    """Return the offset of each triangle's row in the frame array.

    Indices are clamped to `range(frame_count)`, because raising an error would require device synchronization.
    """
    return 8 * tl.minimum(tl.maximum(tl.load(triangles, mask, 0), 0), frame_count - 1)


@inline_function
def _load_frame(frame: Pointer, mask: Block) -> tuple[Vec3, Quat, Block, Block]:
    frame_rotation, inverse_norm = normalize_quat(load_quat(frame + 3, mask))
    return load_vec3(frame, mask), frame_rotation, inverse_norm, tl.load(frame + 7, mask, 1.0)


@jit_kernel
def _bind_splats_forward(
    gaussian_count: int,
    frame_count: int,
    frames: Pointer,
    triangles: Pointer,
    means: Pointer,
    quats: Pointer,
    log_scales: Pointer,
    opacity_logits: Pointer,
    sh: Pointer,
    eye_in_head: Pointer,
    head_from_world: Pointer,
    world_means: Pointer,
    world_quats: Pointer,
    scales: Pointer,
    opacities: Pointer,
    colors: Pointer,
    shading: Pointer,
) -> None:
    """Compute the world-space parameters and colors of this program's Gaussians.

    `shading` receives the three degree-1 basis values and each color channel's derivative, for the backward pass.
    """
    rows, mask = get_program_rows(gaussian_count)
    frame_offsets = _load_frame_offsets(triangles + rows, frame_count, mask)
    origin, frame_rotation, _, size = _load_frame(frames + frame_offsets, mask)
    offset = rotate_vector(frame_rotation, load_vec3(means + 3 * rows, mask))
    mean = vector_math.add_vectors(origin, scale_vector(offset, size))
    store_vec3(world_means + 3 * rows, mean, mask)
    quat, _ = normalize_quat(load_quat(quats + 4 * rows, mask))
    store_quat(world_quats + 4 * rows, multiply_quats(frame_rotation, quat), mask)
    store_vec3(scales + 3 * rows, scale_vector(vector_math.exp(load_vec3(log_scales + 3 * rows, mask)), size), mask)
    tl.store(opacities + rows, tl.sigmoid(tl.load(opacity_logits + rows, mask, 0.0)), mask)

    x = vector_math.apply_affine_row(head_from_world, mean) - tl.load(eye_in_head)
    y = vector_math.apply_affine_row(head_from_world + 4, mean) - tl.load(eye_in_head + 1)
    z = vector_math.apply_affine_row(head_from_world + 8, mean) - tl.load(eye_in_head + 2)
    sh_basis = scale_vector(vector_math.normalize_vector((-y, z, -x)), _SH_C1)
    store_vec3(shading + 6 * rows, sh_basis, mask)
    for channel in tl.static_range(3):
        sh_coefficients = sh + 12 * rows + channel
        srgb = 0.5 + _SH_C0 * tl.load(sh_coefficients, mask, 0.0)
        for basis_index in tl.static_range(3):
            srgb += sh_basis[basis_index] * tl.load(sh_coefficients + 3 + 3 * basis_index, mask, 0.0)
        color, color_derivative = srgb_to_linear(tl.maximum(srgb, 0.0))
        tl.store(colors + 3 * rows + channel, color, mask)
        tl.store(shading + 6 * rows + 3 + channel, tl.where(srgb >= 0, color_derivative, 0.0), mask)


@jit_kernel
def _bind_splats_backward(
    gaussian_count: int,
    frame_count: int,
    frames: Pointer,
    triangles: Pointer,
    means: Pointer,
    quats: Pointer,
    scales: Pointer,
    opacities: Pointer,
    shading: Pointer,
    d_world_means: Pointer,
    d_world_quats: Pointer,
    d_scales: Pointer,
    d_opacities: Pointer,
    d_colors: Pointer,
    d_means: Pointer,
    d_quats: Pointer,
    d_log_scales: Pointer,
    d_opacity_logits: Pointer,
    d_sh: Pointer,
    d_frames: Pointer,
) -> None:
    rows, mask = get_program_rows(gaussian_count)
    frame_offsets = _load_frame_offsets(triangles + rows, frame_count, mask)
    _, frame_rotation, frame_inverse_norm, size = _load_frame(frames + frame_offsets, mask)
    quat, quat_inverse_norm = normalize_quat(load_quat(quats + 4 * rows, mask))
    d_world_mean = load_vec3(d_world_means + 3 * rows, mask)
    d_offset = rotate_vector(conjugate_quat(frame_rotation), d_world_mean)
    world_quat, d_world_quat = multiply_quats(frame_rotation, quat), load_quat(d_world_quats + 4 * rows, mask)
    # The gradient of an infinitesimal rotation about the Gaussian's local axes.
    d_rotation_vector = scale_vector(multiply_quats(conjugate_quat(world_quat), d_world_quat)[1], 0.5)
    d_log_scale = vector_math.multiply_vectors(load_vec3(d_scales + 3 * rows, mask), load_vec3(scales + 3 * rows, mask))
    opacity = tl.load(opacities + rows, mask, 0.0)
    store_vec3(d_means + 3 * rows, scale_vector(d_offset, size), mask)
    store_quat(d_quats + 4 * rows, vector_math.compute_quat_gradient(quat, quat_inverse_norm, d_rotation_vector), mask)
    store_vec3(d_log_scales + 3 * rows, d_log_scale, mask)
    tl.store(d_opacity_logits + rows, tl.load(d_opacities + rows, mask, 0.0) * opacity * (1 - opacity), mask)

    sh_basis = load_vec3(shading + 6 * rows, mask)
    d_srgb = vector_math.multiply_vectors(load_vec3(d_colors + 3 * rows, mask), load_vec3(shading + 6 * rows + 3, mask))
    store_vec3(d_sh + 12 * rows, scale_vector(d_srgb, _SH_C0), mask)
    for basis_index in tl.static_range(3):
        store_vec3(d_sh + 12 * rows + 3 + 3 * basis_index, scale_vector(d_srgb, sh_basis[basis_index]), mask)

    if d_frames is not None:
        mean = load_vec3(means + 3 * rows, mask)
        d_frame_rotation_vector = vector_math.add_vectors(
            rotate_vector(quat, d_rotation_vector), scale_vector(vector_math.cross(mean, d_offset), size)
        )
        d_w, d_axis = vector_math.compute_quat_gradient(frame_rotation, frame_inverse_norm, d_frame_rotation_vector)
        d_size = dot(mean, d_offset) + tl.where(size > 0, dot(d_log_scale, (1.0, 1.0, 1.0)) / size, 0.0)
        d_frame = d_world_mean[0], d_world_mean[1], d_world_mean[2], d_w, d_axis[0], d_axis[1], d_axis[2], d_size
        for column in tl.static_range(8):
            tl.atomic_add(d_frames + frame_offsets + column, d_frame[column], mask, "relaxed")
