"""Writer for one EXR, DPX, TIFF or PNG file with provenance metadata, through OpenImageIO."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import OpenImageIO as oiio

from gswap_core.errors import UserError
from gswap_core.plate import dpx, png
from gswap_core.plate.image_file import ImageFile
from gswap_core.plate.metadata import get_text_attributes, make_inherited_spec
from gswap_core.plate.provenance import SOFTWARE_KEY, SOURCE_TYPE_KEY, append_xmp_tag, build_xmp_packet
from gswap_core.plate.readers.image_reader import LOSSLESS_FORMATS, read_part, use_utf8_path

# One part of an image file: its header and its pixels, shape [h, w, channels].
ImagePart = tuple[oiio.ImageSpec, np.ndarray]

_PNG_FILTER_UP = 32
_DPX_USER_ID_LENGTH = 32
# OpenImageIO converts EXR integer channels through float32 in 0..1, which preserves 24 of their 32 bits.
_EXACT_ID_LIMIT = 2**24 / 2**32


def build_parts_from_source(source_file: ImageFile, image: np.ndarray) -> list[ImagePart]:
    """Return all parts and channels of `source_file`, with the main image replaced by `image`."""
    if source_file.has_only_main_image:
        return [(make_inherited_spec(source_file.spec), image)]
    parts = [
        (make_inherited_spec(spec), read_part(source_file, part_index, 0, spec.nchannels))
        for part_index, spec in enumerate(source_file.specs)
    ]
    for spec, pixels in parts:
        for index, name in enumerate(spec.channelnames):
            if spec.channelformat(index) == oiio.UINT32 and pixels[..., index].max() >= _EXACT_ID_LIMIT:
                raise UserError(
                    f"{source_file.path}: the integers in channel {name} exceed 24 bits and cannot be preserved exactly"
                )
    display_window, data_window = source_file.windows
    if intersection := display_window.intersect(data_window):
        _, main_pixels = parts[source_file.part_index]
        visible_pixels = image[intersection.to_local(display_window)]
        main_pixels[intersection.to_local(data_window)][..., source_file.channel_indices] = visible_pixels
    return parts


def write_image_file(
    path: Path, parts: Sequence[ImagePart], provenance_tags: Mapping[str, str], chunks: Sequence[png.Chunk] = ()
) -> None:
    """Write `parts` in the format that the suffix of `path` selects. `chunks` apply only to PNG."""
    spec, pixels = parts[0]
    packet = build_xmp_packet(provenance_tags)
    match LOSSLESS_FORMATS[path.suffix.lower()]:
        case "openexr":
            for header, _ in parts:
                for key, value in (dict(provenance_tags) | ({"xmp": packet} if packet else {})).items():
                    header[key] = value
            _write_parts(path, parts)
        case "dpx":
            spec[SOFTWARE_KEY] = provenance_tags.get(SOFTWARE_KEY, "")
            if packet:
                user_data = np.frombuffer(b"XMP".ljust(_DPX_USER_ID_LENGTH, b"\0") + packet.encode(), np.uint8)
                spec.attribute("dpx:UserData", f"uint8[{len(user_data)}]", user_data)
            if dpx.is_transposed(spec):
                spec["Orientation"] = 1
            # Most DPX files are big-endian, and some tools support only that byte order.
            spec["oiio:Endian"] = "big"
            _write_parts(path, [(spec, dpx.round_to_bit_depth(pixels, spec.get_int_attribute("oiio:BitsPerSample")))])
            dpx.set_file_name(path)
        case "tiff":
            spec[SOFTWARE_KEY] = provenance_tags.get(SOFTWARE_KEY, "")
            _write_parts(path, parts)
            append_xmp_tag(path, provenance_tags)
        case _:
            minimal_spec = oiio.ImageSpec(spec.width, spec.height, spec.nchannels, spec.format)
            minimal_spec["oiio:UnassociatedAlpha"] = 1
            # RLE with the Up filter is the fastest of the settings that compress well.
            minimal_spec["compression"], minimal_spec["png:filter"] = "rle", _PNG_FILTER_UP
            _write_parts(path, [(minimal_spec, pixels)])
            png.replace_metadata_chunks(
                path, [*chunks, *png.make_text_chunks(_get_png_text_fields(spec) | dict(provenance_tags))]
            )


def _get_png_text_fields(spec: oiio.ImageSpec) -> dict[str, str]:
    """Return the text attributes of `spec`, with their names mapped to the keywords of the PNG standard."""
    keywords = {"ImageDescription": "Description", "Artist": "Author", "DocumentName": "Title"}
    return {
        keywords.get(name, name): value
        for name, value in get_text_attributes(spec).items()
        if name.isascii() and ":" not in name and name not in ("compression", "ResolutionUnit", SOURCE_TYPE_KEY)
    }


def _write_parts(path: Path, parts: Sequence[ImagePart]) -> None:
    file, specs = oiio.ImageOutput.create(LOSSLESS_FORMATS[path.suffix.lower()]), tuple(spec for spec, _ in parts)
    assert file is not None
    with use_utf8_path(path) as utf8_path:
        succeeded = file.open(utf8_path, specs) if len(specs) > 1 else file.open(utf8_path, specs[0])
        for index, (spec, pixels) in enumerate(parts):
            succeeded = succeeded and (index == 0 or file.open(utf8_path, spec, "AppendSubimage"))
            succeeded = succeeded and file.write_image(np.ascontiguousarray(pixels))
        if not (file.close() and succeeded):
            raise OSError(" ".join(file.geterror().split()))
