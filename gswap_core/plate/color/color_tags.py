"""Color space detection from a file's color tags and the $OCIO file rules."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.plate.color.color_space import (
    LINEAR,
    SRGB,
    ColorSpace,
    get_builtin_color_space,
    get_color_space,
    match_file_rules,
)

_D65, _ACES_WHITE = (0.3127, 0.3290), (0.32168, 0.33767)
# CIE xy chromaticities of red, green, blue and white, in the order that OpenEXR stores them.
CHROMATICITIES = {
    LINEAR.name: (0.64, 0.33, 0.30, 0.60, 0.15, 0.06, *_D65),
    "Linear P3-D65": (0.68, 0.32, 0.265, 0.69, 0.15, 0.06, *_D65),
    "Linear Rec.2020": (0.708, 0.292, 0.170, 0.797, 0.131, 0.046, *_D65),
    "ACEScg": (0.713, 0.293, 0.165, 0.830, 0.128, 0.044, *_ACES_WHITE),
    "ACES2065-1": (0.7347, 0.2653, 0.0, 1.0, 0.0001, -0.077, *_ACES_WHITE),
}
_UNTAGGED, _BT2020, _P3 = 2, 9, 12
_PQ, _HLG = 16, 18


class CodePoints(NamedTuple):
    """The ITU-T H.273 color tags, as stored in video streams and in the PNG cICP chunk."""

    primaries: int = _UNTAGGED
    transfer: int = _UNTAGGED

    @property
    def is_hdr(self) -> bool:
        return self.transfer in (_PQ, _HLG)

    def to_color_space(self) -> ColorSpace | None:
        """Return the tagged HDR or wide-gamut space, or None for standard tags, which log video also uses."""
        if self.transfer == _HLG:
            return get_builtin_color_space("Rec.2100-HLG - Display")
        if self.transfer == _PQ:
            return get_builtin_color_space(
                "ST2084-P3-D65 - Display" if self.primaries == _P3 else "Rec.2100-PQ - Display"
            )
        if self.primaries not in (_BT2020, _P3):
            return None
        wide_gamut_space = get_builtin_color_space("Linear P3-D65" if self.primaries == _P3 else "Linear Rec.2020")
        return ColorSpace(
            wide_gamut_space.name.replace("Linear", "sRGB Encoded"),
            lambda values: wide_gamut_space.decode(srgb_to_linear(values)),
            lambda linear: linear_to_srgb(wide_gamut_space.encode(linear)),
            has_headroom=False,
        )


SRGB_CODE_POINTS = CodePoints(1, 13)


def find_nearest_color_space(chromaticities: Sequence[float]) -> ColorSpace:
    """Return the linear color space whose primaries and white point are nearest to `chromaticities`."""
    name = min(CHROMATICITIES, key=lambda name: np.abs(np.subtract(CHROMATICITIES[name], chromaticities)).sum())
    return LINEAR if name == LINEAR.name else get_builtin_color_space(name)


def select_color_space(
    override_name: str | None, tagged_space: ColorSpace | None, file: Path, default_space: ColorSpace = SRGB
) -> ColorSpace:
    """Return the first that applies of `override_name`, `tagged_space`, the $OCIO file rules and `default_space`."""
    if override_name:
        return get_color_space(override_name)
    return tagged_space or match_file_rules(file, is_float=default_space is LINEAR) or default_space
