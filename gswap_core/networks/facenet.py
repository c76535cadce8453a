"""FaceNet's Inception-ResNet-v1 (Szegedy et al., 2016), built from a facenet-pytorch state dict."""

from __future__ import annotations

from pathlib import Path

import torch
from torch import Tensor, nn

from gswap_core.errors import UserError
from gswap_core.networks.layers import FrozenConv2d, batch_norm_to_affine

INPUT_SIZE = 160

_BATCH_NORM_EPSILON = 1e-3
# Name, stride and "same"-padding flag of each stem convolution.
_STEM_BEFORE_POOL = (("1a", 2, False), ("2a", 1, False), ("2b", 1, True))
_STEM_AFTER_POOL = (("3b", 1, False), ("4a", 1, False), ("4b", 2, False))


def load_facenet(path: Path) -> nn.Module:
    """Load FaceNet from the state dict at `path`.

    The network maps RGB [B, 3, 160, 160], scaled as (0..255 - 127.5) / 128, to unnormalized embeddings [B, 512].
    """
    try:
        state_dict = torch.load(path, map_location="cpu", weights_only=True)
    except Exception as error:  # The exception type depends on which bytes are corrupt.
        raise UserError(f"{path} is damaged or contains objects other than tensors") from error
    try:
        network = _NetworkBuilder({name: tensor.float() for name, tensor in state_dict.items()}).build_network()
        network(torch.zeros(1, 3, INPUT_SIZE, INPUT_SIZE))
    except (AttributeError, KeyError, RuntimeError, ValueError) as error:
        raise UserError(f"{path} is not a facenet-pytorch Inception-ResNet-v1 state dict") from error
    return network


class _ParallelBranches(nn.ModuleList):
    def forward(self, features: Tensor) -> Tensor:
        return torch.cat([branch(features) for branch in self], dim=1)


class _ResidualBlock(nn.Sequential):
    def forward(self, features: Tensor) -> Tensor:
        return super().forward(features).add_(features)


class _NetworkBuilder:
    """A builder that infers channel counts and kernel sizes from the weights; only the topology is hard-coded."""

    def __init__(self, state_dict: dict[str, Tensor]) -> None:
        self.state_dict = state_dict

    def build_network(self) -> nn.Module:
        projection = FrozenConv2d(self.state_dict["last_linear.weight"][..., None, None])
        return nn.Sequential(
            *(self.build_conv_block(f"conv2d_{name}", stride, padded) for name, stride, padded in _STEM_BEFORE_POOL),
            nn.MaxPool2d(3, 2),
            *(self.build_conv_block(f"conv2d_{name}", stride, padded) for name, stride, padded in _STEM_AFTER_POOL),
            *self.build_stage("repeat_1", block_count=5, branch_depths=(1, 2, 3), residual_scale=0.17),
            self.build_reduction_block("mixed_6a", branch_depths=(1, 3)),
            *self.build_stage("repeat_2", block_count=10, branch_depths=(1, 3), residual_scale=0.1),
            self.build_reduction_block("mixed_7a", branch_depths=(2, 2, 3)),
            *self.build_stage("repeat_3", block_count=5, branch_depths=(1, 3), residual_scale=0.2),
            self.build_residual_block("block8", branch_depths=(1, 3), residual_scale=1.0),
            nn.AdaptiveAvgPool2d(1),
            projection.fold_affine(*self.read_batch_norm("last_bn")),
            nn.Flatten(),
        )

    def build_stage(
        self, name: str, block_count: int, branch_depths: tuple[int, ...], residual_scale: float
    ) -> list[nn.Module]:
        blocks = (
            self.build_residual_block(f"{name}.{block_index}", branch_depths, residual_scale)
            for block_index in range(block_count)
        )
        return [nn.Sequential(block, nn.ReLU(inplace=True)) for block in blocks]

    def build_residual_block(self, name: str, branch_depths: tuple[int, ...], residual_scale: float) -> nn.Module:
        projection = FrozenConv2d(
            self.state_dict[f"{name}.conv2d.weight"] * residual_scale,
            self.state_dict[f"{name}.conv2d.bias"] * residual_scale,
        )
        return _ResidualBlock(_ParallelBranches(self.build_branches(name, branch_depths, last_stride=1)), projection)

    def build_reduction_block(self, name: str, branch_depths: tuple[int, ...]) -> nn.Module:
        return _ParallelBranches([*self.build_branches(name, branch_depths, last_stride=2), nn.MaxPool2d(3, 2)])

    def build_branches(self, name: str, branch_depths: tuple[int, ...], last_stride: int) -> list[nn.Module]:
        branches: list[nn.Module] = []
        for index, depth in enumerate(branch_depths):
            branch_name = f"{name}.branch{index}"
            *inner_names, last_name = (
                [branch_name] if depth == 1 else [f"{branch_name}.{layer_index}" for layer_index in range(depth)]
            )
            last_block = self.build_conv_block(last_name, last_stride, padded=last_stride == 1)
            branches.append(nn.Sequential(*map(self.build_conv_block, inner_names), last_block))
        return branches

    def build_conv_block(self, name: str, stride: int = 1, padded: bool = True) -> nn.Module:
        weight = self.state_dict[f"{name}.conv.weight"]
        padding = [kernel_size // 2 if padded else 0 for kernel_size in weight.shape[2:]]
        scale, shift = self.read_batch_norm(f"{name}.bn")
        convolution = FrozenConv2d(weight, stride=stride, padding=padding).fold_affine(scale, shift)
        return nn.Sequential(convolution, nn.ReLU(inplace=True))

    def read_batch_norm(self, name: str) -> tuple[Tensor, Tensor]:
        weight, bias, mean, variance = (
            self.state_dict[f"{name}.{suffix}"] for suffix in ("weight", "bias", "running_mean", "running_var")
        )
        return batch_norm_to_affine(weight, bias, mean, variance, _BATCH_NORM_EPSILON)
