"""Tests of invalid input.

Each case must fail before any expensive step, with one line that names the file and the cause, and leave no files.
"""

import io
import json
import shutil
import subprocess
import sys
import wave

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from gswap_core import demo
from gswap_core.avatar.data import Animation
from gswap_core.errors import UserError
from gswap_core.jobs.animation_file import AnimationRecord
from gswap_core.shot import open_shot
from gswap_core.utils.frame_range import format_frame_ranges, parse_frame_range
from gswap_core.utils.serialization import save_record

FACELESS_IMAGE = Image.new("RGB", (256, 256), "teal")


def encode_png(image):
    image.save(buffer := io.BytesIO(), "png")
    return buffer.getvalue()


def make_oversized_png(_):
    return encode_png(Image.new("1", (30_000, 30_000)))


def make_silent_wav(_):
    with wave.open(buffer := io.BytesIO(), "wb") as wav_file:
        wav_file.setparams((1, 2, 16000, 0, "NONE", ""))
        wav_file.writeframes(bytes(32000))
    return buffer.getvalue()


def make_truncated_video(shot):
    content = demo.write_plate(shot.root / "whole.mp4", shot.ground_truth).read_bytes()
    return content[: len(content) // 2]


def make_two_face_png(shot):
    return encode_png(Image.fromarray(np.hstack([np.asarray(Image.open(shot.photo))] * 2)))


@pytest.fixture
def assert_swap_rejected(shot_copy, run_gswap, make_swap_arguments):
    """Return a function that runs a new swap with `overrides` and asserts an error with `expected_substrings`."""

    def assert_rejected(*expected_substrings, tasks=(), **overrides):
        output_directory = shot_copy.root / "new"
        result = run_gswap(
            *make_swap_arguments(
                **{"shot": output_directory / "shot", "out": output_directory / "out.mp4"} | overrides
            ),
            check=False,
        )
        result.assert_error(*expected_substrings)
        assert len(result.task_names) == len(tasks)
        assert not output_directory.exists()

    return assert_rejected


@pytest.mark.parametrize(
    ("argument", "name", "make_content", "expected_message"),
    [
        ("plate", "empty.mp4", lambda _: b"", "empty"),
        ("plate", "cut.mp4", make_truncated_video, ""),
        ("plate", "text.mov", lambda _: b"not a movie" * 100, ""),
        ("plate", "sound.wav", make_silent_wav, "only audio"),
        ("plate", "huge.png", make_oversized_png, "limit"),
        ("source", "empty.jpg", lambda _: b"", "empty"),
        ("source", "cut.png", lambda shot: shot.photo.read_bytes()[:9000], "truncated"),
        ("source", "sound.jpg", make_silent_wav, "not a JPEG"),
        ("source", "huge.png", make_oversized_png, "limit"),
        ("source", "nobody.png", lambda _: encode_png(FACELESS_IMAGE), "no face"),
        ("source", "two.png", make_two_face_png, "2 faces"),
        ("head", "flame.pkl", lambda _: b"not a model", ""),
    ],
)
def test_swap_rejects_invalid_file(shot_copy, assert_swap_rejected, argument, name, make_content, expected_message):
    (shot_copy.root / name).write_bytes(make_content(shot_copy))
    assert_swap_rejected(name, expected_message, **{argument: shot_copy.root / name})


@pytest.mark.parametrize(
    ("overrides", "expected_substrings"),
    [
        ({"plate": "absent.mp4"}, ["absent.mp4", "No such file"]),
        ({"source": "absent.jpg"}, ["absent.jpg", "No such file"]),
        ({"head": "absent.pkl"}, ["absent.pkl", "no such file"]),
        ({"frames": "5-99"}, ["plate", "5-99", "0-7"]),
        ({"frames": "5-2"}, ["5-2", "ends before"]),
        ({"frames": "1..4"}, ["--frames", "1..4"]),
        ({"consent": " "}, ["--consent"]),
        ({"out": "out.gif"}, ["out.gif", "unknown output format"]),
        ({"out": "one.png"}, ["one.png", "pattern"]),
        ({"strength": "nan"}, ["--strength", "nan"]),
        ({"train_steps": 0}, ["--train-steps is 0"]),
        ({"preset": "best"}, ["--preset", "best", "draft"]),
        ({"colour": "red"}, ["--colour", "--help"]),
    ],
)
def test_swap_rejects_invalid_argument(shot_copy, assert_swap_rejected, monkeypatch, overrides, expected_substrings):
    monkeypatch.chdir(shot_copy.root)
    assert_swap_rejected(*expected_substrings, **overrides)


def test_swap_rejects_mixed_frame_sizes(shot_copy, assert_swap_rejected):
    FACELESS_IMAGE.resize((200, 256)).save(shot_copy.root / "plate" / "0005.png")
    assert_swap_rejected("0005.png", "200x256")


def test_swap_rejects_plate_without_face(shot_copy, assert_swap_rejected):
    for frame in shot_copy.plate.parent.iterdir():
        FACELESS_IMAGE.save(frame)
    assert_swap_rejected("plate", "no face", tasks=["looking for it"])


def test_swap_accepts_single_frame(shot_copy, run_gswap, make_swap_arguments, read_images):
    out = shot_copy.root / "one" / "only.png"
    run_gswap(*make_swap_arguments(frames=3, out=out, train_steps=2, identity_steps=0))
    assert (read_images(out) != shot_copy.ground_truth.frames[3]).any()
    run_gswap("evaluate", shot_copy.directory)


@pytest.mark.skipif(sys.platform != "linux", reason="limits memory as Linux does")
def test_oversized_image_is_rejected_under_memory_limit(tmp_path):
    (tmp_path / "huge.png").write_bytes(make_oversized_png(None))
    code = """
import pathlib, resource, pytest
from gswap_core import errors, plate
resource.setrlimit(resource.RLIMIT_DATA, (2**31, 2**31))
for read in (plate.open_plate, plate.read_photo):
    with pytest.raises(errors.UserError, match="exceeds the limit"):
        read(pathlib.Path("huge.png"))
"""
    assert subprocess.run([sys.executable, "-c", code], cwd=tmp_path).returncode == 0


def test_track_rejects_non_video_overlay_before_tracking(shot_copy, run_gswap):
    result = run_gswap(
        "track", shot_copy.plate, "--shot", shot_copy.directory, "--overlay", shot_copy.root / "#.png", check=False
    )
    result.assert_error("#.png", "video")
    assert not result.task_names


def test_terminal_error_is_one_line_without_traceback(tmp_path):
    arguments = ["swap", "absent.mp4", "--source", "a.jpg", "--consent", "x", "--out", "out.mp4"]
    result = subprocess.run(
        [sys.executable, "-m", "gswap_core", *arguments], cwd=tmp_path, capture_output=True, text=True
    )
    assert (result.returncode, result.stdout) == (1, "")
    assert result.stderr == "gswap: absent.mp4: cannot be read (No such file or directory)\n"


@pytest.fixture
def run_composite(shot_copy, run_gswap):
    return lambda *extra_arguments: run_gswap(
        "composite", shot_copy.directory, "--out", shot_copy.output_pattern, *extra_arguments, check=False
    )


@pytest.mark.parametrize("name", ["shot.json", "sightings.npz", "crops.npy", "head.npz", "track.npz", "swapped.npz"])
@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_composite_rejects_truncated_shot_file(shot_copy, run_composite, name, kept_fraction):
    content = (shot_copy.directory / name).read_bytes()
    (shot_copy.directory / name).write_bytes(content[: int(kept_fraction * len(content))])
    run_composite().assert_error(name, "damaged")


def test_composite_rejects_newer_shot_format(shot_copy, run_composite):
    (shot_copy.directory / "shot.json").write_text(json.dumps({"format": 2, "steps": "of another kind"}))
    run_composite().assert_error("shot.json", "newer")


@pytest.mark.parametrize(
    ("name", "key", "corrupt_array", "expected_message"),
    [
        ("track.npz", "performance.pose", lambda pose: pose * np.nan, "not finite"),
        ("track.npz", "performance.expression", lambda values: values[:3], "expression"),
        ("swapped.npz", "gaussians.triangles", lambda triangles: triangles + 10**6, "triangles"),
        ("swapped.npz", "consent", lambda _: np.array([print], object), "pickle"),
        ("swapped.npz", "consent_id", lambda _: np.array("a name"), "consent_id"),
        ("sightings.npz", "windows", lambda crop_boxes: crop_boxes[:3], "windows"),
        ("head.npz", "faces", lambda faces: -faces, "faces"),
    ],
)
def test_composite_rejects_invalid_shot_array(shot_copy, run_composite, name, key, corrupt_array, expected_message):
    with np.load(shot_copy.directory / name) as archive:
        arrays = dict(archive)
    np.savez(shot_copy.directory / name, **arrays | {key: corrupt_array(arrays[key])})
    run_composite().assert_error(name, expected_message)


def test_composite_rejects_animation_with_nan(shot_copy, run_composite):
    with open_shot(shot_copy.directory) as shot:
        keyframes = Animation.tracked(shot.track())
    keyframes.cameras.focal_px[2] = np.nan
    save_record(shot_copy.root / "keys.npz", AnimationRecord.from_animation(keyframes))
    run_composite("--animation", shot_copy.root / "keys.npz").assert_error("keys.npz", "focal_px")


def test_train_rejects_non_shot_directory(shot_copy, run_gswap):
    run_gswap("train", shot_copy.root, check=False).assert_error(shot_copy.root, "not a shot directory")


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(name=st.sampled_from(["shot.json", "track.npz", "report.json"]), data=st.data())
def test_corrupt_shot_file_loads_or_raises_one_line_error(shot_copy, swapped_shot, name, data):
    content = bytearray((swapped_shot.directory / name).read_bytes())
    start = data.draw(st.integers(0, 300) | st.integers(-min(len(content), 900), -1))
    content[start : start + data.draw(st.integers(0, 4))] = data.draw(st.binary(max_size=4))
    (shot_copy.directory / name).write_bytes(content)
    try:
        with open_shot(shot_copy.directory) as shot:
            shot.write_report_section("trial", {})
            assert len(shot.track().performance) == len(shot.plate().frame_numbers) == 8
    except UserError as error:
        assert "\n" not in str(error)
    finally:
        shutil.copyfile(swapped_shot.directory / name, shot_copy.directory / name)


@given(st.sets(st.integers(0, 40), min_size=1))
def test_frame_ranges_round_trip(frame_numbers):
    ranges = map(parse_frame_range, format_frame_ranges(sorted(frame_numbers)).split(","))
    assert [frame_number for first, last in ranges for frame_number in range(first, last + 1)] == sorted(frame_numbers)
