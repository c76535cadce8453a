from fractions import Fraction

import numpy as np
import pytest
from PIL import Image

from gswap_core.errors import UserError
from gswap_core.plate import Holdout, open_plate, write_video

ROTO_MATTE = np.zeros((48, 64, 1), np.float32)
ROTO_MATTE[8:24, 16:40] = 1
ROTO_MATTE[32:40, :32] = 0.5
ONES, ZEROS = np.ones_like(ROTO_MATTE), np.zeros_like(ROTO_MATTE)


@pytest.fixture
def plate(tmp_path, media):
    return open_plate(media.make_sequence(tmp_path / "plate", (1001, 1002, 1003)))


def read_mattes(path, plate):
    return np.array(
        [matte.read_region(0, 0, plate.width, plate.height) for matte in Holdout(path, plate).read_mattes()]
    )


def make_indexed_sequence(directory, frame_numbers):
    """Write a sequence in which each frame's pixel value equals its index."""
    directory.mkdir()
    for index, frame_number in enumerate(frame_numbers):
        Image.new("L", (64, 48), index).save(directory / f"{frame_number:04d}.png")
    return directory


@pytest.mark.parametrize(("name", "pixel_type"), [("m.png", "uint8"), ("m.tif", "uint16"), ("m.exr", "half")])
@pytest.mark.parametrize(
    ("channels", "expected"),
    [
        ([ROTO_MATTE], ROTO_MATTE),
        ([ROTO_MATTE, ZEROS, ZEROS], ROTO_MATTE),
        ([ONES, ONES, ONES, ROTO_MATTE], ROTO_MATTE),
        ([ZEROS, ZEROS, ZEROS, ROTO_MATTE], ROTO_MATTE),
        ([ROTO_MATTE, ROTO_MATTE, ROTO_MATTE, ONES], ROTO_MATTE),
        ([ZEROS, ZEROS, ZEROS, ONES], ZEROS),
        ([ONES, ONES, ONES, ZEROS], ZEROS),
    ],
)
def test_roto_in_alpha_or_color_is_read_without_color_conversion(
    tmp_path, media, plate, name, pixel_type, channels, expected
):
    path = media.make_image_file(tmp_path / name, np.dstack(channels), pixel_type, oiio__UnassociatedAlpha=1)
    np.testing.assert_allclose(read_mattes(path, plate), [expected[..., 0]] * 3, atol=0.003)


def test_half_resolution_alpha_only_exr_is_upscaled(tmp_path, media, plate):
    path = media.make_image_file(tmp_path / "m.exr", ROTO_MATTE[::2, ::2].copy(), channel_names=("A",))
    assert np.abs(read_mattes(path, plate) - ROTO_MATTE[..., 0]).mean() < 0.03
    assert next(Holdout(path, plate).read_mattes()).sample_square(20, 12, 8, 4).tolist() == [[1] * 4] * 4


def test_video_roto_returns_matte_of_selected_frame(tmp_path, plate):
    frames = [np.repeat(np.roll(ROTO_MATTE, 8 * index, 1) * 255, 3, 2).astype(np.uint8) for index in range(3)]
    write_video(tmp_path / "m.mov", frames, Fraction(24))
    [actual] = read_mattes(tmp_path / "m.mov", open_plate(plate.path, (1002, 1002)))
    np.testing.assert_allclose(actual, frames[1][..., 0] / 255, atol=0.02)


@pytest.mark.parametrize(
    ("is_video", "frame_numbers", "expected"),
    [
        (False, range(1000, 1004), [2, 3]),
        (False, range(1002, 1005), [0, 1]),
        (False, range(1, 4), [1, 2]),
        (True, range(3), [1, 2]),
        (True, range(1, 4), [1, 2]),
        (True, range(1001, 1003), [0, 1]),
        (False, range(1001, 1003), None),
        (True, range(5, 10), None),
    ],
)
def test_roto_frame_range_is_aligned_or_rejected(tmp_path, media, plate, is_video, frame_numbers, expected):
    plate = (
        open_plate(media.make_video(tmp_path / "a.mp4", 3), (1, 2))
        if is_video
        else open_plate(plate.path, (1002, 1003))
    )
    roto_directory = make_indexed_sequence(tmp_path / "roto", frame_numbers)
    if expected:
        assert np.rint(read_mattes(roto_directory, plate)[:, 0, 0] * 255).tolist() == expected
    else:
        with pytest.raises(UserError, match="do not match"):
            Holdout(roto_directory, plate)


def test_roto_of_rotated_plate_accepts_upright_or_stored_orientation(tmp_path, media):
    plate, upright = open_plate(media.make_video(tmp_path / "a.mp4", 1, rotation=(90,))), np.rot90(ROTO_MATTE).copy()
    for roto_image in (ROTO_MATTE, upright):
        assert np.array_equal(
            read_mattes(media.make_image_file(tmp_path / "m.exr", roto_image), plate)[0], upright[..., 0]
        )
    with pytest.raises(UserError, match="does not match the aspect ratio"):
        Holdout(media.make_image_file(tmp_path / "m.exr", ROTO_MATTE[:20]), plate)


def test_roto_of_tracked_range_aligns_with_plate_subrange(tmp_path, media):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", 9), (4, 4))
    [matte] = Holdout(
        make_indexed_sequence(tmp_path / "roto", range(1, 6)), plate, tracked_frame_numbers=range(2, 7)
    ).read_mattes()
    assert round(matte.read_region(0, 0, 1, 1).item() * 255) == 2
