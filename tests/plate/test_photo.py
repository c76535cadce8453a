import struct

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image, ImageCms, ImageOps

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb
from gswap_core.plate import read_photo


def read_photo_as_srgb(path):
    linear = read_photo(path)
    assert linear.dtype == np.float32
    return linear_to_srgb(linear) * 255


@pytest.mark.parametrize(
    ("name", "mode"),
    [
        *(("a.jpg", mode) for mode in ("RGB", "L", "CMYK")),
        *(("a.png", mode) for mode in ("RGB", "L", "LA", "P", "RGBA")),
        *(("a.tif", mode) for mode in ("RGB", "L", "P", "RGBA", "CMYK")),
        ("a.webp", "RGB"),
    ],
)
def test_read_photo_supports_formats_and_modes(tmp_path, media, name, mode):
    image = Image.fromarray(media.make_test_image()).convert(mode)
    image.save(tmp_path / name)
    assert np.abs(read_photo_as_srgb(tmp_path / name) - image.convert("RGB")).mean() < 2


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.tif", "a.webp"])
@pytest.mark.parametrize("exif_code", range(1, 9))
def test_read_photo_applies_exif_orientation(tmp_path, media, name, exif_code):
    image = Image.fromarray(media.make_test_image())
    image.getexif()[ExifTags.Base.Orientation] = exif_code
    image.save(tmp_path / name, exif=image.getexif())
    assert np.abs(read_photo_as_srgb(tmp_path / name) - ImageOps.exif_transpose(image)).mean() < 2


@pytest.mark.parametrize("name", ["a.png", "a.tif"])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_read_photo_preserves_16_bit_precision(tmp_path, name, channel_count):
    code_values = np.random.default_rng(0).integers(0, 65536, (8, 9, channel_count), np.uint16)
    cv2.imwrite(str(tmp_path / name), code_values)
    assert np.abs(read_photo_as_srgb(tmp_path / name) * 257 - code_values[..., :3][..., ::-1]).max() < 0.1


def test_read_photo_applies_embedded_icc_profile(tmp_path, media):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    swapped_profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    Image.fromarray(media.make_test_image()).save(tmp_path / "a.png", icc_profile=swapped_profile)
    assert np.abs(read_photo_as_srgb(tmp_path / "a.png") - media.make_test_image()[..., ::-1]).max() < 1.01


def test_read_photo_rejects_invalid_files_with_one_line_error(tmp_path, media):
    image = Image.fromarray(media.make_test_image())
    for name in (
        "truncated.jpg",
        "truncated.png",
        "truncated.tif",
        "truncated.webp",
        "unsupported.bmp",
        "oversized.jpg",
    ):
        image.save(tmp_path / name)
    for path in tmp_path.glob("truncated.*"):
        path.write_bytes(path.read_bytes()[: path.stat().st_size * 9 // 10])
    oversized_path = tmp_path / "oversized.jpg"
    oversized_path.write_bytes(
        oversized_path.read_bytes().replace(struct.pack(">HH", 48, 64), struct.pack(">HH", 60_000, 60_000), 1)
    )
    image.save(tmp_path / "profile.jpg", icc_profile=b"invalid")
    image.convert("F").save(tmp_path / "float.tif")
    (tmp_path / "empty.jpg").touch()
    for path in [*tmp_path.iterdir(), tmp_path, tmp_path / "missing.jpg"]:
        with pytest.raises(UserError) as exception_info:
            read_photo(path)
        assert str(exception_info.value).startswith(f"{path}: ")
        assert "\n" not in str(exception_info.value)
