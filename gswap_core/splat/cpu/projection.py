"""EWA projection of 3D Gaussians to 2D, and its backward pass. Each SIMD lane processes one Gaussian."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gswap_core.geometry.cameras import Cameras
from gswap_core.simd.jit import inline_function, jit_kernel, to_float32_array
from gswap_core.simd.math import (
    LOG2_E,
    compute_inverse_norm,
    compute_quat_gradient,
    conjugate_quat,
    cross,
    dot,
    log2,
    normalize_vector,
    rotate_vector,
)
from gswap_core.simd.vector import (
    LANE_COUNT,
    RowIndices,
    Vector,
    broadcast_row,
    concat_components,
    floor,
    gather_rows,
    make_row_indices,
    maximum,
    minimum,
    scatter_rows,
    slice_components,
    split_components,
    sqrt,
    sum_components,
    where,
)
from gswap_core.splat.constants import EPS2D, JACOBIAN_MARGIN, MIN_ALPHA, NEAR_PLANE

# Each row of `splats2d` holds: the 2D mean's x and y in pixels; the factored conic `x_coefficient`, `y_coefficient` and
# `shear`; `log2_opacity`; `x_at_max_y`, the x offset of the bottom point of the visible ellipse; and the depth. At an
# offset (x, y) from the 2D mean,
# log2(alpha) = log2_opacity + x_coefficient x^2 + y_coefficient (y - shear x)^2.
SPLAT2D_COLUMN_COUNT = 8
LOG2_OPACITY_COLUMN, DEPTH_COLUMN = 5, 7
LOG2_MIN_ALPHA = math.log2(MIN_ALPHA)

# For each Gaussian, the blending backward pass sums the moments s, s x, s y, s xx, s xy and s yy over the pixels, where
# s is d loss / d ln(alpha) and (x, y) is the offset from the 2D mean. The color gradient follows them in each row.
MOMENT_COUNT = 6


def pack_camera(camera: Cameras) -> np.ndarray:
    """Pack `camera` into a [4, 4] array: the three rows of `pixel_from_world`, then the image size in pixels."""
    return np.concatenate(
        [to_float32_array(camera.pixel_from_world), np.array([[camera.width, camera.height, 0, 0]], np.float32)]
    )


class _ProjectedGaussian(NamedTuple):
    """A projected Gaussian, with the intermediate values that the backward pass uses."""

    mean2d: Vector
    depth: Vector
    is_unclamped: Vector
    """For x and y: 1 if the Jacobian is evaluated at `mean2d`, and 0 if that coordinate is clamped."""
    jacobian_x: Vector
    """The x row of the Jacobian d pixel / d position, in the Gaussian's local axes. `jacobian_y` is the y row."""
    jacobian_y: Vector
    variance: Vector
    """The variances along the image's x and y axes, in square pixels."""
    conic: Vector
    """The xx, xy and yy elements of the inverse 2D covariance."""


