import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb
from gswap_core.plate import open_plate, validation


def read_frame_as_srgb(frame, plate):
    return linear_to_srgb(frame.read_region(0, 0, plate.width, plate.height)) * 255


def capture_open_error(path, requested_range=None):
    with pytest.raises(UserError) as exception_info:
        open_plate(path, requested_range)
    assert "\n" not in str(exception_info.value)
    return str(exception_info.value)


@pytest.mark.parametrize(
    ("codec", "pixel_format", "color_tags"),
    [
        ("libx264", "yuv420p", (2, 1, 2, 2)),
        ("libx264", "yuv420p", (1, 1, 1, 1)),
        ("libx264", "yuv420p", (1, 2, 1, 1)),
        ("libx264", "yuv420p10le", (9, 1, 1, 1)),
        ("libx265", "yuv420p10le", (1, 1, 1, 1)),
        ("libx265", "yuv444p12le", (1, 1, 1, 1)),
        ("dnxhd", "yuv422p10le", (1, 1, 1, 1)),
        ("prores_ks", "yuv422p10le", (1, 1, 1, 1)),
        ("prores_ks", "yuva444p10le", (1, 1, 1, 1)),
        ("rawvideo", "uyvy422", (6, 1, 6, 6)),
        ("png", "rgb48be", (2, 2, 2, 2)),
    ],
)
def test_video_is_decoded_according_to_color_tags(tmp_path, media, codec, pixel_format, color_tags):
    size = (256, 120)
    plate = open_plate(media.make_video(tmp_path / "a.mov", 1, size, codec, pixel_format, color_tags=color_tags))
    [frame] = plate.read_frames()
    for actual in (read_frame_as_srgb(frame, plate), frame.make_proxy(256), frame.to_stored_pixels()[..., :3] / 1.0):
        error = (actual / 257 if actual.max() > 256 else actual) - media.make_test_image(0, *size).astype(float)
        # FFmpeg's decoding of the full-range clip has a mean error of 1.17 code values.
        assert np.abs(error.mean(axis=(0, 1))).max() < 1.2
        assert np.abs(error).mean() < 1.5


