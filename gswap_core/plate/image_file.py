"""The headers of an image file, and the geometry and color space that they specify."""

from __future__ import annotations

import math
from dataclasses import dataclass
from fractions import Fraction
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from gswap_core.image.roi import Roi
from gswap_core.plate import dpx, png
from gswap_core.plate.color.color_space import (
    LINEAR,
    SRGB,
    ColorSpace,
    get_builtin_color_space,
    get_color_space,
    is_known_color_space,
)
from gswap_core.plate.color.color_tags import CodePoints, find_nearest_color_space, select_color_space
from gswap_core.plate.geometry import Geometry, Orientation


@dataclass(frozen=True)
class ImageFile:
    """The headers of an image file, and the part and channels that contain the main image."""

    path: Path
    format: str
    specs: tuple[oiio.ImageSpec, ...]
    """Header of each part of the file."""
    part_index: int
    channel_indices: tuple[int, ...]
    """Indices of the gray, RGB or RGBA channels. For gray with alpha, the gray index is repeated three times."""
    chunks: tuple[png.Chunk, ...]
    """Color space and resolution chunks of a PNG file."""

    @property
    def spec(self) -> oiio.ImageSpec:
        return self.specs[self.part_index]

    @property
    def is_float(self) -> bool:
        return str(self.spec.format) in ("half", "float")

    @property
    def windows(self) -> tuple[Roi, Roi]:
        """Return the display window and the data window, which differ only for EXR."""
        spec = self.spec
        data_window = Roi.from_size(spec.x, spec.y, spec.width, spec.height)
        display_window = Roi.from_size(spec.full_x, spec.full_y, spec.full_width, spec.full_height)
        return display_window if self.format == "openexr" else data_window, data_window

    @property
    def has_only_main_image(self) -> bool:
        """Return whether the file has one part, no extra channels, and equal display and data windows."""
        display_window, data_window = self.windows
        return (
            len(self.specs) == 1
            and display_window == data_window
            and self.channel_indices == tuple(range(self.spec.nchannels))
        )

    @property
    def geometry(self) -> Geometry:
        display_window, _ = self.windows
        stored_aspect = self.spec.get_float_attribute("PixelAspectRatio", 1)
        pixel_aspect = (
            Fraction(stored_aspect).limit_denominator(1000)
            if math.isfinite(stored_aspect) and stored_aspect > 0.01
            else Fraction(1)
        )
        if self.format == "png":
            pixel_aspect = png.parse_pixel_aspect(self.chunks)
        orientation = Orientation.from_exif(self.spec.get_int_attribute("Orientation"))
        return Geometry(*display_window.size, orientation, pixel_aspect)

    @property
    def code_points(self) -> CodePoints:
        return CodePoints(*dict(self.chunks).get(b"cICP", b"")[:2])

    def resolve_color_space(self, color_space_override: str | None) -> ColorSpace:
        """Return the color space from `color_space_override`, the file's tags, the $OCIO rules or the default."""
        tagged_space, default_space = self.code_points.to_color_space(), LINEAR if self.is_float else SRGB
        if is_known_color_space(name := self.spec.get_string_attribute("colorInteropID")):
            tagged_space = get_color_space(name)
        elif self.is_float and np.size(chromaticities := self.spec.getattribute("chromaticities")) == 8:
            tagged_space = find_nearest_color_space(chromaticities)
        if self.spec.get_string_attribute("dpx:Transfer") in dpx.LOG_TRANSFERS and not self.is_float:
            default_space = get_builtin_color_space("ADX10")
        return select_color_space(color_space_override, tagged_space, self.path, default_space)
