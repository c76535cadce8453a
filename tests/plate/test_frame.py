from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.plate import Frame
from gswap_core.plate.color.yuv import YuvRaster
from gswap_core.plate.geometry import Geometry, Orientation
from gswap_core.plate.raster import RgbRaster

NOISE = np.random.default_rng(0).integers(0, 256, (21, 31, 3), np.uint8)
LINEAR_NOISE = srgb_to_linear(NOISE / 255).astype(np.float32)

offsets = st.integers(-40, 40)
side_lengths = st.integers(1, 40)
orientations = st.integers(1, 8).map(Orientation.from_exif)
rasters = st.sampled_from(
    [RgbRaster(NOISE)]
    + [
        YuvRaster(av.VideoFrame.from_ndarray(NOISE, "rgb24").reformat(format=name))
        for name in ("yuv420p", "yuv422p10le", "yuv411p")
    ]
)


def make_noise_frame():
    return Frame(0, RgbRaster(NOISE), Geometry(31, 21))


def crop_with_padding(image, left, top, width, height, mode="edge"):
    padded = np.pad(image, [(100, 100), (100, 100)] + [(0, 0)] * (image.ndim - 2), mode)
    return padded[100 + top : 100 + top + height, 100 + left : 100 + left + width]


@given(rasters, orientations, offsets, offsets, side_lengths, side_lengths)
def test_read_region_matches_crop_of_padded_image(raster, orientation, left, top, width, height):
    geometry = Geometry(31, 21, orientation)
    full_image = orientation.to_upright(Frame(0, raster, Geometry(31, 21)).read_region(0, 0, 31, 21))
    actual = Frame(0, raster, geometry).read_region(left, top, width, height)
    assert actual.dtype == np.float32
    assert actual.min() >= 0
    np.testing.assert_allclose(actual, crop_with_padding(full_image, left, top, width, height), atol=1e-4)


@given(st.floats(-30, 30), st.floats(-30, 30), st.floats(2, 50), st.integers(4, 24))
def test_sample_square_matches_pillow_bicubic(left, top, side_length, output_size):
    padded = crop_with_padding(LINEAR_NOISE, -100, -100, 231, 221)
    source_box = (left + 100, top + 100, left + side_length + 100, top + side_length + 100)
    channels = [
        Image.fromarray(padded[..., channel].copy()).resize((output_size, output_size), Image.BICUBIC, source_box)
        for channel in range(3)
    ]
    actual = make_noise_frame().sample_square(left, top, side_length, output_size)
    assert actual.dtype == np.float32
    assert actual.min() >= 0
    np.testing.assert_allclose(actual, np.dstack(channels).clip(actual.min(), actual.max()), atol=2e-4)
    assert abs(actual.mean() - np.mean(channels)) < 0.02


def test_proxy_preserves_aspect_ratio_and_is_not_upscaled():
    assert np.array_equal(make_noise_frame().make_proxy(1000), NOISE)
    proxy = make_noise_frame().make_proxy(10)
    assert (proxy.shape, proxy.dtype) == ((7, 10, 3), np.uint8)
    assert abs(proxy.mean() - NOISE.mean()) < 2


@given(rasters, orientations, offsets, offsets, side_lengths, side_lengths)
def test_paste_modifies_only_masked_pixels(raster, orientation, left, top, width, height):
    geometry = Geometry(31, 21, orientation)
    frame, rng = Frame(0, raster, geometry), np.random.default_rng(1)
    linear, mask = rng.random((height, width, 3), np.float32), rng.random((height, width)) < 0.5
    before = orientation.to_upright(frame.to_stored_pixels())
    frame.paste_region(left, top, linear, mask)
    frame_mask = crop_with_padding(mask, -left, -top, *geometry.upright_size, "constant")
    assert np.array_equal(orientation.to_upright(frame.to_stored_pixels())[~frame_mask], before[~frame_mask])
    expected = crop_with_padding(linear, -left, -top, *geometry.upright_size)
    np.testing.assert_allclose(
        frame.read_region(0, 0, *geometry.upright_size)[frame_mask], expected[frame_mask], atol=0.005
    )
    assert np.array_equal(orientation.to_upright(Frame(0, raster, geometry).to_stored_pixels()), before)


def test_read_and_paste_round_trip_preserves_pixels():
    frame = make_noise_frame()
    frame.paste_region(0, 0, frame.read_region(0, 0, 31, 21), np.ones((21, 31), bool))
    assert np.array_equal(frame.to_stored_pixels(), NOISE)


def test_paste_preserves_yuv_samples_outside_region():
    original = av.VideoFrame.from_ndarray(NOISE[:20, :30].copy(), "rgb24").reformat(format="yuv420p")
    before = original.to_ndarray().copy()
    frame = Frame(0, YuvRaster(original), Geometry(30, 20))
    frame.paste_region(5, 3, np.ones((6, 8, 3)), np.ones((6, 8), bool))
    after = frame.to_video_frame().to_ndarray()
    expected = before.copy()
    expected[3:9, 5:13] = 235
    assert np.array_equal(after[:20], expected[:20])
    chroma, expected_chroma = after[20:].reshape(2, 10, 15), before[20:].reshape(2, 10, 15).copy()
    assert (chroma[:, 2:4, 3:6] == 128).all()
    expected_chroma[:, 1:5, 2:7] = chroma[:, 1:5, 2:7]
    assert np.array_equal(chroma, expected_chroma)
    assert np.array_equal(original.to_ndarray(), before)


@given(
    st.sampled_from([Fraction(2), Fraction(4, 3), Fraction(10, 11)]),
    orientations,
    offsets,
    offsets,
    side_lengths,
    side_lengths,
)
def test_anamorphic_paste_modifies_only_covered_pixels(pixel_aspect, orientation, left, top, width, height):
    geometry = Geometry(31, 21, orientation, pixel_aspect)
    frame = Frame(0, RgbRaster(NOISE // 2), geometry)
    frame.paste_region(left, top, np.ones((height, width, 3)), np.ones((height, width), bool))
    white_mask = (orientation.to_upright(frame.to_stored_pixels()) == 255).all(axis=2)
    pixel_size = np.divide(geometry.upright_size[::-1], white_mask.shape)
    y, x = (np.indices(white_mask.shape) + 0.5) * pixel_size[:, None, None]
    signed_distance = np.minimum.reduce([x - left, left + width - x, y - top, top + height - y])
    assert white_mask[signed_distance > 1e-6].all()
    assert not white_mask[signed_distance < -1e-6].any()


def test_paste_rejects_nan_only_in_masked_pixels():
    frame, linear = make_noise_frame(), np.array([[[np.nan] * 3, [9, 9, 9]]])
    with pytest.raises(ValueError, match="NaN"):
        frame.paste_region(0, 0, linear, np.array([[True, True]]))
    frame.paste_region(0, 0, linear, np.array([[False, True]]))
    assert frame.make_proxy(99)[0, :2].tolist() == [NOISE[0, 0].tolist(), [255] * 3]


def test_blend_after_flatten_is_included_in_stored_pixels():
    frame = make_noise_frame()
    frame.paste_region(0, 0, np.ones((2, 2, 3)), np.ones((2, 2), bool))
    frame.flatten_layers()
    frame.blend_region(1, 1, np.zeros((9, 9, 3)), np.full((9, 9), 0.5))
    expected = LINEAR_NOISE.copy()
    expected[:2, :2] = 1
    expected[1:10, 1:10] /= 2
    np.testing.assert_allclose(frame.to_stored_pixels(), 255 * linear_to_srgb(expected), atol=0.501)
