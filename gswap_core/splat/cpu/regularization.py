"""The binding regularizers (equations 3 to 5) and their gradients. Each SIMD lane processes one Gaussian."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from gswap_core.simd.jit import allocate_float32, jit_kernel, scale_gradient, to_float32_array
from gswap_core.simd.math import compute_norm, exp, normalize_vector
from gswap_core.simd.vector import LANE_COUNT, gather_rows, make_row_indices, maximum, scatter_rows, where
from gswap_core.splat.constants import POSITION_WEIGHT, SCALE_WEIGHT


class BindingPenalty(torch.autograd.Function):
    """The autograd function for `binding_penalty` on the CPU. The forward pass also computes the gradients."""

    @staticmethod
    def forward(ctx: Any, means: Tensor, log_scales: Tensor, position_limits: Tensor, scale_limits: Tensor) -> Tensor:
        gaussian_count = len(means)
        penalties = allocate_float32(gaussian_count)
        ctx.gradients = (allocate_float32(gaussian_count, 3), allocate_float32(gaussian_count, 3))
        _compute_penalty_kernel(
            *map(to_float32_array, (means, log_scales, position_limits, scale_limits)), penalties, *ctx.gradients
        )
        return torch.tensor(penalties.sum())

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor | None, ...]:
        return *(scale_gradient(gradient, d_loss) for gradient in ctx.gradients), None, None


@jit_kernel
def _compute_penalty_kernel(
    means: np.ndarray,
    log_scales: np.ndarray,
    position_limits: np.ndarray,
    scale_limits: np.ndarray,
    penalties: np.ndarray,
    d_means: np.ndarray,
    d_log_scales: np.ndarray,
) -> None:
    gaussian_count = len(means)
    position_weight, scale_weight = POSITION_WEIGHT / gaussian_count, SCALE_WEIGHT / gaussian_count
    for first_row in range(0, gaussian_count, LANE_COUNT):
        rows = make_row_indices(first_row, gaussian_count)
        mean, scale = gather_rows(means, rows, 0, 3), exp(gather_rows(log_scales, rows, 0, 3))
        position_excess = maximum(compute_norm(mean) - gather_rows(position_limits, rows, 0, 1), 0)
        scale_excess = maximum(scale - gather_rows(scale_limits, rows, 0, 1), 0)
        scatter_rows(penalties, rows, position_weight * position_excess + scale_weight * compute_norm(scale_excess))
        scatter_rows(d_means, rows, where(position_excess > 0, position_weight * normalize_vector(mean), 0))
        scatter_rows(d_log_scales, rows, scale_weight * normalize_vector(scale_excess) * scale)
