"""One frame of a plate, accessed in upright orientation, square pixels and linear working values."""

from __future__ import annotations

from typing import NamedTuple

import av
import cv2
import numpy as np

from gswap_core.image.color import LUMINANCE_WEIGHTS, linear_to_srgb8
from gswap_core.image.pixel_kernels import blend_layer_kernel, copy_clamped_kernel
from gswap_core.image.roi import Roi
from gswap_core.plate.color.color_space import SRGB, ColorSpace
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.image_file import ImageFile
from gswap_core.plate.passes import Passes
from gswap_core.plate.raster import Raster, RasterPatch, RgbRaster, convert_bit_depth, replace_non_finite
from gswap_core.plate.resample import compute_filter_taps, resample_image


class PendingLayer(NamedTuple):
    """A layer that was blended into a frame and is not yet encoded into the stored raster."""

    roi: Roi
    """Region of the layer in the stored raster."""
    linear: np.ndarray
    """Linear RGB values, not premultiplied, shape [h, w, 3]."""
    matte: np.ndarray
    """Opacity of the layer, shape [h, w]."""


class Frame:
    """A frame of a plate with its pending layers. Every read includes the layers blended so far.

    Coordinates are upright pixels, with pixel centers at +0.5. Regions are read and blended in working values: linear,
    with sRGB primaries, and in 0..1 for a standard dynamic range plate. Working values of a linear, log or HDR plate
    slightly exceed 1 in highlights, and are negative for colors outside the sRGB gamut.
    """

    def __init__(
        self,
        frame_number: int,
        raster: Raster,
        geometry: Geometry,
        color_space: ColorSpace = SRGB,
        source_file: ImageFile | None = None,
    ) -> None:
        self.frame_number = frame_number
        self.color_space = color_space
        self.source_file = source_file
        """Source image file, if the frame is part of an image sequence."""
        self.passes: Passes | None = None
        """Pass data for a passes output, set by the caller that blends the face."""
        self.pending_layers: list[PendingLayer] = []
        """Layers that are encoded only on output, so that PNG output avoids the source video's chroma subsampling."""
        self._raster = raster
        self._geometry = geometry
        self._last_decoded: tuple[Roi, np.ndarray] | None = None
        self._patches: list[RasterPatch] | None = None

    def make_proxy(self, max_side_length: int) -> np.ndarray:
        """Return the whole frame as uint8 display RGB, downscaled to at most `max_side_length` and never upscaled."""
        size, orientation = self._geometry.upright_size, self._geometry.orientation
        width, height = (max(round(side * min(max_side_length / max(size), 1)), 1) for side in size)
        raster = RgbRaster(self.to_stored_pixels()) if self.pending_layers else self._raster
        downscaled = raster.to_downscaled_rgb(*orientation.orient_size(width, height))
        if self.color_space is not SRGB:
            downscaled = linear_to_srgb8(
                self.color_space.compress_highlights(self.color_space.decode(convert_bit_depth(downscaled, np.float32)))
            )
        return np.ascontiguousarray(orientation.to_upright(convert_bit_depth(downscaled, np.uint8)))

    def read_region(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Return a region as float32 linear RGB [height, width, 3], replicating edge pixels outside the image."""
        if self._geometry.scale != (1, 1):
            return self._resample_region(left, top, 1, width, height)
        image_width, image_height = self._geometry.upright_size
        rows, top_padding, bottom_padding = _clamp_span(top, height, image_height)
        columns, left_padding, right_padding = _clamp_span(left, width, image_width)
        cropped = self._read_working_values(Roi(rows, columns))
        borders = top_padding, bottom_padding, left_padding, right_padding
        return cv2.copyMakeBorder(cropped, *borders, cv2.BORDER_REPLICATE) if any(borders) else cropped

    def sample_square(self, left: float, top: float, side_length: float, output_size: int) -> np.ndarray:
        """Resample a square region with anti-aliasing, replicating edge pixels outside the image.

        The result is float32 linear RGB, shape [output_size, output_size, 3].
        """
        return self._resample_region(left, top, side_length / output_size, output_size, output_size)

    def paste_region(self, left: int, top: int, image: np.ndarray, mask: np.ndarray) -> None:
        """Replace the pixels that `mask` [h, w] selects with `image` [h, w, 3], ignoring those outside the frame."""
        self.blend_region(left, top, image, mask.astype(bool))

    def blend_region(self, left: int, top: int, image: np.ndarray, matte: np.ndarray) -> None:
        """Blend `image` [h, w, 3], which is not premultiplied, over the plate by `matte` [h, w], in linear space.

        Where `matte` is 0, the plate's values are unchanged. `image` is clamped to the linear range 0..1, or to the
        plate's value range in the region if that is wider.
        """
        image, matte = (np.ascontiguousarray(values, np.float32) for values in (image, matte))
        if image.shape != (*matte.shape, 3):
            raise ValueError(f"image has shape {image.shape}, which does not match matte shape {matte.shape}")
        min_value, max_value, background = 0, self.color_space.compress_highlights(np.ones(1, np.float32))[0], None
        # An sRGB plate's values never exceed 0..1, and only resampling reads pixels where `matte` is 0.
        if self.color_space is not SRGB or self._geometry.scale != (1, 1):
            background = self.read_region(left, top, *matte.shape[::-1])
            min_value, max_value = min(background.min(), min_value), max(background.max(), max_value)
        # `expand_highlights` is exponential, so without clamping a slight overshoot would produce an extreme outlier.
        clamped_image = np.zeros_like(image) if background is None else background
        if not copy_clamped_kernel(clamped_image, image, matte, np.float32(min_value), np.float32(max_value)):
            raise ValueError(f"image or matte contains NaN in frame {self.frame_number}")
        stored_region = self._geometry.to_stored_region(left, top, clamped_image, interpolate=True)
        stored_matte = self._geometry.to_stored_region(left, top, matte[..., None])
        if stored_region is None or stored_matte is None:
            return
        linear = self.color_space.expand_highlights(stored_region[1])
        if self._raster.is_gray:
            linear = cv2.transform(linear, np.array([LUMINANCE_WEIGHTS] * 3))
        self.pending_layers.append(PendingLayer(stored_region[0], linear, stored_matte[1][..., 0].clip(0, 1)))
        self._patches = None

    def flatten_layers(self) -> list[RasterPatch]:
        """Return the pending layers as patches of stored values.

        The result is cached for the writer, so any thread may compute it in advance.
        """
        if self._patches is None:
            self._patches = (
                [self._make_patch(Roi.from_union(layer.roi for layer in self.pending_layers))]
                if self.pending_layers
                else []
            )
        return self._patches

    def to_stored_pixels(self) -> np.ndarray:
        """Return the stored raster with the layers applied, for an image writer.

        The result is gray, RGB or RGBA, shape [h, w, 1 | 3 | 4], as uint8, uint16 or float32.
        """
        return self._raster.to_pixels(self.flatten_layers())

    def to_video_frame(self) -> av.VideoFrame:
        """Return the stored raster with the layers applied, in the plate's color model, for a video encoder."""
        return self._raster.to_video_frame(self.flatten_layers())

    def to_linear_pixels(self) -> np.ndarray:
        """Return the stored raster with the layers applied, as float32 linear RGB [h, w, 3] without quantization."""
        return self._read_linear(Roi.from_size(0, 0, self._geometry.stored_width, self._geometry.stored_height))

    def merge_layers(self, roi: Roi) -> tuple[np.ndarray, np.ndarray]:
        """Merge the layers in the stored raster's `roi` into premultiplied linear RGB [h, w, 3] and alpha [h, w, 1]."""
        linear, alpha = np.zeros((*roi.shape, 3), np.float32), np.zeros(roi.shape, np.float32)
        self._blend_layers(linear, roi)
        for layer in self.pending_layers:
            if intersection := roi.intersect(layer.roi):
                matte, target_roi = layer.matte[intersection.to_local(layer.roi)], intersection.to_local(roi)
                alpha[target_roi] = matte + alpha[target_roi] * (1 - matte)
        return linear, alpha[..., None]

    def _blend_layers(self, background: np.ndarray, roi: Roi) -> None:
        for layer in self.pending_layers:
            blend_layer_kernel(background, layer.linear, layer.matte, *layer.roi.to_local(roi).origin)

    def _make_patch(self, roi: Roi) -> RasterPatch:
        values = self.color_space.encode(self._read_linear(roi))
        mask = np.zeros(values.shape[:2], bool)
        for layer in self.pending_layers:
            mask[layer.roi.to_local(roi)] |= layer.matte > 0
        return RasterPatch(roi, values, mask)

    def _read_linear(self, roi: Roi) -> np.ndarray:
        """Return the linear values in `roi` with the layers applied. The caller must not modify the result."""
        linear = self._decode_roi(roi)
        if self.pending_layers:
            self._blend_layers(linear := linear.copy(), roi)
        return linear

    def _decode_roi(self, roi: Roi) -> np.ndarray:
        """Return the plate's linear values in `roi`, without the layers.

        The last decoded region is cached, since a blend usually targets the region that was just read.
        """
        cache_entry = self._last_decoded
        if cache_entry is None or roi.intersect(cache_entry[0]) != roi:
            linear = self.color_space.decode(replace_non_finite(self._raster.read_values(roi)))
            self._last_decoded = cache_entry = roi, linear
        return cache_entry[1][roi.to_local(cache_entry[0])]

    def _read_working_values(self, oriented_roi: Roi) -> np.ndarray:
        linear = self._read_linear(self._geometry.to_stored_roi(oriented_roi))
        working_values = self.color_space.compress_highlights(linear)
        upright = self._geometry.orientation.to_upright(working_values)
        return upright.copy() if working_values is linear else np.ascontiguousarray(upright)

    def _resample_region(self, left: float, top: float, step: float, width: int, height: int) -> np.ndarray:
        (scale_x, scale_y), (oriented_width, oriented_height) = self._geometry.scale, self._geometry.oriented_size
        row_taps = compute_filter_taps(top * scale_y, step * scale_y, height, oriented_height)
        column_taps = compute_filter_taps(left * scale_x, step * scale_x, width, oriented_width)
        return resample_image(self._read_working_values(Roi(row_taps.span, column_taps.span)), row_taps, column_taps)


def _clamp_span(start: int, count: int, axis_length: int) -> tuple[slice, int, int]:
    """Clamp the span of `count` pixels from `start` to an axis of `axis_length` pixels.

    Return the clamped slice and the number of times to replicate its first and its last pixel.
    """
    first, last = (min(max(index, 0), axis_length - 1) for index in (start, start + count - 1))
    total_padding = count - (last + 1 - first)
    leading_padding = min(max(first - start, 0), total_padding)
    return slice(first, last + 1), leading_padding, total_padding - leading_padding
