"""Morphology, connected components and distance transforms of NumPy images. Masks are bool [H, W]."""

from __future__ import annotations

import cv2
import numpy as np


def compute_distance_transform(mask: np.ndarray) -> np.ndarray:
    """Return the distance in pixels from each pixel to the nearest pixel of `mask`, or the float32 maximum if none."""
    return cv2.distanceTransform((~mask).view(np.uint8), cv2.DIST_L2, 5)


def dilate_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Dilate `mask` with a disk of `radius` pixels."""
    disk = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (2 * radius + 1,) * 2)
    return cv2.dilate(mask.view(np.uint8), disk).view(bool)


def erode_mask(mask: np.ndarray, radius: int) -> np.ndarray:
    """Erode `mask` with a disk of `radius` pixels."""
    return ~dilate_mask(~mask, radius)


def dilate_image(image: np.ndarray, radius: int) -> np.ndarray:
    """Return the maximum of each channel of `image` in a square window of side 2 * `radius` + 1."""
    return cv2.dilate(image, np.ones((2 * radius + 1,) * 2, np.uint8))


def erode_image(image: np.ndarray, radius: int) -> np.ndarray:
    """Return the minimum of each channel of `image` in a square window of side 2 * `radius` + 1."""
    return cv2.erode(image, np.ones((2 * radius + 1,) * 2, np.uint8))


def fill_holes(mask: np.ndarray) -> np.ndarray:
    """Return `mask` with every background region filled that is not connected to the image border."""
    padded = np.pad(mask.view(np.uint8), 1)
    cv2.floodFill(padded, None, (0, 0), (2,))  # type: ignore[call-overload]
    return padded[1:-1, 1:-1] != 2


def fill_small_holes(mask: np.ndarray, fillable_mask: np.ndarray, area_limit: int) -> np.ndarray:
    """Return `mask` with each hole filled that has fewer than `area_limit` pixels, most of them in `fillable_mask`."""
    _, labels, stats, _ = cv2.connectedComponentsWithStats((~mask).view(np.uint8), connectivity=4)
    areas = stats[:, cv2.CC_STAT_AREA]
    should_fill = (areas < area_limit) & (np.bincount(labels[fillable_mask], minlength=len(areas)) > areas / 2)
    return mask | should_fill.take(labels.astype(int))


def find_connected_components(mask: np.ndarray, min_area: int) -> list[np.ndarray]:
    """Return one mask for each connected component of `mask` with at least `min_area` pixels."""
    label_count, labels, stats, _ = cv2.connectedComponentsWithStats(mask.view(np.uint8))
    return [labels == label for label in range(1, label_count) if stats[label, cv2.CC_STAT_AREA] >= min_area]
