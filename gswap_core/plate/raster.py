"""Immutable rasters, which hold an image in the representation that its file stores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Protocol

import av
import cv2
import numpy as np

from gswap_core.image.roi import Roi

MAX_FLOAT16 = 65504.0


class RasterPatch(NamedTuple):
    """Replacement pixels for a region of a raster."""

    roi: Roi
    values: np.ndarray
    """Float32 RGB values on the scale of `Raster.read_values`, shape [h, w, 3]."""
    mask: np.ndarray
    """Boolean mask of the pixels to replace, shape [h, w]."""


class Raster(Protocol):
    @property
    def is_gray(self) -> bool:
        """Return whether the raster is grayscale, in which case new pixels must be grayscale too."""

    def read_values(self, roi: Roi) -> np.ndarray:
        """Return `roi` as float32 RGB [h, w, 3], with an integer file's black level at 0 and its white level at 1."""

    def to_downscaled_rgb(self, width: int, height: int) -> np.ndarray:
        """Return the whole image as RGB resized to `width` x `height`, as uint8, uint16 or float32."""

    def to_pixels(self, patches: Sequence[RasterPatch]) -> np.ndarray:
        """Return the whole image with `patches` applied, for an image writer.

        The result is gray, RGB or RGBA, shape [h, w, 1 | 3 | 4], as uint8, uint16 or float32.
        """

    def to_video_frame(self, patches: Sequence[RasterPatch]) -> av.VideoFrame:
        """Return the whole image with `patches` applied, in the raster's color model, for a video encoder."""


@dataclass(frozen=True)
class RgbRaster:
    stored_pixels: np.ndarray
    """Gray, RGB or RGBA pixels as uint8, uint16 or float32, shape [h, w, 1 | 3 | 4]."""
    is_gray: bool = False

    def read_values(self, roi: Roi) -> np.ndarray:
        return convert_bit_depth(to_rgb(self.stored_pixels[roi]), np.float32)

    def to_downscaled_rgb(self, width: int, height: int) -> np.ndarray:
        return replace_non_finite(to_rgb(np.atleast_3d(downscale_image(self.stored_pixels, width, height))))

    def to_pixels(self, patches: Sequence[RasterPatch]) -> np.ndarray:
        return apply_patches(self.stored_pixels.copy(), patches)

    def to_video_frame(self, patches: Sequence[RasterPatch]) -> av.VideoFrame:
        return pixels_to_video_frame(self.to_pixels(patches))


def pixels_to_video_frame(pixels: np.ndarray) -> av.VideoFrame:
    """Convert uint8 or uint16 gray, RGB or RGBA `pixels` to a packed RGB or RGBA video frame."""
    if pixels.shape[2] == 1:
        pixels = to_rgb(pixels)
    pixel_format = get_rgb_pixel_format(is_high_bit_depth=pixels.itemsize > 1, has_alpha=pixels.shape[2] == 4)
    return av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), pixel_format)


def get_rgb_pixel_format(is_high_bit_depth: bool, has_alpha: bool) -> str:
    """Return the name of FFmpeg's packed RGB pixel format with 8 or 16 bits per channel and optional alpha."""
    if is_high_bit_depth:
        return "rgba64le" if has_alpha else "rgb48le"
    return "rgba" if has_alpha else "rgb24"


def apply_patches(pixels: np.ndarray, patches: Sequence[RasterPatch]) -> np.ndarray:
    """Write `patches` into the color channels of `pixels` in place, leaving alpha unchanged."""
    for patch in patches:
        values = convert_bit_depth(patch.values[..., : pixels.shape[2]], pixels.dtype.type)
        np.copyto(pixels[patch.roi][..., :3], values, where=patch.mask[..., None])
    return pixels


def convert_bit_depth(pixels: np.ndarray, dtype: type[np.generic]) -> np.ndarray:
    """Convert `pixels` to `dtype` (uint8, uint16 or float32). White is the maximum of an integer type, or 1.0."""
    if pixels.dtype == dtype:
        return pixels
    values = pixels * np.float32(_get_white_level(dtype) / _get_white_level(pixels.dtype.type))
    if dtype == np.float32:
        return values
    return np.rint(replace_non_finite(values).clip(0, _get_white_level(dtype))).astype(dtype)


def replace_non_finite(pixels: np.ndarray) -> np.ndarray:
    """Replace NaN and infinite values, which are common in renders and which any filter would propagate."""
    if pixels.dtype.kind != "f" or np.isfinite(pixels).all():
        return pixels
    return np.nan_to_num(pixels, posinf=MAX_FLOAT16, neginf=0)


def downscale_image(image: np.ndarray, width: int, height: int) -> np.ndarray:
    # OpenCV's area interpolation is several times faster at a ratio of 2 than at other ratios.
    while image.shape[1] >= 2 * width and image.shape[0] >= 2 * height:
        image = cv2.resize(image, (image.shape[1] // 2, image.shape[0] // 2), interpolation=cv2.INTER_AREA)
    # An anamorphic image is upscaled along one axis, where area interpolation would duplicate pixels.
    is_upscaling = width > image.shape[1] or height > image.shape[0]
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_LINEAR if is_upscaling else cv2.INTER_AREA)


def to_rgb(pixels: np.ndarray) -> np.ndarray:
    if pixels.shape[2] == 3:
        return pixels
    return cv2.cvtColor(pixels, cv2.COLOR_GRAY2RGB if pixels.shape[2] == 1 else cv2.COLOR_RGBA2RGB)


def _get_white_level(dtype: type[np.generic]) -> int:
    return 1 if dtype == np.float32 else 256 ** np.dtype(dtype).itemsize - 1
