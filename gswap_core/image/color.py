"""The sRGB transfer function, between linear light and the encoded values that networks and losses use."""

from __future__ import annotations

from typing import Any

import numpy as np

# `Pixels` is a numpy array or a torch tensor. The conversions use only operators and `clip`, which both support.

LUMINANCE_WEIGHTS = (0.2126, 0.7152, 0.0722)


def srgb_to_linear[Pixels: Any](srgb: Pixels) -> Pixels:
    """Decode `srgb` to linear light. Values below 0 extend the linear segment, and values above 1 the power segment."""
    threshold = 0.04045
    power_segment = ((srgb.clip(min=threshold) + 0.055) / 1.055) ** 2.4 - ((threshold + 0.055) / 1.055) ** 2.4
    return srgb.clip(max=threshold) / 12.92 + power_segment


def linear_to_srgb[Pixels: Any](linear: Pixels) -> Pixels:
    """Encode `linear` as sRGB. This is the inverse of `srgb_to_linear`."""
    threshold = 0.04045 / 12.92
    power_segment = 1.055 * (linear.clip(min=threshold) ** (1 / 2.4) - threshold ** (1 / 2.4))
    return linear.clip(max=threshold) * 12.92 + power_segment


def linear_to_srgb8(linear: np.ndarray) -> np.ndarray:
    """Clip `linear` to [0, 1] and encode it as 8-bit sRGB."""
    return (linear_to_srgb(linear.clip(0, 1)) * 255 + 0.5).astype(np.uint8)