def test_video_reader_preserves_12_bit_precision(tmp_path):
    luma_codes = np.arange(2048, 2048 + 16, dtype=np.uint16)
    with av.open(tmp_path / "a.mkv", "w") as container:
        stream = container.add_stream("ffv1", 24, width=16, height=16, pix_fmt="yuv444p12le")
        frame = av.VideoFrame(16, 16, "yuv444p12le")
        for plane, row_values in zip(frame.planes, (luma_codes, 2048, 2048), strict=True):
            np.frombuffer(plane, np.uint16).reshape(-1, plane.line_size // 2)[:, :16] = row_values
        container.mux(stream.encode(frame) + stream.encode(None))
    [frame] = open_plate(tmp_path / "a.mkv").read_frames()
    np.testing.assert_allclose(
        linear_to_srgb(frame.read_region(0, 0, 16, 1))[0, :, 1], (luma_codes - 256) / 3504, atol=2e-5
    )


@pytest.mark.parametrize(
    ("name", "codec", "options"),
    [
        ("a.mp4", "libx264", {"x264-params": "keyint=6:open-gop=1:bframes=3:b-adapt=0"}),
        ("a.mkv", "libx264", {"x264-params": "keyint=6:open-gop=1:bframes=3:b-adapt=0"}),
        ("a.avi", "libx264", {}),
        ("a.ts", "libx264", {}),
        ("a.h264", "libx264", {}),
        ("a.mpg", "mpeg2video", {"bf": "2", "g": "6"}),
    ],
)
def test_video_frame_range_is_frame_accurate(tmp_path, media, name, codec, options):
    path = media.make_video(tmp_path / name, 15, codec=codec, options=options)
    full_plate = open_plate(path)
    assert (full_plate.frame_numbers, full_plate.frame_rate) == (range(15), 25)
    assert full_plate.is_video and full_plate.files == [path]
    proxies = [frame.make_proxy(64) for frame in full_plate.read_frames()]
    for actual, expected in zip(proxies, media.decode_video_frames(path), strict=True):
        assert np.abs(actual - media.frame_to_rgb(expected)).mean() < 1.2
    for first_frame_number in range(1, 14):
        frames = list(open_plate(path, (first_frame_number, first_frame_number + 1)).read_frames())
        assert [frame.frame_number for frame in frames] == [first_frame_number, first_frame_number + 1]
        assert np.array_equal(
            [frame.make_proxy(64) for frame in frames], proxies[first_frame_number : first_frame_number + 2]
        )


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_rotation_tags_are_applied(tmp_path, media, degrees, mirrored):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", 1, rotation=(degrees, mirrored)))
    expected = np.rot90(media.make_test_image(), degrees // 90)[:, :: -1 if mirrored else 1]
    [frame] = plate.read_frames()
    assert (plate.height, plate.width) == expected.shape[:2]
    assert np.abs(read_frame_as_srgb(frame, plate) - expected).mean() < 1.5
    assert np.abs(frame.make_proxy(100) - expected.astype(float)).mean() < 1.5


@pytest.mark.parametrize(("stored_size", "pixel_aspect"), [((32, 48), Fraction(2)), ((64, 24), Fraction(1, 2))])
def test_pixel_aspect_is_applied(tmp_path, media, stored_size, pixel_aspect):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", 1, size=stored_size, pixel_aspect=pixel_aspect))
    assert (plate.width, plate.height) == (64, 48)
    assert np.abs(read_frame_as_srgb(next(plate.read_frames()), plate) - media.make_test_image()).mean() < 2


@pytest.mark.parametrize("name", ["p.####.png", "p.%04d.png", "p.10000.png", "."])
def test_sequence_opens_from_pattern_frame_or_directory(tmp_path, media, name):
    media.make_sequence(tmp_path, range(9998, 10002))
    (tmp_path / "._p.0001.png").write_text("a Finder sidecar")
    plate = open_plate(tmp_path / name, (9999, 10001))
    assert (plate.frame_numbers, plate.frame_rate, plate.is_video) == (range(9999, 10002), 24, False)
    assert [file.name for file in plate.files] == ["p.9998.png", "p.9999.png", "p.10000.png", "p.10001.png"]
    for _ in range(2):
        assert np.array_equal(
            [frame.make_proxy(64) for frame in plate.read_frames()], [media.make_test_image(i) for i in (1, 2, 3)]
        )


def test_single_image_opens_as_one_frame_plate(tmp_path, media):
    assert open_plate(media.make_sequence(tmp_path, [0], "image.png") / "image.png").frame_numbers == range(1)


def test_fingerprint_depends_only_on_content_and_frame_range(tmp_path, media):
    directory = media.make_sequence(tmp_path / "a")
    original_fingerprint = open_plate(directory).compute_fingerprint()
    assert open_plate(shutil.copytree(directory, tmp_path / "b")).compute_fingerprint() == original_fingerprint
    assert open_plate(directory, (1, 2)).compute_fingerprint() != original_fingerprint
    shutil.copy(directory / "p.0001.png", directory / "p.0003.png")
    assert open_plate(directory).compute_fingerprint() != original_fingerprint
    video_path = media.make_video(tmp_path / "a.mp4")
    assert open_plate(video_path, (0, 1)).compute_fingerprint() != open_plate(video_path, (1, 2)).compute_fingerprint()


@pytest.mark.parametrize("name", ["a.mp4", "a.png"])
@pytest.mark.parametrize(
    ("content", "expected_message"), [(None, "No such file"), (b"", "empty"), (b"plain text" * 9, "not a")]
)
def test_open_plate_rejects_missing_empty_and_non_media_files(tmp_path, name, content, expected_message):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    message = capture_open_error(tmp_path / name)
    assert name in message
    assert expected_message in message


@pytest.mark.parametrize(
    ("name", "video_options"),
    [
        ("a.mp4", {}),
        ("a.mp4", {"muxer_options": {"movflags": "faststart"}}),
        ("a.mkv", {}),
        ("a.ts", {}),
        ("a.avi", {"codec": "ffv1"}),
        ("a.gif", {"codec": "gif", "pixel_format": "rgb8"}),
    ],
)
def test_open_plate_rejects_truncated_video(tmp_path, media, name, video_options):
    path = media.make_video(tmp_path / name, 30, **video_options)
    assert len(open_plate(path).frame_numbers) == 30
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4 + 1])
    assert "truncated" in capture_open_error(path)


def test_open_plate_rejects_audio_only_file(tmp_path, media):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream("aac", 48_000, layout="mono")
        frame = av.AudioFrame.from_ndarray(media.make_chirp(0.1)[None], "flt", "mono")
        frame.sample_rate = 48_000
        container.mux(stream.encode(frame) + stream.encode(None))
    assert "only audio" in capture_open_error(tmp_path / "a.mp4")


