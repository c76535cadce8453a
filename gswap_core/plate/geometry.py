"""Geometry of a stored raster: its 90-degree rotation, mirroring and pixel aspect ratio."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from gswap_core.image.roi import Roi
from gswap_core.plate.resample import compute_filter_taps, resample_image


class Orientation(NamedTuple):
    """The transform from a stored image to the upright image: an optional transpose followed by mirroring."""

    transposed: bool = False
    mirrored_x: bool = False
    mirrored_y: bool = False

    @staticmethod
    def from_exif(code: object) -> Orientation:
        return next((orientation for orientation, exif_code in _EXIF_CODES.items() if exif_code == code), Orientation())

    @staticmethod
    def from_display_matrix(matrix: Sequence[int]) -> Orientation:
        """Return the orientation nearest to FFmpeg's 3 x 3 display `matrix`, which multiplies row vectors."""
        x_to_x, x_to_y, _, y_to_x, y_to_y = matrix[:5]
        if abs(x_to_y) > abs(x_to_x):
            return Orientation(True, y_to_x < 0, x_to_y < 0)
        return Orientation(False, x_to_x < 0, y_to_y < 0)

    def to_exif(self) -> int:
        return _EXIF_CODES[self]

    def to_display_matrix(self) -> list[int]:
        x, y = (sign << 16 for sign in self.get_axis_signs())
        return ([0, y, 0, x, 0] if self.transposed else [x, 0, 0, 0, y]) + [0, 0, 0, 1 << 30]

    def to_upright(self, stored_image: np.ndarray) -> np.ndarray:
        x, y = self.get_axis_signs()
        return (stored_image.swapaxes(0, 1) if self.transposed else stored_image)[::y, ::x]

    def to_stored(self, upright_image: np.ndarray) -> np.ndarray:
        x, y = self.get_axis_signs()
        return upright_image[::y, ::x].swapaxes(0, 1) if self.transposed else upright_image[::y, ::x]

    def orient_size(self, width: int, height: int) -> tuple[int, int]:
        """Return `width` and `height`, swapped if the orientation is transposed."""
        return (height, width) if self.transposed else (width, height)

    def get_axis_signs(self) -> tuple[int, int]:
        return -1 if self.mirrored_x else 1, -1 if self.mirrored_y else 1


_EXIF_CODES = {
    Orientation(): 1,
    Orientation(mirrored_x=True): 2,
    Orientation(mirrored_x=True, mirrored_y=True): 3,
    Orientation(mirrored_y=True): 4,
    Orientation(transposed=True): 5,
    Orientation(transposed=True, mirrored_x=True): 6,
    Orientation(transposed=True, mirrored_x=True, mirrored_y=True): 7,
    Orientation(transposed=True, mirrored_y=True): 8,
}


@dataclass(frozen=True)
class Geometry:
    """The stored size, orientation and pixel aspect ratio of a raster."""

    stored_width: int
    stored_height: int
    orientation: Orientation = Orientation()  # noqa: RUF009 (a tuple, so immutable)
    pixel_aspect: Fraction = Fraction(1)
    """Ratio of a stored pixel's width to its height."""

    @property
    def oriented_size(self) -> tuple[int, int]:
        """Return the width and height after applying the orientation, without pixel aspect correction."""
        return self.orientation.orient_size(self.stored_width, self.stored_height)

    @property
    def upright_size(self) -> tuple[int, int]:
        """Return the upright width and height in square pixels. Only upscaling is used, so that no detail is lost."""
        width, height, aspect = self.stored_width, self.stored_height, self.pixel_aspect
        return self.orientation.orient_size(max(round(width * aspect), width), max(round(height / aspect), height))

    @property
    def scale(self) -> tuple[float, float]:
        """Return the number of stored pixels per upright pixel, along the upright x and y axes."""
        (width, height), (upright_width, upright_height) = self.oriented_size, self.upright_size
        return width / upright_width, height / upright_height

    def to_stored_region(
        self, left: int, top: int, values: np.ndarray, interpolate: bool = False
    ) -> tuple[Roi, np.ndarray] | None:
        """Map the upright region `values` [h, w, c] at (`left`, `top`) to a ROI of the stored raster and its values.

        Return None if the region is outside the image. Non-square pixels use nearest-neighbor sampling, or cubic
        filtering if `interpolate` is true.
        """
        region_roi = Roi.from_size(left, top, values.shape[1], values.shape[0])
        roi = region_roi.intersect(Roi.from_size(0, 0, *self.upright_size))
        if roi is None:
            return None
        values = values[roi.to_local(region_roi)]
        if self.scale != (1, 1):
            spans, nearest_indices, axis_taps = [], [], []
            for span, scale in zip(roi, self.scale[::-1], strict=True):
                first, stop = (int(np.ceil(edge * scale - 0.5)) for edge in (span.start, span.stop))
                if first == stop:
                    return None
                length = span.stop - span.start
                spans.append(slice(first, stop))
                nearest_indices.append(
                    ((np.arange(first, stop) + 0.5) / scale - span.start).astype(int).clip(0, length - 1)
                )
                axis_taps.append(compute_filter_taps(first / scale - span.start, 1 / scale, stop - first, length))
            rows, columns = axis_taps
            roi = Roi(*spans)
            values = (
                resample_image(values[rows.span, columns.span], rows, columns)
                if interpolate
                else values[np.ix_(*nearest_indices)]
            )
        return self.to_stored_roi(roi), np.ascontiguousarray(self.orientation.to_stored(values))

    def to_stored_displacements(self, displacements: np.ndarray) -> np.ndarray:
        """Convert `displacements` [..., 2] from upright pixels to pixels of the stored raster."""
        oriented_displacements = displacements * self.scale * self.orientation.get_axis_signs()
        return oriented_displacements[..., ::-1] if self.orientation.transposed else oriented_displacements

    def to_stored_roi(self, oriented_roi: Roi) -> Roi:
        """Convert `oriented_roi` from the oriented image's coordinates to the stored raster's coordinates."""
        (rows, columns), (width, height) = oriented_roi, self.oriented_size
        if self.orientation.mirrored_x:
            columns = slice(width - columns.stop, width - columns.start)
        if self.orientation.mirrored_y:
            rows = slice(height - rows.stop, height - rows.start)
        return Roi(columns, rows) if self.orientation.transposed else Roi(rows, columns)
