"""The size of the images that occlusion detection analyzes, and fast NumPy arithmetic on them."""

from __future__ import annotations

import cv2
import numpy as np

from gswap_core.image.filters import apply_gaussian_blur

# Side of the head crop in pixels. Lengths in occlusion detection are in these pixels, about 1.6 mm each.
ANALYSIS_SIZE = 256


def blur_image(image: np.ndarray, sigma: float) -> np.ndarray:
    """Convert the image or mask `image` to float32, and blur it with the backend that the detector is tuned for."""
    return apply_gaussian_blur(image.astype(np.float32, copy=False), sigma, backend="opencv")


def compute_local_mean(image: np.ndarray, weights: np.ndarray, sigma: float, epsilon: float = 1e-4) -> np.ndarray:
    """Return the local mean of `image` under `weights`, in a Gaussian window of `sigma` pixels.

    The result tends to 0 where the local mean of `weights` is below `epsilon`.
    """
    weight_sum = blur_image(weights, sigma) + epsilon
    if image.ndim == 3:
        weights, weight_sum = (repeat_channels(plane, image.shape[2]) for plane in (weights, weight_sum))
    return blur_image(image * weights, sigma) / weight_sum


def repeat_channels(plane: np.ndarray, channel_count: int = 3) -> np.ndarray:
    """Return `plane` [H, W] repeated to shape [H, W, channel_count].

    NumPy broadcasting along such a short axis is ten times slower than arithmetic on arrays of equal shape.
    """
    return cv2.merge([plane.astype(np.float32, copy=False)] * channel_count)


def repeat_columns(color: np.ndarray, width: int = ANALYSIS_SIZE) -> np.ndarray:
    """Return `color` [3] repeated to shape [width, 3], which avoids slow broadcasting as in `repeat_channels`."""
    return np.tile(color, (width, 1))


def compute_squared_norm(vectors: np.ndarray) -> np.ndarray:
    """Return the squared Euclidean norm [H, W] of `vectors` [H, W, 3]."""
    return cv2.transform(np.square(vectors), np.ones((1, 3)))
