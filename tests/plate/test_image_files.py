import os
from fractions import Fraction

import av
import numpy as np
import OpenImageIO as oiio
import pytest
from PIL import Image

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.plate import open_plate, plan_output, read_photo

SKIN_COLOR = np.array([0.5, 0.25, 0.125])
PASTE_ROI = np.s_[4:20, 8:24]
NTSC_FRAME_RATE = Fraction(24000, 1001)


def paste_skin_patch(frame):
    frame.paste_region(8, 4, np.tile(SKIN_COLOR, (16, 16, 1)), np.ones((16, 16), bool))


def get_bytes_outside_roi(pixels, roi=PASTE_ROI):
    pixels = pixels.copy()
    pixels[roi] = 0
    return pixels.tobytes()


def make_noise_image(channel_count=3, size=(48, 64)):
    return (np.random.default_rng(0).normal(0.3, 4, (*size, channel_count))).astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("width", [64, 65, 66])
@pytest.mark.parametrize(
    ("suffix", "pixel_format"),
    [
        *(("dpx", name) for name in ("gbrp10le", "gbrp10be", "gbrp12le", "rgb48be", "rgba64le", "rgb24", "gray16le")),
        *(("exr", name) for name in ("gbrpf32le", "gbrapf32le")),
        *(("tif", name) for name in ("rgb24", "rgb48le", "rgba", "rgba64le", "gray16le", "ya8")),
        *(("png", name) for name in ("rgba64be", "ya16be")),
    ],
)
def test_output_preserves_bit_depth_and_pixels_outside_matte(tmp_path, media, suffix, pixel_format, width):
    for frame_number in (1001, 1002):
        source = media.make_ffmpeg_image(tmp_path / f"p.{frame_number}.{suffix}", pixel_format, (width, 48))
    media.write_plate(
        open_plate(tmp_path / f"p.%04d.{suffix}"), tmp_path / "out" / f"r.####.{suffix}", paste_skin_patch
    )
    assert sorted(file.name for file in (tmp_path / "out").iterdir()) == [f"r.1001.{suffix}", f"r.1002.{suffix}"]
    [before] = media.decode_video_frames(source)
    [after] = media.decode_video_frames(tmp_path / "out" / f"r.1002.{suffix}")
    assert [component.bits for component in after.format.components] == [
        component.bits for component in before.format.components
    ]
    before, after = (frame.to_ndarray(format="gbrapf32le") for frame in (before, after))
    assert get_bytes_outside_roi(after) == get_bytes_outside_roi(before)
    assert np.array_equal(after[..., 3], before[..., 3])
    expected_color = (
        np.full(3, SKIN_COLOR @ (0.2126, 0.7152, 0.0722)) if pixel_format.startswith(("gray", "ya")) else SKIN_COLOR
    )
    np.testing.assert_allclose(
        after[10, 10, :3], expected_color if suffix == "exr" else linear_to_srgb(expected_color), atol=0.004
    )


@pytest.mark.parametrize("pixel_format", ["gbrp10le", "gbrp12le"])
def test_dpx_code_values_round_trip_through_working_values(tmp_path, media, pixel_format):
    source = media.make_ffmpeg_image(tmp_path / "a.dpx", pixel_format)

    def paste_original_pixels(frame):
        frame.paste_region(0, 0, frame.read_region(0, 0, 64, 48), np.ones((48, 64), bool))

    result = media.write_plate(open_plate(source), tmp_path / "b.dpx", paste_original_pixels)
    assert np.array_equal(
        *(media.decode_video_frames(path)[0].to_ndarray(format="rgb48le") for path in (source, result))
    )


@pytest.mark.parametrize("compression", ["none", "piz", "zips", "dwaa", "b44", "pxr24"])
@pytest.mark.parametrize("pixel_type", ["half", "float"])
def test_exr_output_is_lossless_for_any_input_compression(tmp_path, media, compression, pixel_type):
    pixels = make_noise_image()
    if compression == "none":
        pixels[30, 30:33, 0] = pixels[10, 9:12, 0] = np.nan, np.inf, -np.inf
    source = media.make_image_file(tmp_path / "a.exr", pixels, pixel_type, compression=compression)
    plate = open_plate(source)
    assert np.isfinite(next(plate.read_frames()).sample_square(0, 0, 48, 20)).all()
    (_, before), (spec, after) = map(
        media.read_image_file, (source, media.write_plate(plate, tmp_path / "b.exr", paste_skin_patch))
    )
    assert str(spec.format) == pixel_type
    assert get_bytes_outside_roi(after) == get_bytes_outside_roi(before)
    assert (after[PASTE_ROI] == SKIN_COLOR).all()


