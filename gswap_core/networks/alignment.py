"""Extraction of chips: the aligned square face crops that identity encoders take as input.

In both images and chips, the center of the top-left pixel is at (0.5, 0.5).
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from gswap_core.geometry.landmarks import CHIN, FOREHEAD
from gswap_core.image.color import linear_to_srgb
from gswap_core.image.filters import resize_image
from gswap_core.utils.tensors import get_constant_tensor

# Images are downscaled to about this face height in pixels, because `extract_chips` does not antialias.
_TARGET_FACE_HEIGHT = 130


@dataclass(frozen=True)
class AlignmentTemplate:
    """The target positions of facial keypoints in a chip."""

    landmark_pairs: tuple[tuple[int, int], ...]
    """Pairs of MediaPipe landmark indices, which may be equal. Each keypoint is the midpoint of one pair."""
    points: np.ndarray
    """Keypoint positions as fractions of the chip size, shape [N, 2]."""

    def estimate_alignment(self, landmarks: Tensor, size: int) -> Tensor:
        """Fit the least-squares similarity [..., 2, 3] from pixel `landmarks` [..., 478, 2] to a chip of `size`."""
        source_points = landmarks[..., get_constant_tensor(self.landmark_pairs, landmarks.device), :].mean(-2)
        target_points = get_constant_tensor(
            tuple(map(tuple, (self.points * size).tolist())), source_points.device, source_points.dtype
        )
        source_center, target_center = source_points.mean(-2), target_points.mean(-2)
        x, y = (source_points - source_center[..., None, :]).unbind(-1)
        u, v = (target_points - target_center).unbind(-1)
        squared_norm = (x * x + y * y).sum(-1)
        cosine, sine = (x * u + y * v).sum(-1) / squared_norm, (x * v - y * u).sum(-1) / squared_norm
        linear = torch.stack([cosine, -sine, sine, cosine], -1).unflatten(-1, (2, 2))
        return torch.cat([linear, target_center[:, None] - linear @ source_center[..., None]], -1)


# Each eye keypoint is the midpoint of the eye corners, because the irises move with the gaze.
_ARCFACE_LANDMARK_PAIRS = ((33, 133), (362, 263), (1, 4), (61, 61), (291, 291))
_INSIGHTFACE_PIXELS = [
    (38.2946, 51.6963),
    (73.5318, 51.5014),
    (56.0252, 71.7366),
    (41.5493, 92.3655),
    (70.7299, 92.2041),
]
ARCFACE_TEMPLATE = AlignmentTemplate(_ARCFACE_LANDMARK_PAIRS, (np.array(_INSIGHTFACE_PIXELS) + 0.5) / 112)

# FaceNet has no official template. This one approximates its training crops: brow-to-chin detector boxes with a small
# margin.
FACENET_TEMPLATE = AlignmentTemplate(_ARCFACE_LANDMARK_PAIRS, (ARCFACE_TEMPLATE.points - (0.5, 0.57)) * 0.95 + 0.5)

_DLIB_LANDMARK_PAIRS = ((263, 263), (362, 362), (33, 33), (133, 133), (2, 2))
_DLIB_POINTS = [(0.85957, 0.21350), (0.64606, 0.22897), (0.12058, 0.21373), (0.33409, 0.22906), (0.49011, 0.62780)]
DLIB_TEMPLATE = AlignmentTemplate(_DLIB_LANDMARK_PAIRS, (np.array(_DLIB_POINTS) + 0.25) / 1.5 + 0.5 / 150)


def downscale_face(image: Tensor, landmarks: Tensor) -> tuple[Tensor, Tensor]:
    """Downscale a square linear RGB `image` and its `landmarks` for `extract_chips`.

    Return the sRGB image [1, 3, S, S] and the scaled landmarks [1, 478, 2].
    """
    input_size, landmarks = len(image), landmarks[:, :2]
    face_height = float((landmarks[FOREHEAD] - landmarks[CHIN]).norm())
    output_size = min(input_size, round(input_size * _TARGET_FACE_HEIGHT / face_height))
    srgb_image = resize_image(linear_to_srgb(image.clamp(0, 1)), output_size, output_size)
    return srgb_image.permute(2, 0, 1)[None], landmarks[None] * output_size / input_size


def extract_chips(images: Tensor, chip_from_image: Tensor, size: int) -> Tensor:
    """Sample chips [B, C, size, size] bilinearly from `images` [B, C, H, W], with zeros outside the image.

    `chip_from_image` holds affine transforms [B, 2, 3]. The result is differentiable with respect to both inputs. There
    is no antialiasing, so first downscale any face that is more than twice the chip size.
    """
    chip_from_image = chip_from_image.to(images)
    pixel_centers = torch.arange(size, device=images.device, dtype=images.dtype) + 0.5
    chip_coordinates = torch.stack(torch.meshgrid(pixel_centers, pixel_centers, indexing="xy"), -1).flatten(0, 1)
    a, b, c, d = chip_from_image[..., :2].flatten(1).unbind(1)
    height, width = images.shape[-2:]
    # Compute the inverse transpose in closed form, because not all torch solvers can be captured in a CUDA graph.
    grid_from_chip = torch.stack([d / width, -c / height, -b / width, a / height], 1) * (2 / (a * d - b * c))[:, None]
    grid = (chip_coordinates - chip_from_image[:, None, :, 2]) @ grid_from_chip.unflatten(1, (2, 2)) - 1
    return functional.grid_sample(images, grid.unflatten(1, (size, size)), align_corners=False)
