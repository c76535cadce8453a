"""Reader for source photos."""

from __future__ import annotations

import io
import warnings
from pathlib import Path

import numpy as np
from PIL import ExifTags, Image, ImageCms, UnidentifiedImageError

from gswap_core.errors import UserError
from gswap_core.plate.color.color_space import SRGB
from gswap_core.plate.frame import Frame
from gswap_core.plate.geometry import Orientation
from gswap_core.plate.raster import convert_bit_depth
from gswap_core.plate.readers.image_reader import open_image_file, read_raster
from gswap_core.plate.validation import MAX_PIXEL_COUNT, check_image_size, check_input_file, wrap_io_errors

_PILLOW_FORMATS = ("JPEG", "PNG", "WEBP", "TIFF")
_MODES_BY_COLOR_SPACE = {"RGB ": "RGB", "GRAY": "L", "CMYK": "CMYK"}


def read_photo(path: Path) -> np.ndarray:
    """Read a photo as upright float32 linear RGB [h, w, 3] with sRGB primaries. Alpha is ignored."""
    check_input_file(path)
    if path.suffix.lower() in (".exr", ".dpx"):
        return _read_as_frame(path)
    with wrap_io_errors(path, "the image cannot be read"), warnings.catch_warnings(action="ignore"):
        try:
            with Image.open(path, formats=_PILLOW_FORMATS) as image:
                check_image_size(path, *image.size)
                return _decode_to_linear(path, image)
        except UnidentifiedImageError as error:
            raise UserError(f"{path}: not a JPEG, PNG, WebP, TIFF, EXR or DPX image") from error
        except Image.DecompressionBombError as error:
            raise UserError(
                f"{path}: the image size exceeds the limit of {MAX_PIXEL_COUNT // 10**6} megapixels"
            ) from error
        except ImageCms.PyCMSError as error:
            raise UserError(f"{path}: the ICC profile cannot be used ({error})") from error
        except (SyntaxError, ValueError, EOFError) as error:
            raise UserError(f"{path}: the image is corrupt ({error})") from error


def _decode_to_linear(path: Path, image: Image.Image) -> np.ndarray:
    image.load()
    if image.mode in ("F", "I"):
        raise UserError(f"{path}: a photo must have 8 or 16 bits per channel")
    # For a TIFF, Pillow has already applied the orientation and removed the tag.
    orientation = Orientation.from_exif(image.getexif().get(ExifTags.Base.Orientation))
    if profile := image.info.get("icc_profile"):
        code_values = _convert_to_srgb(image, ImageCms.ImageCmsProfile(io.BytesIO(profile)))
    elif image.format in ("PNG", "TIFF") and image.mode != "CMYK":
        # Use OpenImageIO, since Pillow reads only the high byte of 16-bit color channels.
        return _read_as_frame(path, "sRGB")
    else:
        code_values = np.asarray(image.convert("RGB"))
    return SRGB.compress_highlights(SRGB.decode(convert_bit_depth(orientation.to_upright(code_values), np.float32)))


def _read_as_frame(path: Path, color_space_override: str | None = None) -> np.ndarray:
    image_file = open_image_file(path)
    frame = Frame(0, read_raster(image_file), image_file.geometry, image_file.resolve_color_space(color_space_override))
    return frame.read_region(0, 0, *image_file.geometry.upright_size).clip(0, 1)


def _convert_to_srgb(image: Image.Image, profile: ImageCms.ImageCmsProfile) -> np.ndarray:
    """Convert `image` from its ICC `profile` to uint8 sRGB. Pillow's color management supports only 8 bits."""
    if image.mode.startswith("I;16"):
        image = Image.fromarray(np.rint(np.asarray(image) / 257).astype(np.uint8))
    image = image.convert(_MODES_BY_COLOR_SPACE.get(profile.profile.xcolor_space, image.mode))
    return np.asarray(ImageCms.profileToProfile(image, profile, ImageCms.createProfile("sRGB"), outputMode="RGB"))
