"""A video frame stored as Y'CbCr planes.

Only the requested regions are converted to RGB, and unmodified samples are passed to the encoder unchanged.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import av
import cv2
import numpy as np
from av.video.reformatter import ColorRange

from gswap_core.image.pixel_kernels import paste_yuv_kernel
from gswap_core.image.roi import Roi
from gswap_core.plate.raster import RasterPatch, apply_patches, downscale_image

# Luma weights of red and blue, indexed by ITU-T H.273 matrix code.
_LUMA_WEIGHTS = {1: (0.2126, 0.0722), 4: (0.30, 0.11), 7: (0.212, 0.087), 9: (0.2627, 0.0593), 10: (0.2627, 0.0593)}
# Luma weights for matrix codes 5 and 6, and FFmpeg's default for untagged video.
_BT601_LUMA_WEIGHTS = (0.299, 0.114)


class YuvRaster:
    is_gray = False

    def __init__(self, frame: av.VideoFrame) -> None:
        """Wrap `frame`, whose pixel format must be planar and little-endian."""
        self._frame = frame
        self._planes = _get_plane_views(frame)
        self._bit_depth = frame.format.components[0].bits
        self._chroma_block_size = get_chroma_block_size(frame.format)
        self._yuv_from_rgb = _build_yuv_from_rgb_matrix(
            frame.colorspace, self._bit_depth, frame.color_range == ColorRange.JPEG
        )

    def read_values(self, roi: Roi) -> np.ndarray:
        return cv2.transform(self._read_upsampled_yuv(roi).astype(np.float32), np.linalg.inv(self._yuv_from_rgb)[:3])

    def to_downscaled_rgb(self, width: int, height: int) -> np.ndarray:
        planes = [downscale_image(plane, width, height) for plane in self._planes[:3]]
        return self._convert_to_rgb(cv2.merge(planes), planes[0].dtype.type)

    def to_pixels(self, patches: Sequence[RasterPatch]) -> np.ndarray:
        roi, dtype = Roi.from_image(self._planes[0]), self._planes[0].dtype.type
        pixels = apply_patches(self._convert_to_rgb(self._read_upsampled_yuv(roi), dtype), patches)
        if len(self._planes) == 3:
            return pixels
        alpha = np.rint(self._planes[3] * (np.iinfo(dtype).max / (2**self._bit_depth - 1)))
        return np.dstack([pixels, alpha.astype(dtype)])

    def to_video_frame(self, patches: Sequence[RasterPatch]) -> av.VideoFrame:
        # Copy the frame, since the decoder still uses it as a reference for other frames.
        frame = av.VideoFrame(self._frame.width, self._frame.height, self._frame.format.name)
        frame.colorspace, frame.color_range = self._frame.colorspace, self._frame.color_range
        planes = _get_plane_views(frame)
        for plane, source_plane in zip(planes, self._planes, strict=True):
            plane[:] = source_plane
        for roi, values, mask in patches:
            yuv, max_code_value = cv2.transform(values, self._yuv_from_rgb[:3]), 2**self._bit_depth - 1
            paste_yuv_kernel(tuple(planes[:3]), self._chroma_block_size, max_code_value, yuv, mask, *roi.origin)
        return frame

    def _compute_chroma_rois(self, roi: Roi) -> tuple[Roi, Roi]:
        """Return the ROI of the chroma samples of `roi` padded by one sample, and the luma ROI that they cover."""
        block_height, block_width = self._chroma_block_size
        rows = slice(roi.top // block_height, math.ceil(roi.rows.stop / block_height))
        columns = slice(roi.left // block_width, math.ceil(roi.columns.stop / block_width))
        chroma_roi = Roi(rows, columns).pad(1).clip(Roi.from_image(self._planes[1]))
        left, top = chroma_roi.left * block_width, chroma_roi.top * block_height
        return chroma_roi, Roi.from_size(left, top, chroma_roi.width * block_width, chroma_roi.height * block_height)

    def _read_upsampled_yuv(self, roi: Roi) -> np.ndarray:
        chroma_roi, covered_roi = self._compute_chroma_rois(roi)
        block_height, block_width = self._chroma_block_size
        chroma = [
            cv2.resize(plane[chroma_roi], None, fx=block_width, fy=block_height, interpolation=cv2.INTER_LINEAR_EXACT)
            for plane in self._planes[1:3]
        ]
        return cv2.merge([self._planes[0][roi], *(plane[roi.to_local(covered_roi)] for plane in chroma)])

    def _convert_to_rgb(self, yuv: np.ndarray, dtype: type[np.integer]) -> np.ndarray:
        """Convert `yuv` to RGB of type `dtype`, which must be at least as wide as the type of `yuv`.

        OpenCV rounds and saturates the result to the type of its input.
        """
        matrix = np.linalg.inv(self._yuv_from_rgb)[:3] * np.iinfo(dtype).max
        return cv2.transform(yuv.astype(dtype, copy=False), matrix)


def get_chroma_block_size(pixel_format: av.VideoFormat) -> tuple[int, int]:
    """Return the number of pixel rows and columns that share one chroma sample."""
    return 4 // pixel_format.chroma_height(4), 4 // pixel_format.chroma_width(4)


def _get_plane_views(frame: av.VideoFrame) -> list[np.ndarray]:
    dtype = np.dtype(np.uint8 if frame.format.components[0].bits <= 8 else "<u2")
    return [
        np.ndarray((plane.height, plane.width), dtype, memoryview(plane), strides=(plane.line_size, dtype.itemsize))
        for plane in frame.planes
    ]


def _build_yuv_from_rgb_matrix(matrix_code: int, bit_depth: int, is_full_range: bool) -> np.ndarray:
    """Return the 4 x 4 affine matrix from display RGB in 0..1 to Y'CbCr code values."""
    red_weight, blue_weight = _LUMA_WEIGHTS.get(matrix_code, _BT601_LUMA_WEIGHTS)
    luma_weights = np.array([red_weight, 1 - red_weight - blue_weight, blue_weight])
    bit_depth_scale = 2 ** (bit_depth - 8)
    luma_range, chroma_range, black_level = (
        (2**bit_depth - 1, 2**bit_depth - 1, 0)
        if is_full_range
        else (219 * bit_depth_scale, 224 * bit_depth_scale, 16 * bit_depth_scale)
    )
    return np.array(
        [
            [*luma_weights * luma_range, black_level],
            [*((0, 0, 1) - luma_weights) / (2 - 2 * blue_weight) * chroma_range, 128 * bit_depth_scale],
            [*((1, 0, 0) - luma_weights) / (2 - 2 * red_weight) * chroma_range, 128 * bit_depth_scale],
            [0, 0, 0, 1],
        ]
    )
