"""Frozen layers shared by the three identity encoders."""

from __future__ import annotations

import torch
from torch import Tensor, nn
from torch.nn import functional


class FrozenConv2d(nn.Module):
    """A 2D convolution whose weight and bias are fixed buffers."""

    weight: Tensor
    bias: Tensor

    def __init__(
        self,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: int | list[int] = 1,
        padding: int | list[int] = 0,
        groups: int = 1,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", weight)
        self.register_buffer("bias", torch.zeros(len(weight)) if bias is None else bias)
        self.stride, self.padding, self.groups = stride, padding, groups

    def fold_affine(self, scale: Tensor, shift: Tensor) -> FrozenConv2d:
        """Fold a per-channel `output * scale + shift` into the weight and bias, in place, and return this layer."""
        self.weight = self.weight * scale[:, None, None, None]
        self.bias = self.bias * scale + shift
        return self

    def forward(self, features: Tensor) -> Tensor:
        return functional.conv2d(features, self.weight, self.bias, self.stride, self.padding, groups=self.groups)


def batch_norm_to_affine(
    weight: Tensor, bias: Tensor, mean: Tensor, variance: Tensor, epsilon: float
) -> tuple[Tensor, Tensor]:
    """Return the per-channel scale and shift that are equivalent to a batch normalization in inference mode."""
    scale = weight / (variance + epsilon).sqrt()
    return scale, bias - mean * scale
