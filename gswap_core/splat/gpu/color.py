"""The sRGB transfer functions on Triton blocks. Each function returns its value and its derivative."""

from __future__ import annotations

import triton.language as tl

from gswap_core.splat.gpu.jit import Block, inline_function

_SRGB_THRESHOLD = tl.constexpr(0.04045)
_LINEAR_THRESHOLD = tl.constexpr(0.04045 / 12.92)


@inline_function
def srgb_to_linear(srgb: Block) -> tuple[Block, Block]:
    base, is_power_segment = (srgb + 0.055) / 1.055, srgb > _SRGB_THRESHOLD
    power = tl.exp2(1.4 * tl.log2(base))
    linear = tl.where(is_power_segment, power * base, srgb / 12.92)
    return linear, tl.where(is_power_segment, 2.4 / 1.055 * power, 1 / 12.92)


@inline_function
def linear_to_srgb(linear: Block) -> tuple[Block, Block]:
    power = 1.055 * tl.exp2((1 / 2.4 - 1) * tl.log2(tl.maximum(linear, _LINEAR_THRESHOLD)))
    is_power_segment = linear > _LINEAR_THRESHOLD
    srgb = tl.where(is_power_segment, power * linear - 0.055, linear * 12.92)
    return srgb, tl.where(is_power_segment, power / 2.4, 12.92)
