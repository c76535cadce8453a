import os
import tracemalloc
from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from PIL import Image, ImageCms, ImageOps

from gswap_core.errors import UserError
from gswap_core.image.color import linear_to_srgb, srgb_to_linear
from gswap_core.plate import open_plate, plan_output, write_png, write_video
from gswap_core.plate.timecode import advance_timecode
from gswap_core.utils.atomic_write import write_atomically

VIDEO_NAMES = ["out.mp4", "out.mov", "out.mkv"]
PROVENANCE_TAGS = {"DigitalSourceType": "compositeWithTrainedAlgorithmicMedia", "Software": "é 镜头"}
NTSC_FRAME_RATE = Fraction(24000, 1001)
SKIN_COLOR = np.array([200, 140, 110])


def paste_skin_patch(frame):
    frame.paste_region(8, 4, np.tile(srgb_to_linear(SKIN_COLOR / 255), (16, 16, 1)), np.ones((16, 16), bool))


def get_color_tags(frame):
    return frame.colorspace, frame.color_range, frame.color_primaries, frame.color_trc


def frame_to_yuv(frame):
    """Return `frame` as Y'CbCr on the 8-bit limited-range scale."""
    planes = frame.reformat(format="yuv444p16le", src_color_range=frame.color_range, dst_color_range=1).to_ndarray()
    return np.moveaxis(planes, 0, 2) / 256


def read_audio_samples(path, track_index=0):
    """Return the audio samples of the track `track_index`, starting at the time of the first video frame."""
    with av.open(path) as container:
        start_time = container.streams.video[0].start_time * container.streams.video[0].time_base
        resampler = av.AudioResampler("flt")
        frames = [
            resampled_frame
            for frame in container.decode(audio=track_index)
            for resampled_frame in resampler.resample(frame)
        ]
    samples = np.concatenate([frame.to_ndarray()[0] for frame in frames])
    return samples[round((start_time - frames[0].time) * 48_000) :]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
@pytest.mark.parametrize("channel_count", [1, 3, 4])
def test_png_output_is_lossless_outside_pasted_region(tmp_path, dtype, channel_count):
    white_level = np.iinfo(dtype).max
    original = np.random.default_rng(0).integers(0, white_level + 1, (33, 41, channel_count), dtype)
    cv2.imwrite(str(tmp_path / "p.1001.png"), original)
    plate = open_plate(tmp_path)
    output = plan_output(tmp_path / "out" / "r.%05d.png", plate)
    assert output.files == [tmp_path / "out" / "r.01001.png"]
    with output.open_writer({}) as write_frame:
        [frame] = plate.read_frames()
        paste_skin_patch(frame)
        write_frame(frame)
    result = np.atleast_3d(cv2.imread(str(output.files[0]), cv2.IMREAD_UNCHANGED))
    expected_color = (
        SKIN_COLOR[::-1]
        if channel_count > 1
        else linear_to_srgb(srgb_to_linear(SKIN_COLOR / 255) @ (0.2126, 0.7152, 0.0722)) * 255
    )
    original[4:20, 8:24, :3] = np.rint(expected_color / 255 * white_level)
    assert result.dtype == dtype
    assert np.array_equal(result, original)


@pytest.mark.parametrize("mode", ["P", "LA", "1"])
def test_palette_gray_alpha_and_1_bit_pngs_preserve_pixels(tmp_path, media, mode):
    image = Image.fromarray(np.dstack([media.make_test_image(), media.make_test_image()[..., 0]])).convert(mode)
    image.save(tmp_path / "a.png")
    media.write_plate(open_plate(tmp_path / "a.png"), tmp_path / "b.png", paste_skin_patch)
    before, after = (np.asarray(Image.open(tmp_path / name).convert("RGBA")) for name in ("a.png", "b.png"))
    assert np.array_equal(after[20:], before[20:])
    assert np.array_equal(after[..., 3], before[..., 3])
    assert after[10, 10, :3].tolist() == (SKIN_COLOR.tolist() if mode == "P" else [154] * 3)


