"""Triangle coordinate frames and their gradients. Each SIMD lane processes one triangle."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.simd.jit import (
    allocate_float32,
    inline_function,
    jit_kernel,
    scatter_add_rows,
    to_float32_array,
    to_index_array,
)
from gswap_core.simd.math import (
    MIN_NORM,
    compute_inverse_norm,
    compute_norm,
    conjugate_quat,
    cross,
    dot,
    multiply_quats,
    normalize_vector,
)
from gswap_core.simd.vector import (
    LANE_COUNT,
    Mask,
    RowIndices,
    Vector,
    concat_components,
    gather_row_indices,
    gather_rows,
    make_row_indices,
    maximum,
    scatter_rows,
    slice_components,
    split_components,
    where,
)
from gswap_core.splat.constants import MIN_SINE


class TriangleFrames(torch.autograd.Function):
    """The autograd function for `compute_triangle_frames` on the CPU."""

    @staticmethod
    def forward(ctx: Any, vertices: Tensor, faces: Tensor) -> Tensor:
        ctx.save_for_backward(vertices, faces)
        frames = allocate_float32(len(faces), 8)
        _compute_frames_forward(to_float32_array(vertices), to_index_array(faces, len(vertices)), frames)
        return torch.from_numpy(frames)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_frames: Tensor) -> tuple[Tensor, None]:
        vertices, faces = ctx.saved_tensors
        vertex_indices, d_corners = to_index_array(faces, len(vertices)), allocate_float32(len(faces), 9)
        _compute_frames_backward(to_float32_array(vertices), vertex_indices, to_float32_array(d_frames), d_corners)
        d_vertices = scatter_add_rows(d_corners.reshape(-1, 3), vertex_indices.reshape(-1), len(vertices))
        return torch.from_numpy(d_vertices), None


class _TriangleGeometry(NamedTuple):
    centroid: Vector
    x: Vector
    y: Vector
    z: Vector
    base_length: Vector
    """The length of the first edge."""
    apex_x: Vector
    """The third vertex's local x coordinate, relative to the first vertex. `height` is its y coordinate."""
    height: Vector
    has_area: Mask


@inline_function
def _compute_triangle_geometry(vertices: np.ndarray, faces: np.ndarray, rows: RowIndices) -> _TriangleGeometry:
    corner = gather_rows(vertices, gather_row_indices(faces, rows, 0), 0, 3)
    first_edge = gather_rows(vertices, gather_row_indices(faces, rows, 1), 0, 3) - corner
    second_edge = gather_rows(vertices, gather_row_indices(faces, rows, 2), 0, 3) - corner
    x = normalize_vector(first_edge)
    normal = cross(x, second_edge)
    z = normal * compute_inverse_norm(normal)
    height = compute_norm(normal)
    has_area = height > maximum(MIN_SINE * compute_norm(second_edge), MIN_NORM)
    return _TriangleGeometry(
        corner + (first_edge + second_edge) / 3,
        x,
        cross(z, x),
        z,
        compute_norm(first_edge),
        dot(second_edge, x),
        height,
        has_area,
    )


@inline_function
def _compute_frame_quat(triangle: _TriangleGeometry) -> Vector:
    """Convert the axes of `triangle` to a wxyz quaternion by Shepperd's method.

    Of four scalar multiples of the quaternion, it normalizes the one with the smallest rounding error.
    """
    xx, xy, xz = split_components(triangle.x)
    yx, yy, yz = split_components(triangle.y)
    zx, zy, zz = split_components(triangle.z)
    diagonal_w = 1 + xx + yy + zz
    diagonal_x = 1 + xx - yy - zz
    diagonal_y = 1 - xx + yy - zz
    diagonal_z = 1 - xx - yy + zz
    candidate_wx = where(
        diagonal_w >= diagonal_x,
        concat_components((diagonal_w, yz - zy, zx - xz, xy - yx)),
        concat_components((yz - zy, diagonal_x, xy + yx, zx + xz)),
    )
    candidate_yz = where(
        diagonal_y >= diagonal_z,
        concat_components((zx - xz, xy + yx, diagonal_y, yz + zy)),
        concat_components((xy - yx, zx + xz, yz + zy, diagonal_z)),
    )
    return normalize_vector(
        where(maximum(diagonal_w, diagonal_x) >= maximum(diagonal_y, diagonal_z), candidate_wx, candidate_yz)
    )


@jit_kernel
def _compute_frames_forward(vertices: np.ndarray, faces: np.ndarray, frames: np.ndarray) -> None:
    for first_row in range(0, len(faces), LANE_COUNT):
        rows = make_row_indices(first_row, len(faces))
        triangle = _compute_triangle_geometry(vertices, faces, rows)
        rotation = where(triangle.has_area, _compute_frame_quat(triangle), concat_components((1.0, 0.0, 0.0, 0.0)))
        size = (triangle.base_length + where(triangle.has_area, triangle.height, 0)) / 2
        scatter_rows(frames, rows, concat_components((triangle.centroid, rotation, size)))


@jit_kernel
def _compute_frames_backward(
    vertices: np.ndarray, faces: np.ndarray, d_frames: np.ndarray, d_corners: np.ndarray
) -> None:
    for first_row in range(0, len(faces), LANE_COUNT):
        rows = make_row_indices(first_row, len(faces))
        triangle = _compute_triangle_geometry(vertices, faces, rows)
        d_frame = gather_rows(d_frames, rows, 0, 8)
        d_corner, d_length = slice_components(d_frame, 0, 3) / 3, slice_components(d_frame, 7, 1) / 2
        _, d_roll, d_pitch, d_yaw = split_components(
            multiply_quats(conjugate_quat(_compute_frame_quat(triangle)), slice_components(d_frame, 3, 4)) / 2
        )

        # The third vertex determines the height and the roll about x. The second vertex determines the pitch and yaw,
        # which also rotate the axis from which the third vertex is measured.
        d_second_edge = d_length * triangle.y + d_roll / triangle.height * triangle.z
        d_edge_perpendicular = (
            d_yaw * triangle.y - d_pitch * triangle.z - triangle.apex_x * d_second_edge
        ) / triangle.base_length
        d_second_edge = where(triangle.has_area, d_second_edge, 0)
        d_first_edge = d_length * triangle.x + where(triangle.has_area, d_edge_perpendicular, 0)
        d_first_corner = d_corner - d_first_edge - d_second_edge
        scatter_rows(
            d_corners, rows, concat_components((d_first_corner, d_corner + d_first_edge, d_corner + d_second_edge))
        )
