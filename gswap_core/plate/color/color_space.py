"""Color spaces, with conversions between stored values, linear values and working values.

Linear values are unbounded and have sRGB primaries. Working values are linear values whose highlights are compressed to
about 1, the range that the networks and the avatar support.
"""

from __future__ import annotations

import difflib
import os
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path

import numpy as np
import PyOpenColorIO as ocio

from gswap_core.errors import UserError
from gswap_core.image.pixel_kernels import linear_to_srgb, srgb_to_linear

ColorTransform = Callable[[np.ndarray], np.ndarray]

_BUILTIN_CONFIG_URI = "ocio://studio-config-latest"
_LINEAR_SPACE_NAME = "Linear Rec.709 (sRGB)"
# Linear values up to the threshold are unchanged. Above it the curve is logarithmic, and maps 1 to 0.80, 2.4 to 1 and
# 16 to 1.33.
_ROLLOFF_THRESHOLD, _ROLLOFF_SCALE = 0.6, 0.16
# OpenColorIO's HDR display spaces map 100 nits to 1, and ITU-R BT.2408 defines diffuse white as 203 nits.
_HDR_DIFFUSE_WHITE = 2.03


@dataclass(frozen=True)
class ColorSpace:
    """A named color space with its transforms.

    Every transform takes and returns float32 [h, w, 3], and may return its argument without copying.
    """

    name: str
    decode: ColorTransform
    """Transform from stored values, which are in 0..1 for an integer file, to linear values."""
    encode: ColorTransform
    """Transform from linear values to stored values; the inverse of `decode`."""
    has_headroom: bool
    """Whether the space represents values above diffuse white."""
    is_linear: bool = False

    def compress_highlights(self, linear: np.ndarray) -> np.ndarray:
        """Convert `linear` values to working values, compressing the highlights if the space has headroom."""
        if not self.has_headroom:
            return linear.clip(0, 1) if self is SRGB else linear
        excess = (linear - _ROLLOFF_THRESHOLD).clip(min=0)
        return linear.clip(max=_ROLLOFF_THRESHOLD) + _ROLLOFF_SCALE * np.log1p(excess / _ROLLOFF_SCALE)

    def expand_highlights(self, working_values: np.ndarray) -> np.ndarray:
        """Convert `working_values` to linear values, inverting the highlight compression."""
        if not self.has_headroom:
            return working_values
        excess = (working_values - _ROLLOFF_THRESHOLD).clip(min=0)
        return working_values.clip(max=_ROLLOFF_THRESHOLD) + _ROLLOFF_SCALE * np.expm1(excess / _ROLLOFF_SCALE)


SRGB = ColorSpace("sRGB", srgb_to_linear, linear_to_srgb, has_headroom=False)
LINEAR = ColorSpace(_LINEAR_SPACE_NAME, np.asarray, np.asarray, has_headroom=True, is_linear=True)
DATA = replace(LINEAR, name="Raw", has_headroom=False)


def get_color_space(name: str) -> ColorSpace:
    """Look up a color space, alias or role by `name` in the $OCIO config, then in the built-in ACES studio config."""
    config_sources = _list_config_sources()
    for config_source in config_sources:
        if _load_config(config_source).getColorSpace(name):
            return _load_color_space(config_source, name)
    if name.lower() == "srgb":
        return SRGB
    names_by_lowercase = {
        space.lower(): space
        for config_source in config_sources
        for space in _load_config(config_source).getColorSpaceNames()
    }
    close_matches = [key for key in names_by_lowercase if name.lower() in key] or difflib.get_close_matches(
        name.lower(), names_by_lowercase
    )
    suggestions = [names_by_lowercase[key] for key in close_matches[:3]] or ["sRGB", "ACEScg", "ARRI LogC4"]
    raise UserError(f"unknown color space {name!r}; try " + " or ".join(map(repr, suggestions)))


def is_known_color_space(name: str) -> bool:
    """Return whether `name` is a color space in one of the configs, and is not a data space."""
    return any(
        (space := _load_config(config_source).getColorSpace(name)) and not space.isData()
        for config_source in _list_config_sources()
    )