def test_png_output_contains_provenance_tags_and_icc_profile(tmp_path, media):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.fromarray(media.make_test_image()).save(tmp_path / "a.png", icc_profile=profile)
    result = Image.open(
        media.write_plate(open_plate(tmp_path / "a.png"), tmp_path / "b.png", provenance_tags=PROVENANCE_TAGS)
    )
    assert result.text.items() >= PROVENANCE_TAGS.items()
    assert result.info["icc_profile"] == profile


@pytest.mark.parametrize("name", VIDEO_NAMES)
@pytest.mark.parametrize(
    ("pixel_format", "size", "color_tags"),
    [
        ("yuv420p", (256, 192), (1, 1, 1, 1)),
        ("yuv420p", (256, 192), (5, 2, 5, 6)),
        ("yuv420p10le", (256, 192), (9, 1, 9, 18)),
        ("yuv444p", (321, 181), (6, 1, 6, 6)),
    ],
)
def test_video_output_preserves_tags_bit_depth_and_color(tmp_path, media, name, pixel_format, size, color_tags):
    source = media.make_video(tmp_path / "a.mp4", 2, size, pixel_format=pixel_format, color_tags=color_tags)
    first_output = media.write_plate(open_plate(source), tmp_path / name, paste_skin_patch)
    second_output = media.write_plate(open_plate(first_output), tmp_path / "second" / name)
    before, after = media.decode_video_frames(source)[0], media.decode_video_frames(second_output)[0]
    if name.endswith(".mov"):
        assert get_color_tags(after) == (color_tags[0], 1, *color_tags[2:])
    else:
        assert (get_color_tags(after), after.format.name) == (color_tags, before.format.name)
    assert np.abs((frame_to_yuv(after) - frame_to_yuv(before))[24:].mean(axis=(0, 1))).max() < 0.5
    pasted = linear_to_srgb(next(open_plate(second_output).read_frames()).read_region(12, 8, 8, 8)) * 255
    assert np.abs(pasted.mean(axis=(0, 1)) - SKIN_COLOR).max() < 5


@pytest.mark.parametrize("name", VIDEO_NAMES)
def test_video_output_preserves_rate_geometry_timecode_and_audio_tracks(tmp_path, media, name):
    directory = tmp_path / "плейт 镜头"
    directory.mkdir()
    source = media.make_video(
        directory / "é 100%.mov",
        8,
        frame_rate=NTSC_FRAME_RATE,
        audio_codecs=["pcm_s24le", "aac"],
        pixel_aspect=Fraction(2),
        rotation=(90,),
        timecode="01:00:00:22",
    )
    result = media.write_plate(open_plate(source, (3, 7)), directory / f"%d {name}", provenance_tags=PROVENANCE_TAGS)
    with av.open(result) as container:
        video_stream = container.streams.video[0]
        assert (video_stream.guessed_rate, video_stream.sample_aspect_ratio) == (NTSC_FRAME_RATE, 2)
        assert len(container.streams.audio) == 2
        tags = {key.lower(): value for key, value in (container.metadata | video_stream.metadata).items()}
        frames = list(container.decode(video_stream))
    assert tags["timecode"] == "01:00:01:01"
    assert all(tags[key.lower()] == value for key, value in PROVENANCE_TAGS.items())
    assert [(frame.width, frame.height, frame.rotation) for frame in frames] == [(64, 48, 90)] * 5
    assert tmp_path.name.encode() not in result.read_bytes()


@pytest.mark.parametrize("name", VIDEO_NAMES)
def test_video_output_preserves_variable_timestamps(tmp_path, media, name):
    source = media.make_video(tmp_path / "a.mp4", timestamps=[0, 1, 2, 3, 6, 9, 10, 20])
    result = media.write_plate(open_plate(source), tmp_path / name)
    assert [frame.time for frame in media.decode_video_frames(result)] == [
        frame.time for frame in media.decode_video_frames(source)
    ]


def test_rounded_timestamps_are_restored_to_exact_frame_rate(tmp_path, media):
    result = media.write_plate(
        open_plate(media.make_video(tmp_path / "a.mkv", 20, frame_rate=NTSC_FRAME_RATE)), tmp_path / "out.mp4"
    )
    assert [frame.pts * frame.time_base for frame in media.decode_video_frames(result)] == [
        i / NTSC_FRAME_RATE for i in range(20)
    ]


