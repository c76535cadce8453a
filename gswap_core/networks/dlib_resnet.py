"""A torch port of dlib's 29-layer face ResNet, with weights from the face-recognition-models package."""

from __future__ import annotations

import io
import re
from importlib.util import find_spec
from math import prod
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from gswap_core.errors import UserError
from gswap_core.networks.layers import FrozenConv2d

INPUT_SIZE = 150
MEAN_RGB = (122.782, 117.001, 104.298)

# Output channel count and stride of each residual block.
_BLOCKS = (
    [(32, 1)] * 3 + [(64, 2)] + [(64, 1)] * 3 + [(128, 2)] + [(128, 1)] * 2 + [(256, 2), (256, 1), (256, 1), (256, 2)]
)
# Length-prefixed type names that start the serialized layers with parameters.
_LAYER_NAME_PATTERN = re.compile(rb"\x01(?:\x05con_4|\x07affine_|\x04fc_2)")


def find_dlib_weights() -> Path:
    # Locate the package without importing it: the import requires pkg_resources, which setuptools no longer provides.
    package_spec = find_spec("face_recognition_models")
    if package_spec is None or package_spec.origin is None:
        raise UserError("dlib's face network is missing: run `pip install face-recognition-models`")
    return Path(package_spec.origin).parent / "models" / "dlib_face_recognition_resnet_model_v1.dat"


def load_dlib(path: Path) -> nn.Module:
    """Load dlib's face ResNet from the weights file at `path`.

    The network maps RGB [B, 3, 150, 150], scaled as (0..255 - MEAN_RGB) / 256, to embeddings [B, 128].
    """
    try:
        reader = _ParameterReader(path.read_bytes())
        layers = [reader.read_convolution(3, 32, kernel_size=7, stride=2), nn.ReLU(inplace=True), nn.MaxPool2d(3, 2)]
        in_channels = 32
        for out_channels, stride in _BLOCKS:
            conv1 = reader.read_convolution(in_channels, out_channels, kernel_size=3, stride=stride)
            conv2 = reader.read_convolution(out_channels, out_channels, kernel_size=3, stride=1)
            layers.append(_ResidualBlock(conv1, conv2))
            in_channels = out_channels
        projection = FrozenConv2d(reader.read_layer_parameters().reshape(in_channels, 128, 1, 1).transpose(0, 1))
    except (OSError, ValueError, IndexError, RuntimeError) as error:
        raise UserError(f"{path} is missing or damaged: reinstall face-recognition-models") from error
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), projection, nn.Flatten())


class _ResidualBlock(nn.Module):
    def __init__(self, conv1: FrozenConv2d, conv2: FrozenConv2d) -> None:
        super().__init__()
        self.conv1, self.conv2 = conv1, conv2

    def forward(self, features: Tensor) -> Tensor:
        residual = self.conv2(self.conv1(features).relu_())
        if self.conv1.stride == 1:
            return residual.add_(features).relu_()
        # dlib adds tensors of different shapes by zero-padding both to the larger size on each axis.
        shortcut = functional.avg_pool2d(features, 2)
        size_difference = shortcut.shape[-1] - residual.shape[-1]
        residual = functional.pad(residual, (0, size_difference, 0, size_difference))
        shortcut = functional.pad(shortcut, (0, 0, 0, 0, 0, residual.shape[1] - shortcut.shape[1]))
        return (residual + shortcut).relu_()


class _ParameterReader:
    """A reader for dlib's serialization: layers in input-to-output order, each a name and a flat float32 tensor."""

    def __init__(self, content: bytes) -> None:
        self.content, self.stream = content, io.BytesIO(content)

    def read_convolution(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> FrozenConv2d:
        """Read the next convolution and fold the following affine layer into it."""
        weight_shape = out_channels, in_channels, kernel_size, kernel_size
        weight, bias = self.read_layer_parameters().split([prod(weight_shape), out_channels])
        scale, shift = self.read_layer_parameters().reshape(2, out_channels)
        padding = kernel_size // 2 if stride == 1 else 0
        return FrozenConv2d(weight.reshape(weight_shape), bias, stride, padding).fold_affine(scale, shift)

    def read_layer_parameters(self) -> Tensor:
        match = _LAYER_NAME_PATTERN.search(self.content, self.stream.tell())
        if match is None:
            raise ValueError(f"no layer found after byte {self.stream.tell()}")
        self.stream.seek(match.end())
        if match.group().endswith(b"fc_2"):
            _output_count, _input_count = self._read_integer(), self._read_integer()
        _version, *shape = (self._read_integer() for _ in range(5))
        return torch.tensor(np.frombuffer(self.stream.read(4 * prod(shape)), "<f4"))

    def _read_integer(self) -> int:
        """Read an integer encoded as a byte count followed by that many little-endian bytes."""
        return int.from_bytes(self.stream.read(self.stream.read(1)[0]), "little")