def get_builtin_color_space(name: str) -> ColorSpace:
    return _load_color_space(_BUILTIN_CONFIG_URI, name)


def match_file_rules(file: Path, is_float: bool) -> ColorSpace | None:
    """Return the color space that the $OCIO config's file rules or default role assign to `file`, or None."""
    if not (config_source := os.environ.get("OCIO")):
        return None
    config, path = _load_config(config_source), file.absolute().as_posix()
    name = config.getColorSpaceFromFilepath(path)[0]
    if config.filepathOnlyMatchesDefaultRule(path) or not is_known_color_space(name):
        return get_color_space(ocio.ROLE_SCENE_LINEAR) if is_float and config.hasRole(ocio.ROLE_SCENE_LINEAR) else None
    # Ignore a linear space for an integer file: a path-search rule matches "aces" in "faces.mp4".
    color_space = get_color_space(name)
    return color_space if is_float or not color_space.is_linear else None


def _list_config_sources() -> list[str]:
    return [config_source for config_source in (os.environ.get("OCIO"), _BUILTIN_CONFIG_URI) if config_source]


@cache
def _load_config(config_source: str) -> ocio.Config:
    try:
        return ocio.Config.CreateFromFile(config_source)
    except (ocio.Exception, ocio.ExceptionMissingFile) as error:
        raise UserError(f"{config_source}: the config in $OCIO cannot be used ({_format_error(error)})") from error


@cache
def _load_color_space(config_source: str, name: str) -> ColorSpace:
    space = _load_config(config_source).getColorSpace(name)
    name = space.getName()
    if space.isData():
        raise UserError(f"{name!r} is a data space, not a color space")
    try:
        forward_processor, inverse_processor = (
            processor.getOptimizedCPUProcessor(ocio.OPTIMIZATION_LOSSLESS)
            for processor in _create_processors(config_source, name)
        )
    except (ocio.Exception, ocio.ExceptionMissingFile) as error:
        raise UserError(
            f"the color space {name!r} cannot be converted to and from linear ({_format_error(error)})"
        ) from error
    white_level = _HDR_DIFFUSE_WHITE if space.getEncoding() == "hdr-video" else 1.0
    decode = partial(_apply_processor, forward_processor, 1.0, 1 / white_level)
    encode = partial(_apply_processor, inverse_processor, white_level, 1.0)
    linear_at_quarter, linear_at_one = decode(np.array([[[0.25] * 3, [1] * 3]], np.float32))[0, :, 1]
    is_linear = bool(np.isclose(4 * linear_at_quarter, linear_at_one, rtol=1e-3))
    return ColorSpace(name, decode, encode, has_headroom=is_linear or bool(linear_at_one > 1.1), is_linear=is_linear)


def _create_processors(config_source: str, name: str) -> tuple[ocio.Processor, ocio.Processor]:
    """Return the OpenColorIO processors from the space `name` to linear values and from linear values to it."""
    config = _load_config(config_source)
    try:
        return (
            ocio.Config.GetProcessorToBuiltinColorSpace(config, name, _LINEAR_SPACE_NAME),
            ocio.Config.GetProcessorFromBuiltinColorSpace(_LINEAR_SPACE_NAME, config, name),
        )
    except ocio.Exception:
        # Configs that predate ACES, such as Nuke's, define transfer curves but no primaries.
        return config.getProcessor(name, ocio.ROLE_SCENE_LINEAR), config.getProcessor(ocio.ROLE_SCENE_LINEAR, name)


def _apply_processor(
    processor: ocio.CPUProcessor, input_scale: float, output_scale: float, values: np.ndarray
) -> np.ndarray:
    result = np.multiply(values, input_scale, dtype=np.float32, order="C")
    processor.applyRGB(result)
    return np.multiply(result, output_scale, out=result)


def _format_error(error: Exception) -> str:
    return " ".join(str(error).split())
