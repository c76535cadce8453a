"""Dense optical flow between two analysis images."""

from __future__ import annotations

import cv2
import numpy as np

from gswap_core.image.filters import make_pixel_grid, sample_image
from gswap_core.occlusion.analysis_image import ANALYSIS_SIZE, blur_image

_PIXEL_CENTERS = make_pixel_grid(ANALYSIS_SIZE, ANALYSIS_SIZE).numpy()


def compute_optical_flow(brightness: np.ndarray, target_brightness: np.ndarray) -> np.ndarray:
    """Return the flow [ANALYSIS_SIZE, ANALYSIS_SIZE, 2] from `brightness` to `target_brightness`.

    Both images are high-pass filtered first, so the flow is insensitive to lighting.
    """
    source, target = (
        (128 + 160 * (plane - blur_image(plane, 6))).clip(0, 255).astype(np.uint8)
        for plane in (brightness, target_brightness)
    )
    solver = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    return solver.calc(source, target, np.zeros((ANALYSIS_SIZE, ANALYSIS_SIZE, 2), np.float32))


def warp_by_flow(image: np.ndarray, flow: np.ndarray) -> np.ndarray:
    """Sample `image` at each pixel center displaced by `flow` [ANALYSIS_SIZE, ANALYSIS_SIZE, 2]."""
    return sample_image(image, _PIXEL_CENTERS + flow, backend="opencv")
