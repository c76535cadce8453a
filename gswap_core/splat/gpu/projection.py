"""EWA projection of 3D Gaussians to 2D, and its backward pass. Each block element is one Gaussian."""

from __future__ import annotations

import math

import triton.language as tl

from gswap_core.splat import constants
from gswap_core.splat.gpu import vector_math
from gswap_core.splat.gpu.jit import Block, Pointer, get_program_rows, inline_function, jit_kernel
from gswap_core.splat.gpu.vector_math import (
    Quat,
    Vec3,
    add_scaled_vectors,
    add_vectors,
    conjugate_quat,
    cross,
    dot,
    load_uniform_vec3,
    load_vec3,
    multiply_vectors,
    rotate_vector,
    scale_vector,
)

# Each row of `splats2d` holds: the 2D mean's x and y in pixels; the factored conic `x_coefficient`, `y_coefficient` and
# `shear`; and `log2_opacity`. At an offset (x, y) from the 2D mean,
# log2(alpha) = log2_opacity + x_coefficient x^2 + y_coefficient (y - shear x)^2.
SPLAT2D_COLUMN_COUNT = tl.constexpr(6)
# For each Gaussian, the blending backward pass sums the moments s, s x, s y, s xx, s xy and s yy over the pixels, where
# s is d loss / d ln(alpha).
MOMENT_COUNT = tl.constexpr(6)

_EPS2D, _JACOBIAN_MARGIN = tl.constexpr(constants.EPS2D), tl.constexpr(constants.JACOBIAN_MARGIN)
_NEAR_PLANE, _MIN_ALPHA = tl.constexpr(constants.NEAR_PLANE), tl.constexpr(constants.MIN_ALPHA)
_HALF_LOG2_E, _INFINITY = tl.constexpr(0.5 / math.log(2)), tl.constexpr(math.inf)


@inline_function
def _project_axis(
    projection_row: Pointer, depth_row: Pointer, image_extent: int, mean: Vec3, rotation: Quat
) -> tuple[Block, Block, Vec3]:
    """Project `mean` onto the image axis of `projection_row`.

    Return the pixel coordinate, whether the Jacobian is evaluated at that coordinate without clamping, and the
    Jacobian's row in the Gaussian's local axes.
    """
    depth = vector_math.apply_affine_row(depth_row, mean)
    mean2d = vector_math.apply_affine_row(projection_row, mean) / depth
    clamped_mean2d = tl.minimum(
        tl.maximum(mean2d, -_JACOBIAN_MARGIN * image_extent), (1 + _JACOBIAN_MARGIN) * image_extent
    )
    jacobian = add_scaled_vectors(
        load_uniform_vec3(projection_row), 1 / depth, load_uniform_vec3(depth_row), -clamped_mean2d / depth
    )
    return mean2d, clamped_mean2d == mean2d, rotate_vector(conjugate_quat(rotation), jacobian)


@inline_function
def _compute_covar2d(covar_factor_x: Vec3, covar_factor_y: Vec3) -> tuple[Block, Block, Block, Block]:
    """Return xx, xy and yy of the 2D covariance, with `_EPS2D` added to the diagonal, and its determinant."""
    xx, yy = dot(covar_factor_x, covar_factor_x), dot(covar_factor_y, covar_factor_y)
    # The determinant uses Lagrange's identity, because xx yy - xy xy suffers catastrophic cancellation for highly
    # anisotropic Gaussians.
    factor_cross = cross(covar_factor_x, covar_factor_y)
    return (
        xx + _EPS2D,
        dot(covar_factor_x, covar_factor_y),
        yy + _EPS2D,
        dot(factor_cross, factor_cross) + _EPS2D * (xx + yy + _EPS2D),
    )


@jit_kernel
def project_gaussians_forward(
    gaussian_count: int,
    width: int,
    height: int,
    means: Pointer,
    quats: Pointer,
    scales: Pointer,
    opacities: Pointer,
    pixel_from_world: Pointer,
    depths: Pointer,
    splats2d: Pointer,
    radii: Pointer,
) -> None:
    """Project the Gaussians into `depths`, `splats2d` and `radii`.

    A culled Gaussian gets an infinite depth and negative radii.
    """
    rows, mask = get_program_rows(gaussian_count)
    mean, scale = load_vec3(means + 3 * rows, mask), load_vec3(scales + 3 * rows, mask)
    rotation, _ = vector_math.normalize_quat(vector_math.load_quat(quats + 4 * rows, mask))
    opacity, depth = tl.load(opacities + rows, mask, 1.0), vector_math.apply_affine_row(pixel_from_world + 8, mean)
    x, _, jacobian_x = _project_axis(pixel_from_world, pixel_from_world + 8, width, mean, rotation)
    y, _, jacobian_y = _project_axis(pixel_from_world + 4, pixel_from_world + 8, height, mean, rotation)
    xx, xy, yy, determinant = _compute_covar2d(multiply_vectors(jacobian_x, scale), multiply_vectors(jacobian_y, scale))

    splat2d = x, y, -1 / xx * _HALF_LOG2_E, -xx / determinant * _HALF_LOG2_E, xy / xx, tl.log2(opacity)
    for column in tl.static_range(SPLAT2D_COLUMN_COUNT):
        tl.store(splats2d + SPLAT2D_COLUMN_COUNT * rows + column, splat2d[column], mask)
    is_finite = tl.abs(x) + tl.abs(y) + determinant + opacity < _INFINITY
    is_visible = (depth > _NEAR_PLANE) & (opacity >= _MIN_ALPHA) & is_finite
    max_mahalanobis_squared = 2 * tl.log(opacity / _MIN_ALPHA)
    tl.store(depths + rows, tl.where(is_visible, depth, _INFINITY), mask)
    tl.store(radii + 2 * rows, tl.where(is_visible, tl.sqrt(max_mahalanobis_squared * xx), -1.0), mask)
    tl.store(radii + 2 * rows + 1, tl.where(is_visible, tl.sqrt(max_mahalanobis_squared * yy), -1.0), mask)