def write_parts(path, parts):
    file = oiio.ImageOutput.create(str(path))
    assert file.open(str(path), tuple(spec for spec, _ in parts))
    for index, (spec, pixels) in enumerate(parts):
        assert index == 0 or file.open(str(path), spec, "AppendSubimage")
        assert file.write_image(pixels)
    assert file.close()


@pytest.mark.parametrize("origin", [(-6, -3), (12, 9)])
def test_exr_output_preserves_windows_parts_and_extra_channels(tmp_path, media, origin):
    layers = {"Z": ("depth.Z",), "main": (*(f"View.Combined.{name}" for name in "RGBA"), "View.Mist.Z")}
    parts = []
    for name, channels in layers.items():
        spec = oiio.ImageSpec(64, 48, len(channels), "float")
        spec.channelnames, spec["name"] = channels, name
        spec.channelformats = tuple(
            oiio.TypeDesc("float" if channel_name.endswith("Z") else "half") for channel_name in channels
        )
        spec.x, spec.y, spec.full_width, spec.full_height = *origin, 50, 40
        parts.append((spec, make_noise_image(len(channels)) / 3))
    write_parts(tmp_path / "a.exr", parts)
    plate = open_plate(tmp_path / "a.exr")
    assert (plate.width, plate.height) == (50, 40)
    x, y = origin
    actual = next(plate.read_frames()).to_stored_pixels()
    np.testing.assert_allclose(actual[20, 20], parts[1][1][20 - y, 20 - x, :4], rtol=1e-3)
    assert actual[0, 0].any() == (x < 0)

    media.write_plate(plate, tmp_path / "b.exr", paste_skin_patch)
    for part_index in range(2):
        (source_spec, before), (output_spec, after) = (
            media.read_image_file(tmp_path / name, part_index) for name in ("a.exr", "b.exr")
        )
        for field in ("roi", "roi_full", "channelnames", "channelformats"):
            assert getattr(output_spec, field) == getattr(source_spec, field)
        if part_index == 1:
            before[max(4 - y, 0) : 20 - y, max(8 - x, 0) : 24 - x, :3] = SKIN_COLOR
        assert np.array_equal(after, before)


@pytest.mark.parametrize("max_id", [2**24 - 1, 2**31 + 256])
def test_exr_integer_ids_are_preserved_or_rejected(tmp_path, media, max_id):
    spec = oiio.ImageSpec(64, 48, 4, "float")
    spec.channelnames, spec.alpha_channel = ("R", "G", "B", "id"), -1
    spec.channelformats = tuple(map(oiio.TypeDesc, ("half", "half", "half", "uint")))
    write_parts(tmp_path / "a.exr", [(spec, np.random.default_rng(0).integers(0, max_id, (48, 64, 4), np.uint32))])
    if max_id > 2**24:
        with pytest.raises(UserError, match="channel id"):
            plan_output(tmp_path / "b.exr", open_plate(tmp_path / "a.exr"))
    else:
        media.write_plate(open_plate(tmp_path / "a.exr"), tmp_path / "b.exr")
        ids = [oiio.ImageInput.open(str(tmp_path / name)).read_image(0, 0, 3, 4, "uint") for name in ("a.exr", "b.exr")]
        assert np.array_equal(*ids)


@pytest.mark.parametrize("suffix", ["exr", "dpx", "tif", "png"])
def test_output_preserves_metadata_except_paths_and_thumbnails(tmp_path, media, suffix):
    source = media.make_image_file(
        tmp_path / f"a.{suffix}",
        media.make_test_image(),
        "half" if suffix == "exr" else None,
        Copyright="Studio 1/2",
        ImageDescription="/mnt/secret/a.nk",
        DocumentName=r"from D:\secret\a.nk",
        dpx__UserData=("uint8[16]", np.frombuffer(b"secret thumbnail", np.uint8)),
    )
    result = media.write_plate(open_plate(source), tmp_path / f"b.{suffix}")
    assert media.read_image_file(result)[0]["Copyright"] == "Studio 1/2"
    assert b"secret" in source.read_bytes()
    assert b"secret" not in result.read_bytes()
    assert tmp_path.name.encode() not in result.read_bytes()


