"""Pixel conversion for output in a different file format than the plate's.

Conversion between integer formats keeps the code values, so log footage stays log. Float formats store premultiplied
linear values. Integer to float conversion decodes the plate's color space; float to integer conversion applies the sRGB
curve with no tone mapping.
"""

from __future__ import annotations

import numpy as np

from gswap_core.plate.color.color_space import SRGB
from gswap_core.plate.frame import Frame
from gswap_core.plate.raster import convert_bit_depth, replace_non_finite


def frame_to_linear_pixels(frame: Frame) -> np.ndarray:
    """Return the pixels of `frame` as float32 premultiplied RGB or RGBA in Linear Rec.709."""
    linear, alpha = frame.to_linear_pixels(), frame.to_stored_pixels()[..., 3:]
    if alpha.size == 0:
        return linear
    is_premultiplied, alpha = alpha.dtype == np.float32, replace_non_finite(convert_bit_depth(alpha, np.float32))
    return np.dstack([linear if is_premultiplied else linear * alpha, alpha])


def frame_to_srgb_pixels(frame: Frame, keep_alpha: bool = True) -> np.ndarray:
    """Return the pixels of a float `frame` as uint16 sRGB with straight alpha.

    If `keep_alpha` is false, the image is composited over black.
    """
    linear = frame_to_linear_pixels(frame)
    if linear.shape[2] == 3 or not keep_alpha:
        return convert_bit_depth(SRGB.encode(linear[..., :3]), np.uint16)
    alpha = linear[..., 3:]
    return convert_bit_depth(
        np.dstack([SRGB.encode(linear[..., :3] / np.where(alpha > 0, alpha, 1)), alpha]), np.uint16
    )