@pytest.mark.parametrize("name", VIDEO_NAMES)
@pytest.mark.parametrize("codec", ["aac", "pcm_s16le"])
@pytest.mark.parametrize("requested_range", [(0, 24), (7, 18)])
def test_trimmed_audio_is_synchronized_with_video(tmp_path, media, name, codec, requested_range):
    source = media.make_video(tmp_path / "a.mov", 25, audio_codecs=[codec])
    actual = read_audio_samples(media.write_plate(open_plate(source, requested_range), tmp_path / name))
    expected = media.make_chirp(1)[requested_range[0] * 1920 : (requested_range[1] + 1) * 1920]
    # A lossy codec pads its last packet, and Matroska rounds timestamps to milliseconds.
    assert 0 <= len(actual) - len(expected) + 48 < 1024 + 96
    lag = np.correlate(actual[1000:7000], expected[2000:6000]).argmax() - 1000
    assert abs(lag) <= (48 if name.endswith(".mkv") else 0)


def test_audio_is_copied_if_supported_and_transcoded_otherwise(tmp_path, media):
    def read_audio_packets(path):
        with av.open(path) as container:
            return [bytes(packet) for packet in container.demux(audio=0) if packet.size]

    source = media.make_video(tmp_path / "a.mp4", audio_codecs=["aac"])
    result = media.write_plate(open_plate(source), tmp_path / "copy.mp4")
    assert read_audio_packets(result) == read_audio_packets(source)
    source = media.make_video(tmp_path / "a.mpg", 25, codec="mpeg1video", audio_codecs=["mp2"])
    actual = read_audio_samples(media.write_plate(open_plate(source), tmp_path / "out.mp4"))
    expected = read_audio_samples(source)
    assert np.corrcoef(actual[:40_000], expected[:40_000])[0, 1] > 0.99


def test_png_output_of_rotated_anamorphic_video_has_geometry_tags(tmp_path, media):
    video_plate = open_plate(media.make_video(tmp_path / "a.mp4", 2, rotation=(90,), pixel_aspect=Fraction(2)))
    media.write_plate(video_plate, tmp_path / "out" / "####.png")
    image = Image.open(tmp_path / "out" / "0000.png")
    assert (image.size, image.info["aspect"]) == ((64, 48), (2, 4))
    assert np.abs(np.asarray(ImageOps.exif_transpose(image), float) - np.rot90(media.make_test_image())).mean() < 1.5
    assert open_plate(tmp_path / "out").geometry == video_plate.geometry


@pytest.mark.parametrize("name", VIDEO_NAMES)
@pytest.mark.parametrize("size", [(256, 192), (129, 192), (256, 127)])
def test_write_video_preserves_frame_rate_tags_and_color(tmp_path, media, name, size):
    images = [media.make_test_image(index, *size) for index in range(3)]
    write_video(tmp_path / "new" / name, iter(images), NTSC_FRAME_RATE, PROVENANCE_TAGS)
    with av.open(tmp_path / "new" / name) as container:
        assert container.streams.video[0].guessed_rate == NTSC_FRAME_RATE
        assert set(PROVENANCE_TAGS.values()) <= set(container.metadata.values())
        error = np.array([media.frame_to_rgb(frame) for frame in container.decode(video=0)]) - images
    assert np.abs(error.mean(axis=(0, 1, 2))).max() < 0.6


def test_image_sequence_converts_to_video(tmp_path, media):
    result = media.write_plate(open_plate(media.make_sequence(tmp_path / "in", (1001, 1002))), tmp_path / "out.mp4")
    frames = media.decode_video_frames(result)
    assert [frame.pts * frame.time_base for frame in frames] == [0, Fraction(1, 24)]
    assert np.abs(media.frame_to_rgb(frames[1]) - media.make_test_image(1)).mean() < 1.5


def test_write_png_preserves_pixels_and_tags(tmp_path, media):
    write_png(tmp_path / "a.png", media.make_test_image(), PROVENANCE_TAGS)
    assert np.array_equal(Image.open(tmp_path / "a.png"), media.make_test_image())
    assert Image.open(tmp_path / "a.png").text.items() >= PROVENANCE_TAGS.items()


