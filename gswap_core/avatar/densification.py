"""Adaptive density control with binding inheritance: a new Gaussian is bound to its parent's triangle."""

from __future__ import annotations

import math
from dataclasses import dataclass

import roma
import torch
from torch import Tensor

from gswap_core.avatar.data import Gaussians

_PRUNE_OPACITY = 0.005
_SPLIT_SCALE_DIVISOR = 1.6


@dataclass(frozen=True)
class DensificationConfig:
    """The schedule and thresholds of densification.

    `start_fraction` and `stop_fraction` are fractions of the step count, so the schedule scales with the run length.
    """

    max_gaussian_count: int
    start_fraction: float
    stop_fraction: float
    round_count: int
    grow_grad2d: float
    """The screen-space position gradient above which a Gaussian is cloned or split."""
    split_size: float
    """The scale threshold in meters. Larger Gaussians are split, and smaller ones are cloned."""
    opacity_reset_count: int = 0

    def should_densify(self, completed_steps: int, step_count: int) -> bool:
        interval = max(10, round(step_count * (self.stop_fraction - self.start_fraction) / self.round_count))
        return (
            self.start_fraction * step_count <= completed_steps < self.stop_fraction * step_count
            and completed_steps % interval == 0
        )

    def should_reset_opacities(self, completed_steps: int, step_count: int) -> bool:
        interval = max(3000, step_count // (self.opacity_reset_count + 1))
        return (
            self.opacity_reset_count > 0
            and completed_steps % interval == 0
            and completed_steps + interval <= step_count
        )


def densify_and_prune(
    gaussians: Gaussians,
    triangle_sizes: Tensor,
    grad2d: Tensor,
    config: DensificationConfig,
    completed_fraction: float,
    generator: torch.Generator,
) -> tuple[Gaussians, Tensor]:
    """Prune, clone and split `gaussians`, and return the result with the parent index of each resulting Gaussian.

    `triangle_sizes` and `grad2d` have one entry per input Gaussian, shape [N].
    """
    keep_mask = _compute_keep_mask(gaussians)
    budget = max(0, config.max_gaussian_count - int(keep_mask.sum()))
    if not config.grow_grad2d:
        # Without a gradient threshold, the remaining budget is divided evenly among the remaining rounds.
        remaining_fraction = config.stop_fraction - completed_fraction
        remaining_round_count = config.round_count * remaining_fraction / (config.stop_fraction - config.start_fraction)
        budget //= max(1, math.ceil(remaining_round_count))
    candidate_mask = keep_mask & (grad2d > config.grow_grad2d)
    selected_indices = (grad2d * candidate_mask).topk(min(budget, int(candidate_mask.sum()))).indices
    is_large = gaussians.log_scales.amax(1).exp() * triangle_sizes > config.split_size
    clone_indices = selected_indices[~is_large[selected_indices]]
    split_indices = selected_indices[is_large[selected_indices]]
    keep_mask[split_indices] = False

    split_children = gaussians[split_indices.repeat(2)]
    noise = torch.randn(len(split_indices), 3, generator=generator).to(grad2d.device)
    offsets = torch.cat([noise, -noise]) * split_children.log_scales.exp() * 0.6
    split_children.means.add_(roma.quat_action(split_children.quats.roll(-1, 1), offsets))
    split_children.log_scales.sub_(math.log(_SPLIT_SCALE_DIVISOR))
    unsplit_indices = torch.cat([keep_mask.nonzero()[:, 0], clone_indices])
    return gaussians[unsplit_indices] + split_children, torch.cat([unsplit_indices, split_indices, split_indices])


def _compute_keep_mask(gaussians: Gaussians) -> Tensor:
    """Return the mask of Gaussians whose opacity is above `_PRUNE_OPACITY` or is the highest on their triangle.

    Each triangle keeps its most opaque Gaussian, because a new pose may make it visible.
    """
    triangles, logits = gaussians.triangles, gaussians.opacity_logits
    max_logits = logits.new_full((int(triangles.max()) + 1,), -math.inf).scatter_reduce(0, triangles, logits, "amax")
    return (logits.sigmoid() > _PRUNE_OPACITY) | (logits == max_logits[triangles])