@inline_function
def _project_gaussian(mean: Vector, rotation: Vector, scale: Vector, camera: np.ndarray) -> _ProjectedGaussian:
    projection_x = broadcast_row(camera, 0, 4)
    projection_y = broadcast_row(camera, 1, 4)
    projection_z = broadcast_row(camera, 2, 4)
    image_size, point = broadcast_row(camera, 3, 2), concat_components((mean, 1.0))
    depth = dot(projection_z, point)
    inverse_depth = 1 / depth
    mean2d = concat_components((dot(projection_x, point), dot(projection_y, point))) * inverse_depth
    lower_limit, upper_limit = -JACOBIAN_MARGIN * image_size, (1 + JACOBIAN_MARGIN) * image_size
    clamped_x, clamped_y = split_components(minimum(maximum(mean2d, lower_limit), upper_limit))
    is_unclamped = where((mean2d >= lower_limit) & (mean2d <= upper_limit), 1.0, 0.0)

    jacobian_x = rotate_vector(
        conjugate_quat(rotation), inverse_depth * slice_components(projection_x - clamped_x * projection_z, 0, 3)
    )
    jacobian_y = rotate_vector(
        conjugate_quat(rotation), inverse_depth * slice_components(projection_y - clamped_y * projection_z, 0, 3)
    )
    covar_factor_x, covar_factor_y = jacobian_x * scale, jacobian_y * scale
    xx = dot(covar_factor_x, covar_factor_x)
    xy = dot(covar_factor_x, covar_factor_y)
    yy = dot(covar_factor_y, covar_factor_y)
    # The determinant uses Lagrange's identity, because xx yy - xy xy suffers catastrophic cancellation for highly
    # anisotropic Gaussians.
    factor_cross = cross(covar_factor_x, covar_factor_y)
    determinant = dot(factor_cross, factor_cross) + EPS2D * (xx + yy + EPS2D)
    conic = concat_components((yy + EPS2D, -xy, xx + EPS2D)) * (1 / determinant)
    variance = concat_components((xx, yy)) + EPS2D
    return _ProjectedGaussian(mean2d, depth, is_unclamped, jacobian_x, jacobian_y, variance, conic)


@inline_function
def _store_bounding_box(
    boxes: np.ndarray, rows: RowIndices, projected: _ProjectedGaussian, radii: Vector, camera: np.ndarray
) -> None:
    """Store the left, top, right and bottom pixel indices within `radii` of the 2D mean in `boxes`.

    The box of a culled Gaussian has right = -1.
    """
    box_min = maximum(floor(projected.mean2d + 0.5 - radii), 0)
    box_max = minimum(maximum(floor(projected.mean2d - 0.5 + radii), -1), broadcast_row(camera, 3, 2) - 1)
    extent_x, extent_y = split_components(box_max - box_min)
    is_finite = dot(projected.conic, projected.conic) + sum_components(radii) < np.inf
    is_visible = (extent_x >= 0) & (extent_y >= 0) & (projected.depth > NEAR_PLANE) & is_finite
    scatter_rows(
        boxes, rows, where(is_visible, concat_components((box_min, box_max)), concat_components((0.0, 0.0, -1.0, -1.0)))
    )


@jit_kernel
def project_gaussians_forward(
    start: int,
    stop: int,
    means: np.ndarray,
    quats: np.ndarray,
    scales: np.ndarray,
    opacities: np.ndarray,
    camera: np.ndarray,
    splats2d: np.ndarray,
    boxes: np.ndarray,
) -> None:
    """Project the Gaussians from `start` to `stop`, and fill their rows of `splats2d` and `boxes`."""
    for first_row in range(start, stop, LANE_COUNT):
        rows = make_row_indices(first_row, stop)
        opacity = gather_rows(opacities, rows, 0, 1)
        projected = _project_gaussian(
            gather_rows(means, rows, 0, 3),
            normalize_vector(gather_rows(quats, rows, 0, 4)),
            gather_rows(scales, rows, 0, 3),
            camera,
        )
        log2_opacity = where((opacity >= MIN_ALPHA) & (opacity < np.inf), log2(opacity), np.nan)
        radii = sqrt(2 / LOG2_E * (log2_opacity - LOG2_MIN_ALPHA) * projected.variance)
        (variance_x, variance_y), (_, xy, yy) = split_components(projected.variance), split_components(projected.conic)
        x_coefficient, y_coefficient, shear = -LOG2_E / 2 / variance_x, -LOG2_E / 2 * yy, -xy / yy
        x_at_max_y = shear * variance_x / variance_y * slice_components(radii, 1, 1)
        splat2d = (projected.mean2d, x_coefficient, y_coefficient, shear, log2_opacity, x_at_max_y, projected.depth)
        scatter_rows(splats2d, rows, concat_components(splat2d))
        _store_bounding_box(boxes, rows, projected, radii, camera)


