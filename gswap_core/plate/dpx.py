"""Workarounds for OpenImageIO's DPX (SMPTE ST 268) support: row padding, truncation, rounding and the stored path."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

import numpy as np
import OpenImageIO as oiio

from gswap_core.errors import UserError
from gswap_core.plate.geometry import Orientation
from gswap_core.plate.metadata import erase_attributes

LOG_TRANSFERS = ("Printing density", "Logarithmic", "ADX")

_FILE_NAME_SLICE = slice(36, 136)
_INDUSTRY_HEADERS_END = 2048
_GENERIC_FIELDS = ("Transfer", "Colorimetric", "ImageDescriptor", "Packing", "InputDevice", "InputDeviceSerialNumber")


def repair_header(path: Path, spec: oiio.ImageSpec) -> None:
    """Reject a transposed or truncated file, and remove invalid film and television headers from `spec`.

    Those headers are invalid if the pixel data starts within their byte range.
    """
    if is_transposed(spec):
        raise UserError(f"{path}: a DPX file with a transposed orientation is not supported")
    data_offset, _ = _read_data_layout(path)
    has_simple_layout = spec.get_string_attribute("dpx:ImageDescriptor") in ("RGB", "RGBA", "ABGR", "Luma")
    if has_simple_layout and path.stat().st_size < data_offset + spec.height * _compute_row_byte_count(spec):
        raise UserError(f"{path}: the DPX file is truncated")
    if data_offset < _INDUSTRY_HEADERS_END:
        erase_attributes(spec, f"smpte:.*|dpx:(?!({'|'.join(_GENERIC_FIELDS)})$).*")


def is_transposed(spec: oiio.ImageSpec) -> bool:
    """Return whether the file is stored in columns. OpenImageIO then swaps width and height, corrupting the pixels."""
    return Orientation.from_exif(spec.get_int_attribute("Orientation")).transposed


def repair_pixels(path: Path, spec: oiio.ImageSpec, pixels: np.ndarray) -> np.ndarray:
    """Correct the row padding of `pixels` read by OpenImageIO, and scale 10- and 12-bit values to the uint16 range."""
    bit_depth, row_byte_count = spec.get_int_attribute("oiio:BitsPerSample"), _compute_row_byte_count(spec)
    (data_offset, byte_order), padded_byte_count = _read_data_layout(path), row_byte_count + -row_byte_count % 4
    # The standard pads each row to a multiple of 32 bits. OpenImageIO neither writes nor skips that padding.
    if (
        row_byte_count == pixels[0].nbytes != padded_byte_count
        and path.stat().st_size >= data_offset + spec.height * padded_byte_count
    ):
        data = np.fromfile(path, np.uint8, spec.height * padded_byte_count, offset=data_offset)
        rows = data.reshape(spec.height, padded_byte_count)[:, :row_byte_count].copy()
        pixels = rows.view(pixels.dtype.newbyteorder(byte_order)).astype(pixels.dtype).reshape(pixels.shape)
    if bit_depth not in (10, 12):
        return pixels
    return np.rint(np.linspace(0, 65535, 2**bit_depth)).astype(np.uint16).repeat(2 ** (16 - bit_depth)).take(pixels)


def round_to_bit_depth(pixels: np.ndarray, bit_depth: int) -> np.ndarray:
    """Round uint16 `pixels` to a `bit_depth` of 10 or 12, because OpenImageIO's writer truncates the low bits."""
    if bit_depth not in (10, 12):
        return pixels
    return (np.rint(np.linspace(0, 2**bit_depth - 1, 65536)).astype(np.uint16) << (16 - bit_depth)).take(pixels)


def set_file_name(path: Path) -> None:
    """Overwrite the header's file name field, where OpenImageIO stores the full output path, with the base name."""
    field_length = _FILE_NAME_SLICE.stop - _FILE_NAME_SLICE.start
    with path.open("r+b") as file:
        file.seek(_FILE_NAME_SLICE.start)
        file.write(path.name.encode("ascii", "replace")[: field_length - 1].ljust(field_length, b"\0"))


def _read_data_layout(path: Path) -> tuple[int, Literal["<", ">"]]:
    """Return the byte offset of the pixel data and its NumPy byte order character."""
    with path.open("rb") as file:
        byte_order: Literal["<", ">"] = ">" if file.read(4) == b"SDPX" else "<"
        return int(np.frombuffer(file.read(4), f"{byte_order}u4")[0]), byte_order


def _compute_row_byte_count(spec: oiio.ImageSpec) -> int:
    bit_depth, value_count = spec.get_int_attribute("oiio:BitsPerSample"), spec.width * spec.nchannels
    if bit_depth in (10, 12) and spec.get_string_attribute("dpx:Packing") == "Packed":
        return value_count * bit_depth // 32 * 4
    return value_count // 3 * 4 if bit_depth == 10 else value_count * spec.format.size()
