"""The L1 and SSIM loss (equation 2) and its gradient. Each block element is one pixel.

The window is separable: one kernel applies it horizontally, and the kernel that uses the result applies it vertically.
Images are zero-padded.
"""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.splat import constants
from gswap_core.splat.gpu.color import linear_to_srgb
from gswap_core.splat.gpu.jit import (
    Block,
    Pointer,
    count_programs,
    get_program_rows,
    inline_function,
    jit_kernel,
    to_contiguous_float32,
)

_RADIUS, _WINDOW = tl.constexpr(constants.SSIM_RADIUS), tl.constexpr(constants.SSIM_WINDOW)
_C1, _C2 = tl.constexpr(constants.SSIM_C1), tl.constexpr(constants.SSIM_C2)


class PhotometricLoss(torch.autograd.Function):
    """The autograd function for `photometric_loss` on a GPU. The forward pass also computes the gradient."""

    @staticmethod
    def forward(
        ctx: Any, rendered: Tensor, target: Tensor, background: Tensor, weights: Tensor, ssim_weight: float
    ) -> Tensor:
        rendered, target, background, weights = to_contiguous_float32(rendered, target, background, weights)
        size_arguments, ssim_weight_value = (weights.numel(), weights.shape[1]), float(ssim_weight)
        program_count = count_programs(size_arguments[0])

        def blur_horizontally(planes: Tensor) -> Tensor:
            blurred = torch.empty_like(planes)
            _blur_horizontally_kernel[program_count, 3 * len(planes)](*size_arguments, planes, blurred)
            return blurred

        # Planes of the sRGB values a (`rendered`) and b (`target`), aa + bb, ab, and the derivative d a / d linear.
        srgb_planes = rendered.new_empty(5, 3, size_arguments[0])
        _encode_srgb_kernel[program_count,](size_arguments[0], rendered, target, background, srgb_planes)
        # The loss's gradient with respect to each window's means of a, aa + bb and ab.
        d_local_means, partial_losses = torch.empty_like(srgb_planes[:3]), rendered.new_empty(3, program_count)
        _compute_l1_ssim_loss_kernel[program_count, 3](
            *size_arguments,
            ssim_weight_value,
            weights,
            srgb_planes,
            blur_horizontally(srgb_planes[:4]),
            d_local_means,
            partial_losses,
        )
        ctx.gradient = torch.empty_like(rendered)
        _gather_gradient_kernel[program_count,](
            *size_arguments,
            ssim_weight_value,
            weights,
            srgb_planes,
            blur_horizontally(d_local_means),
            background,
            ctx.gradient,
        )
        return partial_losses.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return ctx.gradient * d_loss, None, None, None, None


@inline_function
def _apply_window(values: Pointer, stride: int, position: Block, stop: int, mask: Block) -> Block:
    """Return the 1D SSIM window's weighted mean around `values`, with taps `stride` elements apart.

    `position` is the index of the center tap. Taps outside `range(stop)` are zero.
    """
    mean = tl.zeros(position.shape, tl.float32)
    for tap in tl.static_range(2 * _RADIUS + 1):
        offset = (tap - _RADIUS) * stride
        tap_mask = mask & (position + offset >= 0) & (position + offset < stop)
        mean += _WINDOW[tap] * tl.load(values + offset, tap_mask, 0.0)
    return mean


@inline_function
def _load_srgb(pixel_pointers: Pointer, channel: int, background: Pointer, mask: Block) -> tuple[Block, Block]:
    alpha = tl.load(pixel_pointers + 3, mask, 0.0)
    return linear_to_srgb(tl.load(pixel_pointers + channel, mask, 0.0) + (1 - alpha) * tl.load(background + channel))


@jit_kernel
def _encode_srgb_kernel(
    pixel_count: int, rendered: Pointer, target: Pointer, background: Pointer, srgb_planes: Pointer
) -> None:
    pixel_indices, mask = get_program_rows(pixel_count)
    for channel in tl.static_range(3):
        a, srgb_derivative = _load_srgb(rendered + 4 * pixel_indices, channel, background, mask)
        b, _ = _load_srgb(target + 4 * pixel_indices, channel, background, mask)
        values = a, b, a * a + b * b, a * b, srgb_derivative
        for quantity_index in tl.static_range(5):
            tl.store(
                srgb_planes + (3 * quantity_index + channel) * pixel_count + pixel_indices, values[quantity_index], mask
            )


