"""Reader for artist-made roto, which is white or opaque where the plate must remain in front of the new face."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import repeat
from pathlib import Path

import cv2
import numpy as np

from gswap_core.errors import UserError
from gswap_core.plate.base import Plate
from gswap_core.plate.color.color_space import DATA
from gswap_core.plate.frame import Frame
from gswap_core.plate.geometry import Geometry
from gswap_core.plate.raster import RgbRaster, convert_bit_depth, replace_non_finite
from gswap_core.plate.readers.factory import open_plate


class Matte:
    """One frame of roto, with values in 0..1, in the coordinates of the plate's `Frame`."""

    def __init__(self, frame: Frame) -> None:
        self._frame = frame

    def read_region(self, left: int, top: int, width: int, height: int) -> np.ndarray:
        """Return a region of the matte as float32 [height, width]."""
        return self._frame.read_region(left, top, width, height)[..., 0]

    def sample_square(self, left: float, top: float, side_length: float, output_size: int) -> np.ndarray:
        """Resample a square region of the matte to float32 [output_size, output_size]."""
        return self._frame.sample_square(left, top, side_length, output_size)[..., 0]


class Holdout:
    """Roto from an image sequence, a video or a single image, aligned with the frames of a plate.

    It may have any resolution with the plate's aspect ratio.
    """

    def __init__(self, path: Path, plate: Plate, tracked_frame_numbers: range | None = None) -> None:
        """Open the roto at `path`. `tracked_frame_numbers` is the shot's range, if `plate` covers only part of it."""
        # Mattes are non-color data: an explicit color space bypasses the file's color tags and the $OCIO file rules.
        full_roto = open_plate(path, colorspace="sRGB")
        self.path, self.frame_numbers, self.files = path, plate.frame_numbers, full_roto.files
        self._is_static = len(full_roto.frame_numbers) == 1 and not full_roto.is_video
        self._roto = (
            full_roto
            if self._is_static
            else open_plate(path, _match_frame_range(full_roto, plate, tracked_frame_numbers), "sRGB")
        )
        self._size = plate.width, plate.height
        self._geometry = _match_geometry(self._roto, plate)

    def compute_fingerprint(self) -> str:
        return self._roto.compute_fingerprint()

    def read_mattes(self) -> Iterator[Matte]:
        """Return an iterator of one matte per frame of the plate."""
        mattes = map(self._frame_to_matte, self._roto.read_frames())
        return repeat(next(mattes), len(self.frame_numbers)) if self._is_static else mattes

    def _frame_to_matte(self, frame: Frame) -> Matte:
        values = np.ascontiguousarray(
            self._geometry.orientation.to_upright(_extract_coverage(frame.to_stored_pixels()))
        )
        interpolation = cv2.INTER_AREA if values.shape[1] > self._size[0] else cv2.INTER_LINEAR
        raster = RgbRaster(cv2.resize(values, self._size, interpolation=interpolation)[..., None])
        return Matte(Frame(frame.frame_number, raster, Geometry(*self._size), DATA))


def _extract_coverage(pixels: np.ndarray) -> np.ndarray:
    """Return the coverage in `pixels` as float32 [h, w].

    Roto tools store the shape in either the alpha or the color channels, and leave the others constant.
    """
    coverage = np.maximum.reduce(
        [replace_non_finite(pixels[..., channel]) for channel in range(min(pixels.shape[2], 3))]
    )
    if pixels.shape[2] == 4:
        alpha = replace_non_finite(pixels[..., 3])
        if np.ptp(alpha) > 0:
            coverage = alpha
        elif np.ptp(coverage) == 0:
            coverage = np.minimum(coverage, alpha)
    return convert_bit_depth(coverage, np.float32).clip(0, 1)


def _match_frame_range(roto: Plate, plate: Plate, tracked_frame_numbers: range | None) -> tuple[int, int]:
    """Return the inclusive range of `roto` frames that corresponds to the frames of `plate`.

    Two image sequences with overlapping ranges are matched by frame number. A video has no stored frame numbers, so it
    is matched by length first.
    """
    roto_range, clip_range, requested_range = roto.frame_numbers, plate.available_frame_numbers, plate.frame_numbers
    covers_requested_range = requested_range[0] in roto_range and requested_range[-1] in roto_range
    match_by_length = (
        plate.is_video or roto.is_video or roto_range[0] > clip_range[-1] or roto_range[-1] < clip_range[0]
    )
    equal_length_ranges = [
        span
        for span in (clip_range, tracked_frame_numbers or requested_range, requested_range)
        if len(span) == len(roto_range)
    ]
    if match_by_length and equal_length_ranges:
        frame_offset = roto_range[0] - equal_length_ranges[0][0]
    elif covers_requested_range:
        frame_offset = 0
    else:
        raise UserError(
            f"{roto.path}: the holdout's frames {roto_range[0]}-{roto_range[-1]} do not match the plate's "
            f"{requested_range[0]}-{requested_range[-1]}"
        )
    return requested_range[0] + frame_offset, requested_range[-1] + frame_offset


def _match_geometry(roto: Plate, plate: Plate) -> Geometry:
    """Return the geometry of `roto` if it matches the upright plate, or that of `plate` if it matches the raster."""

    def has_same_aspect_ratio(width: int, height: int, other_width: int, other_height: int) -> bool:
        return abs(width * other_height - height * other_width) <= max(width, height, other_width, other_height)

    roto_geometry, plate_geometry = roto.geometry, plate.geometry
    if has_same_aspect_ratio(*roto_geometry.upright_size, *plate_geometry.upright_size):
        return roto_geometry
    if has_same_aspect_ratio(
        roto_geometry.stored_width,
        roto_geometry.stored_height,
        plate_geometry.stored_width,
        plate_geometry.stored_height,
    ):
        return plate_geometry
    raise UserError(
        f"{roto.path}: the holdout is {roto.width}x{roto.height}, which does not match the aspect ratio of the plate's "
        f"{plate.width}x{plate.height}"
    )
