"""Alpha operations: foreground estimation and the over operator."""

from __future__ import annotations

import torch
from torch import Tensor

from gswap_core.image.filters import inpaint_normalized

# The sigma for estimating local foreground and background colors, as a fraction of the image's longer side.
_SIGMA_FRACTION = 0.008


def composite_over(foreground: Tensor, background: Tensor) -> Tensor:
    """Composite `foreground` over `background`. Both are premultiplied RGBA, shape [..., 4]."""
    return torch.addcmul(foreground, 1 - foreground[..., 3:], background)


def estimate_foreground(image: Tensor, matte: Tensor) -> Tensor:
    """Return the person in `image` [H, W, 3] as premultiplied RGBA [H, W, 4], without background color in the edges.

    `matte` is refined by projecting each pixel's color onto the line between the local opaque foreground and background
    colors, where those two differ enough. The residual of the compositing equation is then distributed in proportion to
    alpha (Forte and Pitié, 2021).
    """
    sigma = _SIGMA_FRACTION * max(matte.shape[:2])
    foreground, background = (
        inpaint_normalized(image, _compute_opaque_weight(coverage), sigma) for coverage in (matte, 1 - matte)
    )
    contrast = foreground - background
    regularization = 0.01 * (foreground + background).square().sum(2, keepdim=True) + 1e-6
    squared_contrast = contrast.square().sum(2, keepdim=True)
    color_alpha = (((image - background) * contrast).sum(2, keepdim=True) + regularization * matte) / (
        squared_contrast + regularization
    )
    # Alpha is corrected only at the edge and only downward, so a highlight inside the person stays opaque.
    alpha = matte.lerp(color_alpha.clamp(min=0).minimum(matte), (20 * (1 - matte)).clamp(max=1))
    color = foreground + alpha * (image - background.lerp(foreground, alpha))
    return torch.cat([color.clamp(min=0) * alpha, alpha], 2)


def _compute_opaque_weight(matte: Tensor) -> Tensor:
    """Return `matte` to the 16th power. Values up to 0.05 become 0, since denormal results are slow."""
    return (matte * (matte > 0.05)).square().square().square().square()
