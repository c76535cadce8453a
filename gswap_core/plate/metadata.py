"""Image header metadata: reading, creating, and inheriting the plate's attributes that are safe to publish."""

from __future__ import annotations

import re
from fractions import Fraction

import OpenImageIO as oiio

from gswap_core.plate import timecode
from gswap_core.plate.color.color_space import LINEAR
from gswap_core.plate.color.color_tags import CHROMATICITIES
from gswap_core.plate.geometry import Geometry

# DPX user data often contains a thumbnail. The other attributes describe the original pixels or their storage.
_EXCLUDED_ATTRIBUTE_PATTERN = (
    r"dpx:UserData|thumbnail.*|oiio:SHA-1|oiio:ColorSpace|openexr:(lineOrder|levelmode|roundingmode|chunkCount)"
    r"|textureformat|tiff:(ColorSpace|Compression|PhotometricInterpretation|RowsPerStrip)|planarconfig|xmp"
    r"|dpx:EndOf(Line|Image)Padding"
)
_LOCAL_PATH_PATTERN = re.compile(r"""(^|[\s"'=(,;])(~?/+[^/\s]+/|[A-Za-z]:[\\/]|\\\\|file:)""")
# Cryptomatte object names have the form of paths, and its layers are unusable without them.
_CRYPTOMATTE_PREFIX = "cryptomatte/"
_LOSSLESS_COMPRESSIONS = ("none", "rle", "zip", "zips", "piz", "lzw", "packbits")
_NTSC_RATE_FACTOR = Fraction(1000, 1001)


def make_inherited_spec(source_spec: oiio.ImageSpec) -> oiio.ImageSpec:
    """Copy `source_spec` for output, without thumbnails, local paths, tiling or lossy compression."""
    spec = oiio.ImageSpec(source_spec)
    erase_attributes(spec, _EXCLUDED_ATTRIBUTE_PATTERN)
    for name, value in get_text_attributes(spec).items():
        if _LOCAL_PATH_PATTERN.search(value) and not name.startswith(_CRYPTOMATTE_PREFIX):
            spec.extra_attribs.remove(name)
    if spec.get_string_attribute("compression") not in _LOSSLESS_COMPRESSIONS:
        spec["compression"] = "zip"
    if spec.get_int_attribute("oiio:BitsPerSample", 8) < 8:
        spec.erase_attribute("oiio:BitsPerSample")
    if spec.get_int_attribute("tiff:UnassociatedAlpha"):
        spec["oiio:UnassociatedAlpha"] = 1
    spec.tile_width = spec.tile_height = 0
    return spec


def erase_attributes(spec: oiio.ImageSpec, name_pattern: str) -> None:
    """Remove the attributes of `spec` whose names match the regular expression `name_pattern`.

    The patterns of OpenImageIO's `erase_attribute` do not support alternation.
    """
    for name in [attribute.name for attribute in spec.extra_attribs]:
        if re.fullmatch(name_pattern, name):
            spec.extra_attribs.remove(name)


def get_text_attributes(spec: oiio.ImageSpec) -> dict[str, str]:
    """Return the string attributes of `spec` by name, with bytes that are not valid UTF-8 backslash-escaped."""
    return {
        attribute.name: str(attribute.value).encode(errors="surrogateescape").decode(errors="backslashreplace")
        for attribute in spec.extra_attribs
        if attribute.type.basetype == oiio.STRING
    }


def create_image_spec(geometry: Geometry, channel_count: int, pixel_type: str) -> oiio.ImageSpec:
    spec = oiio.ImageSpec(geometry.stored_width, geometry.stored_height, channel_count, pixel_type)
    spec["compression"] = "zip"
    spec["PixelAspectRatio"] = float(geometry.pixel_aspect)
    spec["Orientation"] = geometry.orientation.to_exif()
    if pixel_type in ("half", "float"):
        spec.attribute("chromaticities", "float[8]", CHROMATICITIES[LINEAR.name])
        spec["colorInteropID"] = "lin_rec709_scene"
    else:
        spec["oiio:UnassociatedAlpha"] = 1
    return spec


def set_timing_attributes(spec: oiio.ImageSpec, frame_rate: Fraction, timecode_label: str | None, is_dpx: bool) -> None:
    if is_dpx:
        spec["dpx:FrameRate"] = spec["dpx:TemporalFrameRate"] = float(frame_rate)
    else:
        spec.attribute("FramesPerSecond", "rational", frame_rate.as_integer_ratio())
    if timecode_label and (packed_timecode := timecode.pack_timecode(timecode_label)) is not None:
        spec.attribute("smpte:TimeCode", "timecode", (packed_timecode, 0))


def get_frame_rate(spec: oiio.ImageSpec) -> Fraction | None:
    """Return the frame rate in `spec`, or None. DPX stores a float, so 23.976 is converted to 24000/1001."""
    for name in ("FramesPerSecond", "dpx:FrameRate", "dpx:TemporalFrameRate"):
        if 1 <= (frame_rate := spec.get_float_attribute(name)) <= 1000:
            ntsc_rate = round(frame_rate) * _NTSC_RATE_FACTOR
            return (
                ntsc_rate
                if abs(frame_rate - ntsc_rate) < 0.005 < abs(frame_rate - round(frame_rate))
                else Fraction(round(frame_rate * 1000), 1000)
            )
    return None


def get_timecode(spec: oiio.ImageSpec) -> str | None:
    packed_timecode = spec.getattribute("smpte:TimeCode", oiio.TypeTimeCode)
    return timecode.unpack_timecode(packed_timecode[0]) if packed_timecode else None
