"""Integer rectangles."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np


class Roi(NamedTuple):
    """A rectangular region of interest. It is a tuple of slices, so `image[roi]` selects its pixels.

    Coordinates may be negative, but such a ROI must be clipped or translated before it is used as an index.
    """

    rows: slice
    columns: slice

    @staticmethod
    def from_size(left: int, top: int, width: int, height: int) -> Roi:
        return Roi(slice(top, top + height), slice(left, left + width))

    @staticmethod
    def from_corners(left: int, top: int, right: int, bottom: int) -> Roi:
        """Return the ROI from (`left`, `top`), inclusive, to (`right`, `bottom`), exclusive."""
        return Roi(slice(top, bottom), slice(left, right))

    @staticmethod
    def from_image(image: np.ndarray) -> Roi:
        """Return the ROI that covers all of `image` [H, W, ...]."""
        return Roi.from_size(0, 0, image.shape[1], image.shape[0])

    @staticmethod
    def from_mask(mask: np.ndarray, margin: int = 0) -> Roi:
        """Return the bounding box of `mask` [H, W], padded by `margin` and clipped to the image.

        `mask` must have at least one true pixel.
        """
        rows, columns = (np.flatnonzero(mask.any(axis)).tolist() for axis in (1, 0))
        bounding_box = Roi.from_corners(columns[0], rows[0], columns[-1] + 1, rows[-1] + 1)
        return bounding_box.pad(margin).clip(Roi.from_image(mask))

    @staticmethod
    def from_union(rois: Iterable[Roi]) -> Roi:
        """Return the smallest ROI that contains all `rois`."""
        axes = zip(*rois, strict=True)
        return Roi(*(slice(min(span.start for span in spans), max(span.stop for span in spans)) for spans in axes))

    @property
    def left(self) -> int:
        return self.columns.start

    @property
    def top(self) -> int:
        return self.rows.start

    @property
    def width(self) -> int:
        return self.columns.stop - self.columns.start

    @property
    def height(self) -> int:
        return self.rows.stop - self.rows.start

    @property
    def origin(self) -> tuple[int, int]:
        """Return the left and top coordinates."""
        return self.left, self.top

    @property
    def size(self) -> tuple[int, int]:
        """Return the width and height, in OpenCV's order."""
        return self.width, self.height

    @property
    def shape(self) -> tuple[int, int]:
        """Return the height and width, in NumPy's order."""
        return self.height, self.width

    def pad(self, margin: int) -> Roi:
        """Return the ROI extended by `margin` pixels on each side."""
        return Roi(*(slice(span.start - margin, span.stop + margin) for span in self))

    def clip(self, bounds: Roi) -> Roi:
        """Clamp each edge to `bounds`. The result has a width or height of 0 if the ROI is outside `bounds`."""
        return Roi(_clip_span(self.rows, bounds.rows), _clip_span(self.columns, bounds.columns))

    def intersect(self, other: Roi) -> Roi | None:
        """Return the intersection with `other`, or None if it is empty."""
        intersection = self.clip(other)
        return intersection if min(intersection.size) > 0 else None

    def to_local(self, parent: Roi) -> Roi:
        """Return the ROI relative to the origin of `parent`, for indexing an array that covers only `parent`."""
        return Roi.from_size(self.left - parent.left, self.top - parent.top, *self.size)

    def to_global(self, parent: Roi) -> Roi:
        """Convert the ROI from coordinates relative to `parent` to global coordinates; the inverse of `to_local`."""
        return Roi.from_size(self.left + parent.left, self.top + parent.top, *self.size)


def _clip_span(span: slice, bounds: slice) -> slice:
    return slice(min(max(span.start, bounds.start), bounds.stop), min(max(span.stop, bounds.start), bounds.stop))
