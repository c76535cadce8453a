"""PNG chunks that OpenImageIO 3.0 omits or writes incorrectly: color tags, pixel aspect, orientation, Unicode text."""

from __future__ import annotations

import io
import math
import struct
from collections.abc import Iterable, Iterator, Mapping
from fractions import Fraction
from pathlib import Path
from typing import BinaryIO

from PIL import ExifTags, Image, PngImagePlugin

from gswap_core.errors import UserError
from gswap_core.plate.color.color_tags import CodePoints
from gswap_core.plate.geometry import Geometry, Orientation
from gswap_core.plate.provenance import build_xmp_packet
from gswap_core.plate.validation import read_file_tail

# A PNG chunk as its type and its data.
Chunk = tuple[bytes, bytes]

_SIGNATURE_LENGTH, _HEADER_END = 8, 33
_IEND_TRAILER = b"IEND\xaeB`\x82"
_INHERITED_CHUNK_TYPES = {b"pHYs", b"cHRM", b"cICP", b"gAMA", b"iCCP", b"sRGB", b"mDCV", b"cLLI"}
_RESOLUTION_STRUCT = struct.Struct(">IIB")
_UNIT_METER = 1


def read_inherited_chunks(path: Path) -> tuple[Chunk, ...]:
    """Return the color space and resolution chunks of `path`, and check for truncation without reading the pixels."""
    # A file that ends with the IEND chunk is not truncated, so its thousands of IDAT chunks can be skipped.
    chunks, is_complete = [], read_file_tail(path, len(_IEND_TRAILER)) == _IEND_TRAILER
    with path.open("rb") as file:
        for chunk_type, length in _iterate_chunks(path, file):
            if chunk_type == b"IDAT" and is_complete:
                break
            if chunk_type in _INHERITED_CHUNK_TYPES:
                chunks.append((chunk_type, file.read(length)))
    return tuple(chunks)


def parse_pixel_aspect(chunks: Iterable[Chunk]) -> Fraction:
    data = dict(chunks).get(b"pHYs", b"")
    x, y, unit = _RESOLUTION_STRUCT.unpack(data) if len(data) == _RESOLUTION_STRUCT.size else (0, 0, 0)
    if not (x and y):
        return Fraction(1)
    # The standard stores pixels per unit. FFmpeg stores the aspect ratio itself, in lowest terms and with no unit.
    return Fraction(x, y) if unit != _UNIT_METER and math.gcd(x, y) == 1 else Fraction(y, x)


def replace_metadata_chunks(path: Path, chunks: Iterable[Chunk]) -> None:
    """Replace all chunks between the header and the pixel data of a newly written file with `chunks`."""
    data = path.read_bytes()
    source = io.BytesIO(data)
    pixel_data_offset = next(
        source.tell() - 8 for chunk_type, _ in _iterate_chunks(path, source) if chunk_type == b"IDAT"
    )
    with path.open("wb") as file:
        file.write(data[:_HEADER_END])
        for chunk_type, chunk_data in chunks:
            PngImagePlugin.putchunk(file, chunk_type, chunk_data)
        file.write(data[pixel_data_offset:])


def make_text_chunks(text_fields: Mapping[str, str]) -> list[Chunk]:
    info = PngImagePlugin.PngInfo()
    for key, value in text_fields.items():
        info.add_text(key, value)
    if packet := build_xmp_packet(text_fields):
        info.add_itxt("XML:com.adobe.xmp", packet)
    return [chunk[:2] for chunk in info.chunks]


def make_descriptive_chunks(geometry: Geometry, code_points: CodePoints) -> list[Chunk]:
    """Return the pHYs, eXIf and cICP chunks for a non-default pixel aspect, orientation and color space."""
    chunks = []
    if geometry.pixel_aspect != 1:
        pixel_width, pixel_height = geometry.pixel_aspect.as_integer_ratio()
        # Double both terms, so that `parse_pixel_aspect` does not interpret the ratio by FFmpeg's convention.
        chunks.append((b"pHYs", _RESOLUTION_STRUCT.pack(pixel_height * 2, pixel_width * 2, 0)))
    if geometry.orientation != Orientation():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = geometry.orientation.to_exif()
        chunks.append((b"eXIf", exif.tobytes().removeprefix(b"Exif\0\0")))
    if code_points.to_color_space():
        # The last two bytes are the matrix code for RGB (0) and the full-range flag (1).
        chunks.append((b"cICP", bytes([*code_points, 0, 1])))
    return chunks


def _iterate_chunks(path: Path, file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and length of each chunk, with `file` positioned at the chunk's data."""
    position, file_size, chunk_type = _SIGNATURE_LENGTH, file.seek(0, io.SEEK_END), b""
    while chunk_type != b"IEND":
        file.seek(position)
        length, chunk_type = int.from_bytes(file.read(4)), file.read(4)
        position += length + 12
        if position > file_size:
            raise UserError(f"{path}: the PNG file is truncated")
        yield chunk_type, length
