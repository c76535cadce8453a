"""Tests of the `gswap faces` command and the `--face` option."""

import json

import cv2
import numpy as np
import pytest

from gswap_core import demo
from gswap_core.cli.main import main


@pytest.fixture(autouse=True)
def use_bundled_networks(tmp_path, monkeypatch):
    monkeypatch.setenv("GSWAP_MODELS", str(tmp_path))


@pytest.fixture(scope="module")
def two_person_plate(render_frame, make_plate):
    """Return the path of a plate with the demo performer on the left and the demo source person on the right."""
    return str(make_plate(render_frame(n, (0, 150), (1, 480)) for n in range(2)).path)


def run_track_command(plate, shot_directory, *options):
    return main(["track", plate, "--shot", str(shot_directory), "--preset", "smoke", "--no-auto-holdout", *options])


def read_mean_landmark_x(shot_directory):
    with np.load(shot_directory / "sightings.npz") as landmark_track:
        return landmark_track["landmarks"][..., 0].mean()


def test_faces_command_lists_all_faces_and_rejects_existing_output(two_person_plate, tmp_path, capsys):
    sheet_path = tmp_path / "faces.png"
    assert main(["faces", two_person_plate, "--out", str(sheet_path)]) == 0
    assert [line[:18] for line in capsys.readouterr().out.splitlines()] == ["Face 1: frames 0-1", "Face 2: frames 0-1"]
    height, width, _ = cv2.imread(str(sheet_path)).shape
    assert width > 1.5 * height
    assert main(["faces", two_person_plate, "--out", str(sheet_path)]) == 1
    assert "pass --overwrite" in capsys.readouterr().err


def test_track_requires_face_option_and_creates_no_shot(two_person_plate, tmp_path, capsys):
    assert run_track_command(two_person_plate, tmp_path / "shot") == 1
    assert "choose with --face" in capsys.readouterr().err
    assert not (tmp_path / "shot").exists()


def test_face_selection_persists_until_overridden(two_person_plate, tmp_path):
    shot_directory = tmp_path / "shot"
    assert run_track_command(two_person_plate, shot_directory, "--face", "2") == 0
    steps = json.loads((shot_directory / "shot.json").read_text())["steps"]
    assert run_track_command(two_person_plate, shot_directory) == 0
    assert json.loads((shot_directory / "shot.json").read_text())["steps"] == steps
    assert read_mean_landmark_x(shot_directory) == pytest.approx(480, abs=30)
    photo_path = demo.write_portrait(tmp_path / "performer.png", 320, demo.PERFORMER)
    assert run_track_command(two_person_plate, shot_directory, "--face", str(photo_path)) == 0
    assert read_mean_landmark_x(shot_directory) == pytest.approx(150, abs=30)


def test_track_rejects_photo_without_matching_face(render_frame, make_plate, tmp_path, capsys):
    plate = str(make_plate(render_frame(n, (0, 150)) for n in range(3)).path)
    photo_path = demo.write_portrait(tmp_path / "source.png", 320)
    assert run_track_command(plate, tmp_path / "shot", "--face", str(photo_path)) == 1
    assert "source.png: no face in plate.mkv matches this photo" in capsys.readouterr().err


def test_swap_reports_untracked_frames_with_exit_status_3(render_frame, make_plate, tmp_path, capsys):
    frames = [render_frame(n, (0, 320)) for n in range(8)]
    for frame in frames[5:]:
        frame[50:190, 280:370] = 110
    source, output_pattern = demo.write_portrait(tmp_path / "source.png", 320), str(tmp_path / "out/####.png")
    options = ["--source", str(source), "--consent", "test", "--preset", "smoke", "--no-auto-holdout"]
    options += ["--train-steps", "1", "--identity-steps", "0"]
    plate = str(make_plate(frames).path)
    assert main(["swap", plate, "--out", output_pattern, "--shot", str(tmp_path / "shot"), *options]) == 3
    assert "may be visible in frames 5-7" in capsys.readouterr().err
    assert len(list((tmp_path / "out").iterdir())) == 8
    assert main(["composite", str(tmp_path / "shot"), "--out", output_pattern, "--frames", "0-1"]) == 0
