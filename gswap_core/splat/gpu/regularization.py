"""The binding regularizers (equations 3 to 5) and their gradients. Each block element is one Gaussian."""

from __future__ import annotations

from typing import Any

import torch
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.splat import constants
from gswap_core.splat.gpu.jit import Pointer, count_programs, get_program_rows, jit_kernel, to_contiguous_float32
from gswap_core.splat.gpu.vector_math import (
    dot,
    exp,
    load_vec3,
    multiply_vectors,
    normalize_vector,
    scale_vector,
    store_vec3,
)

_POSITION_WEIGHT, _SCALE_WEIGHT = tl.constexpr(constants.POSITION_WEIGHT), tl.constexpr(constants.SCALE_WEIGHT)


class BindingPenalty(torch.autograd.Function):
    """The autograd function for `binding_penalty` on a GPU. The forward pass also computes the gradients."""

    @staticmethod
    def forward(ctx: Any, means: Tensor, *other_inputs: Tensor) -> Tensor:
        gaussian_count = len(means)
        partial_sums = means.new_empty(count_programs(gaussian_count))
        ctx.gradients = means.new_empty(2, gaussian_count, 3)
        _compute_penalty_kernel[len(partial_sums),](
            gaussian_count, *to_contiguous_float32(means, *other_inputs), partial_sums, ctx.gradients
        )
        return partial_sums.sum()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(ctx.gradients * d_loss), None, None


@jit_kernel
def _compute_penalty_kernel(
    gaussian_count: int,
    means: Pointer,
    log_scales: Pointer,
    position_limits: Pointer,
    scale_limits: Pointer,
    partial_sums: Pointer,
    gradients: Pointer,
) -> None:
    rows, mask = get_program_rows(gaussian_count)
    mean, scale = load_vec3(means + 3 * rows, mask), exp(load_vec3(log_scales + 3 * rows, mask))
    position_excess = tl.maximum(tl.sqrt(dot(mean, mean)) - tl.load(position_limits + rows, mask, 0.0), 0.0)
    scale_limit = tl.load(scale_limits + rows, mask, 1.0)
    scale_excess = (
        tl.maximum(scale[0] - scale_limit, 0.0),
        tl.maximum(scale[1] - scale_limit, 0.0),
        tl.maximum(scale[2] - scale_limit, 0.0),
    )
    penalties = _POSITION_WEIGHT * position_excess + _SCALE_WEIGHT * tl.sqrt(dot(scale_excess, scale_excess))
    tl.store(partial_sums + tl.program_id(0), tl.sum(penalties) / gaussian_count)
    store_vec3(
        gradients + 3 * rows,
        scale_vector(normalize_vector(mean), tl.where(position_excess > 0, _POSITION_WEIGHT / gaussian_count, 0.0)),
        mask,
    )
    store_vec3(
        gradients + 3 * (gaussian_count + rows),
        scale_vector(multiply_vectors(normalize_vector(scale_excess), scale), _SCALE_WEIGHT / gaussian_count),
        mask,
    )