def test_plan_output_rejects_invalid_paths_without_creating_files(tmp_path, media):
    video_path, photo_path = media.make_video(tmp_path / "a.mp4"), tmp_path / "0002.png"
    photo_path.write_text("a photo")
    (tmp_path / "symlink.mp4").symlink_to(video_path)
    os.link(video_path, tmp_path / "hard_link.mp4")
    (tmp_path / "directory.mp4").mkdir()
    initial_paths, plate = set(tmp_path.iterdir()), open_plate(video_path)
    for name, expected_message in {
        "out.xyz": "unknown output format",
        "out.png": "use a pattern",
        "a.mp4": "would overwrite",
        "new/../a.mp4": "would overwrite",
        "symlink.mp4": "would overwrite",
        "hard_link.mp4": "would overwrite",
        "####.png": "would overwrite",
        "directory.mp4": "is a directory",
        "a.mp4/out.mp4": "cannot be written",
        "new/../a.mp4/out.mp4": "cannot be written",
        f"new/{'x' * 300}.mp4": "cannot be written",
    }.items():
        with pytest.raises(UserError, match=expected_message):
            plan_output(tmp_path / name, plate, [photo_path])
    plan_output(tmp_path / "new" / "out.mp4", plate)
    assert set(tmp_path.iterdir()) == initial_paths


def test_plan_output_rejects_size_unsupported_by_codec(tmp_path):
    Image.new("RGB", (18_000, 2)).save(tmp_path / "a.png")
    with pytest.raises(UserError, match="does not support"):
        plan_output(tmp_path / "out.mp4", open_plate(tmp_path / "a.png"))


@pytest.mark.parametrize("name", ["out.mp4", "####.png"])
@pytest.mark.parametrize("interrupted", [True, False])
def test_incomplete_write_preserves_existing_files(tmp_path, media, name, interrupted):
    plate = open_plate(media.make_video(tmp_path / "a.mp4", audio_codecs=["aac"]))
    output = plan_output(tmp_path / name, plate)
    output.files[0].write_text("previous content")
    with pytest.raises(KeyboardInterrupt if interrupted else ValueError), output.open_writer({}) as write_frame:
        for frame in list(plate.read_frames())[:-1]:
            write_frame(frame)
        if interrupted:
            raise KeyboardInterrupt
    assert output.files[0].read_text() == "previous content"
    assert set(tmp_path.iterdir()) == {plate.path, output.files[0]}


def test_atomic_write_replaces_file_only_on_success(tmp_path):
    path = tmp_path / "new" / "a.npz"
    with write_atomically(path) as temporary_path:
        assert (temporary_path.parent, temporary_path.suffix) == (path.parent, ".npz")
        temporary_path.write_text("first")
    with pytest.raises(RuntimeError), write_atomically(path) as temporary_path:
        temporary_path.write_text("second")
        raise RuntimeError
    assert [file.read_text() for file in path.parent.iterdir()] == ["first"]


@pytest.mark.parametrize(
    ("start_timecode", "frame_offset", "frame_rate", "expected"),
    [
        ("23:59:59:24", 1, Fraction(25), "00:00:00:00"),
        ("00:00:59;29", 1, Fraction(30000, 1001), "00:01:00;02"),
        ("00:09:59;29", 1, Fraction(30000, 1001), "00:10:00;00"),
        ("00:00:00;00", 107_892, Fraction(30000, 1001), "01:00:00;00"),
        ("00:01:59;59", 1, Fraction(60000, 1001), "00:02:00;04"),
    ],
)
def test_advance_timecode_handles_midnight_and_drop_frame(start_timecode, frame_offset, frame_rate, expected):
    assert advance_timecode(start_timecode, frame_offset, frame_rate) == expected


@pytest.mark.parametrize("name", ["out.mov", "####.exr"])
def test_peak_memory_is_independent_of_frame_count(tmp_path, media, name):
    def measure_peak_memory(frame_count):
        plate = open_plate(media.make_video(tmp_path / "a.mp4", size=(160, 120), timestamps=range(frame_count)))
        tracemalloc.start()
        media.write_plate(plate, tmp_path / name, paste_skin_patch)
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    # One frame uses 29 kB as decoded YUV, and 230 kB as float32 RGB.
    assert measure_peak_memory(120) - measure_peak_memory(12) < 108 * 20_000
