"""Reader for one EXR, DPX, TIFF, PNG or JPEG file through OpenImageIO, without color conversion."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import OpenImageIO as oiio

from gswap_core.errors import UserError
from gswap_core.plate import dpx, png
from gswap_core.plate.image_file import ImageFile
from gswap_core.plate.raster import RgbRaster
from gswap_core.plate.validation import MAX_VALUE_COUNT, check_image_size, check_input_file, wrap_io_errors

# OpenImageIO's names of the writable formats, by file suffix.
LOSSLESS_FORMATS = {".exr": "openexr", ".dpx": "dpx", ".tif": "tiff", ".tiff": "tiff", ".png": "png"}
READABLE_FORMATS = LOSSLESS_FORMATS | {".jpg": "jpeg", ".jpeg": "jpeg"}

_READ_PIXEL_TYPES = {"uint8": "uint8", "uint16": "uint16", "half": "float", "float": "float"}
_CHANNEL_ALIASES = {"red": "r", "green": "g", "blue": "b", "alpha": "a"}
_MAIN_LAYER_NAMES = ("", "rgba", "rgb", "combined", "beauty")


def open_image_file(path: Path) -> ImageFile:
    """Read and validate the headers of the image at `path`, without reading its pixels."""
    with _open_image_input(path) as file:
        format_name, specs = file.format_name(), [oiio.ImageSpec(file.spec())]
        # Read further subimages only for EXR; additional TIFF pages are thumbnails.
        while format_name == "openexr" and file.seek_subimage(len(specs), 0):
            specs.append(oiio.ImageSpec(file.spec()))
        file.geterror()
        if format_name not in READABLE_FORMATS.values():
            raise UserError(f"{path}: not an EXR, DPX, TIFF, PNG or JPEG image")
        for spec in specs:
            check_image_size(path, spec.width, spec.height)
            attribute_names = [attribute.name for attribute in spec.extra_attribs]
            header_strings = *attribute_names, *spec.channelnames, spec.get_string_attribute("colorInteropID")
            if not all(attribute_names) or not all(map(_is_utf8, header_strings)):
                raise UserError(f"{path}: the image header is corrupt")
        if sum(spec.image_pixels() * spec.nchannels for spec in specs) > MAX_VALUE_COUNT:
            raise UserError(f"{path}: the channels exceed the limit of {MAX_VALUE_COUNT:,} values per frame")
        if any(spec.deep or spec.depth > 1 for spec in specs):
            raise UserError(f"{path}: deep and volume images are not supported; flatten the image first")
        if format_name == "dpx":
            dpx.repair_header(path, specs[0])
        chunks = png.read_inherited_chunks(path) if format_name == "png" else ()
        image_file = ImageFile(path, format_name, tuple(specs), *_find_image_channels(path, specs), chunks)
    if str(image_file.spec.format) not in _READ_PIXEL_TYPES:
        raise UserError(f"{path}: the pixel type is {image_file.spec.format}; expected 8 to 16 bits, half or float")
    check_image_size(path, *image_file.geometry.upright_size)
    return image_file


def read_raster(image_file: ImageFile) -> RgbRaster:
    """Read the main image of `image_file`. Pixels outside an EXR's data window are black."""
    first_channel, stop_channel = min(image_file.channel_indices), max(image_file.channel_indices) + 1
    pixels = read_part(image_file, image_file.part_index, first_channel, stop_channel)
    if image_file.channel_indices != tuple(range(first_channel, stop_channel)):
        pixels = pixels.take(np.subtract(image_file.channel_indices, first_channel), axis=2)
    display_window, data_window = image_file.windows
    if display_window != data_window:
        full_image = np.zeros((*display_window.shape, pixels.shape[2]), pixels.dtype)
        if intersection := display_window.intersect(data_window):
            full_image[intersection.to_local(display_window)] = pixels[intersection.to_local(data_window)]
        pixels = full_image
    return RgbRaster(pixels, is_gray=len(set(image_file.channel_indices)) < 3)


def read_part(image_file: ImageFile, part_index: int, first_channel: int, stop_channel: int) -> np.ndarray:
    """Read the channels `first_channel` to `stop_channel` (exclusive) of a part's data window.

    The result is uint8, uint16 or float32.
    """
    spec = image_file.specs[part_index]
    with _open_image_input(image_file.path) as file:
        pixels = file.read_image(
            part_index, 0, first_channel, stop_channel, _READ_PIXEL_TYPES.get(str(spec.format), "float")
        )
        if pixels is None or pixels.shape[:2] != (spec.height, spec.width):
            raise UserError(
                f"{image_file.path}: the image is truncated or corrupt ({_summarize_error(file.geterror())})"
            )
        return dpx.repair_pixels(image_file.path, spec, pixels) if image_file.format == "dpx" else pixels


@contextmanager
def use_utf8_path(path: Path) -> Iterator[str]:
    """Yield a UTF-8 path to the file, as OpenImageIO requires, using a temporary symlink if `path` is not UTF-8."""
    if _is_utf8(absolute_path := str(path.absolute())):
        yield absolute_path
        return
    with TemporaryDirectory() as directory:
        (link := Path(directory, f"image{path.suffix}")).symlink_to(absolute_path)
        yield str(link)


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text


@contextmanager
def _open_image_input(path: Path) -> Iterator[oiio.ImageInput]:
    check_input_file(path)
    reader_config = oiio.ImageSpec()
    reader_config["oiio:UnassociatedAlpha"] = 1
    with wrap_io_errors(path, "cannot be read"), use_utf8_path(path) as utf8_path:
        path.open("rb").close()
        try:
            if (file := oiio.ImageInput.open(utf8_path, reader_config)) is None:
                oiio.geterror()
                raise UserError(f"{path}: not an image, or the file is truncated or corrupt")
            with closing(file):
                yield file
        except UnicodeDecodeError as error:
            raise UserError(f"{path}: the image header is corrupt") from error


def _find_image_channels(path: Path, specs: list[oiio.ImageSpec]) -> tuple[int, tuple[int, ...]]:
    """Return the part index and channel indices of the main color layer, or else of the first grayscale layer."""
    layers: dict[tuple[int, str], dict[str, int]] = {}
    for part_index, spec in enumerate(specs):
        for index, name in enumerate(spec.channelnames):
            layer, _, channel = name.lower().rpartition(".")
            layers.setdefault((part_index, layer), {})[_CHANNEL_ALIASES.get(channel, channel)] = index
    ranked_layers = sorted(layers.items(), key=lambda item: item[0][1].rpartition(".")[2] not in _MAIN_LAYER_NAMES)
    for channel_sets in ("rgba", "rgb"), ("yyya", "y"):
        for (part_index, _), indices_by_channel in ranked_layers:
            for channel_names in channel_sets:
                if set(channel_names) <= set(indices_by_channel):
                    return part_index, tuple(indices_by_channel[name] for name in channel_names)
    if specs[0].nchannels > 1:
        raise UserError(f"{path}: has no R, G and B channels (found {', '.join(specs[0].channelnames[:8])})")
    return 0, (0,)


def _summarize_error(message: str) -> str:
    return " ".join(message.split()[-12:]) or "the file changed while being read"