@pytest.mark.parametrize("suffix", ["exr", "dpx"])
@pytest.mark.parametrize("start_timecode", ["01:00:00:22", "01:00:59;28"])
def test_frame_rate_and_timecode_round_trip_through_image_sequence(tmp_path, media, suffix, start_timecode):
    frame_rate, expected_timecode = (
        (NTSC_FRAME_RATE, "01:00:01:00") if ";" not in start_timecode else (Fraction(30000, 1001), "01:01:00;02")
    )
    video_path = media.make_video(tmp_path / "a.mov", 4, frame_rate=frame_rate, timecode=start_timecode)
    media.write_plate(open_plate(video_path), tmp_path / "out" / f"####.{suffix}")
    if suffix == "dpx":
        assert media.read_image_file(tmp_path / "out" / "0002.dpx")[0]["dpx:TimeCode"] == expected_timecode
    with av.open(media.write_plate(open_plate(tmp_path / "out", (2, 3)), tmp_path / "b.mov")) as container:
        video_stream = container.streams.video[0]
        assert (video_stream.average_rate, video_stream.metadata["timecode"]) == (frame_rate, expected_timecode)


def test_dpx_without_industry_headers_is_written_without_timecode(tmp_path, media):
    plate = open_plate(media.make_ffmpeg_image(tmp_path / "a.dpx", "rgb48le"))
    assert (plate.frame_rate, plate.get_timecode(0)) == (24, None)
    assert media.read_image_file(media.write_plate(plate, tmp_path / "b.dpx"))[0].getattribute("smpte:TimeCode") is None


@pytest.mark.parametrize(
    ("suffix", "pixel_format"), [("exr", "gbrpf32le"), ("dpx", "gbrp10le"), ("tif", "rgb24"), ("png", "rgb24")]
)
def test_image_formats_preserve_pixel_aspect(tmp_path, media, suffix, pixel_format):
    plate = open_plate(media.make_ffmpeg_image(tmp_path / f"a.{suffix}", pixel_format, (32, 48), Fraction(2)))
    assert (plate.width, plate.height) == (64, 48)
    for output_suffix in ("exr", "dpx", "tif", "png"):
        assert open_plate(media.write_plate(plate, tmp_path / f"b.{output_suffix}")).geometry == plate.geometry


def test_dpx_output_of_rotated_video_uses_stored_orientation(tmp_path, media):
    video_plate = open_plate(media.make_video(tmp_path / "a.mp4", 1, rotation=(90,)))
    result = open_plate(media.write_plate(video_plate, tmp_path / "b.dpx"))
    assert np.array_equal(next(result.read_frames()).make_proxy(64), next(video_plate.read_frames()).to_stored_pixels())


@pytest.mark.parametrize("suffix", ["exr", "tif", "png"])
def test_image_output_of_rotated_video_preserves_geometry_and_pixels(tmp_path, media, suffix):
    video_plate = open_plate(media.make_video(tmp_path / "a.mp4", 1, rotation=(90,)))
    result = open_plate(media.write_plate(video_plate, tmp_path / f"b.{suffix}"))
    assert result.geometry == video_plate.geometry
    np.testing.assert_allclose(
        *(next(plate.read_frames()).read_region(0, 0, 48, 64) for plate in (video_plate, result)), atol=0.004
    )


def test_alpha_is_premultiplied_in_exr_and_straight_in_png(tmp_path, media):
    original = np.dstack([media.make_test_image(), media.make_test_image()[..., 0]])
    Image.fromarray(original).save(tmp_path / "a.png")
    exr_path = media.write_plate(open_plate(tmp_path / "a.png"), tmp_path / "b.exr")
    alpha = original[..., 3:] / 255
    np.testing.assert_allclose(
        media.read_image_file(exr_path)[1][..., :3], srgb_to_linear(original[..., :3] / 255) * alpha, rtol=1e-3
    )
    round_trip_path = media.write_plate(open_plate(exr_path), tmp_path / "c.png")
    np.testing.assert_allclose(media.read_image_file(round_trip_path)[1] * 255, original, atol=0.2)


