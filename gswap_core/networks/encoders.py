"""A common interface for the identity encoders, which are frozen and differentiable with respect to their input."""

from __future__ import annotations

from itertools import takewhile
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from gswap_core.networks import dlib_resnet, facenet
from gswap_core.networks.alignment import (
    ARCFACE_TEMPLATE,
    DLIB_TEMPLATE,
    FACENET_TEMPLATE,
    AlignmentTemplate,
    extract_chips,
)
from gswap_core.networks.onnx_network import load_onnx
from gswap_core.networks.store import ModelPaths

_ARCFACE_SIZE = 112


class IdentityEncoder:
    """A face recognition network.

    Faces are compared by the cosine similarity of their embeddings after subtracting `embedding_mean`.
    """

    def __init__(
        self,
        name: str,
        network: nn.Module,
        size: int,
        template: AlignmentTemplate,
        mean: tuple[float, ...],
        std: float,
        device: torch.device,
        dtype: torch.dtype,
    ) -> None:
        """Wrap `network`, whose input is `(chips - mean) / std` for chips in the range 0..255."""
        self.name, self.size, self.device, self.dtype = name, size, device, dtype
        self._template = template
        self._network = network.to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
        self._mean = torch.tensor(mean, device=device)[:, None, None] / 255
        self._gain = 255 / std
        self.embedding_mean = torch.zeros_like(self(torch.zeros(1, 3, size, size))[0])
        """Offset common to the embeddings of all faces, on `device`, shape [D]."""

    def estimate_alignment(self, landmarks: Tensor) -> Tensor:
        """Return the chip-from-image similarity [..., 2, 3] for MediaPipe `landmarks` [..., 478, 2] in pixels."""
        return self._template.estimate_alignment(landmarks, self.size)

    def __call__(self, chips: Tensor) -> Tensor:
        """Return unnormalized float32 embeddings [B, D] on `device` for sRGB `chips` [B, 3, size, size] in 0..1.

        `chips` may be on any device.
        """
        normalized = (chips.to(self.device, torch.float32) - self._mean) * self._gain
        return self._network(normalized.to(self.dtype, memory_format=torch.channels_last)).float()

    @torch.no_grad()
    def encode_faces(self, images: Tensor, landmarks: Tensor) -> Tensor:
        """Align, crop and encode the face in each of the sRGB `images` [B, 3, H, W], whose values are in 0..1.

        `landmarks` [B, 478, 2] are in pixels. Return unnormalized embeddings [B, D], without gradients.
        """
        return self(extract_chips(images, self.estimate_alignment(landmarks), self.size))


def select_encoder_device() -> torch.device:
    """Return the first available device among CUDA, Apple's MPS and the CPU."""
    if torch.cuda.is_available():
        return torch.device("cuda")
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def load_encoders(
    networks: ModelPaths, device: torch.device | str, dtype: torch.dtype | None = None
) -> list[IdentityEncoder]:
    """Load ArcFace and FaceNet if `networks` has their paths, followed by dlib.

    The encoders compute in `dtype`, which defaults to the fastest dtype on `device`.
    """
    device = torch.device(device)
    dtype = dtype or _select_fastest_dtype(device)
    encoders = []
    if networks.arcface:
        encoders.append(_load_arcface_encoder(networks.arcface, device, dtype))
    if networks.facenet:
        network = facenet.load_facenet(networks.facenet)
        encoders.append(
            IdentityEncoder("facenet", network, facenet.INPUT_SIZE, FACENET_TEMPLATE, (127.5,), 128, device, dtype)
        )
    return [*encoders, _load_dlib_encoder(device, dtype)]


def _select_fastest_dtype(device: torch.device) -> torch.dtype:
    """Return bfloat16 if `device` supports it natively, otherwise float32.

    float16 is not used because small gradients would underflow without loss scaling.
    """
    if device.type == "cuda":
        has_native_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        has_native_bfloat16 = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if has_native_bfloat16 else torch.float32


def infer_arcface_normalization(operator_types: list[str]) -> tuple[float, float]:
    """Return the input mean and standard deviation for a graph with the given `operator_types`.

    Some graphs, such as MXNet exports, normalize their input internally and get (0, 1).
    """
    leading_operators = takewhile(lambda operator_type: operator_type != "Conv", operator_types)
    return (0.0, 1.0) if "Sub" in leading_operators else (127.5, 127.5)


def _load_arcface_encoder(path: Path, device: torch.device, dtype: torch.dtype) -> IdentityEncoder:
    network = load_onnx(path, (3, _ARCFACE_SIZE, _ARCFACE_SIZE))
    mean, std = infer_arcface_normalization(network.operator_types)
    return IdentityEncoder("arcface", network, _ARCFACE_SIZE, ARCFACE_TEMPLATE, (mean,), std, device, dtype)


def _load_dlib_encoder(device: torch.device, dtype: torch.dtype) -> IdentityEncoder:
    network = dlib_resnet.load_dlib(dlib_resnet.find_dlib_weights())
    encoder = IdentityEncoder(
        "dlib", network, dlib_resnet.INPUT_SIZE, DLIB_TEMPLATE, dlib_resnet.MEAN_RGB, 256, device, dtype
    )
    # dlib was trained on Euclidean distances, which leave a common offset unconstrained. Estimate it from noise images.
    encoder.embedding_mean = encoder(_generate_noise_chips(encoder.size)).mean(0)
    return encoder


def _generate_noise_chips(size: int, chip_count: int = 32) -> Tensor:
    """Generate smooth, symmetric, skin-colored noise, which has a face's low-frequency statistics but no identity."""
    coarse_noise = torch.rand(chip_count, 1, 5, 5, generator=torch.Generator().manual_seed(0))
    shading = functional.interpolate(coarse_noise, size, mode="bicubic").clamp(0, 1)
    return (shading + shading.flip(-1)) / 2 * torch.tensor([1.0, 0.85, 0.75])[:, None, None]
