"""Layout adapters for float32 NumPy images in planar layout, [H, W] or [C, H, W].

Cross-channel arithmetic is several times faster in this layout than in the [H, W, C] of `image.filters`.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from gswap_core.image.color import LUMINANCE_WEIGHTS
from gswap_core.image.filters import apply_gaussian_blur, inpaint_normalized, sample_image
from gswap_core.image.roi import Roi


class PlacedImage(NamedTuple):
    """A planar image positioned in a frame. Samples outside it replicate its border."""

    planes: np.ndarray
    """Pixel values, shape [C, H, W]."""
    left: float
    top: float
    pixel_size: float
    """Size of one pixel of `planes`, in frame pixels."""

    def sample_points(self, coordinates: np.ndarray) -> np.ndarray:
        """Return the values [C, h, w] sampled at the frame `coordinates` [2, h, w]."""
        origin = np.array([self.left, self.top], np.float32)[:, None, None]
        return sample_planes(self.planes, (coordinates - origin) * (1 / self.pixel_size))

    def downsample_roi(self, roi: Roi, height: int, width: int) -> np.ndarray:
        """Return the frame region `roi` resampled to shape [C, height, width], with antialiasing."""
        cell_size = roi.height / height / self.pixel_size
        # Variance of a tent filter over the cell, minus that of the pixel footprint and of `sample_points`.
        sigma = math.sqrt(max(cell_size**2 / 6 - 1 / 4, 0))
        blurred = self._replace(planes=blur_planes(self.planes, sigma))
        return blurred.sample_points(compute_cell_centers(roi, height, width))


def to_planar(image: np.ndarray) -> np.ndarray:
    """Convert `image` from interleaved layout [H, W, C] to planar layout [C, H, W]."""
    return np.ascontiguousarray(image.transpose(2, 0, 1))


def to_interleaved(planes: np.ndarray) -> np.ndarray:
    """Convert `planes` from planar layout [C, H, W] to interleaved layout [H, W, C]."""
    return np.stack(list(planes), 2)


def compute_cell_centers(roi: Roi, height: int, width: int) -> np.ndarray:
    """Return the x and y coordinates [2, height, width] of the cell centers of a regular grid over `roi`."""
    centers = np.empty((2, height, width), np.float32)
    y, x = (
        span.start + (np.arange(count) + 0.5) * ((span.stop - span.start) / count)
        for span, count in zip(roi, (height, width), strict=True)
    )
    centers[0], centers[1] = x.astype(np.float32), y.astype(np.float32)[:, None]
    return centers


def compute_planar_luminance(planes: np.ndarray) -> np.ndarray:
    """Return the luminance [H, W] of the linear RGB or RGBA `planes`."""
    red, green, blue = LUMINANCE_WEIGHTS
    return red * planes[0] + green * planes[1] + blue * planes[2]


def blur_planes(planes: np.ndarray, sigma: float) -> np.ndarray:
    """Blur each plane of `planes` with a Gaussian of `sigma` pixels."""
    if planes.ndim == 3:
        return np.stack([blur_planes(plane, sigma) for plane in planes])
    return apply_gaussian_blur(planes, sigma, backend="numba")


def sample_planes(planes: np.ndarray, coordinates: np.ndarray) -> np.ndarray:
    """Apply `sample_image` to `planes` [C, H, W] and the pixel `coordinates` [2, h, w]."""
    image, pixels = planes.transpose(1, 2, 0), coordinates.transpose(1, 2, 0)
    return to_planar(sample_image(image, pixels, backend="numba"))


def inpaint_planes(planes: np.ndarray, confidence: np.ndarray, sigma: float) -> np.ndarray:
    """Apply `inpaint_normalized` to `planes` [C, H, W] and `confidence` [H, W]."""
    inpainted = inpaint_normalized(_view_as_tensor(planes), _view_as_tensor(confidence[None]), sigma, backend="numba")
    return to_planar(inpainted.numpy())


def _view_as_tensor(planes: np.ndarray) -> Tensor:
    """Return `planes` [C, H, W] as a tensor [H, W, C] that shares its memory."""
    return torch.from_numpy(planes.transpose(1, 2, 0))