def test_exr_to_float_tiff_conversion_is_lossless(tmp_path, media):
    result = media.write_plate(
        open_plate(media.make_image_file(tmp_path / "a.exr", make_noise_image())), tmp_path / "b.tif"
    )
    assert np.array_equal(
        media.read_image_file(media.write_plate(open_plate(result), tmp_path / "c.tif"))[1], make_noise_image()
    )


def test_jpeg_sequence_with_non_ascii_path_is_read(tmp_path, media):
    directory = tmp_path / "плейт 镜头?a=b"
    directory.mkdir()
    for frame_number in (1, 2):
        Image.fromarray(media.make_test_image(frame_number)).save(directory / f"é 100%.{frame_number}.JPG", quality=98)
    media.write_plate(open_plate(directory), directory / "out" / "é 100%.#.tif")
    assert (
        np.abs(np.asarray(Image.open(directory / "out" / "é 100%.2.tif"), float) - media.make_test_image(2)).mean() < 1
    )


def test_read_photo_accepts_exr_frame(tmp_path, media):
    linear = srgb_to_linear(media.make_test_image() / 255).astype(np.float32)
    np.testing.assert_allclose(read_photo(media.make_image_file(tmp_path / "a.exr", linear)), linear, atol=1e-6)


@pytest.mark.parametrize(
    ("name", "pixel_format"),
    [("a.exr", "gbrpf32le"), ("a.dpx", "gbrp10le"), ("a.dpx", "gbrp12le"), ("a.tif", "rgb48le"), ("a.png", "rgb24")],
)
@pytest.mark.parametrize("retained_fraction", [0.01, 0.5, 0.97])
def test_image_reader_rejects_truncated_files(tmp_path, media, name, pixel_format, retained_fraction):
    path = media.make_ffmpeg_image(tmp_path / name, pixel_format)
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * retained_fraction)])
    with pytest.raises(UserError, match=rf"{name}: .*truncated[^\n]*$"):
        list(open_plate(path).read_frames())


def test_open_plate_rejects_unsupported_channels_and_pixel_types(tmp_path, media):
    with pytest.raises(UserError, match="no R, G and B"):
        open_plate(media.make_image_file(tmp_path / "a.exr", make_noise_image(2), channel_names=("u", "v")))
    Image.new("I", (8, 8)).save(tmp_path / "a.tif")
    with pytest.raises(UserError, match="expected 8 to 16 bits"):
        open_plate(tmp_path / "a.tif")
    media.make_image_file(tmp_path / "p.1.tif", make_noise_image())
    media.make_image_file(tmp_path / "p.2.tif", media.make_test_image())
    with pytest.raises(UserError, match="mixes"):
        open_plate(tmp_path / "p.#.tif")


def test_dpx_with_declared_row_padding_round_trips(tmp_path, media):
    source = media.make_ffmpeg_image(tmp_path / "a.dpx", "rgb48le", (65, 48))
    data = bytearray(source.read_bytes())
    data[812:816] = (2).to_bytes(4, "little")
    source.write_bytes(data)
    result = media.write_plate(open_plate(source), tmp_path / "b.dpx")
    assert np.array_equal(*(media.decode_video_frames(path)[0].to_ndarray() for path in (source, result)))
    assert np.array_equal(*(next(open_plate(path).read_frames()).to_stored_pixels() for path in (source, result)))


@pytest.mark.parametrize("header_string", [b"lens", b"mask", b"acescg"])
def test_open_plate_rejects_exr_with_non_utf8_header_name(tmp_path, media, header_string):
    path = media.make_image_file(
        tmp_path / "a.exr", make_noise_image(4), channel_names=(*"RGB", "mask"), lens="50", colorInteropID="acescg"
    )
    path.write_bytes(path.read_bytes().replace(header_string, header_string[:-1] + b"\xff"))
    with pytest.raises(UserError, match="header is corrupt"):
        open_plate(path)


@pytest.mark.parametrize("suffix", ["exr", "png"])
def test_latin_1_directory_and_attribute_are_supported(tmp_path, media, suffix):
    source_path = media.make_image_file(tmp_path / "ascii" / "a.exr", make_noise_image(), note="cafe")
    source_path.write_bytes(source_path.read_bytes().replace(b"cafe", b"caf\xe9"))
    directory = source_path.parent.rename(tmp_path / os.fsdecode(b"d\xe9cor"))
    result = media.write_plate(open_plate(directory / "a.exr"), directory / f"b.{suffix}")
    assert open_plate(result).width == make_noise_image().shape[1]
