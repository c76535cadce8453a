"""Loss functions for avatar training."""

from __future__ import annotations

import torch
from torch import Tensor

from gswap_core.splat import reference
from gswap_core.splat.backend import get_backend
from gswap_core.splat.constants import SCALE_LIMIT, SSIM_WEIGHT
from gswap_core.splat.validation import validate_shapes


def _supports_fused_kernel(*constant_inputs: Tensor) -> bool:
    """Return whether no tensor in `constant_inputs` requires a gradient.

    The fused kernels do not differentiate these inputs. The reference implementations do.
    """
    return not any(tensor.requires_grad for tensor in constant_inputs)


def photometric_loss(
    rendered: Tensor, target: Tensor, background: Tensor, weights: Tensor, ssim_weight: float = SSIM_WEIGHT
) -> Tensor:
    """Compute the mean of `weights` [H, W] times a mix of L1 and 1 - SSIM, by `ssim_weight` (equation 2).

    `rendered` and `target` are [H, W, 4], premultiplied and linear. They are composited over the linear `background`
    [3] and compared in sRGB. `target` and `weights` may be float16.
    """
    image_size = rendered.shape[:2]
    validate_shapes(
        rendered=(rendered, (*image_size, 4)),
        target=(target, (*image_size, 4)),
        background=(background, (3,)),
        weights=(weights, image_size),
    )
    fused_kernel = get_backend(rendered).PhotometricLoss.apply
    compute_loss = fused_kernel if _supports_fused_kernel(target, background, weights) else reference.photometric_loss
    return compute_loss(rendered, target, background, weights, ssim_weight)


def binding_penalty(
    means: Tensor, log_scales: Tensor, position_limits: Tensor, scale_limits: Tensor | None = None
) -> Tensor:
    """Compute hinge penalties on each Gaussian's distance from its triangle and on its scales (equations 3 to 5).

    `position_limits` and `scale_limits` are [N], in units of the triangle's size. `scale_limits` defaults to 0.6.
    """
    gaussian_count = len(means)
    if scale_limits is None:
        scale_limits = torch.full((gaussian_count,), SCALE_LIMIT, device=means.device)
    validate_shapes(
        means=(means, (gaussian_count, 3)),
        log_scales=(log_scales, (gaussian_count, 3)),
        position_limits=(position_limits, (gaussian_count,)),
        scale_limits=(scale_limits, (gaussian_count,)),
    )
    fused_kernel = get_backend(means).BindingPenalty.apply
    compute_penalty = (
        fused_kernel if _supports_fused_kernel(position_limits, scale_limits) else reference.binding_penalty
    )
    return compute_penalty(means, log_scales, position_limits, scale_limits)
