"""Vector and quaternion operations on tuples of Triton blocks: (x, y, z) and (w, (x, y, z))."""

from __future__ import annotations

from typing import TypeAlias

import triton.language as tl

from gswap_core.simd.math import MIN_NORM
from gswap_core.splat.gpu.jit import Block, Pointer, inline_function

Vec3: TypeAlias = tl.tuple  # noqa: UP040
Quat: TypeAlias = tl.tuple  # noqa: UP040

_MIN_NORM = tl.constexpr(MIN_NORM)


@inline_function
def load_vec3(pointer: Pointer, mask: Block) -> Vec3:
    return tl.load(pointer, mask, 0.0), tl.load(pointer + 1, mask, 0.0), tl.load(pointer + 2, mask, 0.0)


@inline_function
def load_uniform_vec3(pointer: Pointer) -> Vec3:
    return tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2)


@inline_function
def load_quat(pointer: Pointer, mask: Block) -> Quat:
    return tl.load(pointer, mask, 0.0), load_vec3(pointer + 1, mask)


@inline_function
def store_vec3(pointer: Pointer, vector: Vec3, mask: Block) -> None:
    for axis in tl.static_range(3):
        tl.store(pointer + axis, vector[axis], mask)


@inline_function
def store_quat(pointer: Pointer, quat: Quat, mask: Block) -> None:
    tl.store(pointer, quat[0], mask)
    store_vec3(pointer + 1, quat[1], mask)


@inline_function
def add_vectors(a: Vec3, b: Vec3) -> Vec3:
    return a[0] + b[0], a[1] + b[1], a[2] + b[2]


@inline_function
def multiply_vectors(a: Vec3, b: Vec3) -> Vec3:
    return a[0] * b[0], a[1] * b[1], a[2] * b[2]


@inline_function
def scale_vector(a: Vec3, factor: Block) -> Vec3:
    return a[0] * factor, a[1] * factor, a[2] * factor


@inline_function
def add_scaled_vectors(a: Vec3, weight_a: Block, b: Vec3, weight_b: Block) -> Vec3:
    return add_vectors(scale_vector(a, weight_a), scale_vector(b, weight_b))


@inline_function
def exp(a: Vec3) -> Vec3:
    return tl.exp(a[0]), tl.exp(a[1]), tl.exp(a[2])


@inline_function
def dot(a: Vec3, b: Vec3) -> Block:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@inline_function
def cross(a: Vec3, b: Vec3) -> Vec3:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@inline_function
def apply_affine_row(row: Pointer, point: Vec3) -> Block:
    """Apply one `row` of a [3, 4] affine matrix to `point`."""
    return dot(load_uniform_vec3(row), point) + tl.load(row + 3)


@inline_function
def compute_inverse_sqrt(squared_norm: Block) -> Block:
    return 1 / tl.maximum(tl.sqrt(squared_norm), _MIN_NORM)


@inline_function
def normalize_vector(a: Vec3) -> Vec3:
    return scale_vector(a, compute_inverse_sqrt(dot(a, a)))


@inline_function
def normalize_quat(quat: Quat) -> tuple[Quat, Block]:
    """Return the normalized `quat` and the inverse of its norm."""
    w, axis = quat
    inverse_norm = compute_inverse_sqrt(w * w + dot(axis, axis))
    return (w * inverse_norm, scale_vector(axis, inverse_norm)), inverse_norm


@inline_function
def conjugate_quat(quat: Quat) -> Quat:
    return quat[0], scale_vector(quat[1], -1.0)


@inline_function
def multiply_quats(a: Quat, b: Quat) -> Quat:
    return a[0] * b[0] - dot(a[1], b[1]), add_vectors(add_scaled_vectors(b[1], a[0], a[1], b[0]), cross(a[1], b[1]))


@inline_function
def rotate_vector(quat: Quat, vector: Vec3) -> Vec3:
    twice_cross = scale_vector(cross(quat[1], vector), 2.0)
    return add_vectors(add_vectors(vector, scale_vector(twice_cross, quat[0])), cross(quat[1], twice_cross))


@inline_function
def compute_quat_gradient(unit_quat: Quat, inverse_norm: Block, d_rotation_vector: Vec3) -> Quat:
    """Return the gradient of the quaternion that `normalize_quat` mapped to `unit_quat` and `inverse_norm`.

    `d_rotation_vector` is the gradient of an infinitesimal rotation about the local axes of `unit_quat`.
    """
    return multiply_quats(unit_quat, (0.0, scale_vector(d_rotation_vector, 2 * inverse_norm)))