@jit_kernel
def project_gaussians_backward(
    start: int,
    stop: int,
    means: np.ndarray,
    quats: np.ndarray,
    scales: np.ndarray,
    opacities: np.ndarray,
    camera: np.ndarray,
    boxes: np.ndarray,
    moments: np.ndarray,
    d_means: np.ndarray,
    d_quats: np.ndarray,
    d_scales: np.ndarray,
    d_opacities: np.ndarray,
    d_means2d: np.ndarray,
) -> None:
    """Compute the gradients of the Gaussians from `start` to `stop` from their blending `moments`."""
    projection_x = broadcast_row(camera, 0, 3)
    projection_y = broadcast_row(camera, 1, 3)
    projection_z = broadcast_row(camera, 2, 3)
    for first_row in range(start, stop, LANE_COUNT):
        rows = make_row_indices(first_row, stop)
        quat, scale = gather_rows(quats, rows, 0, 4), gather_rows(scales, rows, 0, 3)
        rotation = normalize_vector(quat)
        projected = _project_gaussian(gather_rows(means, rows, 0, 3), rotation, scale, camera)
        s, sx, sy, sxx, sxy, syy = split_components(gather_rows(moments, rows, 0, MOMENT_COUNT))

        # With conic K: d_mean2d = K sum(s offset), and 2 d_covariance = K sum(s offset offset^T) K.
        conic_x, conic_y = slice_components(projected.conic, 0, 2), slice_components(projected.conic, 1, 2)
        d_mean2d = conic_x * sx + conic_y * sy
        conic_moments_x, conic_moments_y = conic_x * sxx + conic_y * sxy, conic_x * sxy + conic_y * syy
        kxx, kxy, kyy = split_components(projected.conic)
        d_xx, d_xy = split_components(conic_moments_x * kxx + conic_moments_y * kxy)
        _, d_yy = split_components(conic_moments_x * kxy + conic_moments_y * kyy)

        jacobian_x, jacobian_y = projected.jacobian_x, projected.jacobian_y
        d_covar_factor_x = (d_xx * jacobian_x + d_xy * jacobian_y) * scale
        d_covar_factor_y = (d_xy * jacobian_x + d_yy * jacobian_y) * scale
        d_jacobian_x, d_jacobian_y = d_covar_factor_x * scale, d_covar_factor_y * scale
        d_rotation_vector = cross(d_jacobian_x, jacobian_x) + cross(d_jacobian_y, jacobian_y)

        # The 3D mean affects the 2D mean directly, and the Jacobian through both the 2D mean and the depth.
        local_projection_z = rotate_vector(conjugate_quat(rotation), projection_z)
        d_jacobian_along_z = (
            concat_components((dot(d_jacobian_x, local_projection_z), dot(d_jacobian_y, local_projection_z)))
            * projected.is_unclamped
        )
        d_mean2d_total = d_mean2d - d_jacobian_along_z / projected.depth
        d_log_depth = -(
            dot(d_jacobian_x, jacobian_x) + dot(d_jacobian_y, jacobian_y) + dot(d_mean2d_total, projected.mean2d)
        )
        d_x, d_y = split_components(d_mean2d_total)
        d_mean = (d_x * projection_x + d_y * projection_y + d_log_depth * projection_z) / projected.depth

        d_quat = compute_quat_gradient(rotation, d_rotation_vector) * compute_inverse_norm(quat)
        d_scale = d_covar_factor_x * jacobian_x + d_covar_factor_y * jacobian_y
        is_visible = gather_rows(boxes, rows, 2, 1) >= 0
        scatter_rows(d_means, rows, where(is_visible, d_mean, 0))
        scatter_rows(d_quats, rows, where(is_visible, d_quat, 0))
        scatter_rows(d_scales, rows, where(is_visible, d_scale, 0))
        scatter_rows(d_opacities, rows, where(is_visible, s / gather_rows(opacities, rows, 0, 1), 0))
        scatter_rows(d_means2d, rows, where(is_visible, d_mean2d, 0))
