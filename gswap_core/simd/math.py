"""Elementary functions, vector algebra and wxyz quaternion operations on SIMD `Vector` values."""

from __future__ import annotations

import math

from gswap_core.simd.jit import inline_function
from gswap_core.simd.vector import (
    Vector,
    concat_components,
    floor,
    ldexp,
    logb,
    maximum,
    minimum,
    slice_components,
    split_components,
    sqrt,
    sum_components,
)

# Lower bound on the divisor when a vector is normalized.
MIN_NORM = 1e-12

LOG2_E = 1 / math.log(2)


@inline_function
def exp2(exponent: Vector) -> Vector:
    """Return 2 to the power `exponent`, with a relative error under 2e-7, for `exponent` from -126 to 126."""
    integer_part = floor(exponent)
    x = exponent - integer_part
    return ldexp(
        1 + x * (0.693151312 + x * (0.24016445 + x * (0.0557999146 + x * (0.00901702829 + x * 0.00186713102)))),
        integer_part,
    )


@inline_function
def exp(exponent: Vector) -> Vector:
    return exp2(minimum(maximum(exponent * LOG2_E, -126), 126))


@inline_function
def log2(value: Vector) -> Vector:
    """Return the base-2 logarithm of a positive `value`, by the artanh series about the nearest power of two."""
    integer_part = logb(value * math.sqrt(2))
    mantissa = ldexp(value, -integer_part)
    x = (mantissa - 1) / (mantissa + 1)
    x_squared = x * x
    return integer_part + 2 * LOG2_E * x * (1 + x_squared * (1 / 3 + x_squared * (1 / 5 + x_squared * (1 / 7))))


@inline_function
def dot(left: Vector, right: Vector) -> Vector:
    return sum_components(left * right)


@inline_function
def compute_norm(vector: Vector) -> Vector:
    return sqrt(sum_components(vector * vector))


@inline_function
def compute_inverse_norm(vector: Vector) -> Vector:
    return 1 / maximum(compute_norm(vector), MIN_NORM)


@inline_function
def normalize_vector(vector: Vector) -> Vector:
    return vector * compute_inverse_norm(vector)


@inline_function
def normalize_vector_backward(vector: Vector, d_normalized: Vector) -> Vector:
    direction = normalize_vector(vector)
    return (d_normalized - direction * dot(direction, d_normalized)) * compute_inverse_norm(vector)


@inline_function
def cross(left: Vector, right: Vector) -> Vector:
    ax, ay, az = split_components(left)
    bx, by, bz = split_components(right)
    return concat_components((ay * bz - az * by, az * bx - ax * bz, ax * by - ay * bx))


@inline_function
def conjugate_quat(quat: Vector) -> Vector:
    return concat_components((slice_components(quat, 0, 1), -slice_components(quat, 1, 3)))


@inline_function
def multiply_quats(left: Vector, right: Vector) -> Vector:
    aw, a = slice_components(left, 0, 1), slice_components(left, 1, 3)
    bw, b = slice_components(right, 0, 1), slice_components(right, 1, 3)
    return concat_components((aw * bw - dot(a, b), aw * b + bw * a + cross(a, b)))


@inline_function
def rotate_vector(quat: Vector, vector: Vector) -> Vector:
    axis = slice_components(quat, 1, 3)
    twice_cross = 2 * cross(axis, vector)
    return vector + slice_components(quat, 0, 1) * twice_cross + cross(axis, twice_cross)


@inline_function
def compute_quat_gradient(quat: Vector, d_rotation_vector: Vector) -> Vector:
    """Return the gradient of the unit quaternion `quat`.

    `d_rotation_vector` is the gradient of an infinitesimal rotation about the local axes of `quat`.
    """
    return 2 * multiply_quats(quat, concat_components((0.0, d_rotation_vector)))