def test_open_plate_rejects_protocols_and_playlists(tmp_path, media, monkeypatch):
    monkeypatch.chdir(tmp_path)
    media.make_video(tmp_path / "a.ts")
    assert "No such file" in capture_open_error(Path("concat:a.ts|a.ts"))
    Path("list.mp4").write_text("ffconcat version 1.0\nfile a.ts\n")
    Path("list.m3u8").write_text("#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\na.ts\n#EXT-X-ENDLIST\n")
    assert "not a video" in capture_open_error(Path("list.mp4"))
    assert "not a video" in capture_open_error(Path("list.m3u8"))


def test_open_plate_rejects_invalid_sequences(tmp_path, media):
    assert "contains no EXR" in capture_open_error(tmp_path)
    assert "no frames match" in capture_open_error(tmp_path / "p.####.png")
    media.make_sequence(tmp_path, (1, 2, 4, 5, 6))
    assert "frame 3 is missing" in capture_open_error(tmp_path)
    assert "outside the clip, which has 1-6" in capture_open_error(tmp_path, (0, 2))
    assert "ends before it starts" in capture_open_error(tmp_path, (2, 1))
    Image.new("RGB", (8, 8)).save(tmp_path / "p.0005.png")
    assert "p.0005.png: the size is 8x8" in capture_open_error(tmp_path, (4, 5))
    (tmp_path / "p.0002.png").write_bytes((tmp_path / "p.0001.png").read_bytes()[:-20])
    assert "p.0002.png: the PNG file is truncated" in capture_open_error(tmp_path, (1, 2))
    media.make_sequence(tmp_path, [1], "q{}.png")
    assert "multiple sequences" in capture_open_error(tmp_path)
    media.make_sequence(tmp_path, [1], "p.{}.png")
    assert "duplicate frame number 1" in capture_open_error(tmp_path / "p.####.png")


def test_open_plate_enforces_size_and_frame_limits(tmp_path, media, monkeypatch):
    assert "20002x4 exceeds the limit" in capture_open_error(
        media.make_image_file(tmp_path / "wide.png", media.make_test_image(0, 20_002, 4))
    )
    video_path = media.make_video(tmp_path / "a.mkv")
    assert "outside the clip, which has 0-5" in capture_open_error(video_path, (2, 6))
    assert "exceeds the limit" in capture_open_error(media.make_video(tmp_path / "wide.mkv", 1, (20_002, 4), "ffv1"))
    monkeypatch.setattr(validation, "MAX_FRAME_COUNT", 2)
    assert "limit of 2 frames" in capture_open_error(video_path)
    assert "limit of 2 frames" in capture_open_error(media.make_sequence(tmp_path / "long"))


@pytest.fixture(scope="module", params=["a.png", "a.exr", "a.dpx", "a.tif", "a.mp4", "a.mkv"])
def fuzz_input_file(request, tmp_path_factory, media):
    path = tmp_path_factory.mktemp("fuzz") / request.param
    if path.suffix not in (".mp4", ".mkv"):
        media.make_image_file(path, media.make_test_image(0, 8, 8), Copyright="a studio")
    else:
        media.make_video(path, audio_codecs=["aac"])
    return path, path.read_bytes()


@settings(max_examples=60)
@given(edits=st.lists(st.tuples(st.floats(0, 1, exclude_max=True), st.integers(0, 255)), min_size=1, max_size=8))
def test_corrupted_file_is_fully_decoded_or_rejected(fuzz_input_file, edits):
    path, original_bytes = fuzz_input_file
    data = bytearray(original_bytes)
    for relative_offset, value in edits:
        data[int(relative_offset * len(data))] = value
    path.write_bytes(data)
    try:
        plate = open_plate(path)
        assert [frame.frame_number for frame in plate.read_frames()] == list(plate.frame_numbers)
    except UserError as error:
        assert str(error).startswith(str(path))


def test_decoded_real_clips_match_ffmpeg(shared_directory, media):
    for path in sorted((shared_directory / "clips").iterdir()):
        plate = open_plate(path, (0, 0))
        with av.open(path) as container:
            expected = media.frame_to_rgb(next(container.decode(video=0))).clip(0, 255)
        assert np.abs(read_frame_as_srgb(next(plate.read_frames()), plate) - expected).mean() < 1, path.name