@jit_kernel
def project_gaussians_backward(
    gaussian_count: int,
    width: int,
    height: int,
    gradient_column_count: int,
    means: Pointer,
    quats: Pointer,
    scales: Pointer,
    opacities: Pointer,
    pixel_from_world: Pointer,
    depths: Pointer,
    gradient_sums: Pointer,
    gradients: Pointer,
) -> None:
    """Compute the Gaussians' gradients from the moments in `gradient_sums`.

    `gradients` must be zero-initialized. It receives the gradients of the means, quats, scales, opacities and 2D means,
    in that order.
    """
    rows, mask = get_program_rows(gaussian_count)
    depth = tl.load(depths + rows, mask, _INFINITY)
    is_visible = depth < _INFINITY
    mean, scale = load_vec3(means + 3 * rows, is_visible), load_vec3(scales + 3 * rows, is_visible)
    rotation, inverse_norm = vector_math.normalize_quat(vector_math.load_quat(quats + 4 * rows, is_visible))
    x, is_x_unclamped, jacobian_x = _project_axis(pixel_from_world, pixel_from_world + 8, width, mean, rotation)
    y, is_y_unclamped, jacobian_y = _project_axis(pixel_from_world + 4, pixel_from_world + 8, height, mean, rotation)
    covar_factor_x, covar_factor_y = multiply_vectors(jacobian_x, scale), multiply_vectors(jacobian_y, scale)
    xx, xy, yy, determinant = _compute_covar2d(covar_factor_x, covar_factor_y)
    s, sx, sy = load_vec3(gradient_sums + gradient_column_count * rows, is_visible)
    sxx, sxy, syy = load_vec3(gradient_sums + gradient_column_count * rows + 3, is_visible)

    # With conic K: d_mean2d = K sum(s offset), and 2 d_covariance = K sum(s offset offset^T) K.
    kxx, kxy, kyy = scale_vector((yy, -xy, xx), 1 / determinant)
    d_x, d_y = kxx * sx + kxy * sy, kxy * sx + kyy * sy
    d_xx = kxx * kxx * sxx + 2 * kxx * kxy * sxy + kxy * kxy * syy
    d_xy = kxx * kxy * sxx + (kxx * kyy + kxy * kxy) * sxy + kxy * kyy * syy
    d_yy = kxy * kxy * sxx + 2 * kxy * kyy * sxy + kyy * kyy * syy
    d_covar_factor_x = add_scaled_vectors(covar_factor_x, d_xx, covar_factor_y, d_xy)
    d_covar_factor_y = add_scaled_vectors(covar_factor_x, d_xy, covar_factor_y, d_yy)
    d_jacobian_x, d_jacobian_y = multiply_vectors(d_covar_factor_x, scale), multiply_vectors(d_covar_factor_y, scale)
    d_rotation_vector = add_vectors(cross(d_jacobian_x, jacobian_x), cross(d_jacobian_y, jacobian_y))

    # The 3D mean affects the 2D mean directly, and the Jacobian through both the 2D mean and the depth.
    projection_z = load_uniform_vec3(pixel_from_world + 8)
    local_projection_z = rotate_vector(conjugate_quat(rotation), scale_vector(projection_z, 1 / depth))
    d_x_total = d_x - tl.where(is_x_unclamped, dot(d_jacobian_x, local_projection_z), 0.0)
    d_y_total = d_y - tl.where(is_y_unclamped, dot(d_jacobian_y, local_projection_z), 0.0)
    d_log_depth = -(dot(d_jacobian_x, jacobian_x) + dot(d_jacobian_y, jacobian_y) + d_x_total * x + d_y_total * y)
    d_mean_lateral = add_scaled_vectors(
        load_uniform_vec3(pixel_from_world), d_x_total, load_uniform_vec3(pixel_from_world + 4), d_y_total
    )

    vector_math.store_vec3(
        gradients + 3 * rows,
        add_scaled_vectors(d_mean_lateral, 1 / depth, projection_z, d_log_depth / depth),
        is_visible,
    )
    vector_math.store_quat(
        gradients + 3 * gaussian_count + 4 * rows,
        vector_math.compute_quat_gradient(rotation, inverse_norm, d_rotation_vector),
        is_visible,
    )
    vector_math.store_vec3(
        gradients + 7 * gaussian_count + 3 * rows,
        add_vectors(multiply_vectors(d_covar_factor_x, jacobian_x), multiply_vectors(d_covar_factor_y, jacobian_y)),
        is_visible,
    )
    tl.store(gradients + 10 * gaussian_count + rows, s / tl.load(opacities + rows, is_visible, 1.0), is_visible)
    tl.store(gradients + 11 * gaussian_count + 2 * rows, d_x, is_visible)
    tl.store(gradients + 11 * gaussian_count + 2 * rows + 1, d_y, is_visible)
