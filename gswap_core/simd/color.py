"""The sRGB transfer functions on SIMD `Vector` values. Each function returns its value and its derivative."""

from __future__ import annotations

from gswap_core.simd.jit import inline_function
from gswap_core.simd.math import exp2, log2
from gswap_core.simd.vector import Vector, where

_SRGB_THRESHOLD = 0.04045
_LINEAR_THRESHOLD = _SRGB_THRESHOLD / 12.92


@inline_function
def srgb_to_linear(srgb: Vector) -> tuple[Vector, Vector]:
    base = (srgb + 0.055) * (1 / 1.055)
    power = exp2(1.4 * log2(base))
    is_power_segment = srgb > _SRGB_THRESHOLD
    linear = where(is_power_segment, power * base, srgb * (1 / 12.92))
    return linear, where(is_power_segment, 2.4 / 1.055 * power, 1 / 12.92)


@inline_function
def linear_to_srgb(linear: Vector) -> tuple[Vector, Vector]:
    power = 1.055 * exp2((1 / 2.4 - 1) * log2(linear))
    is_power_segment = linear > _LINEAR_THRESHOLD
    srgb = where(is_power_segment, power * linear - 0.055, linear * 12.92)
    return srgb, where(is_power_segment, power * (1 / 2.4), 12.92)