@jit_kernel
def _blur_horizontally_kernel(pixel_count: int, width: int, planes: Pointer, blurred: Pointer) -> None:
    pixel_indices, mask = get_program_rows(pixel_count)
    offsets = tl.program_id(1) * pixel_count + pixel_indices
    tl.store(blurred + offsets, _apply_window(planes + offsets, 1, pixel_indices % width, width, mask), mask)


@jit_kernel
def _compute_l1_ssim_loss_kernel(
    pixel_count: int,
    width: int,
    ssim_weight: float,
    weights: Pointer,
    srgb_planes: Pointer,
    blurred: Pointer,
    d_local_means: Pointer,
    partial_losses: Pointer,
) -> None:
    pixel_indices, mask = get_program_rows(pixel_count)
    offsets, quantity_stride = tl.program_id(1) * pixel_count + pixel_indices, 3 * pixel_count
    mean_a = _apply_window(blurred + offsets, width, pixel_indices, pixel_count, mask)
    mean_b = _apply_window(blurred + quantity_stride + offsets, width, pixel_indices, pixel_count, mask)
    squares = _apply_window(blurred + 2 * quantity_stride + offsets, width, pixel_indices, pixel_count, mask)
    products = _apply_window(blurred + 3 * quantity_stride + offsets, width, pixel_indices, pixel_count, mask)
    mean_squares, mean_product = mean_a * mean_a + mean_b * mean_b, mean_a * mean_b
    luminance_numerator, luminance_denominator = 2 * mean_product + _C1, mean_squares + _C1
    structure_numerator, structure_denominator = 2 * (products - mean_product) + _C2, squares - mean_squares + _C2
    inverse_denominator = 1 / (luminance_denominator * structure_denominator)
    ssim = luminance_numerator * structure_numerator * inverse_denominator

    weight = tl.load(weights + pixel_indices, mask, 0.0) / quantity_stride
    l1_error = tl.abs(
        tl.load(srgb_planes + offsets, mask, 0.0) - tl.load(srgb_planes + quantity_stride + offsets, mask, 0.0)
    )
    loss = tl.sum(weight * ((1 - ssim_weight) * l1_error + ssim_weight * (1 - ssim)))
    tl.store(partial_losses + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), loss)
    numerator_difference = structure_numerator - luminance_numerator
    denominator_difference = structure_denominator - luminance_denominator
    mean_derivative = mean_b * numerator_difference - mean_a * ssim * denominator_difference
    ssim_derivatives = 2 * mean_derivative, -ssim * luminance_denominator, 2 * luminance_numerator
    for index in tl.static_range(3):
        tl.store(
            d_local_means + index * quantity_stride + offsets,
            -ssim_weight * weight * inverse_denominator * ssim_derivatives[index],
            mask,
        )


@jit_kernel
def _gather_gradient_kernel(
    pixel_count: int,
    width: int,
    ssim_weight: float,
    weights: Pointer,
    srgb_planes: Pointer,
    blurred: Pointer,
    background: Pointer,
    gradient: Pointer,
) -> None:
    pixel_indices, mask = get_program_rows(pixel_count)
    quantity_stride, d_alpha = 3 * pixel_count, tl.zeros(pixel_indices.shape, tl.float32)
    d_error = (1 - ssim_weight) * tl.load(weights + pixel_indices, mask, 0.0) / quantity_stride
    for channel in tl.static_range(3):
        offsets = channel * pixel_count + pixel_indices
        a, b = tl.load(srgb_planes + offsets, mask, 0.0), tl.load(srgb_planes + quantity_stride + offsets, mask, 0.0)
        d_a = tl.where(a > b, d_error, tl.where(a < b, -d_error, 0.0))
        d_a += _apply_window(blurred + offsets, width, pixel_indices, pixel_count, mask)
        d_a += 2 * a * _apply_window(blurred + quantity_stride + offsets, width, pixel_indices, pixel_count, mask)
        d_a += b * _apply_window(blurred + 2 * quantity_stride + offsets, width, pixel_indices, pixel_count, mask)
        d_linear = d_a * tl.load(srgb_planes + 4 * quantity_stride + offsets, mask, 0.0)
        tl.store(gradient + 4 * pixel_indices + channel, d_linear, mask)
        d_alpha -= d_linear * tl.load(background + channel)
    tl.store(gradient + 4 * pixel_indices + 3, d_alpha, mask)
